//! What this side owes its peer: frames that need no credit, and go before everything else.

use std::collections::VecDeque;

use crate::protocol::frame::Frame;

#[derive(Debug, Default)]
pub struct Replies {
    queue: VecDeque<Frame>,
    /// How many of the peer's numbered frames have been applied.
    applied: u64,
    /// It leaves after the queue, so that a `Nack` comes before the `Ack` that covers it.
    is_ack_due: bool,
}

impl Replies {
    #[inline(always)]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && !self.is_ack_due
    }

    pub(super) fn push(&mut self, frame: Frame) {
        self.queue.push_back(frame);
    }

    /// Takes the oldest, if `emit` has room for it.
    pub fn pop_if(&mut self, emit: impl FnOnce(Frame) -> bool) -> bool {
        self.queue.pop_front_if(|frame| emit(*frame)).is_some()
    }

    /// Returns the number of the last of them.
    #[inline(always)]
    pub fn count_applied(&mut self, frames: u64) -> u64 {
        self.applied += frames;
        self.applied
    }

    pub(super) fn ack_soon(&mut self) {
        self.is_ack_due = true;
    }

    /// The count for the `Ack` that may leave now, if any.
    #[inline(always)]
    pub fn due_ack(&self) -> Option<u64> {
        (self.is_ack_due && self.queue.is_empty()).then_some(self.applied)
    }

    pub fn note_acked(&mut self) {
        self.is_ack_due = false;
    }
}

#[test]
fn an_ack_waits_for_the_replies_before_it() {
    let mut replies = Replies::default();
    replies.count_applied(3);
    replies.ack_soon();
    replies.push(Frame::NoCredit);
    assert!(!replies.pop_if(|_| false) && replies.due_ack().is_none());
    assert!(replies.pop_if(|frame| frame == Frame::NoCredit));
    assert_eq!(replies.due_ack(), Some(3));
    replies.note_acked();
    assert!(replies.is_empty());
}
