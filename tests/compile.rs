//! What the compiler makes of the attributes: errors, warnings, lints and coverage. `RECORD=1` records new messages.
//!
//! It runs on the crates that this test was built with, which is much quicker than a Cargo project of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The newest build of a crate.
fn library(folder: &Path, name: &str) -> PathBuf {
    let builds = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| {
        let file = path.file_name().unwrap().to_string_lossy();
        file.starts_with(&format!("lib{name}-")) && file.ends_with(".rlib")
    });
    builds.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap()
}

/// Gives the compiler's messages, and what it wrote.
fn compile(compiler: &str, source: &Path, arguments: &[&str]) -> (String, String) {
    let (test, output) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let (crates, written) = (test.parent().unwrap(), output.path().join("out"));
    let run = Command::new(compiler)
        .args(["--edition=2024", "--diagnostic-width=200", "-L"])
        .arg(format!("dependency={}", crates.display()))
        .arg(format!("--extern=cacheable_runtime={}", library(crates, "cacheable_runtime").display()))
        .args(arguments)
        .arg("-o")
        .args([&written, source])
        .output()
        .unwrap();
    (String::from_utf8(run.stderr).unwrap(), fs::read_to_string(written).unwrap_or_default())
}

/// Each message up to its notes, which can quote the runtime's source and so widen the margin.
fn without_notes(messages: &str) -> String {
    let is_own = |line: &&str| {
        !(line.starts_with("note:") || line.trim_start().starts_with("= ") || line.contains("--> cacheable-runtime"))
    };
    let with_fixed_margin = |line: &str| match line.split_once('|') {
        Some((margin, rest)) if margin.trim().chars().all(char::is_numeric) => {
            format!("{:>3} |{rest}\n", margin.trim())
        }
        _ => format!("{}\n", line.trim()),
    };
    let messages = messages.split("\n\n").filter(|message| message.contains(" --> "));
    messages
        .map(|message| message.lines().take_while(is_own).map(with_fixed_margin).collect::<String>() + "\n")
        .collect()
}

#[test]
fn each_mistake_gets_one_short_message_on_its_token() {
    for name in ["arguments", "detach", "keys", "options", "signatures", "warnings"] {
        let source = Path::new("tests/ui").join(name).with_extension("rs");
        let messages = without_notes(&compile("rustc", &source, &["--emit=metadata"]).0);
        if std::env::var_os("RECORD").is_some() {
            fs::write(source.with_extension("stderr"), &messages).unwrap();
        }
        assert!(messages == fs::read_to_string(source.with_extension("stderr")).unwrap(), "{name}:\n{messages}");
    }
}

const CLEAN: &str = "tests/ui/clean.rs";

#[test]
fn generated_code_meets_clippys_strictest_groups() {
    let lints = ["--crate-type=lib", "--emit=metadata", "-Wclippy::pedantic", "-Wclippy::nursery"];
    assert_eq!(compile("clippy-driver", Path::new(CLEAN), &lints).0, "");
}

#[test]
fn coverage_sees_each_line_of_a_body() {
    let (_, mir) = compile("rustc", Path::new(CLEAN), &["--crate-type=lib", "--emit=mir", "-Cinstrument-coverage"]);
    let source = fs::read_to_string(CLEAN).unwrap();
    let marked: Vec<usize> =
        (1..).zip(source.lines()).filter(|(_, line)| line.ends_with("// covered")).map(|(at, _)| at).collect();
    assert!(marked.len() >= 5);
    for line in marked {
        let starts_there =
            |region: &str| region.contains("coverage Code") && region.contains(&format!("{CLEAN}:{line}:"));
        assert!(mir.lines().any(starts_there), "no region starts on line {line}");
    }
}
