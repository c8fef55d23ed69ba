//! Keys, built on the stack, in which no argument can pass for another.

pub(crate) mod column;
mod hidden_tag;
mod lists;
pub(crate) mod namespace;
mod number;
mod part;
pub(crate) mod row_tag;
mod tag_set;

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};

use serde::Serialize;
use sha2::{Digest, Sha256};

pub(crate) use self::hidden_tag::HiddenTag;
use self::lists::Lists;
pub(crate) use self::namespace::{Namespace, plain_name, qualify, qualify_name};
use self::number::LastNumber;
pub use self::part::part;
pub(crate) use self::part::{Compound, Direct};
pub(crate) use self::row_tag::{ItemTokens, is_row_tag, table_tag, tag_of_row, tokens_in};
pub(crate) use self::tag_set::TagSet;
use crate::base::Error;
use crate::value::canonical;

const INLINE_BYTES: usize = 80;
const MAX_BYTES: usize = 1024;
/// No escaped text holds this, since a `%` in it is always followed by two hex digits.
const HASH_MARK: &str = "%#";
const NAMESPACE_MARK: &str = "%in:";

/// The name of an entry or a tag, without the cache's prefix.
///
/// Make one with [`key!`](crate::key), or from a `&'static str`. A `String` is not accepted, because
/// text that was joined without escaping could name someone else's entry.
#[derive(Clone)]
pub struct Key {
    /// The text is `inline[..len]`, with zeros behind it, while it fits, and `spilled` after that.
    len: usize,
    inline: [u8; INLINE_BYTES],
    spilled: Vec<u8>,
    last_number: LastNumber,
    lists: Option<Box<Lists>>,
    /// An argument's `Display` or `Serialize` failed. Such a key is never read or written.
    is_broken: bool,
}

impl Key {
    /// The text that stands between the braces in Redis.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.inline.get(..self.len).unwrap_or(&self.spilled)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Eight bytes from the start of a key that is inline.
    #[inline]
    pub(crate) fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.inline.as_chunks().0[index])
    }

    #[inline]
    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Takes text whose placeholders are escaped already. Only what no key can hold is escaped.
    pub(crate) fn verbatim(text: &str) -> Self {
        let mut key = KeyBuilder::new();
        key.escaped(text, |c| matches!(c, '{' | '}'));
        key.finish()
    }

    /// What the keys of a namespace start with.
    pub(crate) fn of_namespace(name: &dyn fmt::Display) -> Self {
        let mut key = KeyBuilder::for_read();
        key.literal(NAMESPACE_MARK);
        key.display(name, false);
        key.literal(":");
        key.finish()
    }

    pub(crate) fn is_in_namespace(&self) -> bool {
        self.as_bytes().starts_with(NAMESPACE_MARK.as_bytes())
    }

    /// This key behind a namespace's prefix. It no longer stands for the items of its lists.
    pub(crate) fn within(self, prefix: Option<&Self>) -> Self {
        let Some(prefix) = prefix else { return self };
        let mut key = KeyBuilder::for_read();
        key.literal(prefix.as_str());
        key.literal(self.as_str());
        key.key.is_broken = prefix.is_broken || self.is_broken;
        key.finish()
    }
}

impl From<&'static str> for Key {
    fn from(text: &'static str) -> Self {
        Self::verbatim(text)
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_bytes().hash(state);
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(formatter)
    }
}

#[doc(hidden)]
pub struct KeyBuilder {
    key: Key,
    notes_lists: bool,
}

impl Default for KeyBuilder {
    fn default() -> Self {
        Self::new()
    }
}

#[doc(hidden)]
impl KeyBuilder {
    #[inline]
    pub fn new() -> Self {
        Self { notes_lists: true, ..Self::for_read() }
    }

    /// For the key of a read, which stands for one entry whatever it holds. It spares a hit an allocation.
    #[inline]
    pub fn for_read() -> Self {
        let key = Key {
            len: 0,
            inline: [0; INLINE_BYTES],
            spilled: Vec::new(),
            last_number: LastNumber::default(),
            lists: None,
            is_broken: false,
        };
        Self { key, notes_lists: false }
    }

