//! Integers in decimal, eight digits at a time. A formatter writes bytes, which a local hit would wait for.

use super::KeyBuilder;

const GROUP: u64 = 100_000_000;
const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);

impl KeyBuilder {
    #[inline(always)]
    pub(super) fn unsigned(&mut self, number: u64) {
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
        self.unsigned(number / GROUP);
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
