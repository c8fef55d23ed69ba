//! `doctor`.

use cacheable_runtime::__private::admin::{self, Database, Finding, Severity};
use cacheable_runtime::Cache;
use serde_json::json;

use crate::output::{Answer, Exit, Outcome, table};

pub async fn run(cache: &Cache, database: &Database) -> Outcome {
    let mut findings = admin::diagnose(cache).await?;
    findings.extend(database.diagnose(cache).await);
    let row = |Finding { server, check, severity, detail }: &Finding| {
        let severity = match severity {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            Severity::Error => "error",
        };
        vec![severity.to_owned(), server.clone(), (*check).to_owned(), detail.clone()]
    };
    let exit = match findings.iter().find(|finding| finding.severity == Severity::Error) {
        None => Exit::Done,
        Some(finding) if finding.check == "connection" => Exit::Unavailable,
        Some(_) => Exit::No,
    };
    Ok(Answer { lines: table("<<<<", findings.iter().map(row)), json: json!(findings), exit })
}