    /// Appends text that needs no escaping.
    #[inline(always)]
    pub fn literal(&mut self, text: &str) {
        let (words, rest) = text.as_bytes().as_chunks();
        for &word in words {
            self.push(u64::from_le_bytes(word), 8);
        }
        if !rest.is_empty() {
            self.push(rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), rest.len());
        }
    }

    /// Appends the `count` low bytes of a word whose others are zero. Keys are written in the words that a local
    /// hit reads, because the processor stalls on a load that spans several recent stores.
    #[inline(always)]
    fn push(&mut self, word: u64, count: usize) {
        let (index, shifted) = (self.key.len / 8, u128::from(word) << (self.key.len % 8 * 8));
        match self.key.inline.as_chunks_mut().0.get_mut(index..index + 2) {
            Some([low, high]) => {
                *low = (u64::from_le_bytes(*low) | shifted as u64).to_le_bytes();
                *high = ((shifted >> 64) as u64).to_le_bytes();
            }
            _ => self.push_near_or_past_end(&word.to_le_bytes()[..count]),
        }
        self.key.len += count;
    }

    #[cold]
    fn push_near_or_past_end(&mut self, bytes: &[u8]) {
        let Key { len, inline, spilled, .. } = &mut self.key;
        if let Some(room) = inline.get_mut(*len..*len + bytes.len()) {
            return room.copy_from_slice(bytes);
        }
        spilled.extend_from_slice(inline.get(..*len).unwrap_or_default());
        spilled.extend_from_slice(bytes);
    }

    pub(crate) fn text_so_far(&self) -> &str {
        self.key.as_str()
    }

    /// Appends one placeholder that was written earlier.
    pub fn append(&mut self, fragment: &Self) {
        let start = self.key.len;
        self.literal(fragment.key.as_str());
        if fragment.key.lists.is_some() {
            self.end_list(start);
        }
        self.key.is_broken |= fragment.key.is_broken;
    }

    /// Appends a hash of the value that no map's or set's order changes.
    pub fn hash<T: Serialize + ?Sized>(&mut self, value: &T) {
        match canonical(value) {
            Some(bytes) => self.digest(&bytes),
            None => self.key.is_broken = true,
        }
    }

    #[inline]
    pub fn finish(mut self) -> Key {
        self.finish_in_place();
        self.key
    }

    /// Spares a hit the copy, which stalls on the bytes just written.
    #[inline]
    pub fn finish_in_place(&mut self) -> &Key {
        if !(1..=MAX_BYTES).contains(&self.key.len) {
            self.key = self.of_proper_length();
        }
        &self.key
    }

    #[cold]
    fn of_proper_length(&self) -> Key {
        let text = self.key.as_str();
        let mut key = Self::new();
        key.key.is_broken = self.key.is_broken;
        let uncut = |lists: &Lists| Box::new(Lists { spans: lists.spans.clone(), uncut: Some(text.to_owned()) });
        key.key.lists = self.key.lists.as_deref().map(uncut);
        if text.is_empty() {
            // Empty braces would put an entry's keys in different Cluster slots.
            key.literal("%blank");
        } else {
            key.literal(&text[..text.floor_char_boundary(MAX_BYTES - HASH_MARK.len() - 64)]);
            key.literal(HASH_MARK);
            key.digest(text.as_bytes());
        }
        key.key
    }

    fn digest(&mut self, bytes: &[u8]) {
        for byte in Sha256::digest(bytes) {
            self.hex(byte, "0123456789abcdef");
        }
    }

    fn hex(&mut self, byte: u8, digits: &str) {
        for digit in [byte >> 4, byte & 15].map(usize::from) {
            self.literal(&digits[digit..=digit]);
        }
    }

    /// Appends text with its control characters, and those that `is_special` picks, percent-escaped.
    #[inline]
    fn escaped(&mut self, mut text: &str, is_special: impl Fn(char) -> bool) {
        let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) && !is_special(char::from(byte));
        if !text.bytes().all(is_plain) {
            while let Some((at, special)) = text.char_indices().find(|&(_, c)| c.is_control() || is_special(c)) {
                self.literal(&text[..at]);
                for byte in special.encode_utf8(&mut [0; 4]).bytes() {
                    self.literal("%");
                    self.hex(byte, "0123456789ABCDEF");
                }
                text = &text[at + special.len_utf8()..];
            }
        }
        self.literal(text);
    }

    #[inline]
    fn text(&mut self, text: &str, in_list: bool) {
        self.escaped(text, |c| matches!(c, '%' | ':' | '{' | '}') || (in_list && c == ','));
    }

    fn display(&mut self, value: &dyn fmt::Display, in_list: bool) {
        let failed = write!(Escaper { key: self, in_list }, "{value}").is_err();
        self.key.is_broken |= failed;
    }
}

struct Escaper<'a> {
    key: &'a mut KeyBuilder,
    in_list: bool,
}

impl Write for Escaper<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.key.text(text, self.in_list);
        Ok(())
    }
}

/// A value's plain text, or `None` if its `Display` fails, where `to_string` would panic.
pub(crate) fn text_of(value: &dyn fmt::Display) -> Option<String> {
    let mut text = String::new();
    write!(text, "{value}").ok().map(|()| text)
}

/// A prefix, or a filter's or loader's name, goes into Redis keys and patterns as it is.
pub(crate) fn check_name(setting: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.' | ':' | '/');
    if (1..=128).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Error::setting(setting, format_args!("{name:?} must be 1 to 128 bytes of letters, digits and `_-.:/`")))
}
