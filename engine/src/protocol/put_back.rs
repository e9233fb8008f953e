//! Returning a matched message to its place in the queue, so that stopping a receive loses nothing.
//!
//! Its sender may already have been told of success, so the bytes must go on arriving. A *keeper*,
//! which is a hidden receive, takes them into a copy. A receive that matches the message meanwhile
//! waits for the keeper, and collects the copy.

use super::Core;
use super::arrivals::{Arrival, Body};
use super::frame::Envelope;
use super::inspect::note;
use super::link::{AfterPayload, Inbound, Parsing};
use super::ops::{Op, State, mark};
use crate::operation::flag;
use crate::{Claim, Completion, Error, Fate, Kind, OpId, Operation};

/// What a keeper's bytes are for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Heir {
    /// An unexpected message, by its slot.
    Arrival(u32),
    Receive(OpId),
}

impl Op {
    /// Whether this is a user's receive that has met its message, and waits for the bytes.
    pub(super) fn is_matched(&self) -> bool {
        use State::{Collecting, Receiving, Transferring};
        matches!(self.request.kind, Kind::Receive | Kind::Piece)
            && matches!(self.state, Receiving | Transferring | Collecting)
            && !self.marked(mark::KEEPER)
    }

    /// Whether the wire is moving bytes straight into its memory, which needs nothing from the peer.
    pub(super) fn is_pulling(&self) -> bool {
        self.state == State::Transferring && self.marked(mark::HELD)
    }

    /// The message that it has met.
    fn arrival(&self, body: Body) -> Arrival {
        let envelope = self.request.envelope();
        Arrival::put_back(self.peer(), envelope, self.message_len, self.place, body)
    }
}

impl Arrival {
    /// It has matched once, so its sender waits for no answer and cannot recall it.
    pub(super) fn put_back(
        source: u32,
        envelope: Envelope,
        len: usize,
        place: u64,
        body: Body,
    ) -> Arrival {
        Arrival {
            source,
            envelope,
            len,
            body,
            id: None,
            claimed: false,
            number: 0,
            place,
        }
    }
}

impl Core {
    /// Takes its message from a receive that is not pulling. [`Core::rematch`] must follow.
    pub(super) fn put_back(&mut self, id: OpId) {
        let op = &self.ops[id.slot()];
        note!(self, PutBack(op.request.context, op.request.tag));
        let (len, keeper) = match op.state {
            State::Collecting => {
                let keeper = OpId(op.progress.transfer);
                (self.ops[keeper.slot()].len, keeper)
            }
            _ => (op.len, self.hand_to_keeper(id)),
        };
        self.requeue(self.ops[id.slot()].arrival(Body::Arriving { keeper, len }));
    }

    /// A hidden receive, with room for `len` bytes from a peer.
    pub(super) fn new_keeper(&mut self, index: u32, len: usize) -> OpId {
        let (peer, copy) = (self.peers[index].handle, self.spare.take(len));
        let request = Operation::receive(peer, crate::Tag(0), copy);
        let request = request.flagged(flag::HIDDEN | flag::COPIED);
        let id = self.ops.insert(request, State::Receiving);
        self.ops[id.slot()].marks = mark::KEEPER;
        id
    }

    /// Has a new keeper carry on where a receive is.
    fn hand_to_keeper(&mut self, id: OpId) -> OpId {
        let (index, len) = (self.ops[id.slot()].peer(), self.ops[id.slot()].len);
        let keeper = self.new_keeper(index, len);
        let [old, new] = self.ops.both(id.slot(), keeper.slot());
        let mut copy = (new.request.memory.take().into_buffer()).expect("it was made from one");
        let filled = old.progress.cursor;
        old.request.memory.read(0, &mut copy[..filled]);
        (new.request.memory, new.state, new.progress) = (copy.into(), old.state, old.progress);
        // The wire knows what it holds by the old id.
        new.marks |= old.marks & !mark::HELD;
        old.marks &= mark::HELD;

        let link = &mut self.peers[index].link;
        if new.marked(mark::ON_LINK) {
            (link.inbound).insert(new.progress.transfer, Inbound::Op(keeper));
        }
        let parsing = match &mut link.parsing {
            Parsing::Payload { op, .. } => Some(op),
            _ => None,
        };
        let borrowing = match &mut link.after_payload {
            Some(AfterPayload::Borrow(op, _)) => Some(op),
            _ => None,
        };
        let waiting = link.loans.iter_mut().map(|(op, _)| op);
        for op in waiting.chain(parsing).chain(borrowing) {
            *op = if *op == id { keeper } else { *op };
        }
        keeper
    }

    /// Has a receive wait for the keeper of the message that it has matched.
    pub(super) fn collect(&mut self, slot: u32, keeper: OpId) {
        if self.ops[slot].len == 0 {
            return self.finish(slot, Ok(()), None);
        }
        self.heirs.insert(keeper, Heir::Receive(self.ops.id(slot)));
        let op = &mut self.ops[slot];
        (op.state, op.progress.transfer) = (State::Collecting, keeper.0);
        self.watch(slot);
    }

