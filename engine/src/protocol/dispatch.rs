//! What the transports report, and which part each frame is for.

use std::net::SocketAddr;

use super::context::Context;
use super::frame::{self, Access, Frame, Rts, Violation};
use super::lane::{Answer, Expected, Heading, Lane, Parsed};
use super::operations::State;
use super::session::{Credit, SessionId};
use super::tagged::Fragment;
use super::{Protocol, drain, rendezvous, resume, rma};
use crate::wire::{Intake, LaneId, Sink};
use crate::{Cause, OpId, Transport};

/// The most replies kept for a peer that does not read them. An honest peer's own queue is less.
const MAX_REPLIES: usize = 1 << 20;

impl Sink for Protocol {
    fn accepted(&mut self, lane: LaneId, from: SocketAddr) {
        self.connector.accepted(&mut self.cx, lane, from);
    }

    fn connected(&mut self, lane: LaneId) {
        self.connector.connected(lane);
    }

    #[inline(always)]
    fn received(&mut self, id: LaneId, mut bytes: &[u8]) {
        let Some(lane) = self.cx.lanes.get_mut(id) else {
            return self.connector.received(&mut self.cx, id, bytes);
        };
        if id.can_lose_bytes() && lane.count(bytes.len()) {
            self.cx.sessions.owe_receipt(lane);
        }
        if lane.is_at_boundary() {
            let source = lane.session();
            let rest = self.tagged.deliver_at_once(&mut self.cx, source, bytes);
            self.skip_small_frames(id, &mut bytes, rest);
        }
        if !bytes.is_empty() {
            self.parse(id, bytes);
        }
    }

    #[inline]
    fn intake(&mut self, lane: LaneId) -> Intake {
        if let Some((heading, len)) = self.cx.lanes.get(lane).and_then(Lane::gathering)
            && self.offer_gathered(lane, heading, len)
        {
            // The sender would stand idle for as long as a read of megabytes takes.
            return Intake::Header;
        }
        match self.cx.lanes.get(lane).map(|lane| lane.expected()) {
            Some(Expected::Payload {
                op,
                offset,
                remaining,
            }) if self.cx.ops.is(op, State::Receiving)
                && let memory = &self.cx.ops[op].request().memory
                && !memory.is_packed() =>
            {
                Intake::Payload(memory.piece(offset).first(remaining))
            }
            Some(Expected::Copy(piece)) => Intake::Payload(piece),
            Some(Expected::Header) => Intake::Header,
            Some(Expected::Frames | Expected::Payload { .. }) | None => Intake::Frames,
        }
    }

    fn absorbed(&mut self, lane: LaneId, len: usize) {
        let Some(state) = self.cx.lanes.get_mut(lane) else {
            return;
        };
        if state.count_payload(len) {
            self.cx.sessions.owe_receipt(state);
        }
        let parsed = state.advance(len, &[]);
        if let Err(violation) = self.dispatch(lane, parsed) {
            self.violated(lane, violation);
        }
    }

    fn awaited(&self, lane: LaneId) -> usize {
        match self.cx.lanes.get(lane).map(|lane| lane.expected()) {
            Some(Expected::Payload { op, .. }) if self.cx.ops.is(op, State::Receiving) => {
                rendezvous::awaited(&self.cx, op)
            }
            _ => 0,
        }
    }

    fn stalled(&mut self, lane: LaneId) {
        self.connector.stalled(&mut self.cx, lane);
    }

    fn lost(&mut self, lane: LaneId, cause: Cause) {
        self.connector.lost(&mut self.cx, lane, cause);
    }

    #[inline(always)]
    fn awaits(&self, lane: LaneId) -> bool {
        self.tagged.has_posted(&self.cx)
            || self.cx.lanes.get(lane).is_some_and(|it| it.is_in_payload())
    }

    #[inline(always)]
    fn has_completion(&self) -> bool {
        self.cx.ops.has_done()
    }
}

