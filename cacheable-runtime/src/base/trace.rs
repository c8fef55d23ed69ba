//! The spans of calls, puts and evictions. `docs/reference/operations.md` lists their fields. Also what `log_keys` hides.

use std::fmt::{self, Display, Formatter};

use tracing::field::Empty;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::{Span, debug_span, trace_span};

/// Where an answer came from.
#[derive(Clone, Copy)]
pub(crate) enum Tier {
    Memory,
    Redis,
    /// The load of another call.
    OtherLoad,
    Filter,
    Body,
}

#[inline(always)]
pub(crate) fn may_be_wanted() -> bool {
    STATIC_MAX_LEVEL >= LevelFilter::DEBUG && LevelFilter::current() >= LevelFilter::DEBUG
}

/// False if no subscriber wants the spans of [`local_hit`]. It costs one read.
#[inline(always)]
pub(crate) fn may_want_local_hits() -> bool {
    STATIC_MAX_LEVEL == LevelFilter::TRACE && LevelFilter::current() == LevelFilter::TRACE
}

/// It has the `TRACE` level, because a span costs many times what the hit does.
pub(crate) fn local_hit(function: &str, key: &dyn Display) {
    conclude(&trace_span!("cache.call", function, %key, outcome = Empty, tier = Empty), "hit", Tier::Memory);
}

const HIDDEN: &str = "(hidden by log_keys)";

/// A message from a codec or from a type's own code, which can quote a value. Only `{:#}` shows it, so a reason that
/// holds one is safe to log with `{}`.
#[derive(Debug)]
pub(crate) struct MayQuote(pub String);

impl Display for MayQuote {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        // serde takes this message from the type, and not from the value.
        let is_harmless = self.0.starts_with("missing field `");
        formatter.write_str(if formatter.alternate() || is_harmless { &self.0 } else { HIDDEN })
    }
}

impl std::error::Error for MayQuote {}

/// For `log_keys`: the text, or a mark in its place.
pub(crate) fn shown(logs_keys: bool, text: &dyn Display) -> &dyn Display {
    if logs_keys { text } else { &HIDDEN }
}

pub(crate) fn call(function: &str, key: &dyn Display) -> Span {
    debug_span!("cache.call", function, %key, outcome = Empty, tier = Empty, reason = Empty, evicted_by = Empty)
}

pub(crate) fn put(function: &str, key: &dyn Display) -> Span {
    debug_span!("cache.put", function, %key, outcome = Empty, tier = Empty)
}

pub(crate) fn eviction(kind: &str, key: &dyn Display) -> Span {
    debug_span!("cache.evict", kind, %key, outcome = Empty, tier = Empty)
}

#[inline]
pub(crate) fn conclude(span: &Span, outcome: &str, tier: Tier) {
    if !span.is_disabled() {
        span.record("outcome", outcome).record("tier", tier.name());
    }
}

impl Tier {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Redis => "redis",
            Self::OtherLoad => "other_load",
            Self::Filter => "filter",
            Self::Body => "body",
        }
    }
}
