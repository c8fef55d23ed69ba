//! The values of settings, as people type them.

use std::time::Duration;

use crate::config::Mode;
use crate::value::Codec;

pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

pub(super) fn flag(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is not `true` or `false`")),
    }
}

/// Reads a duration as people type it.
pub fn duration(text: &str) -> Result<Duration, String> {
    let lower = text.trim().to_lowercase();
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("the `M` of {text:?} is ambiguous: write `5m` for minutes, or `30d` for a month"));
    } else if lower == "never" {
        return Ok(Duration::MAX);
    }
    humantime::parse_duration(&lower)
        .map_err(|_| format!("{text:?} is not a duration with a unit, like `250ms`, `5 min` or `1h30m`"))
}

pub(super) fn count<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.replace('_', "").parse().map_err(|_| format!("{text:?} is not a whole number in range, like `1000`"))
}

pub(super) fn bytes(text: &str) -> Result<u64, String> {
    let size = text.replace('_', "").parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| format!("{text:?} is not a size, like `64 MiB` or `500MB`"))
}

pub(super) fn share(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent.trim(), 100.0));
    number
        .parse::<f64>()
        .map(|number| number / whole)
        .map_err(|_| format!("{text:?} is not a share, like `0.01` or `1%`"))
}

pub(super) fn codec(text: &str) -> Result<Codec, String> {
    match text.to_lowercase().as_str() {
        "messagepack" | "msgpack" => Ok(Codec::MessagePack),
        "json" => Ok(Codec::Json),
        _ => Err(format!("{text:?} is not `messagepack` or `json`")),
    }
}

/// Reads a mode as people type it.
pub fn mode(text: &str) -> Result<Mode, String> {
    match text.to_lowercase().replace(['-', '_', ' '], "").as_str() {
        "normal" => Ok(Mode::Normal),
        "evictonly" => Ok(Mode::EvictOnly),
        _ => Err(format!("{text:?} is not `normal` or `evict-only`")),
    }
}
