//! Bounce receives: hidden receives that take a message's bytes into a buffer of the engine's.
//!
//! They serve two ends. A receive that is stopped puts its message back, whose sender may already
//! have been told of success, so its bytes must go on arriving. And a receiver reads small rendezvous
//! messages ahead, so that a stream that is short of credit does not pay a round trip for each.
//!
//! A receive that matches such a message meanwhile waits for the bounce receive, and collects its copy.

use super::Tagged;
use super::arrive::deliver;
use super::messages::Body;
use crate::operation::flag;
use crate::protocol::context::Context;
use crate::protocol::frame::Envelope;
use crate::protocol::inspect::note;
use crate::protocol::operations::{Match, Op, State};
use crate::protocol::session::{Credit, Inbound, SessionId};
use crate::protocol::{rails, rendezvous};
use crate::{Completion, Error, Fate, Kind, OpId, Operation, Tag};

/// What a bounce receive's bytes are for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Heir {
    /// An unexpected message, by its slot.
    Message(u32),
    Receive(OpId),
}

fn new_bounce(cx: &mut Context, source: SessionId, len: usize) -> OpId {
    let receive = Operation::receive(cx.sessions[source].handle(), Tag(0), cx.spare.take(len));
    (cx.ops).insert(
        receive.flagged(flag::HIDDEN | flag::COPIED),
        State::Receiving,
    )
}

/// Has a new bounce receive carry on where a receive is.
fn hand_over(cx: &mut Context, id: OpId) -> OpId {
    let (source, len) = (cx.ops[id].session(), cx.ops[id].len());
    let bounce = new_bounce(cx, source, len);
    let [old, new] = cx.ops.both(id, bounce);
    old.hand_over(new);
    let session = &mut cx.sessions[source];
    new.transfer()
        .inspect(|it| session.transfers.replace(id, bounce, it.id));
    for path in Vec::from_iter(rails::paths(cx, source)) {
        if let Some(lane) = cx.reader_mut(path) {
            lane.replace(id, bounce);
        }
    }
    bounce
}

impl Tagged {
    /// Takes its message from a receive whose bytes the wire is not moving. [`Tagged::rematch`]
    /// must follow.
    pub fn put_back(&mut self, cx: &mut Context, id: OpId) {
        let message = cx.ops[id].matched();
        note!(
            cx,
            PutBack(cx.ops[id].request().context, message.envelope.tag)
        );
        let bounce = cx.ops[id].collects().unwrap_or_else(|| hand_over(cx, id));
        let len = cx.ops[bounce].len();
        self.requeue(cx, message, Body::Arriving { bounce, len });
    }

    /// For a receive that nobody waits for any more, and that can no longer be parted from its
    /// message: it becomes the bounce receive, and has no completion. Returns whether it was one.
    /// [`Tagged::rematch`] must follow.
    pub fn abandon(&mut self, cx: &mut Context, id: OpId) -> bool {
        let is_bound = |op: &&Op| {
            let has_all = op.state() == State::Releasing && op.failure().is_none();
            op.kind() == Kind::Receive && !op.is_bounce() && (op.is_moving() || has_all)
        };
        let Some((message, len)) =
            (cx.ops.pending(id).filter(is_bound)).map(|op| (op.matched(), op.len()))
        else {
            return false;
        };
        cx.ops[id].become_bounce();
        self.requeue(cx, message, Body::Arriving { bounce: id, len });
        true
    }

    /// Undoes a receive or a claim whose completion nobody has seen. `buffer` is the one that it
    /// filled, if that is at hand. [`Tagged::rematch`] must follow.
    pub fn give_back(&mut self, cx: &mut Context, done: &Completion, buffer: Option<&[u8]>) {
        if let Some(slot) = done.claim.and_then(|claim| self.messages.claimed(claim)) {
            self.messages.reveal(slot);
            return self.put_back.push(slot);
        }
        let Some(source) = done.peer.filter(|&peer| cx.sessions.get(peer).is_some()) else {
            return;
        };
        let receives = matches!(done.kind, Kind::Receive | Kind::Piece);
        let bytes = buffer
            .unwrap_or(&[])
            .get(done.offset..done.offset + done.len);
        let body = match done.result {
            Ok(()) | Err(Error::Truncated) if receives => match bytes {
                Some(bytes) => Body::Here(cx.spare.copy_of(bytes)),
                None => Body::Lost(Error::Cancelled(Fate::MayHaveTakenEffect)),
            },
            // It had matched, so it alone knew that this message was lost.
            Err(Error::PeerDown(_) | Error::LinkReset | Error::MessagesLost)
                if receives && done.message_len > 0 =>
            {
                Body::Lost(Error::MessagesLost)
            }
            Err(Error::MessagesLost) => return self.report_gap(cx, source.index, done.sequence),
            _ => return,
        };
        let envelope = Envelope {
            space: done.space,
            tag: done.tag.0,
            data: done.data,
        };
        let (len, sequence) = (done.message_len, done.sequence);
        self.requeue(
            cx,
            Match {
                source,
                envelope,
                len,
                sequence,
            },
            body,
        );
    }

