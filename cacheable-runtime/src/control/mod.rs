//! What an operator sets for all processes: the mode, and the lists of callers.

pub(crate) mod callers;
pub(crate) mod mode;
