//! One pair's segment, and this side's ends of the two rings that are in use.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use spinwire_rings::record::{self, Reader};

use super::budget::Usage;
use super::cma::Cma;
use super::layout::{FIXED, Ring, SPARSE, Table, VERSION, sleep_flag};
use super::outbound::Outbound;
use super::process::Process;
use super::rings::Rings;
use super::{CHUNK, SMALL_RING_LOAD};
use crate::Cause;
use crate::memory::{Segment, SegmentName};
use crate::wire::{LaneId, MAX_EAGER, MAX_HEADER, Sink};

const _: () = assert!(super::FRAME + MAX_HEADER <= record::max_len(Ring::Small.capacity()));
// A drained ring has three quarters free. A frame's parts need that for a skip and their own lines.
const _: () = assert!(SMALL_RING_LOAD + CHUNK + 1024 <= Ring::Small.capacity() * 3 / 4);
const _: () = assert!(2 * MAX_EAGER <= Ring::Large.capacity() * 3 / 4);

/// The most records that can be waiting.
pub(super) const MOST_RECORDS: usize =
    (Ring::Tiny.capacity() + Ring::Small.capacity() + Ring::Large.capacity()) / 64;
const RECORDS_PER_TURN: usize = 128;

const AWAKE: u64 = 0;
const ASLEEP: u64 = 1;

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
    pub rings: Rings,
    pub usage: Usage,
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
    /// Makes a segment, for the other side to join.
    pub fn create(side: Side) -> io::Result<(Segment, SegmentName, File)> {
        let (segment, name, file) = Segment::create(SPARSE.end)?;
        // SAFETY: the segment is new.
        unsafe { segment.set_aside(SPARSE) };
        // One call costs less than a fault for each page, and the peer then maps them all in one.
        segment.populate(0..FIXED);
        Rings::await_peer(&segment, side as usize);
        segment.word(0).store(VERSION, Ordering::Release);
        Ok((segment, name, file))
    }

    pub fn join(segment: Segment, side: Side) -> io::Result<Segment> {
        if segment.len() != SPARSE.end || segment.word(0).load(Ordering::Acquire) != VERSION {
            return Err(io::Error::other("its segment has another layout"));
        }
        // SAFETY: the maker keeps to the fixed part until this side has arrived.
        unsafe { segment.set_aside(SPARSE) };
        Rings::arrive(&segment, side as usize);
        Ok(segment)
    }

    /// The segment comes from `create` or `join`.
    pub fn new(segment: Segment, side: Side, peer: Process, options: Options) -> Channel {
        assert_eq!(segment.len(), SPARSE.end);
        let side = side as usize;
        // SAFETY: the channel keeps the segment for longer than the ends.
        let (rings, writer, reader) = unsafe { Rings::new(&segment, side) };
        Channel {
            outbound: Outbound::new(writer, options.bypass_cache),
            reader,
            unsignalled: false,
            unfenced: false,
            spoke_last: false,
            bulk: 0,
            rings,
            usage: Usage::default(),
            idle: 0,
            streaming: false,
            side,
            cma: Cma::new(Table(side), Table(1 - side), peer, options),
            segment,
        }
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

    pub fn writes_large(&self) -> bool {
        self.rings.writes() == Ring::Large
    }

    pub fn move_to_small(&mut self) {
        (self.rings).move_to(&self.segment, &mut self.outbound, Ring::Small);
    }

    pub fn grow(&mut self) {
        self.rings.grow(&self.segment, &mut self.outbound);
    }

    pub fn shrink(&mut self) {
        self.rings.shrink(&self.segment, &mut self.outbound);
    }

    /// Reads a turn's worth of records.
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
        let moved = records > 0;
        self.spoke_last &= !moved;
        if self.reader.take_published() {
            // The writer may be asleep for lack of room.
            self.note_unsignalled(lane.slot, unsignalled);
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
                Ok(Some(0)) => self.rings.follow(&self.segment, &mut self.reader),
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
