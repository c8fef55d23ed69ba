//! Tests through the public API, against servers that each test starts.

#[macro_use]
mod stage;

mod access;
mod app;
mod audit;
mod batches;
mod callers;
mod deferred;
mod loaders;
mod local;
mod monitor;
mod outage;
mod overload;
mod tags;
mod fallback;
mod filters;
mod format;
mod keys;
mod lifetimes;
mod locks;
mod processes;
mod settings;
mod signatures;
mod writes;
