//! One call, from start to end. `read` and `write` each show their whole algorithm in one function.

pub(crate) mod fill;
#[cfg(test)]
mod interleavings;
pub(crate) mod read;
pub(crate) mod write;
