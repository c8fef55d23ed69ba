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
                *seat = opinion.map(|opinion| Seat { opinion, is_answering: true, dissents_since: None })
            }
        }
        if let Some(agreed) = self.agreed().cloned() {
            for seat in self.0.iter_mut().flatten() {
                seat.dissents_since = seat.dissents_since.or(Some(now)).filter(|_| seat.opinion.address != agreed);
            }
        }
    }

    /// The primary that a majority names at present.
    pub fn agreed(&self) -> Option<&ConnectionAddr> {
        let mut addresses = self.0.iter().flatten().map(|seat| &seat.opinion.address);
        addresses.find(|address| self.votes(address) > self.0.len() / 2)
    }

    /// Among equal epochs, it keeps to the `current` primary if that works, and otherwise tries another.
    pub fn choose(&self, current: Option<(&ConnectionAddr, bool)>, now: Moment) -> Option<&ConnectionAddr> {
        let standing = |address: &ConnectionAddr| match current {
            Some((current, works)) if current == address => {
                if works {
                    1
                } else {
                    -1
                }
            }
            _ => 0,
        };
        let rank = |Seat { opinion: Opinion { address, epoch }, is_answering, .. }: &Seat| {
            (*epoch, *is_answering, standing(address), self.votes(address), fastrand::u32(..))
        };
        let is_member = |seat: &&Seat| seat.dissents_since.is_none_or(|since| now < since + LONGEST_DISSENT);
        self.0.iter().flatten().filter(is_member).max_by_key(|seat| rank(seat)).map(|seat| &seat.opinion.address)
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
            assert_eq!(panel.choose(Some((&at(1), true)), later), Some(&at(2)));
        }
    }

    #[test]
    fn a_minority_never_brings_a_deposed_primary_back() {
        let (mut panel, later) = (panel([names(1, 1), names(2, 2), names(2, 2)]), START + LONGEST_DISSENT * 9);
        (1..3).for_each(|index| panel.hear(index, None, START));
        panel.hear(0, names(1, 1), later);
        assert_eq!(panel.choose(Some((&at(2), false)), later), Some(&at(2)));
    }

    #[test]
    fn a_leftover_sentinel_is_outvoted_and_stays_so_through_a_failover() {
        let (mut panel, later) = (panel([names(1, 7), names(2, 0), names(2, 0)]), START + LONGEST_DISSENT);
        panel.hear(0, names(1, 7), later);
        assert_eq!(panel.choose(Some((&at(1), true)), later), Some(&at(2)));
        panel.hear(1, names(3, 1), later);
        assert_eq!(panel.choose(Some((&at(2), true)), later), Some(&at(3)));
    }

    #[test]
    fn among_equal_epochs_a_primary_is_kept_while_it_works() {
        let panel = panel([names(1, 0), names(2, 0), names(2, 0)]);
        let chosen = [None, Some((&at(1), true)), Some((&at(2), false))].map(|current| panel.choose(current, START));
        assert_eq!(chosen, [Some(&at(2)), Some(&at(1)), Some(&at(1))]);
    }
}
