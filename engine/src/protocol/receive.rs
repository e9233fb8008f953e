//! Where messages meet receives: posting, peeking, and delivery.

use super::Core;
use super::arrivals::{Arrival, Body};
use super::frame::{Envelope, Outcome, Violation};
use super::link::{AfterPayload, Credit};
use super::matching::Pattern;
use super::ops::{Op, State, mark};
use super::peers::Standing;
use crate::operation::flag;
use crate::wire::{Rkey, Wire};
use crate::{Buffer, Error, Kind, OpId, Operation, Peer};

/// Pieces start at multiples of this, and even an empty one takes as much, which bounds them.
const PIECE_ALIGNMENT: usize = 8;

/// A message whose data is with its sender.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub id: u64,
    pub len: usize,
    /// How many of its first bytes come next on the link.
    pub head: usize,
    pub loan: Option<Rkey>,
    pub confirm: bool,
}

impl Operation {
    #[inline(always)]
    pub(super) fn space(&self) -> usize {
        usize::from(self.has(flag::UNTAGGED))
    }

    #[inline(always)]
    pub(super) fn pattern(&self) -> Pattern {
        Pattern::new(self.peer.map(|peer| peer.index), self.tag, self.mask)
    }
}

impl Op {
    /// Records in a receive which message it has met.
    #[inline(always)]
    pub(super) fn describe(&mut self, source: Peer, envelope: Envelope, len: usize) {
        (self.request.peer, self.request.tag, self.message_len) = (Some(source), envelope.tag, len);
        if let Some(data) = envelope.data {
            self.request.data = data;
            self.request.flags |= flag::DATA;
        }
    }
}

impl Core {
    /// Moves the fresh receives to the matching queue. Returns whether there were any.
    pub(super) fn queue_fresh(&mut self) -> bool {
        let mut any = false;
        while let Some(slot) = self.ops.pop_fresh() {
            self.posted[0].push(slot, self.ops[slot].request.pattern());
            any = true;
        }
        any
    }

    fn post(&mut self, operation: Operation) -> OpId {
        self.queue_fresh();
        let (space, pattern) = (operation.space(), operation.pattern());
        let id = self.ops.insert(operation, State::Posted);
        self.posted[space].push(id.slot(), pattern);
        id
    }

    /// A receive from one peer must end if that peer is dead, and only a link can tell.
    pub(super) fn admit_receive(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        operation: &Operation,
        may_dial: bool,
    ) -> Result<(), Error> {
        let pattern = Pattern::new(Some(index), operation.tag, operation.mask);
        let unexpected = &mut self.arrivals.queues[operation.space()];
        if self.peers[index].link.id.is_some() || unexpected.find(pattern).is_some() {
            return Ok(());
        }
        self.await_link(wire, index, may_dial)
    }

    /// A buffer for many messages may have been admitted for those that it has now taken.
    pub(super) fn readmit(&mut self, wire: &mut impl Wire, id: OpId, may_dial: bool) {
        let op = self.ops.pending(id).filter(|op| op.state == State::Posted);
        if let Some(peer) = op.and_then(|op| op.request.peer)
            && self.peers[peer.index].link.id.is_none()
            && let Err(error) = self.await_link(wire, peer.index, may_dial)
        {
            self.unpost(id.slot(), error);
        }
    }

    fn await_link(&mut self, wire: &mut impl Wire, index: u32, dials: bool) -> Result<(), Error> {
        let peer = &self.peers[index];
        match (peer.standing, dials) {
            (Standing::Closed, false) if self.awaits_successors && peer.is_named() => {}
            (Standing::Closed, _) if !dials || peer.has_left() => return Err(Error::PeerClosed),
            (Standing::Down(cause), false) => return Err(Error::PeerDown(cause)),
            (Standing::Down(_), true) => self.dial_now(wire, index),
            (_, true) => self.dial_later(wire, index),
            (_, false) => {}
        }
        Ok(())
    }

    pub(super) fn receive(&mut self, operation: Operation) -> OpId {
        if operation.has(flag::CLAIM) {
            let arrival = self
                .arrivals
                .claimed(operation.tag)
                .expect("admission checked the claim");
            let id = self.ops.insert(operation, State::Posted);
            self.deliver_arrival(id.slot(), arrival);
            return id;
        }
        let id = self.post(operation);
        let progress = &mut self.ops[id.slot()].progress;
        (progress.cursor, progress.family) = (0, 0);
        self.match_posted(id);
        id
    }

    /// Gives a posted receive the unexpected messages that it accepts.
    pub(super) fn match_posted(&mut self, id: OpId) {
        while self.ops.is(id, State::Posted)
            && let request = &self.ops[id.slot()].request
            && let space = request.space()
            && let Some(arrival) = self.arrivals.queues[space].find(request.pattern())
        {
            if let Some((source, place)) = self.take_gap(arrival) {
                self.fail_for_gap(id.slot(), source, place);
            } else if let Some(slot) =
                self.take_posted(space, id.slot(), self.arrivals[arrival].len)
            {
                self.deliver_arrival(slot, arrival);
            }
        }
    }

