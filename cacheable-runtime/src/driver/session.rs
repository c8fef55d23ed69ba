//! One connection, for as long as it is lent: its transaction, and what each statement means for the cache.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::commit::Evictions;
use super::database::{IS_OUTSIDE_TRANSACTION, holds};
use super::derive::derive;
use super::probe::Prober;
use super::statement::{Outline, Step, Written};
use super::{Database, Link};
use crate::inputs::{Gap, Inputs};
use crate::state::derivation::Obstacle;
use crate::state::{Context, Derivation, OpenTransaction};

/// One connection of a driver, from when it is lent until it is given back.
pub struct Session {
    database: Database,
    waits: bool,
    transaction: Option<Transaction>,
}

struct Transaction {
    open: OpenTransaction,
    written: Written,
    /// The load that began it, and the generation of the follower's tokens at that time.
    begun_by: Option<(Weak<Derivation>, u64)>,
}

/// A statement that is under way. If it is dropped, the statement counts as one that may have committed.
#[must_use]
pub struct Running {
    derivation: Option<Arc<Derivation>>,
    evictions: Evictions,
    /// If it fails, only the server knows whether it got that far.
    has_begin: bool,
    is_cut_short: bool,
    /// It commits these. Until it has, their tasks can still add evictions.
    ending: Vec<OpenTransaction>,
}

impl Session {
    pub(super) fn new(database: Database, waits: bool) -> Self {
        Self { database, waits, transaction: None }
    }

    /// Also makes the cached calls of this task skip the cache, until the transaction ends.
    pub fn is_in_transaction(&self) -> bool {
        self.transaction.as_ref().inspect(|transaction| transaction.open.note_use()).is_some()
    }

    /// Call it just before a statement is sent. `arguments` is `None` for the simple protocol. It may run statements of its own,
    /// and it never makes a transaction fail.
    pub async fn before<L: Link>(&mut self, link: &mut L, text: &str, arguments: Option<&mut L::Arguments>) -> Running {
        let (outline, reader) = (Outline::of(text), Context::reader());
        let derivation = reader.as_ref().and_then(|body| body.open_derivation());
        let mut prober = Prober { link, is_in_transaction: self.is_in_transaction() };
        let mut is_derived = false;
        if let Some(derivation) = &derivation {
            let outcome = match (&outline.steps[..], self.generation_for(derivation)) {
                (steps, _) if steps.iter().all(|step| !matches!(step, Step::Select | Step::Other(_))) => Ok(()),
                ([Step::Select], Ok(generation)) => {
                    Box::pin(derive(&self.database, derivation, &mut prober, text, arguments, generation)).await
                }
                (_, Err(obstacle)) => Err(obstacle),
                _ => Err(Obstacle::lasting("it runs a statement that is not one `SELECT`")),
            };
            is_derived = outcome.is_ok();
            outcome.err().into_iter().for_each(|obstacle| derivation.obstruct(obstacle));
        } else if let Some(body) = reader.filter(|body| body.open_read_sets().next().is_some())
            && let Some(unfollowed) = self.database.why_not_read(&body.cache.inner.following, &mut prober).await
        {
            // The bodies around it too, since they can turn its error into a value.
            body.open_read_sets().for_each(|read_set| read_set.add(&Inputs::of_gap(Gap::Server(unfollowed))));
        }
        let has_writer = match self.database.has_writer(&outline.calls) {
            _ if is_derived || !self.waits => false,
            Some(has_writer) => has_writer,
            // A query of our own would take the snapshot before a `SET TRANSACTION` or a `LOCK`.
            None if outline.steps.len() > 1 => true,
            None => Box::pin(self.database.ask_for_writer(&mut prober, &outline.calls)).await,
        };
        self.take_steps(&outline, if has_writer { Written::Rows } else { Written::Nothing }, derivation)
    }

