//! How a channel's records should cross from one core's cache to another's.
//!
//! The dearest part of writing a line is taking it back from the reader's cache. For a lone record,
//! that is done ahead, while the one before is on its way. Bulk leaves no time for that. It earns a
//! ring so large that its lines have left the reader's own cache when their turn comes again, and
//! between cores that share no cache it goes past the cache altogether.

use crate::memory::{Stores, Trial};
use crate::wire::MAX_HEADER;

/// Below this, waiting for the stores to reach memory costs more than it saves.
pub(super) const SHORTEST_BULK: usize = 1536;
/// Past this, claiming a record's lines outlasts its round trip.
const LONGEST_CLAIMED: usize = (16 << 10) + MAX_HEADER;
/// A record that shares its line with its header. The reader polls that line.
const ONE_LINE: usize = 56;
/// A message and a status between two flushes are not yet a stream.
const FEW: u8 = 2;

#[derive(Debug, Default)]
pub(super) struct Caching {
    /// `None` if nothing may go past the cache.
    trial: Option<Trial>,
    /// How many frames have been written since the last flush, and the longest of them.
    written: u8,
    longest: usize,
    /// Whether one has found the ring full since then.
    refused: bool,
    /// Whether those before the last flush were a stream of long ones.
    streamed: bool,
}

impl Caching {
    pub fn new(may_bypass: bool) -> Caching {
        Caching {
            trial: may_bypass.then(Trial::default),
            ..Caching::default()
        }
    }

    /// What was found on another ring does not hold.
    pub fn restart_trials(&mut self) {
        self.trial = self.trial.take().map(|_| Trial::default());
    }

    #[inline(always)]
    pub fn written(&self) -> u8 {
        self.written
    }

    /// Whether a frame of `len` bytes is too long to prepare for, or one of a stream.
    #[inline(always)]
    pub fn is_bulk(&self, len: usize) -> bool {
        len >= SHORTEST_BULK && (len > LONGEST_CLAIMED || self.is_streaming())
    }

    /// Whether a long frame would follow others, so that its reader has no use for an early start.
    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.streamed || self.refused || self.longest >= SHORTEST_BULK
    }

    /// How to write the next record of bulk.
    #[inline]
    pub fn begin_bulk(&mut self) -> Stores {
        self.trial.as_mut().map_or(Stores::Cached, Trial::begin)
    }

    /// That record, of `len` bytes, has been written.
    #[inline]
    pub fn end_bulk(&mut self, len: usize) {
        self.trial.iter_mut().for_each(|trial| trial.end(len));
    }

    /// Counts an attempt to write a frame.
    #[inline(always)]
    pub fn note(&mut self, len: usize, written: bool) {
        if written {
            self.written = self.written.saturating_add(1);
            self.longest = self.longest.max(len);
        } else {
            self.refused = true;
        }
    }

    /// Starts afresh, and returns the length of the record to prepare for, if any.
    #[inline(always)]
    pub fn flush(&mut self) -> Option<usize> {
        if self.written == 0 {
            return None;
        }
        let longest = std::mem::take(&mut self.longest);
        let stream = (std::mem::take(&mut self.written) > FEW) | std::mem::take(&mut self.refused);
        self.streamed = stream && longest >= SHORTEST_BULK;
        (!stream && (ONE_LINE + 1..=LONGEST_CLAIMED).contains(&longest)).then_some(longest)
    }
}

#[test]
fn a_ping_pong_claims_and_a_stream_is_bulk() {
    let mut caching = Caching::default();
    let mut turn = |lens: &[usize], full: bool| {
        let mut bulk = 0;
        for &len in lens {
            bulk += usize::from(caching.is_bulk(len));
            caching.note(len, true);
        }
        if full {
            caching.note(4096, false);
        }
        (bulk, caching.flush())
    };
    assert_eq!(turn(&[24], false), (0, None));
    assert_eq!(turn(&[24, 4096], false), (0, Some(4096)));
    assert_eq!(turn(&[32 << 10], false), (1, None));
    assert_eq!(turn(&[4096; 3], false), (2, None));
    // A full ring takes one frame a turn, and that is still a stream.
    assert_eq!(turn(&[4096], true), (1, None));
    assert_eq!(turn(&[], false), (0, None));
    assert_eq!(turn(&[4096], false), (1, Some(4096)));
    assert_eq!(turn(&[4096], false), (0, Some(4096)));
}