    fn requeue(&mut self, cx: &mut Context, message: Match, body: Body) {
        if cx.is_closing() {
            return self.drop_body(cx, body);
        }
        let slot = self.keep_unpaid(cx, message, body);
        if let Body::Arriving { bounce, .. } = self.messages[slot].body {
            self.heirs.insert(bounce, Heir::Message(slot));
        }
        self.put_back.push(slot);
    }

    /// Offers the messages that have been put back to the posted receives, in their order.
    #[inline]
    pub fn rematch(&mut self, cx: &mut Context) {
        if !self.put_back.is_empty() {
            self.rematch_all(cx);
        }
    }

    #[cold]
    fn rematch_all(&mut self, cx: &mut Context) {
        let mut slots = std::mem::take(&mut self.put_back);
        slots.sort_by_key(|&slot| self.messages[slot].sequence);
        for slot in slots {
            let message = &self.messages[slot];
            if let Some(receive) =
                self.find_receive(cx, message.source, message.envelope, message.len)
            {
                self.deliver_unexpected(cx, receive, slot);
            }
        }
    }

    /// Has a receive wait for the bounce receive of the message that it has met.
    pub(super) fn collect(&mut self, cx: &mut Context, receive: OpId, bounce: OpId) {
        if cx.ops[receive].len() == 0 {
            self.heirs.remove(&bounce);
            return cx.complete(receive);
        }
        self.heirs.insert(bounce, Heir::Receive(receive));
        cx.ops[receive].collect(bounce);
        self.watch(cx, receive);
    }

    /// Whether this is a bounce receive for a message in the queue.
    pub fn fills_a_message(&self, id: OpId) -> bool {
        matches!(self.heirs.get(&id), Some(Heir::Message(_)))
    }

    /// Passes on the bytes of the bounce receives that have ended.
    #[inline(always)]
    pub fn settle(&mut self, cx: &mut Context) {
        while let Some(bounce) = cx.next_ended_bounce() {
            self.pass_on(cx, bounce);
        }
    }

    #[inline(never)]
    fn pass_on(&mut self, cx: &mut Context, bounce: OpId) {
        let op = &mut cx.ops[bounce];
        let (len, has_imported, heir) = (op.len(), op.has_imported(), self.heirs.remove(&bounce));
        let copy = heir
            .map(|_| op.failure().map_or(Ok(()), Err))
            .map(|result| {
                let request = op.request_mut();
                result.map(|()| match request.has(flag::COPIED) {
                    true => request.memory.take().into_buffer().expect("it is a buffer"),
                    false => {
                        let mut copy = cx.spare.take(len);
                        request.memory.read(0, &mut copy);
                        copy
                    }
                })
            });
        cx.report(bounce);
        let Some((heir, copy)) = heir.zip(copy) else {
            return;
        };
        self.note_rival(cx);
        match (heir, copy) {
            (Heir::Message(slot), Ok(copy)) => self.messages[slot].body = Body::Here(copy),
            // A revoked rkey may be the first sign of a reset, which must not leave a silent gap.
            (Heir::Message(slot), Err(Error::Withdrawn)) if has_imported => {
                note!(cx, Lost(self.messages[slot].envelope.tag));
                self.disown(cx, slot, Error::Withdrawn)
            }
            (Heir::Message(slot), Err(error)) => {
                note!(cx, Failed(self.messages[slot].envelope.tag));
                self.give_up(cx, slot, error)
            }
            (Heir::Receive(receive), Ok(copy)) => {
                deliver(cx, receive, &copy);
                cx.spare.give(copy);
            }
            (Heir::Receive(receive), Err(error)) => cx.finish(receive, Err(error), None),
        }
    }

    /// One of a peer's unexpected messages has been received, so the next are likely to be too.
    #[inline]
    pub(super) fn read_ahead(&mut self, cx: &mut Context, source: SessionId) {
        while let Some(id) = cx.sessions[source].transfers.oldest_small() {
            if let Some(Inbound::Unexpected(slot)) = cx.sessions[source].transfers.inbound(id)
                && let Body::Rendezvous {
                    rkey: None,
                    confirm: false,
                } = self.messages[slot].body
                && !self.messages.is_claimed(slot)
                && !self.fetch_ahead(cx, slot, id)
            {
                return;
            }
            cx.sessions[source].transfers.pass_small();
        }
    }

    /// False if it must wait for room.
    fn fetch_ahead(&mut self, cx: &mut Context, slot: u32, id: u64) -> bool {
        let message = &mut self.messages[slot];
        let (source, len) = (message.source, message.len);
        if len == 0 || len as u64 > cx.setup.unexpected.bytes {
            return true;
        }
        let credit = &mut cx.sessions[source].receive_credit;
        // The user's own operations must still find room.
        if !credit.may_owe(len) || 2 * cx.ops.live() >= cx.setup.queue_depth {
            return false;
        }
        credit.hold_unpaid(Credit::bytes(len));
        note!(cx, ReadAhead(message.envelope.tag));
        let bounce = new_bounce(cx, source, len);
        rendezvous::respond(cx, bounce, id, State::Receiving, false);
        rendezvous::send_cts(cx, bounce, 0);
        self.heirs.insert(bounce, Heir::Message(slot));
        (message.id, message.body) = (None, Body::Arriving { bounce, len });
        true
    }
}