    /// In a transaction, only tokens from before its snapshot will do.
    fn generation_for(&self, derivation: &Arc<Derivation>) -> Result<Option<u64>, Obstacle> {
        match self.transaction.as_ref().map(|transaction| &transaction.begun_by) {
            None => Ok(None),
            Some(Some((load, generation))) if std::ptr::eq(load.as_ptr(), Arc::as_ptr(derivation)) => {
                Ok(Some(*generation))
            }
            Some(_) => Err(Obstacle::lasting("it reads in a transaction that began before it")),
        }
    }

    fn take_steps(
        &mut self,
        outline: &Outline<'_>,
        of_select: Written,
        derivation: Option<Arc<Derivation>>,
    ) -> Running {
        let (has_begin, is_cut_short) = (outline.steps.contains(&Step::Begin), outline.is_cut_short);
        let mut running =
            Running { derivation, evictions: Evictions::default(), has_begin, is_cut_short, ending: Vec::new() };
        let mut committed = Written::Nothing;
        for &step in &outline.steps {
            let written = match step {
                Step::Begin => {
                    let load = running.derivation.as_ref();
                    let begun_by = load.map(|load| (Arc::downgrade(load), load.cache.inner.following.generation()));
                    let begin = || Transaction { open: OpenTransaction::begin(), written: Written::Nothing, begun_by };
                    self.transaction.get_or_insert_with(begin);
                    continue;
                }
                Step::Rollback => {
                    self.rolled_back();
                    continue;
                }
                Step::Commit => match self.transaction.take() {
                    Some(Transaction { open, written, .. }) => {
                        running.ending.push(open);
                        written
                    }
                    // It may end a transaction whose `BEGIN` went unseen.
                    None => Written::Rows,
                },
                Step::Savepoint => continue,
                Step::Select => of_select,
                Step::Other(written) => written,
            };
            let total = self.transaction.as_mut().map_or(&mut committed, |transaction| &mut transaction.written);
            *total = written.max(*total);
        }
        if committed == Written::Catalog {
            self.database.forget_writers();
        }
        running.evictions.expect(&self.database, committed, self.waits);
        running
    }

    /// Call it when the statement's whole answer has come, or its error. It may run statements of its own.
    pub async fn after(&mut self, link: &mut impl Link, running: Running, has_succeeded: bool) -> Evictions {
        let Running { derivation, mut evictions, has_begin, is_cut_short, ending } = running;
        // After a failure they are dropped, since the commit may still be on its way.
        if has_succeeded {
            evictions.repeats.extend(ending.into_iter().flat_map(OpenTransaction::end));
        } else {
            // The body may turn the error into a value.
            derivation.iter().for_each(|derivation| derivation.obstruct(Obstacle::Passing));
        }
        if (is_cut_short || (has_begin && !has_succeeded))
            && self.transaction.is_some()
            && Box::pin(holds(link, IS_OUTSIDE_TRANSACTION)).await
            && let Some(Transaction { open, written, .. }) = self.transaction.take()
        {
            evictions.repeats.extend(open.end());
            evictions.expect(&self.database, written, self.waits);
        }
        if evictions.needs_barrier() && self.transaction.is_none() && !self.database.0.lacks_barrier.load(Relaxed) {
            Box::pin(evictions.send_barrier(link)).await;
        }
        evictions
    }

    /// For a rollback that the driver queues without a wait, as when a transaction is dropped.
    pub fn rolled_back(&mut self) {
        if let Some(transaction) = self.transaction.take() {
            transaction.open.end();
        }
    }

    /// The application takes the connection bare. If that is in a transaction, its commit waits as after a write.
    pub fn note_bare_use(&mut self) {
        super::note_bare_use();
        if let Some(transaction) = &mut self.transaction {
            transaction.open.note_use();
            transaction.written = transaction.written.max(Written::Rows);
        }
    }
}

crate::base::debug!(Session, |this| is_in_transaction: this.transaction.is_some());
crate::base::debug!(Running);
