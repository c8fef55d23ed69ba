//! The dependencies that the leader follows, and when each may have a token.
//!
//! A token promises that every later change is evicted. So the stream first watches the dependency. Then the transactions that
//! wrote to its table before that was published must end, since the stream lacks their rows. Then one more beat must
//! come through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{DependencyId, FollowResult};
use crate::base::nonce;
use crate::filter::{Filter, LiveFilter};
use crate::follow::dependency::Dependency;
use crate::follow::record::{Answer, State};
use crate::follow::source::{ChangeSource, Verdict};
use crate::store::{Field, SharedMap, Store, StoreResult};

/// A request that expires leaves the version of the hash as it is.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);
/// By then, few entries of d5db1f5 are left, and its tokens make way for those whose tags are hashed.
const UNHASHED_LIFE: Duration = Duration::from_secs(3600);

pub(super) struct Roster {
    store: Store,
    by_name: BTreeMap<String, Followed>,
    /// A stamp of which tables were in the stream at the last look.
    pub published: u64,
    last_id: DependencyId,
    /// Of the hash of requests, and when that was read.
    version: (String, Instant),
    created_at: Instant,
    has_unrecorded_members: bool,
}

pub(super) struct Followed {
    pub id: DependencyId,
    pub dependency: Arc<Dependency>,
    /// `None` until the catalog has been asked.
    answer: Option<Answer>,
    is_recorded: bool,
    /// The beat after which it can have a token. `None` until there are no older writers.
    awaited_beat: Option<u64>,
    pub filter: Option<LiveFilter>,
}

/// What a process has asked for.
pub(crate) struct Request {
    pub name: String,
    pub dependency: Dependency,
    pub function: String,
}

/// Unless the hash's version is still `known`.
async fn requests(store: &Store, known: &str) -> StoreResult<Option<(String, Vec<Request>)>> {
    let Some((version, fields)) = store.read_map(SharedMap::Dependencies, known).await? else { return Ok(None) };
    let parse =
        |Field { name, text, .. }| Some(Request { dependency: Dependency::from_name(&name)?, name, function: text });
    Ok(Some((version, fields.into_iter().filter_map(parse).collect())))
}

pub(crate) async fn all_requests(store: &Store) -> StoreResult<Vec<Request>> {
    Ok(requests(store, "").await?.map(|(_, requests)| requests).unwrap_or_default())
}

impl Roster {
    /// Goes on from an earlier leader's answers.
    pub fn new(store: Store, answers: BTreeMap<String, Answer>) -> Self {
        let mut roster = Self {
            store,
            by_name: BTreeMap::new(),
            published: 0,
            last_id: 0,
            version: (String::new(), Instant::now()),
            created_at: Instant::now(),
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
    pub async fn read_requests(&mut self) -> FollowResult<bool> {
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
        self.has_unrecorded_members = true;
        Ok(true)
    }

    /// Compares each table with what it was.
    pub async fn look(&mut self, source: &mut impl ChangeSource) -> FollowResult<()> {
        if self.created_at.elapsed() > UNHASHED_LIFE {
            for followed in self.by_name.values_mut().filter(|followed| followed.is_unhashed()) {
                followed.issue_token().await?;
            }
        }
        let look = source.watch(self.by_name.values().map(|one| (one.id, one.as_watched())).collect()).await?;
        if std::mem::replace(&mut self.published, look.published) != look.published {
            // A table can have been published just before the last look read it, and its writers taken for complete.
            self.by_name.values_mut().for_each(|followed| followed.awaited_beat = None);
        }
        self.by_name.values_mut().zip(look.verdicts).for_each(|(followed, verdict)| followed.compare(verdict));
        Ok(())
    }

    /// The stream has all rows of the transactions from `first_complete` on. The beat `arrived` has been dealt with, and
    /// `next` is not yet sent.
    pub async fn advance(
        &mut self,
        source: &impl ChangeSource,
        first_complete: u64,
        arrived: u64,
        next: u64,
    ) -> FollowResult<()> {
        let unchecked = self.by_name.values().filter(|followed| followed.waits_for_writers());
        let tables: Vec<_> = unchecked.map(|followed| &followed.dependency.table).collect();
        let writers = if tables.is_empty() { Vec::new() } else { source.open_writers(&tables, first_complete).await? };
        let mut writers = writers.into_iter();
        for followed in self.by_name.values_mut().filter(|followed| followed.is_starting()) {
            match followed.awaited_beat {
                Some(number) if number <= arrived => followed.issue_token().await?,
                Some(_) => {}
                None => match writers.next().flatten() {
                    Some(writer) => followed.wait_for(format!(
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

    /// Entries have an unhashed token in their tags, so then not only new rows count.
    fn as_watched(&self) -> Arc<Dependency> {
        let dependency = Arc::clone(&self.dependency);
        if self.is_unhashed() {
            Arc::new(Dependency { filter: None, ..Arc::unwrap_or_clone(dependency) })
        } else {
            dependency
        }
    }

    fn compare(&mut self, Verdict { fingerprint, before_maintenance, refusal, coarseness }: Verdict) {
        let is_as_refused = matches!(self.state(), Some(State::Refused(_))) == refusal.is_some();
        match &mut self.answer {
            Some(answer) if is_as_refused && answer.fingerprint == fingerprint => {}
            Some(answer) if is_as_refused && Some(answer.fingerprint) == before_maintenance => {
                answer.fingerprint = fingerprint;
                self.is_recorded = false;
            }
            _ => {
                let dependency = self.dependency.to_string();
                if let Some(reason) = &refusal {
                    tracing::warn!(?dependency, ?reason, "a dependency cannot be followed");
                } else if let Some(reason) = coarseness {
                    tracing::warn!(?dependency, ?reason, "a dependency evicts more than it must");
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
    pub async fn issue_token(&mut self) -> FollowResult<()> {
        if let Some(filter) = &self.filter {
            filter.reset().await?;
        }
        self.set_state(State::Followed(nonce()));
        Ok(())
    }
}
