//! Integers in keys. The last one is remembered, so that a local hit need not parse it back from its digits.

use super::{Key, KeyBuilder};

/// The integer that was written last, and where it stands.
#[derive(Clone, Copy, Default)]
pub(super) struct LastNumber {
    value: u64,
    start: usize,
    end: usize,
}

impl Key {
    /// The digits at the end as a number, with the count of bytes before them, if that number is written so.
    #[inline(always)]
    pub(crate) fn trailing_number(&self) -> Option<(usize, u64)> {
        let text = self.as_bytes();
        let LastNumber { value, start, end } = self.last_number;
        if end == text.len() && text.get(start.wrapping_sub(1)).is_some_and(|byte| !byte.is_ascii_digit()) {
            return Some((start, value));
        }
        let start = text.iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |last| last + 1);
        let append = |number: u64, digit: &u8| number.checked_mul(10)?.checked_add(u64::from(digit - b'0'));
        match &text[start..] {
            [] | [b'0', _, ..] => None,
            digits => Some((start, digits.iter().try_fold(0, append)?)),
        }
    }
}

impl KeyBuilder {
    #[inline(always)]
    pub(super) fn unsigned(&mut self, value: u64) {
        let start = self.key.len;
        self.literal(itoa::Buffer::new().format(value));
        self.key.last_number = LastNumber { value, start, end: self.key.len };
    }

    #[inline(always)]
    pub(super) fn signed(&mut self, number: i64) {
        if number < 0 {
            self.literal("-");
        }
        self.unsigned(number.unsigned_abs());
    }
}
