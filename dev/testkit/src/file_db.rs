//! A database that processes share, and that none can block by being paused or killed.
//!
//! A row is a file and its version is the file's length, so an append is an atomic commit.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub struct FileDb {
    folder: PathBuf,
    rows: Mutex<HashMap<u64, Arc<Mutex<File>>>>,
}

impl FileDb {
    /// The row that counts runs of a body.
    pub const LOADS: u64 = u64::MAX;

    pub fn open(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), rows: Mutex::default() }
    }

    fn row(&self, id: u64) -> Arc<Mutex<File>> {
        let open = || {
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(self.folder.join(format!("row-{id}")))
                .expect("a row's file")
        };
        Arc::clone(self.rows.lock().entry(id).or_insert_with(|| Arc::new(Mutex::new(open()))))
    }

    pub fn version(&self, id: u64) -> u64 {
        self.row(id).lock().metadata().expect("a row's length").len()
    }

    /// Returns the version that this commit made.
    pub fn commit(&self, id: u64) -> u64 {
        let row = self.row(id);
        let mut file = row.lock();
        file.write_all(b".").and_then(|()| file.stream_position()).expect("a writable row")
    }
}
