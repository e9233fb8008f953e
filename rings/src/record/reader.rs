//! The reading end of a record ring.

use super::{Corrupt, HEADER_BYTES, LINE, SKIP, Shape, Stamp, footprint, max_len};
use crate::sync::Mapping;
use crate::sync::Ordering::{Acquire, Release};

/// The reading end of a record ring.
pub struct Reader {
    mapping: Mapping,
    shape: Shape,
    next: Stamp,
    /// How much of the oldest record has been used.
    used: usize,
    quarter: u32,
    published: bool,
}

// SAFETY: the mapping belongs to no thread, and this is its only reader.
unsafe impl Send for Reader {}

impl Reader {
    /// Becomes the reader of the ring at `memory`. The writer may already have written to it.
    ///
    /// # Safety
    /// As for [`Writer::from_raw`](super::Writer::from_raw), and the ring never has another reader.
    ///
    /// # Panics
    /// If `capacity` is not a power of two from 512 bytes to 1 GiB, or `memory` is misaligned.
    pub unsafe fn from_raw(memory: *mut u8, capacity: usize) -> Self {
        Self {
            shape: Shape::new(memory, capacity),
            // SAFETY: the caller's promise.
            mapping: unsafe { Mapping::new(memory) },
            next: Stamp::FIRST,
            used: 0,
            quarter: (capacity / 4) as u32,
            published: false,
        }
    }

    /// Whether `read` would find a record, or corruption.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.len_at(self.next).is_some()
    }

    /// Passes the oldest record to `visit` and consumes it. Payloads are aligned to 8 bytes.
    #[inline(always)]
    pub fn read<R>(&mut self, visit: impl FnOnce(&[u8]) -> R) -> Result<Option<R>, Corrupt> {
        self.read_some(
            #[inline(always)]
            |bytes| (visit(bytes), usize::MAX),
        )
    }

    /// As `read`, but `visit` also says how many bytes it has used. The next read of either kind
    /// gets the rest. An empty record stays unless it says more than none.
    #[inline(always)]
    pub fn read_some<R>(
        &mut self,
        visit: impl FnOnce(&[u8]) -> (R, usize),
    ) -> Result<Option<R>, Corrupt> {
        let previous = self.next;
        let Some(len) = self.len_at(previous) else {
            return Ok(None);
        };
        let (start, len) = if len <= self.shape.bytes_to_end(previous) - HEADER_BYTES {
            (previous, len)
        } else {
            self.follow_skip(len)?
        };
        let payload = self.shape.offset(start) + HEADER_BYTES;
        if len > LINE && self.used == 0 {
            self.prefetch(payload, len);
        }
        // The writer may have changed the length since some was used.
        let (from, left) = (payload + self.used.min(len), len.saturating_sub(self.used));
        // SAFETY: the length was checked against the ring's end, and the header hands the bytes
        // over until a position past them is published.
        let (result, used) = unsafe { self.mapping.read(from, left, visit) };
        if used != usize::MAX && (used < left || used == 0) {
            self.used += used;
            return Ok(Some(result));
        }
        self.used = 0;
        self.next = start.after(footprint(len));
        if self.next.0 ^ previous.0 >= self.quarter {
            self.publish();
        }
        Ok(Some(result))
    }

    /// Gives the writer all the space read so far. `read` does this often enough for progress.
    #[inline]
    pub fn publish(&mut self) {
        let position = self.next.0.wrapping_sub(Stamp::FIRST.0);
        self.mapping.consumed().store(position, Release);
        self.published = true;
    }

    /// Whether the writer has been given space since this was last asked.
    #[inline]
    pub fn take_published(&mut self) -> bool {
        std::mem::take(&mut self.published)
    }

    /// Has a record's first lines leave the writer's cache together, not as each is reached.
    #[inline]
    fn prefetch(&self, payload: usize, len: usize) {
        for ahead in (LINE..len.min(8 * LINE)).step_by(LINE) {
            self.mapping.prefetch_for_read(payload + ahead);
        }
    }

    #[inline]
    fn len_at(&self, stamp: Stamp) -> Option<usize> {
        // SAFETY: the offset is masked, and the writer keeps payload out of the line where the
        // next record starts.
        let header = unsafe { self.mapping.header(self.shape.offset(stamp)) };
        stamp.len_in(header.load(Acquire))
    }

    /// The record behind a skip header, which the writer stores only after that record.
    #[cold]
    fn follow_skip(&self, len: usize) -> Result<(Stamp, usize), Corrupt> {
        let start = self.next.after(self.shape.bytes_to_end(self.next));
        match (len, self.len_at(start)) {
            (SKIP, Some(len)) if len <= max_len(self.shape.capacity()) => Ok((start, len)),
            _ => Err(Corrupt),
        }
    }
}
