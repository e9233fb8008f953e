//! The memory that the ranks of one host share for one group.
//!
//! All seats count the same rounds. In each, a seat may post once, and any other may read that. A post
//! is announced in a line of its seat's, which also holds it if it is short. Otherwise it lies in the
//! seat's ring, at a place that all seats work out alike. Each line has one writer, and a seat writes
//! over a round only when all have ended it. A place or a length that is read here is checked.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, slice};

use super::patience::{Patience, pause};
use super::plan::{LABEL, LONGEST_OFFER, Offer};
use crate::memory::{Segment, SegmentName, Stores, Trial, copy, uncached};

const LINE: usize = 64;
/// A line holds the round's number, the collective's signature, and then a short post.
const SIGNATURE: usize = 8;
const SHORT_POST: usize = 16;
pub const LONGEST_SHORT: usize = LINE - SHORT_POST;
/// How many rounds a seat may be ahead of the slowest.
const LINES: usize = 64;
/// Each seat's count of the rounds that it has ended, apart from the next, which would be prefetched.
const COUNT: usize = 2 * LINE;
/// The rings share this much, within the two limits for each.
const ALL_RINGS: usize = 16 << 20;
const RING: [usize; 2] = [128 << 10, 512 << 10];

/// Below this, waiting for stores to reach memory costs more than it saves.
pub const SHORTEST_BULK: usize = 4 << 10;
/// How many rounds ahead a reader fetches the lines of a stream.
const AHEAD: usize = 4;

/// The first word in the line of a post of varied blocks, if that lies in the ring.
const IN_RING: u64 = u64::MAX;
/// In a label, it puts the length of the seat's longest block where a place would be.
const OFFER: u64 = 1 << 63;

/// This seat has posted for some other collective.
pub struct Mismatch(pub usize);

#[derive(Debug)]
pub struct Board {
    segment: Segment,
    seats: usize,
    seat: usize,
    /// Where the lines and the rings start, and the length of a ring, which is a power of two.
    lines: usize,
    rings: usize,
    ring: usize,
    /// The present round. The first is 1.
    round: u64,
    /// Where the first seat's post lies in this round, how far apart the seats' are, and their room.
    posts: usize,
    stride: usize,
    width: usize,
    /// The bytes of each ring that all rounds have taken, and that count before each recent one.
    taken: u64,
    starts: [u64; LINES],
    is_posting: bool,
    has_pages: bool,
    /// This seat stores its count once `taken` has reached this.
    next_count: u64,
    /// `None` if nothing may go past the cache.
    trial: Option<Trial>,
    /// All seats are known to have ended this round.
    ended: u64,
    /// Counts it among its endpoint's boards.
    _permit: Arc<()>,
}

/// Where the lines and the rings start, the length of a ring, and that of the whole.
fn layout(seats: usize) -> [usize; 4] {
    let ring = (ALL_RINGS / seats.next_power_of_two()).clamp(RING[0], RING[1]);
    let lines = (seats * COUNT).next_multiple_of(4096);
    let rings = lines + seats * LINES * LINE;
    [lines, rings, ring, rings + seats * ring]
}

impl Board {
    /// The first seat's. The others can open it for as long as the file is kept.
    pub fn create(seats: usize, permit: Arc<()>) -> io::Result<(Board, SegmentName, File)> {
        let (segment, name, file) = Segment::create(layout(seats)[3])?;
        Ok((Board::on(segment, seats, 0, permit)?, name, file))
    }

    pub fn open(
        name: SegmentName,
        seats: usize,
        seat: usize,
        permit: Arc<()>,
    ) -> io::Result<Board> {
        Board::on(Segment::open(name)?, seats, seat, permit)
    }

    fn on(segment: Segment, seats: usize, seat: usize, permit: Arc<()>) -> io::Result<Board> {
        let [lines, rings, ring, len] = layout(seats);
        if segment.len() != len {
            return Err(io::Error::other("it is for another number of ranks"));
        }
        // SAFETY: no seat posts before all have opened the board.
        unsafe { segment.set_aside(rings..len) };
        Ok(Board {
            segment,
            seats,
            seat,
            lines,
            rings,
            ring,
            round: 0,
            posts: 0,
            stride: 0,
            width: 0,
            taken: 0,
            starts: [0; LINES],
            is_posting: false,
            has_pages: false,
            next_count: 0,
            trial: None,
            ended: 0,
            _permit: permit,
        })
    }

    /// Lets long posts go past the cache, where trials find that faster.
    pub fn allow_bypass(&mut self) {
        self.trial = Some(Trial::default());
    }

    pub fn may_bypass(&self) -> bool {
        self.trial.is_some()
    }

    /// Two rounds of this width fit in a ring, so the next can be posted while one is read.
    pub fn widest(&self) -> usize {
        self.ring / 2
    }

