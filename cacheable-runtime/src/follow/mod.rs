//! Following a database for functions with `reads`. Readers and the follower meet only in the store, through the record.

pub(crate) mod dependency;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod record;
pub(crate) mod status;
