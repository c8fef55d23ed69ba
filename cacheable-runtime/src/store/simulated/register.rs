//! What `check_in.lua` does.

use std::collections::BTreeMap;

use crate::store::check_in::{CheckIn, CheckInPurpose, Receipt};

const RUNNING: u64 = 3000;
const GRACE: u64 = 5000;

/// One run of a server.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Run {
    pub id: u64,
    /// `None` for one that has been a replica for long.
    pub started_at: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Register {
    /// Also the era.
    run: u64,
    seen: u64,
    data_at: u64,
    deadline: u64,
    awaited: usize,
    is_void: bool,
    void_until: u64,
    members: BTreeMap<usize, Member>,
}

#[derive(Clone, Copy)]
struct Member {
    era: u64,
    position: u64,
    seen: u64,
}

impl Register {
    pub fn check_in(
        &mut self,
        process: usize,
        check_in: CheckIn,
        known_void_until: u64,
        run: Run,
        now: u64,
    ) -> Receipt {
        if self.run != run.id {
            self.begin_era(run, now);
        }
        if self.awaited > 0 && now > self.deadline {
            self.give_up(now);
        }
        let (era, own) = (run.id.to_string(), self.members.get(&process).copied());
        let position = own.map(|own| own.position);
        let is_in_step = check_in.era.is_none_or(|known| known == era && position.unwrap_or(0) >= check_in.expected);
        if is_in_step {
            if own.is_some_and(|own| own.era != run.id && own.seen + RUNNING >= self.data_at) {
                self.awaited = self.awaited.saturating_sub(1);
            }
            self.members.insert(process, Member { era: run.id, position: check_in.position, seen: now });
            match check_in.purpose {
                CheckInPurpose::Stay => {}
                CheckInPurpose::ReportLoss => self.give_up(now),
                CheckInPurpose::Leave => drop(self.members.remove(&process)),
            }
        }
        (self.seen, self.void_until) = (now, self.void_until.max(known_void_until));
        let Self { awaited, is_void, void_until, .. } = *self;
        Receipt { server: era.clone(), era, is_in_step, position, awaits_others: awaited > 0, is_void, void_until, now }
    }

    fn begin_era(&mut self, run: Run, now: u64) {
        (self.run, self.is_void) = (run.id, false);
        if run.started_at.is_some_and(|started_at| started_at >= self.seen) {
            return self.give_up(now);
        }
        if self.awaited == 0 {
            self.data_at = self.seen;
        }
        self.deadline = now + GRACE;
        self.awaited = self.members.values().filter(|member| member.seen + RUNNING >= self.data_at).count();
    }

    fn give_up(&mut self, now: u64) {
        (self.void_until, self.awaited, self.is_void) = (now, 0, true);
    }
}