impl Protocol {
    #[cold]
    fn violated(&mut self, lane: LaneId, Violation(what): Violation) {
        let session = &self.cx.sessions[self.cx.lanes[lane].session()];
        crate::log::warn!("closing the link to {session}: it sent {what}");
        self.cx.lanes[lane].break_off(&mut self.cx.spare);
        self.lost(lane, Cause::Malformed);
    }

    #[inline(never)]
    fn parse(&mut self, lane: LaneId, mut bytes: &[u8]) {
        let source = self.cx.lanes[lane].session();
        while !bytes.is_empty() {
            if let Err(violation) = self.parse_some(lane, source, &mut bytes) {
                return self.violated(lane, violation);
            }
            if !bytes.is_empty() && self.cx.lanes[lane].is_at_boundary() {
                let rest = self.tagged.deliver_at_once(&mut self.cx, source, bytes);
                self.skip_small_frames(lane, &mut bytes, rest);
            }
        }
    }

    /// A short path has left the `rest` of some bytes. Returns whether it took any.
    #[inline(always)]
    fn skip_small_frames<'a>(
        &mut self,
        lane: LaneId,
        bytes: &mut &'a [u8],
        rest: &'a [u8],
    ) -> bool {
        let any = rest.len() < std::mem::replace(bytes, rest).len();
        // Only TCP asks where to read to.
        if any && lane.transport == Transport::Tcp {
            self.cx.lanes[lane].expect_payload(false);
        }
        any
    }

    /// Takes some bytes off the front.
    #[inline(always)]
    fn parse_some(
        &mut self,
        lane: LaneId,
        source: SessionId,
        bytes: &mut &[u8],
    ) -> Result<(), Violation> {
        let cx = &mut self.cx;
        if cx.lanes[lane].is_at_boundary() {
            if let Some(rest) = frame::ack_request(bytes) {
                cx.sessions.ack_soon(source);
                *bytes = rest;
                return Ok(());
            } else if let Some((applied, [headers, room], elastic, rest)) = frame::plain_ack(bytes)
            {
                *bytes = rest;
                let result = self.on_ack(
                    source,
                    applied,
                    Credit {
                        headers,
                        bytes: room,
                    },
                    elastic,
                );
                self.tagged.settle(&mut self.cx);
                return result;
            }
            let rest = match self.target.apply_at_once(cx, source, bytes) {
                Some(rest) => rest,
                None => self.tagged.on_plain_messages(cx, source, bytes)?,
            };
            if self.skip_small_frames(lane, bytes, rest) {
                return Ok(());
            }
        }
        let cx = &mut self.cx;
        let parsed = cx.lanes[lane].parse(bytes, &mut cx.spare)?;
        self.dispatch(lane, parsed)
    }

    #[inline(never)]
    fn dispatch(&mut self, lane: LaneId, parsed: Parsed) -> Result<(), Violation> {
        let source = self.cx.lanes[lane].session();
        let result = match parsed {
            Parsed::Frame(bytes) => self.on_frame(lane, source, bytes),
            Parsed::Joined(bytes) => {
                let result = self.on_frame(lane, source, &bytes);
                self.cx.spare.give(bytes);
                result
            }
            Parsed::Payload {
                op,
                offset,
                len,
                bytes,
            } => {
                rendezvous::on_payload(&mut self.cx, op, offset, len, bytes);
                Ok(())
            }
            Parsed::Message { is_full } => {
                self.cx.sessions[source].transfers.note_data();
                match is_full {
                    true => self.on_gathered(lane, source),
                    false => Ok(()),
                }
            }
            Parsed::Nothing => Ok(()),
        };
        match self.cx.lanes[lane].take_answer() {
            Answer::Count if result.is_ok() => self.cx.sessions.applied(source, Ok(()), true),
            Answer::Receipt => self.cx.sessions.ack_soon(source),
            Answer::Count | Answer::None => {}
        }
        self.tagged.settle(&mut self.cx);
        result
    }

    fn on_frame(&mut self, lane: LaneId, source: SessionId, bytes: &[u8]) -> Result<(), Violation> {
        let (frame, len, payload) = Frame::parse(bytes)?;
        self.check_limits(source, &frame)?;
        let (cx, tagged, target) = (&mut self.cx, &mut self.tagged, &mut self.target);
        if len > 0 {
            // A shorter one costs less to copy than a read of its own.
            let is_long = payload.is_empty() && len > cx.sessions[source].limits().copied;
            cx.lanes[lane].expect_payload(is_long);
        }
        match frame {
            Frame::Eager { envelope, id, ack } => {
                tagged.on_eager(cx, source, envelope, id, payload)?;
                if ack {
                    cx.sessions.applied(source, Ok(()), true);
                }
            }
            Frame::EagerLong { envelope, ack } => {
                let answer = if ack { Answer::Count } else { Answer::None };
                match tagged.on_eager_long(cx, source, envelope, len)? {
                    None => gather(cx, lane, Heading::Eager(envelope), (len, len), answer),
                    sink => self.begin_payload(lane, sink, 0, len, answer),
                }
            }
            Frame::Rts(rts) => match tagged.on_rts(cx, source, rts, len)? {
                Fragment::To(sink) => self.begin_payload(lane, sink, 0, len, Answer::None),
                Fragment::Gathered(kept) => {
                    gather(cx, lane, Heading::Rts(rts), (len, kept), Answer::None)
                }
            },
            Frame::Recall {
                envelope,
                id,
                place,
            } => tagged.on_recall(cx, source, envelope, id, place),

            Frame::Put { place, data, ack } => {
                target.on_put(cx, source, (place, data, ack), payload)?
            }
            Frame::PutRts { access, data } => target.on_put_rts(cx, source, access, data)?,
            Frame::Get(access) => target.on_get(cx, source, access),
            Frame::Atomic {
                place,
                arithmetic,
                fetch,
                ack,
            } => target.on_atomic(cx, source, (place, arithmetic), (fetch, ack), payload),
            Frame::MapRequest { key } => target.on_map_request(cx, source, key),
            Frame::MapReply { key, name } => {
                cx.sessions[source].mappings.answered(key, name);
                cx.sessions.mark_dirty(source);
            }

            Frame::Cts {
                transfer,
                from,
                len,
                any_order,
            } => rendezvous::on_cts(cx, source, transfer, (from, len), any_order)?,
            Frame::Rkey { id, rkey } => rendezvous::on_rkey(cx, source, id, rkey),
            Frame::Data {
                transfer,
                offset,
                is_stripe,
            } => {
                let trunk = cx.sessions.trunk_of(source);
                let sink = rendezvous::on_data(cx, trunk, transfer, (offset, len), is_stripe)?;
                let answer = if is_stripe {
                    Answer::Receipt
                } else {
                    Answer::None
                };
                self.begin_payload(lane, sink, sink.map_or(0, |_| offset as usize), len, answer);
            }
            Frame::Dropped { id } => {
                (cx.sessions[source].transfers.deferred).note_dropped(OpId(id))
            }
            Frame::Fin { transfer, outcome } => {
                match transfer.to_origin {
                    true => rma::flush::on_fin(cx, source, OpId(transfer.id), outcome),
                    false => tagged.on_fin(cx, source, transfer.id),
                }
                rendezvous::on_fin(cx, source, transfer, outcome)?
            }

            Frame::Resume { sent } => tagged.on_resume(cx, source, sent),
            Frame::NewLane { mark } => resume::on_new_lane(cx, source, mark),
            Frame::Pause => drain::on_pause(cx, source),
            Frame::Proceed => drain::on_proceed(cx, source),
            Frame::Ack {
                applied,
                headers,
                bytes,
                elastic,
                receipt,
            } => {
                receipt.map_or(Ok(()), |count| resume::on_receipt(cx, source, count))?;
                self.on_ack(source, applied, Credit { headers, bytes }, elastic)?;
            }
            Frame::Nack { number, outcome } => rma::flush::on_nack(cx, source, number, outcome),
            Frame::AckRequest => cx.sessions.ack_soon(source),
            Frame::CreditRequest => self.flow.on_request(cx, source),
            Frame::NoCredit => cx.sessions[source].send_credit.deny(),
            Frame::Goodbye => self.on_goodbye(source),
        }
        Ok(())
    }

    fn on_ack(
        &mut self,
        source: SessionId,
        applied: u64,
        grant: Credit,
        elastic: bool,
    ) -> Result<(), Violation> {
        // A link that starts with no `Resume` had no messages before it.
        self.tagged.on_resume(&mut self.cx, source, 0);
        rma::flush::on_ack(&mut self.cx, source, applied)?;
        self.cx.sessions[source].send_credit.grant(grant, elastic);
        self.retry_goodbye(source);
        Ok(())
    }

    fn begin_payload(
        &mut self,
        lane: LaneId,
        sink: Option<OpId>,
        offset: usize,
        len: usize,
        answer: Answer,
    ) {
        self.cx.lanes[lane].begin_payload(sink, offset, len, answer);
        // A sink with no room is full already.
        sink.inspect(|&op| rendezvous::on_payload(&mut self.cx, op, offset, 0, &[]));
    }

    /// A receive that was posted after a payload's header came takes the rest of it with no copy.
    /// Returns whether that has made a request for more.
    #[cold]
    fn offer_gathered(&mut self, lane: LaneId, heading: Heading, len: usize) -> bool {
        let (source, cx) = (self.cx.lanes[lane].session(), &mut self.cx);
        let Some(sink) = self.tagged.on_late_receive(cx, source, heading, len) else {
            return false;
        };
        stop_gathering(cx, lane, sink);
        cx.sessions[source].replies.queued() > 0
    }

    /// The copy of a payload is full, so its message can wait no longer.
    fn on_gathered(&mut self, lane: LaneId, source: SessionId) -> Result<(), Violation> {
        let cx = &mut self.cx;
        match cx.lanes[lane].gathering().expect("it has filled a copy") {
            (Heading::Eager(envelope), _) => {
                let (copy, _) = cx.lanes[lane].stop_gathering(None);
                self.tagged.on_gathered(cx, source, envelope, copy)
            }
            (Heading::Rts(rts), first) => (self.tagged.on_gathered_rts(cx, source, rts, first))
                .map(|sink| stop_gathering(cx, lane, sink)),
        }
    }

    /// The limits on what a peer can make this side keep.
    fn check_limits(&self, source: SessionId, frame: &Frame) -> Result<(), Violation> {
        let session = &self.cx.sessions[source];
        let (id, is_request) = match *frame {
            Frame::Eager { id, .. } => (id, false),
            Frame::Rts(Rts { id, .. }) => (Some(id), false),
            Frame::PutRts {
                access: Access { id, .. },
                ..
            }
            | Frame::Get(Access { id, .. }) => (Some(id), true),
            Frame::Atomic { fetch, .. } => (fetch, fetch.is_some()),
            _ => (None, false),
        };
        // What comes on a rail may be answered on its trunk.
        let trunk = &self.cx.sessions[self.cx.sessions.trunk_of(source)];
        if id.is_some_and(|id| session.transfers.inbound(id).is_some()) {
            Err(Violation("an id that is still in use"))
        } else if is_request && session.transfers.serving() >= rma::MAX_SERVING {
            Err(Violation("more requests than its window"))
        } else if session.replies.queued().max(trunk.replies.queued())
            > MAX_REPLIES.max(self.cx.setup.unexpected.headers as usize)
        {
            Err(Violation("requests without reading the replies"))
        } else {
            Ok(())
        }
    }
}

fn gather(
    cx: &mut Context,
    lane: LaneId,
    heading: Heading,
    (len, kept): (usize, usize),
    answer: Answer,
) {
    cx.lanes[lane].begin_message(heading, len, cx.spare.take(kept), answer);
}

/// What has been gathered goes to the sink, or else nowhere, and so does the rest.
fn stop_gathering(cx: &mut Context, lane: LaneId, sink: Option<OpId>) {
    let (copy, filled) = cx.lanes[lane].stop_gathering(sink);
    sink.inspect(|&op| rendezvous::on_payload(cx, op, 0, filled, &copy[..filled]));
    cx.spare.give(copy);
}
