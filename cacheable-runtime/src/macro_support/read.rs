//! What `#[cacheable]` calls.

use std::convert::Infallible;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;
use tokio::time::timeout;

use crate::base::Overloaded;
use crate::base::wakes::expected;
use crate::call::read::local_hit::{self, Reader};
use crate::call::read::{self, LoadPermit, Outcome, Request, Waiting};
use crate::entry::{Declared, HidesErrors, WithRules};
use crate::function::{Form, Policy, Shape, Site};
use crate::key::{ItemTokens, Key, text_of};
use crate::limiter::LimiterPermits;
use crate::state::{Context, Target};
use crate::store::reload_message;
use crate::table::CompactKey;
use crate::value::{Typed, Value};

/// Method resolution finds its own methods if the value is an `Arc`, and otherwise those of [`AnyReader`].
pub struct ArcReader<'a, F, T: 'static> {
    any: AnyReader<'a, F, T>,
    /// The fast path would only miss again. It is no `Cell`, since an option's `.await` can hold the reader.
    has_tried_fast_path: AtomicBool,
}

pub struct AnyReader<'a, F, T: 'static> {
    shape: Shape<F>,
    reader: Reader<'a, T>,
}

#[doc(hidden)]
pub enum LocalResult<Output, Call> {
    Hit(Output),
    Miss(Call),
}

/// A call that was no local hit. `Shed` is inhabited if the function has an `on_overload`.
pub struct Call<F, T: 'static, Shed = Infallible> {
    shape: Shape<F>,
    typed: &'static Typed<T>,
    options: MissOptions,
    shed: PhantomData<Shed>,
}

#[doc(hidden)]
pub enum LookupResult<Output, Permit, Shed> {
    Answer(Output),
    Load(Permit),
    Shed(Shed),
}

/// The permit to run the body.
pub struct Permit<F> {
    /// In a tuple, which keeps clippy from asking users to drop their permit early.
    granted: (Granted,),
    shape: PhantomData<Shape<F>>,
}

enum Granted {
    Load(Box<LoadPermit>, LimiterPermits),
    /// The call skips the cache. Its body runs in this context, or else in its own.
    Bare(Option<Box<Context>>),
}

/// Takes the options that only a miss needs. It has no request if there is no cache.
pub struct MissOptions(pub(super) Option<Box<Request>>);

pub trait Shedding: Sized {
    fn shed(overloaded: Overloaded) -> Option<Self>;
}

impl Shedding for Infallible {
    fn shed(_: Overloaded) -> Option<Self> {
        None
    }
}

impl Shedding for Overloaded {
    fn shed(overloaded: Overloaded) -> Option<Self> {
        Some(overloaded)
    }
}

impl<F: Form> Shape<F> {
    #[inline]
    pub fn reader<'a>(self, site: &'static Site, policy: &'a Policy) -> ArcReader<'a, F, F::Value>
    where
        F::Value: Value,
    {
        let any = AnyReader { shape: self, reader: Reader { site, policy, typed: Typed::OF } };
        ArcReader { any, has_tried_fast_path: AtomicBool::new(false) }
    }
}

impl<'a, F: Form<Value = Arc<T>>, T: Send + Sync + 'static> ArcReader<'a, F, Arc<T>>
where
    Arc<T>: Value,
{
    /// A local hit on the key that is `head` and then `number`, before that key is written.
    #[inline(always)]
    pub fn by_number<const HAS_READS: bool>(
        &self,
        target: Target<'_>,
        head: &str,
        number: Option<u64>,
    ) -> Option<F::Output> {
        let key = CompactKey::numbered(head, number?)?;
        self.has_tried_fast_path.store(true, Ordering::Relaxed);
        F::join(Some(local_hit::get_arc::<_, HAS_READS>(target, self.with_shortcut(), || Some(key))?))
    }

    #[inline(always)]
    pub fn begin(&self, target: Target<'_>, key: &Key, tags: &[Key]) -> LocalResult<F::Output, Call<F, Arc<T>>> {
        if tags.is_empty()
            && !key.is_broken()
            && !self.has_tried_fast_path.load(Ordering::Relaxed)
            && let Some(value) = local_hit::get_arc::<_, false>(target, self.with_shortcut(), || CompactKey::whole(key))
            && let Some(output) = F::join(Some(value))
        {
            return LocalResult::Hit(output);
        }
        AnyReader { shape: self.any.shape, reader: self.with_shortcut() }.begin(target, key, tags)
    }

    #[inline(always)]
    pub fn by_tokens(&self, target: Target<'_>, key: &Key, tags: &[Key], tokens: u64) -> Option<F::Output> {
        local_hit::get_without_rows(target, self.with_shortcut(), (key, tags), tokens, F::join)
    }

    #[inline(always)]
    fn with_shortcut(&self) -> Reader<'a, Arc<T>> {
        Reader { typed: Typed::WITH_SHORTCUT, ..self.any.reader }
    }
}

