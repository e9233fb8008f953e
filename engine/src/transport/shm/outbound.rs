//! Writing frames to a channel's ring as records.

use spinwire_rings::record::Writer;

use super::caching::{Caching, SHORTEST_BULK};
use super::{CHUNK, SMALL_RING_LOAD};
use crate::memory::Stores;
use crate::wire::first_fragment;

/// How many frames go straight into a ring between flushes, before the rest are packed. So a few
/// sends are seen at once, even if their sender then computes.
const UNPACKED: u8 = 4;
/// A lone frame's first fragment is short, so that its reader starts early.
const FIRST_FRAGMENT: usize = 1 << 10;
const SHORTEST_LATER_FRAGMENT: usize = 4 << 10;
/// In a stream fewer fragments are faster. Only a large ring has room to skip so much at its end.
const STREAMED_FRAGMENT: usize = 24 << 10;

pub(super) struct Outbound {
    ring: Writer,
    caching: Caching,
}

impl Outbound {
    pub fn new(ring: Writer, may_bypass: bool) -> Outbound {
        let caching = Caching::new(may_bypass);
        Outbound { ring, caching }
    }

    /// Goes on in another ring, after an empty record that says so. False if that has no room.
    pub fn move_to(&mut self, ring: impl FnOnce() -> Writer) -> bool {
        let told = self.write_record(&[]);
        if told {
            self.ring = ring();
            self.caching.restart_trials();
        }
        told
    }

    #[inline(always)]
    pub fn is_bursting(&self) -> bool {
        self.caching.written() >= UNPACKED
    }

    /// Whether a record of `len` bytes has room, which stays until the next write.
    #[inline(always)]
    pub fn prepare(&mut self, len: usize) -> bool {
        let has_room = self.ring.has_room(len);
        if has_room {
            self.ring.prefetch(len);
        }
        has_room
    }

    /// A record has come. The line of its reply can be on the way while it is handled.
    #[inline(always)]
    pub fn expect_reply(&self) {
        self.ring.prefetch_next();
    }

    /// Gets ready for a record like the last. A wake-up would have to wait for that.
    #[inline(always)]
    pub fn flushed(&mut self, wakes_peer: bool) {
        if let Some(len) = self.caching.flush().filter(|_| !wakes_peer) {
            self.ring.claim(len);
        }
    }

    #[inline(always)]
    pub fn write_record(&mut self, bytes: &[u8]) -> bool {
        self.ring
            .write(bytes.len(), |out| out.copy_from_slice(bytes))
    }

    /// Writes a frame as one record, if it has room. Returns whether it counts as bulk.
    #[inline(always)]
    pub fn write_frame(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8], Stores),
    ) -> Option<bool> {
        let is_bulk = self.caching.is_bulk(len);
        let written = self.write(len, is_bulk, fill);
        self.caching.note(len, written);
        written.then_some(is_bulk)
    }

    #[inline(always)]
    fn write(&mut self, len: usize, bulk: bool, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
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
    pub fn write_pipelined(
        &mut self,
        header: &[u8],
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        let streams = self.caching.is_streaming();
        let (first, next) = match streams {
            true if len > SMALL_RING_LOAD => (STREAMED_FRAGMENT, STREAMED_FRAGMENT),
            true => (CHUNK, CHUNK),
            false => {
                let quarter = (len / 4).next_multiple_of(64);
                (
                    FIRST_FRAGMENT,
                    quarter.clamp(SHORTEST_LATER_FRAGMENT, CHUNK),
                )
            }
        };
        let first = first.min(len);
        let later = ((first..len).step_by(next)).map(|at| (at, next.min(len - at)));
        let lens = later.clone().map(|(_, len)| len);
        let has_room = (self.ring).has_room_for_all(lens.chain([header.len() + first]));
        if has_room {
            let start = first_fragment(header, &mut fill);
            let mut written = self.write(header.len() + first, streams, start);
            for (offset, len) in later {
                written &= self.write(len, len >= SHORTEST_BULK, |out, stores| {
                    fill(offset, out, stores)
                });
            }
            assert!(written, "the room found at the start has gone");
        }
        self.caching.note(len, has_room);
        has_room
    }
}
