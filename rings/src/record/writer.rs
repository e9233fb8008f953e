//! The writing end of a record ring.

use super::{HEADER_BYTES, LINE, SKIP, Shape, Stamp, footprint, max_len};
use crate::sync::Mapping;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// Past this much of a record, the processor's own prefetcher has taken over.
const MOST_PREFETCHED: usize = 2 << 10;

/// The writing end of a record ring.
pub struct Writer {
    mapping: Mapping,
    shape: Shape,
    next: Stamp,
    /// The reader's position when it was last looked at.
    consumed: Stamp,
    /// Bytes from `next` on that can be written with no further check.
    room: usize,
    /// Lines whose first word could pass for a fresh header.
    dirty: LineSet,
    wraps: bool,
}

// SAFETY: the mapping belongs to no thread, and this is its only writer.
unsafe impl Send for Writer {}

impl Writer {
    /// Becomes the writer of the ring at `memory`.
    ///
    /// # Safety
    /// `memory` is readable and writable for [`bytes_needed(capacity)`](super::bytes_needed) bytes
    /// while this value lives, and was all zero before either end was made. Nothing touches it but
    /// this writer and one reader of the same capacity.
    ///
    /// # Panics
    /// If `capacity` is not a power of two from 512 bytes to 1 GiB, or `memory` is not aligned to
    /// 64 bytes.
    pub unsafe fn from_raw(memory: *mut u8, capacity: usize) -> Self {
        Self {
            shape: Shape::new(memory, capacity),
            // SAFETY: the caller's promise.
            mapping: unsafe { Mapping::new(memory) },
            next: Stamp::FIRST,
            consumed: Stamp::FIRST,
            room: 0,
            dirty: LineSet::new(capacity),
            wraps: true,
        }
    }

    /// Whether it reuses the room that the reader gives back, as it does by default. If not, the ring
    /// is full at the end of its first lap.
    pub fn set_wraps(&mut self, wraps: bool) {
        self.wraps = wraps;
    }

    /// How many bytes of the ring it has used so far, modulo 2^32.
    pub fn position(&self) -> u32 {
        self.next.0.wrapping_sub(Stamp::FIRST.0)
    }

    /// Ends the ring with an empty record, for which even a full ring has room. The reader must not
    /// read past it.
    pub fn finish(self) {
        // SAFETY: the offset is masked, and is that of the line which always stays free.
        let header = unsafe { self.mapping.header(self.shape.offset(self.next)) };
        header.store(self.next.header(0), Release);
    }

    /// Whether `len` bytes are known to have room, without a look at the reader or the ring's end.
    #[inline(always)]
    pub fn knows_of_room(&self, len: usize) -> bool {
        len.saturating_add(HEADER_BYTES) <= self.room
    }

    /// Makes [`knows_of_room`](Self::knows_of_room) false until the next write.
    pub fn forget_room(&mut self) {
        self.room = 0;
    }

