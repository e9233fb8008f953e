//! One pair's segment: its layout, and this side's ends of the two rings.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the layout's version, then the cookie |
//! | 128, 256 | whether each side sleeps |
//! | 4 KiB | each side's table of exports |
//! | after them | each side's small ring, then each side's large one |
//!
//! A side starts on its small ring, and may move to its large one for good by writing an empty
//! record. Until then the large ring is never touched, and so takes no memory.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use spinwire_rings::record::{self, Reader, Writer};

use super::cma::{self, Cma};
use super::outbound::Outbound;
use super::process::Process;
use super::{CHUNK, SMALL_RING_LOAD};
use crate::Cause;
use crate::memory::{Segment, SegmentName};
use crate::wire::{LaneId, MAX_EAGER, MAX_HEADER, Sink};

const VERSION: u64 = u64::from_le_bytes(*b"channel2");
const COOKIE: usize = 8;
const LINE_PAIR: usize = 128;
const PAGE: usize = 4096;
const TABLES: usize = PAGE;
const SMALL: Rings = Rings {
    start: TABLES + 2 * cma::TABLE_BYTES,
    capacity: 64 << 10,
};
/// Twice a Zen 4 core's own cache. Half as much is a third slower, and more is no faster.
const LARGE: Rings = Rings {
    // On a page of any size, since `set_aside` works in whole ones.
    start: SMALL.of(2).next_multiple_of(64 << 10),
    capacity: 2 << 20,
};
/// How much of a large ring gets its pages at a time.
const LARGE_STEP: usize = 32 << 10;
const LEN: usize = LARGE.of(2);
const _: () = assert!(LARGE.start <= 256 << 10);
const _: () = assert!(super::FRAME + MAX_HEADER <= record::max_len(SMALL.capacity));
// A drained ring has three quarters free. A frame's parts need that for a skip and their own lines.
const _: () = assert!(SMALL_RING_LOAD + CHUNK + 1024 <= SMALL.capacity * 3 / 4);
const _: () = assert!(2 * MAX_EAGER <= LARGE.capacity * 3 / 4);

/// The most records that can be waiting.
pub(super) const MOST_RECORDS: usize = (SMALL.capacity + LARGE.capacity) / 64;
const RECORDS_PER_TURN: usize = 128;

const AWAKE: u64 = 0;
const ASLEEP: u64 = 1;

/// The offset of the word that says whether a side sleeps.
const fn sleep_flag(side: usize) -> usize {
    LINE_PAIR * (1 + side)
}

/// A ring for each side, one after the other.
struct Rings {
    start: usize,
    capacity: usize,
}

impl Rings {
    /// The offset of a side's ring.
    const fn of(&self, side: usize) -> usize {
        self.start + side * record::bytes_needed(self.capacity).next_multiple_of(PAGE)
    }

    /// # Safety
    /// The segment is [`LEN`] bytes long and outlives the writer, and the ring never has another.
    unsafe fn writer(&self, segment: &Segment, side: usize) -> Writer {
        // SAFETY: the ring lies in the segment, which began as zeros.
        unsafe { Writer::from_raw(segment.start().add(self.of(side)), self.capacity) }
    }

    /// # Safety
    /// Likewise.
    unsafe fn reader(&self, segment: &Segment, side: usize) -> Reader {
        // SAFETY: as above.
        unsafe { Reader::from_raw(segment.start().add(self.of(side)), self.capacity) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Dialler,
    Acceptor,
}

/// The settings of those names.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub single_copy: bool,
    pub split_copy: bool,
    pub bypass_cache: bool,
}

pub(super) struct Channel {
    pub outbound: Outbound,
    pub reader: Reader,
    pub unsignalled: bool,
    pub unfenced: bool,
    /// Whether this side has written a long message since it last read anything.
    pub spoke_last: bool,
    /// How much bulk there has been since the last step toward a large ring.
    pub bulk: usize,
    writes_large: bool,
    /// How many bytes of its large ring have pages.
    populated: usize,
    reads_large: bool,
    /// How many turns in a row have found nothing.
    pub idle: u32,
    /// Whether records have been coming several at a time.
    streaming: bool,
    side: usize,
    pub cma: Cma,
    /// Last, so that it outlives the ring ends that point into it.
    pub segment: Segment,
}

impl Channel {
    pub fn create() -> io::Result<(Segment, SegmentName, File)> {
        let (segment, name, file) = Segment::create(LEN)?;
        // SAFETY: the segment is new.
        unsafe { segment.set_aside(LARGE.start..LEN) };
        segment.word(0).store(VERSION, Ordering::Relaxed);
        segment.word(COOKIE).store(name.cookie, Ordering::Release);
        Ok((segment, name, file))
    }

