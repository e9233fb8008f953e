//! First fragments that follow their RTS later, because the lane was busy when that left.
//!
//! In a burst on a long path, the later headers leave behind a round trip's worth of bytes. Without
//! their fragments the lane would then be idle until the first CTS came.

use std::collections::VecDeque;

use crate::OpId;

/// Each has its send and its length, and is kept until the peer has answered.
#[derive(Debug, Default)]
pub struct Deferred {
    unsent: VecDeque<(OpId, usize)>,
    sent: VecDeque<(OpId, usize)>,
}

impl Deferred {
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Queues as much of `len` bytes as the others leave of the path's `capacity`, unless that is
    /// under `least`.
    pub fn defer(
        &mut self,
        (op, len): (OpId, usize),
        (least, capacity): (usize, usize),
        is_pending: impl Fn(OpId) -> bool,
    ) {
        self.sent.retain(|it| is_pending(it.0));
        let taken: usize = self.sent.iter().chain(&self.unsent).map(|it| it.1).sum();
        if let Some(room) = capacity.checked_sub(taken).filter(|&room| room >= least) {
            self.unsent.push_back((op, len.min(room)));
        }
    }

    /// The oldest that has yet to leave.
    pub fn next(&mut self, is_waiting: impl Fn(OpId) -> bool) -> Option<(OpId, usize)> {
        while self.unsent.pop_front_if(|it| !is_waiting(it.0)).is_some() {}
        self.unsent.front().copied()
    }

    /// That one has left, with `len` bytes.
    pub fn note_sent(&mut self, len: usize) {
        (self.sent).extend(self.unsent.pop_front().map(|(op, _)| (op, len)));
    }

    /// The peer has asked for a send's bytes. Returns how many of them have left already.
    pub fn take(&mut self, op: OpId) -> usize {
        self.unsent.retain(|it| it.0 != op);
        let at = self.sent.iter().position(|it| it.0 == op);
        at.and_then(|at| self.sent.remove(at)).map_or(0, |it| it.1)
    }

    /// The peer had no receive for one, and is unlikely to have any for those that follow it.
    pub fn note_dropped(&mut self, op: OpId) {
        self.take(op);
        self.unsent.clear();
    }
}
