//! The dependencies that the leader follows, and when each may have a token.
//!
//! A token promises that every later change is evicted. So the dependency first joins the plan. Then the transactions that
//! wrote to its table before that was published must end, since the stream lacks their rows. Then one more heartbeat must
//! come through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::catalog::Table;
use super::changes::{DependencyId, Plan};
use super::control::Control;
use super::watch::Watch;
use super::{FollowError, Source};
use crate::base::random::nonce;
use crate::filter::{Filter, LiveFilter};
use crate::follow::dependency::Dependency;
use crate::follow::record::{Answer, State};
use crate::store::{Field, Store, StoreResult, TtlHash};

/// A request that expires leaves the version of the hash as it is.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);
/// By then, few entries of d5db1f5 are left, and its tokens make way for those whose tags are hashed.
const UNHASHED_LIFE: Duration = Duration::from_secs(3600);

pub(super) struct Roster {
    store: Store,
    by_name: BTreeMap<String, Followed>,
    watch: Watch,
    last_id: DependencyId,
    /// Of the hash of requests, and when that was read.
    version: (String, Instant),
    created_at: Instant,
    needs_plan: bool,
    has_unrecorded_members: bool,
}

pub(super) struct Followed {
    pub id: DependencyId,
    pub dependency: Arc<Dependency>,
    /// `None` until the catalog has been asked.
    answer: Option<Answer>,
    is_recorded: bool,
    /// The heartbeat after which it can have a token. `None` until there are no older writers.
    awaited_beat: Option<u64>,
    pub filter: Option<LiveFilter>,
}

/// What a process has asked for.
pub(super) struct Request {
    pub name: String,
    pub dependency: Dependency,
    pub function: String,
}

/// Unless the hash's version is still `known`.
async fn requests(store: &Store, known: &str) -> StoreResult<Option<(String, Vec<Request>)>> {
    let Some((version, fields)) = store.read_hash(TtlHash::Dependencies, known).await? else { return Ok(None) };
    let parse =
        |Field { name, text, .. }| Some(Request { dependency: Dependency::from_name(&name)?, name, function: text });
    Ok(Some((version, fields.into_iter().filter_map(parse).collect())))
}

pub(super) async fn all_requests(store: &Store) -> StoreResult<Vec<Request>> {
    Ok(requests(store, "").await?.map(|(_, requests)| requests).unwrap_or_default())
}

impl Roster {
    /// Goes on from an earlier leader's answers.
    pub fn new(store: Store, answers: BTreeMap<String, Answer>) -> Self {
        let mut roster = Self {
            store,
            by_name: BTreeMap::new(),
            watch: Watch::default(),
            last_id: 0,
            version: (String::new(), Instant::now()),
            created_at: Instant::now(),
            needs_plan: true,
            has_unrecorded_members: true,
        };
        for (name, mut answer) in answers {
            let Some((dependency, token)) = Dependency::from_name(&name).zip(answer.state.token()) else { continue };
            // A whole table's tag has no values.
            if dependency.columns.is_empty() {
                answer.state = State::Followed(token);
            }
            roster.add(name, dependency, Some(answer));
        }
        roster
    }

    fn add(&mut self, name: String, dependency: Dependency, answer: Option<Answer>) {
        // A shard states its own size, so that of this description does not matter.
        let filter = dependency.filter.as_ref().map(|filter| {
            let spec =
                if filter.is_bitmap { Filter::bitmap(&filter.name) } else { Filter::bloom(&filter.name, 1, 0.01) };
            LiveFilter::new(spec, self.store.clone())
        });
        self.last_id += 1;
        let (id, dependency) = (self.last_id, Arc::new(dependency));
        self.by_name.insert(name, Followed { id, dependency, answer, is_recorded: false, awaited_beat: None, filter });
    }

