//! The register that each primary keeps of the processes that use it. It is among the server's data, so it goes back in time
//! with that, and then shows each process which of its evictions are gone. `docs/internals/protocol.md` has the rules.

/// A primary, as this process sees it now.
#[derive(Clone)]
pub(crate) struct Primary {
    /// A hash tag that leads to it, and to the server that takes over from it.
    pub place: String,
    /// It changes with each new connection. `None` while the primary is out of reach.
    pub connection: Option<u64>,
    /// Reads may go to it on this connection.
    pub is_trusted: bool,
}

/// What a process tells the register. A position is a time on that process's own clock, in milliseconds.
#[derive(Clone)]
pub(crate) struct CheckIn {
    /// The era for which it has nothing to replay. `None` for any, from a process that is new here.
    pub era: Option<String>,
    /// The register must have it at least this far.
    pub expected: u64,
    /// Every eviction that it saw confirmed before this is in the server's data.
    pub position: u64,
    pub purpose: CheckInPurpose,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CheckInPurpose {
    Stay,
    /// The server lacks evictions that this process no longer knows.
    ReportLoss,
    Leave,
}

/// The register's answer.
pub(crate) struct Receipt {
    /// It changes whenever another server, or another run of one, has the register.
    pub era: String,
    /// Empty if the server does not say who it is.
    pub server: String,
    /// The era and the position were as expected, so the register has taken the new position.
    pub is_in_step: bool,
    /// What the register had for this process before.
    pub position: Option<u64>,
    /// Another process has yet to replay, so the data may hold evicted values.
    pub awaits_others: bool,
    /// The server holds nothing usable from before this era.
    pub is_void: bool,
    /// Whatever was locked or built before this time is void, in milliseconds on the servers' clocks.
    pub void_until: u64,
    pub now: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trust {
    Trusted,
    /// Reads fail as in an outage.
    InDoubt,
}
