//! A serializer that writes nothing, but reports a value's structure to an [`Observer`].

use std::any::type_name;
use std::fmt::Error;

use serde::ser::{self, Serialize, Serializer};

use super::{Limit, MAX_DEPTH, MAX_VALUE_BYTES};
use crate::base::BoxError;

/// The numbers are part of the hash behind `<#arg>`, and so of the stored format.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Node {
    Bool = 1,
    Integer = 2,
    Negative = 3,
    Float = 4,
    Text = 5,
    Bytes = 6,
    None = 7,
    Unit = 8,
    /// A field's or a variant's name, which takes no room in the value.
    Name = 9,
    Some = 10,
    List = 11,
    Set = 12,
    Map = 13,
    Pair = 14,
    Record = 15,
}

/// Where a field is in its struct's memory.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub size: usize,
    /// It lies before the field that was written just before it.
    pub is_before_previous: bool,
}

pub(super) trait Observer {
    fn leaf(&mut self, node: Node, bytes: &[u8]);
    /// A number that is `size` bytes wide.
    fn number(&mut self, node: Node, bytes: &[u8], _size: usize) {
        self.leaf(node, bytes);
    }
    fn open(&mut self, node: Node);
    fn close(&mut self);
    /// The child just reported takes at least this many bytes in its parent.
    fn child(&mut self, _size: usize) {}
    /// Names a struct, and then each of its fields. An enum's variants all have the empty name.
    fn declare(&mut self, _record: &'static str, _field: Option<&'static str>, _is_skipped: bool) {}
    fn locate(&mut self, _record: &'static str, _field: &'static str, _place: Place) {}
}

/// Gives the value's depth. It stops with a [`Limit`] before the stack is at risk, or the walk takes long.
pub(super) fn walk<T: Serialize + ?Sized>(
    value: &T,
    is_human_readable: bool,
    observer: &mut dyn Observer,
) -> Result<usize, BoxError> {
    let mut walker =
        Walker { observer, is_human_readable, record: Record::default(), depth: 0, deepest: 0, nodes: 0, limit: None };
    let result = walker.child(value);
    match walker.limit {
        Some(limit) => Err(limit.into()),
        None => Ok(result.map(|()| walker.deepest)?),
    }
}

struct Walker<'a> {
    observer: &'a mut dyn Observer,
    is_human_readable: bool,
    record: Record,
    depth: usize,
    deepest: usize,
    /// Each takes a byte or more when it is encoded.
    nodes: usize,
    limit: Option<Limit>,
}

/// The struct whose fields are being reported.
#[derive(Clone, Copy, Default)]
struct Record {
    name: &'static str,
    /// The address and the type of the last one.
    last_field: (usize, &'static str),
}

impl Walker<'_> {
    fn leaf(&mut self, node: Node, bytes: &[u8]) -> Result<(), Error> {
        self.observer.leaf(node, bytes);
        Ok(())
    }

    fn signed(&mut self, value: i128, size: usize) {
        let node = if value < 0 { Node::Negative } else { Node::Integer };
        self.observer.number(node, &value.unsigned_abs().to_be_bytes(), size);
    }

    fn unsigned(&mut self, value: u128, size: usize) {
        self.observer.number(Node::Integer, &value.to_be_bytes(), size);
    }

    fn float(&mut self, value: f64, size: usize) {
        self.observer.number(Node::Float, &value.to_be_bytes(), size);
    }

    fn stop(&mut self, limit: Limit) -> Result<(), Error> {
        self.limit = Some(limit);
        Err(Error)
    }

    fn expect(&mut self, nodes: usize) -> Result<(), Error> {
        if self.nodes.saturating_add(nodes) > MAX_VALUE_BYTES { self.stop(Limit::Size) } else { Ok(()) }
    }

