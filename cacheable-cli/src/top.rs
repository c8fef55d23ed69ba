//! `top`: the reports that monitors leave in Redis each second, added up.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use cacheable_runtime::__private::admin::{self, Report};
use cacheable_runtime::{Cache, Counts, Ranked, Traffic};
use console::{Term, truncate_str};
use serde_json::{Value, json};

use crate::output::{Answer, Outcome, table, tame};

const REFRESH: Duration = Duration::from_millis(500);
const RANKED: usize = 10;
/// Three rankings fit 80 columns.
const NAME_WIDTH: usize = 17;

type Ranking = fn(&Traffic) -> &[Ranked];

const RANKINGS: [(&str, &str, Ranking); 3] = [
    ("hot_keys", "HOT KEYS", |traffic| &traffic.hot_keys),
    ("missed_keys", "MOST MISSED", |traffic| &traffic.missed_keys),
    ("callers", "TOP CALLERS", |traffic| &traffic.callers),
];

/// Each a second.
struct Rates {
    calls: f64,
    hits: f64,
    loads: f64,
    filtered: f64,
    errors: f64,
}

impl Rates {
    fn of(reports: &[&Report]) -> Self {
        let rate = |count: fn(&Counts) -> u64| {
            reports.iter().fold(0.0, |sum, report| sum + count(&report.recent) as f64 / seconds(report.interval))
        };
        Self {
            calls: rate(Counts::calls),
            hits: rate(|counts| counts.hits),
            loads: rate(|counts| counts.loads),
            filtered: rate(|counts| counts.filtered),
            errors: rate(|counts| counts.load_errors),
        }
    }

    fn hit_rate(&self) -> Option<f64> {
        (self.calls > 0.0).then(|| self.hits / self.calls)
    }
}

/// A process's first report covers no time.
fn seconds(time: Duration) -> f64 {
    time.as_secs_f64().max(1.0)
}

/// Each a second. Processes' windows differ in length, so their counts cannot simply be added.
fn ranked(reports: &[&Report], ranking: Ranking) -> Vec<(String, f64)> {
    const PRECISION: f64 = 1000.0;
    let rates = reports.iter().flat_map(|report| {
        let rate = |item: &Ranked| (item.count as f64 / seconds(report.traffic.period) * PRECISION) as u64;
        ranking(&report.traffic).iter().map(move |item| (item.name.clone(), rate(item)))
    });
    admin::rank(rates, RANKED).into_iter().map(|item| (item.name, item.count as f64 / PRECISION)).collect()
}

fn row(name: String, reports: &[&Report]) -> Vec<String> {
    let rates = Rates::of(reports);
    let mut row = vec![name, format!("{:.0}", rates.calls)];
    row.push(rates.hit_rate().map_or("-".to_owned(), |rate| format!("{:.1}%", rate * 100.0)));
    row.extend([rates.loads, rates.filtered, rates.errors].map(|rate| format!("{rate:.0}")));
    row.push(pending(reports).to_string());
    row.push(if reports.iter().any(|report| report.stats.is_degraded) { "OPEN" } else { "closed" }.to_owned());
    row
}

fn pending(reports: &[&Report]) -> u64 {
    reports.iter().fold(0, |sum, report| sum.saturating_add(report.stats.pending_changes))
}

fn as_json(reports: &[&Report]) -> Value {
    let rates = Rates::of(reports);
    json!({
        "calls_per_second": rates.calls,
        "hit_rate": rates.hit_rate(),
        "loads_per_second": rates.loads,
        "filtered_per_second": rates.filtered,
        "load_errors_per_second": rates.errors,
        "pending_changes": pending(reports),
        "is_degraded": reports.iter().any(|report| report.stats.is_degraded),
    })
}

fn rankings(reports: &[&Report]) -> Vec<String> {
    let columns = RANKINGS.map(|(_, _, ranking)| ranked(reports, ranking));
    let headings = RANKINGS.iter().flat_map(|(_, heading, _)| [(*heading).to_owned(), "/s".to_owned()]).collect();
    let cells = |item: Option<&(String, f64)>| match item {
        Some((name, rate)) => [shortened(name), format!("{rate:.*}", usize::from(*rate < 10.0))],
        None => Default::default(),
    };
    let places = 0..columns.iter().map(Vec::len).max().unwrap_or(0);
    let rows = places.map(|place| columns.iter().flat_map(|column| cells(column.get(place))).collect());
    table("<><><>", [headings].into_iter().chain(rows))
}

/// Uses what room the terminal has, and cuts nothing for a file or a pipe.
fn shortened(name: &str) -> String {
    let Some((_, columns)) = Term::stdout().size_checked() else { return name.to_owned() };
    truncate_str(&tame(name), NAME_WIDTH + usize::from(columns).saturating_sub(80) / 3, "…").into_owned()
}

#[derive(Clone, Copy)]
pub enum View {
    Processes,
    Functions,
}

/// Of one function in all processes, each a second.
#[derive(Default)]
struct FunctionRates<'a> {
    hits: f64,
    calls: f64,
    reasons: BTreeMap<&'a str, f64>,
}

