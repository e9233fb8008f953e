//! Cutting a link's byte stream into frames, and passing each to its handler.

use std::mem;

use super::Core;
use super::frame::{self, Frame, Lead, Violation, WORD};
use super::handshake::Owner;
use super::link::{AfterPayload, Credit, Parsing};
use super::ops::State;
use super::receive::Offer;
use crate::wire::{Intake, LaneId};
use crate::{Cause, OpId};

/// The most replies kept for a peer that does not read them. An honest peer's own queue is less.
const MAX_REPLIES: usize = 1 << 20;

impl Core {
    /// Takes the next bytes of a link, cut anywhere.
    #[inline(always)]
    pub fn received(&mut self, link: LaneId, bytes: &[u8]) {
        let Some(&Owner::Peer(index)) = self.owners.get(link.slot as usize) else {
            return self.handshake_received(link, bytes);
        };
        let rest = self.deliver_at_once(index, bytes);
        if !rest.is_empty() {
            self.parse(link, index, rest);
        }
    }

    /// Whether a receive may be waiting for a link's next bytes.
    #[inline(always)]
    pub fn awaits(&self, link: LaneId) -> bool {
        let is_in_payload = |owner: &Owner| matches!(*owner, Owner::Peer(index) if matches!(self.peers[index].link.parsing, Parsing::Payload { .. }));
        self.ops.has_fresh()
            || !self.posted[0].is_empty()
            || (self.owners.get(link.slot as usize)).is_some_and(is_in_payload)
    }

    #[cold]
    fn violated(&mut self, link: LaneId, index: u32, Violation(what): Violation) {
        crate::log::warn!("closing the link to peer {index}: it sent {what}");
        self.owners[link.slot as usize] = Owner::Broken(index);
        self.lost(link, Cause::Malformed);
    }

    /// Where a stream transport should read to next.
    #[inline]
    pub fn intake(&self, link: LaneId) -> Intake {
        let Some(&Owner::Peer(index)) = self.owners.get(link.slot as usize) else {
            return Intake::Frames;
        };
        let link = &self.peers[index].link;
        match link.parsing {
            Parsing::Payload { op, remaining } if self.ops.is(op, State::Receiving) => {
                let op = &self.ops[op.slot()];
                match &op.request.memory {
                    memory if memory.is_packed() => Intake::Frames,
                    memory => Intake::Payload(memory.piece(op.progress.cursor).first(remaining)),
                }
            }
            Parsing::Unmatched(ref message) => Intake::Payload(message.copy.piece(message.filled)),
            Parsing::Boundary if link.expects_data => Intake::Header,
            _ => Intake::Frames,
        }
    }

    /// `len` bytes were read to where [`Core::intake`] said.
    pub fn absorbed(&mut self, link: LaneId, len: usize) {
        let Some(&Owner::Peer(index)) = self.owners.get(link.slot as usize) else {
            return;
        };
        match mem::take(&mut self.peers[index].link.parsing) {
            Parsing::Payload { op, remaining } => self.advance_payload(index, op, remaining, len),
            Parsing::Unmatched(message) => {
                if let Err(violation) = self.advance_unmatched(index, message, len) {
                    self.violated(link, index, violation);
                }
            }
            other => self.peers[index].link.parsing = other,
        }
    }

