//! Following a database for functions with `reads`. Readers and the leader meet only in the store, through the record.
//!
//! `status` is the readers' side, and `leader` evicts. The leader knows a database only through `source`.

pub(crate) mod dependency;
#[cfg_attr(not(any(feature = "postgres", feature = "simulation")), allow(dead_code))]
pub(crate) mod leader;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod record;
#[cfg_attr(not(any(feature = "postgres", feature = "simulation")), allow(dead_code))]
pub(crate) mod source;
pub(crate) mod status;

pub(crate) use self::dependency::{Declaration, Dependency, Read, ReadsCheck};
pub(crate) use self::record::Reading;
pub(crate) use self::status::{Asker, FollowStatus, Tokens};
