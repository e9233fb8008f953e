//! How a channel's records should cross from one core's cache to another's.
//!
//! The dearest part of writing a line is taking it back from the reader's cache. For a lone record,
//! that is done ahead, while the one before is on its way. A stream leaves no time for that, so its
//! long records go past the cache instead.

use crate::protocol::MAX_HEADER;

/// Below this, waiting for the stores to reach memory costs more than it saves.
pub(super) const SHORTEST_UNCACHED: usize = 1536;
/// Past this, claiming a record's lines outlasts its round trip.
const LONGEST_CLAIMED: usize = (16 << 10) + MAX_HEADER;
/// A record that shares its line with its header. The reader polls that line.
const ONE_LINE: usize = 56;
/// A message and a status between two flushes are not yet a stream.
const FEW: u8 = 2;

#[derive(Debug, Default)]
pub(super) struct Caching {
    pub may_bypass: bool,
    /// How many frames have been written since the last flush, and the longest of them.
    pub written: u8,
    longest: usize,
    /// Whether one has found the ring full since then.
    refused: bool,
    /// Whether those before the last flush were a stream of long ones.
    streamed: bool,
}

impl Caching {
    /// Whether a frame of `len` bytes should be written past the cache.
    #[inline(always)]
    pub fn bypasses(&self, len: usize) -> bool {
        let streams = || self.streamed || self.refused || self.longest >= SHORTEST_UNCACHED;
        len >= SHORTEST_UNCACHED && self.may_bypass && (len > LONGEST_CLAIMED || streams())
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
        self.streamed = stream && longest >= SHORTEST_UNCACHED;
        (!stream && (ONE_LINE + 1..=LONGEST_CLAIMED).contains(&longest)).then_some(longest)
    }
}

#[test]
fn a_ping_pong_claims_and_a_stream_bypasses() {
    let mut caching = Caching {
        may_bypass: true,
        ..Caching::default()
    };
    let mut turn = |lens: &[usize], full: bool| {
        let mut bypassed = 0;
        for &len in lens {
            bypassed += usize::from(caching.bypasses(len));
            caching.note(len, true);
        }
        if full {
            caching.note(4096, false);
        }
        (bypassed, caching.flush())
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
