//! Packing the small frames of a burst into one record.
//!
//! A frame of its own costs a cache line, which must move between two cores. Packed, several share
//! a line, and the reader matches them in one pass. A reader that keeps up also takes each record's
//! first line from its writer by polling it, which halves the rate of frames that fill a few lines.

use super::caching::SHORTEST_BULK;
use super::outbound::Outbound;

/// How many frames a record is meant for. With more, the reader would start on them too late.
const FRAMES: usize = 16;
/// Records have from 8 to 128 lines.
const SHORT_RECORD: usize = 8 * 64 - 8;
const LONG_RECORD: usize = 128 * 64 - 8;
/// The local lane's slot, which no channel has.
const NOBODY: u32 = 0;

/// Frames that have room set aside in one channel's ring, and have yet to be written to it.
pub(super) struct Burst {
    slot: u32,
    filled: u16,
    room: u16,
    bytes: [u8; LONG_RECORD],
}

impl Default for Burst {
    fn default() -> Burst {
        Burst {
            slot: NOBODY,
            filled: 0,
            room: 0,
            bytes: [0; LONG_RECORD],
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
        let room = (FRAMES * len).clamp(SHORT_RECORD, LONG_RECORD);
        if self.slot == NOBODY && len < SHORTEST_BULK && outbound.prepare(room) {
            (self.slot, self.room) = (slot, room as u16);
        }
    }

    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        len < SHORTEST_BULK && usize::from(self.filled) + len <= usize::from(self.room)
    }

    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let (start, end) = (usize::from(self.filled), usize::from(self.filled) + len);
        self.filled = end as u16;
        &mut self.bytes[start..end]
    }

    pub fn end(&mut self, outbound: &mut Outbound) {
        let frames = &self.bytes[..usize::from(std::mem::take(&mut self.filled))];
        self.slot = NOBODY;
        let written = frames.is_empty() || outbound.write_record(frames);
        assert!(written, "the room found at the start has gone");
    }
}
