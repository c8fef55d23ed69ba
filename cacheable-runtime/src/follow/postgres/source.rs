//! PostgreSQL as a [`ChangeSource`]. The stream is that of a replication slot.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::catalog::Table;
use super::changes::{self, Plan};
use super::control::{Control, unsigned};
use super::replication::Replication;
use super::server::Server;
use super::watch::Watch;
use super::{FollowError, FollowResult, PostgresConfig};
use crate::follow::dependency::{Dependency, Subject, TableName};
use crate::follow::leader::{Batch, DependencyId, Feed};
use crate::follow::record::Servers;
use crate::follow::source::{ChangeSource, ChangeStream, Look, SourceStatus, Verdict};
use crate::follow::status::Barrier;

/// Creating a slot takes less than this unless it waits for a transaction.
const SLOT_PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_SERVER_STOP: Duration = Duration::from_secs(30);

pub(crate) struct Postgres {
    config: Arc<PostgresConfig>,
    control: Control,
    replicas: Vec<Control>,
    primary_run: String,
    servers: Servers,
    watch: Watch,
    watched: Vec<(DependencyId, Arc<Dependency>)>,
    plan: Arc<Mutex<Arc<Plan>>>,
}

pub(crate) struct Stream(Replication, Arc<Mutex<Arc<Plan>>>);

impl ChangeStream for Stream {
    async fn fill(&mut self, feed: &Feed, acknowledged: &AtomicU64) -> FollowError {
        tokio::select! {
            Err(problem) = changes::read(&mut self.0.frames, &self.1, feed) => problem,
            problem = self.0.status.keep_sending(acknowledged) => problem,
        }
    }
}

impl ChangeSource for Postgres {
    type Settings = PostgresConfig;
    type Stream = Stream;

    async fn connect(config: &Arc<PostgresConfig>) -> FollowResult<Self> {
        let control = Control::connect(&config.primary).await?;
        let (replicas, primary_run, servers, watch, watched, plan) = Default::default();
        Ok(Self { config: Arc::clone(config), control, replicas, primary_run, servers, watch, watched, plan })
    }

    async fn run(&self) -> FollowResult<String> {
        self.control.server_run().await
    }

    async fn emit(&self, content: &str) -> FollowResult<Barrier> {
        self.control.emit(content).await
    }

    async fn other_leader(&self) -> FollowResult<Option<Option<String>>> {
        let Some(holder) = self.control.slot(&self.config).await?.and_then(|slot| slot.holder) else { return Ok(None) };
        self.control.why_slot_waits(holder).await.map(Some)
    }

    async fn status(&self) -> FollowResult<SourceStatus> {
        let (server, slot) =
            tokio::try_join!(Server::of(&self.control, &self.config), self.control.slot(&self.config))?;
        server.require_fit(&self.config, slot.is_some())?;
        let Server { position, has_neighbours, .. } = server;
        let retained_bytes = slot.map_or(0, |slot| slot.retained_bytes);
        let (identity, servers) = (server.identity(&self.config)?, self.servers.clone());
        Ok(SourceStatus { identity, position, retained_bytes, has_neighbours, servers })
    }

    async fn open_stream(&mut self, report: &(dyn Fn(String) + Sync)) -> FollowResult<(Stream, u64)> {
        self.primary_run = self.run().await?;
        self.replicas = try_join_all(self.config.replicas.iter().map(Control::connect)).await?;
        self.have_replayed(0).await?;
        let runs = try_join_all(self.replicas.iter().take(Servers::MAX_REPLICAS).map(Control::server_run)).await?;
        let replicas = runs.iter().map(|run| Servers::stamp(run)).collect();
        self.servers = Servers { cluster: self.control.cluster().await, replicas };
        let mut replication = Replication::connect(&self.config, &self.control.host).await?;
        let (slot, process) = (self.control.slot(&self.config).await?, replication.process);
        // A slot that another process is creating looks lost.
        if slot.as_ref().is_none_or(|slot| slot.is_lost && slot.holder.is_none()) {
            if slot.is_some() {
                replication.drop_slot(&self.config).await?;
            }
            tokio::select! {
                created = replication.create_slot(&self.config) => created?,
                Err(problem) = self.report_slot_wait(process, report) => return Err(problem),
            }
        }
        let oldest = self.control.slot(&self.config).await?.map_or(u64::MAX, |slot| slot.confirmed);
        Ok((Stream(replication, Arc::clone(&self.plan)), oldest))
    }

    async fn start(&self, Stream(replication, _): &mut Stream, position: u64) -> FollowResult<()> {
        replication.start(&self.config, position).await?;
        // This also proves that both connections have reached the same server.
        match self.control.slot(&self.config).await? {
            Some(slot) if slot.holder == Some(replication.process) && slot.confirmed <= position => Ok(()),
            _ => Err(FollowError::failed("the slot changed while it was being opened, or the URL leads to a pooler")),
        }
    }

