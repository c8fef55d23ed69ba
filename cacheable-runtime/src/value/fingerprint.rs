//! A hash of a type's serde outline: the names and kinds of its fields, at every depth.
//!
//! Without it, a struct that gained an `Option` field would read old entries as if that field were
//! `None`. serde shows a type only to a deserializer, one field after another, and a field such as a
//! UUID refuses made-up data. So each field is reached in a run of its own that skips its siblings.
//!
//! A map's value lies behind its key, and a tuple's member behind the earlier ones. Those are made up, but only for
//! code that is known to take any input calmly. Where the way is closed, the fingerprint is incomplete.

use std::any::{TypeId, type_name};
use std::cell::RefCell;

use foldhash::HashMap;
use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};
use xxhash_rust::xxh3::xxh3_64;

use super::encoding::catch_panic;
use crate::base::type_names::paths_in;

/// Cuts off types that contain themselves.
const MAX_DEPTH: usize = 24;
const MAX_RUNS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fingerprint {
    pub hash: u64,
    /// It covers every field. If not, an entry must be checked against its value.
    pub is_complete: bool,
    /// A release that makes up input for any code may have got further, and stored another hash for this type.
    pub has_other_spelling: bool,
}

pub(super) fn of<T: DeserializeOwned + 'static>() -> Fingerprint {
    of_type(TypeId::of::<T>(), |tracer| drop(T::deserialize(tracer)), type_name::<T>())
}

fn of_type(id: TypeId, run: fn(Tracer<'_>), name: &'static str) -> Fingerprint {
    thread_local!(static KNOWN: RefCell<HashMap<TypeId, Fingerprint>> = RefCell::default());
    KNOWN.with_borrow(|known| known.get(&id).copied()).unwrap_or_else(|| {
        let mut explorer = Explorer::new(run, name);
        let hash = xxh3_64(explorer.describe().as_bytes());
        let fingerprint =
            Fingerprint { hash, is_complete: explorer.is_complete, has_other_spelling: explorer.has_held_back };
        KNOWN.with_borrow_mut(|known| known.insert(id, fingerprint));
        fingerprint
    })
}

/// Whether a made-up value for the type `wanted` would reach only serde's own code, derived code, or a crate that is
/// known to refuse bad input with an error. With `from` or `deserialize_with`, the visitor builds another type.
fn takes_any_input(wanted: &str, visitor: &str, built: &str) -> bool {
    let is_in = |path: &str, crates: &[&str]| path.split("::").next().is_some_and(|name| crates.contains(&name));
    let is_known = |path: &str| is_in(path, &["serde", "serde_core", "serde_json", "uuid"]);
    let is_derived = paths_in(visitor).any(|path| path.ends_with("::__Visitor") || path.ends_with("::__FieldVisitor"));
    let is_known = paths_in(visitor).next().is_some_and(is_known);
    let is_built = |path: &str| is_in(path, &["core", "alloc", "std"]) || paths_in(built).any(|other| other == path);
    (is_known || is_derived) && paths_in(wanted).filter(|path| path.contains("::")).all(is_built)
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
    /// The run ended at code that is given no made-up input.
    has_held_back: bool,
    /// It asks for "whatever is there", and may look for fields in that.
    hides_fields: bool,
}

struct Explorer {
    run: fn(Tracer<'_>),
    path: Vec<usize>,
    enclosing: Vec<Found>,
    runs: usize,
    name: &'static str,
    is_complete: bool,
    has_held_back: bool,
}

impl Explorer {
    fn new(run: fn(Tracer<'_>), name: &'static str) -> Self {
        Self { run, name, path: Vec::new(), enclosing: Vec::new(), runs: 0, is_complete: true, has_held_back: false }
    }

    fn describe(&mut self) -> String {
        let mut found = Found::default();
        // Each run ends in an error, which a `Deserialize` may unwrap.
        let _ = catch_panic(|| {
            (self.run)(Tracer { path: Some(&self.path), found: &mut found, wanted: self.name });
            Ok(())
        });
        self.runs += 1;
        let is_cut = self.path.len() == MAX_DEPTH || self.runs > MAX_RUNS;
        self.is_complete &= !(is_cut || found.kind.is_empty() || found.hides_fields);
        self.has_held_back |= found.has_held_back;
        if is_cut || self.enclosing.contains(&found) {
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
    /// The type that is being deserialized.
    wanted: &'static str,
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
    fn enter<V: Visitor<'static>>(
        self,
        kind: &'static str,
        names: &'static [&'static str],
        children: usize,
    ) -> Result<Inside<'a>, Error> {
        self.enter_as(type_name::<V>(), type_name::<V::Value>(), kind, names, children)
    }

    fn enter_as(
        self,
        visitor: &'static str,
        built: &'static str,
        kind: &'static str,
        names: &'static [&'static str],
        children: usize,
    ) -> Result<Inside<'a>, Error> {
        let (target, rest) = match self.path {
            Some([]) => {
                let is_plain_data =
                    ["serde_json::value::Value", "rust_decimal::decimal::Decimal"].contains(&self.wanted);
                let hides_fields = kind == "any" && !is_plain_data;
                *self.found = Found { kind, visitor, names, children, hides_fields, ..Found::default() };
                return Err(Error::custom("found"));
            }
            Some([target, rest @ ..]) => (Some(*target), rest),
            // A made-up enum could recurse without end.
            None if kind == "enum" && self.found.made_up_enums > MAX_DEPTH => return Err(Error::custom("too deep")),
            None if !takes_any_input(self.wanted, visitor, built) => {
                self.found.has_held_back = true;
                return Err(Error::custom("not made up"));
            }
            None => (None, &[][..]),
        };
        self.found.made_up_enums += usize::from(kind == "enum" && target.is_none());
        Ok(Inside { target, rest, found: self.found, names, next: 0, len: children })
    }
}