    #[inline(never)]
    fn parse(&mut self, link: LaneId, index: u32, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = match self.parse_step(index, bytes) {
                Ok(rest) => self.deliver_at_once(index, rest),
                Err(violation) => return self.violated(link, index, violation),
            };
        }
    }

    /// Consumes some of `bytes`, and returns the rest.
    #[inline(never)]
    fn parse_step<'a>(&mut self, index: u32, bytes: &'a [u8]) -> Result<&'a [u8], Violation> {
        match mem::take(&mut self.peers[index].link.parsing) {
            Parsing::Boundary => {
                if let Some((envelope, payload, rest)) = frame::plain_message(bytes) {
                    self.peers[index].link.expects_data = false;
                    if !self.ops.has_fresh() && self.posted[0].is_empty() {
                        return self.keep_at_once(index, bytes);
                    }
                    return self
                        .on_message(index, envelope, None, payload)
                        .map(|()| rest);
                }
                if let Some(rest) = self.apply_at_once(index, bytes) {
                    return Ok(rest);
                }
                let extent = extent_of(bytes)?;
                if let Some((frame, rest)) = bytes.split_at_checked(extent) {
                    self.on_frame(index, frame)?;
                    return Ok(rest);
                }
                self.keep_partial(index, bytes, extent);
                Ok(&[])
            }
            Parsing::Partial { mut buffer, filled } => {
                let (taken, rest) = bytes.split_at(bytes.len().min(buffer.len() - filled));
                let filled = filled + taken.len();
                buffer[filled - taken.len()..filled].copy_from_slice(taken);
                if filled < buffer.len() {
                    self.peers[index].link.parsing = Parsing::Partial { buffer, filled };
                    return Ok(rest);
                }
                let result = match extent_of(&buffer) {
                    Ok(extent) if extent > filled => {
                        self.keep_partial(index, &buffer, extent);
                        Ok(())
                    }
                    whole => whole.and_then(|_| self.on_frame(index, &buffer)),
                };
                self.spare.give(buffer);
                result.map(|()| rest)
            }
            Parsing::Payload { op, remaining } => {
                let mut len = bytes.len().min(remaining);
                if self.ops.is(op, State::Receiving) {
                    let op = &mut self.ops[op.slot()];
                    // A receive that is too small ends first, and the rest is skipped.
                    len = len.min(op.len - op.progress.cursor);
                    op.request.memory.write(op.progress.cursor, &bytes[..len]);
                }
                self.advance_payload(index, op, remaining, len);
                Ok(&bytes[len..])
            }
            Parsing::Unmatched(mut message) => {
                let len = bytes.len().min(message.copy.len() - message.filled);
                message.copy.write(message.filled, &bytes[..len]);
                self.advance_unmatched(index, message, len)?;
                Ok(&bytes[len..])
            }
        }
    }

    fn keep_partial(&mut self, index: u32, start: &[u8], extent: usize) {
        let mut buffer = self.spare.take(extent);
        buffer[..start.len()].copy_from_slice(start);
        self.peers[index].link.parsing = Parsing::Partial {
            buffer,
            filled: start.len(),
        };
    }

    pub(super) fn advance_payload(&mut self, index: u32, op: OpId, remaining: usize, len: usize) {
        self.peers[index].link.parsing = match remaining - len {
            0 => Parsing::Boundary,
            remaining => Parsing::Payload { op, remaining },
        };
        if self.ops.is(op, State::Receiving) {
            self.data_arrived(op.slot(), len);
        }
        if len == remaining {
            self.payload_ended(index);
        }
    }

    pub(super) fn payload_ended(&mut self, index: u32) {
        match self.peers[index].link.after_payload.take() {
            Some(AfterPayload::Acknowledge) => self.applied(index, Ok(()), true),
            Some(AfterPayload::Borrow(op, loan)) if self.ops.is(op, State::Receiving) => {
                self.borrow(op.slot(), loan)
            }
            _ => {}
        }
    }

    /// `bytes` is exactly one frame's extent.
    fn on_frame(&mut self, index: u32, bytes: &[u8]) -> Result<(), Violation> {
        let lead = Lead::read(
            *bytes
                .first_chunk()
                .ok_or(Violation("a frame with no header"))?,
        )?;
        let (header, payload) = bytes.split_at(lead.header);
        let frame = Frame::read(lead, &header[WORD..])?;
        self.check_frame(index, &frame)?;
        if lead.payload > 0 {
            self.peers[index].link.expects_data = payload.is_empty();
        }
        match frame {
            Frame::Message { envelope, id, ack } => {
                self.on_message(index, envelope, id, payload)?;
                if ack {
                    self.applied(index, Ok(()), true);
                }
            }
            Frame::Long { envelope, ack } => self.on_long(index, envelope, ack, lead.payload)?,
            Frame::Offer {
                envelope,
                id,
                len,
                loan,
                confirm,
            } => {
                let offer = Offer {
                    id,
                    len: len as usize,
                    head: lead.payload,
                    loan,
                    confirm,
                };
                self.on_offer(index, envelope, offer)?
            }
            Frame::Put { place, data, ack } => self.on_put(index, place, data, ack, payload)?,
            Frame::PutOffer {
                place,
                id,
                len,
                data,
            } => self.on_put_offer(index, place, id, len, data)?,
            Frame::Get {
                place,
                id,
                len,
                direct,
            } => self.on_get(index, place, id, len, direct),
            Frame::Atomic {
                place,
                arithmetic,
                fetch,
                ack,
            } => self.on_atomic(index, place, arithmetic, fetch, ack, payload),
            Frame::Ask {
                transfer,
                from,
                len,
            } => self.on_ask(index, transfer, from, len)?,
            Frame::Lend { id, loan } => self.on_lend(index, id, loan),
            Frame::Data { transfer, offset } => {
                self.on_data(index, transfer, offset, lead.payload)?
            }
            Frame::End { transfer, outcome } => self.on_end(index, transfer, outcome)?,
            Frame::Refuse { number, outcome } => self.on_refuse(index, number, outcome),
            Frame::Sync => self.status_due(index),
            Frame::Status {
                applied,
                headers,
                bytes,
                elastic,
            } => self.on_status(index, applied, Credit { headers, bytes }, elastic)?,
            Frame::Resume { sent } => self.on_resume(index, sent),
            Frame::Full => self.on_full(index),
            Frame::Starved => self.on_starved(index),
            Frame::Recall {
                envelope,
                id,
                place,
            } => self.on_recall(index, envelope, id, place),
            Frame::Resolve { key } => self.on_resolve(index, key),
            Frame::Window { key, name } => self.on_window(index, key, name),
            Frame::Goodbye => self.on_goodbye(index),
        }
        Ok(())
    }

    /// The limits on what a peer can make this side keep.
    fn check_frame(&self, index: u32, frame: &Frame) -> Result<(), Violation> {
        let link = &self.peers[index].link;
        let (id, is_request) = match *frame {
            Frame::Message { id, .. } => (id, false),
            Frame::Offer { id, .. } => (Some(id), false),
            Frame::PutOffer { id, .. } | Frame::Get { id, .. } => (Some(id), true),
            Frame::Atomic { fetch, .. } => (fetch, fetch.is_some()),
            _ => (None, false),
        };
        if id.is_some_and(|id| link.inbound.contains_key(&id)) {
            Err(Violation("an id that is still in use"))
        } else if is_request && link.serving >= super::rma::MAX_SERVING {
            Err(Violation("more requests than its window"))
        } else if link.control.len() > MAX_REPLIES.max(self.setup.unexpected.headers as usize) {
            Err(Violation("requests without reading the replies"))
        } else {
            Ok(())
        }
    }
}

/// How long the frame at the start of `bytes` is, as far as can be told yet.
fn extent_of(bytes: &[u8]) -> Result<usize, Violation> {
    bytes
        .first_chunk()
        .map_or(Ok(WORD), |&lead| Ok(Lead::read(lead)?.extent()))
}
