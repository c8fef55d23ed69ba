//! Compiles the service in the guide, which needs axum and sqlx.

#![cfg(doctest)]

#[doc = include_str!("../../../docs/guide/start.md")]
mod start {}
