//! What the catalog says of the objects that a tree names.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tokio_postgres::types::Type as Builtin;

use super::tree::{Node, Value};
use crate::follow::dependency::TableName;
use crate::key::column::Kind;

/// Objects with a lower id come with PostgreSQL.
pub(super) const FIRST_USER_OID: u32 = 16_384;

pub(super) const FUNCTION_FIELDS: &[&str] = &["funcid", "aggfnoid", "winfnoid", "startInRangeFunc", "endInRangeFunc"];
pub(super) const OPERATOR_FIELDS: &[&str] = &["opno", "opnos", "eqop", "sortop", "cycle_mark_neop"];
pub(super) const TYPE_FIELDS: &[&str] = &["consttype", "paramtype", "resulttype", "vartype", "funcresulttype"];

/// Each map is by id.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Facts {
    pub is_utf8: bool,
    /// Those under which different texts can be equal.
    pub loose_collations: Vec<u32>,
    /// The users' functions that `to_json` and its kind call for some type, though no statement names them.
    pub json_casts: Vec<String>,
    /// Of enums.
    pub labels: BTreeMap<u32, String>,
    pub operators: BTreeMap<u32, Operator>,
    pub functions: BTreeMap<u32, Function>,
    pub types: BTreeMap<u32, Type>,
    pub relations: BTreeMap<u32, Relation>,
}

#[derive(Deserialize)]
pub(super) struct Operator {
    pub function: u32,
    pub sql: String,
}

#[derive(Deserialize)]
pub(super) struct Function {
    pub name: String,
    pub volatility: char,
    /// It takes or gives a time of day, whose zone's offset depends on today's date.
    pub has_zoned_time: bool,
    /// It is immutable and written in C, and so is each part of an aggregate.
    pub is_compiled: bool,
}

#[derive(Deserialize)]
pub(super) struct Type {
    pub name: String,
    pub sql: String,
    /// As in `pg_type`.
    pub category: char,
    /// Of a domain.
    base: Option<u32>,
    /// Of an array.
    pub element: Option<u32>,
    /// One text always gives the same value.
    pub has_fixed_input: bool,
}

#[derive(Deserialize)]
pub(super) struct Relation {
    pub schema: String,
    pub name: String,
    /// These two are as in `pg_class`.
    pub kind: char,
    pub persistence: char,
    pub has_row_security: bool,
    /// A view can show a table that the role may not read.
    pub may_read: bool,
    #[serde(default)]
    pub columns: BTreeMap<i64, Attribute>,
}

#[derive(Deserialize)]
pub(super) struct Attribute {
    pub name: String,
    pub type_id: u32,
    pub collation: u32,
    pub is_generated: bool,
    pub is_indexed: bool,
    /// It is the whole primary key.
    pub is_key: bool,
    /// The stream has its value from before an update.
    pub sends_old: bool,
    /// The equality operators under which no two rows have the same value.
    pub unique_under: Vec<u32>,
}

impl Relation {
    pub fn table_name(&self) -> TableName {
        TableName { schema: Some(self.schema.clone()), name: self.name.clone() }
    }
}

impl Facts {
    /// The type under any domains, with its id.
    pub fn base_type(&self, id: u32) -> Option<(u32, &Type)> {
        let chain = std::iter::successors(Some(id), |id| self.types.get(id)?.base);
        let base = chain.take(self.types.len()).last()?;
        Some((base, self.types.get(&base)?))
    }

    /// `None` if equal values of the type can have different text.
    pub fn kind_of(&self, id: u32) -> Option<Kind> {
        let (id, base) = self.base_type(id)?;
        match Builtin::from_oid(id) {
            Some(builtin) => crate::follow::postgres::kind_of(&builtin),
            None => (base.category == 'E' || base.name == "citext").then_some(Kind::Text),
        }
    }

    pub fn function_of(&self, operator: u32) -> Option<(u32, &Function)> {
        let id = self.operators.get(&operator)?.function;
        Some((id, self.functions.get(&id)?))
    }
}

/// The ids in these fields, anywhere in the tree.
pub(super) fn ids_in(root: &Node<'_>, fields: &[&str]) -> BTreeSet<u32> {
    let values = root.all().into_iter().flat_map(|node| &node.fields).filter(|(name, _)| fields.contains(name));
    let items =
        values.flat_map(|(_, value)| if let Value::List(items) = value { items } else { std::slice::from_ref(value) });
    items.filter_map(|item| item.as_number()?.try_into().ok()).filter(|&id| id != 0).collect()
}

/// A constant of an enum is the id of its label.
pub(super) fn label_id(constant: &Node<'_>) -> Option<u32> {
    let Value::Datum(bytes) = constant.field("constvalue")? else { return None };
    let is_possible = constant.oid("consttype")? >= FIRST_USER_OID && constant.number("constlen")? == 4;
    bytes.first_chunk().filter(|_| is_possible).copied().map(u32::from_le_bytes)
}

pub(super) fn query(root: &Node<'_>) -> String {
    let lists = [
        ("{relations}", ids_in(root, &["relid"])),
        ("{functions}", ids_in(root, FUNCTION_FIELDS)),
        ("{operators}", ids_in(root, OPERATOR_FIELDS)),
        ("{types}", ids_in(root, TYPE_FIELDS)),
        ("{labels}", root.all().into_iter().filter_map(label_id).collect()),
    ];
    lists.iter().fold(include_str!("facts.sql").to_owned(), |query, (mark, ids)| {
        let ids: Vec<String> = ids.iter().map(u32::to_string).collect();
        query.replace(mark, &format!("'{{{}}}'::oid[]", ids.join(",")))
    })
}
