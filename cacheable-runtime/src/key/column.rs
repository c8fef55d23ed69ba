//! A column's value in a tag. Rust and PostgreSQL must write equal values as the same text, or an eviction would miss its
//! entry without a sign. So only a few types are allowed, and `Display` is not enough.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::key::{Direct, KeyBuilder};

/// No value's own text has it, since that is escaped.
pub(super) const NONE: &str = "%none";
/// Stands for any date outside the years 1 to 9999, which each side writes in its own way.
pub(super) const FAR_DATE: &str = "far";

/// The types of column that a Rust type can be compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Integer,
    Text,
    Boolean,
    Uuid,
    Date,
}

/// The Rust type of a value in `reads`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueType {
    pub(crate) kind: Kind,
    pub(crate) is_optional: bool,
}

/// A [`Kind`] as a type, which a closure can return without being called.
pub struct KindOf<const KIND: u8>;
pub struct Optional<K>(K);

pub trait HasKind {
    const TYPE: ValueType;
}

impl<const KIND: u8> HasKind for KindOf<KIND> {
    const TYPE: ValueType = ValueType {
        kind: [Kind::Integer, Kind::Text, Kind::Boolean, Kind::Uuid, Kind::Date][KIND as usize],
        is_optional: false,
    };
}

impl<K: HasKind> HasKind for Optional<K> {
    const TYPE: ValueType = ValueType { is_optional: true, ..K::TYPE };
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be compared safely with a column",
    label = "`reads` takes an integer, a string, a `bool`, a `Uuid`, a date, or an `Option` of one",
    note = "for a newtype, name its field, as in `id.0`; for a list, write `id in ids`",
    note = "a date needs the feature `chrono` or `time`; for a time or any other type, list the table with no columns"
)]
pub trait Column {
    type Kind: HasKind;

    fn write(&self, tag: &mut KeyBuilder);
}

macro_rules! columns {
    ($kind:ident: $($type:ty),* => $write:expr) => {$(
        #[diagnostic::do_not_recommend]
        impl Column for $type {
            type Kind = KindOf<{ Kind::$kind as u8 }>;

            fn write(&self, tag: &mut KeyBuilder) {
                let write: fn(&Self, &mut KeyBuilder) = $write;
                write(self, tag);
            }
        }
    )*};
}
columns!(Integer: i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize => Direct::write_to);
// `char(n)` ignores spaces at the end. For other types, leaving them out only evicts more.
columns!(Text: str => |text, tag| text.trim_end_matches(' ').write_to(tag));
columns!(Boolean: bool => |&is_true, tag| tag.literal(if is_true { "t" } else { "f" }));
#[cfg(feature = "uuid")]
columns!(Uuid: uuid::Uuid => |id, tag| tag.literal(id.hyphenated().encode_lower(&mut Self::encode_buffer())));
#[cfg(feature = "chrono")]
columns!(Date: chrono::NaiveDate => |date, tag| write_date(tag, chrono::Datelike::year(date), date));
#[cfg(feature = "time")]
columns!(Date: time::Date => |date, tag| write_date(tag, date.year(), date));

#[cfg(any(feature = "chrono", feature = "time"))]
fn write_date(tag: &mut KeyBuilder, year: i32, iso_date: &dyn std::fmt::Display) {
    if (1..=9999).contains(&year) { tag.literal(&iso_date.to_string()) } else { tag.literal(FAR_DATE) }
}

#[diagnostic::do_not_recommend]
impl<T: Column> Column for Option<T> {
    type Kind = Optional<T::Kind>;

    fn write(&self, tag: &mut KeyBuilder) {
        match self {
            Some(value) => value.write(tag),
            None => tag.literal(NONE),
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

/// Adds the next column's value.
pub fn column<V: Column + ?Sized>(tag: &mut KeyBuilder, value: &V) {
    tag.literal(":");
    value.write(tag);
}

/// The kind of an expression that may have no value yet, such as one of the result. The closure is never called.
pub fn kind<K: HasKind>(_: impl FnOnce() -> Option<K>) -> ValueType {
    K::TYPE
}

/// What such a closure ends with.
pub fn kind_of<V: Column + ?Sized>(_: &V) -> Option<V::Kind> {
    None
}

/// Gives such a closure an item's type.
pub fn item<List: IntoIterator>(_: List) -> Option<List::Item> {
    None
}

/// Gives such a closure an argument's type.
pub fn no_argument<T>() -> Option<T> {
    None
}
