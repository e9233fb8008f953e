//! What only a receive does: meeting its message, giving it back, and taking many in one buffer.

use super::{ALIASED, ANY_ORDER, ANY_SOURCE, HELD, Match, Op, State};
use crate::operation::flag;
use crate::types::Space;
use crate::{Error, Kind, OpId, Operation, Peer};

/// A receive.
impl Op {
    /// Takes a whole message that fits.
    #[inline(always)]
    pub fn take_whole(&mut self, message: Match, payload: &[u8]) {
        self.len = payload.len();
        self.record(message);
        self.request.memory.write(0, payload);
    }

    #[inline(always)]
    fn record(
        &mut self,
        Match {
            source,
            envelope,
            len,
            sequence,
        }: Match,
    ) {
        (self.request.peer, self.request.tag) = (Some(source), envelope.tag);
        (self.message_len, self.sequence) = (len, sequence);
        if let Some(data) = envelope.data {
            self.request.data = data;
            self.request.flags |= flag::DATA;
        }
    }

    /// Records which message it has met.
    pub fn meet(&mut self, message: Match) {
        debug_assert_eq!(self.state, State::Posted);
        let request = &self.request;
        if request.peer.is_none() && request.kind == Kind::Receive && !request.has(flag::CLAIM) {
            self.marks |= ANY_SOURCE;
        }
        self.record(message);
        // A receive for a claim learns its space only now.
        self.request.flags &= !flag::UNTAGGED;
        self.request.flags |= u16::from(message.envelope.space == Space::Untagged) * flag::UNTAGGED;
        if message.len <= self.len {
            self.len = message.len;
        } else if matches!(self.kind(), Kind::Receive | Kind::Piece) {
            self.error = Some(Error::Truncated);
        }
        self.cursor = 0;
    }

    /// Takes the bytes of that message. They are fewer than all if an earlier receive cut it short.
    pub fn take_copy(&mut self, bytes: &[u8]) {
        if bytes.len() < self.len {
            (self.len, self.error) = (bytes.len(), Some(Error::Truncated));
        }
        self.request.memory.write(0, &bytes[..self.len]);
    }

    /// Whether it is posted, and a message from `source` could be for it.
    pub fn waits_for(&self, source: u32) -> bool {
        self.state == State::Posted && self.request.peer.is_none_or(|peer| peer.index == source)
    }

    /// Records that messages from `source` are missing before the one at `sequence`.
    pub fn meet_gap(&mut self, source: Peer, sequence: u64) {
        (self.request.peer, self.sequence) = (Some(source), sequence);
    }

    /// The message that it has met.
    pub fn matched(&self) -> Match {
        Match {
            source: self.request.peer.expect("a match gives it a peer"),
            envelope: self.request.envelope(),
            len: self.message_len,
            sequence: self.sequence,
        }
    }

    /// Whether this is a user's receive that has met its message, and waits for the bytes.
    pub fn is_matched(&self) -> bool {
        matches!(self.kind(), Kind::Receive | Kind::Piece)
            && matches!(
                self.state,
                State::Receiving | State::Importing | State::Collecting
            )
            && !self.is_bounce()
    }

    pub fn took_any_source(&self) -> bool {
        self.is(ANY_SOURCE)
    }

    /// It has taken no message.
    pub fn forget_lengths(&mut self) {
        (self.len, self.message_len) = (0, 0);
    }

    /// Makes a receive from any peer wait again, as if it had never matched.
    pub fn unmatch(&mut self) {
        debug_assert!(self.is(ANY_SOURCE) && !self.is(HELD));
        // One client's bytes must not lie beyond the end of another's message. The cursor does not
        // bound them, since a device may have written some before its lane broke.
        const ZEROS: [u8; 4096] = [0; 4096];
        for at in (0..self.len).step_by(ZEROS.len()) {
            (self.request.memory).write(at, &ZEROS[..ZEROS.len().min(self.len - at)]);
        }
        self.enter(State::Posted);
        (self.marks, self.error) = (0, None);
        (self.request.peer, self.len) = (None, self.request.memory.len());
        self.request.flags &= !flag::DATA;
    }

