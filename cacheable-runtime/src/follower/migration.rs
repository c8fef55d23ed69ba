//! The SQL that prepares a database. It is only printed, since some of it takes strong locks.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;

use super::catalog::{self, Member, Table};
use super::control::Control;
use super::{Problem, Source, roster};
use crate::dependency::TableName;
use crate::store::Store;

/// The columns by which each table is read.
pub(crate) type Wanted = BTreeMap<TableName, BTreeSet<String>>;

const WAL_LEVEL: &str = "ALTER SYSTEM SET wal_level = logical; -- and then restart the server";
const WAL_LIMIT: &str = "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; -- less than the disk has free";
const RELOAD: &str = "SELECT pg_reload_conf();";
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '5s'; -- a change of replica identity locks its table";

/// Adds what running processes have asked for.
pub(crate) async fn add_requested(store: &Store, wanted: &mut Wanted) -> Result<(), Problem> {
    for (_, dependency) in roster::all_requests(store).await? {
        wanted.entry(dependency.table).or_default().extend(dependency.columns.into_iter().map(|(name, _)| name));
    }
    Ok(())
}

/// For a database that it cannot look at. Whether a table can be published safely depends on the table.
pub(crate) fn in_general(publication: &str, wanted: &Wanted) -> Vec<String> {
    let mut lines = [WAL_LEVEL, WAL_LIMIT, RELOAD].map(str::to_owned).to_vec();
    lines.push(format!("CREATE PUBLICATION {};", escape_identifier(publication)));
    lines.push(comment("Give the database's URL as `--follow` to get the statements for its tables."));
    lines.extend(wanted.keys().map(|name| comment(&format!("To be published: {name}"))));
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
        Some(_) => {
            lines.push(comment("The publication lacks a kind of change, or publishes via the root: choose a new one."))
        }
    }
    let tables = catalog::tables(&control, &source.publication, &wanted.keys().collect::<Vec<_>>()).await?;
    // A partition can be named both by itself and through its table.
    let mut seen = BTreeSet::new();
    for ((name, read_by), table) in wanted.iter().zip(&tables) {
        lines.extend(table.ambiguity().map(|advice| comment(&format!("{name}: {advice}"))));
        match steps(table, read_by, &publication) {
            Ok(mut steps) => {
                steps.retain(|step| seen.insert(step.clone()));
                // One transaction, since a table that is published without its identity refuses updates.
                if steps.iter().any(|step| !step.starts_with("--")) {
                    steps.insert(0, BEGIN.to_owned());
                    steps.push("COMMIT;".to_owned());
                }
                lines.extend(steps);
            }
            Err(reason) => lines.push(comment(&format!("{name}: {reason}"))),
        }
    }
    Ok(lines)
}

/// An error if the table cannot be followed, or if publishing it would make the application's updates fail.
fn steps(table: &Table, read_by: &BTreeSet<String>, publication: &str) -> Result<Vec<String>, String> {
    table.misfit().map_or(Ok(()), Err)?;
    let mut steps: Vec<String> =
        table.leaves().filter_map(|leaf| identity(leaf, read_by).transpose()).collect::<Result<_, _>>()?;
    let unpublished = table.trees().flat_map(to_publish);
    steps.extend(unpublished.map(|member| format!("ALTER PUBLICATION {publication} ADD TABLE ONLY {};", member.name)));
    Ok(steps)
}

/// Later partitions are published with their table. They inherit its key, but not a full identity.
fn to_publish(tree: &[Member]) -> Vec<&Member> {
    let covers_partitions = |root: &&Member| {
        root.is_partitioned() && !root.identity.is_empty() && tree.iter().all(|member| !member.is_published)
    };
    match tree.first().filter(covers_partitions) {
        Some(root) => vec![root],
        None => tree.iter().filter(|member| !member.is_partitioned() && !member.is_published).collect(),
    }
}

/// What makes a leaf's old values arrive. An index as the identity writes less, but can make concurrent upserts fail.
fn identity(leaf: &Member, read_by: &BTreeSet<String>) -> Result<Option<String>, String> {
    let table = &leaf.name;
    // Updates fail if the identity has a column that a publication leaves out. From 18 on, that includes generated ones.
    let may_be_full = leaf.generated.is_empty() && !leaf.has_column_list;
    let has_key = !leaf.identity.is_empty() && !leaf.identity.iter().any(|name| leaf.generated.contains(name));
    if leaf.is_partly_published {
        Err(format!("take {table} out of the publication, and add it again without a row filter or a column list"))
    } else if (has_key && leaf.sends_old(read_by)) || (leaf.has_full_identity && may_be_full) {
        Ok(None)
    } else if may_be_full {
        Ok(Some(format!(
            "ALTER TABLE {table} REPLICA IDENTITY FULL; -- each update then writes the old row to the WAL"
        )))
    } else if has_key {
        Ok(Some(comment(&format!(
            "{table} has a generated column or a column list, so it keeps its identity: each update evicts all"
        ))))
    } else {
        Err(format!("{table} has a generated column or a column list, so its identity must be a key of plain columns"))
    }
}

/// A name can hold a line break.
fn comment(text: &str) -> String {
    format!("-- {}", text.replace(['\n', '\r'], " "))
}
