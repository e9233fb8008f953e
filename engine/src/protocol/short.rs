//! The short paths: a small send, a mapped put or get, a plain receive, and messages that come
//! in the order of their receives. Each does nothing unless it can do everything, and the general path follows.
//!
//! They are inlined, so that a caller who builds an operation in place pays for one kind only and
//! never stores it. Taking its address for any call would undo that, and so would a drop on
//! unwinding. Check a change here with `valgrind --tool=callgrind`.

use std::mem::ManuallyDrop;

use super::Core;
use super::finish::UNUSUAL;
use super::frame::{self, Frame};
use super::link::{Credit, Parsing};
use super::ops::State;
use super::transmit::emit_with;
use super::wire::Wire;
use crate::api::flag;
use crate::{Kind, Level, OpId, Operation, Rejected};

impl Core {
    #[inline(always)]
    pub fn submit(&mut self, wire: &mut impl Wire, operation: Operation) -> Result<OpId, Rejected> {
        let mut operation = ManuallyDrop::new(operation);
        if self.ops.has_room() {
            let ended = match operation.kind {
                Kind::Send => self.send_at_once(wire, &operation),
                Kind::Put | Kind::Get => self.access_at_once(&mut operation),
                Kind::Receive if self.can_post_at_once(&operation) => {
                    return Ok(self.ops.insert_fresh(ManuallyDrop::into_inner(operation)));
                }
                _ => false,
            };
            if ended {
                return Ok(self.ended_at_once(ManuallyDrop::into_inner(operation)));
            }
        }
        std::hint::cold_path();
        // A copy field by field is what keeps the original in registers.
        let operation = ManuallyDrop::into_inner(operation);
        self.submit_slowly(wire, Operation { ..operation })
    }

    #[inline(always)]
    fn send_at_once(&mut self, wire: &mut impl Wire, operation: &Operation) -> bool {
        let Some(peer) = operation.peer.and_then(|peer| self.peers.get_mut(peer)) else {
            return false;
        };
        let (link, len) = (&mut peer.link, operation.memory.len());
        let Some(id) = link.express else { return false };
        let fits =
            len <= link.limits.eager && len as u64 <= link.credit.bytes && link.credit.headers > 0;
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
        link.credit.headers -= 1;
        link.credit.bytes -= len as u64;
        peer.traffic.messages_sent += 1;
        peer.traffic.bytes_sent += len as u64;
        true
    }

    #[inline(always)]
    fn access_at_once(&mut self, operation: &mut Operation) -> bool {
        let Some(peer) = operation.peer.and_then(|peer| self.peers.get_mut(peer)) else {
            return false;
        };
        operation.has(flag::MAPPABLE)
            && peer.link.express.is_some()
            && peer.access_mapped(operation)
    }

    #[inline(always)]
    fn ended_at_once(&mut self, operation: Operation) -> OpId {
        if operation.flags & (flag::SILENT | flag::COUNTED) == flag::SILENT {
            drop(operation.memory.into_buffer());
            return OpId::OVER;
        }
        if !operation.has(UNUSUAL) {
            return self.ops.insert_done(operation);
        }
        let id = self.ops.insert(operation, State::Queued);
        self.complete(id.slot());
        id
    }

    #[inline(always)]
    fn can_post_at_once(&self, operation: &Operation) -> bool {
        let linked = match operation.peer {
            Some(peer) => self
                .peers
                .get(peer)
                .is_some_and(|peer| peer.link.express.is_some()),
            None => !self.closing,
        };
        linked
            && !operation.has(UNUSUAL | flag::CLAIM | flag::UNTAGGED)
            && self.arrivals.queues[0].is_empty()
    }

    /// Delivers the whole messages at the start of `bytes`, for as long as each is for the oldest
    /// fresh receive. Returns what follows them.
    #[inline(always)]
    pub(super) fn deliver_at_once<'a>(&mut self, index: u32, mut bytes: &'a [u8]) -> &'a [u8] {
        let (peer, older) = (&mut self.peers[index], &mut self.posted[0]);
        if !matches!(peer.link.parsing, Parsing::Boundary) {
            return bytes;
        }
        let (source, mut delivered) = (peer.handle, Credit::default());
        self.ops.complete_fresh(
            #[inline(always)]
            |op| {
                let Some((envelope, payload, rest)) = frame::plain_message(bytes) else {
                    return false;
                };
                if !op.request.accepts(source, envelope.tag)
                    || payload.len() > op.request.memory.len()
                    || !older.is_empty() && older.has_match(index, envelope.tag)
                {
                    return false;
                }
                op.len = payload.len();
                op.describe(source, envelope, payload.len());
                op.request.memory.write(0, payload);
                delivered.headers += 1;
                delivered.bytes += payload.len() as u64;
                bytes = rest;
                true
            },
        );
        if delivered.headers > 0 && peer.count_delivered(delivered) {
            self.status_due(index);
        }
        bytes
    }
}
