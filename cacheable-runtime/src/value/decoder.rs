//! A layer between a codec's deserializer and a type. It limits the depth, and can find a field that the type never
//! writes.

use std::alloc::Layout;
use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::fmt;

use foldhash::{HashMap, HashSet};
use serde::de::value::{U64Deserializer, UnitDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, IgnoredAny, MapAccess, SeqAccess, VariantAccess,
    Visitor,
};

use super::Limit;
use super::layout::{Measured, Members, Seen, Struct, is_derived_field};
use super::walk::Place;
use crate::base::BoxError;

type Names = &'static [&'static str];

/// What a value's `Serialize` showed.
#[derive(Default)]
pub(super) struct WrittenFields {
    /// Each struct, with no field and with each field that it wrote or reported as skipped. An enum's variants all have
    /// the empty name.
    pub names: HashSet<(&'static str, Option<&'static str>)>,
    /// By struct and field. With these, the decoder also looks for fields that serde never shows.
    pub places: Option<HashMap<(&'static str, &'static str), Place>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum UnwrittenField {
    /// Holds the field's name, among the struct's aliases.
    #[error("the field `{0}` is read but never written, as with `#[serde(skip_serializing)]`")]
    OnlyRead(String),
    /// Holds the struct's name.
    #[error(
        "`{0}` has a field that is never written, as with `#[serde(skip)]`. Remove that, or derive `PartialEq` so that \
         an annotated function stores the values whose field has its default"
    )]
    Skipped(&'static str),
}

/// The state of one decoding.
pub(super) struct Decoder<'a> {
    is_human_readable: bool,
    levels_left: Cell<usize>,
    is_too_deep: Cell<bool>,
    written: Option<&'a WrittenFields>,
    /// The structs that have been tested, by their fields. One test covers all values of a type.
    tested: RefCell<HashSet<Names>>,
    /// The struct that is being tested, or that failed the test.
    suspect: Cell<Option<Test>>,
    /// The structs whose size has been compared with that of their fields.
    sized: RefCell<HashSet<Struct>>,
    /// One that is too large for its fields.
    too_large: Cell<Option<&'static str>>,
    is_interrupted: Cell<bool>,
}

/// serde lists a struct's aliases among its fields, so a name that was not written proves nothing. But a derived
/// visitor also takes a field by its number. It is offered the number after the last written field, and passes if it
/// ignores or refuses that.
#[derive(Clone, Copy)]
struct Test {
    name: &'static str,
    fields: Names,
    written: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(is_human_readable: bool, max_depth: usize, written: Option<&'a WrittenFields>) -> Self {
        Self {
            is_human_readable,
            levels_left: Cell::new(max_depth),
            is_too_deep: Cell::new(false),
            written,
            tested: RefCell::default(),
            suspect: Cell::new(None),
            sized: RefCell::default(),
            too_large: Cell::new(None),
            is_interrupted: Cell::new(false),
        }
    }

