//! The Lua scripts. They travel with every call, so a flushed script cache or a new node needs no care.

use std::sync::OnceLock;
use std::time::Duration;

use redis::Cmd;

use super::client::Name;
use crate::policy::LONGEST;
use crate::time::millis;

pub(super) struct Script {
    files: &'static [&'static str],
    compact: OnceLock<String>,
}

/// A script made of files in `scripts/`, of which all but the last only define names.
macro_rules! script {
    ($($file:literal),+) => {{
        static SCRIPT: $crate::store::redis::script::Script =
            $crate::store::redis::script::Script::new(&[$(include_str!(concat!("scripts/", $file, ".lua"))),+]);
        &SCRIPT
    }};
}
pub(super) use script;

impl Script {
    pub const fn new(files: &'static [&'static str]) -> Self {
        Self { files, compact: OnceLock::new() }
    }

    /// The call, up to its arguments.
    pub fn call(&self, keys: &[&Name]) -> Cmd {
        let text = self.compact.get_or_init(|| {
            let lines = self.files.iter().flat_map(|file| file.lines()).map(str::trim);
            lines.filter(|line| !line.is_empty() && !line.starts_with("--")).collect::<Vec<_>>().join("\n")
        });
        let mut call = Cmd::with_capacity(16, text.len() + 512);
        call.arg("EVAL").arg(text).arg(keys.len());
        for key in keys {
            call.arg(&key[..]);
        }
        call
    }
}

/// A TTL as the scripts take it: milliseconds, and 0 for never.
pub(super) fn ttl_argument(ttl: Duration) -> u64 {
    if ttl > LONGEST * 2 { 0 } else { millis(ttl).max(1) }
}
