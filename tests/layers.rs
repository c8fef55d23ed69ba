//! The runtime's folders are layers, in the order in which `lib.rs` lists them.

use std::fs;
use std::path::{Path, PathBuf};

const SOURCE: &str = "cacheable-runtime/src";

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn imports_point_down_and_only_lib_rs_is_loose() {
    let root = fs::read_to_string(Path::new(SOURCE).join("lib.rs")).unwrap();
    let layers: Vec<&str> = root
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    let mut faults = Vec::new();
    for file in
        files_under(Path::new(SOURCE)).iter().filter(|file| file.extension().is_some_and(|ending| ending == "rs"))
    {
        let folder = file.strip_prefix(SOURCE).unwrap().iter().next().unwrap();
        let Some(depth) = layers.iter().position(|layer| folder == *layer) else {
            assert_eq!(folder, "lib.rs");
            continue;
        };
        let text = fs::read_to_string(file).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            if layers[..depth].iter().any(|above| line.contains(&format!("crate::{above}::"))) {
                faults.push(format!("{}: {line}", file.display()));
            }
        }
    }
    assert!(layers.len() > 10 && faults.is_empty(), "{faults:#?}");
}
