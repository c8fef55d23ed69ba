//! What a value was made from, and whether any of that has been evicted in this process.

pub(crate) mod read_set;
pub(crate) mod tag_log;
pub(crate) mod tags;
