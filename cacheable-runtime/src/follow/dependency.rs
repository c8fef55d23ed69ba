//! What `reads` declares, and what readers and the follower tell each other about it. Nothing here does I/O.
//!
//! A dependency is a table and some of its columns. While the follower follows it, it has a token. A tag is that token and
//! the columns' values, so a new token evicts all of the dependency's entries at once.

use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;

use crate::function::Site;
use crate::key::column::{Kind, ValueType};

/// A function with `reads`. The program has a list of all of them, called or not.
#[doc(hidden)]
pub struct Declaration {
    pub site: &'static Site,
    pub reads: &'static [Read],
    /// Those of all the columns, in order. `None` for one that only a call can tell.
    pub types: fn() -> Vec<Option<ValueType>>,
}

inventory::collect!(&'static Declaration);

/// Inside `check_reads`: the first function with `reads` names its tables, and waits until the others are watched.
#[derive(Default)]
pub(crate) struct ReadsCheck {
    pub declared: SetOnce<(&'static Declaration, Vec<ValueType>)>,
    pub is_ready: SetOnce<()>,
    /// Inside `explain_reads`: what has been derived so far.
    pub explanation: Option<Mutex<String>>,
}

/// One item of `reads`, as generated code has it.
#[doc(hidden)]
pub struct Read {
    pub schema: Option<&'static str>,
    pub table: &'static str,
    /// The columns in brackets, if it has any.
    pub selected: &'static [&'static str],
    pub columns: &'static [&'static str],
    /// The function's filter, if the one column holds its members.
    pub filter: Option<&'static str>,
    pub is_from_result: bool,
}

/// Exactly as the catalog spells it. Without a schema, it stands for that table in every schema.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

/// Its JSON is its name in Redis.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dependency {
    pub table: TableName,
    pub columns: Vec<(String, Kind)>,
    /// New values of the column are admitted to it. Such a dependency has no tags.
    pub(crate) filter: Option<FollowedFilter>,
    /// If there are any, an update counts only if it changes one of these or of `columns`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub selected: Vec<String>,
    #[serde(default, skip_serializing_if = "Subject::is_rows")]
    pub(crate) subject: Subject,
}

/// What a dependency follows. `reads = auto` needs the last two, since DDL can give a statement another meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Subject {
    #[default]
    Rows,
    /// The definition of each table and view of that name, in every schema.
    Definition,
    /// All the users' functions, operators, casts and enums, and text search. In place of a table, it names a pool's set-up.
    Routines,
}

impl Subject {
    pub fn is_rows(&self) -> bool {
        *self == Self::Rows
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FollowedFilter {
    pub name: String,
    pub is_bitmap: bool,
}

impl Read {
    pub(crate) fn table_name(&self) -> TableName {
        TableName { schema: self.schema.map(str::to_owned), name: self.table.to_owned() }
    }

    /// `kinds` are those of its columns.
    pub(crate) fn dependency(&self, kinds: impl IntoIterator<Item = Kind>) -> Dependency {
        let mut selected: Vec<String> = self.selected.iter().map(|&name| name.to_owned()).collect();
        selected.sort_unstable();
        selected.dedup();
        let columns = self.columns.iter().map(|&name| name.to_owned()).zip(kinds).collect();
        Dependency { table: self.table_name(), columns, selected, ..Dependency::default() }
    }
}

impl Dependency {
    pub(crate) fn of_routines(set_up: &str) -> Self {
        let table = TableName { schema: None, name: set_up.to_owned() };
        Self { table, subject: Subject::Routines, ..Self::default() }
    }

    pub(crate) fn into_set_up(self) -> Option<String> {
        (self.subject == Subject::Routines && !self.table.name.is_empty()).then_some(self.table.name)
    }

    pub fn name(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// PostgreSQL's text cannot hold a NUL.
    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_str(name).ok().filter(|_| !name.contains("\\u0000"))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schema = self.schema.as_ref().map(|schema| format!("{schema}.")).unwrap_or_default();
        write!(formatter, "{schema}{}", self.name)
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subject {
            Subject::Rows => {}
            Subject::Definition => return write!(formatter, "the definition of {}", self.table),
            Subject::Routines => return formatter.write_str("the database's functions, operators, casts and enums"),
        }
        let columns: Vec<&str> = self.columns.iter().map(|(name, _)| name.as_str()).collect();
        self.table.fmt(formatter)?;
        if !self.selected.is_empty() {
            write!(formatter, "[{}]", self.selected.join(", "))?;
        }
        if columns.is_empty() { Ok(()) } else { write!(formatter, "({})", columns.join(", ")) }
    }
}
