//! What `#[cacheable]` calls, in the order that it does.

use std::convert::Infallible;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;
use tracing::{Instrument, Span};

use super::glance::{Glance, glance, glimpse};
use super::slots::Slots;
use super::{Found, Lookup};
use crate::codec::{Stored, Typed, Value, ValueType};
use crate::context::{Context, Target};
use crate::error::Overloaded;
use crate::key::{Key, text_of};
use crate::local::Label;
use crate::observe::Site;
use crate::policy::Policy;
use crate::rules::{Ruled, Rules};
use crate::shape::{Form, Shape};
use crate::subject::{Loaded, Subject};

/// Method resolution finds its own `begin` if the value is an `Arc`, and otherwise the one inside.
pub struct Reader<'a, F, T: 'static> {
    any: AnyReader<'a, F, T>,
    /// A second glimpse would only miss again. It is no `Cell`, since an option's `.await` can hold the reader.
    has_glimpsed: AtomicBool,
}

pub struct AnyReader<'a, F, T: 'static> {
    shape: Shape<F>,
    site: &'static Site,
    policy: &'a Policy,
    typed: &'static Typed<T>,
}

#[doc(hidden)]
pub enum Begun<Output, Call> {
    Hit(Output),
    Miss(Call),
}

/// A call that the local tier did not answer. `Shed` is inhabited if the function has an `on_overload`.
pub struct Call<F, T: 'static, Shed = Infallible> {
    shape: Shape<F>,
    typed: &'static Typed<T>,
    extras: Extras,
    shed: PhantomData<Shed>,
}

#[doc(hidden)]
pub enum Looked<Output, Permit, Shed> {
    Answer(Output),
    Load(Permit),
    Shed(Shed),
}

/// The right to run the body. Dropping it frees the lock and hands the flight on.
pub struct Permit<F> {
    load: Option<(Box<Lookup>, Slots)>,
    shape: PhantomData<Shape<F>>,
}

/// Takes the options that only a miss needs. Without a lookup, the call runs straight through.
pub struct Extras(pub(super) Option<Box<Lookup>>);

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
    pub fn reader<'a>(self, site: &'static Site, policy: &'a Policy) -> Reader<'a, F, F::Value>
    where
        F::Value: Value,
    {
        Reader { any: AnyReader { shape: self, site, policy, typed: Typed::OF }, has_glimpsed: AtomicBool::new(false) }
    }
}

impl<F: Form<Value = Arc<T>>, T: Send + Sync + 'static> Reader<'_, F, Arc<T>>
where
    Arc<T>: Value,
{
    /// A local hit on the key that is `head` and then `number`, before that key is written.
    #[inline(always)]
    pub fn by_number(&self, target: Target<'_>, head: &str, number: Option<u64>) -> Option<F::Output> {
        let label = Label::numbered(head, number?)?;
        self.has_glimpsed.store(true, Ordering::Relaxed);
        self.glimpse(target, || Some(label))
    }

    #[inline(always)]
    pub fn begin(&self, target: Target<'_>, key: &Key, tags: &[Key]) -> Begun<F::Output, Call<F, Arc<T>>> {
        let may_be_plain = tags.is_empty() && !key.is_broken() && !self.has_glimpsed.load(Ordering::Relaxed);
        if may_be_plain && let Some(output) = self.glimpse(target, || Label::whole(key)) {
            return Begun::Hit(output);
        }
        AnyReader { typed: Typed::WITH_SHORTCUT, ..self.any }.begin(target, key, tags)
    }

    #[inline(always)]
    fn glimpse(&self, target: Target<'_>, label: impl FnOnce() -> Option<Label>) -> Option<F::Output> {
        F::join(Some(glimpse(target, (self.site, self.policy, Typed::WITH_SHORTCUT), label)?))
    }
}

impl<'a, F, T> Deref for Reader<'a, F, T> {
    type Target = AnyReader<'a, F, T>;

    fn deref(&self) -> &Self::Target {
        &self.any
    }
}

impl<F: Form<Value = T>, T: Clone> AnyReader<'_, F, T> {
    #[inline(always)]
    pub fn by_number(&self, _: Target<'_>, _: &str, _: Option<u64>) -> Option<F::Output> {
        None
    }

    #[inline(always)]
    pub fn begin(&self, target: Target<'_>, key: &Key, tags: &[Key]) -> Begun<F::Output, Call<F, T>> {
        let &Self { shape, site, policy, typed } = self;
        match glance(target, (site, policy, typed), key, tags, F::join) {
            Glance::Hit(output) => Begun::Hit(output),
            Glance::Miss { is_audited } => {
                let extras = Extras::new(target, (site, policy, &typed.erased), key, tags, F::IS_OPTIONAL, is_audited);
                Begun::Miss(Call { shape, typed, extras, shed: PhantomData })
            }
        }
    }
}

