//! The dependencies that the leader follows, and when each may have a token.
//!
//! A token promises that every later change is evicted. So the dependency first joins the plan. Then the transactions that
//! were writing to its table must end, since the stream may lack their rows. Then one more heartbeat must come through.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::{self, Table};
use super::changes::{DependencyId, Plan};
use super::control::Control;
use super::{Problem, Source};
use crate::dependency::{Answer, Dependency, State};
use crate::filter::{Filter, LiveFilter};
use crate::random::nonce;
use crate::store::{Store, StoreResult, TtlHash};

pub(super) struct Roster {
    store: Store,
    by_name: BTreeMap<String, Followed>,
    last_id: DependencyId,
    /// Of the hash of requests.
    version: String,
}

pub(super) struct Followed {
    id: DependencyId,
    dependency: Arc<Dependency>,
    /// `None` until the catalog has been asked.
    answer: Option<Answer>,
    leaves: Vec<u32>,
    wait: Wait,
    pub filter: Option<LiveFilter>,
}

/// What a dependency that is starting waits for.
enum Wait {
    Plan,
    Writers(Vec<Option<String>>),
    /// The heartbeat of this number.
    Beat(u64),
}

/// What processes have asked for, unless the hash's version is still `known`.
async fn requests(store: &Store, known: &str) -> StoreResult<Option<(String, Vec<(String, Dependency)>)>> {
    let Some((version, fields)) = store.read_hash(TtlHash::Dependencies, known).await? else { return Ok(None) };
    let parse = |name: String| Dependency::from_name(&name).map(|dependency| (name, dependency));
    Ok(Some((version, fields.into_iter().filter_map(|field| parse(field.name)).collect())))
}

pub(super) async fn all_requests(store: &Store) -> StoreResult<Vec<(String, Dependency)>> {
    Ok(requests(store, "").await?.map(|(_, requests)| requests).unwrap_or_default())
}

impl Roster {
    /// Goes on from an earlier leader's answers.
    pub fn new(store: Store, answers: &BTreeMap<String, Answer>) -> Self {
        let mut roster = Self { store, by_name: BTreeMap::new(), last_id: 0, version: String::new() };
        for (name, answer) in answers.iter().filter(|(_, answer)| matches!(answer.state, State::Followed(_))) {
            if let Some(dependency) = Dependency::from_name(name) {
                roster.add(name.clone(), dependency, Some(answer.clone()));
            }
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
        let dependency = Arc::new(dependency);
        let followed = Followed { id: self.last_id, dependency, answer, leaves: Vec::new(), wait: Wait::Plan, filter };
        self.by_name.insert(name, followed);
    }

    /// True if one is new.
    pub async fn read_requests(&mut self) -> Result<bool, Problem> {
        let Some((version, requests)) = requests(&self.store, &self.version).await? else { return Ok(false) };
        self.version = version;
        self.by_name.retain(|name, _| requests.iter().any(|(requested, _)| requested == name));
        let known = self.by_name.len();
        for (name, dependency) in requests {
            if !self.by_name.contains_key(&name) {
                self.add(name, dependency, None);
            }
        }
        Ok(self.by_name.len() > known)
    }

    /// Compares each table with what it was, and gives the plan that follows from that.
    pub async fn look(&mut self, control: &Control, source: &Source) -> Result<Plan, Problem> {
        let mut names: Vec<_> = self.by_name.values().map(|followed| followed.dependency.table.clone()).collect();
        names.sort();
        names.dedup();
        let tables = catalog::tables(control, &source.publication, &names.iter().collect::<Vec<_>>()).await?;
        let mut plan = Plan::default();
        for followed in self.by_name.values_mut() {
            let Ok(place) = names.binary_search(&followed.dependency.table) else { continue };
            followed.compare(control, &tables[place]).await?;
            for &leaf in &followed.leaves {
                plan.entry(leaf).or_default().push((followed.id, Arc::clone(&followed.dependency)));
            }
        }
        Ok(plan)
    }

    /// Call it once the last plan is in use. The heartbeat `arrived` has been dealt with, and `next` is not yet sent.
    pub async fn advance(&mut self, control: &Control, arrived: u64, next: u64) -> Result<(), Problem> {
        for followed in self.by_name.values_mut().filter(|followed| followed.state() == Some(&State::Starting)) {
            let writers = match &followed.wait {
                Wait::Beat(number) if *number <= arrived => {
                    followed.issue_token().await?;
                    continue;
                }
                Wait::Beat(_) => continue,
                Wait::Plan => catalog::writers(control, &followed.leaves).await?,
                Wait::Writers(old) => {
                    let mut present = catalog::writers(control, &followed.leaves).await?;
                    present.retain(|writer| writer.is_none() || old.contains(writer));
                    present
                }
            };
            followed.wait = if writers.is_empty() { Wait::Beat(next) } else { Wait::Writers(writers) };
        }
        Ok(())
    }

    pub fn waits_for_writers(&self) -> bool {
        self.starting().any(|followed| matches!(followed.wait, Wait::Writers(_)))
    }

    pub fn waits_for_beat(&self) -> bool {
        self.starting().any(|followed| matches!(followed.wait, Wait::Beat(_)))
    }

    fn starting(&self) -> impl Iterator<Item = &Followed> {
        self.by_name.values().filter(|followed| followed.state() == Some(&State::Starting))
    }

    pub fn with_tokens(&mut self) -> impl Iterator<Item = (DependencyId, u64, &mut Followed)> {
        self.by_name.values_mut().filter_map(|followed| match followed.state() {
            Some(&State::Followed(token)) => Some((followed.id, token, followed)),
            _ => None,
        })
    }

    pub fn answers(&self) -> BTreeMap<String, Answer> {
        self.by_name.iter().filter_map(|(name, followed)| Some((name.clone(), followed.answer.clone()?))).collect()
    }
}

impl Followed {
    fn state(&self) -> Option<&State> {
        self.answer.as_ref().map(|answer| &answer.state)
    }

    async fn compare(&mut self, control: &Control, table: &Table) -> Result<(), Problem> {
        if self.answer.as_ref().is_none_or(|answer| answer.fingerprint != table.fingerprint) {
            let dependency = self.dependency.to_string();
            let refusal = table.refusal(&catalog::columns(control, table).await?, &self.dependency);
            match (&refusal, table.leaf_without_old_values(&self.dependency)) {
                (Some(reason), _) => tracing::warn!(?dependency, ?reason, "a dependency cannot be followed"),
                (None, Some(leaf)) => tracing::warn!(
                    ?dependency,
                    table = ?leaf.name,
                    "the replica identity lacks a column, so each update or delete evicts all of the dependency's entries: \
                     see `cacheable follow sql`"
                ),
                (None, None) => {}
            }
            self.answer =
                Some(Answer { fingerprint: table.fingerprint, state: refusal.map_or(State::Starting, State::Refused) });
            self.wait = Wait::Plan;
        }
        let is_refused = matches!(self.state(), Some(State::Refused(_)));
        self.leaves = table.leaves().filter(|_| !is_refused).map(|leaf| leaf.oid).collect();
        Ok(())
    }

    /// Evicts all of its entries, once the record has it. Rows may have come that nobody admitted, so the filter is reset.
    pub async fn issue_token(&mut self) -> Result<(), Problem> {
        if let Some(filter) = &self.filter {
            filter.reset().await?;
        }
        if let Some(answer) = &mut self.answer {
            answer.state = State::Followed(nonce());
        }
        Ok(())
    }
}
