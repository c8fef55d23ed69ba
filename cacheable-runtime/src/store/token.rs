//! A lock's token.

use crate::base::nonce;

/// A waiter adds this to the token.
pub(super) const IS_AWAITED: u8 = b'+';
const HALF: usize = 16;

/// A random name in 16 hex digits, and a number in 16 decimal ones. For a load, that is the time of the grant in
/// microseconds, or a little earlier.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Token([u8; 2 * HALF]);

impl Token {
    pub fn new(number: u64) -> Self {
        let (mut text, name) = ([0; 2 * HALF], nonce());
        for (place, digit) in text[..HALF].iter_mut().enumerate() {
            *digit = b"0123456789abcdef"[(name >> (4 * place)) as usize & 15];
        }
        Self(text).with_number(number)
    }

    pub fn with_number(mut self, mut number: u64) -> Self {
        for digit in self.0[HALF..].iter_mut().rev() {
            (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
        }
        self
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self(bytes.try_into().ok()?)).filter(|token| token.0.iter().all(u8::is_ascii_hexdigit))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn name(&self) -> &[u8] {
        &self.0[..HALF]
    }

    pub fn number(&self) -> u64 {
        str::from_utf8(&self.0[HALF..]).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }
}

/// Whether an entry's key holds a claim, and so no entry. `obstacle.lua` has the same test.
#[inline]
pub(crate) fn is_claim(bytes: &[u8]) -> bool {
    Token::parse(bytes.strip_suffix(&[IS_AWAITED]).unwrap_or(bytes)).is_some()
}