impl<'a, F, T> Deref for ArcReader<'a, F, T> {
    type Target = AnyReader<'a, F, T>;

    fn deref(&self) -> &Self::Target {
        &self.any
    }
}

impl<F: Form<Value = T>, T: Clone> AnyReader<'_, F, T> {
    #[inline(always)]
    pub fn by_number<const HAS_READS: bool>(&self, _: Target<'_>, _: &str, _: Option<u64>) -> Option<F::Output> {
        None
    }

    /// A local hit of a function with `reads`, before the tags of its rows are made.
    #[inline(always)]
    pub fn by_tokens(&self, target: Target<'_>, key: &Key, tags: &[Key], tokens: u64) -> Option<F::Output> {
        local_hit::get_without_rows(target, self.reader, (key, tags), tokens, F::join)
    }

    #[inline(always)]
    pub fn begin(&self, target: Target<'_>, key: &Key, tags: &[Key]) -> LocalResult<F::Output, Call<F, T>> {
        let Reader { site, policy, typed } = self.reader;
        match local_hit::get(target, self.reader, key, tags, F::join) {
            Ok(output) => LocalResult::Hit(output),
            Err(purpose) => {
                let declared = Declared { key, tags, policy, value_type: &typed.erased, can_be_absent: F::IS_OPTIONAL };
                let options = MissOptions(Request::new(target, site, declared, purpose));
                LocalResult::Miss(Call { shape: self.shape, typed, options, shed: PhantomData })
            }
        }
    }
}

impl MissOptions {
    pub fn filter(&mut self, name: &'static str, member: &dyn Display) -> &mut Self {
        if let Some(request) = &mut self.0 {
            request.filter = text_of(member).map(|member| (name, member));
        }
        self
    }

    /// An argument that JSON cannot hold leaves the reload to the caller.
    pub fn queue<A: Serialize + ?Sized>(&mut self, name: &'static str, argument: &A) -> &mut Self {
        if let Some(request) = &mut self.0 {
            request.queue = reload_message::encode(request.namespace(), argument).ok().map(|argument| (name, argument));
        }
        self
    }

    /// The follower's tokens for the function's `reads`.
    pub fn followed(&mut self, tokens: &[ItemTokens]) -> &mut Self {
        if let Some(request) = self.0.as_mut().filter(|request| request.is_nested()) {
            request.followed = tokens.iter().flat_map(|item| [Some(item.rows), item.table]).flatten().collect();
        }
        self
    }

    pub(super) fn allow_shedding(&mut self) {
        if let Some(request) = &mut self.0 {
            request.can_shed = true;
        }
    }
}

impl<F: Form<Value = T>, T, Shed: Shedding> Call<F, T, Shed> {
    pub fn filter(mut self, name: &'static str, member: &dyn Display) -> Self {
        self.options.filter(name, member);
        self
    }

    pub fn queue<A: Serialize + ?Sized>(mut self, name: &'static str, argument: &A) -> Self {
        self.options.queue(name, argument);
        self
    }

    pub fn followed(mut self, tokens: &[ItemTokens]) -> Self {
        self.options.followed(tokens);
        self
    }

    pub fn shedding(mut self) -> Call<F, T, Overloaded> {
        self.options.allow_shedding();
        Call { shape: self.shape, typed: self.typed, options: self.options, shed: PhantomData }
    }

