//! The attributes with real database drivers and web frameworks, on a real PostgreSQL and a real Redis.

#[macro_use]
mod transactions;

mod hang_ups;
mod stage;
mod tenants;
mod type_names;
mod web;
mod with_diesel;
mod with_sea_orm;
mod with_sqlx;
mod with_tokio_postgres;
