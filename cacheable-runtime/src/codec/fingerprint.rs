//! A hash of a type's serde outline: the names and kinds of its fields, at every depth.
//!
//! Without it, a struct that gained an `Option` field would read old entries as if that field were
//! `None`. serde shows a type only to a deserializer, one field after another, and a field such as a
//! UUID refuses made-up data. So each field is reached in a run of its own that skips its siblings.

use std::any::TypeId;
use std::cell::RefCell;

use foldhash::HashMap;
use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};
use xxhash_rust::xxh3::xxh3_64;

/// Cuts off types that contain themselves.
const MAX_DEPTH: usize = 24;
const MAX_RUNS: usize = 4096;

pub(super) fn of<T: DeserializeOwned + 'static>() -> u64 {
    thread_local!(static KNOWN: RefCell<HashMap<TypeId, u64>> = RefCell::default());
    let id = TypeId::of::<T>();
    KNOWN.with_borrow(|known| known.get(&id).copied()).unwrap_or_else(|| {
        let fingerprint = xxh3_64(outline(|tracer| drop(T::deserialize(tracer))).as_bytes());
        KNOWN.with_borrow_mut(|known| known.insert(id, fingerprint));
        fingerprint
    })
}

fn outline(run: fn(Tracer<'_>)) -> String {
    let mut explorer = Explorer { run, path: Vec::new(), enclosing: Vec::new(), runs: 0 };
    explorer.describe()
}

/// What a run found at the end of its path.
#[derive(Clone, Copy, Default, PartialEq)]
struct Found {
    kind: &'static str,
    /// The visitor's type, which tells a recursive type from one that only looks alike.
    visitor: &'static str,
    names: &'static [&'static str],
    children: usize,
    /// Counted on the way there.
    made_up_enums: usize,
}

struct Explorer {
    run: fn(Tracer<'_>),
    path: Vec<usize>,
    enclosing: Vec<Found>,
    runs: usize,
}

impl Explorer {
    fn describe(&mut self) -> String {
        let mut found = Found::default();
        (self.run)(Tracer { path: Some(&self.path), found: &mut found });
        self.runs += 1;
        if self.path.len() == MAX_DEPTH || self.runs > MAX_RUNS || self.enclosing.contains(&found) {
            return "..".to_owned();
        }
        self.enclosing.push(found);
        let mut children = Vec::new();
        for child in 0..found.children {
            self.path.push(child);
            children.push(format!("{}:{}", found.names.get(child).unwrap_or(&""), self.describe()));
            self.path.pop();
        }
        self.enclosing.pop();
        // The codecs write names, so the order of fields is free to change.
        if !found.names.is_empty() {
            children.sort_unstable();
        }
        format!("{}({})", found.kind, children.join(","))
    }
}

/// Follows `path` and records what is there. Off the path it makes up a value, for a map's key or an
/// earlier member of a tuple.
struct Tracer<'a> {
    path: Option<&'a [usize]>,
    found: &'a mut Found,
}

/// The inside of a compound, entered to reach the child `target`.
struct Inside<'a> {
    target: Option<usize>,
    rest: &'a [usize],
    found: &'a mut Found,
    names: &'static [&'static str],
    next: usize,
    len: usize,
}

impl<'a> Tracer<'a> {
    fn enter<V>(
        self,
        kind: &'static str,
        names: &'static [&'static str],
        children: usize,
    ) -> Result<Inside<'a>, Error> {
        let (target, rest) = match self.path {
            Some([]) => {
                *self.found = Found { kind, visitor: std::any::type_name::<V>(), names, children, made_up_enums: 0 };
                return Err(Error::custom("found"));
            }
            Some([target, rest @ ..]) => (Some(*target), rest),
            // A made-up enum could recurse without end.
            None if kind == "enum" && self.found.made_up_enums > MAX_DEPTH => return Err(Error::custom("too deep")),
            None => (None, &[][..]),
        };
        self.found.made_up_enums += usize::from(kind == "enum" && target.is_none());
        Ok(Inside { target, rest, found: self.found, names, next: 0, len: children })
    }
}

impl Inside<'_> {
    fn child(&mut self, index: usize) -> Tracer<'_> {
        Tracer { path: (self.target == Some(index)).then_some(self.rest), found: self.found }
    }

    fn name(&self, index: usize) -> BorrowedStrDeserializer<'static, Error> {
        BorrowedStrDeserializer::new(self.names.get(index).unwrap_or(&""))
    }
}

macro_rules! leaves {
    ($($method:ident $kind:literal $visit:ident($($made_up:expr)?),)*) => {$(
        fn $method<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
            self.enter::<V>($kind, &[], 0)?;
            visitor.$visit($($made_up)?)
        }
    )*};
}

impl Deserializer<'static> for Tracer<'_> {
    type Error = Error;

