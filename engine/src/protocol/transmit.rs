//! Putting a link's parked work on the wire: replies, then new operations, then data.

use super::Core;
use super::frame::{Frame, MAX_HEADER};
use super::link::{Credit, Link};
use super::ops::{State, mark};
use super::overdraft::longest_unmatched;
use crate::operation::flag;
use crate::wire::{Direction, LaneId, Limits, Wire};
use crate::{Kind, Level, Memory, OpId, Operation};

/// Emits a frame that has no payload.
pub(super) fn emit(wire: &mut impl Wire, link: LaneId, frame: Frame) -> bool {
    wire.emit(link, frame.header_len(), |out, _| {
        frame.write(0, out);
    })
}

/// Emits a frame with a copy of `len` bytes of `memory`.
#[inline(always)]
pub(super) fn emit_with(
    wire: &mut impl Wire,
    link: LaneId,
    frame: Frame,
    memory: &Memory,
    offset: usize,
    len: usize,
) -> bool {
    wire.emit(
        link,
        frame.header_len() + len,
        #[inline(always)]
        move |out, stores| memory.read_for_peer(offset, frame.write(len, out), stores),
    )
}

/// Likewise with the first `len` bytes, where the peer should not wait for the last of them.
pub(super) fn emit_in_parts(
    wire: &mut impl Wire,
    link: LaneId,
    frame: Frame,
    memory: &Memory,
    len: usize,
) -> bool {
    let mut header = [0; MAX_HEADER];
    frame.write(len, &mut header);
    let header = &header[..frame.header_len()];
    let fill = |offset, out: &mut [u8], stores| memory.read_for_peer(offset, out, stores);
    wire.emit_pipelined(link, header, len, fill)
}

impl Core {
    pub(super) fn serve_peers(&mut self, wire: &mut impl Wire) {
        // Peers that are marked meanwhile are appended, and wait for the next turn.
        let due = self.peers.dirty.len();
        for at in 0..due {
            let index = self.peers.dirty[at];
            let unfinished = self.serve(wire, index);
            self.peers[index].dirty = false;
            if unfinished {
                self.peers.mark_dirty(index);
            }
        }
        self.peers.dirty.drain(..due);
    }

    /// Returns whether there is work left that no frame from the peer will prompt.
    fn serve(&mut self, wire: &mut impl Wire, index: u32) -> bool {
        let Some(id) = self.peers[index].link.id else {
            return false;
        };
        self.answer_requests(wire, index, id);
        self.advance_transfers(wire, index, id);
        self.end_flushes(index);
        if self.emit_replies(wire, index, id) {
            self.start_backlog(wire, index, id);
            self.stream(wire, index, id);
            self.emit_replies(wire, index, id);
        }
        let link = &mut self.peers[index].link;
        if link.queued == 0 && link.control.is_empty() {
            link.backlog.clear();
            link.express = Some(id).filter(|_| !link.goodbye_heard && !self.closing);
        }
        let idle = link.control.is_empty()
            && link.streams.is_empty()
            && link.moving.is_empty()
            && link.loans.is_empty();
        !idle || link.status_due || link.queued > 0
    }

    /// Returns whether they all left.
    fn emit_replies(&mut self, wire: &mut impl Wire, index: u32, id: LaneId) -> bool {
        let peer = &mut self.peers[index];
        let link = &mut peer.link;
        while let Some(&frame) = link.control.front() {
            if !emit(wire, id, frame) {
                return false;
            }
            link.control.pop_front();
            self.steps += 1;
        }
        if link.status_due {
            let Credit { headers, bytes } = peer.credit_to_grant();
            if !emit(
                wire,
                id,
                Frame::Status {
                    applied: peer.link.applied,
                    headers,
                    bytes,
                    elastic: self.setup.elastic,
                },
            ) {
                return false;
            }
            peer.link.status_due = false;
            peer.credit_granted();
            self.steps += 1;
        }
        true
    }

    fn start_backlog(&mut self, wire: &mut impl Wire, index: u32, id: LaneId) {
        let mut at = 0;
        while let link = &mut self.peers[index].link
            && link.control.is_empty()
            // Another handle's backlog may have joined since, and the peer has stopped reading.
            && !link.goodbye_sent
            && let Some(&op) = link.backlog.get(at)
        {
            if !self.ops.is(op, State::Queued) {
                link.backlog.remove(at);
                continue;
            }
            let request = &self.ops[op.slot()].request;
            // Sends accepted before the peer's grant may find it smaller. RMA must not wait for them.
            let starved = link.granted && link.credit.headers == 0 && request.kind == Kind::Send;
            if starved && link.queued as u64 > link.reserved {
                self.starve(index);
                at += 1;
                continue;
            }
            let reserved = u64::from(request.needs_header_credit());
            if !self.start(wire, index, id, op) {
                return;
            }
            let link = &mut self.peers[index].link;
            link.backlog.remove(at);
            link.queued -= 1;
            link.reserved -= reserved;
            self.steps += 1;
        }
    }

