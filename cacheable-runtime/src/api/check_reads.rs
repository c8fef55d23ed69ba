//! Test helpers for `reads`.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::base::{Error, ErrorKind};
use crate::follow::ReadsCheck;
use crate::follow::postgres::check::{all_mistakes, publish_all, watch};
use crate::state::{Cache, Context};

/// How long a test waits for a free replication slot, and for the open transactions of other tests.
const PATIENCE: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Checks every function with `reads` in the program, called or not, against a database: its tables and columns must
/// exist, and its values must have their columns' types. It only reads the catalog, so it can also run at start-up.
///
/// ```no_run
/// # async fn test(url: &str) {
/// cacheable_runtime::check_all_reads(url).await.unwrap();
/// # }
/// ```
///
/// The type of a value is checked if the value is an argument, the result, or a field of these. A type that comes from
/// `self`, a type parameter or a call is known only in a call, so [`check_reads`] and [`with_following_cache`] check that.
///
/// # Errors
/// With one line for each mistake. Also if the database cannot be reached.
pub async fn check_all_reads(url: &str) -> Result<(), Error> {
    let mistakes = all_mistakes(url).await?;
    if mistakes.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Reads, mistakes.join("\n"))) }
}

/// Runs a test in the [scope](Cache::scope) of an in-memory cache that follows the test's own database.
///
/// ```no_run
/// # async fn test(url: &str) {
/// cacheable_runtime::with_following_cache(url, async |cache| {
///     // read, write, and then:
///     cache.caught_up().await.unwrap();
///     // read again
/// })
/// .await;
/// # }
/// ```
///
/// **It changes the database:** if there is no publication `cacheable`, it publishes every table with a full replica
/// identity. It waits for a free replication slot, and gives that back before it returns, so the database can be dropped.
///
/// # Panics
/// If the database cannot be followed, or if the test has called a function whose `reads` cannot be followed
/// or derived.
pub async fn with_following_cache<T>(url: &str, test: impl AsyncFnOnce(Cache) -> T) -> T {
    let cache =
        following_cache(url).await.unwrap_or_else(|error| panic!("the test's database cannot be followed: {error}"));
    let output = cache.scope(Box::pin(test(cache.clone()))).await;
    let mut unfollowed = cache.inner.following.all_unfollowed();
    for function in cache.inner.functions.iter() {
        unfollowed.extend(function.deriving.reasons().iter().map(|reason| format!("{}: {reason}", function.name)));
    }
    let _ = cache.shutdown().await;
    assert!(unfollowed.is_empty(), "these ran uncached:\n{}", unfollowed.join("\n"));
    output
}

async fn following_cache(url: &str) -> Result<Cache, Error> {
    let builder = Cache::builder().in_memory().follow(url).allow_unlimited_wal(true).tenants_share_database(true);
    let mut builder = builder.max_lag(PATIENCE);
    builder.config.first_wait = PATIENCE;
    publish_all(url, builder.follow.publication()).await?;
    let deadline = Instant::now() + PATIENCE;
    let cache = loop {
        match builder.clone().build().await {
            Err(error) if error.to_string().contains("slots are in use") && Instant::now() < deadline => {}
            built => break built?,
        }
        sleep(RETRY_PAUSE).await;
    };
    while !cache.stats().is_follower && Instant::now() < deadline {
        sleep(RETRY_PAUSE / 10).await;
    }
    cache.caught_up().await.map(|()| cache)
}

/// Runs one call of a function with `reads`, uncached, and fails if it reads a table that it has not declared. It also
/// checks the columns and their types.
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
        mistake = watch(url, &check) => Err(Error::new(ErrorKind::Reads, mistake?)),
    }
}

/// Runs a call uncached, and prints what `reads = auto` derives from each of its statements, and why. Gives the call's output
/// and that text. It needs no cache and no follower, so it does not say whether a table is published.
///
/// ```no_run
/// # async fn article(slug: &str) {}
/// # async fn test() {
/// let (_, explanation) = cacheable_runtime::explain_reads(article("how-to")).await;
/// assert!(!explanation.contains("is not cached"));
/// # }
/// ```
pub async fn explain_reads<F: Future>(call: F) -> (F::Output, String) {
    let check = Arc::new(ReadsCheck { explanation: Some(Mutex::default()), ..ReadsCheck::default() });
    let _ = check.is_ready.set(());
    let cache = Some(Cache::current().unwrap_or_else(Cache::isolated));
    let output =
        Context { cache, reads_check: Some(Arc::clone(&check)), ..Context::current() }.around(Box::pin(call)).await;
    let mut explanation = check.explanation.as_ref().map(|text| text.lock().clone()).unwrap_or_default();
    if explanation.is_empty() {
        explanation += "no function with `reads = auto` was called outside a transaction\n";
    }
    print!("{explanation}");
    (output, explanation)
}
