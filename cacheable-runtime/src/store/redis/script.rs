//! The cache's Lua scripts, which are in `scripts/`.

use std::time::Duration;

use crate::base::millis;
use crate::function::LONGEST;

/// A script made of files, of which all but the last only define names. Methods of `Script` may follow a `;`.
macro_rules! script {
    ($($file:literal),+ $(; $($method:ident),+)?) => {{
        use $crate::redis_client::Script;
        static SCRIPT: Script = Script::new(&[$(include_str!(concat!("scripts/", $file, ".lua"))),+])$($(.$method())+)?;
        &SCRIPT
    }};
}
pub(super) use script;

/// A TTL as the scripts take it: milliseconds, and 0 for never.
pub(super) fn ttl_argument(ttl: Duration) -> u64 {
    if ttl > LONGEST * 2 { 0 } else { millis(ttl).max(1) }
}