    fn descend<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        if self.depth > MAX_DEPTH {
            return self.stop(Limit::Depth);
        }
        self.deepest = self.deepest.max(self.depth);
        let record = self.record;
        self.depth += 1;
        let result = value.serialize(&mut *self);
        self.depth -= 1;
        self.record = record;
        result
    }

    fn item<T: Serialize + ?Sized>(&mut self, value: &T, size: usize) -> Result<(), Error> {
        self.expect(1)?;
        self.nodes += 1;
        self.descend(value)?;
        self.observer.child(size);
        Ok(())
    }

    fn child<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.item(value, size_of_val(value))
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Error> {
        self.observer.declare(self.record.name, Some(name), false);
        let field = (std::ptr::from_ref(value).addr(), type_name::<T>());
        let previous = std::mem::replace(&mut self.record.last_field, field);
        // With `serialize_with`, serde passes a temporary in place of the field.
        let is_in_struct = |(_, name): (usize, &str)| !name.contains("::__SerializeWith");
        let is_before_previous = field.0 < previous.0 && is_in_struct(field) && is_in_struct(previous);
        self.observer.locate(self.record.name, name, Place { size: size_of_val(value), is_before_previous });
        self.observer.leaf(Node::Name, name.as_bytes());
        self.child(value)
    }

    fn begin_record(&mut self, name: &'static str) {
        self.record = Record { name, ..Record::default() };
        self.observer.declare(name, None, false);
    }

    fn open(&mut self, node: Node) -> Result<&mut Self, Error> {
        self.observer.open(node);
        Ok(self)
    }

    fn variant(&mut self, name: &str) -> Result<&mut Self, Error> {
        self.open(Node::Record)?.leaf(Node::Name, name.as_bytes())?;
        Ok(self)
    }

    fn close(&mut self) -> Result<(), Error> {
        self.observer.close();
        Ok(())
    }
}

macro_rules! numbers {
    ($($method:ident($number:ty) => $report:ident),*) => {$(
        fn $method(self, value: $number) -> Result<(), Error> {
            self.$report(value.into(), size_of::<$number>());
            Ok(())
        }
    )*};
}

impl Serializer for &mut Walker<'_> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    numbers! {
        serialize_i8(i8) => signed, serialize_i16(i16) => signed, serialize_i32(i32) => signed,
        serialize_i64(i64) => signed, serialize_i128(i128) => signed,
        serialize_u8(u8) => unsigned, serialize_u16(u16) => unsigned, serialize_u32(u32) => unsigned,
        serialize_u64(u64) => unsigned, serialize_u128(u128) => unsigned,
        serialize_f32(f32) => float, serialize_f64(f64) => float
    }

    fn serialize_bool(self, value: bool) -> Result<(), Error> {
        self.observer.number(Node::Bool, &[u8::from(value)], 1);
        Ok(())
    }

    fn serialize_char(self, value: char) -> Result<(), Error> {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result<(), Error> {
        self.leaf(Node::Text, value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Result<(), Error> {
        self.leaf(Node::Bytes, value)
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.leaf(Node::None, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        self.open(Node::Some)?.descend(value)?;
        self.observer.child(size_of_val(value));
        self.close()
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.leaf(Node::Unit, &[])
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<(), Error> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<(), Error> {
        self.leaf(Node::Name, variant.as_bytes())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<(), Error> {
        self.descend(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        self.variant(variant)?.child(value)?;
        self.close()
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self, Error> {
        self.expect(len.unwrap_or(0))?;
        self.observer.open(Node::List);
        Ok(self)
    }

    /// serde has no notion of a set, so the collection's name is the only sign that its order is chance.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<(), Error> {
        let is_set = type_name::<I>().split('<').next().is_some_and(|name| name.ends_with("HashSet"));
        self.open(if is_set { Node::Set } else { Node::List })?;
        let items = items.into_iter();
        self.expect(items.size_hint().0)?;
        for item in items {
            self.item(&item, 0)?;
        }
        self.close()
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        self.observer.open(Node::Record);
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Self, Error> {
        self.serialize_tuple(len)
    }

    fn serialize_tuple_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Self, Error> {
        self.variant(variant)?;
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        self.observer.open(Node::Map);
        Ok(self)
    }

    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Self, Error> {
        self.begin_record(name);
        self.serialize_tuple(len)
    }

    fn serialize_struct_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Self, Error> {
        self.begin_record("");
        self.variant(variant)?;
        Ok(self)
    }

    fn is_human_readable(&self) -> bool {
        self.is_human_readable
    }
}

macro_rules! compounds {
    ($($compound:ident::$method:ident($($name:ident)?) => $report:ident),*) => {$(
        impl ser::$compound for &mut Walker<'_> {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<(), Error> {
                self.$report($($name,)? value)
            }

            $(fn skip_field(&mut self, $name: &'static str) -> Result<(), Error> {
                self.observer.declare(self.record.name, Some($name), true);
                Ok(())
            })?

            fn end(self) -> Result<(), Error> {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element() => child,
    SerializeTuple::serialize_element() => child,
    SerializeTupleStruct::serialize_field() => child,
    SerializeTupleVariant::serialize_field() => child,
    SerializeStruct::serialize_field(name) => field,
    SerializeStructVariant::serialize_field(name) => field
}

impl ser::SerializeMap for &mut Walker<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.open(Node::Pair)?.child(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.child(value)?;
        self.close()?;
        self.observer.child(0);
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        self.close()
    }
}
