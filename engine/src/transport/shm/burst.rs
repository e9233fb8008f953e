//! Packing the small frames of a burst into one record.
//!
//! A frame of its own costs a cache line, which must move between two cores. Packed, several share
//! a line, and the reader matches them in one pass.

use spinwire_rings::record::Writer;

/// A record of eight lines.
const BYTES: usize = 8 * 64 - 8;
/// How many frames go straight into a ring between flushes, before the rest are packed. So a few
/// sends are seen at once, even if their sender then computes.
pub(super) const UNPACKED: u8 = 4;
/// Longer frames would gain nothing for the second copy.
pub(super) const SMALL: usize = 96;
/// The local link's slot, which no channel has.
const NOBODY: u32 = 0;

/// Frames that have room set aside in one channel's ring, and have yet to be written to it.
pub(super) struct Burst {
    pub allowed: bool,
    slot: u32,
    filled: usize,
    bytes: [u8; BYTES],
}

impl Default for Burst {
    fn default() -> Burst {
        Burst {
            allowed: true,
            slot: NOBODY,
            filled: 0,
            bytes: [0; BYTES],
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

    /// Starts a burst, unless there is one already or the ring is too full.
    pub fn begin(&mut self, slot: u32, writer: &mut Writer) {
        if self.allowed && self.slot == NOBODY && writer.has_room(BYTES) {
            writer.prefetch(BYTES);
            self.slot = slot;
        }
    }

    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        self.filled + len <= BYTES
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
        let written =
            frames.is_empty() || writer.write(frames.len(), |out| out.copy_from_slice(frames));
        assert!(written, "the room found at the start has gone");
    }
}