    /// Starts an operation. False if it must wait, and nothing of it has left.
    pub(super) fn start(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
        id: OpId,
    ) -> bool {
        let request = &self.ops[id.slot()].request;
        let needs_credit = request.needs_header_credit();
        if needs_credit && self.peers[index].link.credit.headers == 0 {
            self.starve(index);
            return false;
        }
        let started = match request.kind {
            Kind::Send => self.start_send(wire, index, link, id),
            Kind::Flush => self.start_flush(wire, index, link, id),
            Kind::Fence => self.start_fence(wire, index, link, id),
            _ => self.start_access(wire, index, link, id),
        };
        self.peers[index].link.credit.headers -= u64::from(started && needs_credit);
        started
    }

    fn start_send(&mut self, wire: &mut impl Wire, index: u32, link: LaneId, id: OpId) -> bool {
        let (state, request) = (&self.peers[index].link, &mut self.ops[id.slot()].request);
        let len = request.memory.len();
        let mut limits = state.limits;
        wire.adapt(link, len, &mut limits);
        let long = state.suits_long(request, limits);
        let eager = len <= state.limits.copied && len as u64 <= state.credit.bytes;
        // Twice the length, since that is what a long message needs.
        if !(long || eager)
            && state.elastic
            && len <= longest_unmatched(link.transport)
            && 2 * len as u64 > state.credit.bytes
        {
            self.starve(index);
            return false;
        }
        // The send may complete before it has been counted.
        request.mask = state.sent.last() + 1;
        if long || eager {
            // A wire that is busy with one payload may still have room for a copy of the next.
            let sent = long && self.send_long(wire, link, id)
                || eager && self.send_copy(wire, index, link, id);
            if !sent {
                self.ops[id.slot()].request.mask = 0;
                return false;
            }
        } else {
            self.offer(wire, index, link, id, limits);
        }
        let peer = &mut self.peers[index];
        peer.link.sent.count(1);
        peer.traffic.messages_sent += 1;
        peer.traffic.bytes_sent += len as u64;
        true
    }

    /// False if the wire has no room.
    fn send_copy(&mut self, wire: &mut impl Wire, index: u32, link: LaneId, id: OpId) -> bool {
        let request = &self.ops[id.slot()].request;
        let (len, level) = (request.memory.len(), request.level);
        let frame = Frame::Message {
            envelope: request.envelope(),
            id: (level == Level::Applied).then_some(id.0),
            ack: level == Level::Received,
        };
        if !emit_with(wire, link, frame, &request.memory, 0, len) {
            return false;
        }
        self.peers[index].link.credit.bytes -= len as u64;
        match level {
            Level::Reusable => self.complete(id.slot()),
            Level::Received => self.number(index, id, true),
            Level::Applied => self.begin_transfer(id, State::Waiting),
        }
        true
    }

    /// Sends a message's header, with a head start if the wire is free. If the wire is full it
    /// waits among the replies, which everything later waits behind, so that a loan is never made
    /// twice.
    fn offer(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
        mut id: OpId,
        limits: Limits,
    ) {
        self.copy_if_injected(id.slot());
        let request = &self.ops[id.slot()].request;
        let awaited = !request.has(flag::SILENT) || request.has(flag::COUNTED);
        if request.has(flag::COPIED) && request.level == Level::Reusable && awaited {
            id = self.complete_ahead_of_copy(id);
        }
        self.begin_transfer(id, State::Waiting);
        let Link { credit, .. } = self.peers[index].link;
        // A small message is here only for lack of credit, and worth neither a loan nor a head start.
        let large = self.ops[id.slot()].len > limits.copied;
        let loan = (large && limits.direct.is_some_and(|it| self.ops[id.slot()].len > it))
            .then(|| self.lend(wire, link, id, Direction::Read))
            .flatten();
        let head = if loan.is_none() {
            limits.first_fragment
        } else {
            0
        };
        let op = &mut self.ops[id.slot()];
        let confirm = op.request.level > Level::Reusable;
        op.marks |= if confirm { mark::CONFIRM } else { 0 };
        let frame = Frame::Offer {
            envelope: op.request.envelope(),
            id: id.0,
            len: op.len as u64,
            loan,
            confirm,
        };
        self.peers[index].traffic.rendezvous_sent += 1;
        let starts = large && (1..=credit.bytes).contains(&(head as u64));
        if !(starts && self.emit_part(wire, link, id, frame, head).is_some()
            || emit(wire, link, frame))
        {
            self.peers[index].link.express = None;
            self.peers.reply(index, frame);
        }
    }

    /// Completes an injected send, and returns the hidden one that carries on with the copy.
    fn complete_ahead_of_copy(&mut self, id: OpId) -> OpId {
        let request = &mut self.ops[id.slot()].request;
        let mut hidden =
            Operation::new(Kind::Send, request.peer, request.tag, request.memory.take());
        hidden.data = request.data;
        hidden.flags = request.flags & !flag::COUNTED | flag::HIDDEN;
        request.flags &= !flag::COPIED;
        self.complete(id.slot());
        self.ops.insert(hidden, State::Queued)
    }
}
