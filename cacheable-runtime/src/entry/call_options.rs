//! The options that are evaluated in each call: a `ttl` expression or closure, `unless`, `fallback_if`, and tags from the result.

use std::time::Duration;

use crate::entry::{EntrySpec, Loaded};
use crate::function::{FallibleForm, Form, Shape};
use crate::inputs::Inputs;
use crate::key::Key;
use crate::value::{Comparison, Traits, Typed};

pub struct Rules<T: 'static, Ttl = fn(&T) -> Duration, Unless = fn(&T) -> bool> {
    pub(crate) typed: &'static Typed<T>,
    comparison: Comparison,
    ttl: Option<Duration>,
    ttl_of_value: Option<Ttl>,
    unless: Option<Unless>,
    result_tags: Option<ResultTags<T>>,
}

type ResultTags<T> = Box<dyn Fn(Option<&T>, &mut Vec<Key>) + Send + Sync>;

/// What `ttl = expression` takes. `Marker` keeps the two impls apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `ttl`",
    label = "write a time like \"5m\", a `std::time::Duration`, or a closure from `&{T}` to `Duration`"
)]
pub trait Lifetime<T, Marker> {
    type OfValue: Fn(&T) -> Duration;

    fn split(self) -> (Option<Duration>, Option<Self::OfValue>);
}

#[diagnostic::do_not_recommend]
impl<T> Lifetime<T, Duration> for Duration {
    type OfValue = fn(&T) -> Duration;

    fn split(self) -> (Option<Duration>, Option<Self::OfValue>) {
        (Some(self), None)
    }
}

#[diagnostic::do_not_recommend]
impl<T, F: Fn(&T) -> Duration> Lifetime<T, ()> for F {
    type OfValue = F;

    fn split(self) -> (Option<Duration>, Option<F>) {
        (None, Some(self))
    }
}

/// Anything that runs a body under [`Rules`]. Its methods fix the types of the user's closures.
pub struct WithRules<Runner, T: 'static, Ttl = fn(&T) -> Duration, Unless = fn(&T) -> bool, Hides = AnyError> {
    pub(crate) runner: Runner,
    pub(crate) rules: Rules<T, Ttl, Unless>,
    pub(crate) hides: Hides,
}

/// Which errors a stale value may hide.
pub trait HidesErrors<F: Form> {
    fn hides(&self, error: &F::Output) -> bool;
}

pub struct AnyError;
pub struct FallbackIf<Test>(Test);

impl<F: Form> HidesErrors<F> for AnyError {
    fn hides(&self, _: &F::Output) -> bool {
        true
    }
}

impl<F: Form, Test: Fn(&F::Output) -> bool> HidesErrors<F> for FallbackIf<Test> {
    fn hides(&self, error: &F::Output) -> bool {
        self.0(error)
    }
}

impl<Runner, T> WithRules<Runner, T> {
    pub(crate) fn new(runner: Runner, typed: &'static Typed<T>) -> Self {
        let rules = Rules {
            typed,
            comparison: Comparison::default(),
            ttl: None,
            ttl_of_value: None,
            unless: None,
            result_tags: None,
        };
        Self { runner, rules, hides: AnyError }
    }
}

impl<Runner, T, Ttl, Unless> WithRules<Runner, T, Ttl, Unless> {
    /// `find` is generated code, since only that can see which traits `T` has.
    #[inline]
    pub fn compare(mut self, find: fn(Traits<T>) -> Comparison) -> Self {
        self.rules.comparison = find(Traits::NEW);
        self
    }

    pub fn result_tags(mut self, add: impl Fn(Option<&T>, &mut Vec<Key>) + Send + Sync + 'static) -> Self {
        self.rules.result_tags = Some(Box::new(add));
        self
    }

    pub fn ttl<New: Lifetime<T, Marker>, Marker>(self, ttl: New) -> WithRules<Runner, T, New::OfValue, Unless> {
        let Rules { typed, comparison, unless, result_tags, .. } = self.rules;
        let (ttl, ttl_of_value) = ttl.split();
        WithRules {
            runner: self.runner,
            rules: Rules { typed, comparison, ttl, ttl_of_value, unless, result_tags },
            hides: AnyError,
        }
    }

    pub fn ttl_of_value<New: Fn(&T) -> Duration>(self, ttl: New) -> WithRules<Runner, T, New, Unless> {
        self.ttl::<New, ()>(ttl)
    }

    pub fn unless<New: Fn(&T) -> bool>(self, unless: New) -> WithRules<Runner, T, Ttl, New> {
        let Rules { typed, comparison, ttl, ttl_of_value, result_tags, .. } = self.rules;
        let rules = Rules { typed, comparison, ttl, ttl_of_value, unless: Some(unless), result_tags };
        WithRules { runner: self.runner, rules, hides: AnyError }
    }

    /// It comes after the other rules.
    #[allow(clippy::type_complexity, reason = "an alias cannot hold the closure")]
    pub fn fallback_if<F: FallibleForm, Test: Fn(&F::Error) -> bool>(
        self,
        _: Shape<F>,
        test: Test,
    ) -> WithRules<Runner, T, Ttl, Unless, FallbackIf<impl Fn(&F::Output) -> bool>> {
        let hides = FallbackIf(move |output: &F::Output| F::error(output).is_none_or(&test));
        WithRules { runner: self.runner, rules: self.rules, hides }
    }
}

impl<T, Ttl: Fn(&T) -> Duration, Unless: Fn(&T) -> bool> Rules<T, Ttl, Unless> {
    pub(crate) fn apply(&self, spec: &EntrySpec, value: Option<&T>, inputs: Inputs) -> Loaded {
        // Measured first, since the clone recurses as deep as the value goes.
        let copy = |value: &T| Ok((self.typed.erased.survey(value, spec.codec)?, (self.typed.erase)(value)));
        let mut result_tags = Vec::new();
        if let Some(add) = &self.result_tags {
            add(value, &mut result_tags);
        }
        Loaded {
            result_tags,
            derived_tags: Vec::new(),
            value: value.map(copy).transpose(),
            comparison: self.comparison,
            ttl: self.ttl,
            ttl_of_value: self.ttl_of_value.as_ref().zip(value).map(|(ttl, value)| ttl(value)),
            is_excluded: self.unless.as_ref().zip(value).is_some_and(|(unless, value)| unless(value)),
            inputs,
        }
    }
}

/// Lets a closure use an argument that the body takes: through a clone if there can be one, and else a reference.
pub struct Keep<'a, T: ?Sized>(KeepBorrowed<'a, T>);
pub struct KeepBorrowed<'a, T: ?Sized>(&'a T);

#[doc(hidden)]
pub fn keep<T: ?Sized>(value: &T) -> Keep<'_, T> {
    Keep(KeepBorrowed(value))
}

impl<T: Clone> Keep<'_, T> {
    pub fn kept(&self) -> Box<T> {
        Box::new(self.0.0.clone())
    }
}

impl<'a, T: ?Sized> KeepBorrowed<'a, T> {
    pub fn kept(&self) -> &'a T {
        self.0
    }
}

impl<'a, T: ?Sized> std::ops::Deref for Keep<'a, T> {
    type Target = KeepBorrowed<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
