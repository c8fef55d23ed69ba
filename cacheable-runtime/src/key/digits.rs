//! Integers in decimal, eight digits at a time. A formatter writes bytes, which a local hit would wait for.

use super::{Key, KeyBuilder};

const GROUP: u64 = 100_000_000;
const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);

/// The integer that was written last, and where it stands. Hits need not read it back from its digits.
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
        let (text, LastNumber { value, start, end }) = (self.as_bytes(), self.last_number);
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
        self.groups(value);
        self.key.last_number = LastNumber { value, start, end: self.key.len };
    }

    #[inline(always)]
    fn groups(&mut self, number: u64) {
        if number >= GROUP {
            return self.several_groups(number);
        }
        let count = (number as u32 | 1).ilog10() as usize + 1;
        self.push((digits(number) | ZEROS) >> (64 - count * 8), count);
    }

    #[inline(always)]
    pub(super) fn signed(&mut self, number: i64) {
        if number < 0 {
            return self.negative(number);
        }
        self.unsigned(number.unsigned_abs());
    }

    #[inline(never)]
    fn negative(&mut self, number: i64) {
        self.literal("-");
        self.unsigned(number.unsigned_abs());
    }

    #[inline(never)]
    fn several_groups(&mut self, number: u64) {
        self.groups(number / GROUP);
        self.push(digits(number % GROUP) | ZEROS, 8);
    }
}

/// The digits of a number below [`GROUP`], one to a byte, with the first lowest.
#[inline(always)]
fn digits(number: u64) -> u64 {
    // The first two, four, six and eight digits, in lanes of 16 bits. They overflow, but the next step undoes that.
    let heads = (number / 1_000_000 + ((number / 10_000) << 16) + ((number / 100) << 32)).wrapping_add(number << 48);
    // Each lane, less a hundred times the one before it, is its last two digits.
    let pairs = heads.wrapping_mul(1_u64.wrapping_sub(100 << 16));
    // Below 100, this is division by 10.
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    (pairs << 8) - tens * ((10 << 8) - 1)
}
