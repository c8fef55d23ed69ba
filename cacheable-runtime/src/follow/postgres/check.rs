//! Finding mistakes in `reads` from a test.

use std::time::Duration;

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Type;

use super::FollowError;
use super::address::Address;
use super::catalog::{self, Table};
use super::control::Control;
use crate::follow::dependency::ReadsCheck;
use crate::follow::dependency::{Declaration, Read};
use crate::key::column::ValueType;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

async fn connect(url: &str) -> Result<Control, FollowError> {
    Control::connect(&Address::parse(url).map_err(FollowError::Refused)?).await
}

/// One for each item of its `reads`.
async fn tables_of(control: &Control, declaration: &Declaration) -> Result<Vec<Table>, FollowError> {
    let names: Vec<_> = declaration.reads.iter().map(Read::table_name).collect();
    catalog::tables(control, "", &names.iter().collect::<Vec<_>>()).await
}

fn mistakes(declaration: &Declaration, types: Vec<Option<ValueType>>, tables: &[Table]) -> Vec<String> {
    let mut kinds = types.into_iter().map(|value| value.map(|value| value.kind));
    let mistake = |(read, table): (&Read, &Table)| {
        let compared: Vec<_> = read.columns.iter().copied().zip(&mut kinds).collect();
        let reason = table.mistake(read.selected.iter().copied(), compared)?;
        Some(format!("{} declares {}, but {reason}", declaration.site.name(), read.table_name()))
    };
    declaration.reads.iter().zip(tables).filter_map(mistake).collect()
}

/// Those of every function in the program.
pub(crate) async fn all_mistakes(url: &str) -> Result<Vec<String>, FollowError> {
    let control = connect(url).await?;
    let mut all = Vec::new();
    for declaration in inventory::iter::<&Declaration> {
        all.extend(mistakes(declaration, (declaration.types)(), &tables_of(&control, declaration).await?));
    }
    all.sort_unstable();
    Ok(all)
}

/// Publishes each table of a test's own database, unless the test has made the publication itself.
pub(crate) async fn publish_all(url: &str, publication: &str) -> Result<(), FollowError> {
    const TABLES: &str = "
        SELECT c.oid::regclass::text, EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v'),
            current_setting('server_version_num')::int >= 180000
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND relpersistence = 'p' AND nspname !~ '^pg_' AND nspname <> 'information_schema'
            AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname = $1)";
    let control = connect(url).await?;
    let (mut statements, mut tables, mut options) = (String::new(), Vec::new(), "");
    let rows = control.rows(TABLES, &[(&publication, Type::TEXT)]).await?;
    for row in &rows {
        let (table, has_virtual_column): (&str, bool) = (row.try_get(0)?, row.try_get(1)?);
        if !has_virtual_column {
            statements += &format!("ALTER TABLE {table} REPLICA IDENTITY FULL;");
        }
        tables.push(format!("ONLY {table}"));
        if row.try_get(2)? {
            options = "WITH (publish_generated_columns = stored)";
        }
    }
    if tables.is_empty() {
        return Ok(());
    }
    let publication = escape_identifier(publication);
    control
        .run(&format!("{statements} CREATE PUBLICATION {publication} FOR TABLE {} {options}", tables.join(", ")))
        .await
}

/// Ends with the first mistake of the function that is called. Dropping it frees the tables.
///
/// To find a table that is not declared, it locks all the others, and sees who waits. That works with any driver and pool,
/// and sees through views, policies and functions.
pub(crate) async fn watch(url: &str, check: &ReadsCheck) -> Result<String, FollowError> {
    const OTHERS: &str = "
        SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_' AND nspname <> 'information_schema' AND c.oid <> ALL ($1)";
    const AWAITED: &str = "
        SELECT relation::regclass::text FROM pg_locks
        WHERE NOT granted AND relation IS NOT NULL AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    let control = connect(url).await?;
    let (declaration, types) = check.declared.wait().await;
    let tables = tables_of(&control, declaration).await?;
    if let Some(mistake) = mistakes(declaration, types.iter().copied().map(Some).collect(), &tables).into_iter().next()
    {
        return Ok(mistake);
    }
    // What is derived needs no declaration.
    if declaration.site.trusts().is_some() {
        let _ = check.is_ready.set(());
        return std::future::pending().await;
    }
    let declared: Vec<u32> = tables.iter().flat_map(|table| &table.members).map(|member| member.oid).collect();
    let mut statements = "BEGIN;".to_owned();
    for row in control.rows(OTHERS, &[(&declared, Type::OID_ARRAY)]).await? {
        statements += &format!("LOCK TABLE ONLY {} IN ACCESS EXCLUSIVE MODE;", row.try_get::<_, &str>(0)?);
    }
    control.run(&statements).await?;
    let _ = check.is_ready.set(());
    loop {
        if let Some(row) = control.rows(AWAITED, &[]).await?.first() {
            let (function, table): (_, &str) = (declaration.site.name(), row.try_get(0)?);
            return Ok(format!("{function} reads {table}, which it does not declare"));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
