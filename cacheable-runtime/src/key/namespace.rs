//! A part of a cache with keys, tags and filters of its own.
//!
//! Its keys and tags start with `%in:<name>:`. No argument can give that text, since its `%` would be escaped. Its entries
//! also carry a tag of the namespace, so that one eviction clears them all, and a hidden tag for their key and each
//! tag, so that one eviction outside all namespaces reaches them in every namespace.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use crate::key::{Key, text_of};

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
