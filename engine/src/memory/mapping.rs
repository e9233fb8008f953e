//! A region in shared pages, from its owner's side and from a peer's.
//!
//! The first page says whether the region is open, and gives its length and rights. The pages are
//! never reused, so a store that races with closing lands where nobody looks.

use std::fs::File;
use std::sync::atomic::{Ordering, fence};

use rustix::fs::{FallocateFlags, fallocate};

use super::racy::Cells;
use super::{Memory, Piece, Segment, SegmentName};
use crate::types::errno;
use crate::{Error, Rights};

const HEADER: usize = 4096;
const STATE: usize = 0;
const RIGHTS: usize = 8;
/// The state of an open region, which also serves as the version of this layout.
const OPEN: u64 = u64::from_le_bytes(*b"region01");

fn contents(segment: &Segment) -> Memory {
    // SAFETY: the range is mapped, and both holders keep the view no longer than the segment.
    unsafe { Memory::from_raw(segment.start().wrapping_add(HEADER), segment.len() - HEADER) }
}

#[derive(Debug)]
pub(crate) struct SharedPages {
    segment: Segment,
    name: SegmentName,
    file: File,
}

impl SharedPages {
    pub fn create(len: usize, rights: Rights) -> Result<SharedPages, Error> {
        let (segment, name, file) = Segment::create(len.saturating_add(HEADER))
            .map_err(|error| Error::System(errno(&error)))?;
        segment
            .word(RIGHTS)
            .store(rights.0.into(), Ordering::Relaxed);
        segment.word(STATE).store(OPEN, Ordering::Release);
        Ok(SharedPages {
            segment,
            name,
            file,
        })
    }

    pub(super) fn view(&self) -> Memory {
        contents(&self.segment)
    }

    pub(super) fn name(&self) -> SegmentName {
        self.name
    }

    pub(super) fn close(&self) {
        if self.is_mine() {
            self.segment.word(STATE).store(0, Ordering::SeqCst);
        }
    }

    /// False in a forked child, which shares the pages with their owner.
    fn is_mine(&self) -> bool {
        self.name.pid == std::process::id()
    }
}

impl Drop for SharedPages {
    /// Frees the pages even though peers may still map them.
    fn drop(&mut self) {
        if self.is_mine() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, punch, 0, self.segment.len() as u64);
        }
    }
}

/// A peer's region, mapped here.
#[derive(Debug)]
pub(crate) struct Mapping {
    segment: Segment,
    rights: Rights,
}

impl Mapping {
    pub fn open(name: SegmentName) -> Option<Mapping> {
        let segment = Segment::open(name)
            .ok()
            .filter(|segment| segment.len() >= HEADER)?;
        let rights = Rights(segment.word(RIGHTS).load(Ordering::Relaxed) as u8);
        Some(Mapping { segment, rights }).filter(Mapping::is_open)
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.segment.word(STATE).load(Ordering::Acquire) == OPEN
    }

    #[inline(always)]
    fn cells(&self) -> Cells {
        let (start, len) = (self.segment.start(), self.segment.len());
        Cells(Piece { start, len }.skip(HEADER))
    }

    /// The range, if this access is allowed. Otherwise the owner is asked, and gives the reason.
    #[inline(always)]
    fn range(&self, offset: u64, len: usize, wanted: Rights) -> Option<*mut u8> {
        let fits = offset.checked_add(len as u64)? <= (self.segment.len() - HEADER) as u64;
        (fits && self.rights.allow(wanted) && self.is_open())
            .then(|| self.segment.start().wrapping_add(HEADER + offset as usize))
    }

    /// Stores `from` at `offset`. False if it did nothing.
    #[inline(always)]
    pub fn put(&self, offset: u64, from: &Memory) -> bool {
        let Some(start) = self.range(offset, from.len(), Rights::WRITE) else {
            return false;
        };
        // SAFETY: the piece is the operation's, and its place lies in the mapped range.
        from.for_each_piece(|at, run| unsafe {
            self.cells().store(run.start, start.add(at), run.len)
        });
        fence(Ordering::Release);
        true
    }

    /// Makes this thread's puts visible everywhere, before it reads anything more.
    #[inline(always)]
    pub fn settle() {
        fence(Ordering::SeqCst);
    }

    /// Loads `into` from `offset`. False if what it holds now is not the region's data.
    #[inline(always)]
    pub fn get(&self, offset: u64, into: &mut Memory) -> bool {
        let Some(start) = self.range(offset, into.len(), Rights::READ) else {
            return false;
        };
        // SAFETY: the piece is the operation's to fill, and its place lies in the mapped range.
        into.for_each_piece(|at, run| unsafe {
            self.cells().load(start.add(at), run.start, run.len)
        });
        // Closing zeroes the pages, so the copy counts only if the region outlasted it.
        fence(Ordering::Acquire);
        self.is_open()
    }
}
