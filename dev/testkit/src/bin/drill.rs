//! The consistency drill. Run it through `scripts/drill`.

use std::process::ExitCode;

use clap::Parser;
use testkit::drill::{Plan, run};

fn main() -> ExitCode {
    let verdict = run(&Plan::parse());
    println!("{verdict}");
    if verdict.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
