//! Packing the small frames of a burst into one record.
//!
//! A frame of its own costs a cache line, which must move between two cores. Packed, several share
//! a line, and the reader matches them in one pass. Frames of middling length make a record that is
//! long enough to be written past the cache.

use spinwire_rings::record::Writer;

use super::caching::SHORTEST_UNCACHED;
use super::channel::Channel;
use crate::memory::uncached;

/// A record of eight lines, for small frames.
const NARROW: usize = 8 * 64 - 8;
/// A record for medium frames.
const WIDE: usize = (8 << 10) + NARROW;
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
    pub allowed: bool,
    slot: u32,
    filled: usize,
    /// How much room has been set aside.
    room: usize,
    bytes: Box<[u8; WIDE]>,
}

impl Default for Burst {
    fn default() -> Burst {
        Burst {
            allowed: true,
            slot: NOBODY,
            filled: 0,
            room: 0,
            bytes: Box::new([0; WIDE]),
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
    pub fn begin(&mut self, slot: u32, channel: &mut Channel, len: usize) {
        if !self.allowed || self.slot != NOBODY {
            return;
        }
        if len <= SMALL && channel.writer.has_room(NARROW) {
            channel.writer.prefetch(NARROW);
            (self.slot, self.room) = (slot, NARROW);
        } else if len <= MEDIUM && channel.caching.may_bypass && channel.writer.has_room(WIDE) {
            (self.slot, self.room) = (slot, WIDE);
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
        &mut self.bytes[start..][..len]
    }

    pub fn end(&mut self, writer: &mut Writer) {
        let frames = &self.bytes[..std::mem::take(&mut self.filled)];
        self.slot = NOBODY;
        let written = match frames.len() {
            0 => true,
            len @ ..SHORTEST_UNCACHED => writer.write(len, |out| out.copy_from_slice(frames)),
            len => writer.write_with(len, false, |out| uncached::copy_slice(frames, out)),
        };
        assert!(written, "the room found at the start has gone");
    }
}
