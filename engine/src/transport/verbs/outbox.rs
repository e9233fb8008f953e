//! A lane's registered ring of outgoing frames, packed into packets of one work request each.
//!
//! Positions count bytes since the lane began. A packet holds whole frames and never wraps.

use std::collections::VecDeque;
use std::ops::Range;

use spinwire_rdma::{Access, Device, Error, PinnedMemory, Segment};

use super::SLOT;
use super::keys::with_room;

pub(super) const RING: u64 = 128 << 10;

pub(super) struct Outbox {
    memory: PinnedMemory,
    /// Full packets that wait to be posted.
    sealed: VecDeque<Range<u64>>,
    /// The packet that takes new frames, and how far it may grow.
    open: Range<u64>,
    limit: u64,
    /// The device has finished with everything before this.
    freed: u64,
}

impl Outbox {
    pub fn new(device: &Device) -> Result<Outbox, Error> {
        let len = RING as usize;
        Ok(Outbox {
            memory: with_room(len, || PinnedMemory::new(device, len, Access::LOCAL_READ))?,
            sealed: VecDeque::new(),
            open: 0..0,
            limit: 0,
            freed: 0,
        })
    }

    /// Room for one frame of at most [`SLOT`] bytes.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.open.end + len as u64 > self.limit {
            self.begin_packet(len as u64)?;
        }
        let offset = (self.open.end % RING) as usize;
        self.open.end += len as u64;
        // SAFETY: `limit` keeps the range inside the ring, and clear of all that is not freed.
        Some(unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(offset), len) })
    }

    fn begin_packet(&mut self, len: u64) -> Option<()> {
        let end = self.open.end;
        let start = if end % RING + len > RING {
            end.next_multiple_of(RING)
        } else {
            end
        };
        let limit = (start + SLOT as u64)
            .min(start - start % RING + RING)
            .min(self.freed + RING);
        if start + len > limit {
            return None;
        }
        if !self.open.is_empty() {
            self.sealed.push_back(self.open.clone());
        }
        (self.open, self.limit) = (start..start, limit);
        Some(())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.sealed.is_empty()
    }

    #[inline]
    pub fn full_packets(&self) -> usize {
        self.sealed.len()
    }

    /// Takes the oldest packet. Its bytes stay as they are until its end is passed to `free`.
    #[inline]
    pub fn take(&mut self) -> Range<u64> {
        self.sealed.pop_front().unwrap_or_else(|| {
            self.limit = 0;
            let end = self.open.end;
            std::mem::replace(&mut self.open, end..end)
        })
    }

    #[inline]
    pub fn segment(&self, packet: &Range<u64>) -> Segment {
        self.memory.segment(
            (packet.start % RING) as usize,
            (packet.end - packet.start) as usize,
        )
    }

    pub fn free(&mut self, until: u64) {
        self.freed = until;
    }
}
