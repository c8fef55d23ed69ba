//! Testing a new connection with the commands that the cache will send.

use std::collections::HashMap;
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisError, Value};
use tokio::time::timeout;

use super::connect_error::{ConnectError, is_crowded};
use super::dialect::Dialect;
use super::error::parse;
use super::error::{RefusalKind, RequestError};
use super::network::{Discovery, Network};
use super::node::{Link, Node};
use super::packer::Span;
use super::request::Name;
use super::script::Script;
use super::server_info::ServerInfo;
use crate::base::{CoarseInstant, Host, token};

pub(super) static PROBE: Script = Script::new(&[include_str!("probe.lua")]).ordered();
static MARK: Script = Script::new(&[include_str!("probe_keys.lua")]);

/// So many that they do not all fall on one shard by chance.
const MARKS: usize = 40;

/// Each part of the probe takes this many at most. On average, each must be within the time-out.
const ROUND_TRIPS: u32 = 5;

/// Seconds and microseconds on Redis's clock.
pub(super) type Time = (u64, u64);

/// Some proxies close the connection on `INFO`, but a connection can also break by chance.
const ATTEMPTS_AT_INFO: usize = 2;

/// Opens a connection, and tests it and its server.
pub(super) async fn tested_connection(node: &Node, network: &Network, host: &Arc<Host>) -> Result<Link, ConnectError> {
    let connector = &network.connector;
    let mut attempts_at_info = if connector.allows_unsafe_server { 0 } else { ATTEMPTS_AT_INFO };
    let mut has_been_closed = false;
    loop {
        let mut connection = connector.connect(&node.address, Some(Arc::clone(host))).await?;
        let commands = connection.commands.clone();
        let span = connection.drive(Probe { connection: commands.clone(), network }.run(node)).await?;
        if attempts_at_info > 0 {
            attempts_at_info -= 1;
            let info = connection.drive(connector.in_time(ask_for_info(commands))).await?;
            has_been_closed = info.is_none();
            let Some(info) = info else { continue };
            if let Some(hazard) = info.hazards().next() {
                let problem = format!("the server is unsafe: {hazard}. To use it as it is, set `allow_unsafe_server`");
                return Err(ConnectError::Setting(problem));
            }
            attempts_at_info = 0;
        }
        let (peer, login_valid_for) = (connection.peer, connection.login_valid_for);
        let link =
            Link { wire: connection.into_wire(), span, dialect: Some(Dialect::ScriptsOnly), peer, login_valid_for };
        // Behind one endpoint with shards, a `PUBLISH` of its own could overtake the removal that it tells of.
        if has_been_closed || (span != Span::AnyKeys && !network.is_cluster()) {
            return Ok(link);
        }
        let mut wire = link.wire;
        match connector.in_time(wire.exchange(node.trial_of_dialect(network))).await {
            Ok(answers) => return Ok(Link { wire, dialect: Dialect::of(&answers), ..link }),
            Err(_) => has_been_closed = true,
        }
    }
}

/// `None` if the connection breaks.
async fn ask_for_info(mut connection: MultiplexedConnection) -> Result<Option<ServerInfo>, ConnectError> {
    let Ok(answer) = connection.send_packed_command(&redis::cmd("INFO")).await else { return Ok(None) };
    if let Value::ServerError(error) = &answer
        && RequestError::of_server(error).refusal() == Some(RefusalKind::NotPrimary)
    {
        return Err(ConnectError::Outage(RequestError::of_server(error).to_string()));
    }
    Ok(Some(parse(answer).map(ServerInfo).unwrap_or_default()))
}

struct Probe<'a> {
    connection: MultiplexedConnection,
    network: &'a Network,
}

/// Whether reads find what one script wrote to several keys.
#[derive(PartialEq)]
enum Marks {
    Found,
    /// The keys are on several shards.
    Apart,
    /// The script failed, or the server has evicted some.
    Unknown,
}