    /// Whether `write` would take `len` bytes. The room stays until the next write.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        self.place(len).is_some()
    }

    /// Whether `write` would take records of all these lengths, in any order.
    pub fn has_room_for_all(&mut self, lens: impl IntoIterator<Item = usize>) -> bool {
        let (mut total, mut largest) = (0, 0);
        for len in lens {
            if len > max_len(self.shape.capacity()) {
                return false;
            }
            (total, largest) = (total + footprint(len), largest.max(footprint(len)));
        }
        // One of them may have to skip the end of the ring.
        let crosses = total > self.shape.bytes_to_end(self.next);
        let needed = total + if crosses { largest } else { 0 } + LINE;
        let fits = |this: &Self| this.unread_after(this.consumed) + needed <= this.shape.capacity();
        fits(self) || {
            self.reread_consumed();
            fits(self)
        }
    }

    /// Appends a record of `len` bytes, which `fill` must all set: they hold old data.
    ///
    /// Returns false, without calling `fill`, if the ring is too full or `len` is more than
    /// [`max_len`](super::max_len).
    #[inline(always)]
    #[must_use]
    pub fn write(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.write_with(len, true, fill)
    }

    /// As [`write`](Self::write). Without `prefetch`, it suits a `fill` that stores past the cache.
    #[inline(always)]
    #[must_use]
    pub fn write_with(&mut self, len: usize, prefetch: bool, fill: impl FnOnce(&mut [u8])) -> bool {
        let previous = self.next;
        let Some((start, room)) = self.place(len) else {
            return false;
        };
        let (offset, size) = (self.shape.offset(start), footprint(len));
        let next = start.after(size);
        if size > LINE && prefetch {
            self.prefetch_at(offset, size.min(MOST_PREFETCHED));
        }
        if size > LINE || self.dirty.len > 0 {
            self.clear_next_header(offset, size);
        }
        // SAFETY: `place` found `size` bytes at `offset` to be inside the ring and handed back by
        // the reader.
        unsafe {
            // The reader is polling this line, so nothing comes between payload and header.
            let header = self.mapping.header(offset);
            self.mapping.write(offset + HEADER_BYTES, len, fill);
            header.store(start.header(len), Release);
        }
        if start != previous {
            self.skip_from(previous);
        }
        (self.next, self.room) = (next, room - size);
        if size > LINE && prefetch {
            // The next record is probably as long.
            self.prefetch(size.min(MOST_PREFETCHED));
        }
        true
    }

    /// Asks for the lines of a coming record of `len` bytes, so that writing it does not wait for
    /// each in turn to leave the reader's cache. The first is left to the reader, who polls it.
    pub fn prefetch(&self, len: usize) {
        self.prefetch_at(self.shape.offset(self.next), footprint(len).min(self.room));
    }

    #[inline(never)]
    fn prefetch_at(&self, offset: usize, size: usize) {
        for ahead in (LINE..size).step_by(LINE) {
            self.mapping.prefetch_for_write(offset + ahead);
        }
    }

    /// As `prefetch`, but with stores, which take longer and cannot be ignored. On Zen 4 a prefetch
    /// leaves the reader its copy, and taking that away is half the cost of a record.
    pub fn claim(&mut self, len: usize) {
        let Some((start, _)) = self.place(len) else {
            return;
        };
        for ahead in (LINE..footprint(len)).step_by(LINE) {
            let last_byte = self.shape.offset(start) + ahead + LINE - 1;
            // SAFETY: `place` found these lines to be handed back, and the byte is in no header.
            unsafe { self.mapping.write(last_byte, 1, |byte| byte[0] = 0) };
        }
    }

    /// Asks for the line that the reader polls, for a lone record that is about to be written.
    #[inline(always)]
    pub fn prefetch_next(&self) {
        self.mapping
            .prefetch_for_write(self.shape.offset(self.next));
    }

    /// Makes sure that no old payload passes for the header that follows a new record.
    #[inline(never)]
    fn clear_next_header(&mut self, offset: usize, size: usize) {
        self.dirty.insert(offset + LINE, offset + size);
        let next = (offset + size) & (self.shape.capacity() - 1);
        if self.dirty.remove(next) {
            // SAFETY: `place` found the line after the record to be handed back by the reader.
            unsafe { self.mapping.header(next) }.store(0, Relaxed);
        }
    }

    /// Where a record of `len` bytes would start, and the room from there on.
    #[inline]
    fn place(&mut self, len: usize) -> Option<(Stamp, usize)> {
        if self.knows_of_room(len) {
            return Some((self.next, self.room));
        }
        self.find_place(len)
    }

    #[cold]
    fn find_place(&mut self, len: usize) -> Option<(Stamp, usize)> {
        if len > max_len(self.shape.capacity()) {
            return None;
        }
        self.known_place(footprint(len)).or_else(|| {
            self.reread_consumed();
            self.known_place(footprint(len))
        })
    }

    fn known_place(&self, size: usize) -> Option<(Stamp, usize)> {
        let capacity = self.shape.capacity();
        let to_end = self.shape.bytes_to_end(self.next);
        let skipped = if size > to_end { to_end } else { 0 };
        let start = self.next.after(skipped);
        // One line stays free, so that the header after a record can always be zeroed.
        let free = (capacity - LINE).checked_sub(self.unread_after(self.consumed) + skipped)?;
        let room = free.min(self.shape.bytes_to_end(start));
        // The cap sends every overlong record to the check in `find_place`.
        (size <= room).then(|| (start, room.min(max_len(capacity)).max(size)))
    }

    /// Ignores a position that no reader could have reached, which leaves the ring looking full.
    fn reread_consumed(&mut self) {
        let position = self.mapping.consumed().load(Acquire) as usize;
        let consumed = Stamp::FIRST.after(position);
        if self.wraps
            && position.is_multiple_of(LINE)
            && self.unread_after(consumed) <= self.unread_after(self.consumed)
        {
            self.consumed = consumed;
        }
    }

    fn unread_after(&self, consumed: Stamp) -> usize {
        self.next.0.wrapping_sub(consumed.0) as usize
    }

    #[cold]
    fn skip_from(&mut self, stamp: Stamp) {
        let offset = self.shape.offset(stamp);
        // Headers in lines that are skipped lap after lap would grow old enough to look fresh.
        self.dirty.insert(offset + LINE, self.shape.capacity());
        // SAFETY: the offset is masked, and is where the reader expects the next header.
        unsafe { self.mapping.header(offset) }.store(stamp.header(SKIP), Release);
    }
}

/// One bit for each line of a ring, addressed by the line's offset.
struct LineSet {
    words: Box<[u64]>,
    len: u32,
}

impl LineSet {
    const WORD: usize = u64::BITS as usize;

    fn new(capacity: usize) -> Self {
        Self {
            words: vec![0; (capacity / LINE).div_ceil(Self::WORD)].into(),
            len: 0,
        }
    }

    /// Adds the lines from offset `from` up to, but without, offset `to`.
    fn insert(&mut self, from: usize, to: usize) {
        let (mut line, end) = (from / LINE, to / LINE);
        while line < end {
            let bit = line % Self::WORD;
            let count = (end - line).min(Self::WORD - bit);
            let (word, bits) = (
                &mut self.words[line / Self::WORD],
                u64::MAX >> (Self::WORD - count) << bit,
            );
            self.len += (bits & !*word).count_ones();
            *word |= bits;
            line += count;
        }
    }

    /// Removes a line, and says whether it was there.
    #[inline]
    fn remove(&mut self, offset: usize) -> bool {
        let line = offset / LINE;
        let (word, bit) = (&mut self.words[line / Self::WORD], 1 << (line % Self::WORD));
        let present = *word & bit != 0;
        if present {
            *word &= !bit;
            self.len -= 1;
        }
        present
    }
}
