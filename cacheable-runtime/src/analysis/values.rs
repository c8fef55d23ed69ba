//! The values that a column is compared with, as the text that the stream has for them.

use tokio_postgres::fallible_iterator::FallibleIterator;

use super::Given;
use super::facts::{Facts, label_id};
use super::origin::uncast;
use super::tree::{Node, Value};
use super::walk::parameter_of;
use crate::key::column::Kind;

/// PostgreSQL counts days from 2000-01-01.
const JULIAN_DAY_OF_EPOCH: i32 = 2_451_545;

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// `None` for a null.
    Constant(Option<String>),
    /// With its place among the statement's parameters.
    Parameter(usize),
    ArrayParameter(usize),
}

impl Operand {
    /// `None` unless it is a constant or a parameter of that kind.
    pub(super) fn of<'t>(expression: &'t Node<'t>, kind: Kind, facts: &Facts, given: Given<'_>) -> Option<Self> {
        let inner = uncast(expression);
        let has_kind = |field: &str| inner.oid(field).and_then(|id| facts.kind_of(id)) == Some(kind);
        match inner.kind {
            "PARAM" if has_kind("paramtype") => parameter_of(inner).map(Self::Parameter),
            // `'today'` is another day when the statement is parsed again.
            "CONST" if has_kind("consttype") && !(kind == Kind::Date && given.has_moving_literal) => {
                let is_null = inner.word("constisnull")? == "true";
                Some(Self::Constant(if is_null { None } else { Some(text_of_constant(inner, kind, facts)?) }))
            }
            // As in `$1::mood`, with a text.
            "COERCEVIAIO" if facts.base_type(inner.oid("resulttype")?)?.1.category == 'E' => {
                Self::of(inner.node("arg")?, kind, facts, given)
            }
            _ => None,
        }
    }

    /// The same for the items of an array.
    pub(super) fn of_array<'t>(array: &'t Node<'t>, kind: Kind, facts: &Facts, given: Given<'_>) -> Option<Vec<Self>> {
        let inner = uncast(array);
        match inner.kind {
            "ARRAYEXPR" => inner.nodes("elements").map(|item| Self::of(item, kind, facts, given)).collect(),
            "ARRAYCOERCEEXPR" if uncast(inner.node("elemexpr")?).kind == "CASETESTEXPR" => {
                Self::of_array(inner.node("arg")?, kind, facts, given)
            }
            "PARAM" if facts.kind_of(facts.base_type(inner.oid("paramtype")?)?.1.element?) == Some(kind) => {
                Some(vec![Self::ArrayParameter(parameter_of(inner)?)])
            }
            _ => None,
        }
    }

    /// A null equals nothing, so it gives no text. `None` if the bytes are not what their type should have.
    pub fn texts(&self, kind: Kind, parameters: &[Option<&[u8]>]) -> Option<Vec<String>> {
        match *self {
            Self::Constant(ref text) => Some(text.iter().cloned().collect()),
            Self::Parameter(place) => parameters.get(place)?.iter().map(|bytes| text_of(bytes, kind)).collect(),
            Self::ArrayParameter(place) => {
                let Some(bytes) = parameters.get(place)? else { return Some(Vec::new()) };
                let items: Vec<Option<&[u8]>> =
                    postgres_protocol::types::array_from_sql(bytes).ok()?.values().collect().ok()?;
                items.into_iter().flatten().map(|bytes| text_of(bytes, kind)).collect()
            }
        }
    }
}

/// From the protocol's binary form.
fn text_of(bytes: &[u8], kind: Kind) -> Option<String> {
    Some(match (kind, bytes.len()) {
        (Kind::Integer, 2) => i16::from_be_bytes(bytes.try_into().ok()?).to_string(),
        (Kind::Integer, 4) => i32::from_be_bytes(bytes.try_into().ok()?).to_string(),
        (Kind::Integer, _) => i64::from_be_bytes(bytes.try_into().ok()?).to_string(),
        (Kind::Text, _) => str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?.to_owned(),
        (Kind::Boolean, _) => (if <[u8; 1]>::try_from(bytes).ok()? == [0] { "f" } else { "t" }).to_owned(),
        (Kind::Uuid, _) => uuid::Uuid::from_slice(bytes).ok()?.to_string(),
        (Kind::Date, _) => {
            let day = i32::from_be_bytes(bytes.try_into().ok()?).checked_add(JULIAN_DAY_OF_EPOCH)?;
            time::Date::from_julian_day(day).ok().filter(|date| (1..=9999).contains(&date.year()))?.to_string()
        }
    })
}

/// The server is little-endian, which the connection has checked.
fn text_of_constant(constant: &Node<'_>, kind: Kind, facts: &Facts) -> Option<String> {
    let Value::Datum(bytes) = constant.field("constvalue")? else { return None };
    match (kind, usize::try_from(constant.number("constlen")?)) {
        (Kind::Text, Ok(_)) => facts.labels.get(&label_id(constant)?).cloned(),
        (Kind::Text, Err(_)) => {
            let (header, text) = bytes.split_first_chunk()?;
            let is_plain = u32::from_le_bytes(*header) as usize == bytes.len() << 2;
            text_of(text, kind).filter(|text| is_plain && (facts.is_utf8 || text.is_ascii()))
        }
        (Kind::Uuid, _) => text_of(bytes, kind),
        (_, length) => text_of(&bytes.get(..length.ok()?)?.iter().rev().copied().collect::<Vec<u8>>(), kind),
    }
}
