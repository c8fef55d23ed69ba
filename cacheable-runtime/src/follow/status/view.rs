//! What a process has asked the follower for, and what the follower's record last said. Nothing here does I/O.

use std::time::Duration;

use foldhash::HashMap;

use super::Barrier;
use crate::base::CoarseInstant;
use crate::follow::dependency::Dependency;
use crate::follow::record::{Answers, Record, State};
use crate::key::ItemTokens;

/// The address of a function's `reads`, and a hash of their types, which a generic function can vary.
pub(super) type FunctionId = (usize, u64);

#[derive(Default)]
pub(super) struct View {
    pub functions: HashMap<FunctionId, Vec<Item>>,
    pub asked: Vec<Asked>,
    /// The place of each in `asked`.
    pub places: HashMap<Dependency, usize>,
    /// The tokens in the answers that only other processes have asked for, each with its dependency's name.
    pub unasked: HashMap<u64, String>,
    /// `None` while there is none that can be trusted.
    pub record: Option<Record>,
    /// The last that there was. It still says which database is followed.
    pub last_record: Option<Record>,
    pub answers: Answers,
    pub answers_taken: u64,
    /// Each token in the answers, and when it was issued.
    pub tokens: HashMap<u64, CoarseInstant>,
    /// Those of the tokens that stand for a pool's set-up, with its name.
    pub set_ups: HashMap<u64, String>,
    /// Every commit before this has been evicted.
    pub complete_at: CoarseInstant,
    /// It has been within `max_lag` ever since.
    pub current_since: CoarseInstant,
    pub connections: u32,
    pub has_polled: bool,
    /// The goals of all calls of `caught_up`, as one.
    pub promised: Option<Goal>,
    /// What was promised, if the record may not have passed it. No entry is used until it has.
    pub owed: Option<Goal>,
    /// The store took no more dependencies when it was last asked, and is left alone until then.
    pub is_full_until: CoarseInstant,
}

/// One item of `reads`, as places in `asked`.
pub(super) struct Item {
    pub rows: usize,
    /// For a `None`.
    pub table: Option<usize>,
    pub filter: Option<usize>,
}

pub(super) struct Asked {
    pub dependency: Dependency,
    pub name: String,
    /// The first that has asked.
    pub function: &'static str,
    /// `None` while the record does not name it.
    pub state: Option<State>,
    /// The last state that had a token.
    last_followed: Option<State>,
    /// From the last answer that was decided.
    pub fingerprint: Option<u64>,
    pub first_asked_at: CoarseInstant,
    pub requested_at: CoarseInstant,
}

/// All commits before a moment.
#[derive(Clone)]
pub(super) struct Goal {
    pub moment: CoarseInstant,
    /// It began after them, and shows sooner than a heartbeat that they have passed.
    pub barrier: Option<Barrier>,
}

impl Goal {
    /// If either barrier could be the later one, the moment alone must do.
    pub fn and(self, other: Option<Self>) -> Self {
        let Some(other) = other else { return self };
        let barriers = self.barrier.zip(other.barrier).filter(|(one, other)| one.run == other.run);
        let is_later =
            |one: &Barrier, other: &Barrier| one.transaction.wrapping_sub(other.transaction).cast_signed() > 0;
        let barrier = barriers.map(|(one, other)| if is_later(&one, &other) { one } else { other });
        Self { moment: self.moment.max(other.moment), barrier }
    }
}

impl Item {
    pub fn places(&self) -> impl Iterator<Item = usize> + Clone {
        [Some(self.rows), self.table, self.filter].into_iter().flatten()
    }
}

impl Asked {
    fn take_answer(&mut self, answers: &Answers) {
        let answer = answers.by_name.get(&self.name);
        self.state = answer.map(|answer| answer.state.clone());
        if self.is_decided() {
            self.fingerprint = answer.map(|answer| answer.fingerprint);
            self.last_followed = self.state.clone().filter(|state| state.token().is_some());
        }
    }

