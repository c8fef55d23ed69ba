//! Buckets by hash, in one array with linear probing. A general table reads a list of control bytes first, which
//! is one more wait for memory on each hit.

use std::sync::atomic::{AtomicUsize, Ordering};

use branches::prefetch_read_data;
use foldhash::fast::SeedableRandomState;

use super::bucket::Bucket;

const MIN_BUCKETS: usize = 8;
const NEAREST_CACHE: i32 = 0;

pub(super) struct Index {
    /// At most two thirds are taken, and none is free between a bucket's home and its place.
    buckets: Box<[Option<Bucket>]>,
    len: usize,
    hasher: SeedableRandomState,
}

/// Where an index keeps its buckets, for a reader that has not taken its lock yet. If it is out of date, a prefetch is wasted.
#[derive(Default)]
pub(super) struct PrefetchHint {
    address: AtomicUsize,
    buckets: AtomicUsize,
}

impl PrefetchHint {
    pub fn follow(&self, index: &Index) {
        self.address.store(index.buckets.as_ptr().addr(), Ordering::Relaxed);
        self.buckets.store(index.buckets.len(), Ordering::Relaxed);
    }

    /// Has the processor start to fetch the first two buckets of a search, where most end.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let home = self.of_home(hash);
        prefetch_read_data::<_, NEAREST_CACHE>(home);
        prefetch_read_data::<_, NEAREST_CACHE>(home.wrapping_add(1));
    }

    #[inline(always)]
    pub fn of_home(&self, hash: u64) -> *const Option<Bucket> {
        let first: *const Option<Bucket> = std::ptr::without_provenance(self.address.load(Ordering::Relaxed));
        first.wrapping_add(home(hash, self.buckets.load(Ordering::Relaxed)))
    }
}

impl Index {
    pub fn new(hasher: SeedableRandomState) -> Self {
        Self { buckets: empty_buckets(0), len: 0, hasher }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        home(hash, self.buckets.len())
    }

    #[inline(always)]
    fn after(&self, place: usize) -> usize {
        if place + 1 == self.buckets.len() { 0 } else { place + 1 }
    }

    /// The bucket with its place, which holds until the next insertion or removal.
    #[inline(always)]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(&Bucket) -> bool) -> Option<(usize, &Bucket)> {
        let mut place = self.home(hash);
        loop {
            let bucket = self.buckets.get(place)?.as_ref()?;
            if is_wanted(bucket) {
                return Some((place, bucket));
            }
            place = self.after(place);
        }
    }

    pub fn find_mut(&mut self, hash: u64, is_wanted: impl Fn(&Bucket) -> bool) -> Option<(usize, &mut Bucket)> {
        let (place, _) = self.find(hash, is_wanted)?;
        Some((place, self.buckets[place].as_mut()?))
    }

    /// The index must not hold the bucket's key.
    pub fn insert(&mut self, bucket: Bucket) {
        self.len += 1;
        self.fit();
        self.put(bucket);
    }

    pub fn remove(&mut self, mut gap: usize) -> Option<Bucket> {
        let removed = self.buckets.get_mut(gap)?.take()?;
        let mut place = self.after(gap);
        while let Some(bucket) = &self.buckets[place] {
            let behind = |earlier: usize| (place + self.buckets.len() - earlier) % self.buckets.len();
            if behind(self.home(bucket.compact.hash(&self.hasher))) >= behind(gap) {
                self.buckets.swap(gap, place);
                gap = place;
            }
            place = self.after(place);
        }
        self.len -= 1;
        self.fit();
        Some(removed)
    }

    fn put(&mut self, bucket: Bucket) {
        let mut place = self.home(bucket.compact.hash(&self.hasher));
        while self.buckets[place].is_some() {
            place = self.after(place);
        }
        self.buckets[place] = Some(bucket);
    }

    /// It shrinks too, or many small values would leave their buckets behind when a few large ones replace them.
    fn fit(&mut self) {
        if !(self.len * 3 / 2 + 1..=self.len * 5 / 2 + MIN_BUCKETS).contains(&self.buckets.len()) {
            let old = std::mem::replace(&mut self.buckets, empty_buckets(self.len * 2));
            old.into_iter().flatten().for_each(|bucket| self.put(bucket));
        }
    }
}

#[inline(always)]
fn home(hash: u64, buckets: usize) -> usize {
    ((u128::from(hash) * buckets as u128) >> 64) as usize
}

fn empty_buckets(count: usize) -> Box<[Option<Bucket>]> {
    (0..count.max(MIN_BUCKETS)).map(|_| None).collect()
}
