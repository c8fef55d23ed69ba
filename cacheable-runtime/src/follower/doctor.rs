//! Checks of the database, for `cacheable doctor`.

use bytesize::ByteSize;

use super::control::Control;
use super::{Problem, Source, catalog, roster};
use crate::store::Store;
use crate::store::redis::{Finding, Severity};

type Verdict = (&'static str, Severity, String);

pub(crate) async fn diagnose(source: &Source, store: &Store) -> Vec<Finding> {
    let mut verdicts = Vec::new();
    if let Err(problem) = examine(source, store, &mut verdicts).await {
        let check = if matches!(problem, Problem::Failed(_)) { "connection" } else { "database" };
        verdicts.push((check, Severity::Error, problem.to_string()));
    }
    let finding = |(check, severity, detail)| Finding { server: source.primary.name(), check, severity, detail };
    verdicts.into_iter().map(finding).collect()
}

async fn examine(source: &Source, store: &Store, verdicts: &mut Vec<Verdict>) -> Result<(), Problem> {
    let control = Control::connect(&source.primary).await?;
    let (server, slot) = (control.server(source).await?, control.slot(source).await?);
    let obstacles = server.obstacles(source, false);
    verdicts.extend(obstacles.iter().map(|(check, reason)| (*check, Severity::Error, (*reason).to_owned())));
    if obstacles.is_empty() {
        verdicts.push(("database", Severity::Ok, format!("PostgreSQL {} can be followed", server.version / 10_000)));
    }
    let (severity, state) = match slot {
        None => (Severity::Warning, "does not exist yet".to_owned()),
        Some(slot) if slot.is_lost => (Severity::Warning, "is lost, so the next follower starts afresh".to_owned()),
        Some(slot) if slot.holder.is_none() => {
            (Severity::Warning, format!("has no follower, and keeps {}", ByteSize(slot.retained_bytes)))
        }
        Some(slot) => (Severity::Ok, format!("has a follower, and keeps {}", ByteSize(slot.retained_bytes))),
    };
    verdicts.push(("slot", severity, format!("{} {state}", source.slot)));
    for replica in &source.replicas {
        Control::connect(replica).await?.has_replayed(0, &server.run).await?;
        verdicts.push(("replica", Severity::Ok, replica.name()));
    }
    server.identity(source)?;

    let requests = roster::all_requests(store).await?;
    let names: Vec<_> = requests.iter().map(|(_, dependency)| &dependency.table).collect();
    for ((_, dependency), table) in requests.iter().zip(catalog::tables(&control, &source.publication, &names).await?) {
        let refusal = table.refusal(&catalog::columns(&control, &table).await?, dependency);
        let keyless =
            table.leaves().find(|leaf| leaf.is_published && !leaf.has_full_identity && leaf.identity.is_empty());
        let (severity, detail) = match (refusal, keyless, table.leaf_without_old_values(dependency)) {
            (_, Some(leaf), _) => {
                (Severity::Error, format!("{} has no replica identity, so its updates fail", leaf.name))
            }
            (Some(reason), ..) => (Severity::Error, reason),
            (.., Some(leaf)) => {
                (Severity::Warning, format!("each update of {} evicts all: see `cacheable follow sql`", leaf.name))
            }
            _ => (Severity::Ok, "can be followed".to_owned()),
        };
        verdicts.push(("reads", severity, format!("{dependency}: {detail}")));
    }
    Ok(())
}
