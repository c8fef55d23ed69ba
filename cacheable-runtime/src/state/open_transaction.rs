//! The transactions that a driver has reported, by the tasks that use them.
//!
//! A hit runs no statement, so a call must know beforehand that its task is in a transaction. A transaction counts as open in
//! every task that has used it, until it ends.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::cache::Cache;
use super::context::{InvalidationsByCache, Postponed};
use crate::invalidation::Invalidation;

const SHARDS: usize = 512;

/// Spares a program without such a driver all else.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
static BY_TASK: [Shard; SHARDS] =
    [const { Shard { count: AtomicUsize::new(0), uses: Mutex::new(Vec::new()) } }; SHARDS];

type TaskKey = u64;

struct Shard {
    /// The length of `uses`, so that most calls take no lock.
    count: AtomicUsize,
    uses: Mutex<Vec<(TaskKey, Postponed)>>,
}

/// If it is dropped without [`end`](Self::end), its commit may be on the way.
pub(crate) struct OpenTransaction {
    /// What was evicted while it was open, to be evicted again when it has committed.
    evictions: Postponed,
    tasks: Mutex<Vec<TaskKey>>,
}

/// The future in `block_on`, as in `main` or a test, is no task.
fn this_task() -> TaskKey {
    let hasher = FixedState::with_seed(0);
    tokio::task::try_id().map_or_else(|| !hasher.hash_one(std::thread::current().id()), |id| hasher.hash_one(id))
}

fn shard_of(task: TaskKey) -> &'static Shard {
    &BY_TASK[task as usize % SHARDS]
}

impl OpenTransaction {
    pub fn begin() -> Self {
        if !IS_IN_USE.load(Relaxed) {
            IS_IN_USE.store(true, Relaxed);
        }
        let transaction = Self { evictions: Postponed::new(), tasks: Mutex::default() };
        transaction.note_use();
        transaction
    }

    pub fn note_use(&self) {
        let (task, mut tasks) = (this_task(), self.tasks.lock());
        if !tasks.contains(&task) {
            tasks.push(task);
            shard_of(task).uses.lock().push((task, self.evictions.clone()));
            shard_of(task).count.fetch_add(1, Relaxed);
        }
    }

    pub fn end(self) -> InvalidationsByCache {
        self.evictions.close()
    }

    #[inline(always)]
    pub fn is_in_this_task() -> bool {
        IS_IN_USE.load(Relaxed) && Self::is_in_task()
    }

    #[inline(never)]
    fn is_in_task() -> bool {
        let task = this_task();
        let shard = shard_of(task);
        shard.count.load(Relaxed) != 0 && shard.uses.lock().iter().any(|(user, _)| *user == task)
    }

    /// Has each transaction of this task deliver these again after its commit.
    pub fn repeat_after_commit(cache: &Cache, list: &[Invalidation]) {
        if Self::is_in_this_task() {
            let task = this_task();
            for (_, evictions) in shard_of(task).uses.lock().iter().filter(|(user, _)| *user == task) {
                evictions.take_over(cache, &mut list.to_vec());
            }
        }
    }
}

impl Drop for OpenTransaction {
    fn drop(&mut self) {
        for &task in self.tasks.get_mut().iter() {
            shard_of(task).uses.lock().retain(|(user, other)| *user != task || !other.is_same(&self.evictions));
            shard_of(task).count.fetch_sub(1, Relaxed);
        }
        for (cache, list) in self.evictions.close() {
            cache.inner.invalidator.deliver_in_doubt(list);
        }
    }
}