    /// True if one has come or gone.
    pub async fn read_requests(&mut self) -> Result<bool, FollowError> {
        let known = if self.version.1.elapsed() < REREAD_INTERVAL { &self.version.0 } else { "" };
        let Some((version, requests)) = requests(&self.store, known).await? else { return Ok(false) };
        self.version = (version, Instant::now());
        let names: BTreeSet<&String> = requests.iter().map(|request| &request.name).collect();
        if self.by_name.keys().eq(names.iter().copied()) {
            return Ok(false);
        }
        self.by_name.retain(|name, _| names.contains(name));
        for Request { name, dependency, .. } in requests {
            if !self.by_name.contains_key(&name) {
                self.add(name, dependency, None);
            }
        }
        (self.needs_plan, self.has_unrecorded_members) = (true, true);
        Ok(true)
    }

    /// Compares each table with what it was. Gives the plan that follows from that, if it can have changed.
    pub async fn look(&mut self, control: &Control, source: &Source) -> Result<Option<Plan>, FollowError> {
        if self.created_at.elapsed() > UNHASHED_LIFE {
            for followed in self.by_name.values_mut().filter(|followed| followed.is_unhashed()) {
                followed.issue_token().await?;
            }
        }
        let names = self.by_name.values().map(|followed| &followed.dependency.table).collect();
        let published = self.watch.published;
        let earlier = self.watch.refresh(control, &source.publication, &names).await?;
        if self.watch.published != published {
            // A table can have been published just before the last look read it, and its writers taken for complete.
            self.by_name.values_mut().for_each(|followed| followed.awaited_beat = None);
        }
        if earlier.is_empty() && !self.needs_plan {
            return Ok(None);
        }
        self.needs_plan = self.by_name.values().any(Followed::is_unhashed);
        let mut plan = Plan::default();
        let mut fingerprints = BTreeMap::new();
        for followed in self.by_name.values_mut() {
            let name = &followed.dependency.table;
            let Some(table) = self.watch.table(name) else { continue };
            let (now, maintained) = *fingerprints.entry(name.clone()).or_insert_with(|| {
                let maintained = earlier.get(name).and_then(Option::as_ref).filter(|old| table.is_maintained(old));
                (table.fingerprint(), maintained.map(Table::fingerprint))
            });
            followed.compare(table, now, maintained);
            if !matches!(followed.state(), Some(State::Refused(_))) {
                let planned = Arc::new(followed.as_planned(table));
                table
                    .leaves()
                    .for_each(|leaf| plan.entry(leaf.oid).or_default().push((followed.id, Arc::clone(&planned))));
            }
        }
        Ok(Some(plan))
    }

    /// A stamp of what the publication held at the last look.
    pub fn published(&self) -> u64 {
        self.watch.published
    }

    /// Call it once the last plan is in use. The stream has all rows of the transactions from `first_complete` on. The
    /// heartbeat `arrived` has been dealt with, and `next` is not yet sent.
    pub async fn advance(
        &mut self,
        control: &Control,
        first_complete: u64,
        arrived: u64,
        next: u64,
    ) -> Result<(), FollowError> {
        let leaves_of = |followed: &Followed| {
            self.watch.table(&followed.dependency.table).into_iter().flat_map(Table::leaves).map(|leaf| leaf.oid)
        };
        let unchecked = self.by_name.values().filter(|followed| followed.waits_for_writers());
        let leaves: Vec<u32> = unchecked.flat_map(leaves_of).collect::<BTreeSet<u32>>().into_iter().collect();
        let mut writers = if leaves.is_empty() { Vec::new() } else { control.writers(&leaves).await? };
        writers.retain(|(_, writer)| writer.id < first_complete);
        for followed in self.by_name.values_mut().filter(|followed| followed.is_starting()) {
            match followed.awaited_beat {
                Some(number) if number <= arrived => followed.issue_token().await?,
                Some(_) => {}
                None => match writers.iter().find(|(table, _)| leaves_of(followed).any(|leaf| leaf == *table)) {
                    Some((_, writer)) => followed.wait_for(format!(
                        "the follower waits for the end of {writer}, whose rows the stream may lack"
                    )),
                    None => followed.awaited_beat = Some(next),
                },
            }
        }
        Ok(())
    }

