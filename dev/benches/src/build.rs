//! What a hundred annotated functions add to a build.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::rounds::{alternate, median, table};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// The seconds that `examples/functions.rs` takes to compile, and its stripped size in KiB.
fn compile(is_optimized: bool, configuration: &[&str]) -> [f64; 2] {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(PACKAGE).args(["rustc", "--quiet", "--release", "--example", "functions", "--"]);
    command.args(["-Cstrip=symbols", if is_optimized { "-Copt-level=3" } else { "-Copt-level=0" }]);
    command.args(configuration.iter().flat_map(|name| ["--cfg", name]));
    // Cargo would otherwise find an earlier round's output fresh.
    let source = std::fs::File::options().append(true).open(Path::new(PACKAGE).join("examples/functions.rs"));
    source.and_then(|source| source.set_modified(std::time::SystemTime::now())).expect("the example");
    let started = Instant::now();
    assert!(command.status().expect("cargo").success());
    let program = std::env::current_exe().expect("this program's path").with_file_name("examples/functions");
    [started.elapsed().as_secs_f64(), program.metadata().expect("the built example").len() as f64 / 1024.0]
}

pub fn measure() -> String {
    let note = "What caching 100 functions in Redis adds to a program that caches one already. Each has its own row type, \
                whose serde code counts too.";
    let mut text = table("Build", note, &["", "Unoptimized, s", "Optimized, s", "Optimized and stripped, KiB"]);
    for (name, library) in [("ours", &[][..]), ("cached", &["peer"])] {
        let annotated = [library, &["annotated"]].concat();
        let [[unoptimized, _], [optimized, size]] = [false, true].map(|is_optimized| {
            let results = alternate(3, &[&|| compile(is_optimized, &annotated), &|| compile(is_optimized, library)]);
            let added =
                |index: usize| results[0].iter().zip(&results[1]).map(|(all, one)| all[index] - one[index]).collect();
            [0, 1].map(added).map(|added: Vec<f64>| median(&added))
        });
        text += &format!("| {name} | {unoptimized:.1} | {optimized:.1} | {size:.0} |\n");
    }
    text
}
