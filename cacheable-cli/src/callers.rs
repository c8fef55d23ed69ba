//! `block`, `allow`, `unblock` and `callers`.

use std::time::Duration;

use cacheable_runtime::{Cache, Caller, Listing};
use serde_json::{Value, json};

use crate::arguments::Listed;
use crate::output::{Answer, Outcome, expiry, millis, table};

fn word(listing: Listing) -> &'static str {
    if listing == Listing::Blocked { "blocked" } else { "allowed" }
}

fn as_json(caller: &Caller, listing: Listing, left: Duration) -> Value {
    json!({ "caller": caller.to_string(), "listing": listing, "ttl_ms": millis(left) })
}

pub async fn add(cache: &Cache, listing: Listing, Listed { caller, time }: Listed) -> Outcome {
    let callers = cache.callers();
    match listing {
        Listing::Blocked => callers.block(&caller, time).await?,
        _ => callers.allow(&caller, time).await?,
    };
    let is_exempt = listing == Listing::Blocked && callers.listing(&caller) == Some(Listing::Allowed);
    let caveat = is_exempt.then(|| "but an allowed range covers it, so the block has no effect".to_owned());
    let line = format!("{} {caller}; {}", word(listing), expiry(time));
    Ok(Answer::new([line].into_iter().chain(caveat), as_json(&caller, listing, time)).succeeds_if(!is_exempt))
}

pub async fn remove(cache: &Cache, caller: &Caller) -> Outcome {
    let callers = cache.callers();
    let (was_listed, by_range) = (callers.remove(caller).await?, callers.listing(caller));
    let line = if was_listed { format!("{caller} is off its list") } else { format!("{caller} was on no list") };
    let caveat = by_range.map(|listing| format!("a range that covers it is still {}", word(listing)));
    let json = json!({ "caller": caller.to_string(), "removed": was_listed, "listing": by_range });
    Ok(Answer::new([line].into_iter().chain(caveat), json).succeeds_if(was_listed))
}

pub async fn show(cache: &Cache) -> Outcome {
    let all = cache.callers().all().await?;
    let rows = all.iter().map(|(caller, listing, left)| vec![word(*listing).into(), caller.to_string(), expiry(*left)]);
    let lines = if all.is_empty() { vec!["no caller is listed".to_owned()] } else { table("<<<", rows) };
    Ok(Answer::new(lines, all.iter().map(|(caller, listing, left)| as_json(caller, *listing, *left)).collect()))
}
