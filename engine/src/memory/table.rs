//! A domain's regions by key. Pollers read it with no lock; writers copy one bucket.

use std::collections::VecDeque;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use crossbeam_epoch::{self as epoch, Atomic, Guard, Owned};

use super::{Memory, RegionState, SegmentName, lock};
use crate::{Error, Rights};

const BUCKETS: usize = 1024;
/// How many closed keys are remembered, to tell a late access from a wrong key.
const REMEMBERED: usize = 256;

type Bucket = Vec<Arc<RegionState>>;

pub(crate) struct RegionTable {
    buckets: Box<[Atomic<Bucket>]>,
    hasher: foldhash::fast::RandomState,
    /// The keys closed last. Its lock also keeps writers apart.
    closed: Mutex<VecDeque<u64>>,
}

impl Default for RegionTable {
    fn default() -> RegionTable {
        let buckets = (0..BUCKETS).map(|_| Atomic::null()).collect();
        RegionTable {
            buckets,
            hasher: Default::default(),
            closed: Mutex::default(),
        }
    }
}

impl RegionTable {
    /// A checked range of the region that has `key`.
    pub fn enter(&self, key: u64, offset: u64, len: u64, wanted: Rights) -> Result<Memory, Error> {
        match self.find(key, &epoch::pin()) {
            Some(region) => region.enter(offset, len, wanted),
            None if lock(&self.closed).contains(&key) => Err(Error::RegionClosed),
            None => Err(Error::BadKey),
        }
    }

    /// All of the region that has `key`, if it may be entered.
    pub fn enter_whole(&self, key: u64, wanted: Rights) -> Option<Memory> {
        let guard = epoch::pin();
        let region = self.find(key, &guard)?;
        region.enter(0, region.len() as u64, wanted).ok()
    }

    pub fn name_of(&self, key: u64) -> Option<SegmentName> {
        self.find(key, &epoch::pin())?.name()
    }

    pub fn insert(&self, region: Arc<RegionState>) -> Result<(), Error> {
        if !region.is_contiguous() {
            return Err(Error::System(libc::EINVAL));
        }
        let (_writer, guard) = (lock(&self.closed), epoch::pin());
        if self.find(region.key, &guard).is_some() {
            return Err(Error::KeyInUse);
        }
        self.rewrite(region.key, &guard, |bucket| bucket.push(region));
        Ok(())
    }

    pub fn remove(&self, region: &RegionState) {
        let (mut closed, guard) = (lock(&self.closed), epoch::pin());
        closed.truncate(REMEMBERED - 1);
        closed.push_front(region.key);
        self.rewrite(region.key, &guard, |bucket| {
            bucket.retain(|other| other.key != region.key)
        });
    }

    fn bucket(&self, key: u64) -> &Atomic<Bucket> {
        &self.buckets[self.hasher.hash_one(key) as usize % BUCKETS]
    }

    fn regions<'g>(&self, key: u64, guard: &'g Guard) -> &'g [Arc<RegionState>] {
        // SAFETY: a replaced bucket is destroyed only after every guard that could see it.
        unsafe { self.bucket(key).load(Ordering::Acquire, guard).as_ref() }
            .map_or(&[], |bucket| bucket)
    }

    fn find<'g>(&self, key: u64, guard: &'g Guard) -> Option<&'g Arc<RegionState>> {
        self.regions(key, guard)
            .iter()
            .find(|region| region.key == key)
    }

    fn rewrite(&self, key: u64, guard: &Guard, change: impl FnOnce(&mut Bucket)) {
        let mut bucket = self.regions(key, guard).to_vec();
        change(&mut bucket);
        let old = self
            .bucket(key)
            .swap(Owned::new(bucket), Ordering::AcqRel, guard);
        if !old.is_null() {
            // SAFETY: the swap unlinked it, so no later guard can reach it.
            unsafe { guard.defer_destroy(old) };
            guard.flush();
        }
    }
}

impl Drop for RegionTable {
    fn drop(&mut self) {
        for bucket in std::mem::take(&mut self.buckets) {
            // SAFETY: with the table borrowed alone, nobody reads its buckets.
            drop(unsafe { bucket.try_into_owned() });
        }
    }
}

impl fmt::Debug for RegionTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RegionTable")
    }
}
