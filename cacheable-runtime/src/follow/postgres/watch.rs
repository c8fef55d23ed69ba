//! Noticing DDL, of which the stream says nothing. Reading the catalog of thousands of partitions is too dear for each
//! heartbeat, so a table is read again only if something may have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::try_join_all;
use postgres_protocol::escape::escape_literal;
use tokio::time::Instant;
use tokio_postgres::Statement;
use xxhash_rust::xxh3::xxh3_64;

use super::FollowError;
use super::catalog::{self, Table};
use super::control::Control;
use super::surroundings::{FUNCTIONS, ROLES};
use crate::follow::dependency::TableName;

/// All is read this often in any case, should a later PostgreSQL keep a statement through some kind of DDL.
const FULL_READ_INTERVAL: Duration = Duration::from_secs(600);

/// A `SELECT` cannot call a trigger's function.
const ROUTINES: &str = "concat_ws('/',
    (SELECT (count(*), sum(p.xmin::text::int8)) FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE p.oid >= 16384 AND nspname !~ '^pg_temp' AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)),
    (SELECT (count(*), sum(xmin::text::int8)) FROM pg_operator WHERE oid >= 16384),
    (SELECT (count(*), sum(xmin::text::int8)) FROM pg_cast WHERE oid >= 16384),
    (SELECT (count(*), sum(xmin::text::int8)) FROM (SELECT xmin FROM pg_ts_config_map UNION ALL SELECT xmin FROM pg_ts_dict) t),
    (SELECT (count(*), sum(xmin::text::int8)) FROM pg_enum))";

#[derive(Default)]
pub(super) struct Watch {
    tables: BTreeMap<TableName, Watched>,
    /// Over all the tables, so that a quiet heartbeat asks only one.
    tripwire: Option<Tripwire>,
    /// It gives the stamps for the present names.
    stamps: Option<Statement>,
    /// Of what no tripwire covers: which tables have the names, and the small catalogs.
    stamp: String,
    /// Of what the publication holds.
    pub published: u64,
    /// Of all that a statement can call, and of the enums.
    pub routines: u64,
    read_all_at: Option<Instant>,
}

struct Watched {
    table: Table,
    tripwire: Tripwire,
}

/// A prepared statement that names some relations. PostgreSQL parses it again after DDL on any of them, or a vacuum, and
/// only then does its `'now'` change. It takes no lock on them.
struct Tripwire {
    relations: Vec<u32>,
    statement: Statement,
    parsed_at: Option<String>,
}

impl Tripwire {
    /// It starts as tripped, since DDL can have come since the relations were read.
    async fn lay(control: &Control, relations: Vec<u32>) -> Result<Self, FollowError> {
        let constants: Vec<String> = relations.iter().map(|oid| format!("'{oid}'::regclass")).collect();
        let query = format!("SELECT 'now'::timestamptz::text, ARRAY[{}]::regclass[] IS NULL", constants.join(","));
        Ok(Self { statement: control.prepare(&query).await?, relations, parsed_at: None })
    }

    /// Since the last call.
    async fn has_tripped(&mut self, control: &Control) -> Result<bool, FollowError> {
        let parsed_at = Some(control.prepared_row(&self.statement).await?.try_get(0)?);
        Ok(std::mem::replace(&mut self.parsed_at, parsed_at) != self.parsed_at)
    }
}

fn stamps_query(publication: &str, names: &BTreeSet<&TableName>) -> String {
    let names: Vec<String> = names.iter().map(|table| escape_literal(&table.name)).collect();
    let (names, publication) = (names.join(","), escape_literal(publication));
    format!(
        "
        SELECT concat_ws('/', {FUNCTIONS}, {ROLES},
            (SELECT (count(*), sum(oid::int8)) FROM pg_class WHERE relname = ANY (ARRAY[{names}]::name[]) AND relpersistence <> 't'),
            (SELECT (count(*), sum(r.xmin::text::int8)) FROM pg_rewrite r
                WHERE r.oid >= 16384 AND (SELECT relpersistence <> 't' FROM pg_class WHERE oid = ev_class)),
            (SELECT (count(*), sum(xmin::text::int8)) FROM pg_enum)),
        (SELECT concat_ws('/', oid, xmin,
            (SELECT (count(*), sum(oid::int8)) FROM pg_publication_rel WHERE prpubid = p.oid),
            (SELECT (count(*), sum(oid::int8)) FROM pg_publication_namespace WHERE pnpubid = p.oid))
            FROM pg_publication p WHERE pubname = {publication}),
        {ROUTINES}"
    )
}