    pub fn last_token(&self) -> Option<u64> {
        self.last_followed.as_ref()?.token()
    }

    pub fn is_decided(&self) -> bool {
        matches!(self.state, Some(State::Followed(_) | State::Unhashed(_) | State::Refused(_)))
    }
}

impl View {
    /// Gives its place in `asked`.
    pub fn ask(&mut self, dependency: Dependency, function: &'static str, now: CoarseInstant) -> usize {
        if let Some(&place) = self.places.get(&dependency) {
            return place;
        }
        self.places.insert(dependency.clone(), self.asked.len());
        let asked = Asked {
            name: dependency.name(),
            dependency,
            function,
            state: None,
            last_followed: None,
            fingerprint: None,
            first_asked_at: now,
            requested_at: CoarseInstant::PAST,
        };
        let asked = self.asked.push_mut(asked);
        asked.take_answer(&self.answers);
        if let Some(token) = asked.last_token() {
            self.unasked.remove(&token);
        }
        self.asked.len() - 1
    }

    pub fn places_of(&self, function: FunctionId) -> impl Iterator<Item = usize> {
        self.functions.get(&function).into_iter().flatten().flat_map(Item::places)
    }

    /// `None` unless all that the item needs has had a token.
    pub fn tokens_of(&self, item: &Item) -> Option<ItemTokens> {
        let followed = |place: usize| self.asked[place].last_followed.as_ref();
        let mut rows = followed(item.rows)?;
        // The entries of d5db1f5 have the token of the filter's dependency.
        if let Some(filter) = item.filter
            && let unhashed @ State::Unhashed(_) = followed(filter)?
        {
            rows = unhashed;
        }
        let table = match item.table {
            Some(place) => Some(followed(place)?.token()?),
            None => None,
        };
        Some(ItemTokens { rows: rows.token()?, table, is_unhashed: matches!(rows, State::Unhashed(_)) })
    }

    /// It is `now` here while it is `redis_now` on Redis's clock. Gives the tokens that have gone out of use.
    pub fn take_answers(&mut self, answers: Answers, now: CoarseInstant, redis_now: u64) -> Vec<u64> {
        let mut before = self.all_tokens();
        let issued = |millis: u64| now - Duration::from_millis(redis_now.saturating_sub(millis));
        let all = answers.by_name.values();
        self.tokens = all.filter_map(|answer| Some((answer.state.token()?, issued(answer.issued_at)))).collect();
        self.asked.iter_mut().for_each(|asked| asked.take_answer(&answers));
        let all = answers.by_name.iter();
        self.unasked = all.filter_map(|(name, answer)| Some((answer.state.token()?, name.clone()))).collect();
        let set_up = |(token, name): (&u64, &String)| Some((*token, Dependency::from_name(name)?.into_set_up()?));
        self.set_ups = self.unasked.iter().filter(|(_, name)| name.contains("routines")).filter_map(set_up).collect();
        for token in self.asked.iter().filter_map(Asked::last_token) {
            self.unasked.remove(&token);
        }
        (self.answers, self.answers_taken) = (answers, self.answers_taken + 1);
        let is_last = |token: u64| self.asked.iter().any(|asked| asked.last_token() == Some(token));
        before.retain(|&token| !self.tokens.contains_key(&token) && !is_last(token));
        before
    }

    /// All under which this process can hold something.
    pub fn all_tokens(&self) -> Vec<u64> {
        let former = self.asked.iter().filter_map(Asked::last_token).filter(|token| !self.tokens.contains_key(token));
        self.tokens.keys().copied().chain(former).collect()
    }

    pub fn has_passed(&self, goal: &Goal) -> bool {
        self.record.as_ref().is_some_and(|record| {
            let has_barrier =
                |barrier: &Barrier| record.run() == barrier.run && record.has_reached(barrier.transaction);
            goal.barrier.as_ref().is_some_and(has_barrier) || self.complete_at > goal.moment + CoarseInstant::LAG
        })
    }
}
