//! The cache's Lua scripts, which are in `scripts/`.

/// A script made of files, of which all but the last only define names. Methods of `Script` may follow a `;`.
macro_rules! script {
    ($($file:literal),+ $(; $($method:ident),+)?) => {{
        use $crate::redis_client::Script;
        static SCRIPT: Script = Script::new(&[$(include_str!(concat!("scripts/", $file, ".lua"))),+])$($(.$method())+)?;
        &SCRIPT
    }};
}
pub(super) use script;
