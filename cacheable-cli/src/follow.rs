//! `follow` and `follow sql`.

use cacheable_runtime::__private::admin::Database;
use cacheable_runtime::{Builder, Cache};
use serde_json::json;

use crate::output::{Answer, Failure, Outcome};

/// A schema, a name, and the columns by which it is read.
pub type Table = (Option<String>, String, Vec<String>);

/// Reads `schema.table(column, column)`. As in SQL, a name is lower case unless it is in double quotes.
pub fn parse_table(text: &str) -> Result<Table, String> {
    let wrong = || format!("{text:?} is not like `users` or `shop.posts(author_id)`");
    let name = |text: &str| {
        let text = text.trim();
        let is_plain = text.chars().all(|c| c.is_alphanumeric() || c == '_');
        let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).map(str::to_owned);
        quoted.or(is_plain.then(|| text.to_ascii_lowercase())).filter(|name| !name.is_empty()).ok_or_else(wrong)
    };
    let text = text.trim().trim_end_matches(',');
    let (table, columns) = match text.split_once('(') {
        Some((table, columns)) => (table, columns.strip_suffix(')').ok_or_else(wrong)?),
        None => (text, ""),
    };
    // An item that is pasted from `reads` has values.
    let column = |text: &str| name(text.split('=').next().unwrap_or_default());
    let columns = columns.split_terminator(',').map(column).collect::<Result<_, _>>()?;
    match table.split_once('.') {
        Some((schema, table)) => Ok((Some(name(schema)?), name(table)?, columns)),
        None => Ok((None, name(table)?, columns)),
    }
}

pub async fn sql(cache: &Cache, database: &Database, tables: Vec<Table>) -> Outcome {
    let mut lines = database.migration(cache, tables).await?;
    let json = json!({ "sql": lines });
    lines.extend(lines.is_empty().then(|| "-- Nothing is missing.".to_owned()));
    Ok(Answer::new(lines, json))
}

pub async fn run(builder: Builder) -> Outcome {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let cache = builder.build().await?;
    until_stopped().await.map_err(|error| Failure::usage(format!("cannot wait for a signal: {error}")))?;
    cache.shutdown().await?;
    Ok(Answer::new([], json!({ "stopped": true })))
}

#[cfg(unix)]
async fn until_stopped() -> std::io::Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        result = tokio::signal::ctrl_c() => result,
        _ = terminate.recv() => Ok(()),
    }
}

#[cfg(not(unix))]
async fn until_stopped() -> std::io::Result<()> {
    tokio::signal::ctrl_c().await
}
