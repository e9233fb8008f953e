//! Writing frames to a channel's ring as records.

use spinwire_rings::record::Writer;

use super::caching::{Caching, SHORTEST_BULK};
use super::{CHUNK, LONG};
use crate::memory::Stores;
use crate::protocol::wire::first_part;

/// It makes every later part lie at the same place in a cache line as its source, which copies faster.
const ODD_WORD: usize = 8;
/// A lone frame's first part is short, so that its reader starts early.
const FIRST_PART: usize = (1 << 10) + ODD_WORD;
const SHORTEST_LATER_PART: usize = 4 << 10;
/// In a stream fewer parts are faster. Only a wide ring has room to skip so much at its end.
const STREAMED_PART: usize = 24 << 10;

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
        let streams = self.caching.is_streaming();
        let (first, part) = if streams {
            let part = if len > LONG { STREAMED_PART } else { CHUNK };
            (part + ODD_WORD, part)
        } else {
            let quarter = (len / 4).next_multiple_of(64);
            (FIRST_PART, quarter.clamp(SHORTEST_LATER_PART, CHUNK))
        };
        let first = first.min(len);
        let later = (first..len)
            .step_by(part)
            .map(|at| (at, part.min(len - at)));
        let lens = later.clone().map(|(_, len)| len);
        if !(self.ring).has_room_for_all(lens.chain([header.len() + first])) {
            return false;
        }
        let mut written = self.write(header.len() + first, streams, first_part(header, &mut fill));
        for (offset, len) in later {
            written &= self.write(len, len >= SHORTEST_BULK, |out, stores| {
                fill(offset, out, stores)
            });
        }
        assert!(written, "the room found at the start has gone");
        true
    }
}
