//! Judges histories against "no stale fill" and its stated limits.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::LONGEST_LIFE;
use super::history::{Event, Record, seconds};

/// How far a local copy, or a process that is cut off, may lag.
const LAG: u64 = 1_000_000_000;

#[derive(Debug, Default)]
pub struct Verdict {
    pub reads: u64,
    pub writes: u64,
    /// Writes that a failover may have lost. They bind from its end.
    pub excused_writes: u64,
    /// Writes that returned while their process owed Redis something.
    pub owed_writes: u64,
    pub faults: usize,
    pub hit_rate: f64,
    pub audits: u64,
    pub audit_mismatches: u64,
    pub violations: u64,
    pub examples: Vec<String>,
}

impl Verdict {
    pub fn is_clean(&self) -> bool {
        self.violations == 0 && (self.faults > 0 || self.audit_mismatches == 0)
    }

    fn violate(&mut self, example: impl FnOnce() -> String) {
        self.violations += 1;
        if self.examples.len() < 10 {
            self.examples.push(example());
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.examples.iter().try_for_each(|example| writeln!(out, "violation: {example}"))?;
        writeln!(
            out,
            "operations: {} ({} reads, {:.1}% hits)",
            self.reads + self.writes,
            self.reads,
            self.hit_rate * 100.0
        )?;
        writeln!(
            out,
            "writes: {} ({} replayed, {} during a failover)",
            self.writes, self.owed_writes, self.excused_writes
        )?;
        writeln!(out, "audits: {} ({} mismatches)", self.audits, self.audit_mismatches)?;
        write!(out, "faults: {}\nviolations: {}", self.faults, self.violations)
    }
}

/// For each row, from what time on a read must return at least what version.
#[derive(Default)]
struct Floors(HashMap<u32, Vec<(u64, u64)>>);

impl Floors {
    fn add(&mut self, write: &Record, from: u64) {
        self.0.entry(write.row).or_default().push((from, write.version));
    }

    fn sorted(mut self) -> Self {
        for floors in self.0.values_mut() {
            floors.sort_unstable();
            let mut highest = 0;
            floors.retain(|&(_, version)| {
                let is_higher = version > highest;
                highest = highest.max(version);
                is_higher
            });
        }
        self
    }

    fn at(&self, row: u32, time: u64) -> (u64, u64) {
        let floors = self.0.get(&row).map_or(&[][..], Vec::as_slice);
        floors[..floors.partition_point(|&(from, _)| from < time)].last().copied().unwrap_or_default()
    }
}

/// `losses` are the spans of time whose writes a failover may have lost. Until its end, a process may read the old primary.
pub fn judge(histories: &[Vec<Record>], losses: &[Range<u64>]) -> Verdict {
    let mut verdict = Verdict::default();
    let (mut everyone, mut own) = (Floors::default(), Vec::new());
    for history in histories {
        let settled: Vec<&Record> = history.iter().filter(|record| record.event == Event::Settled).collect();
        let mut floors = Floors::default();
        for write in history.iter().filter(|record| matches!(record.event, Event::Write | Event::OwedWrite)) {
            verdict.writes += 1;
            verdict.owed_writes += u64::from(write.event == Event::OwedWrite);
            let delivered = match write.event {
                Event::Write => Some(write.end),
                _ => settled.get(settled.partition_point(|look| look.start < write.end)).map(|look| look.end),
            };
            // An owed write may have been delivered at any time until the process was seen to owe nothing.
            match losses
                .iter()
                .filter(|loss| write.start < loss.end && loss.start < delivered.unwrap_or(u64::MAX))
                .map(|loss| loss.end)
                .max()
            {
                Some(loss_end) => {
                    verdict.excused_writes += 1;
                    everyone.add(write, loss_end.max(delivered.unwrap_or(write.end + LONGEST_LIFE.as_nanos() as u64)));
                }
                None => {
                    floors.add(write, write.end);
                    everyone.add(write, delivered.unwrap_or(write.end + LONGEST_LIFE.as_nanos() as u64));
                }
            }
        }
        own.push(floors.sorted());
    }
    let everyone = everyone.sorted();
    for (process, (history, own)) in histories.iter().zip(&own).enumerate() {
        let cut_off: Vec<&Record> = history.iter().filter(|record| record.event == Event::CutOff).collect();
        let was_cut_off = |read: &Record| {
            cut_off
                .get(cut_off.partition_point(|span| span.end < read.start))
                .is_some_and(|span| span.start <= read.end)
        };
        for record in history {
            let lag = match record.event {
                Event::Broke => {
                    verdict.violate(|| {
                        format!("process {process} panicked or got no proper answer for row {}", record.row)
                    });
                    continue;
                }
                Event::Read if !was_cut_off(record) => 0,
                Event::Read | Event::LocalRead => LAG,
                _ => continue,
            };
            verdict.reads += 1;
            for (whose, (from, floor)) in [
                ("its own", own.at(record.row, record.start)),
                ("a", everyone.at(record.row, record.start.saturating_sub(lag))),
            ] {
                if record.version < floor {
                    let (Record { row, version, .. }, late) = (record, (record.start - from) as f64 / 1e6);
                    let at = seconds(record.start);
                    verdict.violate(|| format!("at {at:.3} s, process {process} read version {version} of row {row}, {late:.2} ms after {whose} write of {floor}"));
                    break;
                }
            }
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn at(event: Event, version: u64, tenths: u64) -> Record {
        let start = tenths * SECOND / 10;
        Record { event, row: 1, version, start, end: start + 1000 }
    }

    fn violations(writer: &[Record], reader: &[Record], losses: &[Range<u64>]) -> u64 {
        judge(&[writer.to_vec(), reader.to_vec()], losses).violations
    }

    #[test]
    fn an_old_read_counts_only_after_the_write_returned() {
        let write = [at(Event::Write, 2, 20)];
        assert_eq!(violations(&write, &[at(Event::Read, 1, 19), at(Event::Read, 2, 21)], &[]), 0);
        assert_eq!(violations(&write, &[at(Event::Read, 1, 21)], &[]), 1);
    }

    #[test]
    fn local_copies_and_cut_off_processes_get_one_second_but_not_for_their_own_writes() {
        let write = [at(Event::Write, 2, 20)];
        assert_eq!(
            violations(&write, &[at(Event::LocalRead, 1, 29), at(Event::CutOff, 0, 25), at(Event::Read, 1, 25)], &[]),
            0
        );
        assert_eq!(violations(&write, &[at(Event::LocalRead, 1, 31)], &[]), 1);
        assert_eq!(violations(&[write[0], at(Event::LocalRead, 1, 21)], &[], &[]), 1);
    }

    #[test]
    fn an_owed_write_binds_its_process_at_once_and_others_once_replayed() {
        let writer = [at(Event::OwedWrite, 2, 20), at(Event::Read, 1, 21), at(Event::Settled, 0, 40)];
        assert_eq!(violations(&writer, &[at(Event::Read, 1, 39)], &[]), 1);
        assert_eq!(violations(&writer, &[at(Event::Read, 1, 41)], &[]), 2);
    }

    #[test]
    fn a_lost_write_binds_once_the_failover_is_over() {
        let (write, loss) = ([at(Event::Write, 2, 20)], SECOND..3 * SECOND);
        assert_eq!(violations(&write, &[at(Event::Read, 1, 29), at(Event::Read, 1, 31)], &[loss]), 1);
    }
}
