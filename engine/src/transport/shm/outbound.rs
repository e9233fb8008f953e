//! Writing frames to a channel's ring as records.

use spinwire_rings::record::Writer;

use super::CHUNK;
use super::caching::{Caching, SHORTEST_BULK};
use crate::memory::Stores;
use crate::protocol::wire::first_part;

/// A frame's first part is short, so that its reader starts early. The odd word makes every later
/// part lie at the same place in a cache line as its source, which copies faster.
const FIRST_PART: usize = (1 << 10) + 8;
const SHORTEST_LATER_PART: usize = 4 << 10;

pub(super) struct Outbound {
    pub ring: Writer,
    pub caching: Caching,
}

impl Outbound {
    /// Writes one record, if it has room.
    #[inline(always)]
    pub fn write(&mut self, len: usize, bulk: bool, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        let stores = match bulk {
            true => self.caching.begin_bulk(),
            false => Stores::Cached,
        };
        let written = self.ring.write_with(
            len,
            stores == Stores::Cached,
            #[inline(always)]
            |out| fill(out, stores),
        );
        if bulk && written {
            self.caching.end_bulk(len);
        }
        written
    }

    /// Writes a frame as several records, if all of them have room.
    pub fn write_in_parts(
        &mut self,
        header: &[u8],
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        let first = FIRST_PART.min(len);
        let part = (len / 4)
            .next_multiple_of(64)
            .clamp(SHORTEST_LATER_PART, CHUNK);
        let later = (first..len)
            .step_by(part)
            .map(|at| (at, part.min(len - at)));
        let lens = later.clone().map(|(_, len)| len);
        if !(self.ring).has_room_for_all(lens.chain([header.len() + first])) {
            return false;
        }
        let mut written = self.write(header.len() + first, false, first_part(header, &mut fill));
        for (offset, len) in later {
            written &= self.write(len, len >= SHORTEST_BULK, |out, stores| {
                fill(offset, out, stores)
            });
        }
        assert!(written, "the room found at the start has gone");
        true
    }
}
