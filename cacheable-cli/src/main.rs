//! `cacheable`: an operator's view of a cache in Redis. `docs/reference/cli.md` is its manual.

mod arguments;
mod callers;
mod doctor;
mod entries;
mod filter;
mod follow;
mod mode;
mod output;
mod top;

use std::io::{self, ErrorKind};
use std::process::ExitCode;
use std::time::Duration;

use cacheable_runtime::__private::admin::{self, Database};
use cacheable_runtime::{Builder, Cache, Listing, Settings};
use clap::Parser;
use serde_json::json;

use self::arguments::{Arguments, Command, Connection, FollowAction};
use self::output::{Exit, Failure, Outcome, write_lines};

/// An operator is often further from Redis than the application is.
const REDIS_TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (written, exit) = match Arguments::try_parse() {
        Err(help) if !help.use_stderr() => (help.print(), Exit::Done),
        Err(mistake) => (write_lines(io::stderr(), mistake.to_string().lines()), Exit::Usage),
        Ok(arguments) => match (arguments.json, run(arguments).await) {
            (false, Ok(answer)) => (write_lines(io::stdout(), answer.lines), answer.exit),
            (true, Ok(answer)) => (write_lines(io::stdout(), [answer.json.to_string()]), answer.exit),
            (false, Err(Failure { message, exit })) => (write_lines(io::stderr(), [format!("error: {message}")]), exit),
            (true, Err(Failure { message, exit })) => {
                (write_lines(io::stderr(), [json!({ "error": message }).to_string()]), exit)
            }
        },
    };
    match written {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => ExitCode::FAILURE,
        _ => ExitCode::from(exit as u8),
    }
}

async fn run(Arguments { command, connection, json }: Arguments) -> Outcome {
    let namespaces = connection.namespace.clone();
    let following = builder(connection)?;
    let (builder, database) = Database::take_from(following.clone())?;
    // `doctor` must reach an unsafe server to report on it.
    let builder = if matches!(command, Command::Doctor) { builder.allow_unsafe_server(true) } else { builder };
    let cache = &namespaces.iter().fold(builder.build().await?, |outer, name| outer.namespace(name));
    let needs_redis = !matches!(command, Command::Follow { action: Some(_) });
    if needs_redis && admin::prefix(cache).is_err() {
        return Err(Failure::usage("say where Redis is, with `--redis redis://host` or CACHEABLE_REDIS"));
    }
    match command {
        Command::Top { once, functions } => {
            let view = if functions { top::View::Functions } else { top::View::Processes };
            if once || json || !console::user_attended() {
                top::once(cache, view).await
            } else {
                top::live(cache, view).await
            }
        }
        Command::Get { key } => entries::get(cache, &key).await,
        Command::Explain { key } => entries::explain(cache, &key).await,
        Command::Evict { keys, tag } => entries::evict(cache, &keys, tag).await,
        Command::Expire { key } => entries::expire(cache, &key).await,
        Command::Clear => entries::clear(cache).await,
        Command::Mode { mode } => mode::run(cache, mode).await,
        Command::Ttl { key, time } => entries::ttl(cache, &key, time).await,
        Command::Block(listed) => callers::add(cache, Listing::Blocked, listed).await,
        Command::Allow(listed) => callers::add(cache, Listing::Allowed, listed).await,
        Command::Unblock { caller } => callers::remove(cache, &caller).await,
        Command::Callers => callers::show(cache).await,
        Command::Filter { name, action } => filter::run(cache, &name, action).await,
        Command::Follow { action: Some(FollowAction::Sql { tables, role }) } => {
            follow::sql(cache, &database, role.as_deref(), tables).await
        }
        Command::Follow { action: None } if database.is_given() => {
            cache.shutdown().await?;
            follow::run(following).await
        }
        Command::Follow { action: None } => Err(Failure::usage(
            "say where PostgreSQL is, with `--follow postgres://user@host/database` or CACHEABLE_FOLLOW",
        )),
        Command::Doctor => doctor::run(cache, &database).await,
    }
}

fn builder(
    Connection { redis, redis_cluster, redis_sentinel, sentinel_name, prefix, follow, .. }: Connection,
) -> Result<Builder, Failure> {
    // Without a monitor, or this process would show in `top`.
    let options: Settings = serde_json::from_value(json!({
        "redis": redis,
        "redis_cluster": redis_cluster,
        "redis_sentinel": redis_sentinel,
        "sentinel_name": sentinel_name,
        "prefix": prefix,
        "follow": follow,
        "monitor": false,
    }))
    .map_err(|error| Failure::usage(error.to_string()))?;
    let builder = Cache::builder().in_memory().redis_timeout(REDIS_TIMEOUT).log_keys(true);
    Ok(builder.settings(&Settings::from_env()?)?.settings(&options)?)
}
