//! What a process records. All times are nanoseconds on a clock that the processes share.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

const RECORD_BYTES: u64 = 29;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// `version` is what the call returned.
    Read,
    /// As `Read`, by a function with `local`.
    LocalRead,
    /// `version` is what the write committed, and it returned at `end`.
    Write,
    /// As `Write`, but the process owed Redis something when it returned, perhaps this write's eviction.
    OwedWrite,
    /// At `end` the process owed Redis nothing, and it had read the clock for `start` before it looked.
    Settled,
    /// A breaker was open at some time between `start` and `end`.
    CutOff,
    /// A call returned an error that its body had not made, or panicked.
    Broke,
}

const EVENTS: [Event; 7] =
    [Event::Read, Event::LocalRead, Event::Write, Event::OwedWrite, Event::Settled, Event::CutOff, Event::Broke];

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub event: Event,
    pub row: u32,
    pub version: u64,
    pub start: u64,
    pub end: u64,
}

/// The machine's monotonic clock.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Record {
    pub fn write(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.event as u8);
        bytes.extend(self.row.to_le_bytes());
        bytes.extend([self.version, self.start, self.end].into_iter().flat_map(u64::to_le_bytes));
    }
}

pub fn read(path: &Path) -> Vec<Record> {
    read_from(path, 0)
}

/// All but the first `skipped` records. A killed process may have left half a record, which is dropped.
pub fn read_from(path: &Path, skipped: u64) -> Vec<Record> {
    let mut bytes = Vec::new();
    if let Ok(mut file) = File::open(path) {
        file.seek(SeekFrom::Start(skipped * RECORD_BYTES))
            .and_then(|_| file.read_to_end(&mut bytes))
            .expect("a readable history");
    }
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    let record = |bytes: &[u8]| Record {
        event: EVENTS[usize::from(bytes[0])],
        row: number(&bytes[1..5]) as u32,
        version: number(&bytes[5..13]),
        start: number(&bytes[13..21]),
        end: number(&bytes[21..29]),
    };
    bytes.chunks_exact(RECORD_BYTES as usize).map(record).collect()
}

/// A time as the drill prints it, by which a violation can be matched to a fault.
pub fn seconds(time: u64) -> f64 {
    time as f64 / 1e9
}
