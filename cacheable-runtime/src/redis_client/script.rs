//! Lua scripts and their calls.
//!
//! A connection sends a script's text once, and its hash from then on. The calls of a *grouped* script in one pipeline
//! become one command. Such a script gets the keys and arguments of its calls in columns (all first keys, then all second
//! keys), and answers with a list that has an item for each call. Its arguments start with the number of calls and the
//! network's `group_arguments`.

use std::sync::OnceLock;

use redis::{Cmd, ToRedisArgs};

use super::request::Name;

pub(crate) struct Script {
    files: &'static [&'static str],
    pub(super) is_grouped: bool,
    pub(super) always_sends_text: bool,
    pub(super) is_reading: bool,
    source: OnceLock<Source>,
}

pub(super) struct Source {
    pub text: String,
    pub hash: String,
}

#[derive(Clone)]
pub(crate) struct ScriptCall {
    pub(super) script: &'static Script,
    /// The Cluster slot of its keys, on any kind of server. Calls with the same slot keep their order.
    pub(super) slot: u16,
    pub(super) key_count: usize,
    /// The keys, and then the arguments.
    words: Cmd,
    pub(super) bytes: usize,
    /// The server has not known the script's hash.
    pub(super) needs_text: bool,
}

impl Script {
    pub const fn new(files: &'static [&'static str]) -> Self {
        Self { files, is_grouped: false, always_sends_text: false, is_reading: false, source: OnceLock::new() }
    }

    pub const fn grouped(mut self) -> Self {
        self.is_grouped = true;
        self
    }

    /// For a script that no later request may overtake. A call by hash is sent again if the server has lost the script.
    pub const fn ordered(mut self) -> Self {
        self.always_sends_text = true;
        self
    }

    /// For a script whose answer would be wrong if the server had lost writes.
    pub const fn reading(mut self) -> Self {
        self.is_reading = true;
        self
    }

    pub(super) fn source(&self) -> &Source {
        self.source.get_or_init(|| {
            let lines = self.files.iter().flat_map(|file| file.lines()).map(str::trim);
            let text = lines.filter(|line| !line.is_empty() && !line.starts_with("--")).collect::<Vec<_>>().join("\n");
            Source { hash: redis::Script::new(&text).get_hash().to_owned(), text }
        })
    }

    /// The call, up to its arguments.
    pub fn call(&'static self, keys: &[Name]) -> ScriptCall {
        let mut words = Cmd::with_capacity(12, 512);
        for key in keys {
            words.arg(&key[..]);
        }
        ScriptCall { script: self, slot: 0, key_count: keys.len(), words, bytes: 0, needs_text: false }
    }
}

impl ScriptCall {
    pub fn arg(mut self, argument: impl ToRedisArgs) -> Self {
        self.words.arg(argument);
        self
    }

    /// Says how many bytes of values it carries, or may be answered with.
    pub fn moving(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    pub(super) fn words(&self) -> impl Iterator<Item = &[u8]> {
        self.words.args_iter().filter_map(|word| if let redis::Arg::Simple(bytes) = word { Some(bytes) } else { None })
    }
}