    #[inline(always)]
    pub fn seats(&self) -> usize {
        self.seats
    }

    #[inline(always)]
    pub fn seat(&self) -> usize {
        self.seat
    }

    #[inline(always)]
    fn line(&self, seat: usize, ahead: usize) -> usize {
        self.lines + (seat * LINES + (self.round as usize + ahead) % LINES) * LINE
    }

    #[inline(always)]
    pub fn begin_round(&mut self, width: usize, posts: bool) {
        (self.round, self.width, self.is_posting) = (self.round + 1, width, posts);
        let mut len = 0;
        if width <= LONGEST_SHORT {
            (self.posts, self.stride) = (self.line(0, 0) + SHORT_POST, LINES * LINE);
        } else {
            assert!(width <= self.widest());
            len = width.next_multiple_of(LINE);
            let place = |taken| taken as usize & (self.ring - 1);
            if place(self.taken) + len > self.ring {
                self.taken = self.taken.next_multiple_of(self.ring as u64);
            }
            (self.posts, self.stride) = (self.rings + place(self.taken), self.ring);
        }
        self.starts[self.round as usize % LINES] = self.taken;
        self.taken += len as u64;
        // A writer that waits takes the count's line, so it is told of a quarter of the room at a time.
        if self.round.is_multiple_of(LINES as u64 / 4) || self.taken >= self.next_count {
            (self.segment.word(self.seat * COUNT)).store(self.round - 1, Release);
            self.next_count = self.taken - len as u64 + self.ring as u64 / 4;
        }
    }

    /// One call for the whole ring costs a fraction of a fault for each page, which a refusal leaves.
    #[cold]
    pub fn take_pages(&mut self) {
        let start = self.rings + self.seat * self.ring;
        self.segment.populate(start..start + self.ring);
        self.has_pages = true;
    }

    /// Whether this round's places are free, once all seats have ended round `ended`.
    #[inline(always)]
    fn is_free_after(&self, ended: u64) -> bool {
        let oldest = self.starts[(ended as usize + 1) % LINES];
        self.round - ended <= LINES as u64 && self.taken - oldest <= self.ring as u64
    }

    /// Whether the next round is known to have no laggard, if it is short.
    #[inline(always)]
    pub fn has_a_free_line(&self) -> bool {
        self.round - self.ended < LINES as u64
    }

    /// All seats have posted in this round, and so have ended the last.
    #[inline(always)]
    pub fn note_all_posted(&mut self) {
        self.ended = self.round - 1;
    }

    /// A seat that has yet to read what this one would write over, even when `patience` has run out.
    #[inline(always)]
    pub fn laggard(&mut self, patience: Patience) -> Option<usize> {
        match self.is_free_after(self.ended) {
            true => None,
            false => self.find_laggard(patience),
        }
    }

    #[inline(never)]
    fn find_laggard(&mut self, mut patience: Patience) -> Option<usize> {
        let mut least = self.round - 1;
        for seat in 0..self.seats {
            let ended = || least.min(self.segment.word(seat * COUNT).load(Acquire));
            least = loop {
                match ended() {
                    ended if self.is_free_after(ended) => break ended,
                    _ if patience.pause() => {}
                    _ => return Some(seat),
                }
            };
        }
        self.ended = least;
        None
    }

    /// The address of `len` bytes of a seat's post in this round.
    #[inline(always)]
    pub fn post(&self, seat: usize, at: usize, len: usize) -> *const u8 {
        assert!(seat < self.seats && at + len <= self.width);
        (self.segment.start()).wrapping_add(self.posts + seat * self.stride + at)
    }

    /// Writes part of this seat's post.
    ///
    /// # Safety
    /// `from` has `len` bytes. This round has no laggard, and the seat has not yet published in it.
    #[inline(always)]
    pub unsafe fn put(&mut self, from: *const u8, at: usize, len: usize) {
        let to = self.post(self.seat, at, len).cast_mut();
        // SAFETY: the caller's promise, by which no other seat is reading that place.
        unsafe { self.write(from, to, len) }
    }

