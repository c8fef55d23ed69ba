//! What a running body depends on. Each cached call inside the body adds to it, and the entry is stored with all of it.
//!
//! A nested call adds its key and tags, with their tokens, *before* it reads. So an eviction that the read has missed also
//! removes a token, and the outer entry is a miss from then on.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::inputs::UnfollowedServer;
use crate::inputs::tags::{CellSet, TagCells};
use crate::key::Key;

/// The most tags that one body's entries have from nested calls. Each costs every hit in Redis one read.
pub(crate) const MAX_DEPENDENCIES: usize = 50_000;

/// What an entry depends on, beyond the tags that its reader knows.
#[derive(Clone, Default)]
pub(crate) struct Dependencies {
    /// Each with its token in the store. In memory the tokens mean nothing, and `cells` take their place.
    pub tags: Vec<(Key, u64)>,
    /// The follower's tokens for the `reads` of nested calls.
    pub followed: Vec<u64>,
    /// The tags as this process knows them. Empty for an entry that was just read from another machine.
    pub cells: TagCells,
}

impl Dependencies {
    pub fn names(&self) -> impl Iterator<Item = &Key> + Clone {
        self.tags.iter().map(|(tag, _)| tag)
    }
}

/// Why a value has inputs that its dependencies do not cover. A later one is graver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gap {
    /// The store did not give the tokens. Degraded mode needs none.
    NoTokens,
    /// A nested call answered with a backup. Storing the result would make that stale value look new.
    Backup,
    /// A tag was evicted while the body ran, or the tags of a nested call's result are not known.
    Overtaken,
    Unfollowed,
    /// A driver has shown it for a body with declared `reads`.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only a driver can tell"))]
    Server(UnfollowedServer),
    Transaction,
    BrokenKey,
    OtherCache,
    TooMany,
    /// A driver has shown that the body may have written, or seen uncommitted rows. So no other call may have the value.
    Underived,
    /// The value is one tenant's, so no other call may have it either.
    TenantInShared,
}

impl Gap {
    /// What the user can change. `None` for a gap that passes by itself, or that was logged where it arose.
    pub fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::NoTokens | Self::Backup | Self::Overtaken | Self::Underived => return None,
            Self::Unfollowed => "its body calls a function whose `reads` are not followed",
            Self::Server(server) => server.reason(),
            Self::Transaction => {
                "its body calls a cached function in a transaction, whose snapshot may be older than an eviction: \
                 call the query itself there"
            }
            Self::BrokenKey => "its body calls a cached function whose key or tags could not be built",
            Self::OtherCache => {
                "its body calls a function that uses another cache, whose evictions cannot reach it: give both one cache"
            }
            Self::TooMany => {
                "its body used over 50,000 keys and tags, counted once for each id of a batch: cache a smaller part"
            }
            Self::TenantInShared => {
                "it is shared by all tenants, but its body used one tenant's entry: give the inner function \
                 `shared = true` too, or take that from this one"
            }
        })
    }
}

/// All that is known of where a value came from.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    pub dependencies: Option<Arc<Dependencies>>,
    /// The value may lack a write that a replica has yet to get, or that is yet to commit. So it lives only this long, counted
    /// from when its lock was granted.
    pub short_ttl: Option<Duration>,
    pub gap: Option<Gap>,
}

impl Inputs {
    pub fn of_gap(gap: Gap) -> Self {
        Self { gap: Some(gap), ..Self::default() }
    }

    pub fn shorten(&mut self, short_ttl: Option<Duration>) {
        self.short_ttl = self.short_ttl.into_iter().chain(short_ttl).min();
    }

    pub fn and(&self, other: &Self) -> Self {
        let both = ReadSet::default();
        both.add(self);
        both.add(other);
        both.close(1)
    }

    pub fn tags(&self) -> &[(Key, u64)] {
        self.dependencies.as_ref().map_or(&[], |dependencies| &dependencies.tags)
    }
}

#[derive(Default)]
pub(crate) struct ReadSet(Mutex<Collected>);

