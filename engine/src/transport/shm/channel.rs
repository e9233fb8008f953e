//! One pair's segment: its layout, and this side's ends of the two rings.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the layout's version, then the cookie |
//! | 128, 256 | whether each side sleeps |
//! | 4 KiB | each side's table of loans |
//! | after them | each side's narrow ring, then each side's wide one |
//!
//! A side starts on its narrow ring, and may move to its wide one for good by writing an empty
//! record. Until then the wide ring is never touched, and so takes no memory.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;

use spinwire_rings::record::{self, Reader, Writer};

use super::CHUNK;
use super::caching::Caching;
use super::loans::{self, Loans};
use super::outbound::Outbound;
use super::process::Process;
use crate::memory::{Segment, SegmentName};
use crate::protocol::wire::LinkId;
use crate::protocol::{Core, MAX_HEADER, MAX_LONG};

const VERSION: u64 = u64::from_le_bytes(*b"channel1");
const COOKIE: usize = 8;
const LINE_PAIR: usize = 128;
const PAGE: usize = 4096;
const TABLES: usize = PAGE;
const NARROW: Rings = Rings {
    start: TABLES + 2 * loans::TABLE_BYTES,
    capacity: 64 << 10,
};
/// Twice a Zen 4 core's own cache. Half as much is a third slower, and more is no faster.
const WIDE: Rings = Rings {
    // On a page of any size, since `set_aside` works in whole ones.
    start: NARROW.of(2).next_multiple_of(64 << 10),
    capacity: 2 << 20,
};
/// How much of a wide ring gets its pages at a time.
const WIDE_STEP: usize = 32 << 10;
const LEN: usize = WIDE.of(2);
const _: () = assert!(WIDE.start <= 256 << 10);
const _: () = assert!(super::FRAME + MAX_HEADER <= record::max_len(NARROW.capacity));
// A drained ring has three quarters free. A frame's parts need that for a skip and their own lines.
const _: () = assert!(super::LONG + CHUNK + 1024 <= NARROW.capacity * 3 / 4);
const _: () = assert!(2 * MAX_LONG <= WIDE.capacity * 3 / 4);

/// The most records that can be waiting.
pub(super) const MOST_RECORDS: usize = (NARROW.capacity + WIDE.capacity) / 64;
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

pub(super) struct Channel {
    pub outbound: Outbound,
    pub reader: Reader,
    pub unsignalled: bool,
    pub unfenced: bool,
    /// Whether this side has written a long message since it last read anything.
    pub spoke_last: bool,
    /// How much bulk there has been since the last step toward a wide ring.
    pub bulk: usize,
    /// Whether its last bulk followed that of many other links.
    pub spread: bool,
    pub writes_wide: bool,
    /// How many bytes of its wide ring have pages.
    populated: usize,
    reads_wide: bool,
    /// How many turns in a row have found nothing.
    pub idle: u32,
    /// Whether records have been coming several at a time.
    streaming: bool,
    side: usize,
    pub loans: Loans,
    /// Last, so that it outlives the ring ends that point into it.
    pub segment: Segment,
}

impl Channel {
    pub fn create() -> io::Result<(Segment, SegmentName, File)> {
        let (segment, name, file) = Segment::create(LEN)?;
        // SAFETY: the segment is new.
        unsafe { segment.set_aside(WIDE.start..LEN) };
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
        if let Side::Acceptor = side {
            // SAFETY: the dialler writes nothing until it has this side's answer.
            unsafe { segment.set_aside(WIDE.start..LEN) };
        }
        let (mine, theirs) = (side as usize, 1 - side as usize);
        let table = |side: usize| TABLES + side * loans::TABLE_BYTES;
        let peer = Process::new(pid, their_mapping.wrapping_add(COOKIE as u64), cookie);
        Some(Channel {
            outbound: Outbound {
                // SAFETY: the length was checked, and only this side writes that ring.
                ring: unsafe { NARROW.writer(&segment, mine) },
                caching: Caching::default(),
            },
            // SAFETY: likewise, and only this side reads that one.
            reader: unsafe { NARROW.reader(&segment, theirs) },
            unsignalled: false,
            unfenced: false,
            spoke_last: false,
            bulk: 0,
            spread: false,
            writes_wide: false,
            populated: 0,
            reads_wide: false,
            idle: 0,
            streaming: false,
            side: mine,
            loans: Loans::new(table(mine), table(theirs), peer),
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

    pub fn has_wide_pages(&self) -> bool {
        self.populated > 0
    }

    /// Makes the next pages of the wide ring, if there is memory. Once it has them all it moves to
    /// that ring, if the narrow one has room to say so.
    pub fn widen(&mut self) {
        let (start, end) = (WIDE.of(self.side), WIDE.of(self.side + 1));
        let step = start + self.populated..end.min(start + self.populated + WIDE_STEP);
        if !step.is_empty() && self.segment.populate(step.clone()) {
            self.populated += step.len();
        }
        if !self.writes_wide && start + self.populated == end && self.outbound.ring.write(0, |_| {})
        {
            self.outbound.caching.restart_trials();
            self.writes_wide = true;
            // SAFETY: as in `new`, and the flag keeps this from happening twice.
            self.outbound.ring = unsafe { WIDE.writer(&self.segment, self.side) };
        }
    }

    /// The peer has moved to its wide ring.
    #[cold]
    fn follow(&mut self) -> Result<(), record::Corrupt> {
        if std::mem::replace(&mut self.reads_wide, true) {
            return Err(record::Corrupt);
        }
        // SAFETY: as in `new`, and the flag keeps this from happening twice.
        self.reader = unsafe { WIDE.reader(&self.segment, 1 - self.side) };
        Ok(())
    }

    /// Reads a turn's worth of records, and helps with one chunk of a loan.
    #[inline(always)]
    pub fn serve(&mut self, link: LinkId, core: &mut Core, unsignalled: &mut Vec<u32>) -> bool {
        // Looking past a lone record costs a cache miss just when its reply is most urgent.
        self.streaming |= std::mem::take(&mut self.idle) == 0;
        if !self.streaming {
            // A reply is likely, and its line can be on the way while this record is handled.
            self.outbound.ring.prefetch_next();
        }
        // After the last receive has ended its caller may post the next, which spares that message a copy.
        let awaited = self.streaming && core.awaits(link);
        let is_sated = |core: &Core| awaited && !core.awaits(link) && core.has_completion();
        let most = if self.streaming { RECORDS_PER_TURN } else { 1 };
        let records = self.read_until(link, core, most, is_sated);
        self.streaming = records > 1;
        let mut moved = records > 0;
        self.spoke_last &= !moved;
        if self.reader.take_published() {
            // The writer may be asleep for lack of room.
            self.note_unsignalled(link.slot, unsignalled);
        }
        if self.loans.is_lending() {
            moved |= self.loans.help(&self.segment);
        }
        moved
    }

    /// Reads up to `most` records, or until it has had `enough`. Returns how many there were.
    #[inline(always)]
    pub fn read_until(
        &mut self,
        link: LinkId,
        core: &mut Core,
        most: usize,
        enough: impl Fn(&Core) -> bool,
    ) -> usize {
        for records in 0..most {
            let read = self.reader.read(
                #[inline(always)]
                |bytes| {
                    if !bytes.is_empty() {
                        core.received(link, bytes);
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
                super::corrupt(link, core);
                return records;
            }
            if enough(core) {
                return records + 1;
            }
        }
        most
    }
}