    pub(super) fn peek(&mut self, operation: Operation) -> OpId {
        let found = self.arrivals.queues[operation.space()].find(operation.pattern());
        let standing = operation.peer.map(|peer| self.peers[peer.index].standing);
        if found.is_none() {
            self.last_miss = Some(operation.peer);
        }
        let id = self.ops.insert(operation, State::Posted);
        match (found, standing) {
            (Some(slot), _) if let Some((source, place)) = self.take_gap(slot) => {
                let op = &mut self.ops[id.slot()];
                (op.request.peer, op.place) = (Some(self.peers[source].handle), place);
                op.error = Some(Error::MessagesLost);
            }
            (Some(slot), _) => {
                let Arrival {
                    source,
                    envelope,
                    len,
                    ..
                } = self.arrivals[slot];
                self.describe(id.slot(), source, envelope, len);
                let op = &mut self.ops[id.slot()];
                op.error = None;
                if op.request.has(flag::CLAIM) {
                    op.request.mask = self.arrivals.claim(slot);
                    self.note_taken(source, envelope);
                }
            }
            (None, Some(Standing::Down(cause))) => {
                self.ops[id.slot()].error = Some(Error::PeerDown(cause))
            }
            (None, _) => self.ops[id.slot()].error = Some(Error::NoMessage),
        }
        self.complete(id.slot());
        id
    }

    /// The receive that takes a message of `len` bytes, out of the queue.
    #[inline(always)]
    pub(super) fn find_receive(
        &mut self,
        source: u32,
        envelope: Envelope,
        len: usize,
    ) -> Option<u32> {
        let space = usize::from(envelope.untagged);
        loop {
            if let Some(slot) = self.posted[space].find(source, envelope.tag) {
                if let Some(slot) = self.take_posted(space, slot, len) {
                    self.ops[slot].place = self.peers[source].traffic.messages_received;
                    self.note_taken(source, envelope);
                    return Some(slot);
                }
            } else if envelope.untagged || !self.queue_fresh() {
                return None;
            }
        }
    }

    /// `None` if it was a buffer for many messages, too full for this one.
    #[inline(always)]
    fn take_posted(&mut self, space: usize, slot: u32, len: usize) -> Option<u32> {
        if self.ops[slot].request.kind == Kind::ReceiveMany {
            return self.cut_piece(slot, len);
        }
        self.posted[space].remove(slot);
        Some(slot)
    }

    #[cold]
    fn cut_piece(&mut self, slot: u32, len: usize) -> Option<u32> {
        let buffer = &mut self.ops[slot];
        let (offset, size) = (buffer.progress.cursor, buffer.request.memory.len());
        if offset > 0 && len > size - offset {
            self.exhaust(slot);
            return None;
        }
        let len = len.min(size - offset);
        let mut piece = Operation::new(
            Kind::Piece,
            None,
            0,
            buffer.request.memory.part(offset, len),
        );
        (piece.context, piece.mask, piece.counter) = (
            buffer.request.context,
            offset as u64,
            buffer.request.counter,
        );
        piece.flags = flag::BORROWED | buffer.request.flags & (flag::SILENT | flag::UNTAGGED);
        buffer.progress.cursor = (offset + len.max(1))
            .next_multiple_of(PIECE_ALIGNMENT)
            .min(size);
        buffer.progress.family += 1;
        if ((size - buffer.progress.cursor) as u64) < buffer.request.data.max(1) {
            self.exhaust(slot);
        }
        let piece = self.ops.insert(piece, State::Posted).slot();
        self.ops[piece].progress.family = slot;
        Some(piece)
    }

    /// Stops a buffer from taking messages. It ends after its last piece.
    pub(super) fn exhaust(&mut self, slot: u32) {
        let op = &mut self.ops[slot];
        self.posted[op.request.space()].remove(slot);
        op.state = State::Exhausted;
        op.progress.family += 1;
        self.piece_ended(slot);
    }

    pub(super) fn piece_ended(&mut self, slot: u32) {
        let op = &mut self.ops[slot];
        op.progress.family -= 1;
        if op.state == State::Exhausted && op.progress.family == 0 {
            // The pieces were counted; the buffer itself is not one more.
            op.request.counter = None;
            (op.len, op.message_len) = (op.progress.cursor, 0);
            self.complete(slot);
        }
    }

    pub(super) fn describe(&mut self, slot: u32, source: u32, envelope: Envelope, len: usize) {
        let op = &mut self.ops[slot];
        let request = &op.request;
        if request.peer.is_none() && request.kind == Kind::Receive && !request.has(flag::CLAIM) {
            op.marks |= mark::ANY_SOURCE;
        }
        op.describe(self.peers[source].handle, envelope, len);
        // A receive for a claim learns its space only now.
        op.request.flags &= !flag::UNTAGGED;
        op.request.flags |= u16::from(envelope.untagged) * flag::UNTAGGED;
        if len <= op.len {
            op.len = len;
        } else if op.request.kind != Kind::Discard {
            op.error = Some(Error::Truncated);
        }
    }

