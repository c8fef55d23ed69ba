//! What a command answers, and the one way to the terminal. Keys and values are other people's text.

use std::io::{self, Write};
use std::time::Duration;

use cacheable_runtime::{Error, ErrorKind};
use console::{Alignment, measure_text_width, pad_str};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Done = 0,
    /// Not found, or a failed check.
    No = 1,
    Usage = 2,
    Unavailable = 3,
}

pub struct Answer {
    pub lines: Vec<String>,
    pub json: Value,
    pub exit: Exit,
}

pub struct Failure {
    pub message: String,
    pub exit: Exit,
}

pub type Outcome = Result<Answer, Failure>;

impl Answer {
    pub fn new(lines: impl IntoIterator<Item = String>, json: Value) -> Self {
        Self { lines: lines.into_iter().collect(), json, exit: Exit::Done }
    }

    pub fn succeeds_if(self, is_yes: bool) -> Self {
        Self { exit: if is_yes { Exit::Done } else { Exit::No }, ..self }
    }
}

impl Failure {
    pub fn usage(message: impl Into<String>) -> Self {
        Self { message: message.into(), exit: Exit::Usage }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit =
            if matches!(error.kind(), ErrorKind::Setting | ErrorKind::Full) { Exit::Usage } else { Exit::Unavailable };
        Self { message: error.to_string(), exit }
    }
}

/// Escapes what could move the cursor or reorder a line. The escapes are JSON's, so JSON stays valid.
pub fn tame(text: &str) -> String {
    let is_wild = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_wild(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

pub fn write_lines(mut out: impl Write, lines: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
    lines.into_iter().try_for_each(|line| writeln!(out, "{}", tame(line.as_ref())))
}

/// Lines up the cells. `alignments` has a `<` or a `>` for each column.
pub fn table(alignments: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.iter().map(|cell| tame(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max();
    let widths: Vec<usize> = (0..alignments.len()).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).zip(alignments.chars()).map(|((cell, &width), alignment)| {
            pad_str(cell, width, if alignment == '>' { Alignment::Right } else { Alignment::Left }, None)
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// To the second, unless it is shorter.
pub fn time(time: Duration) -> String {
    match time.as_secs_f64().round() {
        _ if time < Duration::from_secs(1) => format!("{}ms", time.as_millis()),
        seconds => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

pub fn expiry(left: Duration) -> String {
    if left == Duration::MAX { "never expires".to_owned() } else { format!("expires in {}", time(left)) }
}

/// `None` for no expiry.
pub fn millis(left: Duration) -> Option<u64> {
    u64::try_from(left.as_millis()).ok()
}
