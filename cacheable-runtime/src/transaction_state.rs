//! Whether a call's arguments are in a database transaction.

/// A later one is the stronger finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub enum TransactionState {
    None,
    Open,
    /// A connection that cannot be asked.
    Assumed,
}
