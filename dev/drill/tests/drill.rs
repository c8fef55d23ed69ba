//! One fault of each kind.

#[test]
fn a_short_drill_finds_no_violation() {
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_drill")).args(["follow", "--faults", "7"]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("violations: 0") && !report.starts_with("reads: 0"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
