//! The consistency drill. Run it through `scripts/drill`.

use std::process::ExitCode;

use cacheable_suite::drill::{Plan, run};
use clap::Parser;

fn main() -> ExitCode {
    let verdict = run(&Plan::parse());
    println!("{verdict}");
    if verdict.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