    pub(super) fn deliver(&mut self, slot: u32, source: u32, envelope: Envelope, payload: &[u8]) {
        self.describe(slot, source, envelope, payload.len());
        let op = &mut self.ops[slot];
        op.request.memory.write(0, &payload[..op.len]);
        self.complete(slot);
    }

    pub(super) fn deliver_arrival(&mut self, slot: u32, arrival: u32) {
        let Arrival {
            source,
            envelope,
            len,
            body,
            id,
            place,
            ..
        } = self.take_arrival(arrival);
        self.ops[slot].place = place;
        match (body, id) {
            (Body::Eager(payload), id) => {
                self.deliver(slot, source, envelope, &payload);
                self.spare.give(payload);
                if let Some(id) = id {
                    self.answer(source, id, Outcome::Done);
                }
            }
            (Body::Offer { loan, confirm }, Some(id)) => {
                self.describe(slot, source, envelope, len);
                self.fetch_offer(
                    slot,
                    Offer {
                        id,
                        len,
                        head: 0,
                        loan,
                        confirm,
                    },
                );
            }
            (Body::Kept(copy), _) => {
                self.describe(slot, source, envelope, len);
                self.deliver_kept(slot, copy);
            }
            (Body::Arriving { keeper, .. }, _) => {
                self.heirs.remove(&keeper);
                self.describe(slot, source, envelope, len);
                self.collect(slot, keeper);
            }
            (body, _) => {
                self.describe(slot, source, envelope, len);
                let lost = if let Body::Lost(error) = body {
                    error
                } else {
                    Error::Withdrawn
                };
                let discarded = self.ops[slot].request.kind == Kind::Discard;
                self.finish(slot, if discarded { Ok(()) } else { Err(lost) }, None);
            }
        }
        self.read_ahead(source);
    }

    /// Starts moving the data of a matched offer. Returns whether the receive takes its head.
    fn fetch_offer(&mut self, slot: u32, offer: Offer) -> bool {
        let marks = if offer.confirm { mark::CONFIRM } else { 0 };
        self.join_transfer(slot, offer.id, State::Receiving, marks);
        self.watch(slot);
        let len = self.ops[slot].len;
        // A lender waits for the end of a transfer, so some bytes must be left for one.
        let fits = offer.head + usize::from(offer.loan.is_some()) <= len;
        let head = if fits { offer.head } else { 0 };
        match offer.loan {
            _ if len == 0 => self.finish(slot, Ok(()), Some(Outcome::Done)),
            Some(loan) if head > 0 => {
                let link = &mut self.peers[self.ops[slot].peer()].link;
                link.after_payload = Some(AfterPayload::Borrow(self.ops.id(slot), loan));
            }
            Some(loan) => self.borrow(slot, loan),
            None => self.ask(slot, head),
        }
        head > 0
    }

    pub(super) fn on_message(
        &mut self,
        source: u32,
        envelope: Envelope,
        id: Option<u64>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        self.peers[source].count_arrivals(Credit::one(payload.len()));
        let Some(slot) = self.find_receive(source, envelope, payload.len()) else {
            let copy = self.spare.copy_of(payload);
            return self.keep_message(source, envelope, id, copy);
        };
        self.deliver(slot, source, envelope, payload);
        self.owe_credit(source, payload.len());
        if let Some(id) = id {
            self.answer(source, id, Outcome::Done);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn keep_message(
        &mut self,
        source: u32,
        envelope: Envelope,
        id: Option<u64>,
        copy: Buffer,
    ) -> Result<(), Violation> {
        if self.closing {
            id.inspect(|&id| self.answer(source, id, Outcome::Closed));
            self.owe_credit(source, copy.len());
            self.spare.give(copy);
            return Ok(());
        }
        self.keep(Arrival {
            source,
            envelope,
            len: copy.len(),
            body: Body::Eager(copy),
            id,
            claimed: false,
            number: self.peers[source].link.arrived.last(),
            place: self.peers[source].traffic.messages_received,
        })
    }

    pub(super) fn on_offer(
        &mut self,
        source: u32,
        envelope: Envelope,
        offer: Offer,
    ) -> Result<(), Violation> {
        let Offer {
            id,
            len,
            head,
            loan,
            confirm,
        } = offer;
        self.peers[source].count_arrivals(Credit::one(len));
        self.advance_payload(source, OpId::OVER, head, 0);
        match self.find_receive(source, envelope, len) {
            Some(slot) => {
                self.describe(slot, source, envelope, len);
                if self.fetch_offer(slot, offer) {
                    self.advance_payload(source, self.ops.id(slot), head, 0);
                }
            }
            None if self.closing => self.answer(source, id, Outcome::Closed),
            None => {
                // Where credit is elastic, small messages wait for it instead.
                if !self.setup.elastic {
                    self.peers[source].link.note_offer(offer);
                }
                let body = Body::Offer { loan, confirm };
                return self.keep(Arrival {
                    source,
                    envelope,
                    len,
                    body,
                    id: Some(id),
                    claimed: false,
                    number: self.peers[source].link.arrived.last(),
                    place: self.peers[source].traffic.messages_received,
                });
            }
        }
        self.owe_credit(source, 0);
        Ok(())
    }
}
