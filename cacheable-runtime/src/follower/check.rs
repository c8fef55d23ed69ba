//! Finding the tables that a function reads without declaring them. It locks all the others, and sees who waits. That
//! works with any driver and pool, and sees through views, policies and functions.

use std::time::Duration;

use tokio_postgres::types::Type;

use super::address::Address;
use super::control::Control;
use super::{Problem, catalog};
use crate::context::ReadsCheck;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Ends with the function's name and the first table that it should have declared. Dropping it frees the tables.
pub(crate) async fn watch(url: &str, check: &ReadsCheck) -> Result<(&'static str, String), Problem> {
    const OTHERS: &str = "
        SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_' AND nspname <> 'information_schema' AND c.oid <> ALL ($1)";
    const AWAITED: &str = "
        SELECT relation::regclass::text FROM pg_locks
        WHERE NOT granted AND relation IS NOT NULL AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    let control = Control::connect(&Address::parse(url).map_err(Problem::Refused)?).await?;
    let (function, names) = check.declared.wait().await;
    let tables = catalog::tables(&control, "", &names.iter().collect::<Vec<_>>()).await?;
    if let Some((name, reason)) = names.iter().zip(&tables).find_map(|(name, table)| Some((name, table.misfit()?))) {
        return Err(Problem::Refused(format!("{function} declares {name}, but {reason}")));
    }
    let declared: Vec<u32> = tables.iter().flat_map(|table| &table.members).map(|member| member.oid).collect();
    let mut statements = "BEGIN;".to_owned();
    for row in control.rows(OTHERS, &[(&declared, Type::OID_ARRAY)]).await? {
        statements += &format!("LOCK TABLE ONLY {} IN ACCESS EXCLUSIVE MODE;", row.try_get::<_, &str>(0)?);
    }
    control.run(&statements).await?;
    let _ = check.is_ready.set(());
    loop {
        if let Some(row) = control.rows(AWAITED, &[]).await?.first() {
            return Ok((function, row.try_get(0)?));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
