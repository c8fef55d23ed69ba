//! The most frequent items of a stream, in fixed memory.

use std::hash::Hash;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

const KEPT: usize = 128;

/// A key or a caller, and about how often it was seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ranked {
    /// The key or the caller.
    pub name: String,
    /// An estimate.
    pub count: u64,
}

/// A HeavyKeeper sketch, made when its first item arrives.
pub(crate) struct TopK<T: Ord + Clone + Hash>(Option<heavykeeper::TopK<T>>);

impl<T: Ord + Clone + Hash> Default for TopK<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Ord + Clone + Hash> TopK<T> {
    pub fn add<Item>(&mut self, item: &Item)
    where
        T: std::borrow::Borrow<Item>,
        Item: Hash + Eq + ToOwned<Owned = T> + ?Sized,
    {
        self.0.get_or_insert_with(|| heavykeeper::TopK::new(KEPT, 4096, 2, 0.9)).add(item, 1);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn items(&self) -> impl Iterator<Item = (T, u64)> + use<T> {
        self.0.as_ref().map(heavykeeper::TopK::list).unwrap_or_default().into_iter().map(|node| (node.item, node.count))
    }
}

/// Adds up equal names, and keeps the highest.
pub fn rank(counts: impl Iterator<Item = (String, u64)>, limit: usize) -> Vec<Ranked> {
    let mut sums: HashMap<String, u64> = HashMap::default();
    for (name, count) in counts {
        let sum = sums.entry(name).or_default();
        *sum = sum.saturating_add(count);
    }
    let mut ranked: Vec<Ranked> = sums.into_iter().map(|(name, count)| Ranked { name, count }).collect();
    ranked.sort_unstable_by(|one, other| other.count.cmp(&one.count).then_with(|| one.name.cmp(&other.name)));
    ranked.truncate(limit);
    ranked
}
