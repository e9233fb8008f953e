//! Long messages: those that travel whole on credit, but are not copied as one frame.
//!
//! They spare a middling message both the round trip of an offer and a copy at each end. The sender
//! hands over the payload in place, or in parts that its peer can read while the next is written.
//! A receive that is waiting when the header comes takes the bytes as they arrive.

use super::Core;
use super::frame::{Envelope, Frame, MAX_EAGER, Violation};
use super::link::{AfterPayload, Credit, Link, Parsing};
use super::ops::State;
use super::transmit::emit_in_parts;
use crate::operation::flag;
use crate::wire::{LaneId, Wire};
use crate::{Level, Memory, OpId, Operation};

/// A long message that no receive was waiting for. Matching sees it once all of it has come.
#[derive(Debug)]
pub(super) struct Unmatched {
    envelope: Envelope,
    pub copy: Memory,
    pub filled: usize,
}

impl Link {
    /// Whether a send is best made as a long message.
    pub(super) fn suits_long(&self, send: &Operation, limits: crate::wire::Limits) -> bool {
        let len = send.memory.len();
        let can_stay = !send.has(flag::INJECT) && send.memory.contiguous().is_some();
        let fits_a_frame = send.memory.is_packed() && len <= self.limits.frame;
        send.level != Level::Applied
            && (self.limits.short + 1..=limits.attached.max(limits.pipelined)).contains(&len)
            // The other half is left to small messages, which would each need an offer.
            && len as u64 <= self.credit.bytes / 2
            // Offered messages take turns with other transfers. A flow of long ones would not.
            && self.streams.is_empty()
            && (can_stay || fits_a_frame || !self.limits.attaches)
    }
}

impl Core {
    /// False if the wire has no room.
    pub(super) fn send_long(&mut self, wire: &mut impl Wire, link: LaneId, id: OpId) -> bool {
        let op = &self.ops[id.slot()];
        let (index, len, memory) = (op.peer(), op.len, &op.request.memory);
        let ack = op.request.level == Level::Received;
        let frame = Frame::Long {
            envelope: op.request.envelope(),
            ack,
        };
        let sent = if self.peers[index].link.limits.attaches && !memory.is_packed() {
            let payload = memory.piece(0);
            self.attach(wire, link, id, frame, payload)
        } else {
            emit_in_parts(wire, link, frame, memory, len)
        };
        if !sent {
            return false;
        }
        self.peers[index].link.credit.bytes -= len as u64;
        if ack {
            self.number(index, id, true);
        } else {
            self.finish(id.slot(), Ok(()), None);
        }
        true
    }

    pub(super) fn on_long(
        &mut self,
        source: u32,
        envelope: Envelope,
        ack: bool,
        len: usize,
    ) -> Result<(), Violation> {
        let room = self.peers[source].room;
        if !(1..=MAX_EAGER).contains(&len) || len as u64 > room.bytes || room.headers == 0 {
            return Err(Violation("a long message past its limits or its credit"));
        }
        self.peers[source].link.after_payload = ack.then_some(AfterPayload::Acknowledge);
        if let Some(slot) = self.find_receive(source, envelope, len) {
            self.describe(slot, source, envelope, len);
            let op = &mut self.ops[slot];
            (op.state, op.progress.cursor) = (State::Receiving, 0);
            op.place += 1;
            self.peers[source].count_arrivals(Credit::one(len));
            self.owe_credit(source, len);
            self.watch(slot);
            self.advance_payload(source, self.ops.id(slot), len, 0);
        } else {
            self.peers[source].link.parsing = Parsing::Unmatched(Unmatched {
                envelope,
                copy: self.spare.take(len).into(),
                filled: 0,
            });
        }
        Ok(())
    }

    /// `len` more bytes have been written to the copy.
    pub(super) fn advance_unmatched(
        &mut self,
        source: u32,
        mut message: Unmatched,
        len: usize,
    ) -> Result<(), Violation> {
        message.filled += len;
        self.peers[source].link.data_heard += 1;
        if message.filled < message.copy.len() {
            self.peers[source].link.parsing = Parsing::Unmatched(message);
            return Ok(());
        }
        let copy = message.copy.into_buffer().expect("it was made from one");
        self.peers[source].count_arrivals(Credit::one(copy.len()));
        self.payload_ended(source);
        match self.find_receive(source, message.envelope, copy.len()) {
            Some(slot) => {
                self.deliver(slot, source, message.envelope, &copy);
                self.owe_credit(source, copy.len());
                self.spare.give(copy);
                Ok(())
            }
            None => self.keep_message(source, message.envelope, None, copy),
        }
    }
}
