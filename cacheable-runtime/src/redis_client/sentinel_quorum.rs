//! Which primary to follow when sentinels disagree.
//!
//! A sentinel that has missed a failover names the deposed primary, which goes on taking writes that nobody else
//! sees. So the newest epoch counts, even if its sentinel has fallen silent since.

use std::time::Duration;

use redis::ConnectionAddr;

use crate::base::CoarseInstant;

/// Sentinels tell each other their epochs every 2 s. One that a majority contradicts for this long is no member of
/// their set: it is left over from an earlier one, whose epochs mean nothing here.
const MAX_DISAGREEMENT: Duration = Duration::from_secs(5);

/// The primary that a sentinel names.
#[derive(PartialEq)]
pub(super) struct PrimaryReport {
    pub address: ConnectionAddr,
    /// Grows with each failover. It is 0 if the user may not ask for it.
    pub epoch: u64,
}

struct SentinelState {
    report: PrimaryReport,
    is_answering: bool,
    disagrees_since: Option<CoarseInstant>,
    /// Lasts until it agrees or names another primary, so that the others' failovers do not bring it back.
    is_outvoted: bool,
}

/// An element for each sentinel in the settings. It is empty until that has named a primary.
pub(super) struct SentinelQuorum(Vec<Option<SentinelState>>);

impl SentinelQuorum {
    pub fn of(sentinels: usize) -> Self {
        Self((0..sentinels).map(|_| None).collect())
    }

    /// Takes a sentinel's answer, or `None` if it gave none.
    pub fn record(&mut self, index: usize, report: Option<PrimaryReport>, now: CoarseInstant) {
        match (&mut self.0[index], report) {
            (Some(sentinel), None) => sentinel.is_answering = false,
            (Some(sentinel), Some(report)) if sentinel.report == report => sentinel.is_answering = true,
            (sentinel, report) => {
                *sentinel = report.map(|report| SentinelState {
                    report,
                    is_answering: true,
                    disagrees_since: None,
                    is_outvoted: false,
                })
            }
        }
        let agreed = self.agreed().cloned();
        for sentinel in self.0.iter_mut().flatten() {
            let disagrees = agreed.as_ref().is_some_and(|agreed| *agreed != sentinel.report.address);
            sentinel.disagrees_since = sentinel.disagrees_since.or(Some(now)).filter(|_| disagrees);
            match sentinel.disagrees_since {
                Some(since) => sentinel.is_outvoted |= since + MAX_DISAGREEMENT <= now,
                None => sentinel.is_outvoted &= agreed.is_none(),
            }
        }
    }

    /// The primary that a majority names at present.
    pub fn agreed(&self) -> Option<&ConnectionAddr> {
        let mut addresses = self.0.iter().flatten().map(|sentinel| &sentinel.report.address);
        addresses.find(|address| self.votes(address) > self.0.len() / 2)
    }

    /// Among equal epochs it leaves a `current` primary that does not work, then counts votes, and then stays.
    pub fn choose(&self, current: Option<(&ConnectionAddr, bool)>) -> Option<&ConnectionAddr> {
        let rank = |SentinelState { report: PrimaryReport { address, epoch }, is_answering, .. }: &SentinelState| {
            let [is_broken, is_working] = [false, true].map(|works| current == Some((address, works)));
            (*epoch, *is_answering, !is_broken, self.votes(address), is_working, fastrand::u32(..))
        };
        let members = self.0.iter().flatten().filter(|sentinel| !sentinel.is_outvoted);
        members.max_by_key(|sentinel| rank(sentinel)).map(|sentinel| &sentinel.report.address)
    }

    fn votes(&self, address: &ConnectionAddr) -> usize {
        self.0.iter().flatten().filter(|sentinel| sentinel.is_answering && sentinel.report.address == *address).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: CoarseInstant = CoarseInstant::PAST;

    fn at(port: u16) -> ConnectionAddr {
        ConnectionAddr::Tcp("127.0.0.1".into(), port)
    }

    fn names(port: u16, epoch: u64) -> Option<PrimaryReport> {
        Some(PrimaryReport { address: at(port), epoch })
    }

    fn quorum<const N: usize>(reports: [Option<PrimaryReport>; N]) -> SentinelQuorum {
        let mut quorum = SentinelQuorum::of(N);
        reports.into_iter().enumerate().for_each(|(index, report)| quorum.record(index, report, START));
        quorum
    }

    #[test]
    fn news_of_a_failover_counts_at_once_and_outlasts_a_missed_answer() {
        let (mut quorum, later) = (quorum([names(1, 1), names(1, 1), names(1, 1)]), START + MAX_DISAGREEMENT * 9);
        for answer in [names(2, 2), None] {
            quorum.record(0, answer, later);
            assert_eq!(quorum.choose(Some((&at(1), true))), Some(&at(2)));
        }
    }

    #[test]
    fn a_minority_never_brings_a_deposed_primary_back() {
        let (mut quorum, later) = (quorum([names(1, 1), names(2, 2), names(2, 2)]), START + MAX_DISAGREEMENT * 9);
        (1..3).for_each(|index| quorum.record(index, None, START));
        quorum.record(0, names(1, 1), later);
        assert_eq!(quorum.choose(Some((&at(2), false))), Some(&at(2)));
    }

    #[test]
    fn a_leftover_sentinel_is_outvoted_and_stays_so_through_a_failover() {
        let (mut quorum, later) = (quorum([names(1, 7), names(2, 0), names(2, 0)]), START + MAX_DISAGREEMENT);
        quorum.record(0, names(1, 7), later);
        assert_eq!(quorum.choose(Some((&at(1), true))), Some(&at(2)));
        quorum.record(1, names(3, 1), later);
        assert_eq!(quorum.choose(Some((&at(2), true))), Some(&at(3)));
    }

    #[test]
    fn a_majority_that_falls_silent_outvotes_nobody() {
        let mut quorum = quorum([names(2, 2), names(1, 1), names(1, 1)]);
        (1..3).for_each(|index| quorum.record(index, None, START));
        quorum.record(0, names(2, 2), START + MAX_DISAGREEMENT);
        assert_eq!(quorum.choose(Some((&at(2), true))), Some(&at(2)));
    }

    #[test]
    fn among_equal_epochs_votes_count_and_a_tie_keeps_a_working_primary() {
        let (uneven, tied) = (quorum([names(1, 0), names(2, 0), names(2, 0)]), quorum([names(1, 0), names(2, 0)]));
        assert_eq!(uneven.choose(Some((&at(1), true))), Some(&at(2)));
        for (current, works, chosen) in [(1, true, 1), (2, true, 2), (1, false, 2), (2, false, 1)] {
            assert_eq!(tied.choose(Some((&at(current), works))), Some(&at(chosen)));
        }
    }
}
