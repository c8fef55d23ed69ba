//! The SQL that prepares a database. It is only printed, since some of it takes strong locks.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;

use super::catalog::{self, Column, Member};
use super::control::Control;
use super::{Problem, Source, roster};
use crate::dependency::TableName;
use crate::store::Store;

/// The columns by which each table is read.
pub(crate) type Wanted = BTreeMap<TableName, BTreeSet<String>>;

const WAL_LEVEL: &str = "ALTER SYSTEM SET wal_level = logical; -- and then restart the server";
const WAL_LIMIT: &str = "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; -- less than the disk has free";
const RELOAD: &str = "SELECT pg_reload_conf();";
const LOCK_TIMEOUT: &str = "SET lock_timeout = '5s'; -- a change of replica identity locks its table";

/// Adds what running processes have asked for.
pub(crate) async fn add_requested(store: &Store, wanted: &mut Wanted) -> Result<(), Problem> {
    for (_, dependency) in roster::requests(store, "").await?.map(|(_, requests)| requests).unwrap_or_default() {
        wanted.entry(dependency.table).or_default().extend(dependency.columns.into_iter().map(|(name, _)| name));
    }
    Ok(())
}

/// For a database that it cannot look at.
pub(crate) fn in_general(publication: &str, wanted: &Wanted) -> Vec<String> {
    let mut lines = [
        "-- With the database's URL in `follow`, this is fitted to your tables and partitions.",
        WAL_LEVEL,
        WAL_LIMIT,
        RELOAD,
        LOCK_TIMEOUT,
    ]
    .map(str::to_owned)
    .to_vec();
    lines.push(format!("CREATE PUBLICATION {};", escape_identifier(publication)));
    for (TableName { schema, name }, columns) in wanted {
        let table = schema.iter().chain([name]).map(|part| escape_identifier(part)).collect::<Vec<_>>().join(".");
        let unless = if columns.is_empty() {
            "if it has a primary key"
        } else {
            "if its primary key has the columns that you read by"
        };
        lines.push(format!("ALTER TABLE {table} REPLICA IDENTITY FULL; -- leave this out {unless}"));
        lines.push(format!("ALTER PUBLICATION {} ADD TABLE {table};", escape_identifier(publication)));
    }
    lines
}

/// Only what is still missing.
pub(crate) async fn fitted(source: &Source, wanted: &Wanted) -> Result<Vec<String>, Problem> {
    let control = Control::connect(&source.primary).await?;
    let server = control.server(source).await?;
    let publication = escape_identifier(&source.publication);
    let mut lines = Vec::new();
    for (check, reason) in server.obstacles(source, false) {
        match check {
            "wal_level" => lines.push(WAL_LEVEL.to_owned()),
            "disk" => lines.extend([WAL_LIMIT, RELOAD].map(str::to_owned)),
            "rights" => lines.push(format!("ALTER ROLE {} REPLICATION;", escape_identifier(source.primary.user()))),
            _ => lines.push(comment(reason)),
        }
    }
    match &server.publication {
        None => lines.push(format!("CREATE PUBLICATION {publication};")),
        Some(existing) if existing.is_complete => {}
        Some(_) => lines.push(format!(
            "ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate', publish_via_partition_root = false);"
        )),
    }
    let tables = catalog::tables(&control, &source.publication, &wanted.keys().collect::<Vec<_>>()).await?;
    let mut changes = Vec::new();
    for ((name, read_by), table) in wanted.iter().zip(&tables) {
        if let Some(reason) = table.misfit() {
            lines.push(comment(&format!("{name}: {reason}")));
            continue;
        }
        let columns = catalog::columns(&control, table).await?;
        let identities: Vec<_> = table.leaves().map(|leaf| identity(leaf, read_by, &columns, server.version)).collect();
        let can_be_published = identities.iter().all(Result::is_ok);
        changes.extend(identities.into_iter().flat_map(|steps| steps.unwrap_or_else(|reason| vec![comment(&reason)])));
        // A partitioned table's later partitions are published with it.
        let is_whole = |member: &&Member| {
            std::ptr::eq(*member, &table.members[0]) && table.leaves().all(|leaf| !leaf.is_published)
        };
        let unpublished: Vec<&Member> = match table.members.iter().find(is_whole) {
            Some(root) if !root.is_published => vec![root],
            _ => table.leaves().filter(|leaf| !leaf.is_published).collect(),
        };
        if can_be_published {
            changes.extend(
                unpublished.iter().map(|member| format!("ALTER PUBLICATION {publication} ADD TABLE {};", member.name)),
            );
        }
    }
    lines.extend((!changes.is_empty()).then(|| LOCK_TIMEOUT.to_owned()));
    // A partition can be named both by itself and through its table.
    let mut seen = BTreeSet::new();
    lines.extend(changes.into_iter().filter(|line| seen.insert(line.clone())));
    Ok(lines)
}

/// The steps that make a leaf's old values arrive. An error if publishing it would make the application's updates fail.
fn identity(
    leaf: &Member,
    read_by: &BTreeSet<String>,
    columns: &[Column],
    version: i32,
) -> Result<Vec<String>, String> {
    let table = &leaf.name;
    let has_key = !leaf.identity.is_empty();
    // From 18 on, updates fail if the identity has a generated column that is not published.
    let may_be_full = !(leaf.has_generated_columns && version >= 180_000);
    let added: Vec<&String> = read_by.iter().filter(|name| !leaf.identity.contains(name)).collect();
    let fits_index = |name: &&String| columns.iter().any(|column| column.name == **name && column.fits_identity_index);
    if leaf.is_partly_published {
        Err(format!("{table}: take it out of the publication, and add it again without a row filter or a column list"))
    } else if (leaf.has_full_identity && may_be_full) || (has_key && added.is_empty()) {
        Ok(Vec::new())
    } else if has_key && added.iter().all(fits_index) {
        let all: Vec<String> = leaf.identity.iter().chain(added).map(|name| escape_identifier(name)).collect();
        let index = format!("cacheable_identity_{}_{}", leaf.oid, all.len());
        Ok(vec![
            format!("CREATE UNIQUE INDEX CONCURRENTLY {index} ON {table} ({});", all.join(", ")),
            format!(
                "ALTER TABLE {table} REPLICA IDENTITY USING INDEX {index}; -- updates fail if that index is dropped"
            ),
        ])
    } else if may_be_full {
        Ok(vec![format!(
            "ALTER TABLE {table} REPLICA IDENTITY FULL; -- each update then writes the old row to the WAL"
        )])
    } else if has_key {
        Ok(vec![comment(&format!(
            "{table} has generated columns, so it keeps its identity, and each update evicts all"
        ))])
    } else {
        Err(format!("{table} has generated columns, so it needs a primary key as its replica identity"))
    }
}

/// A name can hold a line break.
fn comment(text: &str) -> String {
    format!("-- {}", text.replace(['\n', '\r'], " "))
}
