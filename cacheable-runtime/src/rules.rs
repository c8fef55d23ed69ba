//! The options that look at a loaded value: a `ttl` closure and `unless`.

use std::time::Duration;

use crate::codec::Typed;
use crate::subject::Loaded;

pub struct Rules<T: 'static, Ttl = fn(&T) -> Duration, Unless = fn(&T) -> bool> {
    pub(crate) typed: &'static Typed<T>,
    ttl: Option<Ttl>,
    unless: Option<Unless>,
}

impl<T> Rules<T> {
    pub(crate) fn new(typed: &'static Typed<T>) -> Self {
        Self { typed, ttl: None, unless: None }
    }
}

/// Anything that runs a body under [`Rules`]. Its methods fix the types of the user's closures.
pub struct Ruled<Runner, T: 'static, Ttl = fn(&T) -> Duration, Unless = fn(&T) -> bool> {
    pub(crate) runner: Runner,
    pub(crate) rules: Rules<T, Ttl, Unless>,
}

impl<Runner, T, Ttl, Unless> Ruled<Runner, T, Ttl, Unless> {
    pub fn ttl<New: Fn(&T) -> Duration>(self, ttl: New) -> Ruled<Runner, T, New, Unless> {
        let Rules { typed, unless, .. } = self.rules;
        Ruled { runner: self.runner, rules: Rules { typed, ttl: Some(ttl), unless } }
    }

    pub fn unless<New: Fn(&T) -> bool>(self, unless: New) -> Ruled<Runner, T, Ttl, New> {
        let Rules { typed, ttl, .. } = self.rules;
        Ruled { runner: self.runner, rules: Rules { typed, ttl, unless: Some(unless) } }
    }
}

impl<T, Ttl: Fn(&T) -> Duration, Unless: Fn(&T) -> bool> Rules<T, Ttl, Unless> {
    pub(crate) fn apply(&self, value: Option<&T>) -> Loaded {
        Loaded {
            value: value.map(|value| (self.typed.erase)(value)),
            ttl: self.ttl.as_ref().zip(value).map(|(ttl, value)| ttl(value)),
            is_excluded: self.unless.as_ref().zip(value).is_some_and(|(unless, value)| unless(value)),
        }
    }
}
