//! `filter`.

use cacheable_runtime::__private::admin;
use cacheable_runtime::{Cache, FilterStatus};
use serde_json::json;

use crate::arguments::FilterAction;
use crate::output::{Answer, Exit, Failure, Outcome, millis, time};

pub async fn run(cache: &Cache, name: &str, action: Option<FilterAction>) -> Outcome {
    let Some((kind, filter)) = admin::filter(cache, name.trim()).await? else {
        let message = format!("no filter {name:?} has been built under the prefix `{}`", admin::prefix(cache)?);
        return Err(Failure { message, exit: Exit::No });
    };
    Ok(match action {
        None => status(kind, &filter.status().await?),
        Some(FilterAction::Contains { id }) => {
            let may_exist = filter.contains(&id).await?;
            let line = format!("{id} {}", if may_exist { "may exist" } else { "is ruled out" });
            Answer::new([line], json!({ "id": id, "may_exist": may_exist })).succeeds_if(may_exist)
        }
        Some(FilterAction::Add { id }) => {
            admin::add_member(&filter, &id).await?;
            Answer::new([format!("added {id}")], json!({ "added": id }))
        }
        Some(FilterAction::Remove { id }) => {
            filter.remove(&id).await?;
            Answer::new([format!("removed {id}")], json!({ "removed": id }))
        }
    })
}

fn status(kind: &str, status: &FilterStatus) -> Answer {
    let room = match status.capacity {
        0 => String::new(),
        capacity => format!(" of {capacity} ({:.0}% full)", status.fullness() * 100.0),
    };
    let lines = [
        format!("kind     {kind}"),
        format!("ready    {}", if status.is_ready { "yes" } else { "no: part of it lets every id through" }),
        format!("built    {} ago", time(status.age)),
        format!("members  {}{room}", status.members),
    ];
    let json = json!({
        "kind": kind,
        "is_ready": status.is_ready,
        "age_ms": millis(status.age),
        "members": status.members,
        "capacity": status.capacity,
    });
    Answer::new(lines, json)
}