impl Extras {
    #[inline(never)]
    pub(super) fn new(
        target: Target<'_>,
        (site, policy, value_type): (&'static Site, &Policy, &'static ValueType),
        key: &Key,
        tags: &[Key],
        is_optional: bool,
        is_audited: bool,
    ) -> Self {
        let Some(cache) = target.cache() else { return Self(None) };
        let context = Context::current();
        if context.bypasses(&cache.state, key, tags) {
            return Self(None);
        }
        Self(
            Subject::new(cache, site, policy, value_type, key, tags)
                .map(|subject| Lookup::new(subject, context, is_optional, is_audited)),
        )
    }

    pub fn filter(&mut self, name: &'static str, member: &dyn Display) -> &mut Self {
        if let Some(lookup) = &mut self.0 {
            lookup.member = text_of(member).map(|member| (name, member));
        }
        self
    }

    /// An argument that JSON cannot hold leaves the reload to the caller.
    pub fn queue<A: Serialize + ?Sized>(&mut self, name: &'static str, argument: &A) -> &mut Self {
        if let Some(lookup) = &mut self.0 {
            lookup.queue = serde_json::to_vec(argument).ok().map(|argument| (name, argument));
        }
        self
    }
}

impl<F: Form<Value = T>, T, Shed: Shedding> Call<F, T, Shed> {
    pub fn filter(mut self, name: &'static str, member: &dyn Display) -> Self {
        self.extras.filter(name, member);
        self
    }

    pub fn queue<A: Serialize + ?Sized>(mut self, name: &'static str, argument: &A) -> Self {
        self.extras.queue(name, argument);
        self
    }

    pub fn shedding(mut self) -> Call<F, T, Overloaded> {
        if let Some(lookup) = &mut self.extras.0 {
            lookup.sheds = true;
        }
        Call { shape: self.shape, typed: self.typed, extras: self.extras, shed: PhantomData }
    }

    pub async fn lookup(self) -> Looked<F::Output, Ruled<Permit<F>, T>, Shed> {
        let permit =
            |load| Looked::Load(Ruled { runner: Permit { load, shape: PhantomData }, rules: Rules::new(self.typed) });
        let Some(mut lookup) = self.extras.0 else { return permit(None) };
        let found = match lookup.find().await {
            Some(value) => Found::Answer(value),
            None => lookup.miss().await,
        };
        match found {
            Found::Answer(value) => answer::<F>(self.typed, value).map_or_else(|| permit(None), Looked::Answer),
            Found::Load(lookup, slots) => permit(Some((lookup, slots))),
            Found::Shed(overloaded) => Shed::shed(overloaded).map_or_else(|| permit(None), Looked::Shed),
        }
    }
}

fn answer<F: Form>(typed: &Typed<F::Value>, value: Stored) -> Option<F::Output> {
    F::join(typed.restore(value)?)
}

impl Lookup {
    fn begin_body(&mut self, slots: &Slots, is_background: bool) -> (Context, Span) {
        self.begin_load(is_background);
        (
            self.context_of_body([self.subject.key.clone()].into_iter().collect(), slots),
            self.count_load(self.is_unlocked()),
        )
    }
}

impl<F, T, Ttl, Unless> Ruled<Permit<F>, T, Ttl, Unless>
where
    F: Form<Value = T>,
    Ttl: Fn(&T) -> Duration,
    Unless: Fn(&T) -> bool,
{
    pub fn load<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>) -> impl Future<Output = F::Output> {
        self.run(body, false)
    }

    async fn run<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>, is_background: bool) -> F::Output {
        let Some((mut lookup, slots)) = self.runner.load else { return body.await };
        let (context, span) = lookup.begin_body(&slots, is_background);
        // No error is held across an await, so the future is `Send` whatever the error's type.
        let success = match F::split(context.clone().around(body).instrument(span).await) {
            Ok(success) => success,
            Err(output) => {
                lookup.time_load(false);
                return lookup.fail().and_then(|old| answer::<F>(self.rules.typed, old)).unwrap_or(output);
            }
        };
        drop(slots);
        lookup.time_load(true);
        let loaded = self.rules.apply(&lookup.subject, F::value(&success));
        let stored = lookup.finish(Loaded { is_from_backup: context.has_used_backup(), ..loaded });
        stored.await;
        F::wrap(success)
    }

    /// Answers with the old value and reloads in a task, or loads in the call if there is no old value.
    pub fn load_or_spawn<Body>(mut self, body: Body) -> impl Future<Output = F::Output>
    where
        Body: Future<Output = F::Output> + Send + 'static,
        F: 'static,
        F::Success: Send,
        Ttl: Send + 'static,
        Unless: Send + 'static,
    {
        let mut body = Box::pin(body);
        async move {
            let typed = self.rules.typed;
            if let Some((lookup, _)) = self.runner.load.as_mut().filter(|(lookup, _)| lookup.can_serve_old())
                && let Some(output) = answer::<F>(typed, lookup.serve_old())
            {
                // The task outlives the bodies around this call, so it holds nothing of theirs.
                lookup.context.held = None;
                let state = Arc::clone(lookup.subject.state());
                if let Ok(turn) = Arc::clone(&state.background_reloads).try_acquire_owned() {
                    state.tasks.reload(async move {
                        drop(self.run(body.as_mut(), true).await);
                        drop(turn);
                    });
                }
                return output;
            }
            self.run(body.as_mut(), false).await
        }
    }
}