impl Probe<'_> {
    /// Also sets the node's clock.
    async fn run(mut self, node: &Node) -> Result<Span, ConnectError> {
        let limit = self.network.connector.timeout * ROUND_TRIPS;
        let too_slow = |_| ConnectError::Outage("answers are too slow".into());
        let first_part = async {
            self.check_role().await?;
            let sent_at = CoarseInstant::now();
            node.set_clock(sent_at, self.check_scripts(node.probe_key(self.network)).await?);
            if self.network.is_cluster() {
                return Ok(Some(Span::OneSlot));
            }
            let marks = self.try_marks(&self.keys_in_many_slots()).await?;
            Ok::<_, ConnectError>((marks == Marks::Found).then_some(Span::AnyKeys))
        };
        match timeout(limit, first_part).await.map_err(too_slow)?? {
            Some(span) => Ok(span),
            None => timeout(limit, self.span_of_sharded_endpoint()).await.map_err(too_slow)?,
        }
    }

    /// Fails unless the server runs scripts and takes writes. On Cluster, `key` should be one of this node's.
    async fn check_scripts(&mut self, key: Name) -> Result<Time, ConnectError> {
        match eval(&PROBE, &[key]).arg("all").query_async(&mut self.connection).await {
            Ok(time) => Ok(time),
            // The key's own node gives the verdict.
            Err(error)
                if self.network.is_cluster() && matches!(error.code(), Some("MOVED" | "ASK" | "CLUSTERDOWN")) =>
            {
                Ok(redis::cmd("TIME").query_async(&mut self.connection).await?)
            }
            Err(error) => Err(explain(error)),
        }
    }

    /// A sentinel that is behind can name a replica, and a replica can be set to take writes. Unlike `ROLE`, `HELLO`
    /// needs no right.
    async fn check_role(&mut self) -> Result<(), ConnectError> {
        if self.network.discovery != Discovery::Sentinel {
            return Ok(());
        }
        let hello = self.connection.send_packed_command(redis::cmd("HELLO").arg(2)).await?;
        let mut hello: HashMap<String, Value> = parse(hello).unwrap_or_default();
        match hello.remove("role").map(parse::<String>) {
            Some(Ok(role)) if role != "master" => Err(ConnectError::Outage("the sentinels name a replica".into())),
            _ => Ok(()),
        }
    }

    fn keys_in_many_slots(&self) -> Vec<Name> {
        (0..MARKS).map(|_| self.network.probe_key(&token(), "")).collect()
    }

    /// Some proxies refuse a script whose keys are on several shards, and others run it on the wrong one with no error.
    async fn span_of_sharded_endpoint(&mut self) -> Result<Span, ConnectError> {
        let hash_tag = token();
        let together: Vec<Name> = (0..MARKS).map(|n| self.network.probe_key(&hash_tag, &format!(":{n}"))).collect();
        if self.try_marks(&together).await? == Marks::Apart {
            let problem = "the endpoint puts keys with one hash tag on different shards: have it hash what is between \
                `{` and `}`, with `hash_tag` in twemproxy or `enable_hashtagging` in Envoy";
            return Err(ConnectError::Setting(problem.into()));
        }
        let read = redis::cmd("MGET").arg(words(&self.keys_in_many_slots())).take();
        let answer = self.connection.send_packed_command(&read).await?;
        Ok(if matches!(answer, Value::Array(_)) { Span::ScriptsInOneSlot } else { Span::OneSlot })
    }

    async fn try_marks(&mut self, keys: &[Name]) -> Result<Marks, ConnectError> {
        self.connection.send_packed_command(eval(&MARK, keys).arg("set")).await?;
        let mut reads = Pipeline::new();
        for key in keys {
            reads.cmd("GET").arg(&key[..]);
        }
        let mut are_all_found = true;
        for answer in self.connection.send_packed_commands(&reads, 0, keys.len()).await? {
            // A node of a Cluster gives itself away here, with `MOVED`.
            are_all_found &= answer.extract_error()? != Value::Nil;
        }
        Ok(match self.connection.send_packed_command(&eval(&MARK, keys)).await? {
            _ if are_all_found => Marks::Found,
            Value::Int(count) if count == keys.len() as i64 => Marks::Apart,
            Value::ServerError(error) if error.code() == "CROSSSLOT" => Marks::Apart,
            _ => Marks::Unknown,
        })
    }
}

fn words(keys: &[Name]) -> Vec<&[u8]> {
    keys.iter().map(|name| &name[..]).collect()
}

fn eval(script: &Script, keys: &[Name]) -> Cmd {
    redis::cmd("EVAL").arg(&script.source().text).arg(keys.len()).arg(words(keys)).take()
}

/// Only an error that speaks of scripts or of support is taken to last. A proxy has many others for a shard that is away.
fn explain(error: RedisError) -> ConnectError {
    let text = format!("{} {}", error.code().unwrap_or_default(), error.detail().unwrap_or_default());
    let lasts = ["script", "lua", "supported"].iter().any(|word| text.to_lowercase().contains(word));
    if lasts && RefusalKind::of(&text) != RefusalKind::NotPrimary && !is_crowded(&text) && !text.contains("OOM ") {
        let remedy = "the cache needs Lua with `struct` and `bit`, and UNLINK, MGET, PTTL and TIME inside a script: \
            allow those, or use a server that does";
        ConnectError::Setting(format!("the server refuses a script ({}); {remedy}", text.escape_debug()))
    } else {
        error.into()
    }
}
