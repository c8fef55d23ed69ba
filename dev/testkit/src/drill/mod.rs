//! The consistency drill: processes read and write versioned rows while faults strike, and a checker judges
//! their history. `docs/internals/drill.md` explains its rules.

pub mod checker;
mod faults;
pub mod history;
mod part;
mod witness;
pub mod workload;

use std::time::Duration;

use cacheable_runtime::Stats;
use clap::Parser;
use tempfile::TempDir;

pub use self::checker::Verdict;
pub use self::faults::Fault;
use self::faults::Stage;
pub use self::part::Part;
use crate::topology::Kind;
use crate::worker::Order;

/// The row whose version is the highest id that has been created.
pub const CREATED: u64 = 1_000;
/// The row that counts the filter's rebuilds.
pub const REBUILDS: u64 = 1_001;
/// No entry, backup or filter of the drill outlives this.
pub const LONGEST_LIFE: Duration = Duration::from_secs(8);
pub const LEASE: Duration = Duration::from_millis(600);

#[derive(Parser, Debug)]
#[command(name = "drill", about = "Checks the cache's promises under faults, on servers of its own.")]
pub struct Plan {
    #[arg(long, value_enum, default_value = "single")]
    pub topology: Kind,
    /// Picks the faults and the operations.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Faults to inject. Each kind that the topology allows comes once before any comes again.
    #[arg(long, default_value_t = 12)]
    pub faults: usize,
    /// Only these kinds of fault, where the topology allows them.
    #[arg(long, value_enum, value_delimiter = ',')]
    pub only: Vec<Fault>,
    /// Goes on after the last fault until there have been this many operations.
    #[arg(long, default_value_t = 20_000)]
    pub operations: u64,
    #[arg(long, default_value_t = 3)]
    pub processes: usize,
    /// Audits this share of hits. Without faults, any mismatch fails the drill.
    #[arg(long, default_value_t = 0.0)]
    pub audit: f64,
}

pub fn run(plan: &Plan) -> Verdict {
    let folder = TempDir::new().expect("a temporary folder");
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let mut stage = Stage::new(plan, folder.path());
    let (mut deck, mut struck) = (Vec::new(), Vec::new());
    for number in 1..=plan.faults {
        if deck.is_empty() {
            deck = Fault::possible_on(plan.topology);
            deck.retain(|fault| plan.only.is_empty() || plan.only.contains(fault));
            random.shuffle(&mut deck);
        }
        let Some(fault) = deck.pop() else { break };
        let at = history::seconds(history::now());
        eprintln!(
            "fault {number} of {}: {fault:?}, at {at:.3} s, after {} operations",
            plan.faults,
            stage.operations()
        );
        stage.strike(fault, &mut random);
        struck.push(fault);
    }
    let mut done = 0;
    while done < plan.operations {
        let before = done;
        done = crate::wait_for("more operations", || Some(stage.operations()).filter(|&now| now > before));
    }
    if plan.audit > 0.0 {
        // An audit's verdict comes a lease late.
        std::thread::sleep(LEASE * 6);
    }
    let stats: Vec<Stats> = stage.workers.iter_mut().map(|worker| worker.ask(&Order::Stats)).collect();
    let (histories, losses) = stage.close();
    for loss in &losses {
        eprintln!(
            "writes may be lost from {:.3} s to {:.3} s",
            history::seconds(loss.start),
            history::seconds(loss.end)
        );
    }
    let mut verdict = checker::judge(&histories.iter().map(|path| history::read(path)).collect::<Vec<_>>(), &losses);
    if verdict.violations > 0 {
        eprintln!("the histories are kept in {}", folder.keep().display());
    }
    verdict.faults = struck.len();
    verdict.hit_rate = stats.iter().map(|stats| stats.hit_rate()).sum::<f64>() / stats.len() as f64;
    verdict.audits = stats.iter().map(|stats| stats.audits).sum();
    verdict.audit_mismatches = stats.iter().map(|stats| stats.audit_mismatches).sum();
    verdict
}
