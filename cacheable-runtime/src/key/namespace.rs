//! A part of a cache with keys, tags and filters of its own.
//!
//! Its keys and tags start with `%in:<name>:`. No argument can give that text, since its `%` would be escaped. Its entries
//! also carry a tag of the namespace, so that one eviction clears them all, and [`HiddenTag::Tenants`] for their key and each
//! tag, so that one eviction outside all namespaces reaches them in every namespace.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use crate::key::row_tag::is_row_tag;
use crate::key::{HiddenTag, Key, MAX_TAGS, distinct_tags, text_of};

pub(crate) struct Namespace {
    /// Outermost first.
    names: Vec<String>,
    prefix: Key,
    /// One for each name.
    tags: Vec<Key>,
}

impl Namespace {
    pub fn new(outer: Option<&Self>, name: &dyn Display) -> Arc<Self> {
        let (mut names, mut tags) = outer.map(|outer| (outer.names.clone(), outer.tags.clone())).unwrap_or_default();
        let prefix = Key::of_namespace(name).within(outer.map(|outer| &outer.prefix));
        names.push(text_of(name).unwrap_or_default());
        tags.push(Key::from("%all").within(Some(&prefix)));
        Arc::new(Self { names, prefix, tags })
    }

    pub fn from_names(names: &[String]) -> Option<Arc<Self>> {
        names.iter().fold(None, |outer: Option<Arc<Self>>, name| Some(Self::new(outer.as_deref(), name)))
    }

    /// Its name's `Display` failed.
    pub fn is_broken(&self) -> bool {
        self.prefix.is_broken()
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The tags that all its entries have. The last is its own, and the others are those of the namespaces around it.
    pub fn tags(&self) -> &[Key] {
        &self.tags
    }

    fn tags_of_entry(&self, key: Option<&Key>, plain: Vec<Key>) -> Option<EntryTags> {
        let qualified = |tag: &Key| if is_row_tag(tag) { tag.clone() } else { qualify(Some(self), tag.clone()) };
        let mut all: Vec<Key> = plain.iter().map(qualified).chain(self.tags.iter().cloned()).collect();
        let own_count = all.len();
        let subjects = plain.iter().filter(|tag| !is_row_tag(tag) && Some(*tag) != key).chain(key);
        all.extend(subjects.map(|subject| HiddenTag::Tenants.of(subject)));
        (own_count <= MAX_TAGS).then_some(EntryTags { all, own_count })
    }
}

/// The key or tag as the store knows it. Expand its lists first.
pub(crate) fn qualify(namespace: Option<&Namespace>, key: Key) -> Key {
    key.within(namespace.map(|namespace| &namespace.prefix))
}

/// The name of a filter or a job as the store knows it.
pub(crate) fn qualify_name<'a>(namespace: Option<&Namespace>, name: &'a str) -> Cow<'a, str> {
    namespace.map_or(name.into(), |namespace| format!("{name}{}", namespace.prefix).into())
}

/// The name that [`qualify_name`] was given. A name itself holds no `%`.
pub(crate) fn plain_name(qualified: &str) -> &str {
    qualified.split_once('%').map_or(qualified, |(name, _)| name)
}

/// Tags as the store knows them, each once.
#[derive(Clone, Default)]
pub(crate) struct EntryTags {
    /// Those of the kind [`HiddenTag::Tenants`] come last.
    pub all: Vec<Key>,
    /// How many come before those.
    pub own_count: usize,
}

/// The tags of an entry. Its `key` is not qualified yet, and is left out for tags that are added later. `None` if there are too many.
#[inline]
pub(crate) fn tags_of_entry(namespace: Option<&Namespace>, key: Option<&Key>, declared: &[Key]) -> Option<EntryTags> {
    let tags = distinct_tags(declared)?;
    match namespace {
        None => Some(EntryTags { own_count: tags.len(), all: tags }),
        Some(namespace) => namespace.tags_of_entry(key, tags),
    }
}
