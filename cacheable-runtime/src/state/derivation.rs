//! What one load of a function with `reads = auto` has read. The driver adds each statement before it sends it.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::cache::Cache;
use crate::base::wakes::WakeWatch;
use crate::entry::Loaded;
use crate::follow::ReadsCheck;
use crate::function::{Count, Function, Site};
use crate::inputs::{Dependencies, Gap, Inputs};
use crate::invalidation::Invalidation;
use crate::key::Key;
use crate::store::Removal;

/// Every derived entry has the tag of its function, which begins with this.
pub(crate) const FUNCTION_TAG: &str = "%derived:";
const STRAYED: &str = "its body awaits something other than its pool, such as another pool, a task, a lock, a timer \
    or HTTP: run each statement through the `Pool`, or if the wait gives no data, or only what `reads` declares, write `trusts = [waits]`";
const NO_STATEMENT: &str = "its body ran no statement through a pool of `cacheable-sqlx`";

pub(crate) struct Derivation {
    pub cache: Cache,
    pub site: &'static Site,
    /// `None` with `trusts = [waits]`.
    pub wakes: Option<Arc<WakeWatch>>,
    check: Option<Arc<ReadsCheck>>,
    /// `None` once the body has ended. A task that it spawned may still run statements.
    found: Mutex<Option<Found>>,
}

#[derive(Default)]
struct Found {
    tags: HashSet<Key>,
    tokens: Vec<u64>,
    has_statement: bool,
    obstacle: Option<Obstacle>,
}

/// Why a result cannot be stored.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Obstacle {
    /// Such as a token that has not come yet.
    Passing,
    /// With a reason that quotes no value.
    Lasting(String),
}

impl Obstacle {
    pub fn lasting(reason: &str) -> Self {
        Self::Lasting(reason.to_owned())
    }
}

impl Derivation {
    /// `None` without `reads = auto`.
    pub fn begin(cache: &Cache, site: &'static Site, check: Option<&Arc<ReadsCheck>>) -> Option<Arc<Self>> {
        let wakes = (!site.trusts()?.contains(&"waits")).then(Arc::default);
        let (cache, check, found) = (cache.clone(), check.cloned(), Mutex::new(Some(Found::default())));
        let derivation = Self { cache, site, wakes, check, found };
        derivation.explain(|| site.name().to_owned());
        Some(Arc::new(derivation))
    }

    pub fn function(&self) -> &Function {
        self.cache.inner.functions.of(self.site)
    }

    pub fn trusts(&self) -> &'static [&'static str] {
        self.site.trusts().unwrap_or_default()
    }

    pub fn is_open(&self) -> bool {
        self.found.lock().is_some()
    }

    /// Inside `explain_reads`, where nothing is stored and no follower is needed.
    pub fn is_explained(&self) -> bool {
        self.check.as_ref().is_some_and(|check| check.explanation.is_some())
    }

    pub fn explain(&self, line: impl FnOnce() -> String) {
        if let Some(explanation) = self.check.as_ref().and_then(|check| check.explanation.as_ref()) {
            *explanation.lock() += &(line() + "\n");
        }
    }

    pub fn is_obstructed(&self) -> bool {
        self.found.lock().as_ref().is_none_or(|found| matches!(found.obstacle, Some(Obstacle::Lasting(_))))
    }

    pub fn tag_count(&self) -> usize {
        self.found.lock().as_ref().map_or(0, |found| found.tags.len())
    }

    /// This process had the tokens before the statement was sent.
    pub fn add_statement(&self, tags: Vec<Key>, tokens: Vec<u64>) {
        if let Some(found) = &mut *self.found.lock() {
            found.has_statement = true;
            found.tags.extend(tags);
            found.tokens.extend(tokens);
            found.tokens.sort_unstable();
            found.tokens.dedup();
        }
    }

    pub fn obstruct(&self, obstacle: Obstacle) {
        self.explain(|| match &obstacle {
            Obstacle::Passing => "    not stored this time: a statement failed, or took too long".to_owned(),
            Obstacle::Lasting(reason) => format!("    uncached: {reason}"),
        });
        if let Some(found) = &mut *self.found.lock()
            && !matches!(found.obstacle, Some(Obstacle::Lasting(_)))
        {
            found.obstacle = Some(obstacle);
        }
    }

    /// The body has succeeded. Gives its result the tags of its rows, or a gap.
    pub fn conclude(&self, loaded: &mut Loaded) {
        let Found { tags, tokens, has_statement, obstacle } = self.found.lock().take().unwrap_or_default();
        let (function, inputs) = (self.function(), &loaded.inputs);
        let has_nested_reads = inputs.dependencies.as_ref().is_some_and(|all| !all.followed.is_empty());
        let own_tag = Key::verbatim(&format!("{FUNCTION_TAG}{}", function.name));
        let has_strayed = self.wakes.as_ref().is_some_and(|wakes| wakes.has_strayed());
        if has_strayed && !self.is_explained() && function.deriving.stop() {
            self.cache.inner.invalidator.deliver_unawaited(Invalidation::Remove(Removal::Tag, own_tag.clone()));
        }
        let has_spent_budget = self.wakes.as_ref().is_some_and(|wakes| wakes.has_spent_budget());
        let obstacle = match obstacle {
            _ if has_strayed || has_spent_budget || function.deriving.is_stopped() => Some(Obstacle::lasting(STRAYED)),
            None if !has_statement && !has_nested_reads && inputs.gap.is_none() => {
                Some(Obstacle::lasting(NO_STATEMENT))
            }
            other => other,
        };
        let added = match obstacle {
            None => {
                function.deriving.end_streak();
                loaded.derived_tags = tags.into_iter().chain([own_tag]).collect();
                let dependencies = Dependencies { followed: tokens, ..Dependencies::default() };
                Inputs { dependencies: Some(Arc::new(dependencies)), ..Inputs::default() }
            }
            Some(Obstacle::Passing) => Inputs::of_gap(Gap::Overtaken),
            Some(Obstacle::Lasting(reason)) => {
                self.report_refusal(&reason);
                Inputs::of_gap(Gap::Underived)
            }
        };
        loaded.inputs = loaded.inputs.and(&added);
    }

    fn report_refusal(&self, reason: &str) {
        let function = self.function();
        if self.is_explained() {
            return self.explain(|| format!("{} is not cached: {reason}", function.name));
        }
        function.count(Count::Unstorable);
        if function.deriving.note_refusal(reason) {
            tracing::warn!(function = function.name, ?reason, "a function with `reads = auto` runs uncached");
        }
    }
}
