//! What this side has put on a link, kept until the peer's receipt says that it has arrived.
//!
//! Positions count the bytes of the link's stream, over all its lanes. Frames are kept as copies. An
//! attached payload is only *borrowed* from its operation, which then waits for the receipt, unless
//! a copy takes the loan's place.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;

use crate::memory::{SHORT_COPY, Spare, copy_slice};
use crate::protocol::frame::Violation;
use crate::protocol::operations::Operations;
use crate::{Buffer, Memory, OpId};

/// How far frames with no payload may pass the limit. Receipts are among them, and must always leave.
const HEADROOM: usize = 64 << 20;

#[derive(Debug)]
enum Source {
    Borrowed(OpId),
    Copied(Buffer),
}

#[derive(Debug)]
struct Payload {
    /// Where in the stream the part lies that has no receipt, and where in its source that starts.
    place: Range<u64>,
    offset: usize,
    source: Source,
}

#[derive(Debug, Default)]
pub struct Replay {
    /// The most bytes that may lack a receipt. Zero if nothing is kept.
    limit: u64,
    /// The positions that lack one.
    kept: Range<u64>,
    /// The bytes at those positions, but for the payloads.
    frames: VecDeque<u8>,
    payloads: VecDeque<Payload>,
    /// Which operations have lent payloads, and between which positions.
    lenders: HashMap<OpId, Range<u64>>,
    /// The next position to go on a new lane, until that has caught up.
    next: Option<u64>,
}

/// Keeping.
impl Replay {
    pub fn new(limit: usize) -> Replay {
        Replay {
            limit: limit as u64,
            ..Replay::default()
        }
    }

    pub fn kept(&self) -> Range<u64> {
        self.kept.clone()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.kept.end - self.kept.start <= self.limit
    }

    #[inline(always)]
    pub fn has_room_for_header(&self) -> bool {
        self.frames.len() <= self.limit as usize + HEADROOM
    }

    #[inline(never)]
    pub fn keep(&mut self, frame: &[u8]) {
        debug_assert!(self.next.is_none(), "it would pass what is sent again");
        if self.limit > 0 {
            // One long copy could meet the slow case that `SHORT_COPY` describes.
            (frame.chunks(SHORT_COPY)).for_each(|part| self.frames.extend(part));
            self.kept.end += frame.len() as u64;
        }
    }

    /// Keeps `len` bytes of an operation's memory, from `offset` on, where they lie.
    pub fn borrow(&mut self, op: OpId, offset: usize, len: usize) {
        if self.limit == 0 || len == 0 {
            return;
        }
        let place = self.kept.end..self.kept.end + len as u64;
        self.kept.end = place.end;
        self.lenders.entry(op).or_insert(place.clone()).end = place.end;
        self.payloads.push_back(Payload {
            place,
            offset,
            source: Source::Borrowed(op),
        });
    }

    /// The position that a receipt must reach before the operation has its memory back.
    pub fn loan_of(&self, op: OpId) -> Option<u64> {
        Some(self.lenders.get(&op)?.end)
    }

    /// Gives an operation its memory back, and keeps copies instead.
    pub fn copy_loans(&mut self, op: OpId, memory: &Memory, spare: &mut Spare) {
        let Some(lent) = self.lenders.remove(&op) else {
            return;
        };
        let index = |at| self.payloads.partition_point(|it| it.place.end <= at);
        let payloads = self.payloads.range_mut(index(lent.start)..index(lent.end));
        // Other operations' payloads may lie between its own.
        for payload in payloads.filter(|it| matches!(it.source, Source::Borrowed(it) if it == op)) {
            let mut copy = spare.take((payload.place.end - payload.place.start) as usize);
            memory.read(payload.offset, &mut copy);
            (payload.offset, payload.source) = (0, Source::Copied(copy));
        }
    }

    /// The peer has the first `count` bytes of the stream. A receipt that is sent again is old news.
    pub fn confirm(&mut self, count: u64, spare: &mut Spare) -> Result<(), Violation> {
        if count > self.next.unwrap_or(self.kept.end) {
            return Err(Violation("a receipt for bytes that were never sent"));
        }
        while self.kept.start < count {
            let start = self.kept.start;
            let Some(payload) = self
                .payloads
                .front_mut()
                .filter(|it| it.place.start == start)
            else {
                let next = self.payloads.front().map(|it| it.place.start);
                self.kept.start = next.map_or(count, |next| next.min(count));
                self.frames.drain(..(self.kept.start - start) as usize);
                continue;
            };
            self.kept.start = payload.place.end.min(count);
            payload.place.start = self.kept.start;
            payload.offset += (self.kept.start - start) as usize;
            match (self.payloads.pop_front_if(|it| it.place.is_empty())).map(|it| it.source) {
                Some(Source::Copied(copy)) => spare.give(copy),
                Some(Source::Borrowed(op)) if self.loan_of(op) == Some(self.kept.start) => {
                    self.lenders.remove(&op);
                }
                Some(Source::Borrowed(_)) | None => {}
            }
        }
        Ok(())
    }

    /// Frees the room that a burst has left, if it is far more than the `usual`.
    pub fn shrink(&mut self, usual: usize) {
        if self.frames.capacity() / 16 > usual.max(self.frames.len()) {
            self.frames.shrink_to(2 * usual);
        }
    }