    /// The decoding was given up to measure a field, and must begin again.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.get()
    }

    pub fn decode<'de, T: DeserializeOwned, D>(&self, deserializer: D) -> Result<T, BoxError>
    where
        D: Deserializer<'de, Error: Send + Sync + 'static>,
    {
        let result = T::deserialize(self.wrap(deserializer));
        // These come first, because a type can swallow the error that reported them.
        self.own_error()?;
        Ok(result?)
    }

    fn own_error(&self) -> Result<(), BoxError> {
        if self.is_too_deep.get() {
            return Err(Limit::Depth.into());
        }
        if let (Some(test), Some(written)) = (self.suspect.get(), self.written) {
            let unwritten = test.fields.iter().filter(|&&field| !written.names.contains(&(test.name, Some(field))));
            return Err(UnwrittenField::OnlyRead(unwritten.copied().collect::<Vec<_>>().join("` or `")).into());
        }
        self.too_large.get().map_or(Ok(()), |name| Err(UnwrittenField::Skipped(name).into()))
    }

    #[inline]
    fn wrap<X>(&self, inner: X) -> Layer<'_, X> {
        Layer { inner, decoder: self }
    }

    #[inline]
    fn descend<T, E: de::Error>(&self, visit: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let levels_left = self.levels_left.get();
        if levels_left == 0 {
            self.is_too_deep.set(true);
            return Err(E::custom(Limit::Depth));
        }
        self.levels_left.set(levels_left - 1);
        let result = visit();
        self.levels_left.set(levels_left);
        result
    }

    #[inline]
    fn visit_struct<V>(&self, name: &'static str, fields: Names, visitor: V) -> StructVisitor<'_, V> {
        StructVisitor {
            layer: self.wrap(visitor),
            test: self.written.and_then(|written| self.test(written, name, fields)),
        }
    }

    fn test(&self, written: &WrittenFields, name: &'static str, fields: Names) -> Option<Box<Test>> {
        let is_new = written.names.contains(&(name, None)) && self.tested.borrow_mut().insert(fields);
        let count = || fields.iter().filter(|&&field| written.names.contains(&(name, Some(field)))).count();
        is_new
            .then(count)
            .filter(|&written| written < fields.len())
            .map(|written| Box::new(Test { name, fields, written }))
    }

    /// The struct that `V` builds, if its size is still to be checked.
    #[inline]
    fn struct_to_check<'de, V: Visitor<'de>>(&self, fields: Names) -> Option<Struct> {
        self.written?.places.as_ref()?;
        Struct::of::<V>(fields).filter(|found| self.sized.borrow_mut().insert(*found))
    }

    /// `record` is the name that serde has for the struct.
    fn check_size(&self, record: &'static str, checked: Struct, fields: &[Layout]) {
        let seen = || {
            let mut seen = Seen::default();
            let places = self.written.iter().flat_map(|written| written.places.iter().flatten());
            for ((_, field), place) in places.filter(|((name, _), _)| *name == record) {
                if checked.fields.contains(field) {
                    seen.is_reordered |= place.is_before_previous;
                } else {
                    seen.unread_bytes += place.size;
                }
            }
            seen
        };
        if checked.has_more_than(fields, seen) {
            self.too_large.set(Some(checked.name));
        }
    }
}

/// Passes each of serde's calls on, and wraps what they hand over.
struct Layer<'a, X> {
    inner: X,
    decoder: &'a Decoder<'a>,
}