impl Watch {
    pub fn table(&self, name: &TableName) -> Option<&Table> {
        self.tables.get(name).map(|watched| &watched.table)
    }

    /// Brings these tables up to date, and forgets all others. Gives those that it has read, each as it was before.
    pub async fn refresh(
        &mut self,
        control: &Control,
        publication: &str,
        names: &BTreeSet<&TableName>,
    ) -> Result<BTreeMap<TableName, Option<Table>>, FollowError> {
        let stale = self.stale(control, publication, names).await?;
        let mut earlier = BTreeMap::new();
        if stale.is_empty() {
            return Ok(earlier);
        }
        for (&name, table) in stale.iter().zip(catalog::tables(control, publication, &stale).await?) {
            let (relations, old) = (table.relations(), self.tables.remove(name));
            let (old_table, tripwire) = old.map(|old| (old.table, old.tripwire)).unzip();
            let tripwire = match tripwire.filter(|tripwire| tripwire.relations == relations) {
                Some(tripwire) => tripwire,
                None => {
                    self.tripwire = None;
                    Tripwire::lay(control, relations).await?
                }
            };
            self.tables.insert(name.clone(), Watched { table, tripwire });
            earlier.insert(name.clone(), old_table);
        }
        Ok(earlier)
    }

    /// What changes after this has returned shows in the next call.
    async fn stale<'a>(
        &mut self,
        control: &Control,
        publication: &str,
        names: &BTreeSet<&'a TableName>,
    ) -> Result<Vec<&'a TableName>, FollowError> {
        let has_same_names = self.tables.keys().eq(names.iter().copied());
        self.tables.retain(|name, _| names.contains(name));
        let mut is_all_stale = self.read_all_at.is_none_or(|at| at.elapsed() > FULL_READ_INTERVAL);
        if !has_same_names || self.stamps.is_none() {
            // The new statement's stamp cannot be compared with the old one's. In this order, no change falls between them.
            let statement = control.prepare(&stamps_query(publication, names)).await?;
            let stamp = control.prepared_row(&statement).await?.try_get(0)?;
            is_all_stale |= self.have_stamps_changed(control).await?;
            (self.stamps, self.stamp) = (Some(statement), stamp);
        }
        is_all_stale |= self.have_stamps_changed(control).await?;
        let mut all = match self.tripwire.take() {
            Some(all) => all,
            None => {
                let relations = self.tables.values().flat_map(|watched| &watched.tripwire.relations);
                Tripwire::lay(control, relations.copied().collect()).await?
            }
        };
        let mut tripped = vec![false; self.tables.len()];
        if all.has_tripped(control).await? {
            let each: Vec<_> = self.tables.values_mut().map(|watched| watched.tripwire.has_tripped(control)).collect();
            tripped = try_join_all(each).await?;
        }
        self.tripwire = Some(all);
        if is_all_stale {
            self.read_all_at = Some(Instant::now());
        }
        let quiet: BTreeSet<&TableName> = self
            .tables
            .keys()
            .zip(tripped)
            .filter(|(_, is_tripped)| !is_tripped && !is_all_stale)
            .map(|(name, _)| name)
            .collect();
        Ok(names.iter().copied().filter(|name| !quiet.contains(name)).collect())
    }

    async fn have_stamps_changed(&mut self, control: &Control) -> Result<bool, FollowError> {
        let Some(statement) = &self.stamps else { return Ok(true) };
        let row = control.prepared_row(statement).await?;
        let (stamp, published): (String, Option<&str>) = (row.try_get(0)?, row.try_get(1)?);
        let published = xxh3_64(published.unwrap_or_default().as_bytes());
        self.routines = xxh3_64(row.try_get::<_, &str>(2)?.as_bytes());
        let have_changed = (&stamp, published) != (&self.stamp, self.published);
        (self.stamp, self.published) = (stamp, published);
        Ok(have_changed)
    }
}
