//! RDMA registrations of raw memory, kept by address for as long as the same pages lie there.
//!
//! Memory that cannot be watched, or that is unmapped as often as it is used, is not registered at
//! all. Its transfers are copied, which costs less than a registration for each.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use spinwire_rdma::{Access, Error, Registration};

use super::pins::{self, Evict};
use super::unmaps::Unmaps;
use super::{Piece, lock};

const MOST_ENTRIES: usize = 4096;
/// An entry that this many lookups have passed over gives way to a new one that lacks room.
const IDLE_LOOKUPS: u64 = 4 * MOST_ENTRIES as u64;
/// A registration that ends after fewer uses has cost more than copying would have.
const WORTHWHILE_USES: u32 = 4;
/// For how many lookups a range is then left alone, and how many such ranges are remembered.
const SHUNNED_LOOKUPS: u32 = 1024;
const MOST_SHUNNED: usize = 64;

struct Entry {
    end: usize,
    access: Access,
    registration: Arc<Registration>,
    uses: u32,
    last_lookup: u64,
}

/// By their first address. They do not overlap.
type Entries = BTreeMap<usize, Entry>;

impl Evict for Mutex<Entries> {
    fn evict(&self) {
        lock(self).clear();
    }
}

/// One device's registrations.
#[derive(Default)]
pub(crate) struct Cache {
    entries: Arc<Mutex<Entries>>,
    /// From the first lookup on.
    unmaps: Option<Arc<Unmaps>>,
    seen: usize,
    lookups: u64,
    /// Ranges that are not registered, each for so many more lookups.
    shunned: VecDeque<(Range<usize>, u32)>,
}

/// Why memory must be copied.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Uncached {
    /// Nothing is wrong.
    #[error("its memory is not worth registering")]
    Shunned,
    #[error(
        "the kernel will not report unmapped memory ({0}); that takes Linux 5.11 (6.10 on Arm), \
         memory that nothing else watches, and in a container the system call userfaultfd"
    )]
    Unwatched(std::io::Error),
    #[error(transparent)]
    Refused(Error),
}

impl Cache {
    /// A registration that covers `piece`. If none is kept, `register` makes it.
    pub fn cover(
        &mut self,
        piece: Piece,
        access: Access,
        register: impl FnOnce(Piece, Access) -> Result<Registration, Error>,
    ) -> Result<Arc<Registration>, Uncached> {
        let page = rustix::param::page_size();
        let start = piece.start.addr();
        let mut range = start - start % page..(start + piece.len).next_multiple_of(page);
        self.lookups += 1;
        if let Some(found) = self.find(&range, access) {
            return Ok(found);
        }
        if self.is_shunned(&range) {
            return Err(Uncached::Shunned);
        }
        let unmaps = self.start_watching().map_err(Uncached::Unwatched)?;
        if !unmaps.settle() {
            return Err(Uncached::Shunned);
        }
        self.forget_unmapped();
        if let Err((mapping, refusal)) = unmaps.watch(&range) {
            self.shun(mapping);
            return Err(refusal.map_or(Uncached::Shunned, Uncached::Unwatched));
        }

        // Pinning for writing also gives the process its own copy of each page.
        let (asked, mut access) = (range.clone(), access | Access::LOCAL_WRITE);
        for (start, old) in self.take_overlapping(&asked) {
            (range, access) = (
                range.start.min(start)..range.end.max(old.end),
                access | old.access,
            );
        }
        let has_room = lock(&self.entries).len() < MOST_ENTRIES;
        let whole = Piece {
            start: piece.start.with_addr(range.start),
            len: range.len(),
        };
        let made = match has_room {
            true => register(whole, access).map_err(Uncached::Refused),
            false => Err(Uncached::Shunned),
        };
        let registration = Arc::new(made.inspect_err(|_| self.make_room(asked))?);
        let entry = Entry {
            end: range.end,
            access,
            registration: registration.clone(),
            uses: 1,
            last_lookup: self.lookups,
        };
        lock(&self.entries).insert(range.start, entry);
        Ok(registration)
    }

    fn find(&mut self, range: &Range<usize>, access: Access) -> Option<Arc<Registration>> {
        self.unmaps.as_ref().filter(|it| it.settle())?;
        self.forget_unmapped();
        let mut entries = lock(&self.entries);
        let (_, entry) = (entries.range_mut(..=range.start).next_back())
            .filter(|(_, entry)| entry.end >= range.end && entry.access.contains(access))?;
        (entry.uses, entry.last_lookup) = (entry.uses.saturating_add(1), self.lookups);
        Some(entry.registration.clone())
    }

    fn take_overlapping(&self, range: &Range<usize>) -> Vec<(usize, Entry)> {
        let mut entries = lock(&self.entries);
        let before = entries.range(..range.start).next_back();
        let first = before.filter(|(_, entry)| entry.end > range.start);
        let first = first.map_or(range.start, |(&start, _)| start);
        entries.extract_if(first..range.end, |_, _| true).collect()
    }

    fn start_watching(&mut self) -> std::io::Result<Arc<Unmaps>> {
        if let Some(unmaps) = &self.unmaps {
            return Ok(unmaps.clone());
        }
        let unmaps = Unmaps::get().inspect_err(|_| self.shun(0..usize::MAX))?;
        pins::enrol(&self.entries);
        self.seen = unmaps.count();
        Ok(self.unmaps.insert(unmaps).clone())
    }

    /// Lets go of pages that the program no longer has.
    pub fn forget_unmapped(&mut self) {
        let changes = self.unmaps.as_ref().map(|it| it.since(&mut self.seen));
        for change in changes.into_iter().flatten() {
            for (start, entry) in self.take_overlapping(&change) {
                if entry.uses < WORTHWHILE_USES {
                    self.shun(start..entry.end);
                }
            }
        }
    }

    /// Only idle entries give way, or a program that outgrows the room would register in a circle.
    fn make_room(&mut self, refused: Range<usize>) {
        let mut entries = lock(&self.entries);
        let before = entries.len();
        entries.retain(|_, entry| self.lookups - entry.last_lookup < IDLE_LOOKUPS);
        let is_full = entries.len() == before;
        drop(entries);
        if is_full {
            self.shun(if before < MOST_ENTRIES {
                refused
            } else {
                0..usize::MAX
            });
        }
    }

    fn shun(&mut self, range: Range<usize>) {
        self.shunned.truncate(MOST_SHUNNED - 1);
        self.shunned.push_front((range, SHUNNED_LOOKUPS));
    }

    fn is_shunned(&mut self, range: &Range<usize>) -> bool {
        let overlaps = |it: &Range<usize>| it.start < range.end && range.start < it.end;
        let Some(at) = self.shunned.iter().position(|it| overlaps(&it.0)) else {
            return false;
        };
        self.shunned[at].1 -= 1;
        if self.shunned[at].1 == 0 {
            self.shunned.remove(at);
        }
        true
    }
}
