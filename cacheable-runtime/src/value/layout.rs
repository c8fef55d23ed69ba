//! Finding a field that serde never shows, such as one with `#[serde(skip)]`, by the room that it takes.
//!
//! A derived visitor gives away the size of its struct, and the size of each field that it is asked to read. Room that
//! padding cannot explain holds another field. An enum's variant has no size of its own, so it is not checked.

use std::alloc::Layout;
use std::any::type_name;
use std::marker::PhantomData;
use std::sync::LazyLock;

use foldhash::HashMap;
use parking_lot::RwLock;
use serde::de::value::U64Deserializer;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The fields of each struct, as far as they have been measured.
static MEASURED: LazyLock<RwLock<HashMap<Struct, Measured>>> = LazyLock::new(RwLock::default);

/// A struct with a derived `Deserialize`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Struct {
    pub name: &'static str,
    /// With their aliases. A tuple struct has none.
    pub fields: &'static [&'static str],
    layout: Layout,
}

#[derive(Clone)]
pub(super) enum Measured {
    /// The first fields, in the order of their declaration.
    Partly(Vec<Layout>),
    Fully(Vec<Layout>),
    /// The visitor builds an enum with `tag` and `content`, which serde reads as a struct.
    NoStruct,
}

/// What a struct's `Serialize` adds to what its visitor shows.
#[derive(Default)]
pub(super) struct Seen {
    /// Of the fields that are written but never read.
    pub unread_bytes: usize,
    /// The compiler has changed the order of the fields, so the struct is not `repr(C)`.
    pub is_reordered: bool,
}

impl Struct {
    /// `None` for a visitor that is not derived, since it could build anything from its fields.
    pub fn of<'de, V: Visitor<'de>>(fields: &'static [&'static str]) -> Option<Self> {
        let is_derived = type_name::<V>().contains("::__Visitor");
        is_derived.then(|| Self { name: type_name::<V::Value>(), fields, layout: Layout::new::<V::Value>() })
    }

    pub fn measured(&self) -> Measured {
        MEASURED.read().get(self).cloned().unwrap_or(Measured::Partly(Vec::new()))
    }

    /// Measures the field after the `known` ones. The visitor gets no value and fails, so each field costs one attempt
    /// to decode, once in a process. A stored value would not do, since it lacks the fields with `skip_serializing_if`.
    pub fn measure_next<'de, V: Visitor<'de>, E: de::Error>(&self, known: Vec<Layout>, visitor: V) -> E {
        let mut question = Question { known, answer: Measured::NoStruct, error: PhantomData::<E> };
        drop(visitor.visit_map(&mut question));
        let mut all = MEASURED.write();
        // Another thread may have got further meanwhile.
        let is_news = match all.get(self) {
            Some(Measured::Partly(fields)) => fields.len() == question.known.len(),
            other => other.is_none(),
        };
        if is_news {
            all.insert(*self, question.answer);
        }
        interruption()
    }

    /// Whether these fields and their padding leave room that only another field explains.
    pub fn has_more_than(&self, fields: &[Layout], seen: impl FnOnce() -> Seen) -> bool {
        let padded = |bytes: usize| bytes.next_multiple_of(self.layout.align());
        let bytes: usize = fields.iter().map(Layout::size).sum();
        if self.layout.size() <= padded(bytes) {
            return false;
        }
        let Seen { unread_bytes, is_reordered } = seen();
        let in_declared_order =
            fields.iter().fold(0_usize, |end, field| end.next_multiple_of(field.align()) + field.size());
        let most = if is_reordered { bytes } else { in_declared_order };
        self.layout.size() > padded(most + unread_bytes)
    }
}

/// Whether `S` reads the name of a field for a derived visitor, which also takes the field's number.
pub(super) fn is_derived_field<'de, S: DeserializeSeed<'de>>() -> bool {
    type_name::<S::Value>().ends_with("::__Field")
}

fn interruption<E: de::Error>() -> E {
    E::custom("a field was being measured")
}

/// Offers a visitor one field by its number, and notes which type it then asks for.
struct Question<E> {
    known: Vec<Layout>,
    answer: Measured,
    error: PhantomData<E>,
}

impl<'de, E: de::Error> MapAccess<'de> for Question<E> {
    type Error = E;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, E> {
        if !is_derived_field::<S>() {
            return Err(interruption());
        }
        // Past the last field, the visitor refuses the number or ignores the value.
        self.answer = Measured::Fully(self.known.clone());
        seed.deserialize(U64Deserializer::new(self.known.len() as u64)).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, _: S) -> Result<S::Value, E> {
        if type_name::<S::Value>() != type_name::<IgnoredAny>() {
            self.answer = Measured::Partly([&self.known[..], &[Layout::new::<S::Value>()]].concat());
        }
        Err(interruption())
    }
}

/// Measures the members of a tuple struct while they are read.
pub(super) struct Members<A> {
    pub items: A,
    pub layouts: Vec<Layout>,
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Members<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.layouts.push(Layout::new::<S::Value>());
        self.items.next_element_seed(seed)
    }
}
