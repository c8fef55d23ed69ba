//! Checks of the database, for `cacheable doctor`.

use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, sleep, timeout};

use super::address::TIMEOUT;
use super::control::{Control, Slot};
use super::migration::Rules;
use super::replication::Replication;
use super::server::{Check, Obstacle, Server};
use super::{FollowError, PostgresConfig, catalog, changes};
use crate::follow::leader::Feed;
use crate::follow::leader::roster::{self, Request};
use crate::follow::record::{Reading, State};
use crate::store::redis::{Finding, Severity};
use crate::store::{RecordPart, SharedMap, Store};

type Verdict = (&'static str, Severity, String);

pub(crate) async fn diagnose(source: &PostgresConfig, store: &Store) -> Vec<Finding> {
    let mut verdicts = Vec::new();
    if let Err(problem) = examine(source, store, &mut verdicts).await {
        let check = if matches!(problem, FollowError::Refused(_)) { "database" } else { "connection" };
        verdicts.push((check, Severity::Error, problem.to_string()));
    }
    let finding = |(check, severity, detail)| Finding { server: source.primary.name(), check, severity, detail };
    verdicts.into_iter().map(finding).collect()
}

async fn examine(source: &PostgresConfig, store: &Store, verdicts: &mut Vec<Verdict>) -> Result<(), FollowError> {
    let control = Control::connect(&source.primary).await?;
    let (server, slot) = (Server::of(&control, source).await?, control.slot(source).await?);
    let mut obstacles = server.obstacles(source, false);
    obstacles.retain(|obstacle| obstacle.check != Check::Slots || slot.is_none());
    let is_fit = obstacles.is_empty();
    verdicts.extend(obstacles.into_iter().map(|Obstacle { check, reason }| (check.name(), Severity::Error, reason)));
    let mut replication = None;
    if is_fit {
        replication = Some(Replication::connect(source, &control.host).await?);
        verdicts.push(("database", Severity::Ok, format!("PostgreSQL {} can be followed", server.version / 10_000)));
    }
    let (severity, state) = describe_slot(&control, slot.as_ref()).await?;
    verdicts.push(("slot", severity, format!("{} {state}", source.slot)));
    for replica in source.replicas.iter().filter(|_| is_fit) {
        Control::connect(replica).await?.has_replayed(0, &server.run).await?;
        verdicts.push(("replica", Severity::Ok, replica.name()));
    }
    server.identity(source)?;
    if let Some(mut replication) = replication {
        let has_follower = slot.is_some_and(|slot| slot.holder.is_some());
        let process = replication.process;
        let trip = async {
            if has_follower {
                beat_to_follower(&control, store).await
            } else {
                beat_to_self(&control, source, &mut replication).await
            }
        };
        verdicts.push(match timeout(TIMEOUT, trip).await {
            Ok(Ok(time)) => ("heartbeat", Severity::Ok, format!("came through the stream in {} ms", time.as_millis())),
            Ok(Err(problem)) => ("heartbeat", Severity::Error, problem.to_string()),
            Err(_) => {
                let reason = control.why_slot_waits(process).await?;
                ("heartbeat", Severity::Error, reason.unwrap_or_else(|| format!("did not come through in {TIMEOUT:?}")))
            }
        });
    }
    examine_reads(&control, source, store, Rules::of(&control, &server, source).await?, verdicts).await
}

async fn describe_slot(control: &Control, slot: Option<&Slot>) -> Result<(Severity, String), FollowError> {
    if let Some(Slot { holder: Some(holder), confirmed: 0, .. }) = slot
        && let Some(reason) = control.why_slot_waits(*holder).await?
    {
        return Ok((Severity::Error, format!("is not ready: {reason}")));
    }
    Ok(match slot {
        None => (Severity::Warning, "does not exist yet".to_owned()),
        Some(slot) if slot.is_lost => (Severity::Warning, "is lost, so the next follower starts afresh".to_owned()),
        Some(slot) if slot.holder.is_none() => {
            (Severity::Warning, format!("has no follower, and keeps {}", ByteSize(slot.retained_bytes)))
        }
        Some(slot) => (Severity::Ok, format!("has a follower, and keeps {}", ByteSize(slot.retained_bytes))),
    })
}

async fn beat_to_follower(control: &Control, store: &Store) -> Result<Duration, FollowError> {
    let (sent_at, beat) = (Instant::now(), control.emit("").await?);
    loop {
        let reading = Reading::of(&store.read_record(RecordPart::Head).await?);
        if reading
            .is_some_and(|Reading { record, .. }| record.run() == beat.run && record.has_reached(beat.transaction))
        {
            return Ok(sent_at.elapsed());
        }
        sleep(Duration::from_millis(2)).await;
    }
}

/// Through a slot that ends with the connection.
async fn beat_to_self(
    control: &Control,
    source: &PostgresConfig,
    replication: &mut Replication,
) -> Result<Duration, FollowError> {
    let (source, plan, feed) = (source.with_temporary_slot(), Default::default(), Feed::default());
    replication.create_slot(&source).await?;
    replication.start(&source, 0).await?;
    let (sent_at, beat) = (Instant::now(), control.emit("").await?);
    let arrival = async { while !feed.take().await.transactions.contains(&beat.transaction) {} };
    tokio::select! {
        Err(problem) = changes::read(&mut replication.frames, &plan, &feed) => Err(problem),
        () = arrival => Ok(sent_at.elapsed()),
    }
}

async fn examine_reads(
    control: &Control,
    source: &PostgresConfig,
    store: &Store,
    rules: Rules,
    verdicts: &mut Vec<Verdict>,
) -> Result<(), FollowError> {
    let mut requests = roster::all_requests(store).await?;
    if requests.len() >= SharedMap::Dependencies.capacity() {
        verdicts.push((
            "reads",
            Severity::Error,
            "the prefix has 1,000 dependencies, so no more are followed".to_owned(),
        ));
    }
    requests.retain(|request| request.dependency.subject.is_rows());
    let reading = Reading::of(&store.read_record(RecordPart::Changes("")).await?);
    let answers = reading.and_then(|reading| reading.answers).unwrap_or_default().by_name;
    let mut names: Vec<_> = requests.iter().map(|request| &request.dependency.table).collect();
    names.sort_unstable();
    names.dedup();
    let tables = catalog::tables(control, &source.publication, &names).await?;
    for Request { name, dependency, function } in &requests {
        let Some(table) = names.binary_search(&&dependency.table).ok().and_then(|place| tables.get(place)) else {
            continue;
        };
        let failing = table.leaves().filter(|leaf| leaf.is_published).find_map(|leaf| rules.why_updates_fail(leaf));
        let state = answers.get(name).map(|answer| &answer.state);
        let (severity, detail) =
            match (failing.or_else(|| table.refusal(dependency)), state, table.coarseness(dependency)) {
                (Some(reason), ..) => (Severity::Error, reason),
                (_, Some(State::Waiting(reason)), _) => (Severity::Error, reason.clone()),
                (.., Some(reason)) => (Severity::Warning, reason),
                _ => (Severity::Ok, "can be followed".to_owned()),
            };
        verdicts.push(("reads", severity, format!("{dependency}: {detail} (read by {function})")));
    }
    Ok(())
}