    leaves! {
        deserialize_any "any" visit_unit(),
        deserialize_ignored_any "any" visit_unit(),
        deserialize_unit "unit" visit_unit(),
        deserialize_bool "bool" visit_bool(false),
        deserialize_i8 "i8" visit_i8(1),
        deserialize_i16 "i16" visit_i16(1),
        deserialize_i32 "i32" visit_i32(1),
        deserialize_i64 "i64" visit_i64(1),
        deserialize_i128 "i128" visit_i128(1),
        deserialize_u8 "u8" visit_u8(1),
        deserialize_u16 "u16" visit_u16(1),
        deserialize_u32 "u32" visit_u32(1),
        deserialize_u64 "u64" visit_u64(1),
        deserialize_u128 "u128" visit_u128(1),
        deserialize_f32 "f32" visit_f32(1.0),
        deserialize_f64 "f64" visit_f64(1.0),
        deserialize_char "char" visit_char('a'),
        deserialize_str "text" visit_str(""),
        deserialize_string "text" visit_str(""),
        deserialize_identifier "text" visit_str(""),
        // The length of a UUID, the commonest key of this kind.
        deserialize_bytes "bytes" visit_bytes(&[0; 16]),
        deserialize_byte_buf "bytes" visit_bytes(&[0; 16]),
    }

    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut inside = self.enter::<V>("option", &[], 1)?;
        if inside.target.is_some() { visitor.visit_some(inside.child(0)) } else { visitor.visit_none() }
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        let inside = self.enter::<V>("list", &[], 1)?;
        visitor.visit_seq(Inside { len: usize::from(inside.target.is_some()), ..inside })
    }

    fn deserialize_tuple<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.enter::<V>("tuple", &[], len)?)
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.enter::<V>("map", &[], 2)?)
    }

    fn deserialize_struct<V: Visitor<'static>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let inside = self.enter::<V>("struct", fields, fields.len())?;
        if inside.target.is_some() { visitor.visit_map(inside) } else { visitor.visit_seq(inside) }
    }

    fn deserialize_enum<V: Visitor<'static>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.enter::<V>("enum", variants, variants.len())?)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl de::SeqAccess<'static> for Inside<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let index = self.next;
        self.next += 1;
        (index < self.len).then(|| seed.deserialize(self.child(index))).transpose()
    }
}

/// Offers one entry at most: a struct's field on the path, or a map's key and value.
impl de::MapAccess<'static> for Inside<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.next += 1;
        match self.target.filter(|_| self.next == 1) {
            None => Ok(None),
            Some(_) if self.names.is_empty() => seed.deserialize(self.child(0)).map(Some),
            Some(field) => seed.deserialize(self.name(field)).map(Some),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.child(self.target.unwrap_or(1)))
    }
}

impl<'a> de::EnumAccess<'static> for Inside<'a> {
    type Error = Error;
    type Variant = Tracer<'a>;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Tracer<'a>), Error> {
        let variant = seed.deserialize(self.name(self.target.unwrap_or(0)))?;
        Ok((variant, Tracer { path: self.target.map(|_| self.rest), found: self.found }))
    }
}

impl de::VariantAccess<'static> for Tracer<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.enter::<()>("unit", &[], 0).map(drop)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'static>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_struct("", fields, visitor)
    }
}

#[cfg(test)]
#[allow(dead_code)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::Ipv4Addr;
    use std::sync::Arc;

    use serde::Deserialize;

    use super::*;

    fn outline_of<T: DeserializeOwned>() -> String {
        outline(|tracer| drop(T::deserialize(tracer)))
    }

    #[derive(Deserialize)]
    struct Refusing(#[serde(deserialize_with = "refuse")] u8);

    fn refuse<'de, D: Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
        String::deserialize(from).and(Err(de::Error::custom("no")))
    }

    #[derive(Deserialize)]
    enum Role {
        Guest,
        Admin { since: u32 },
    }

    #[derive(Deserialize)]
    struct User {
        id: Refusing,
        roles: BTreeMap<String, Vec<Role>>,
        boss: Option<Box<User>>,
    }

    #[test]
    fn the_outline_reaches_past_fields_that_refuse_made_up_data() {
        assert_eq!(
            outline_of::<User>(),
            "struct(boss:option(:..),id:text(),roles:map(:text(),:list(:enum(Admin:struct(since:u32()),Guest:unit()))))"
        );
    }

    #[test]
    fn pointers_and_field_order_make_no_difference() {
        #[derive(Deserialize)]
        struct One {
            a: String,
            b: Vec<Ipv4Addr>,
        }
        #[derive(Deserialize)]
        struct Other {
            b: Box<[Ipv4Addr]>,
            a: Arc<str>,
        }
        assert_eq!(of::<One>(), of::<Arc<Other>>());
        assert_ne!(of::<One>(), of::<Vec<One>>());
    }

    #[test]
    fn a_type_that_contains_itself_ends() {
        #[derive(Deserialize)]
        enum Endless {
            More(Box<Endless>, u8),
        }
        #[derive(Deserialize)]
        struct Tree(Vec<Tree>);
        assert_eq!(outline_of::<Endless>(), "enum(More:tuple(:..,:()))");
        assert_eq!(outline_of::<Tree>(), "list(:..)");
    }
}
