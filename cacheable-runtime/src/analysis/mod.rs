//! What a statement reads, from the tree that PostgreSQL has made of it: names are resolved, views expanded and policies applied.
//! `docs/internals/derivation.md` gives the rules, and why they are sound. Nothing here does I/O.
//!
//! ```text
//! tree -> facts (from the catalog) -> refusals -> walk -> plan
//! ```

mod facts;
mod origin;
mod plan;
mod refusals;
mod tree;
pub(crate) mod values;
mod walk;

use self::facts::Facts;
pub(crate) use self::plan::{Column, Condition, Reference, Source};
pub(crate) use self::refusals::Doubt;
use self::tree::Node;
use crate::follow::dependency::TableName;

/// The tree's format is internal to PostgreSQL, so only these major versions are read.
pub(crate) const TESTED_VERSIONS: std::ops::RangeInclusive<u32> = 15..=18;

/// The time to plan grows fast with both. Leaving out a condition only evicts more.
const MAX_REFERENCES: usize = 100;
const MAX_EQUALITIES: usize = 400;

pub(crate) struct Analysis {
    /// Every table and view, in order.
    pub relations: Vec<TableName>,
    /// The statement is cached only if its function trusts them all.
    pub doubts: Vec<Doubt>,
    /// One for each time that a table is named. A join's source comes before it.
    pub references: Vec<Reference>,
}

/// What the tree does not say of its statement.
#[derive(Clone, Copy)]
pub(crate) struct Given<'a> {
    /// For each parameter.
    pub are_null: &'a [bool],
    /// A literal such as `'now'`, which the parser may have turned into a constant.
    pub has_moving_literal: bool,
}

/// The tree of one `SELECT`. Each error is a reason not to cache it, and quotes no value.
pub(crate) struct Tree<'t>(Node<'t>);

impl<'t> Tree<'t> {
    pub fn parse(text: &'t str) -> Result<Self, String> {
        if !text.starts_with("({QUERY :commandType 1 ") {
            return Err(refusals::NO_SELECT.to_owned());
        }
        let root = tree::parse(text).ok_or("the statement is too deep, or its tree has an unknown form")?;
        refusals::check_nodes(&root).map(|()| Self(root))
    }

    /// Its one value is what [`analyse`](Self::analyse) needs.
    pub fn catalog_query(&self) -> String {
        facts::query(&self.0)
    }

    pub fn analyse(&self, catalog: &str, given: Given<'_>) -> Result<Analysis, String> {
        let facts: Facts = serde_json::from_str(catalog).map_err(|_| "the catalog's answer has an unknown form")?;
        refusals::check_objects(&self.0, &facts)?;
        let mut relations: Vec<TableName> = facts.relations.values().map(|relation| relation.table_name()).collect();
        relations.sort_unstable();
        let mut findings = walk::walk(&self.0, given.are_null);
        if findings.tables.len() > MAX_REFERENCES {
            return Err(format!("one of its statements names tables over {MAX_REFERENCES} times"));
        }
        findings.equalities.truncate(MAX_EQUALITIES);
        let references = plan::plan(&findings, &facts, given);
        let references = references.ok_or("the catalog lacks something that the statement names")?;
        Ok(Analysis { relations, doubts: refusals::doubts(&self.0, &facts, given), references })
    }
}