    /// The link has ended.
    pub fn clear(&mut self, spare: &mut Spare) {
        for payload in std::mem::take(self).payloads {
            if let Source::Copied(copy) = payload.source {
                spare.give(copy);
            }
        }
    }
}

/// Sending again.
impl Replay {
    pub fn can_rewind_to(&self, count: u64) -> bool {
        self.limit == 0 || (self.kept.start..=self.kept.end).contains(&count)
    }

    /// A new lane starts after the `count` bytes that the peer has.
    pub fn rewind_to(&mut self, count: u64, spare: &mut Spare) {
        self.next = None;
        let confirmed = self.confirm(count, spare);
        debug_assert!(confirmed.is_ok() && count == self.kept.start);
        self.next = Some(count).filter(|&next| next < self.kept.end);
    }

    /// How many bytes the new lane has yet to take.
    pub fn behind(&self) -> usize {
        self.next.map_or(0, |next| (self.kept.end - next) as usize)
    }

    /// Fills `out` with the next of those.
    pub fn resend(&mut self, mut out: &mut [u8], ops: &Operations) {
        let mut at = self.next.expect("it is behind");
        let mut index = self.payloads.partition_point(|it| it.place.end <= at);
        let passed = self.payloads.iter().take(index + 1);
        let in_payloads = passed.map(|it| it.place.end.min(at).saturating_sub(it.place.start));
        let mut in_frames = (at - self.kept.start - in_payloads.sum::<u64>()) as usize;
        while !out.is_empty() {
            let next = self.payloads.get(index);
            let payload = next.filter(|it| it.place.contains(&at));
            let boundary = (payload.map(|it| it.place.end)).or(next.map(|it| it.place.start));
            let len = (boundary.unwrap_or(self.kept.end) - at).min(out.len() as u64) as usize;
            let part = out.split_off_mut(..len).expect("it is no longer than all");
            if let Some(payload) = payload {
                let offset = payload.offset + (at - payload.place.start) as usize;
                match &payload.source {
                    Source::Borrowed(op) => ops[*op].request().memory.read(offset, part),
                    Source::Copied(copy) => copy_slice(&copy[offset..][..len], part),
                }
                index += 1;
            } else {
                let kept = self.frames.range(in_frames..in_frames + len);
                part.iter_mut().zip(kept).for_each(|(to, &from)| *to = from);
                in_frames += len;
            }
            at += len as u64;
        }
        self.next = Some(at).filter(|&next| next < self.kept.end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::operations::State;
    use crate::{Operation, Peer, Pool, Tag};

    #[test]
    fn a_copy_between_two_loans_stays_as_it_is() {
        let (mut replay, mut spare) = (Replay::new(1 << 20), Spare::default());
        let [(a, first), (b, second)] = [1, 2].map(|it| (OpId(it), vec![it as u8; 4].into()));
        replay.borrow(a, 0, 2);
        replay.borrow(b, 0, 4);
        replay.copy_loans(b, &second, &mut spare);
        replay.borrow(a, 2, 2);
        replay.copy_loans(a, &first, &mut spare);
        replay.rewind_to(0, &mut spare);
        let mut out = [0; 8];
        replay.resend(&mut out, &Operations::new(1, 1));
        assert_eq!(out, [1, 1, 2, 2, 2, 2, 1, 1]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// The model is the whole stream.
        #[test]
        fn what_lacks_a_receipt_is_sent_again_as_it_was(steps in vec((0..6u8, 1..90usize), 0..80)) {
            let (mut replay, mut spare) = (Replay::new(1 << 20), Spare::default());
            let (mut ops, mut lenders, mut stream) = (Operations::new(100, 1), Vec::new(), Vec::new());
            for (number, (action, len)) in steps.into_iter().enumerate() {
                let bytes = Vec::from_iter((0..len).map(|at| (7 * number + at) as u8));
                let count = (replay.kept().start + len as u64).min(replay.kept().end);
                match action {
                    0 => (replay.keep(&bytes), stream.extend(&bytes)).0,
                    1 | 2 => {
                        let send = Operation::send(Peer::EXAMPLE, Tag(0), Pool::new().copy_of(&bytes).unwrap());
                        let op = ops.insert(send, State::Queued);
                        replay.borrow(op, 0, len / 2);
                        replay.keep(&bytes[..usize::from(action - 1)]);
                        replay.borrow(op, len / 2, len - len / 2);
                        stream.extend([&bytes[..len / 2], &bytes[..usize::from(action - 1)], &bytes[len / 2..]].concat());
                        lenders.push(op);
                    }
                    3 if !lenders.is_empty() => {
                        let op = lenders[len % lenders.len()];
                        replay.copy_loans(op, &ops[op].request().memory, &mut spare);
                    }
                    4 => replay.confirm(count, &mut spare).unwrap(),
                    _ => {
                        replay.rewind_to(count, &mut spare);
                        let mut again = vec![0; replay.behind()];
                        again.chunks_mut(len).for_each(|part| replay.resend(part, &ops));
                        prop_assert_eq!(&again, &stream[count as usize..]);
                    }
                }
                for op in lenders.extract_if(.., |op| replay.loan_of(*op).is_none()) {
                    ops.remove(op.slot());
                }
            }
            prop_assert!(replay.confirm(stream.len() as u64 + 1, &mut spare).is_err());
            replay.confirm(stream.len() as u64, &mut spare).unwrap();
            prop_assert_eq!((spare.in_use(), replay.frames.len(), replay.lenders.len()), (0, 0, 0));
        }
    }
}
