//! What an entry records of its value's type, so that a reader can tell whether that is its own.

use super::Encoding;

pub(crate) struct Written {
    pub encoding: Encoding,
    pub fingerprint: u64,
    pub checks: Option<Checks>,
    pub is_absent: bool,
}

/// What the fingerprint cannot say. It travels in the write id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Checks {
    /// A hash of the value's field names, or 0 if the fingerprint is complete. An instance leaves room for its low half.
    pub field_names: u32,
    /// A hash of the type arguments of the writer's `impl`, or 0 if it has none.
    pub instance: u16,
}

impl Checks {
    /// One random id in 32,768 starts like one of these, which can cost a miss.
    pub const WITHOUT_INSTANCE: u64 = 0xc4ec;
    pub const WITH_INSTANCE: u64 = 0xc4ed;

    pub fn write_id(self, random: u64) -> u64 {
        let (mark, checks) = match self.instance {
            0 => (Self::WITHOUT_INSTANCE, self.field_names),
            instance => (Self::WITH_INSTANCE, self.field_names << 16 | u32::from(instance)),
        };
        mark << 48 | u64::from(checks) << 16 | (random & 0xffff)
    }

    pub fn has_field_names(self, hash: u32) -> bool {
        self.field_names == if self.instance == 0 { hash } else { hash & 0xffff }
    }
}