    async fn watch(&mut self, all: Vec<(DependencyId, Arc<Dependency>)>) -> FollowResult<Look> {
        let with_table = all.iter().filter(|(_, dependency)| dependency.subject != Subject::Routines);
        let (names, routines) = (with_table.map(|(_, dependency)| &dependency.table).collect(), self.watch.routines);
        let earlier = self.watch.refresh(&self.control, &self.config.publication, &names).await?;
        let mut look = Look { published: self.watch.published, verdicts: Vec::new() };
        if earlier.is_empty() && all == self.watched && routines == self.watch.routines {
            return Ok(look);
        }
        let (mut plan, mut fingerprints, missing) = (Plan::default(), BTreeMap::new(), Table::default());
        for (id, dependency) in &all {
            let table = self.watch.table(&dependency.table).unwrap_or(&missing);
            let (fingerprint, before_maintenance) = *fingerprints.entry(&dependency.table).or_insert_with(|| {
                let before = earlier.get(&dependency.table).and_then(Option::as_ref);
                (table.fingerprint(), before.filter(|before| table.is_maintained(before)).map(Table::fingerprint))
            });
            if !dependency.subject.is_rows() {
                // A new stamp makes both differ from the last fingerprint, so it never passes for maintenance.
                let stamp =
                    if dependency.subject == Subject::Routines { self.watch.routines } else { table.unique_stamp() };
                let before_maintenance = before_maintenance.map(|before| before ^ stamp);
                look.verdicts.push(Verdict {
                    fingerprint: fingerprint ^ stamp,
                    before_maintenance,
                    ..Verdict::default()
                });
                continue;
            }
            let (refusal, coarseness) = (table.refusal(dependency), table.coarseness(dependency));
            let mut planned = Arc::clone(dependency);
            // A policy can read any column.
            if table.members.iter().any(|member| member.has_row_security) {
                Arc::make_mut(&mut planned).selected.clear();
            }
            if refusal.is_none() {
                table.leaves().for_each(|leaf| plan.entry(leaf.oid).or_default().push((*id, Arc::clone(&planned))));
            }
            look.verdicts.push(Verdict { fingerprint, before_maintenance, refusal, coarseness });
        }
        (*self.plan.lock(), self.watched) = (Arc::new(plan), all);
        Ok(look)
    }

    async fn new_transaction_id(&self) -> FollowResult<u64> {
        unsigned(&self.control.row("SELECT pg_current_xact_id()::text::int8", &[]).await?, 0)
    }

    async fn open_writers(&self, tables: &[&TableName], before: u64) -> FollowResult<Vec<Option<String>>> {
        let leaves_of =
            |name: &&TableName| self.watch.table(name).into_iter().flat_map(Table::leaves).map(|leaf| leaf.oid);
        let leaves: Vec<u32> = tables.iter().flat_map(leaves_of).collect::<BTreeSet<u32>>().into_iter().collect();
        let mut writers = self.control.writers(&leaves).await?;
        writers.retain(|(_, writer)| writer.id < before);
        let writer_of = |name| writers.iter().find(|(table, _)| leaves_of(name).any(|leaf| leaf == *table));
        Ok(tables.iter().map(|name| writer_of(name).map(|(_, writer)| writer.to_string())).collect())
    }

    async fn is_visible(&self, batch: &Batch) -> FollowResult<bool> {
        Ok(tokio::try_join!(self.control.sees(&batch.transactions), self.have_replayed(batch.end))? == (true, true))
    }

    /// `pg_upgrade` refuses a slot that has changes left to read. A server that restarts starts the follower afresh anyway.
    async fn close(self, Stream(mut replication, _): Stream, acknowledged: Option<u64>) -> FollowResult<()> {
        if let Some(position) = acknowledged {
            replication.status.send(position).await?;
            return replication.close().await;
        }
        let primary = Address { hosts: vec![self.control.host.clone()], ..self.config.primary.clone() };
        if self.control.is_closed() && matches!(Control::connect(&primary).await, Err(FollowError::NotRunning)) {
            let _ = timeout(LONGEST_SERVER_STOP, replication.confirm_the_rest()).await;
        }
        Ok(())
    }
}

impl Postgres {
    async fn have_replayed(&self, position: u64) -> FollowResult<bool> {
        let each = self.replicas.iter().map(|replica| replica.has_replayed(position, &self.primary_run));
        Ok(!try_join_all(each).await?.contains(&false))
    }

    async fn report_slot_wait(&self, process: i32, report: &(dyn Fn(String) + Sync)) -> FollowResult<Infallible> {
        loop {
            sleep(SLOT_PATIENCE).await;
            self.control.why_slot_waits(process).await?.into_iter().for_each(report);
        }
    }
}
