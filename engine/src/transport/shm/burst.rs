//! Packing the small frames of a burst into one record.
//!
//! A frame of its own costs a cache line, which must move between two cores. Packed, several share
//! a line, and the reader matches them in one pass. Frames of middling length make a record that is
//! long enough to be written past the cache.

use super::caching::SHORTEST_BULK;
use super::outbound::Outbound;

/// A record of eight lines, for small frames.
const SHORT_RECORD: usize = 8 * 64 - 8;
/// A record for medium frames.
const LONG_RECORD: usize = (8 << 10) + SHORT_RECORD;
/// How many frames go straight into a ring between flushes, before the rest are packed. So a few
/// sends are seen at once, even if their sender then computes.
pub(super) const UNPACKED: u8 = 4;
/// In the cache, longer frames would gain nothing for the second copy.
const SMALL: usize = 96;
/// Past the cache, longer frames do as well alone.
pub(super) const MEDIUM: usize = 3 << 10;
/// The local link's slot, which no channel has.
const NOBODY: u32 = 0;

/// Frames that have room set aside in one channel's ring, and have yet to be written to it.
pub(super) struct Burst {
    slot: u32,
    filled: usize,
    /// How much room has been set aside.
    room: usize,
    /// Whether its frames would count as bulk in records of their own.
    is_bulk: bool,
    bytes: Box<[u8; LONG_RECORD]>,
}

impl Default for Burst {
    fn default() -> Burst {
        Burst {
            slot: NOBODY,
            filled: 0,
            room: 0,
            is_bulk: false,
            bytes: Box::new([0; LONG_RECORD]),
        }
    }
}

impl Burst {
    /// The channel that it is for.
    #[inline(always)]
    pub fn slot(&self) -> Option<u32> {
        (self.slot != NOBODY).then_some(self.slot)
    }

    #[inline(always)]
    pub fn is_for(&self, slot: u32) -> bool {
        self.slot == slot
    }

    /// Starts a burst of frames like one of `len` bytes, if there is none and the ring has room.
    #[inline(always)]
    pub fn begin(&mut self, slot: u32, outbound: &mut Outbound, len: usize) {
        if self.slot != NOBODY {
            return;
        }
        self.is_bulk = len >= SHORTEST_BULK;
        if len <= SMALL && outbound.ring.has_room(SHORT_RECORD) {
            outbound.ring.prefetch(SHORT_RECORD);
            (self.slot, self.room) = (slot, SHORT_RECORD);
        } else if len <= MEDIUM
            && outbound.caching.may_bypass()
            && outbound.ring.has_room(LONG_RECORD)
        {
            (self.slot, self.room) = (slot, LONG_RECORD);
        }
    }

    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        self.filled + len <= self.room && len <= MEDIUM
    }

    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let start = self.filled;
        self.filled += len;
        &mut self.bytes[start..self.filled]
    }

    /// Writes the frames, and returns how many of their bytes count as bulk.
    pub fn end(&mut self, outbound: &mut Outbound) -> usize {
        let frames = &self.bytes[..std::mem::take(&mut self.filled)];
        self.slot = NOBODY;
        let len = frames.len();
        let written = len == 0
            || outbound.write(len, len >= SHORTEST_BULK, |out, stores| {
                stores.copy(frames, out)
            });
        assert!(written, "the room found at the start has gone");
        if self.is_bulk { len } else { 0 }
    }
}
