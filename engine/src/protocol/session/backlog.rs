//! The operations that have not started, in the order submitted.

use std::collections::VecDeque;

use crate::OpId;

#[derive(Debug, Default)]
pub struct Backlog {
    /// Cancelled ones stay until they are passed, so that a cancel takes constant time.
    queue: VecDeque<OpId>,
    live: usize,
    /// How many of the live ones will need a header's credit.
    reserved: u64,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.live
    }

    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Whether any needs no credit.
    pub fn has_unreserved(&self) -> bool {
        self.live as u64 > self.reserved
    }

    pub fn push(&mut self, op: OpId, needs_credit: bool) {
        self.queue.push_back(op);
        self.live += 1;
        self.reserved += u64::from(needs_credit);
    }

    /// The live one at position `at`.
    pub fn get(&mut self, at: usize, is_live: impl Fn(OpId) -> bool) -> Option<OpId> {
        while !is_live(*self.queue.get(at)?) {
            self.queue.remove(at);
        }
        Some(self.queue[at])
    }

    /// One has started or been cancelled, and so is no longer live.
    pub fn remove(&mut self, needed_credit: bool, is_live: impl Fn(OpId) -> bool) {
        self.live -= 1;
        self.reserved -= u64::from(needed_credit);
        debug_assert!(self.reserved <= self.live as u64);
        if self.live == 0 || self.queue.len() > 2 * self.live + 16 {
            self.queue.retain(|&op| is_live(op));
            debug_assert_eq!(self.queue.len(), self.live);
        }
    }

    /// With those that are no longer live.
    pub fn to_vec(&self) -> Vec<OpId> {
        self.queue.iter().copied().collect()
    }

    pub fn append(&mut self, mut other: Backlog) {
        self.queue.append(&mut other.queue);
        self.live += other.live;
        self.reserved += other.reserved;
    }
}

#[test]
fn cancelled_operations_are_skipped_and_do_not_pile_up() {
    let mut backlog = Backlog::default();
    backlog.push(OpId(0), true);
    for number in 1..1000 {
        backlog.push(OpId(number), false);
        backlog.remove(false, |op| op.0 == 0);
    }
    assert!(backlog.to_vec().len() < 20 && !backlog.has_unreserved());
    backlog.push(OpId(1000), false);
    let is_live = |op: OpId| op.0.is_multiple_of(1000);
    let order = [0, 1, 2].map(|at| backlog.get(at, is_live));
    assert_eq!(order, [Some(OpId(0)), Some(OpId(1000)), None]);
    assert_eq!((backlog.len(), backlog.reserved()), (2, 1));
}
