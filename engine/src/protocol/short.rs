//! The short paths: a small send or put, a mapped get, a plain receive, messages that come in the
//! order of their receives or before any, and puts into one region. Each does nothing unless it can
//! do everything, and the general path follows.
//!
//! They are inlined, so that a caller who builds an operation in place pays for one kind only and
//! never stores it. Taking its address for any call would undo that, and so would a drop on
//! unwinding. Check a change here with `valgrind --tool=callgrind`.

use std::mem::ManuallyDrop;

use super::Core;
use super::finish::UNUSUAL;
use super::frame::{self, Frame, Place, Violation};
use super::link::{Credit, Parsing};
use super::ops::{Ops, State};
use super::peers::PeerState;
use super::transmit::emit_with;
use crate::operation::flag;
use crate::wire::Wire;
use crate::{
    Filter, Kind, Level, Memory, MessageId, OpId, Operation, Peer, Rejected, Rights, Tag, Transport,
};

/// How an operation ended at once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ended {
    /// As a frame, which the wire may be holding back.
    Emitted,
    /// In a region that is mapped here.
    InPlace,
}

impl Core {
    #[inline(always)]
    pub fn submit(&mut self, wire: &mut impl Wire, operation: Operation) -> Result<OpId, Rejected> {
        let mut operation = ManuallyDrop::new(operation);
        if self.ops.has_room() && self.check_options(&operation).is_ok() {
            let ended = match operation.kind {
                Kind::Send => self
                    .send_at_once(wire, &mut operation)
                    .then_some(Ended::Emitted),
                Kind::Put | Kind::Get => self.access_at_once(wire, &mut operation),
                Kind::Receive if self.can_post_at_once(&operation) => {
                    return Ok(self.ops.insert_fresh(ManuallyDrop::into_inner(operation)));
                }
                _ => None,
            };
            if let Some(how) = ended {
                return Ok(self.ended_at_once(ManuallyDrop::into_inner(operation), how));
            }
        }
        std::hint::cold_path();
        // A copy field by field is what keeps the original in registers.
        let operation = ManuallyDrop::into_inner(operation);
        self.submit_slowly(wire, Operation { ..operation })
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        wire: &mut impl Wire,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        raw: Memory,
    ) -> Option<MessageId> {
        let mut send = ManuallyDrop::new(Operation::send(peer, tag, raw));
        if let Some(data) = data {
            (send.data, send.flags) = (data, flag::DATA);
        }
        self.send_at_once(wire, &mut send);
        send.message_id()
    }

    #[inline(always)]
    pub fn try_post(
        &mut self,
        filter: Filter,
        memory: Memory,
        context: u64,
    ) -> Result<OpId, Memory> {
        let mut receive = ManuallyDrop::new(Operation::receive(filter.from, filter.tag, memory));
        (receive.mask, receive.context) = (filter.ignore, context);
        let posts = self.ops.has_room() && self.can_post_at_once(&receive);
        match (posts, ManuallyDrop::into_inner(receive)) {
            (true, receive) => Ok(self.ops.insert_fresh(receive)),
            (false, receive) => Err(receive.memory.out_of_sink()),
        }
    }

    #[inline(always)]
    fn send_at_once(&mut self, wire: &mut impl Wire, operation: &mut Operation) -> bool {
        let Some(peer) = operation.peer.and_then(|peer| self.peers.get_mut(peer)) else {
            return false;
        };
        let (link, len) = (&mut peer.link, operation.memory.len());
        let Some(id) = link.express else { return false };
        let fits =
            len <= link.limits.short && len as u64 <= link.credit.bytes && link.credit.headers > 0;
        let frame = Frame::Message {
            envelope: operation.envelope(),
            id: None,
            ack: false,
        };
        if !(operation.level == Level::Reusable
            && fits
            && emit_with(wire, id, frame, &operation.memory, 0, len))
        {
            return false;
        }
        operation.mask = link.sent.count(1);
        link.credit.headers -= 1;
        link.credit.bytes -= len as u64;
        peer.traffic.messages_sent += 1;
        peer.traffic.bytes_sent += len as u64;
        true
    }

    #[inline(always)]
    fn access_at_once(&mut self, wire: &mut impl Wire, operation: &mut Operation) -> Option<Ended> {
        let peer = self.peers.get_mut(operation.peer?)?;
        let (link, len) = (&mut peer.link, operation.memory.len());
        let id = link.express?;
        if operation.has(flag::MAPPABLE) && id.transport == Transport::Shm {
            return peer.access_mapped(operation).then_some(Ended::InPlace);
        }
        let frame = Frame::Put {
            place: Place {
                key: operation.tag,
                offset: operation.mask,
            },
            data: None,
            ack: false,
        };
        if !(operation.kind == Kind::Put
            && operation.level == Level::Reusable
            && !operation.has(flag::DATA)
            && len <= link.limits.copied
            && link.control.is_empty()
            && emit_with(wire, id, frame, &operation.memory, 0, len))
        {
            return None;
        }
        link.ledger.sent += 1;
        link.ledger.last_write = link.ledger.sent;
        peer.traffic.rma_started += 1;
        peer.traffic.rma_bytes += len as u64;
        Some(Ended::Emitted)
    }

