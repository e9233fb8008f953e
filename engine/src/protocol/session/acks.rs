//! Which of this side's writes the peer has applied.
//!
//! Puts, atomics and the messages that want a receipt are numbered from one, and an `Ack` gives a count.

use std::collections::VecDeque;

use crate::protocol::frame::Violation;
use crate::{Error, OpId};

/// How many gets, fetching atomics and large puts one side may have open in a session.
pub const REQUEST_WINDOW: usize = 256;

#[derive(Debug, Default)]
pub struct Acks {
    sent: u64,
    /// An `Ack` has been asked for up to here.
    requested: u64,
    acknowledged: u64,
    /// The number of the last put or atomic.
    last_write: u64,
    /// The operations that end when their number is acknowledged.
    waiting: VecDeque<(u64, OpId)>,
    /// The large puts that the target has not ended, even if they have ended here.
    large_puts: VecDeque<(u64, OpId)>,
    /// Each flush, with the last number that it covers.
    flushes: VecDeque<(u64, OpId)>,
    /// How many gets and fetching atomics are open.
    reads: usize,
    /// A write that was refused or lost, for the next flush to report.
    unreported: Option<Error>,
}

impl Acks {
    /// Numbers a frame that has left.
    #[inline(always)]
    pub fn number(&mut self, is_write: bool) {
        self.sent += 1;
        if is_write {
            self.last_write = self.sent;
        }
    }

    /// That frame has asked for an `Ack`, which ends `op`.
    pub fn await_ack(&mut self, op: OpId) {
        self.note_requested();
        self.waiting.push_back((self.sent, op));
    }

    pub fn unacknowledged(&self) -> u64 {
        self.sent - self.acknowledged
    }

    /// Whether some write has no `Ack`, and none is on its way.
    pub fn needs_request(&self) -> bool {
        self.requested.max(self.acknowledged) < self.last_write
    }

    pub fn note_requested(&mut self) {
        self.requested = self.sent;
    }

    /// Returns whether the count is news.
    pub fn acknowledge(&mut self, count: u64) -> Result<bool, Violation> {
        if !(self.acknowledged..=self.sent).contains(&count) {
            return Err(Violation(
                "an acknowledgement of frames that were never sent",
            ));
        }
        Ok(std::mem::replace(&mut self.acknowledged, count) < count)
    }

    pub fn pop_acknowledged(&mut self) -> Option<OpId> {
        let count = self.acknowledged;
        Some(self.waiting.pop_front_if(|entry| entry.0 <= count)?.1)
    }

    /// The operation that waits for the frame with this number.
    pub fn waiter(&self, number: u64) -> Option<OpId> {
        let at = self.waiting.binary_search_by_key(&number, |entry| entry.0);
        Some(self.waiting[at.ok()?].1)
    }

    pub fn has_room_for_request(&self) -> bool {
        self.reads + self.large_puts.len() < REQUEST_WINDOW
    }

    pub fn open_read(&mut self) {
        debug_assert!(self.has_room_for_request());
        self.reads += 1;
    }

    pub fn close_read(&mut self) {
        self.reads -= 1;
    }

    pub fn open_large_put(&mut self, op: OpId) {
        debug_assert!(self.has_room_for_request());
        self.number(true);
        self.large_puts.push_back((self.sent, op));
    }

    /// Returns its number, if `op` was one.
    pub fn close_large_put(&mut self, op: OpId) -> Option<u64> {
        let at = self.large_puts.iter().position(|put| put.1 == op)?;
        Some(self.large_puts.remove(at)?.0)
    }

    /// Whether every write numbered up to `number` is applied or refused.
    fn is_settled(&self, number: u64) -> bool {
        self.acknowledged >= number && self.large_puts.front().is_none_or(|put| put.0 > number)
    }

    /// Whether every put, get and atomic so far is done.
    pub fn is_idle(&self) -> bool {
        self.reads == 0 && self.is_settled(self.last_write)
    }

    pub fn add_flush(&mut self, op: OpId) {
        self.flushes.push_back((self.last_write, op));
    }

    pub fn pop_settled_flush(&mut self) -> Option<OpId> {
        self.flushes.front().filter(|it| self.is_settled(it.0))?;
        Some(self.flushes.pop_front()?.1)
    }

    /// The flushes that cover the write with this number, oldest first. Some may have been stopped.
    pub fn flushes_covering(&self, number: u64) -> impl Iterator<Item = OpId> {
        (self.flushes.iter()).filter_map(move |&(covers, op)| (covers >= number).then_some(op))
    }

    pub fn unreported(&self) -> Option<Error> {
        self.unreported
    }

    /// Keeps the first error since the last flush.
    pub fn note_unreported(&mut self, error: Option<Error>) {
        self.unreported = self.unreported.or(error);
    }

    pub fn take_unreported(&mut self) -> Option<Error> {
        self.unreported.take()
    }

    /// The lane has ended with `error`, which is then the fate of any write still in doubt.
    pub fn restart(&mut self, error: Error) {
        self.note_unreported(Some(error).filter(|_| !self.is_settled(self.last_write)));
        *self = Acks {
            unreported: self.unreported,
            ..Acks::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// The model has two flags for each write: acknowledged, and ended by the target.
        #[test]
        fn a_flush_ends_exactly_when_every_earlier_write_is_done(steps in vec(any::<(u8, u8)>(), 0..120)) {
            let (mut acks, mut writes) = (Acks::default(), Vec::<[bool; 2]>::new());
            let mut flushes = VecDeque::new();
            for (step, choice) in steps {
                let some = usize::from(choice) % (writes.len() + 1);
                match step % 5 {
                    0 => (acks.number(true), writes.push([false, true])).0,
                    1 => (acks.open_large_put(OpId(writes.len() as u64)), writes.push([false; 2])).0,
                    2 => (acks.add_flush(OpId(writes.len() as u64)), flushes.push_back(writes.len())).0,
                    3 => {
                        let is_valid = writes.get(some).is_none_or(|it| !it[0]);
                        prop_assert_eq!(acks.acknowledge(some as u64).is_ok(), is_valid);
                        writes[..some].iter_mut().for_each(|it| it[0] = true);
                    }
                    _ => {
                        let was_open = writes.get_mut(some).is_some_and(|it| !std::mem::replace(&mut it[1], true));
                        prop_assert_eq!(acks.close_large_put(OpId(some as u64)).is_some(), was_open);
                    }
                }
                let done = writes.iter().take_while(|it| **it == [true; 2]).count();
                while let Some(covered) = flushes.pop_front_if(|covered| *covered <= done) {
                    prop_assert_eq!(acks.pop_settled_flush(), Some(OpId(covered as u64)));
                }
                prop_assert_eq!(acks.pop_settled_flush(), None);
                prop_assert_eq!(acks.is_idle(), done == writes.len());
            }
            let is_in_doubt = !acks.is_idle();
            acks.restart(Error::LinkReset);
            prop_assert_eq!(acks.take_unreported().is_some(), is_in_doubt);
        }
    }
}
