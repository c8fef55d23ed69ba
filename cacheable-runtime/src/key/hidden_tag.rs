//! Tags that no user writes, and that go when the key or tag in their name is evicted.
//!
//! A store keeps such a tag beside its subject, so one step removes both.

use std::borrow::Cow;

use super::{Key, KeyBuilder};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HiddenTag {
    /// An entry has it if its body used the entry under that key.
    Used,
    /// An entry in a namespace has it for its key and for each of its tags. Only a write outside all namespaces removes it.
    Tenants,
}

impl HiddenTag {
    fn mark(self) -> &'static str {
        match self {
            Self::Used => "%used:",
            Self::Tenants => "%tenants:",
        }
    }

    /// It is never cut for its length, so its subject can be read from it.
    pub fn of(self, subject: &Key) -> Key {
        let mut tag = KeyBuilder::for_read();
        tag.literal(self.mark());
        tag.literal(subject.as_str());
        tag.key
    }
}

impl Key {
    /// For a hidden tag, its kind and its subject. Any other tag is its own subject.
    #[inline]
    pub(crate) fn split_hidden(&self) -> (Option<HiddenTag>, Cow<'_, Self>) {
        if self.as_bytes().first() == Some(&b'%') {
            for kind in [HiddenTag::Used, HiddenTag::Tenants] {
                if let Some(subject) = self.as_str().strip_prefix(kind.mark()) {
                    return (Some(kind), Cow::Owned(Self::verbatim(subject)));
                }
            }
        }
        (None, Cow::Borrowed(self))
    }

    /// A tag whose name an entry holds.
    pub(crate) fn stored_tag(text: &str) -> Self {
        let hidden = |kind: HiddenTag| Some(kind.of(&Self::verbatim(text.strip_prefix(kind.mark())?)));
        hidden(HiddenTag::Used).or_else(|| hidden(HiddenTag::Tenants)).unwrap_or_else(|| Self::verbatim(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_key_is_still_the_subject_of_its_tag() {
        let key = Key::verbatim(&"k".repeat(5000));
        let tag = Key::stored_tag(HiddenTag::Used.of(&key).as_str());
        assert_eq!(tag.split_hidden(), (Some(HiddenTag::Used), Cow::Borrowed(&key)));
        assert_eq!(key.split_hidden(), (None, Cow::Borrowed(&key)));
    }
}
