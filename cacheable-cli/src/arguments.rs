//! The command line.

use std::time::Duration;

use cacheable_runtime::__private::admin::{parse_duration, parse_mode};
use cacheable_runtime::{Caller, Mode};
use clap::{Args, Parser, Subcommand};

const EPILOGUE: &str = "\
The application's CACHEABLE_* variables apply too, such as CACHEABLE_REDIS, CACHEABLE_PREFIX and
CACHEABLE_PASSWORD. Options override them.

Exit codes: 0 done, 1 not found or a failed check, 2 wrong usage or settings, 3 Redis is unavailable.";

/// Watch, inspect and change a cache in Redis.
#[derive(Parser)]
#[command(name = "cacheable", version, after_help = EPILOGUE)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: Connection,
    /// Print one JSON value, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// One server, like redis://127.0.0.1:6379
    #[arg(long, global = true, value_name = "URL")]
    pub redis: Option<String>,
    /// Any nodes of a Cluster, with commas between
    #[arg(long, global = true, value_name = "URLS")]
    pub redis_cluster: Option<String>,
    /// Sentinels, with commas between
    #[arg(long, global = true, value_name = "URLS")]
    pub redis_sentinel: Option<String>,
    /// The sentinels' name for the primary
    #[arg(long, global = true, value_name = "NAME")]
    pub sentinel_name: Option<String>,
    /// The cache's prefix [default: cache]
    #[arg(long, global = true)]
    pub prefix: Option<String>,
    /// The PostgreSQL primary, for `follow` and `doctor`
    #[arg(long, global = true, value_name = "URL")]
    pub follow: Option<String>,
    /// Work in this namespace. Repeat it for one inside another
    #[arg(long, global = true, value_name = "NAME")]
    pub namespace: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the traffic of every process that has a monitor, until Ctrl-C
    Top {
        /// Print once, as when the output is not a terminal
        #[arg(long)]
        once: bool,
        /// Show each function, with its hit rate and the reasons for its misses
        #[arg(long)]
        functions: bool,
    },
    /// Show an entry's value, lifetimes and lock
    Get { key: String },
    /// Show whether an entry is live, what it depends on, and what of that was evicted
    Explain { key: String },
    /// Remove entries everywhere, with their backups
    Evict {
        #[arg(required = true)]
        keys: Vec<String>,
        /// The arguments are tags, not keys
        #[arg(long)]
        tag: bool,
    },
    /// Remove an entry but leave its backup
    Expire { key: String },
    /// Remove every entry under the prefix, or in the namespace
    Clear,
    /// Show the mode of all processes, or set it
    Mode {
        /// normal, or evict-only to turn caching off
        #[arg(value_parser = parse_mode)]
        mode: Option<Mode>,
    },
    /// Show the time that an entry has left, or set it
    Ttl {
        key: String,
        /// Like 5m, 1h30m or never
        #[arg(value_parser = parse_duration)]
        time: Option<Duration>,
    },
    /// Put a caller on the block list
    Block(Listed),
    /// Put a caller on the allow list, which exempts it from every block
    Allow(Listed),
    /// Take a caller off its list
    Unblock { caller: Caller },
    /// Show the block and allow lists
    Callers,
    /// Show how full a filter is, or ask or change it
    Filter {
        name: String,
        #[command(subcommand)]
        action: Option<FilterAction>,
    },
    /// Follow PostgreSQL and evict for functions with `reads`, until Ctrl-C
    Follow {
        #[command(subcommand)]
        action: Option<FollowAction>,
    },
    /// Check the servers' version, ACL, eviction policy and pub/sub, and the database of `--follow`
    Doctor,
}

#[derive(Subcommand)]
pub enum FollowAction {
    /// Print the SQL that prepares the database for what running processes read, and for these tables
    Sql {
        /// Like users or 'shop.posts(author_id)'
        #[arg(value_parser = crate::follow::parse_item)]
        tables: Vec<cacheable_runtime::__private::admin::Item>,
        /// The role that the follower logs in as, which gets the rights that it lacks
        #[arg(long)]
        role: Option<String>,
    },
}

#[derive(Args)]
pub struct Listed {
    /// A name, an address or a range, like alice, 10.0.0.7 or 10.0.0.0/8
    pub caller: Caller,
    /// How long: like 10m, 7d or forever
    #[arg(long = "for", default_value = "1h", value_parser = listing_time)]
    pub time: Duration,
}

#[derive(Subcommand)]
pub enum FilterAction {
    /// Ask whether an id may exist
    Contains {
        #[arg(allow_negative_numbers = true)]
        id: String,
    },
    /// Add an id
    Add {
        #[arg(allow_negative_numbers = true)]
        id: String,
    },
    /// Remove an id from a bitmap
    Remove {
        #[arg(allow_negative_numbers = true)]
        id: String,
    },
}

fn listing_time(text: &str) -> Result<Duration, String> {
    match text.trim().to_lowercase().as_str() {
        "forever" | "ever" => Ok(Duration::MAX),
        _ => Some(parse_duration(text)?).filter(|time| !time.is_zero()).ok_or("it must be above zero".to_owned()),
    }
}