#[derive(Default)]
struct Collected {
    /// In the order of their first use.
    tags: Vec<(Key, u64)>,
    /// The place of each in `tags`.
    places: HashMap<Key, usize>,
    followed: Vec<u64>,
    cells: CellSet,
    /// All but the dependencies.
    rest: Inputs,
    /// The body has ended. A task that it spawned may still make calls.
    is_closed: bool,
}

impl ReadSet {
    pub fn is_open(&self) -> bool {
        !self.0.lock().is_closed
    }

    pub fn add(&self, inputs: &Inputs) {
        let collected = &mut *self.0.lock();
        if collected.is_closed {
            return;
        }
        collected.rest.shorten(inputs.short_ttl);
        collected.note_gap(inputs.gap);
        if let Some(dependencies) = &inputs.dependencies
            && collected.rest.gap < Some(Gap::TooMany)
        {
            collected.add_dependencies(dependencies);
        }
    }

    /// For a body whose result fills this many entries.
    pub fn close(&self, entries: usize) -> Inputs {
        let closed = Collected { is_closed: true, ..Collected::default() };
        let mut collected = std::mem::replace(&mut *self.0.lock(), closed);
        if collected.tags.len().saturating_mul(entries) > MAX_DEPENDENCIES {
            collected.note_gap(Some(Gap::TooMany));
        }
        let Collected { tags, followed, cells, rest, .. } = collected;
        if tags.is_empty() && followed.is_empty() {
            return rest;
        }
        // Such a value is not kept, and each id of a batch would copy the cells.
        let cells = if rest.gap >= Some(Gap::TooMany) { Default::default() } else { cells.into() };
        Inputs { dependencies: Some(Arc::new(Dependencies { tags, followed, cells })), ..rest }
    }
}

impl Collected {
    fn note_gap(&mut self, gap: Option<Gap>) {
        self.rest.gap = self.rest.gap.max(gap);
    }

    fn add_dependencies(&mut self, Dependencies { tags, followed, cells }: &Dependencies) {
        for (tag, token) in tags {
            let place = *self.places.entry(tag.clone()).or_insert(self.tags.len());
            match self.tags.get(place) {
                None => self.tags.push((tag.clone(), *token)),
                Some((_, first)) if first != token && self.rest.gap.is_none() => self.note_gap(Some(Gap::Overtaken)),
                Some(_) => {}
            }
        }
        for token in followed {
            if !self.followed.contains(token) {
                self.followed.push(*token);
            }
        }
        self.cells.add(cells);
        if self.tags.len() > MAX_DEPENDENCIES {
            self.note_gap(Some(Gap::TooMany));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn using(tags: impl IntoIterator<Item = (usize, u64)>) -> Inputs {
        let tags = tags.into_iter().map(|(tag, token)| (Key::verbatim(&tag.to_string()), token)).collect();
        Inputs { dependencies: Some(Arc::new(Dependencies { tags, ..Dependencies::default() })), ..Inputs::default() }
    }

    #[test]
    fn a_tag_counts_once_and_must_keep_its_token() {
        let same = using([(1, 7), (2, 8)]).and(&using([(1, 7)]));
        assert_eq!((same.tags().len(), same.gap), (2, None));
        assert_eq!(same.and(&using([(2, 9)])).gap, Some(Gap::Overtaken));
    }

    #[test]
    fn the_entries_of_a_batch_share_the_limit() {
        for (entries, gap) in [(100, None), (101, Some(Gap::TooMany))] {
            let read_set = ReadSet::default();
            read_set.add(&using((0..MAX_DEPENDENCIES / 100).map(|tag| (tag, 1))));
            assert_eq!(read_set.close(entries).gap, gap);
        }
    }

    #[test]
    fn the_shortest_life_and_the_gravest_gap_count() {
        let short = |millis, gap| Inputs { short_ttl: Some(Duration::from_millis(millis)), ..Inputs::of_gap(gap) };
        let both = short(5, Gap::NoTokens).and(&short(9, Gap::OtherCache)).and(&Inputs::default());
        assert_eq!((both.short_ttl, both.gap), (Some(Duration::from_millis(5)), Some(Gap::OtherCache)));
    }
}
