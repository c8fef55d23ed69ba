//! All the tags of one entry, as the store knows them: those that are declared, of rows, and of its namespace.

use super::namespace::{Namespace, qualify};
use super::row_tag::is_row_tag;
use super::{HiddenTag, Key};

/// An entry's header counts them in one byte.
const MAX_TAGS: usize = 255;

/// Each tag is there once, with the items of its lists.
#[derive(Clone, Default)]
pub(crate) struct TagSet {
    /// Those of the kind [`HiddenTag::Tenants`] come last.
    all: Vec<Key>,
    /// How many come before those. An entry of format 1 has no others.
    pub own_count: usize,
}

impl TagSet {
    /// The entry's `key` is not qualified yet, and is left out for tags that are added later. `None` if there are too many.
    #[inline]
    pub fn new(namespace: Option<&Namespace>, key: Option<&Key>, declared: &[Key]) -> Option<Self> {
        let mut plain: Vec<Key> = Vec::new();
        for tag in declared {
            for tag in tag.with_items(MAX_TAGS)? {
                if !plain.contains(&tag) {
                    plain.push(tag);
                }
            }
            (plain.len() <= MAX_TAGS).then_some(())?;
        }
        let Some(own) = namespace else { return Some(Self { own_count: plain.len(), all: plain }) };
        let qualified = |tag: &Key| if is_row_tag(tag) { tag.clone() } else { qualify(namespace, tag.clone()) };
        let mut all: Vec<Key> = plain.iter().map(qualified).chain(own.tags().iter().cloned()).collect();
        let own_count = all.len();
        let subjects = plain.iter().filter(|tag| !is_row_tag(tag) && Some(*tag) != key).chain(key);
        all.extend(subjects.map(|subject| HiddenTag::Tenants.of(subject)));
        (own_count <= MAX_TAGS).then_some(Self { all, own_count })
    }

    /// The tags that a result adds to these. `None` if there are too many, or one is broken.
    pub fn added_by(&self, namespace: Option<&Namespace>, of_result: &[Key]) -> Option<Vec<Key>> {
        let Self { all, own_count } = Self::new(namespace, None, of_result)?;
        let count = self.own_count + all[..own_count].iter().filter(|tag| !self.contains(tag)).count();
        let is_sound = count <= MAX_TAGS && !of_result.iter().any(Key::is_broken);
        is_sound.then(|| all.into_iter().filter(|tag| !self.contains(tag)).collect())
    }
}

impl std::ops::Deref for TagSet {
    type Target = [Key];

    #[inline(always)]
    fn deref(&self) -> &[Key] {
        &self.all
    }
}
