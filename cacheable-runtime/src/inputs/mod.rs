//! What a value was made from, and whether any of that has been evicted in this process.

pub(crate) mod eviction_log;
pub(crate) mod read_set;
pub(crate) mod tags;
mod unfollowed_server;

pub(crate) use self::eviction_log::LogMark;
pub(crate) use self::read_set::{Dependencies, Gap, Inputs, ReadSet};
pub(crate) use self::tags::{TagCells, Tags};
pub(crate) use self::unfollowed_server::UnfollowedServer;