    /// # Safety
    /// As for [`copy`].
    #[inline(always)]
    unsafe fn write(&mut self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match len < SHORTEST_BULK {
                true => copy(from, to, len),
                false => self.write_bulk(from, to, len),
            }
        }
    }

    /// # Safety
    /// As for [`copy`].
    #[inline(never)]
    unsafe fn write_bulk(&mut self, from: *const u8, to: *mut u8, len: usize) {
        if !self.has_pages {
            self.take_pages();
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.trial.as_mut().map(Trial::begin) {
                Some(Stores::Uncached) => uncached::copy(from, slice::from_raw_parts_mut(to, len)),
                _ => copy(from, to, len),
            }
        }
        self.trial.iter_mut().for_each(|it| it.end(len));
    }

    #[inline(always)]
    pub fn publish(&self, signature: u64) {
        let line = self.line(self.seat, 0);
        (self.segment.word(line + SIGNATURE)).store(signature, Relaxed);
        self.segment.word(line).store(self.round, Release);
        // Taking a line back from its readers is half of a post's journey, so it is done ahead.
        self.segment.prefetch_for_write(self.line(self.seat, 1));
    }

    /// For a seat that has just posted, and has nothing else to do. A look that comes before a seat has
    /// written takes back the line that it had made ready, and so doubles the time of its post.
    #[inline(always)]
    pub fn let_others_post(&self) {
        pause();
    }

    /// Whether a seat has posted in this round. It looks once, and then for as long as `patience` lasts.
    #[inline(always)]
    pub fn has_posted(
        &self,
        seat: usize,
        signature: u64,
        patience: &mut Patience,
    ) -> Result<bool, Mismatch> {
        let line = self.line(seat, 0);
        let has_posted = || self.segment.word(line).load(Acquire) == self.round;
        if !has_posted() {
            while patience.pause() && !has_posted() {}
            if !has_posted() {
                return Ok(false);
            }
        } else if !self.is_posting {
            // A seat that waits for nobody, and is ahead, is likely to be far ahead.
            self.segment.prefetch_for_read(self.line(seat, AHEAD));
        }
        let theirs = self.segment.word(line + SIGNATURE).load(Relaxed);
        (theirs == signature).then_some(true).ok_or(Mismatch(seat))
    }
}

/// Posts of varied blocks. Each lies in its line if it fits there, however wide the round. A label has
/// its block's place and length, or is an offer, or is zero.
impl Board {
    /// Where a seat's post lies, and its room.
    #[inline(always)]
    fn varied_post(&self, seat: usize) -> (usize, usize) {
        assert!(seat < self.seats);
        let short = self.line(seat, 0) + SHORT_POST;
        match self.segment.word(short).load(Relaxed) {
            IN_RING => (self.posts + seat * self.stride, self.width),
            _ => (short, LONGEST_SHORT),
        }
    }

    /// Begins this seat's post, in a round that has no laggard.
    #[inline(always)]
    pub fn open_post(&mut self, len: usize) {
        let word = if len > LONGEST_SHORT { IN_RING } else { 0 };
        (self.segment.word(self.line(self.seat, 0) + SHORT_POST)).store(word, Relaxed);
    }

    /// # Safety
    /// As for [`Board::put`].
    #[inline(always)]
    pub unsafe fn label(&mut self, nth: usize, from: *const u8, at: Option<usize>, len: usize) {
        let (post, room) = self.varied_post(self.seat);
        let label = at.map_or(0, |at| (at as u64) << 32 | len as u64);
        self.segment.word(post + nth * LABEL).store(label, Relaxed);
        if let Some(at) = at {
            assert!(at + len <= room);
            // SAFETY: the caller's promise, and the place is checked.
            unsafe { self.write(from, self.segment.start().add(post + at), len) };
        }
    }

    pub fn offer(&mut self, nth: usize, Offer { len, longest }: Offer) {
        assert!(len <= longest && longest <= LONGEST_OFFER);
        let (post, _) = self.varied_post(self.seat);
        let label = OFFER | (longest as u64) << 32 | len as u64;
        self.segment.word(post + nth * LABEL).store(label, Relaxed);
    }

    /// A label of a seat that has posted, and where that post lies, and its room.
    #[inline(always)]
    fn label_of(&self, seat: usize, nth: usize) -> Result<(u64, usize, usize), Mismatch> {
        let (post, room) = self.varied_post(seat);
        if (nth + 1) * LABEL > room {
            return Err(Mismatch(seat));
        }
        Ok((
            self.segment.word(post + nth * LABEL).load(Relaxed),
            post,
            room,
        ))
    }

    pub fn offered(&self, seat: usize, nth: usize) -> Result<Option<Offer>, Mismatch> {
        let (label, ..) = self.label_of(seat, nth)?;
        let (longest, len) = (((label & !OFFER) >> 32) as usize, label as u32 as usize);
        Ok((label & OFFER != 0).then_some(Offer { len, longest }))
    }

    /// The address and the length of a block, if it is in the post of this seat, which has posted.
    #[inline(always)]
    pub fn block(&self, seat: usize, nth: usize) -> Result<Option<(*const u8, usize)>, Mismatch> {
        let (label, post, room) = self.label_of(seat, nth)?;
        if label & OFFER != 0 {
            return Ok(None);
        }
        let (at, len) = ((label >> 32) as usize, label as u32 as usize);
        let start = self.segment.start().wrapping_add(post + at).cast_const();
        match at + len <= room {
            true => Ok((label != 0).then_some((start, len))),
            false => Err(Mismatch(seat)),
        }
    }
}
