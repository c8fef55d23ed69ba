//! The SQL that prepares a database. It is only printed, since some of it takes strong locks.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::types::Type;

use super::catalog::{self, Member, Table};
use super::control::Control;
use super::server::{Check, Obstacle, Rights, Server};
use super::vendor::Vendor;
use super::{FollowError, PostgresConfig};
use crate::follow::dependency::TableName;
use crate::follow::leader::roster;
use crate::store::Store;

const WAL_LEVEL: &str = "ALTER SYSTEM SET wal_level = logical; -- and then restart the server";
const WAL_LIMIT: &str = "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; -- less than the disk has free";
const RELOAD: &str = "SELECT pg_reload_conf();";
const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = '5s'; -- a change of replica identity locks its table";
const DEFAULT_ROLE: &str = "cacheable_follower";

pub(crate) type Wanted = BTreeMap<TableName, Columns>;

/// Those that `reads` names of one table.
#[derive(Default)]
pub(crate) struct Columns {
    pub selected: BTreeSet<String>,
    pub compared: BTreeSet<String>,
}

/// What `cacheable follow sql` prints.
#[derive(Default)]
pub struct Migration {
    /// Each is a statement or a comment.
    pub lines: Vec<String>,
    /// Something that was asked for cannot be followed, and a comment says why.
    pub has_refusals: bool,
}

/// When PostgreSQL refuses to update a published table: if its identity is missing, or has a column that is not published.
pub(super) struct Rules {
    /// From 18 on, that includes generated columns.
    counts_generated: bool,
    own_omits_generated: bool,
    other_omits_generated: bool,
}

impl Rules {
    pub async fn of(control: &Control, server: &Server, source: &PostgresConfig) -> Result<Self, FollowError> {
        const QUERY: &str = "
            SELECT coalesce(bool_or(pubname = $1), false), coalesce(bool_or(pubname <> $1), false)
            FROM pg_publication p WHERE to_jsonb(p) ->> 'pubgencols' = 'n'";
        let row = control.row(QUERY, &[(&source.publication, Type::TEXT)]).await?;
        let counts_generated = server.version >= 180_000;
        Ok(Self { counts_generated, own_omits_generated: row.try_get(0)?, other_omits_generated: row.try_get(1)? })
    }

    pub fn why_updates_fail(&self, leaf: &Member) -> Option<String> {
        let has_generated = |identity: &[String]| identity.iter().any(|name| leaf.generated.contains(name));
        let omits_a_column = if leaf.has_full_identity {
            leaf.has_virtual_column || (self.own_omits_generated && !leaf.generated.is_empty())
        } else {
            self.own_omits_generated && has_generated(&leaf.identity)
        };
        let fault = if !leaf.has_full_identity && leaf.identity.is_empty() {
            "has no replica identity"
        } else if omits_a_column {
            "has a generated column in its replica identity"
        } else {
            return None;
        };
        Some(format!("{} {fault}, so its updates fail: see `cacheable follow sql`", leaf.name))
    }

    /// What keeps a leaf updatable, and makes its old values arrive. `FULL` does both, and outlives the table's key.
    fn identity(&self, leaf: &Member, read: &Columns) -> Result<Option<String>, String> {
        let table = &leaf.name;
        let may_be_full = !leaf.has_column_list
            && !leaf.has_virtual_column
            && (leaf.generated.is_empty() || !self.other_omits_generated);
        let has_key = !leaf.identity.is_empty() && !leaf.identity.iter().any(|name| leaf.generated.contains(name));
        let sends_all = leaf.sends_old(read.compared.iter().chain(&read.selected));
        if leaf.is_partly_published {
            Err(format!("take {table} out of the publication, and add it again without a row filter or a column list"))
        } else if (leaf.has_full_identity && may_be_full)
            || (has_key && sends_all && (leaf.has_index_identity || !may_be_full))
        {
            Ok(None)
        } else if may_be_full {
            let note = if leaf.generated.is_empty() || self.counts_generated {
                "each update then writes the old row to the WAL"
            } else {
                "it has a generated column: after an upgrade to 18, run `cacheable follow sql` again before the first update"
            };
            Ok(Some(format!("ALTER TABLE {table} REPLICA IDENTITY FULL; -- {note}")))
        } else if has_key {
            Ok(Some(comment(&format!(
                "{table} has a generated column or a column list, so it keeps its identity: each update evicts all"
            ))))
        } else {
            Err(format!(
                "{table} has a generated column or a column list, so its identity must be a key of plain columns"
            ))
        }
    }
}

/// Adds what running processes have asked for.
pub(crate) async fn add_requested(store: &Store, wanted: &mut Wanted) -> Result<(), FollowError> {
    let requested = roster::all_requests(store).await?.into_iter().map(|request| request.dependency);
    for dependency in requested.filter(|dependency| dependency.subject.is_rows()) {
        let columns = wanted.entry(dependency.table).or_default();
        columns.selected.extend(dependency.selected);
        columns.compared.extend(dependency.columns.into_iter().map(|(name, _)| name));
    }
    Ok(())
}

/// For a database that it cannot look at. Whether a table can be published safely depends on the table.
pub(crate) fn in_general(publication: &str, wanted: &Wanted) -> Migration {
    let mut lines = [WAL_LEVEL, WAL_LIMIT, RELOAD].map(str::to_owned).to_vec();
    lines.push(format!("CREATE PUBLICATION {};", escape_identifier(publication)));
    lines.push(comment("Give the database's URL as `--follow` to get the statements for its tables."));
    lines.extend(wanted.keys().map(|name| comment(&format!("To be published: {name}"))));
    Migration { lines, has_refusals: false }
}