impl Inside<'_> {
    fn child(&mut self, index: usize, wanted: &'static str) -> Tracer<'_> {
        Tracer { path: (self.target == Some(index)).then_some(self.rest), found: self.found, wanted }
    }

    fn visit<S: DeserializeSeed<'static>>(&mut self, index: usize, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.child(index, type_name::<S::Value>()))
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
        let wanted = self.wanted.strip_prefix("core::option::Option<").and_then(|inner| inner.strip_suffix('>'));
        let wanted = wanted.unwrap_or(self.wanted);
        let mut inside = self.enter::<V>("option", &[], 1)?;
        if inside.target.is_some() { visitor.visit_some(inside.child(0, wanted)) } else { visitor.visit_none() }
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        if self.path.is_some() {
            return visitor.visit_newtype_struct(Tracer { wanted: "", ..self });
        }
        // As a tuple, it names the type inside.
        self.deserialize_tuple(1, visitor)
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
        (index < self.len).then(|| self.visit(index, seed)).transpose()
    }
}

/// Offers one entry at most: a struct's field on the path, or a map's key and value.
impl de::MapAccess<'static> for Inside<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.next += 1;
        match self.target.filter(|_| self.next == 1) {
            None => Ok(None),
            Some(_) if self.names.is_empty() => self.visit(0, seed).map(Some),
            Some(field) => seed.deserialize(self.name(field)).map(Some),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.visit(self.target.unwrap_or(1), seed)
    }
}

impl<'a> de::EnumAccess<'static> for Inside<'a> {
    type Error = Error;
    type Variant = Tracer<'a>;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Tracer<'a>), Error> {
        let variant = seed.deserialize(self.name(self.target.unwrap_or(0)))?;
        Ok((variant, Tracer { path: self.target.map(|_| self.rest), found: self.found, wanted: "" }))
    }
}

impl de::VariantAccess<'static> for Tracer<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.enter::<de::IgnoredAny>("unit", &[], 0).map(drop)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(Tracer { wanted: type_name::<S::Value>(), ..self })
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
        Explorer::new(|tracer| drop(T::deserialize(tracer)), type_name::<T>()).describe()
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
