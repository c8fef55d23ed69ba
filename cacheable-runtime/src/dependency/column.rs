//! A column's value in a tag. Rust and PostgreSQL must write equal values as the same text, or an eviction would miss its
//! entry without a sign. So only a few types are allowed, and `Display` is not enough.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::key::{Direct, Key, KeyBuilder};

const ROW_MARK: &str = "%row:";

/// The types of column that a Rust type can be compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Integer,
    Text,
    Boolean,
    Uuid,
}

/// A [`Kind`] as a type, which a closure can return without being called.
pub struct KindOf<const KIND: u8>;

pub trait HasKind {
    const KIND: Kind;
}

impl<const KIND: u8> HasKind for KindOf<KIND> {
    const KIND: Kind = [Kind::Integer, Kind::Text, Kind::Boolean, Kind::Uuid][KIND as usize];
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be compared safely with a column",
    label = "`reads` takes an integer, a string, a `bool`, a `Uuid`, or an `Option` of one",
    note = "for a newtype, name its field, as in `id.0`; for a list, write `id in ids`; or else read the bare table"
)]
pub trait Column {
    type Kind: HasKind;

    fn write(&self, tag: &mut KeyBuilder);
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        #[diagnostic::do_not_recommend]
        impl Column for $integer {
            type Kind = KindOf<{ Kind::Integer as u8 }>;

            fn write(&self, tag: &mut KeyBuilder) {
                self.write_to(tag);
            }
        }
    )*};
}
integers!(i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize);

#[diagnostic::do_not_recommend]
impl Column for str {
    type Kind = KindOf<{ Kind::Text as u8 }>;

    /// `char(n)` ignores spaces at the end. For other types, leaving them out only evicts more.
    fn write(&self, tag: &mut KeyBuilder) {
        self.trim_end_matches(' ').write_to(tag);
    }
}

#[diagnostic::do_not_recommend]
impl Column for bool {
    type Kind = KindOf<{ Kind::Boolean as u8 }>;

    fn write(&self, tag: &mut KeyBuilder) {
        tag.literal(if *self { "t" } else { "f" });
    }
}

#[cfg(feature = "uuid")]
#[diagnostic::do_not_recommend]
impl Column for uuid::Uuid {
    type Kind = KindOf<{ Kind::Uuid as u8 }>;

    fn write(&self, tag: &mut KeyBuilder) {
        tag.literal(self.hyphenated().encode_lower(&mut Self::encode_buffer()));
    }
}

#[diagnostic::do_not_recommend]
impl<T: Column> Column for Option<T> {
    type Kind = T::Kind;

    fn write(&self, tag: &mut KeyBuilder) {
        match self {
            Some(value) => value.write(tag),
            None => tag.literal("%none"),
        }
    }
}

macro_rules! pointers {
    ($([$($generics:tt)*] $pointer:ty => $target:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Column for $pointer {
            type Kind = <$target as Column>::Kind;

            fn write(&self, tag: &mut KeyBuilder) {
                <$target as Column>::write(self, tag);
            }
        }
    )*};
}
pointers!([T: Column + ?Sized] &T => T, [] String => str, [] Box<str> => str, [] Arc<str> => str, [] Cow<'_, str> => str);

/// Begins the tag of a dependency's rows.
pub fn row(token: u64) -> KeyBuilder {
    let mut tag = KeyBuilder::for_read();
    tag.literal(ROW_MARK);
    token.write_to(&mut tag);
    tag
}

/// Adds the next column's value.
pub fn column<V: Column + ?Sized>(tag: &mut KeyBuilder, value: &V) {
    tag.literal(":");
    value.write(tag);
}

/// The same tag, from the text that PostgreSQL sends.
#[cfg(feature = "postgres")]
pub(crate) fn tag_of_row(token: u64, values: &[Option<String>]) -> Key {
    let mut tag = row(token);
    values.iter().for_each(|value| column(&mut tag, value));
    tag.finish()
}

/// A row is the same in every namespace.
pub(crate) fn is_row_tag(tag: &Key) -> bool {
    tag.as_bytes().starts_with(ROW_MARK.as_bytes())
}

/// The kind of an expression that may have no value yet, such as one of the result. The closure is never called.
pub fn kind<K: HasKind>(_: impl FnOnce() -> Option<K>) -> Kind {
    K::KIND
}

/// What such a closure ends with.
pub fn kind_of<V: Column + ?Sized>(_: &V) -> Option<V::Kind> {
    None
}

/// Gives such a closure an item's type.
pub fn item<List: IntoIterator>(_: List) -> Option<List::Item> {
    None
}