    /// `their_mapping` is where the peer has the same segment.
    pub fn new(
        segment: Segment,
        side: Side,
        (pid, their_mapping, cookie): (u32, u64, u64),
        options: Options,
    ) -> Option<Channel> {
        if segment.len() != LEN || segment.word(0).load(Ordering::Acquire) != VERSION {
            return None;
        }
        if let Side::Acceptor = side {
            // SAFETY: the dialler writes nothing until it has this side's answer.
            unsafe { segment.set_aside(LARGE.start..LEN) };
        }
        let (mine, theirs) = (side as usize, 1 - side as usize);
        let table = |side: usize| TABLES + side * cma::TABLE_BYTES;
        let peer = Process::new(pid, their_mapping.wrapping_add(COOKIE as u64), cookie);
        Some(Channel {
            // SAFETY: the length was checked, and only this side writes that ring.
            outbound: Outbound::new(
                unsafe { SMALL.writer(&segment, mine) },
                options.bypass_cache,
            ),
            // SAFETY: likewise, and only this side reads that one.
            reader: unsafe { SMALL.reader(&segment, theirs) },
            unsignalled: false,
            unfenced: false,
            spoke_last: false,
            bulk: 0,
            writes_large: false,
            populated: 0,
            reads_large: false,
            idle: 0,
            streaming: false,
            side: mine,
            cma: Cma::new(table(mine), table(theirs), peer, options),
            segment,
        })
    }

    pub fn set_asleep(&mut self, asleep: bool) {
        self.segment
            .word(sleep_flag(self.side))
            .store(if asleep { ASLEEP } else { AWAKE }, Ordering::Relaxed);
    }

    /// Whether the peer sleeps and has not yet been called.
    #[inline(always)]
    pub fn take_peer_asleep(&mut self) -> bool {
        let flag = self.segment.word(sleep_flag(1 - self.side));
        flag.load(Ordering::Relaxed) != AWAKE && flag.swap(AWAKE, Ordering::Relaxed) != AWAKE
    }

    /// Puts it on the list of those whose peer may have to be woken.
    #[inline(always)]
    pub fn note_unsignalled(&mut self, slot: u32, unsignalled: &mut Vec<u32>) {
        if !std::mem::replace(&mut self.unsignalled, true) {
            unsignalled.push(slot);
        }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.reader.is_ready() | self.cma.is_exporting()
    }

    pub fn writes_large(&self) -> bool {
        self.writes_large
    }

    pub fn has_large_pages(&self) -> bool {
        self.populated > 0
    }

    /// Makes the next pages of the large ring, if there is memory. Once it has them all it moves to
    /// that ring, if the small one has room to say so.
    pub fn grow(&mut self) {
        let (start, end) = (LARGE.of(self.side), LARGE.of(self.side + 1));
        let step = start + self.populated..end.min(start + self.populated + LARGE_STEP);
        if !step.is_empty() && self.segment.populate(step.clone()) {
            self.populated += step.len();
        }
        if !self.writes_large && start + self.populated == end {
            // SAFETY: as in `new`, and the flag keeps this from happening twice.
            let ring = || unsafe { LARGE.writer(&self.segment, self.side) };
            self.writes_large = self.outbound.move_to(ring);
        }
    }

    /// The peer has moved to its large ring.
    #[cold]
    fn follow(&mut self) -> Result<(), record::Corrupt> {
        if std::mem::replace(&mut self.reads_large, true) {
            return Err(record::Corrupt);
        }
        // SAFETY: as in `new`, and the flag keeps this from happening twice.
        self.reader = unsafe { LARGE.reader(&self.segment, 1 - self.side) };
        Ok(())
    }

    /// Reads a turn's worth of records, and helps with one chunk of an export.
    #[inline(always)]
    pub fn serve<S: Sink>(
        &mut self,
        lane: LaneId,
        sink: &mut S,
        unsignalled: &mut Vec<u32>,
    ) -> bool {
        // Looking past a lone record costs a cache miss just when its reply is most urgent.
        self.streaming |= std::mem::take(&mut self.idle) == 0;
        if !self.streaming {
            self.outbound.expect_reply();
        }
        // After the last receive has ended its caller may post the next, which spares that message a copy.
        let awaited = self.streaming && sink.awaits(lane);
        let is_sated = |sink: &S| awaited && !sink.awaits(lane) && sink.has_completion();
        let most = if self.streaming { RECORDS_PER_TURN } else { 1 };
        let records = self.read_until(lane, sink, most, is_sated);
        self.streaming = records > 1;
        let mut moved = records > 0;
        self.spoke_last &= !moved;
        if self.reader.take_published() {
            // The writer may be asleep for lack of room.
            self.note_unsignalled(lane.slot, unsignalled);
        }
        if self.cma.is_exporting() {
            moved |= self.cma.help(&self.segment);
        }
        moved
    }

    /// Reads up to `most` records, or until it has had `enough`. Returns how many there were.
    #[inline(always)]
    pub fn read_until<S: Sink>(
        &mut self,
        lane: LaneId,
        sink: &mut S,
        most: usize,
        enough: impl Fn(&S) -> bool,
    ) -> usize {
        for records in 0..most {
            let read = self.reader.read(
                #[inline(always)]
                |bytes| {
                    if !bytes.is_empty() {
                        sink.received(lane, bytes);
                    }
                    bytes.len()
                },
            );
            let outcome = match read {
                Ok(None) => return records,
                Ok(Some(0)) => self.follow(),
                other => other.map(drop),
            };
            if outcome.is_err() {
                corrupt(lane, sink);
                return records;
            }
            if enough(sink) {
                return records + 1;
            }
        }
        most
    }
}

#[cold]
fn corrupt(lane: LaneId, sink: &mut impl Sink) {
    crate::log::warn!("closing a shared-memory link: its ring holds a malformed record");
    sink.lost(lane, Cause::Malformed);
}
