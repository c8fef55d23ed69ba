//! The state that each driver's types have by their names alone, as they do behind a type parameter or with the
//! driver's feature off. The names are no promise of the drivers, so this notices when one changes.

use std::sync::Arc;

use cacheable_runtime::__private::TransactionState::{self, Assumed, None, Open};
use cacheable_runtime::__private::inspect;
use diesel_async::AsyncPgConnection;
use diesel_async::pooled_connection::{bb8, deadpool};
use sqlx::pool::PoolConnection;
use sqlx::{PgConnection, PgPool, PgTransaction, Postgres};
use tokio::sync::Mutex;

/// Has no value, so that no server is needed. A pointer adds nothing to the name that counts.
fn state<T>() -> TransactionState {
    let pointer = std::ptr::null::<T>();
    inspect(&pointer).state(&pointer)
}

struct Repo<T>(T);

#[test]
fn transactions_are_open_at_any_depth() {
    assert_eq!(state::<Repo<&mut PgTransaction>>(), Open);
    assert_eq!(state::<Repo<Arc<sea_orm::DatabaseTransaction>>>(), Open);
    assert_eq!(state::<Repo<tokio_postgres::Transaction>>(), Open);
    assert_eq!(state::<Repo<deadpool_postgres::Transaction>>(), Open);
    assert_eq!(state::<(PgPool, Repo<PgTransaction>)>(), Open);
}

#[test]
fn connections_are_assumed_to_be_in_one() {
    assert_eq!(state::<&mut PgConnection>(), Assumed);
    assert_eq!(state::<PoolConnection<Postgres>>(), Assumed);
    assert_eq!(state::<Repo<Arc<Mutex<PgConnection>>>>(), Assumed);
    assert_eq!(state::<AsyncPgConnection>(), Assumed);
    assert_eq!(state::<deadpool::Object<AsyncPgConnection>>(), Assumed);
    assert_eq!(state::<bb8::PooledConnection<AsyncPgConnection>>(), Assumed);
    assert_eq!(state::<sea_orm::DatabaseExecutor>(), Assumed);
}

#[test]
fn pools_and_clients_are_in_none() {
    assert_eq!(state::<Repo<PgPool>>(), None);
    assert_eq!(state::<sea_orm::DatabaseConnection>(), None);
    assert_eq!(state::<Repo<deadpool::Pool<AsyncPgConnection>>>(), None);
    assert_eq!(state::<bb8::Pool<AsyncPgConnection>>(), None);
    assert_eq!(state::<tokio_postgres::Client>(), None);
    assert_eq!(state::<deadpool_postgres::Pool>(), None);
    assert_eq!(state::<deadpool_postgres::Client>(), None);
}