    pub fn waits_for_writers(&self) -> bool {
        self.by_name.values().any(Followed::waits_for_writers)
    }

    pub fn waits_for_beat(&self) -> bool {
        self.by_name.values().any(|followed| followed.awaited_beat.is_some() && followed.is_starting())
    }

    pub fn with_tokens(&mut self) -> impl Iterator<Item = (u64, &mut Followed)> {
        self.by_name.values_mut().filter_map(|followed| Some((followed.state()?.token()?, followed)))
    }

    pub fn has_unrecorded_answers(&self) -> bool {
        self.has_unrecorded_members || self.by_name.values().any(|followed| !followed.is_recorded)
    }

    /// For the record. It is `now` on Redis's clock.
    pub fn take_answers(&mut self, now: u64) -> BTreeMap<&str, &Answer> {
        self.has_unrecorded_members = false;
        let mut answers = BTreeMap::new();
        for (name, followed) in &mut self.by_name {
            followed.is_recorded = true;
            if let Some(answer) = &mut followed.answer {
                answer.issued_at = if answer.issued_at == u64::MAX { now } else { answer.issued_at };
                answers.insert(name.as_str(), &*answer);
            }
        }
        answers
    }
}

impl Followed {
    fn state(&self) -> Option<&State> {
        self.answer.as_ref().map(|answer| &answer.state)
    }

    fn set_state(&mut self, state: State) {
        if let Some(answer) = &mut self.answer {
            // The record gives it the time.
            (answer.state, answer.issued_at) = (state, u64::MAX);
        }
        (self.is_recorded, self.awaited_beat) = (false, None);
    }

    fn is_starting(&self) -> bool {
        matches!(self.state(), Some(State::Starting | State::Waiting(_)))
    }

    fn waits_for_writers(&self) -> bool {
        self.awaited_beat.is_none() && self.is_starting()
    }

    pub fn is_unhashed(&self) -> bool {
        matches!(self.state(), Some(State::Unhashed(_)))
    }

    /// What decides which changes of the table count.
    fn as_planned(&self, table: &Table) -> Dependency {
        let mut planned = Dependency::clone(&self.dependency);
        // A policy can read any column.
        if table.members.iter().any(|member| member.has_row_security) {
            planned.selected.clear();
        }
        // Entries have this token in their tags, so not only new rows count.
        if self.is_unhashed() {
            planned.filter = None;
        }
        planned
    }

    /// `maintained` is the table's fingerprint from before some maintenance.
    fn compare(&mut self, table: &Table, fingerprint: u64, maintained: Option<u64>) {
        match &mut self.answer {
            Some(answer) if answer.fingerprint == fingerprint => {}
            Some(answer) if Some(answer.fingerprint) == maintained => {
                answer.fingerprint = fingerprint;
                self.is_recorded = false;
            }
            _ => {
                let (dependency, refusal) = (self.dependency.to_string(), table.refusal(&self.dependency));
                match (&refusal, table.coarseness(&self.dependency)) {
                    (Some(reason), _) => tracing::warn!(?dependency, ?reason, "a dependency cannot be followed"),
                    (None, Some(reason)) => {
                        tracing::warn!(?dependency, ?reason, "a dependency evicts more than it must")
                    }
                    (None, None) => {}
                }
                self.answer = Some(Answer { fingerprint, state: State::Starting, issued_at: 0 });
                self.set_state(refusal.map_or(State::Starting, State::Refused));
            }
        }
    }

    fn wait_for(&mut self, reason: String) {
        if !matches!(self.state(), Some(State::Waiting(known)) if *known == reason) {
            tracing::warn!(dependency = ?self.dependency.to_string(), ?reason, "a dependency is not followed yet");
            self.set_state(State::Waiting(reason));
        }
    }

    /// Evicts all of its entries, once the record has it. Rows may have come that nobody admitted, so the filter is reset.
    pub async fn issue_token(&mut self) -> Result<(), FollowError> {
        if let Some(filter) = &self.filter {
            filter.reset().await?;
        }
        self.set_state(State::Followed(nonce()));
        Ok(())
    }
}