fn by_function(reports: &[&Report]) -> Answer {
    let mut all: BTreeMap<&str, FunctionRates<'_>> = BTreeMap::new();
    for report in reports {
        let rate = |count: u64| count as f64 / seconds(report.interval);
        for (path, counts) in report.by_function.functions() {
            let rates = all.entry(path).or_default();
            rates.hits += rate(counts.hits);
            rates.calls += rate(counts.calls());
            for (reason, count) in report.by_function.reasons_of(path) {
                *rates.reasons.entry(reason).or_default() += rate(count);
            }
        }
    }
    let mut all: Vec<_> = all.into_iter().collect();
    all.sort_by(|(_, one), (_, other)| other.calls.total_cmp(&one.calls));
    let hit_rate = |rates: &FunctionRates<'_>| (rates.calls > 0.0).then(|| rates.hits / rates.calls);
    let row = |(path, rates): &(&str, FunctionRates<'_>)| {
        let mut reasons: Vec<_> = rates.reasons.iter().collect();
        reasons.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let reasons: Vec<String> = reasons.iter().map(|(reason, rate)| format!("{reason} {rate:.0}")).collect();
        let hits = hit_rate(rates).map_or("-".to_owned(), |rate| format!("{:.1}%", rate * 100.0));
        vec![(*path).to_owned(), format!("{:.0}", rates.calls), hits, reasons.join(", ")]
    };
    let headings = ["FUNCTION", "CALLS/S", "HITS", "REASONS/S"].map(str::to_owned).to_vec();
    let mut lines = table("<>><", [headings].into_iter().chain(all.iter().map(row)));
    let lag = reports.iter().filter_map(|report| report.stats.follow_lag).max();
    lines.splice(..0, lag.map(|lag| format!("the follower is {:.1} s behind", lag.as_secs_f64())));
    let item = |(path, rates): &(&str, FunctionRates<'_>)| json!({ "name": path, "calls_per_second": rates.calls, "hit_rate": hit_rate(rates), "reasons_per_second": rates.reasons });
    let functions: Vec<Value> = all.iter().map(item).collect();
    Answer::new(lines, json!({ "functions": functions, "follow_lag_seconds": lag.map(|lag| lag.as_secs_f64()) }))
}

pub async fn once(cache: &Cache, view: View) -> Outcome {
    let mut all = admin::reports(cache).await?;
    all.sort_by(|one, other| one.0.cmp(&other.0));
    let reports: Vec<&Report> = all.iter().map(|(_, report)| report).collect();
    let process = |(id, report): &(String, Report)| json!({ "id": id, "pid": report.process, "recent": as_json(&[report]), "stats": report.stats });
    let mut json = json!({ "total": as_json(&reports), "processes": all.iter().map(process).collect::<Vec<_>>() });
    for (field, _, ranking) in RANKINGS {
        let item = |(name, rate): (String, f64)| json!({ "name": name, "per_second": rate });
        json[field] = ranked(&reports, ranking).into_iter().map(item).collect();
    }
    let prefix = admin::prefix(cache)?;
    if reports.is_empty() {
        let line = format!("no process reports under the prefix `{prefix}`: give the application's cache a `monitor`");
        return Ok(Answer::new([line], json).succeeds_if(false));
    } else if matches!(view, View::Functions) {
        return Ok(by_function(&reports));
    }
    let headings = ["PROCESS", "CALLS/S", "HITS", "LOADS/S", "FILTERED/S", "ERRORS/S", "PENDING", "BREAKER"];
    // Containers share process ids, so the start of the cache's own id tells them apart.
    let name = |id: &str, report: &Report| format!("{} {}", id.chars().take(4).collect::<String>(), report.process);
    let rows = [headings.map(str::to_owned).to_vec(), row(format!("all {}", all.len()), &reports)];
    let rows = rows.into_iter().chain(all.iter().map(|(id, report)| row(name(id, report), &[report])));
    let mut processes = table("<>>>>>><", rows);
    // The rankings come before the long list, which a short terminal cuts.
    let (each, heading) = (processes.split_off(2), processes[0].clone());
    let sections = [vec![format!("prefix {prefix}")], processes, rankings(&reports), [vec![heading], each].concat()];
    Ok(Answer::new(sections.join(&String::new()), json))
}

/// Redraws until the terminal is gone or the process is interrupted. An outage is shown, and waited out.
pub async fn live(cache: &Cache, view: View) -> Outcome {
    const HOME: &str = "\x1b[H";
    const CLEAR_LINE: &str = "\x1b[2K";
    const CLEAR_BELOW: &str = "\x1b[J";
    let mut terminal = Term::buffered_stdout();
    loop {
        let lines = once(cache, view).await.map_or_else(|failure| vec![failure.message], |answer| answer.lines);
        let (rows, columns) = terminal.size();
        let fitted = lines.iter().take(usize::from(rows).saturating_sub(1));
        let frame: String =
            fitted.map(|line| format!("{CLEAR_LINE}{}\n", truncate_str(&tame(line), columns.into(), ""))).collect();
        if write!(terminal, "{HOME}{frame}{CLEAR_BELOW}").and_then(|()| terminal.flush()).is_err() {
            return Ok(Answer::new([], Value::Null));
        }
        tokio::time::sleep(REFRESH).await;
    }
}
