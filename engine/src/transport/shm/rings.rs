//! Moving one direction of a pair from ring to ring.
//!
//! The writer notes in its ring's state word which ring comes next, and ends the old one with an empty
//! record. The reader follows, zeroes the old ring or frees its pages, and clears the word. Only then may
//! the writer come back to it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spinwire_rings::record::{Corrupt, Reader, Writer};

use super::layout::Ring;
use super::outbound::Outbound;
use crate::memory::Segment;

/// A ring's state, unless it is one more than the number of the ring that follows it.
const CLEAN: u64 = 0;
/// The peer has yet to map the segment, which may zero the ring.
const UNMAPPED: u64 = u64::MAX;

/// How much of a large ring gets its pages at a time.
const LARGE_STEP: usize = 32 << 10;

/// Which rings this side writes and reads. Each method takes the pair's segment, which must outlive
/// the ends that they make.
#[derive(Debug)]
pub(super) struct Rings {
    side: usize,
    writes: Ring,
    reads: Ring,
    /// How many bytes of its large ring have pages.
    populated: usize,
}

impl Rings {
    /// Keeps the maker of a segment to its tiny ring until the peer has [arrived](Rings::arrive).
    pub fn await_peer(segment: &Segment, side: usize) {
        for ring in [Ring::Small, Ring::Large] {
            segment.word(ring.state(side)).store(UNMAPPED, Relaxed);
        }
    }

    pub fn arrive(segment: &Segment, side: usize) {
        for ring in [Ring::Small, Ring::Large] {
            segment.word(ring.state(1 - side)).store(CLEAN, Release);
        }
    }

    /// # Safety
    /// The segment has the layout's length and outlives all ends, and has no other user of this side.
    pub unsafe fn new(segment: &Segment, side: usize) -> (Rings, Writer, Reader) {
        let rings = Rings {
            side,
            writes: Ring::Tiny,
            reads: Ring::Tiny,
            populated: 0,
        };
        let (writer, reader) = (rings.writer(segment), rings.reader(segment));
        (rings, writer, reader)
    }

    fn writer(&self, segment: &Segment) -> Writer {
        let (ring, start) = (self.writes, self.writes.place(self.side).start);
        // SAFETY: the ring lies in the segment and is clean, and its last writer has gone.
        let mut writer = unsafe { Writer::from_raw(segment.start().add(start), ring.capacity()) };
        // A link that has filled its tiny ring once is worth a wider one, if there is any.
        writer.set_wraps(ring != Ring::Tiny);
        writer
    }

    fn reader(&self, segment: &Segment) -> Reader {
        let (ring, start) = (self.reads, self.reads.place(1 - self.side).start);
        // SAFETY: the ring lies in the segment, and this replaces the only reader.
        unsafe { Reader::from_raw(segment.start().add(start), ring.capacity()) }
    }

    fn state<'a>(&self, segment: &'a Segment, ring: Ring) -> &'a AtomicU64 {
        segment.word(ring.state(self.side))
    }

    pub fn writes(&self) -> Ring {
        self.writes
    }

    /// The widest ring that it writes or is making.
    pub fn widest(&self) -> Ring {
        match self.populated {
            0 => self.writes,
            _ => Ring::Large,
        }
    }

    /// The memory of those rings.
    pub fn kept(&self) -> usize {
        let is_making = self.widest() != self.writes;
        self.writes.cost() + usize::from(is_making) * Ring::Large.cost()
    }

    /// The memory of the rings that it has left, and the peer has yet to free.
    pub fn left_behind(&self, segment: &Segment) -> usize {
        let is_left =
            |it: &Ring| !matches!(self.state(segment, *it).load(Relaxed), CLEAN | UNMAPPED);
        Ring::ALL.into_iter().filter(is_left).map(Ring::cost).sum()
    }

    pub fn can_move(&self, segment: &Segment, to: Ring) -> bool {
        to != self.writes && self.state(segment, to).load(Acquire) == CLEAN
    }

    /// False if the peer has yet to leave that ring.
    pub fn move_to(&mut self, segment: &Segment, outbound: &mut Outbound, to: Ring) -> bool {
        let can_move = self.can_move(segment, to);
        if can_move {
            (self.state(segment, self.writes)).store(1 + to as u64, Relaxed);
            if self.writes == Ring::Large {
                self.populated = 0;
            }
            self.writes = to;
            outbound.move_to(self.writer(segment));
        }
        can_move
    }

    /// Makes the next pages of the large ring, if there is memory, and moves there once it has them all.
    pub fn grow(&mut self, segment: &Segment, outbound: &mut Outbound) {
        if !self.can_move(segment, Ring::Large) {
            return;
        }
        let start = Ring::Large.place(self.side).start + self.populated;
        let len = LARGE_STEP.min(Ring::Large.cost() - self.populated);
        if segment.populate(start..start + len) {
            self.populated += len;
        }
        if self.populated == Ring::Large.cost() {
            self.move_to(segment, outbound, Ring::Large);
        }
    }

    /// Gives up its widest ring, if it can do so now.
    pub fn shrink(&mut self, segment: &Segment, outbound: &mut Outbound) {
        if self.widest() == self.writes {
            self.move_to(segment, outbound, Ring::Tiny);
        } else {
            // SAFETY: neither side has begun to use the ring.
            unsafe { segment.discard(Ring::Large.place(self.side)) };
            self.populated = 0;
        }
    }

    /// The peer has ended its ring.
    #[cold]
    pub fn follow(&mut self, segment: &Segment, reader: &mut Reader) -> Result<(), Corrupt> {
        let (old, theirs) = (self.reads, 1 - self.side);
        let state = segment.word(old.state(theirs));
        let next = Ring::ALL.get(state.load(Relaxed).wrapping_sub(1) as usize);
        self.reads = *next.filter(|&&next| next != old).ok_or(Corrupt)?;
        *reader = self.reader(segment);
        // SAFETY: both ends have left the ring.
        unsafe {
            match old {
                Ring::Tiny => segment.zero(old.place(theirs)),
                _ => segment.discard(old.place(theirs)),
            }
        }
        state.store(CLEAN, Release);
        Ok(())
    }
}
