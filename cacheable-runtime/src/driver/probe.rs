//! The cache's own statements on a driver's connection.

use bytes::BytesMut;
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::{ToSql, Type};

use super::Link;
use crate::analysis::{Column, Condition, Reference};
use crate::key::column::Kind;

/// The most tags of rows that one entry has. A probe that finds more rows is of no use.
pub(super) const MAX_ROWS: usize = 255;

pub(super) type Rows = Vec<Vec<Option<String>>>;

pub(super) struct Prober<'a, L> {
    pub link: &'a mut L,
    pub is_in_transaction: bool,
}

impl<L: Link> Prober<'_, L> {
    /// `None` if it has failed.
    pub async fn rows(&mut self, statement: &str, parameters: &[(u32, &[u8])]) -> Option<Rows> {
        self.protect().await?;
        let rows = self.link.rows(statement, parameters).await.ok();
        self.release(rows).await
    }

    pub async fn type_ids(&mut self, arguments: &mut L::Arguments) -> Option<Vec<u32>> {
        self.protect().await?;
        let ids = self.link.type_ids(arguments).await.ok();
        self.release(ids).await
    }

    /// An error must not end the application's transaction.
    async fn protect(&mut self) -> Option<()> {
        if self.is_in_transaction { self.link.rows("SAVEPOINT cacheable", &[]).await.ok().map(drop) } else { Some(()) }
    }

    async fn release<T>(&mut self, outcome: Option<T>) -> Option<T> {
        if self.is_in_transaction {
            let undo = if outcome.is_some() { "" } else { "ROLLBACK TO cacheable; " };
            self.link.rows(&format!("{undo}RELEASE cacheable"), &[]).await.ok()?;
        }
        outcome
    }

    /// The reference's `probed` columns, in the rows that pass these conditions. `None` if there are too many.
    pub async fn joined_values(&mut self, reference: &Reference, known: &[(&Condition, Vec<String>)]) -> Option<Rows> {
        let (mut tests, mut arrays) = (Vec::new(), Vec::new());
        for (number, (Condition { column, .. }, values)) in (1..).zip(known) {
            tests.push(format!(
                "{} {} ANY (${number}::{}[])",
                escape_identifier(&column.name),
                column.equals,
                column.type_sql
            ));
            values.to_sql(&Type::TEXT_ARRAY, arrays.push_mut(BytesMut::new())).ok()?;
        }
        let parameters: Vec<(u32, &[u8])> = arrays.iter().map(|array| (Type::TEXT_ARRAY.oid(), &array[..])).collect();
        let rows = self.rows(&select(reference, &reference.probed, &tests.join(" AND ")), &parameters).await?;
        (rows.len() <= MAX_ROWS).then_some(rows)
    }

    /// The key of the one row that passes the test, and then its `probed` columns.
    pub async fn look_up(
        &mut self,
        reference: &Reference,
        key: &Column,
        test: &str,
        parameter: (u32, &[u8]),
    ) -> Option<Rows> {
        let columns: Vec<Column> = [key].into_iter().chain(&reference.probed).cloned().collect();
        // A driver may keep one prepared statement for each text, whatever the types.
        self.rows(&format!("{} -- {}", select(reference, &columns, test), parameter.0), &[parameter]).await
    }
}

/// Each value has the text that the stream has for it.
fn select(reference: &Reference, columns: &[Column], test: &str) -> String {
    let text = |column: &Column| match (escape_identifier(&column.name), column.kind) {
        (name, Kind::Boolean) => format!("left({name}::text, 1)"),
        (name, Kind::Date) => format!("to_json({name}) #>> '{{}}'"),
        (name, _) => format!("{name}::text"),
    };
    let columns: Vec<String> = columns.iter().map(text).collect();
    let (schema, table) = (reference.table.schema.as_deref().unwrap_or_default(), &reference.table.name);
    let (schema, table, limit) = (escape_identifier(schema), escape_identifier(table), MAX_ROWS + 1);
    format!("SELECT {} FROM {schema}.{table} WHERE {test} LIMIT {limit}", columns.join(", "))
}