/// Only what is still missing. `role` is the follower's.
pub(crate) async fn fitted(
    source: &PostgresConfig,
    role: Option<&str>,
    wanted: &Wanted,
) -> Result<Migration, FollowError> {
    let control = Control::connect(&source.primary).await?;
    let server = Server::of(&control, source).await?;
    let rules = Rules::of(&control, &server, source).await?;
    let publication = escape_identifier(&source.publication);
    let mut migration = Migration::default();
    let lines = &mut migration.lines;
    for Obstacle { check, reason } in server.obstacles(source, false) {
        match (check, server.vendor) {
            (Check::WalLevel, None) => lines.push(WAL_LEVEL.to_owned()),
            (Check::Disk, None) => lines.extend([WAL_LIMIT, RELOAD].map(str::to_owned)),
            (Check::Rights | Check::Slots, _) => {}
            _ => lines.push(comment(&reason)),
        }
    }
    lines.extend(grants(&control, &server, role).await?);
    let with_generated = if rules.counts_generated { " WITH (publish_generated_columns = stored)" } else { "" };
    match &server.publication {
        None => lines.push(format!("CREATE PUBLICATION {publication}{with_generated};")),
        Some(existing) if !existing.is_complete => {
            lines.push(comment("The publication lacks a kind of change, or publishes via the root: choose a new one."));
            migration.has_refusals = true;
        }
        Some(_) if rules.own_omits_generated => {
            lines.push(format!("ALTER PUBLICATION {publication} SET (publish_generated_columns = stored);"));
        }
        Some(_) => {}
    }
    if wanted.is_empty() {
        lines.push(comment(
            "No table was checked. Name some, or once the publication exists, call the service's functions and give its `--redis`.",
        ));
    }
    let tables = catalog::tables(&control, &source.publication, &wanted.keys().collect::<Vec<_>>()).await?;
    // A partition can be named both by itself and through its table.
    let mut seen = BTreeSet::new();
    for ((name, read), table) in wanted.iter().zip(&tables) {
        lines.extend(table.ambiguity().map(|advice| comment(&format!("{name}: {advice}"))));
        match steps(table, read, &publication, &rules) {
            Ok(mut steps) => {
                steps.retain(|step| seen.insert(step.clone()));
                // One transaction, since a table that is published without its identity refuses updates.
                if steps.iter().any(|step| !step.starts_with("--")) {
                    steps.insert(0, BEGIN.to_owned());
                    steps.push("COMMIT;".to_owned());
                }
                lines.extend(steps);
            }
            Err(reason) => {
                lines.push(comment(&format!("{name}: {reason}")));
                migration.has_refusals = true;
            }
        }
    }
    // Only these can lose a working identity: a later partition has the default one, and 18 has virtual columns.
    let is_at_risk = |member: &Member| rules.counts_generated || member.is_partitioned();
    if tables.iter().flat_map(|table| &table.members).any(is_at_risk) {
        lines.extend(guard(&control, &source.publication).await?);
    }
    Ok(migration)
}

/// The URL's user is often the application's, which must not get the right to read every table.
async fn grants(control: &Control, server: &Server, role: Option<&str>) -> Result<Vec<String>, FollowError> {
    let name = match role {
        Some(name) => name,
        None if server.rights.may_replicate && server.rights.may_emit => return Ok(Vec::new()),
        None => DEFAULT_ROLE,
    };
    let (rights, role) = (Rights::of(control, name).await?, escape_identifier(name));
    let grant = Vendor::replication_grant(server.vendor, server.version, &role);
    let mut lines = Vec::new();
    if rights.is_none() && grant.is_ok() {
        lines.push(format!(
            "CREATE ROLE {role} LOGIN; -- for the follower alone: give it a password, or name yours with --role"
        ));
    }
    let can_grant = rights.is_some() || grant.is_ok();
    let rights = match rights {
        Some(rights) => rights,
        None => Rights::of_new_role(control).await?,
    };
    if !rights.may_replicate {
        lines.push(grant.unwrap_or_else(comment));
    }
    if !rights.may_emit && can_grant {
        let flush = if server.version >= 170_000 { ", boolean" } else { "" };
        lines.push(format!("GRANT EXECUTE ON FUNCTION pg_logical_emit_message(boolean, text, text{flush}) TO {role};"));
    }
    Ok(lines)
}

/// The event trigger that keeps the publication's tables updatable, unless it is there.
async fn guard(control: &Control, publication: &str) -> Result<Option<String>, FollowError> {
    let name = format!("{publication:.50}_guard");
    let exists =
        !control.rows("SELECT FROM pg_event_trigger WHERE evtname = $1", &[(&name, Type::TEXT)]).await?.is_empty();
    let text = || {
        include_str!("keep_updatable.sql").trim_end().replace("{guard}", &name).replace("{publication}", publication)
    };
    Ok((!exists).then(text))
}

/// An error if the table cannot be followed, or if publishing it would make the application's updates fail.
fn steps(table: &Table, read: &Columns, publication: &str, rules: &Rules) -> Result<Vec<String>, String> {
    let compared = read.compared.iter().map(|name| (name.as_str(), None));
    table.mistake(read.selected.iter().map(String::as_str), compared).map_or(Ok(()), Err)?;
    let mut steps: Vec<String> =
        table.leaves().filter_map(|leaf| rules.identity(leaf, read).transpose()).collect::<Result<_, _>>()?;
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

/// A name can hold a line break.
fn comment(text: &str) -> String {
    format!("-- {}", text.replace(['\n', '\r'], " "))
}
