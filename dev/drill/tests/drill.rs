//! Short runs of the drills that need PostgreSQL.

/// Gives its report, if it has succeeded.
fn drill(arguments: &str) -> String {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_drill")).args(arguments.split(' ')).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
    report
}

/// One fault of each kind before the backfill, whose check needs a quiet machine.
#[test]
fn a_short_drill_finds_no_violation() {
    let report = drill("follow --faults 7");
    assert!(report.contains("violations: 0") && !report.starts_with("reads: 0"), "{report}");
}

#[test]
fn auto_survives_a_killed_follower_and_redis() {
    let report = drill("follow --auto --faults 4");
    assert!(report.contains("violations: 0") && !report.starts_with("reads: 0"), "{report}");
}

#[test]
fn auto_evicts_for_each_random_write_that_changes_an_answer() {
    let report = drill("auto random --writes 1800");
    assert!(
        report.contains("stale answers: 0") && !report.contains("changed: 0") && !report.contains("hits: 0"),
        "{report}"
    );
}
