//! The link from an endpoint to itself: a buffer that the next turn reads.

use crate::protocol::wire::{Limits, LinkId};
use crate::protocol::{Core, MAX_PAYLOAD};

pub(super) const LIMITS: Limits = Limits {
    frame: MAX_PAYLOAD,
    eager: MAX_PAYLOAD,
    short: MAX_PAYLOAD,
    long: 0,
    chunk: MAX_PAYLOAD,
    head: 0,
    attaches: false,
};
/// Small enough to stay in the cache between the two copies.
const CAPACITY: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Local {
    bytes: Vec<u8>,
    filled: usize,
}

impl Local {
    #[inline(always)]
    pub fn has_bytes(&self) -> bool {
        self.filled > 0
    }

    #[inline(never)]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        let (start, end) = (self.filled, self.filled + len);
        if start >= CAPACITY {
            return None;
        }
        self.bytes.resize(end.max(self.bytes.len()), 0);
        self.filled = end;
        Some(&mut self.bytes[start..end])
    }

    pub fn turn(&mut self, core: &mut Core) -> bool {
        let filled = std::mem::take(&mut self.filled);
        if filled > 0 {
            core.received(LinkId::LOCAL, &self.bytes[..filled]);
        }
        filled > 0
    }
}
