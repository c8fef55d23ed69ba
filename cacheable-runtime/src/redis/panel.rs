//! Which primary to follow when sentinels disagree.
//!
//! A sentinel that has missed a failover names the deposed primary, which goes on taking writes that nobody else
//! sees. So the newest epoch counts, even if its sentinel has fallen silent since.

use std::time::Duration;

use redis::ConnectionAddr;

use crate::clock::Moment;

/// Sentinels tell each other their epochs every 2 s. One that a majority contradicts for this long is no member of
/// their set: it is left over from an earlier one, whose epochs mean nothing here.
const LONGEST_DISSENT: Duration = Duration::from_secs(5);

/// Whom a sentinel takes for the primary.
#[derive(PartialEq)]
pub(super) struct Opinion {
    pub address: ConnectionAddr,
    /// Grows with each failover. It is 0 if the user may not ask for it.
    pub epoch: u64,
}

struct Seat {
    opinion: Opinion,
    is_answering: bool,
    dissents_since: Option<Moment>,
    /// Lasts until it agrees or changes its mind, so that the others' failovers do not bring it back.
    is_outvoted: bool,
}

/// A seat for each sentinel in the settings, empty until its first opinion.
pub(super) struct Panel(Vec<Option<Seat>>);

impl Panel {
    pub fn of(sentinels: usize) -> Self {
        Self((0..sentinels).map(|_| None).collect())
    }

    /// Takes a sentinel's answer, or `None` if it gave none.
    pub fn hear(&mut self, index: usize, opinion: Option<Opinion>, now: Moment) {
        match (&mut self.0[index], opinion) {
            (Some(seat), None) => seat.is_answering = false,
            (Some(seat), Some(opinion)) if seat.opinion == opinion => seat.is_answering = true,
            (seat, opinion) => {
                *seat = opinion.map(|opinion| Seat {
                    opinion,
                    is_answering: true,
                    dissents_since: None,
                    is_outvoted: false,
                })
            }
        }
        let agreed = self.agreed().cloned();
        for seat in self.0.iter_mut().flatten() {
            let dissents = agreed.as_ref().is_some_and(|agreed| *agreed != seat.opinion.address);
            seat.dissents_since = seat.dissents_since.or(Some(now)).filter(|_| dissents);
            match seat.dissents_since {
                Some(since) => seat.is_outvoted |= since + LONGEST_DISSENT <= now,
                None => seat.is_outvoted &= agreed.is_none(),
            }
        }
    }

    /// The primary that a majority names at present.
    pub fn agreed(&self) -> Option<&ConnectionAddr> {
        let mut addresses = self.0.iter().flatten().map(|seat| &seat.opinion.address);
        addresses.find(|address| self.votes(address) > self.0.len() / 2)
    }

    /// Among equal epochs it leaves a `current` primary that does not work, then counts votes, and then stays.
    pub fn choose(&self, current: Option<(&ConnectionAddr, bool)>) -> Option<&ConnectionAddr> {
        let rank = |Seat { opinion: Opinion { address, epoch }, is_answering, .. }: &Seat| {
            let [is_broken, is_working] = [false, true].map(|works| current == Some((address, works)));
            (*epoch, *is_answering, !is_broken, self.votes(address), is_working, fastrand::u32(..))
        };
        let members = self.0.iter().flatten().filter(|seat| !seat.is_outvoted);
        members.max_by_key(|seat| rank(seat)).map(|seat| &seat.opinion.address)
    }

    fn votes(&self, address: &ConnectionAddr) -> usize {
        self.0.iter().flatten().filter(|seat| seat.is_answering && seat.opinion.address == *address).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Moment = Moment::PAST;

    fn at(port: u16) -> ConnectionAddr {
        ConnectionAddr::Tcp("127.0.0.1".into(), port)
    }

    fn names(port: u16, epoch: u64) -> Option<Opinion> {
        Some(Opinion { address: at(port), epoch })
    }

    fn panel<const N: usize>(opinions: [Option<Opinion>; N]) -> Panel {
        let mut panel = Panel::of(N);
        opinions.into_iter().enumerate().for_each(|(index, opinion)| panel.hear(index, opinion, START));
        panel
    }

    #[test]
    fn news_of_a_failover_counts_at_once_and_outlasts_a_missed_answer() {
        let (mut panel, later) = (panel([names(1, 1), names(1, 1), names(1, 1)]), START + LONGEST_DISSENT * 9);
        for answer in [names(2, 2), None] {
            panel.hear(0, answer, later);
            assert_eq!(panel.choose(Some((&at(1), true))), Some(&at(2)));
        }
    }

    #[test]
    fn a_minority_never_brings_a_deposed_primary_back() {
        let (mut panel, later) = (panel([names(1, 1), names(2, 2), names(2, 2)]), START + LONGEST_DISSENT * 9);
        (1..3).for_each(|index| panel.hear(index, None, START));
        panel.hear(0, names(1, 1), later);
        assert_eq!(panel.choose(Some((&at(2), false))), Some(&at(2)));
    }

    #[test]
    fn a_leftover_sentinel_is_outvoted_and_stays_so_through_a_failover() {
        let (mut panel, later) = (panel([names(1, 7), names(2, 0), names(2, 0)]), START + LONGEST_DISSENT);
        panel.hear(0, names(1, 7), later);
        assert_eq!(panel.choose(Some((&at(1), true))), Some(&at(2)));
        panel.hear(1, names(3, 1), later);
        assert_eq!(panel.choose(Some((&at(2), true))), Some(&at(3)));
    }

    #[test]
    fn a_majority_that_falls_silent_outvotes_nobody() {
        let mut panel = panel([names(2, 2), names(1, 1), names(1, 1)]);
        (1..3).for_each(|index| panel.hear(index, None, START));
        panel.hear(0, names(2, 2), START + LONGEST_DISSENT);
        assert_eq!(panel.choose(Some((&at(2), true))), Some(&at(2)));
    }

    #[test]
    fn among_equal_epochs_votes_count_and_a_tie_keeps_a_working_primary() {
        let (uneven, tied) = (panel([names(1, 0), names(2, 0), names(2, 0)]), panel([names(1, 0), names(2, 0)]));
        assert_eq!(uneven.choose(Some((&at(1), true))), Some(&at(2)));
        for (current, works, chosen) in [(1, true, 1), (2, true, 2), (1, false, 2), (2, false, 1)] {
            assert_eq!(tied.choose(Some((&at(current), works))), Some(&at(chosen)));
        }
    }
}
