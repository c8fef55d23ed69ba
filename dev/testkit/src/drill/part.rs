//! One real process's part in the drill.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cacheable_runtime::Cache;
use serde::{Deserialize, Serialize};

use super::history;
use super::workload::{Workload, World};
use crate::file_db::FileDb;

const TASKS: u64 = 24;

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub(super) seed: u64,
    pub(super) history: PathBuf,
}

impl Part {
    /// Starts the tasks, which run until the process is killed.
    pub fn play(self, cache: Cache, database: Arc<FileDb>) {
        let workload = Workload::new(database, cache, 1000);
        let witness = workload.clone();
        std::panic::set_hook(Box::new(move |panic| {
            eprintln!("{panic}");
            witness.record_panic();
        }));
        let mut file = File::create(self.history).expect("a history file");
        tokio::spawn(workload.clone().keep_history(Duration::from_millis(5), move |records| {
            let mut bytes = Vec::new();
            records.iter().for_each(|record| record.write(&mut bytes));
            file.write_all(&bytes).expect("a writable history");
        }));
        for task in 0..TASKS {
            tokio::spawn(workload.clone().call_for_ever(self.seed * TASKS + task));
        }
    }
}

impl World for FileDb {
    fn version(&self, row: u64) -> u64 {
        self.version(row)
    }

    fn commit(&self, row: u64) -> u64 {
        self.commit(row)
    }

    fn now(&self) -> u64 {
        history::now()
    }
}
