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

/// The digits of a number below [`GROUP`], one to a byte, with the first lowest. Each step halves every lane.
#[inline(always)]
fn digits(number: u64) -> u64 {
    let fours = split::<10_000, 32>(number, number / 10_000);
    // Below 10,000, this is division by 100.
    let twos = split::<100, 16>(fours, ((fours * 5243) >> 19) & 0x0000_007f_0000_007f);
    // Below 100, this is division by 10.
    split::<10, 8>(twos, ((twos * 103) >> 10) & 0x000f_000f_000f_000f)
}

/// Gives each lane's quotient, with its remainder `BITS` above it.
#[inline(always)]
fn split<const DIVISOR: u64, const BITS: u32>(lanes: u64, quotients: u64) -> u64 {
    (lanes << BITS).wrapping_sub(quotients.wrapping_mul((DIVISOR << BITS) - 1))
}
