//! `mode`.

use cacheable_runtime::__private::admin;
use cacheable_runtime::{Cache, Mode};
use serde_json::json;

use crate::output::{Answer, Failure, Outcome};

pub async fn run(cache: &Cache, new: Option<Mode>) -> Outcome {
    if cache.namespace_name().is_some() {
        return Err(Failure::usage("the mode holds for all namespaces: leave out `--namespace`"));
    }
    if let Some(mode) = new {
        admin::set_fleet_mode(cache, mode).await?;
    }
    let name = if admin::fleet_mode(cache).await? == Mode::EvictOnly { "evict-only" } else { "normal" };
    Ok(Answer::new([format!("the mode of `{}` is {name}", admin::prefix(cache)?)], json!({ "mode": name })))
}