    pub async fn lookup(self) -> LookupResult<F::Output, WithRules<Permit<F>, T>, Shed> {
        let typed = self.typed;
        let load =
            |granted| LookupResult::Load(WithRules::new(Permit { granted: (granted,), shape: PhantomData }, typed));
        let bare = || load(Granted::Bare(None));
        let Some(request) = self.options.0 else { return bare() };
        match expected(pin!(read::read(request))).await {
            Outcome::Answer(value) => typed.output::<F>(value).map_or_else(bare, LookupResult::Answer),
            Outcome::Load(permit, room) => load(Granted::Load(permit, room)),
            Outcome::Skip(context) => load(Granted::Bare(context)),
            Outcome::Shed(overloaded) => Shed::shed(overloaded).map_or_else(bare, LookupResult::Shed),
        }
    }
}

impl<F, T, Ttl, Unless, Hides> WithRules<Permit<F>, T, Ttl, Unless, Hides>
where
    F: Form<Value = T>,
    Ttl: Fn(&T) -> Duration,
    Unless: Fn(&T) -> bool,
    Hides: HidesErrors<F>,
{
    pub fn load<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>) -> impl Future<Output = F::Output> {
        self.run(body, Waiting::Caller)
    }

    async fn run<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>, waiting: Waiting) -> F::Output {
        match self.runner.granted.0 {
            Granted::Load(permit, room) => {
                expected(pin!(read::load::<F>(permit.begin(waiting), room, body, self.rules, self.hides))).await
            }
            Granted::Bare(Some(context)) => context.around(body).await,
            Granted::Bare(None) => body.await,
        }
    }

    /// Answers with the stale value and reloads in a task. Without a stale value, it loads in the call.
    pub fn load_or_spawn<Body>(mut self, body: Body) -> impl Future<Output = F::Output>
    where
        Body: Future<Output = F::Output> + Send + 'static,
        F: 'static,
        F::Success: Send,
        Ttl: Send + 'static,
        Unless: Send + 'static,
        Hides: Send + 'static,
    {
        let mut body = Box::pin(body);
        async move {
            let typed = self.rules.typed;
            if let Granted::Load(permit, _) = &mut self.runner.granted.0
                && permit.search.request.may_reload_elsewhere()
                && let Some(output) = permit.search.serve_stale().and_then(|stale| typed.output::<F>(stale))
            {
                permit.leave_enclosing_bodies();
                let cache = permit.search.request.cache().clone();
                if let Some(turn) = cache.inner.limiter.try_acquire_background() {
                    let reload = async move { drop((self.run(body.as_mut(), Waiting::MaybeNobody).await, turn)) };
                    cache.inner.spawn_reload(reload);
                }
                return output;
            }
            self.run(body.as_mut(), Waiting::Caller).await
        }
    }

    /// Loads in the call. If there is a stale value and the load takes longer than `patience`, it answers with that value
    /// and leaves the load to a task.
    pub fn load_within<Body>(self, patience: Duration, body: Body) -> impl Future<Output = F::Output>
    where
        Body: Future<Output = F::Output> + Send + 'static,
        F: 'static,
        F::Success: Send,
        Ttl: Send + 'static,
        Unless: Send + 'static,
        Hides: Send + 'static,
    {
        let mut body = Box::pin(body);
        async move {
            let typed = self.rules.typed;
            let standby = match &self.runner.granted.0 {
                Granted::Load(permit, _) if permit.search.request.may_reload_elsewhere() => permit.search.standby(),
                _ => None,
            };
            let Some(standby) = standby else { return self.run(body.as_mut(), Waiting::Caller).await };
            let stale = || standby.serve_stale().and_then(|stale| typed.output::<F>(stale));
            // The turn comes first. A body that is started and then dropped has still cost the database a query.
            let turn = standby.request.inner().limiter.try_acquire_background();
            if turn.is_none()
                && let Some(output) = stale()
            {
                return output;
            }
            let mut load = Box::pin(async move { self.run(body.as_mut(), Waiting::MaybeNobody).await });
            if let Ok(output) = expected(pin!(timeout(patience, &mut load))).await {
                standby.count_miss();
                return output;
            }
            if let Some(output) = stale() {
                standby.request.inner().spawn_reload(async move { drop((load.await, turn)) });
                return output;
            }
            load.await
        }
    }
}
