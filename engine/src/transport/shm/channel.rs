//! One pair's segment: its layout, and this side's ends of the two rings.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the layout's version, then the cookie |
//! | 128, 256 | whether each side sleeps |
//! | 4 KiB | each side's table of loans |
//! | after them | each side's outbound ring |

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use spinwire_rings::record::{self, Reader, Writer};

use super::CHUNK;
use super::caching::Caching;
use super::loans::{self, Loans};
use super::process::Process;
use crate::memory::{Segment, SegmentName};
use crate::protocol::wire::{LinkId, first_part};
use crate::protocol::{Core, MAX_HEADER};

const VERSION: u64 = u64::from_le_bytes(*b"channel1");
const COOKIE: usize = 8;
const LINE_PAIR: usize = 128;
const TABLES: usize = 4096;
const RINGS: usize = TABLES + 2 * loans::TABLE_BYTES;
const CAPACITY: usize = 64 << 10;
const RING_BYTES: usize = record::bytes_needed(CAPACITY).next_multiple_of(LINE_PAIR);
const LEN: usize = RINGS + 2 * RING_BYTES;
const _: () = assert!(LEN <= 256 << 10 && super::FRAME + MAX_HEADER <= record::max_len(CAPACITY));
// A drained ring has three quarters free. A frame's parts need that for a skip and their own lines.
const _: () = assert!(super::LONG + CHUNK + 1024 <= CAPACITY * 3 / 4);

/// The most records that a ring can hold.
pub(super) const MOST_RECORDS: usize = CAPACITY / 64;
const RECORDS_PER_TURN: usize = 128;
/// A frame's first part is short, so that its reader starts early. The odd word makes every later
/// part lie at the same place in a cache line as its source, which copies faster.
const FIRST_PART: usize = (1 << 10) + 8;
const SHORTEST_LATER_PART: usize = 4 << 10;

const AWAKE: u64 = 0;
const ASLEEP: u64 = 1;

#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Dialler,
    Acceptor,
}

pub(super) struct Channel {
    pub writer: Writer,
    pub reader: Reader,
    pub unsignalled: bool,
    pub caching: Caching,
    /// How many turns in a row have found nothing.
    pub idle: u32,
    /// Whether records have been coming several at a time.
    streaming: bool,
    my_flag: usize,
    their_flag: usize,
    pub loans: Loans,
    /// Last, so that it outlives the ring ends that point into it.
    pub segment: Segment,
}

impl Channel {
    pub fn create() -> io::Result<(Segment, SegmentName, File)> {
        let (segment, name, file) = Segment::create(LEN)?;
        segment.word(0).store(VERSION, Ordering::Relaxed);
        segment.word(COOKIE).store(name.cookie, Ordering::Release);
        Ok((segment, name, file))
    }

    /// `their_mapping` is where the peer has the same segment.
    pub fn new(
        segment: Segment,
        side: Side,
        pid: u32,
        their_mapping: u64,
        cookie: u64,
    ) -> Option<Channel> {
        if segment.len() != LEN || segment.word(0).load(Ordering::Acquire) != VERSION {
            return None;
        }
        let (mine, theirs) = (side as usize, 1 - side as usize);
        let ring = |side: usize| segment.start().wrapping_add(RINGS + side * RING_BYTES);
        let table = |side: usize| TABLES + side * loans::TABLE_BYTES;
        let peer = Process::new(pid, their_mapping.wrapping_add(COOKIE as u64), cookie);
        Some(Channel {
            // SAFETY: the ring lies in the segment, which began as zeros, and only this side writes it.
            writer: unsafe { Writer::from_raw(ring(mine), CAPACITY) },
            // SAFETY: likewise, and only this side reads it.
            reader: unsafe { Reader::from_raw(ring(theirs), CAPACITY) },
            unsignalled: false,
            caching: Caching::default(),
            idle: 0,
            streaming: false,
            my_flag: LINE_PAIR * (1 + mine),
            their_flag: LINE_PAIR * (1 + theirs),
            loans: Loans::new(table(mine), table(theirs), peer),
            segment,
        })
    }

    pub fn set_asleep(&mut self, asleep: bool) {
        self.segment
            .word(self.my_flag)
            .store(if asleep { ASLEEP } else { AWAKE }, Ordering::Relaxed);
    }

    /// Whether the peer sleeps and has not yet been called.
    #[inline(always)]
    pub fn take_peer_asleep(&mut self) -> bool {
        let flag = self.segment.word(self.their_flag);
        flag.load(Ordering::Relaxed) != AWAKE && flag.swap(AWAKE, Ordering::Relaxed) != AWAKE
    }

    /// Puts it on the list of those whose peer may have to be woken.
    #[inline(always)]
    pub fn note_unsignalled(&mut self, slot: u32, unsignalled: &mut Vec<u32>) {
        if !std::mem::replace(&mut self.unsignalled, true) {
            unsignalled.push(slot);
        }
    }

    /// Writes a frame as several records, if all of them have room.
    pub fn write_in_parts(
        &mut self,
        header: &[u8],
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> bool {
        let first = FIRST_PART.min(len);
        let part = (len / 4)
            .next_multiple_of(64)
            .clamp(SHORTEST_LATER_PART, CHUNK);
        let later = (first..len)
            .step_by(part)
            .map(|at| (at, part.min(len - at)));
        let lens = later.clone().map(|(_, len)| len);
        if !(self.writer).has_room_for_all(lens.chain([header.len() + first])) {
            return false;
        }
        let cached = !self.caching.bypasses(len);
        let start = first_part(header, &mut fill);
        let mut written = (self.writer).write_with(header.len() + first, cached, start);
        for (offset, len) in later {
            written &= self.writer.write_with(len, cached, |out| fill(offset, out));
        }
        assert!(written, "the room found at the start has gone");
        true
    }

    /// Reads a turn's worth of records, and helps with one chunk of a loan.
    #[inline(always)]
    pub fn serve(&mut self, link: LinkId, core: &mut Core, unsignalled: &mut Vec<u32>) -> bool {
        // Looking past a lone record costs a cache miss just when its reply is most urgent.
        self.streaming |= std::mem::take(&mut self.idle) == 0;
        if !self.streaming {
            // A reply is likely, and its line can be on the way while this record is handled.
            self.writer.prefetch_next();
        }
        let records = self.read(
            link,
            core,
            if self.streaming { RECORDS_PER_TURN } else { 1 },
        );
        self.streaming = records > 1;
        let mut moved = records > 0;
        if self.reader.take_published() {
            // The writer may be asleep for lack of room.
            self.note_unsignalled(link.slot, unsignalled);
        }
        if self.loans.is_lending() {
            moved |= self.loans.help(&self.segment);
        }
        moved
    }

    /// Returns how many records there were.
    #[inline(always)]
    pub fn read(&mut self, link: LinkId, core: &mut Core, most: usize) -> usize {
        for records in 0..most {
            let read = self.reader.read(
                #[inline(always)]
                |bytes| core.received(link, bytes),
            );
            match read {
                Ok(Some(())) => {}
                Ok(None) => return records,
                Err(record::Corrupt) => {
                    super::corrupt(link, core);
                    return records;
                }
            }
        }
        most
    }
}