    /// A keeper has ended, and the wire has let go of its memory.
    pub(super) fn keeper_ended(&mut self, slot: u32) {
        let heir = self.heirs.remove(&self.ops.id(slot));
        let op = &mut self.ops[slot];
        let failure = op.error.filter(|&error| error != Error::Truncated);
        let borrowed = op.marked(mark::BORROWER);
        let Some(heir) = heir else { return };
        self.parked |= !self.watched.is_empty();
        let copy = match failure {
            Some(error) => Err(error),
            None if op.request.has(flag::COPIED) => {
                Ok((op.request.memory.take().into_buffer()).expect("it was made from one"))
            }
            None => {
                let mut copy = self.spare.take(op.len);
                op.request.memory.read(0, &mut copy);
                Ok(copy)
            }
        };
        match (heir, copy) {
            (Heir::Arrival(slot), Ok(copy)) => self.arrivals[slot].body = Body::Kept(copy),
            // A revoked loan may be the first sign of a reset, which must not leave a silent gap.
            (Heir::Arrival(slot), Err(Error::Withdrawn)) if borrowed => {
                note!(self, Lost(self.arrivals[slot].envelope.tag));
                self.disown(slot, Error::Withdrawn)
            }
            (Heir::Arrival(slot), Err(error)) => {
                note!(self, Failed(self.arrivals[slot].envelope.tag));
                self.drop_arrival(slot, Some(error))
            }
            (Heir::Receive(id), Ok(copy)) => self.deliver_kept(id.slot(), copy),
            (Heir::Receive(id), Err(error)) => self.finish(id.slot(), Err(error), None),
        }
    }

    /// The copy is short if the first receive to match the message was.
    pub(super) fn deliver_kept(&mut self, slot: u32, copy: crate::Buffer) {
        let op = &mut self.ops[slot];
        if copy.len() < op.len {
            (op.len, op.error) = (copy.len(), Some(Error::Truncated));
        }
        op.request.memory.write(0, &copy[..op.len]);
        self.spare.give(copy);
        self.finish(slot, Ok(()), None);
    }

    /// For a receive that nobody waits for any more, and that can no longer be parted from its
    /// message: it becomes the keeper, and has no completion. Returns whether it was one.
    /// [`Core::rematch`] must follow.
    pub fn abandon(&mut self, id: OpId) -> bool {
        let keeps = |op: &&Op| {
            let whole = op.error.is_none_or(|error| error == Error::Truncated);
            op.request.kind == Kind::Receive
                && (op.is_pulling() || op.state == State::Releasing && whole)
        };
        let Some(len) = self.ops.pending(id).filter(keeps).map(|op| op.len) else {
            return false;
        };
        let op = &mut self.ops[id.slot()];
        op.marks |= mark::KEEPER;
        op.request.flags |= flag::HIDDEN;
        let arrival = op.arrival(Body::Arriving { keeper: id, len });
        self.requeue(arrival);
        true
    }

    /// Undoes a receive or a claim whose completion nobody has seen. `buffer` is the one that it
    /// filled, if that is at hand. [`Core::rematch`] must follow.
    pub fn give_back(&mut self, done: &Completion, buffer: Option<&[u8]>) {
        if let Some(claim) = done.claim {
            return self.unclaim(claim);
        }
        let source = done.peer.filter(|&peer| self.peers.get(peer).is_some());
        let Some(peer) = source else { return };
        let receives = matches!(done.kind, Kind::Receive | Kind::Piece);
        let bytes = (buffer.unwrap_or(&[])).get(done.offset..done.offset + done.len);
        let body = match done.result {
            Ok(()) | Err(Error::Truncated) if receives => match bytes {
                Some(bytes) => Body::Kept(self.spare.copy_of(bytes)),
                None => Body::Lost(Error::Cancelled(Fate::MayHaveTakenEffect)),
            },
            // It had matched, so it alone knew that this message was lost.
            Err(Error::PeerDown(_) | Error::LinkReset | Error::MessagesLost)
                if receives && done.message_len > 0 =>
            {
                Body::Lost(Error::MessagesLost)
            }
            Err(Error::MessagesLost) => return self.report_gap(peer.index, done.place),
            _ => return,
        };
        let envelope = Envelope {
            untagged: done.untagged,
            tag: done.tag.0,
            data: done.data,
        };
        let (len, place) = (done.message_len, done.place);
        self.requeue(Arrival::put_back(peer.index, envelope, len, place, body));
    }

    fn unclaim(&mut self, claim: Claim) {
        let Some(slot) = self.arrivals.claimed(claim.0) else {
            return;
        };
        self.arrivals.reveal(slot);
        self.put_back.push(slot);
    }

    fn requeue(&mut self, arrival: Arrival) {
        if self.closing {
            return self.drop_body(arrival.body);
        }
        let slot = self.hold_again(arrival);
        if let Body::Arriving { keeper, .. } = self.arrivals[slot].body {
            self.heirs.insert(keeper, Heir::Arrival(slot));
        }
        self.put_back.push(slot);
    }

    /// Gives a message its place in the queue, though its credit has gone back to the sender.
    pub(super) fn hold_again(&mut self, arrival: Arrival) -> u32 {
        self.peers[arrival.source].borrow_room(arrival.credit());
        let slot = self.arrivals.insert_claimed(arrival);
        self.arrivals.reveal(slot);
        self.parked |= !self.watched.is_empty();
        slot
    }

    /// Offers the messages that have been put back to the posted receives, in their order.
    pub fn rematch(&mut self) {
        let mut slots = std::mem::take(&mut self.put_back);
        slots.sort_by_key(|&slot| self.arrivals[slot].place);
        for slot in slots {
            let message = &self.arrivals[slot];
            if let Some(receive) = self.find_receive(message.source, message.envelope, message.len)
            {
                self.deliver_arrival(receive, slot);
            }
        }
    }
}
