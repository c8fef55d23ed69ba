//! The read path. [`read`] shows it up to the point where the body must run, and [`load`] shows the rest. They are two
//! functions because generated code builds the body's future between them, so that a hit copies no argument.
//!
//! Each phase is a type that owns only what that phase needs:
//!
//! ```text
//! Request -> Search -> Miss -> LoadPermit -> Load
//! (fixed)    looking   waiting  may run the   the body
//!                               body          is running
//! ```
//!
//! The request's `Plan` says how far the call may use the cache.
//! Before all this, `local_hit` may have answered without an await. `many` takes a batch through the same phases.
//! `docs/internals/protocol.md` says why each step is safe.

pub(crate) mod local_hit;
pub(crate) mod many;
mod miss;
mod nested;
mod permit;
mod request;
mod search;

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tracing::{Instrument, Span};

use self::miss::{Attempt, Miss, Waited};
pub(crate) use self::permit::{Load, LoadPermit, Waiting};
pub(crate) use self::request::{Request, describe};
use self::search::{Lookup, Search};
use crate::base::Overloaded;
use crate::entry::{HidesErrors, Rules};
use crate::function::Form;
use crate::inputs::Inputs;
use crate::limiter::{GaveUp, LimiterPermits};
use crate::state::Context;
use crate::value::Stored;

pub(crate) enum Outcome {
    /// A value, or `None` for "there is no such row".
    Answer(Stored),
    /// The caller is to run the body, through [`load`].
    Load(Box<LoadPermit>, LimiterPermits),
    /// The caller is to run the body as if there were no cache: in this context, or else in its own.
    Skip(Option<Box<Context>>),
    /// For `on_overload`.
    Shed(Overloaded),
}

pub(crate) async fn read(request: Box<Request>) -> Outcome {
    // 1. Look in the store. A miss may bring a stale value along: a backup, or an entry that is due for a refresh.
    //    A nested call first makes the bodies around it depend on its entry. A call that expects to miss goes to step 2.
    let lookup = if request.expects_to_miss() { Search::skip_look_up(request) } else { Search::look_up(request).await };
    let mut permit = match lookup {
        Lookup::Hit(value) => return Outcome::Answer(value),
        Lookup::Nothing(context) => return Outcome::Skip(context),
        Lookup::Audit(search) => LoadPermit::for_audit(*search),
        Lookup::Miss(search) => {
            let mut miss = Miss::new(*search);
            loop {
                // 2. Try to become the call that loads: in this process by single-flight, and then in all by the lock.
                //    On the way, the filter may rule the id out, or another call may have stored the entry.
                let blocker = match miss.try_acquire().await {
                    Attempt::Answer(value) => return Outcome::Answer(value),
                    Attempt::Permit(permit) => break permit,
                    Attempt::Blocked(blocked, blocker) => {
                        miss = blocked;
                        blocker
                    }
                };
                // 3. Another call is loading, and this one has no stale value to serve. Wait, and then try again.
                match miss.wait_for(blocker).await {
                    Waited::Answer(value) => return Outcome::Answer(value),
                    Waited::TryAgain => {}
                    Waited::TooLong if miss.search.request.can_shed => {
                        return Outcome::Shed(miss.search.request.shed());
                    }
                    Waited::TooLong => miss.stop_waiting(),
                }
            }
        }
    };
    // 4. Wait for room under `max_loads` and `max_unlocked_loads`. If there is none, a stale value is served at once.
    if !permit.needs_room() {
        return Outcome::Load(permit, LimiterPermits::default());
    }
    match LoadPermit::wait_for_room(std::slice::from_mut(&mut permit)).await {
        Ok(room) if room.has_waited => permit.look_again().await.map_or(Outcome::Load(permit, room), Outcome::Answer),
        Ok(room) => Outcome::Load(permit, room),
        Err(GaveUp) => match permit.search.serve_stale() {
            Some(stale) => Outcome::Answer(stale),
            None => Outcome::Shed(permit.search.request.shed()),
        },
    }
}

/// `F` takes the function's return type apart. Everything else works on values whose type is erased, and so is
/// compiled once.
pub(crate) async fn load<F: Form>(
    mut load: Load,
    room: LimiterPermits,
    body: impl Future<Output = F::Output>,
    rules: Rules<F::Value, impl Fn(&F::Value) -> Duration, impl Fn(&F::Value) -> bool>,
    hides: impl HidesErrors<F>,
) -> F::Output {
    let loads = std::slice::from_mut(&mut load);
    // No error is held across an await, so the future is `Send` whatever the error's type.
    let (success, inputs) = match run_body::<F>(loads, room, None, body, hides).await {
        Ok(loaded) => loaded,
        // 6. An error is not stored or shared. The caller gets the stale value if there is one, and if `fallback_if` allows it.
        Err(error) => return load.fail().and_then(|stale| rules.typed.output::<F>(stale)).unwrap_or(error),
    };
    // 7. Store the value if the lock still holds, keep a local copy, and hand the value to the calls that wait.
    let loaded = rules.apply(load.spec(), F::value(&success), inputs);
    load.finish(loaded).await;
    F::wrap(success)
}

/// 5. Run one body for these loads. Its context lets calls inside it see what it holds, and collects what they read.
pub(crate) async fn run_body<F: Form>(
    loads: &mut [Load],
    room: LimiterPermits,
    bare_context: Option<Box<Context>>,
    body: impl Future<Output = F::Output>,
    hides: impl HidesErrors<F>,
) -> Result<(F::Success, Inputs), F::Output> {
    let bare = || (bare_context.map_or_else(Context::current, |context| *context), Span::none());
    let (context, span) = Load::enter(loads, &room).unwrap_or_else(bare);
    let wakes = loads.first().and_then(|load| load.derivation.as_ref()?.wakes.clone());
    let outcome = F::split({
        let mut body = pin!(context.clone().around(body).instrument(span));
        poll_fn(|task| match &wakes {
            Some(wakes) => wakes.poll(body.as_mut(), task),
            None => body.as_mut().poll(task),
        })
        .await
    });
    let Some(first) = loads.first() else { return outcome.map(|success| (success, Inputs::default())) };
    if let Err(error) = &outcome {
        first.count_error();
        if !hides.hides(error) {
            loads.iter_mut().for_each(Load::discard_stale);
        }
    } else {
        first.record_time();
    }
    outcome.map(|success| (success, context.close_read_set(loads.len())))
}
