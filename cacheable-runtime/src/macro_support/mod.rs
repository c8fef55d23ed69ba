//! What generated code calls, in the order that it does. `docs/internals/expansion.md` shows that code.
//!
//! These types know the function's return type. They erase it and hand over to `read` and `write`.

pub(crate) mod arguments;
mod batch;
mod read;
mod reads;
mod write;

pub use self::read::{LocalResult, LookupResult};
pub use self::reads::Reads;