macro_rules! pass_requests_on {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($argument,)* self.decoder.wrap(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Layer<'_, D> {
    type Error = D::Error;

    pass_requests_on! {
        deserialize_any() deserialize_ignored_any() deserialize_identifier() deserialize_bool() deserialize_char()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_str() deserialize_string() deserialize_bytes()
        deserialize_byte_buf() deserialize_option() deserialize_unit() deserialize_seq() deserialize_map()
        deserialize_unit_struct(name: &'static str) deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize) deserialize_enum(name: &'static str, variants: Names)
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        let layer = self.decoder.wrap(visitor);
        match self.decoder.struct_to_check::<V>(&[]) {
            Some(checked) => self.inner.deserialize_tuple_struct(name, len, TupleVisitor { layer, name, checked }),
            None => self.inner.deserialize_tuple_struct(name, len, layer),
        }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        if let Some(checked) = self.decoder.struct_to_check::<V>(fields) {
            match checked.measured() {
                Measured::Partly(known) => {
                    self.decoder.is_interrupted.set(true);
                    return Err(checked.measure_next(known, visitor));
                }
                Measured::Fully(layouts) => self.decoder.check_size(name, checked, &layouts),
                Measured::NoStruct => {}
            }
        }
        self.inner.deserialize_struct(name, fields, self.decoder.visit_struct(name, fields, visitor))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.decoder.is_human_readable
    }
}

macro_rules! pass_leaves_on {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        #[inline]
        fn $method<E: de::Error>(self $(, $value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

macro_rules! pass_compounds_on {
    ($($method:ident($access:ident))*) => {$(
        #[inline]
        fn $method<A: $access<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            self.decoder.descend(|| self.inner.$method(self.decoder.wrap(access)))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Layer<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(formatter)
    }

    pass_leaves_on! {
        visit_bool(value: bool) visit_char(value: char) visit_f32(value: f32) visit_f64(value: f64)
        visit_i8(value: i8) visit_i16(value: i16) visit_i32(value: i32) visit_i64(value: i64) visit_i128(value: i128)
        visit_u8(value: u8) visit_u16(value: u16) visit_u32(value: u32) visit_u64(value: u64) visit_u128(value: u128)
        visit_str(value: &str) visit_borrowed_str(value: &'de str) visit_string(value: String)
        visit_bytes(value: &[u8]) visit_borrowed_bytes(value: &'de [u8]) visit_byte_buf(value: Vec<u8>)
        visit_none() visit_unit()
    }

    pass_compounds_on! {
        visit_some(Deserializer) visit_newtype_struct(Deserializer)
        visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Layer<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.decoder.wrap(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Layer<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.decoder.wrap(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Layer<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.decoder.wrap(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.decoder.wrap(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Layer<'a, A> {
    type Error = A::Error;
    type Variant = Layer<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.inner.variant_seed(self.decoder.wrap(seed))?;
        Ok((name, self.decoder.wrap(variant)))
    }
}

impl<'de, D: VariantAccess<'de>> VariantAccess<'de> for Layer<'_, D> {
    type Error = D::Error;

    pass_requests_on!(tuple_variant(len: usize));

    #[inline]
    fn unit_variant(self) -> Result<(), D::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, D::Error> {
        self.inner.newtype_variant_seed(self.decoder.wrap(seed))
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.struct_variant(fields, self.decoder.visit_struct("", fields, visitor))
    }
}

/// Checks the size of a tuple struct.
struct TupleVisitor<'a, V> {
    layer: Layer<'a, V>,
    name: &'static str,
    checked: Struct,
}

impl<'de, V: Visitor<'de>> Visitor<'de> for TupleVisitor<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.expecting(formatter)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        let (decoder, mut members) = (self.layer.decoder, Members { items, layouts: Vec::new() });
        let value = self.layer.visit_seq(&mut members)?;
        decoder.check_size(self.name, self.checked, &members.layouts);
        Ok(value)
    }
}

struct StructVisitor<'a, V> {
    layer: Layer<'a, V>,
    test: Option<Box<Test>>,
}

impl<'de, V: Visitor<'de>> Visitor<'de> for StructVisitor<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.expecting(formatter)
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.layer.visit_seq(items)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        let Layer { inner: visitor, decoder } = self.layer;
        let fields = Fields { entries: decoder.wrap(entries), test: self.test, has_ended: false };
        decoder.descend(|| visitor.visit_map(fields))
    }
}

/// A struct's stored fields, and then the one of its [`Test`].
struct Fields<'a, A> {
    entries: Layer<'a, A>,
    test: Option<Box<Test>>,
    has_ended: bool,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        if self.has_ended {
            return Ok(None);
        }
        let mut seed = Some(seed);
        if let Some(key) = self.entries.next_key_seed(Lent(&mut seed))? {
            return Ok(Some(key));
        }
        self.has_ended = true;
        let (Some(test), Some(seed)) = (&self.test, seed) else { return Ok(None) };
        if !is_derived_field::<S>() {
            return Ok(None);
        }
        let key = seed.deserialize(U64Deserializer::<A::Error>::new(test.written as u64)).ok();
        if key.is_some() {
            self.entries.decoder.suspect.set(Some(**test));
        }
        Ok(key)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        if !self.has_ended {
            return self.entries.next_value_seed(seed);
        }
        if type_name::<S::Value>() != type_name::<IgnoredAny>() {
            return Err(de::Error::custom("a field was not written"));
        }
        self.entries.decoder.suspect.set(None);
        seed.deserialize(UnitDeserializer::new())
    }
}

/// A seed that its owner keeps if no entry is left to use it on.
struct Lent<'a, S>(&'a mut Option<S>);

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Lent<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.0.take().ok_or_else(|| de::Error::custom("a seed was used twice"))?.deserialize(deserializer)
    }
}