    /// Has a queued or posted operation go to another handle of the same endpoint.
    pub fn redirect(&mut self, to: Peer) {
        if !self.is(ALIASED) {
            self.came_by(self.request.peer);
        }
        self.request.peer = Some(to);
    }

    pub fn came_by(&mut self, alias: Option<Peer>) {
        (self.marks, self.alias) = (self.marks | ALIASED, alias);
    }

    /// The handle that it was submitted to.
    pub fn addressee(&self) -> Option<Peer> {
        if self.is(ALIASED) {
            self.alias
        } else {
            self.request.peer
        }
    }

    /// Whether it takes the bytes of a message that has no receive, with no completion.
    pub fn is_bounce(&self) -> bool {
        self.kind() == Kind::Receive && self.request.has(flag::HIDDEN)
    }

    pub fn become_bounce(&mut self) {
        self.request.flags |= flag::HIDDEN;
    }

    /// Has a new bounce receive carry on where this receive is.
    pub fn hand_over(&mut self, bounce: &mut Op) {
        debug_assert!(self.is_matched() && !self.is_moving() && bounce.len == self.len);
        let mut copy = (bounce.request.memory.take().into_buffer()).expect("it is a buffer");
        self.request.memory.read(0, &mut copy[..self.reach()]);
        (bounce.request.memory, bounce.state) = (copy.into(), self.state);
        (bounce.cursor, bounce.transfer) = (self.cursor, self.transfer);
        bounce.message_len = self.message_len;
        // The wire knows what it holds by the old id.
        (bounce.marks, self.marks) = (
            self.marks & !HELD,
            self.marks & (HELD | ANY_SOURCE | ANY_ORDER),
        );
    }

    pub fn collect(&mut self, bounce: OpId) {
        self.enter(State::Collecting);
        self.transfer = bounce.0;
    }

    /// The bounce receive that it waits for.
    pub fn collects(&self) -> Option<OpId> {
        (self.state == State::Collecting).then_some(OpId(self.transfer))
    }
}

/// A buffer for many messages.
impl Op {
    pub fn begin_pieces(&mut self) {
        (self.cursor, self.family) = (0, 0);
    }

    /// Sets room aside for a message, unless it should go to the next buffer. Returns its receive.
    pub fn cut_piece(&mut self, len: usize) -> Option<Operation> {
        /// Even an empty piece takes as much, which bounds their number.
        const ALIGNMENT: usize = 8;
        let (offset, size) = (self.cursor, self.request.memory.len());
        if offset > 0 && len > size - offset {
            return None;
        }
        let len = len.min(size - offset);
        self.cursor = (offset + len.max(1)).next_multiple_of(ALIGNMENT).min(size);
        self.family += 1;
        Some(Operation {
            context: self.request.context,
            mask: offset as u64,
            counter: self.request.counter,
            flags: flag::BORROWED | self.request.flags & (flag::SILENT | flag::UNTAGGED),
            ..Operation::new(Kind::Piece, None, 0, self.request.memory.part(offset, len))
        })
    }

    pub fn is_too_full(&self) -> bool {
        ((self.request.memory.len() - self.cursor) as u64) < self.request.data.max(1)
    }

    pub fn has_pieces(&self) -> bool {
        self.family > 0
    }

    /// For a piece, the slot of its buffer.
    pub fn parent(&self) -> Option<u32> {
        (self.kind() == Kind::Piece).then_some(self.family)
    }

    pub fn piece_ended(&mut self) {
        self.family -= 1;
    }

    /// Readies its completion, if it takes no more and its last piece has ended.
    pub fn sum_up_pieces(&mut self) -> bool {
        let is_over = self.state == State::Exhausted && self.family == 0;
        if is_over {
            // The pieces were counted; the buffer itself is not one more.
            (self.request.counter, self.len, self.message_len) = (None, self.cursor, 0);
        }
        is_over
    }
}
