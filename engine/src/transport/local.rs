//! The lane from an endpoint to itself: a buffer that the next turn reads.

use crate::wire::{LaneId, Limits, MAX_PAYLOAD, Parting, Sink, SocketRequest, Transport, Turn};

/// Small enough to stay in the cache between the two copies.
const CAPACITY: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Local {
    bytes: Vec<u8>,
    filled: usize,
}

impl Local {
    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) {
        let filled = std::mem::take(&mut self.filled);
        sink.received(LaneId::LOCAL, &self.bytes[..filled]);
    }
}

impl Transport for Local {
    fn close(&mut self, _: u32, _: Parting) -> bool {
        false
    }

    fn limits(&self) -> Limits {
        Limits::copying(MAX_PAYLOAD)
    }

    fn reserve(&mut self, _: u32, len: usize) -> Option<&mut [u8]> {
        let (start, end) = (self.filled, self.filled + len);
        if start >= CAPACITY {
            return None;
        }
        self.bytes.resize(end.max(self.bytes.len()), 0);
        self.filled = end;
        Some(&mut self.bytes[start..end])
    }

    #[inline(always)]
    fn has_staged(&self) -> bool {
        self.filled > 0
    }

    #[inline(always)]
    fn holds_frames(&self) -> bool {
        false
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, _: &mut Vec<SocketRequest>) {
        if self.has_staged() {
            self.deliver(sink);
            turn.moved = true;
        }
    }

    #[inline(always)]
    fn is_unused(&self) -> bool {
        !self.has_staged()
    }

    fn arm(&mut self, _: &mut Vec<SocketRequest>) -> bool {
        !self.has_staged()
    }
}
