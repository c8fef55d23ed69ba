//! Tests through the public API, against servers that each test starts.

#[macro_use]
mod stage;

mod access;
mod app;
mod arcs;
mod audit;
mod batches;
mod callers;
mod deferred;
mod fallback;
mod filters;
mod format;
mod keys;
mod lifetimes;
mod loaders;
mod local;
mod locks;
mod monitor;
mod outage;
mod overload;
mod processes;
mod scopes;
mod sentinels;
mod settings;
mod signatures;
mod tags;
mod writes;
