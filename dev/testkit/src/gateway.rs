//! A loopback proxy that adds a vendor's documented rules to one real server.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

type Words = Vec<Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rules {
    /// Sharded Redis Enterprise. A script needs keys, all in one slot. `MGET` and `UNLINK` may span slots.
    Enterprise,
    /// ElastiCache Serverless. No command may span slots, a script needs a key, and it cannot `PUBLISH`.
    Serverless,
    /// The same, and a script cannot read the `TIME`.
    ServerlessWithoutTime,
    /// twemproxy, before two shards. A script runs on the shard of its first key, whatever the others are. An unknown
    /// command closes the connection.
    Twemproxy { hashes_tags: bool },
    /// Another product or version, which differs only in its answer to `INFO`.
    Info(&'static str),
}

pub struct Gateway {
    port: u16,
    is_closed: Arc<AtomicBool>,
}

impl Gateway {
    pub fn to(server_port: u16, rules: Rules) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let gateway = Self { port: listener.local_addr().expect("an address").port(), is_closed: Arc::default() };
        let is_closed = Arc::clone(&gateway.is_closed);
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !is_closed.load(SeqCst)) {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) {
                    thread::spawn(move || link(&client, &server, rules));
                }
            }
        });
        gateway
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.is_closed.store(true, SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn link(client: &TcpStream, server: &TcpStream, rules: Rules) {
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let close = || drop((client.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both)));
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = std::io::copy(&mut { server }, &mut { client });
            close();
        });
        pass_requests(client, server, rules);
        close();
    });
}

fn pass_requests(client: &TcpStream, mut server: &TcpStream, rules: Rules) -> Option<()> {
    let mut parser = redis::Parser::new();
    loop {
        let words = rules.apply(redis::from_redis_value(parser.parse_value(client).ok()?).ok()?)?;
        let words: Vec<&[u8]> = words.iter().map(Vec::as_slice).collect();
        server.write_all(&redis::Cmd::new().arg(words).get_packed_command()).ok()?;
    }
}

impl Rules {
    /// The command that the server gets. `None` closes the connection.
    fn apply(self, mut words: Words) -> Option<Words> {
        let name = String::from_utf8_lossy(words.first()?).to_uppercase();
        if let Self::Info(text) = self {
            return Some(if name == "INFO" { ["ECHO", text].map(Vec::from).into() } else { words });
        }
        let is_script = name.starts_with("EVAL");
        let keys = match name.as_str() {
            _ if is_script => 3..3 + str::from_utf8(words.get(2)?).ok()?.parse::<usize>().ok()?,
            "MGET" | "UNLINK" => 1..words.len(),
            "GET" | "GETRANGE" | "PTTL" => 1..2,
            _ => 0..0,
        };
        if let Self::Twemproxy { hashes_tags } = self {
            let shard = |key: &[u8]| slot(if hashes_tags { hash_tag(key) } else { key }).count_ones() % 2;
            let first = shard(words[keys.clone()].first()?);
            for key in &mut words[keys] {
                key.splice(..0, format!("shard{}/", if is_script { first } else { shard(key) }).into_bytes());
            }
            return Some(words);
        }
        let spans_slots =
            words[keys.clone()].windows(2).any(|pair| slot(hash_tag(&pair[0])) != slot(hash_tag(&pair[1])));
        if is_script && keys.is_empty() {
            return Some(refusal("ERR Lua scripts without any input keys are not supported"));
        } else if spans_slots && (is_script || self != Self::Enterprise) {
            return Some(refusal("CROSSSLOT Keys in request don't hash to the same slot"));
        }
        let refused: &[&str] = match self {
            Self::Serverless => &["PUBLISH"],
            Self::ServerlessWithoutTime => &["PUBLISH", "TIME"],
            _ => &[],
        };
        for command in refused.iter().filter(|_| name == "EVAL") {
            words[1] = String::from_utf8_lossy(&words[1]).replace(&format!("'{command}'"), "'REFUSED'").into_bytes();
        }
        Some(words)
    }
}

/// A command that the server answers with this error, which keeps the answers in order.
fn refusal(error: &str) -> Words {
    ["EVAL", "return redis.error_reply(ARGV[1])", "0", error].map(Vec::from).into()
}

fn hash_tag(key: &[u8]) -> &[u8] {
    key.split(|byte| b"{}".contains(byte)).nth(1).unwrap_or(key)
}

fn slot(text: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(text) % 16384
}
