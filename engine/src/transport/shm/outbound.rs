//! Writing frames to a channel's ring as records.

use spinwire_rings::record::Writer;

use super::caching::{Caching, SHORTEST_BULK};
use super::layout::Ring;
use super::{CHUNK, SMALL_RING_LOAD};
use crate::memory::{Stores, copy_slice};
use crate::wire::first_fragment;

/// How many frames go straight into a ring between flushes, before the rest are packed. So a few
/// sends are seen at once, even if their sender then computes.
const UNPACKED: u8 = 4;
/// A burst that has filled a record is likely to come again, and each unpacked frame costs a line.
const UNPACKED_AFTER_BURST: u8 = 1;
/// A lone frame goes in about four fragments, so that its reader starts early. Each costs as much as
/// copying several KiB.
const LONGEST_LONE_FRAGMENT: usize = 16 << 10;
/// In a stream fewer fragments are faster. Only a large ring has room to skip so much at its end.
const STREAMED_FRAGMENT: usize = 24 << 10;
/// A quarter of a tiny ring, which is what its reader gives back at a time.
const PIECE: usize = Ring::Tiny.capacity() / 4 - 8;

pub(super) struct Outbound {
    ring: Writer,
    caching: Caching,
    /// A frame that is too long for the ring, and how much of it has gone in.
    held: Vec<u8>,
    released: usize,
    /// How many such frames there have been.
    holds: u64,
    /// How many frames are not packed, until the next flush and after it.
    unpacked: [u8; 2],
}

impl Outbound {
    pub fn new(ring: Writer, may_bypass: bool) -> Outbound {
        Outbound {
            ring,
            caching: Caching::new(may_bypass),
            held: Vec::new(),
            released: 0,
            holds: 0,
            unpacked: [UNPACKED; 2],
        }
    }

    /// Goes on in another ring, after an empty record that says so.
    pub fn move_to(&mut self, ring: Writer) {
        std::mem::replace(&mut self.ring, ring).finish();
        self.caching.restart_trials();
        if self.is_holding() {
            self.allow_wrapping();
        }
    }

    pub fn allow_wrapping(&mut self) {
        self.ring.set_wraps(true);
    }

    pub fn position(&self) -> u32 {
        self.ring.position()
    }

    /// It is false while a frame is held.
    #[inline(always)]
    pub fn knows_of_room(&self, len: usize) -> bool {
        self.ring.knows_of_room(len)
    }

    pub fn has_room(&mut self, len: usize) -> bool {
        !self.is_holding() && self.ring.has_room(len)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The number of the frame that is held, if any.
    pub fn unsent(&self) -> Option<u64> {
        self.is_holding().then_some(self.holds)
    }

    /// Room for a frame that [`release`](Outbound::release) will write in pieces.
    pub fn hold(&mut self, len: usize) -> &mut [u8] {
        (self.held, self.holds) = (vec![0; len], self.holds + 1);
        self.ring.forget_room();
        &mut self.held
    }

    /// Writes as much of the held frame as has room. Returns whether any had.
    pub fn release(&mut self) -> bool {
        let before = self.released;
        for piece in self.held[before..].chunks(PIECE) {
            if !(self.ring).write(piece.len(), |out| copy_slice(piece, out)) {
                break;
            }
            self.released += piece.len();
        }
        self.ring.forget_room();
        let moved = self.released > before;
        if self.released == self.held.len() {
            (self.held, self.released) = (Vec::new(), 0);
        }
        moved
    }

    #[inline(always)]
    pub fn is_bursting(&self) -> bool {
        self.caching.written() >= self.unpacked[0]
    }

    pub fn note_long_burst(&mut self) {
        self.unpacked[1] = UNPACKED_AFTER_BURST;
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
        self.unpacked = [self.unpacked[1], UNPACKED];
        if let Some(len) = self.caching.flush().filter(|_| !wakes_peer) {
            self.ring.claim(len);
        }
    }

    #[inline(always)]
    pub fn write_record(&mut self, bytes: &[u8]) -> bool {
        self.ring.write(bytes.len(), |out| copy_slice(bytes, out))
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
            // A long copy fetches its own lines sooner.
            stores == Stores::Cached && len < CHUNK,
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
                (CHUNK, quarter.clamp(CHUNK, LONGEST_LONE_FRAGMENT))
            }
        };
        let first = first.min(len);
        let later = ((first..len).step_by(next)).map(|at| (at, next.min(len - at)));
        let lens = later.clone().map(|(_, len)| len);
        let has_room =
            !self.is_holding() && (self.ring).has_room_for_all(lens.chain([header.len() + first]));
        if has_room {
            let start = first_fragment(header, &mut fill);
            let mut written = self.write(header.len() + first, true, start);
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
