//! A test helper for `reads`.

use std::sync::Arc;

use crate::context::{Context, ReadsCheck};
use crate::error::Error;
use crate::follower::check::watch;

/// Runs one call of a function with `reads`, uncached, and fails if it reads a table that it has not declared.
///
/// ```no_run
/// #[cacheable_runtime::cacheable(key = "user:<id>", reads = [users(id = id)])]
/// async fn name(id: i64) -> String {
///     format!("user {id}") // the query
/// }
///
/// # async fn test(url: &str) {
/// cacheable_runtime::check_reads(url, name(1)).await.unwrap();
/// # }
/// ```
///
/// **It locks every other table during the call,** so give it a test database that nothing else uses, and a user that owns
/// the tables. It does not see materialized views or foreign tables, and cannot tell whether the right rows are declared.
///
/// # Errors
/// If the call waits for such a table, in which case it is dropped. Also if the future calls no function with `reads`, or
/// the database cannot be reached.
pub async fn check_reads<F: Future>(url: &str, call: F) -> Result<F::Output, Error> {
    let check = Arc::new(ReadsCheck::default());
    let call = Context { reads_check: Some(Arc::clone(&check)), ..Context::current() }.around(Box::pin(call));
    tokio::select! {
        output = call => match check.declared.initialized() {
            true => Ok(output),
            false => Err(Error::setting("check_reads", "the future called no function with `reads`")),
        },
        found = watch(url, &check) => {
            let (function, table) = found?;
            Err(Error::setting("reads", format_args!("{function} reads {table}, which it does not declare")))
        }
    }
}