    #[inline(always)]
    fn ended_at_once(&mut self, operation: Operation, how: Ended) -> OpId {
        if operation.flags & (flag::SILENT | flag::COUNTED) == flag::SILENT {
            drop(operation.memory.into_buffer());
            return OpId::OVER;
        }
        if !operation.has(UNUSUAL) {
            let id = self.ops.insert_done(operation);
            if how == Ended::Emitted {
                self.ops.note_unflushed(id.slot());
            }
            return id;
        }
        let id = self.ops.insert(operation, State::Queued);
        self.complete(id.slot());
        id
    }

    #[inline(always)]
    fn can_post_at_once(&mut self, operation: &Operation) -> bool {
        let linked = match operation.peer {
            Some(peer) => self
                .peers
                .get(peer)
                .is_some_and(|peer| peer.link.express.is_some()),
            None => !self.closing,
        };
        let unexpected = &mut self.arrivals.queues[0];
        linked
            && !operation.has(UNUSUAL | flag::CLAIM | flag::UNTAGGED)
            && (unexpected.is_empty() || unexpected.find(operation.pattern()).is_none())
    }

    /// Delivers the whole messages at the start of `bytes`, for as long as each is for the oldest
    /// fresh receive. Returns what follows them.
    #[inline(always)]
    pub(super) fn deliver_at_once<'a>(&mut self, index: u32, bytes: &'a [u8]) -> &'a [u8] {
        let (peer, older) = (&mut self.peers[index], &mut self.posted[0]);
        if !matches!(peer.link.parsing, Parsing::Boundary) || !self.watched.is_empty() {
            return bytes;
        }
        if !self.ops.has_fresh() {
            return bytes;
        }
        let (ops, mut delivered) = (&mut self.ops, Credit::default());
        let bytes = match older.is_empty() {
            true => fill_fresh(ops, peer, bytes, &mut delivered, |_| false),
            false => fill_fresh(ops, peer, bytes, &mut delivered, |tag| {
                older.has_match(index, tag)
            }),
        };
        if delivered.headers > 0 {
            peer.link.expects_data = false;
            peer.count_arrivals(delivered);
            if peer.owe_credit(delivered) {
                self.status_due(index);
            }
        }
        bytes
    }

    /// Keeps the whole messages at the start of `bytes`, while no receive is posted. Returns what
    /// follows them.
    #[inline(never)]
    pub(super) fn keep_at_once<'a>(
        &mut self,
        index: u32,
        mut bytes: &'a [u8],
    ) -> Result<&'a [u8], Violation> {
        while let Some((envelope, payload, rest)) = frame::plain_message(bytes) {
            self.peers[index].count_arrivals(Credit::one(payload.len()));
            let copy = self.spare.copy_of(payload);
            self.keep_message(index, envelope, None, copy)?;
            bytes = rest;
        }
        Ok(bytes)
    }

    /// Applies the whole puts at the start of `bytes` that one region allows, entering it only
    /// once. Returns what follows them, if there were any.
    pub(super) fn apply_at_once<'a>(
        &mut self,
        index: u32,
        mut bytes: &'a [u8],
    ) -> Option<&'a [u8]> {
        let key = frame::plain_put(bytes)?.0.key;
        let mut region = self.regions.enter_whole(key, Rights::WRITE)?;
        let (mut applied, mut asked) = (0, false);
        while let Some((place, ack, payload, rest)) = frame::plain_put(bytes)
            && place.key == key
            && place.offset.saturating_add(payload.len() as u64) <= region.len() as u64
        {
            region.write(place.offset as usize, payload);
            (applied, asked, bytes) = (applied + 1, asked | ack, rest);
        }
        let link = &mut self.peers[index].link;
        (link.applied, link.expects_data) = (link.applied + applied, false);
        if asked {
            self.status_due(index);
        }
        (applied > 0).then_some(bytes)
    }
}

/// The loop of [`Core::deliver_at_once`]. Inlined into a turn, it would run out of registers.
#[inline(never)]
fn fill_fresh<'a>(
    ops: &mut Ops,
    peer: &PeerState,
    mut bytes: &'a [u8],
    delivered: &mut Credit,
    mut is_for_an_older: impl FnMut(u64) -> bool,
) -> &'a [u8] {
    ops.complete_fresh(
        #[inline(always)]
        |op| {
            let Some((envelope, payload, rest)) = frame::plain_message(bytes) else {
                return false;
            };
            if !(op.request.pattern()).accepts(peer.handle.index, envelope.tag)
                || payload.len() > op.request.memory.len()
                || is_for_an_older(envelope.tag)
            {
                return false;
            }
            *delivered = Credit {
                headers: delivered.headers + 1,
                bytes: delivered.bytes + payload.len() as u64,
            };
            (op.len, op.place) = (
                payload.len(),
                peer.traffic.messages_received + delivered.headers,
            );
            op.describe(peer.handle, envelope, payload.len());
            bytes = rest;
            op.request.memory.write(0, payload);
            true
        },
    );
    bytes
}
