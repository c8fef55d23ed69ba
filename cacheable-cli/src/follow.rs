//! `follow` and `follow sql`.

use cacheable_runtime::__private::admin::{Database, Item, Migration};
use cacheable_runtime::{Builder, Cache};
use serde_json::json;

use crate::output::{Answer, Exit, Failure, Outcome};

/// Reads `schema.table[column](column, column)`. As in SQL, a name is lower case unless it is in double quotes.
pub fn parse_item(text: &str) -> Result<Item, String> {
    let wrong = || format!("{text:?} is not like `users` or `shop.posts(author_id)`");
    let name = |text: &str| {
        let text = text.trim();
        let is_plain = text.chars().all(|c| c.is_alphanumeric() || c == '_');
        let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).map(str::to_owned);
        quoted.or(is_plain.then(|| text.to_ascii_lowercase())).filter(|name| !name.is_empty()).ok_or_else(wrong)
    };
    // An item that is pasted from `reads` has values.
    let column =
        |text: &str| name(text.split('=').next().and_then(|text| text.split(" in ").next()).unwrap_or_default());
    let take_columns = |text: &str, open: char, close: char| match text.trim().split_once(open) {
        Some((rest, list)) => {
            let columns = split_list(list.strip_suffix(close).ok_or_else(wrong)?).map(column);
            Ok::<_, String>((rest.to_owned(), columns.collect::<Result<_, _>>()?))
        }
        None => Ok((text.to_owned(), Vec::new())),
    };
    let (rest, compared) = take_columns(text.trim().trim_end_matches(','), '(', ')')?;
    let (rest, selected) = take_columns(&rest, '[', ']')?;
    let (schema, table) = match rest.split_once('.') {
        Some((schema, table)) => (Some(name(schema)?), name(table)?),
        None => (None, name(&rest)?),
    };
    Ok(Item { schema, table, selected, compared })
}

/// At the commas outside all brackets.
fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |letter: char| {
        depth += i32::from("([{".contains(letter)) - i32::from(")]}".contains(letter));
        letter == ',' && depth == 0
    };
    list.split(is_separator).filter(|item| !item.trim().is_empty())
}

pub async fn sql(cache: &Cache, database: &Database, role: Option<&str>, items: Vec<Item>) -> Outcome {
    let Migration { mut lines, has_refusals } = database.migration(cache, role, items).await?;
    let json = json!({ "sql": lines });
    lines.extend(lines.is_empty().then(|| "-- Nothing is missing.".to_owned()));
    // One statement can have several lines.
    let lines = lines.iter().flat_map(|statement| statement.lines()).map(str::to_owned).collect();
    Ok(Answer { lines, json, exit: if has_refusals { Exit::No } else { Exit::Done } })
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
