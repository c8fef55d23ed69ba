//! Small sets of expiring notes that every process reads.

use std::time::Duration;

use super::failure::Outcome;
use super::lock::expiry;
use super::script::script;
use super::{Redis, token};

#[derive(Clone, Copy)]
pub(crate) enum Board {
    /// The block and allow lists.
    Callers,
    /// Each process's report for `top`.
    Reports,
}

pub(crate) struct Note {
    pub field: String,
    /// `Duration::MAX` for no expiry.
    pub time_left: Duration,
    pub text: String,
}

impl Board {
    pub const fn capacity(self) -> usize {
        match self {
            Self::Callers => 10_000,
            Self::Reports => 1_000,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Callers => "callers",
            Self::Reports => "reports",
        }
    }
}

impl Redis {
    /// The board's stamp and its notes, or `None` if the stamp is still `seen`.
    pub async fn read_board(&self, board: Board, seen: &str) -> Outcome<Option<(String, Vec<Note>)>> {
        let mut call = script!("clock", "board", "board_read").call(&[&self.names.own("board", board.name(), "")]);
        let (stamp, notes): (String, Vec<redis::Value>) =
            self.call(board.name().as_bytes(), call.arg(seen).take()).await?;
        let note = |note| {
            let (field, left, text) = super::failure::parse(note).ok()?;
            Some(Note { field, time_left: if left == 0 { Duration::MAX } else { Duration::from_millis(left) }, text })
        };
        Ok((stamp != seen).then(|| (stamp, notes.into_iter().filter_map(note).collect())))
    }

    /// Empty text removes the note. Gives whether the field had one, or `None` if the board is full.
    pub async fn write_note(&self, board: Board, note: &Note) -> Outcome<Option<bool>> {
        let mut call = script!("clock", "board", "board_write").call(&[&self.names.own("board", board.name(), "")]);
        call.arg(&note.field).arg(&note.text).arg(expiry(note.time_left)).arg(board.capacity()).arg(token());
        let answer: i8 = self.call(board.name().as_bytes(), call).await?;
        Ok((answer >= 0).then_some(answer == 1))
    }
}
