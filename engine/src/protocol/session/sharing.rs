//! Whether small messages share a lane with its streams.
//!
//! Long frames cost least for each byte. But a poll lasts as long as the copy of what it sends, and a
//! round trip takes several polls. So streams take short steps while small messages pass.

/// The most bytes of data frames that leave in one turn meanwhile.
const SHORT_STEP: usize = 512 << 10;
/// For how many bytes after a small message that holds.
const SHARED_FOR: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Sharing {
    /// The count of small messages when it was last looked at.
    small: u64,
    bytes_left: usize,
}

impl Sharing {
    /// Streaming begins, after `small` messages that it has not held up.
    pub fn begin(&mut self, small: u64) {
        self.small = small;
    }

    /// How many bytes may leave in this turn, given how many `small` messages have been sent.
    pub fn step(&mut self, small: u64) -> usize {
        if std::mem::replace(&mut self.small, small) != small {
            self.bytes_left = SHARED_FOR;
        }
        match self.bytes_left {
            0 => usize::MAX,
            _ => SHORT_STEP,
        }
    }

    pub fn note_streamed(&mut self, len: usize) {
        self.bytes_left = self.bytes_left.saturating_sub(len);
    }
}
