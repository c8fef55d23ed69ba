//! Settings that take the place of one function's options.

use std::time::Duration;

use crate::function::policy::Policy;

/// What [`Builder::function`](crate::Builder::function) changes about a function, whatever its attribute says.
///
/// ```
/// # use std::time::Duration;
/// use cacheable_runtime::{Cache, Overrides};
///
/// let builder = Cache::builder()
///     .function("Users::find", Overrides::new().ttl(Duration::from_secs(60)))
///     .function("report", Overrides::new().off(true));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Overrides {
    pub(crate) ttl: Option<Duration>,
    null_ttl: Option<Duration>,
    fallback: Option<Duration>,
    off: Option<bool>,
}

impl Overrides {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the place of `ttl`. A `ttl` that comes from the value is often a deadline, so this only shortens it.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Takes the place of `null_ttl`.
    pub fn null_ttl(self, null_ttl: Duration) -> Self {
        Self { null_ttl: Some(null_ttl), ..self }
    }

    /// Takes the place of `fallback`.
    pub fn fallback(self, fallback: Duration) -> Self {
        Self { fallback: Some(fallback), ..self }
    }

    /// Puts this function alone in [`Mode::EvictOnly`](crate::Mode::EvictOnly).
    pub fn off(self, off: bool) -> Self {
        Self { off: Some(off), ..self }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.off == Some(true)
    }

    pub(crate) fn then(self, later: Self) -> Self {
        Self {
            ttl: later.ttl.or(self.ttl),
            null_ttl: later.null_ttl.or(self.null_ttl),
            fallback: later.fallback.or(self.fallback),
            off: later.off.or(self.off),
        }
    }

    #[inline(always)]
    pub(crate) fn apply(&self, policy: Policy) -> Policy {
        Policy {
            null_ttl: self.null_ttl.or(policy.null_ttl),
            fallback: self.fallback.unwrap_or(policy.fallback),
            ..policy
        }
    }
}
