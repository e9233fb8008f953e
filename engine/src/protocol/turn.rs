//! A turn: firing timers, and putting parked work on the wire.

use std::time::Instant;

use super::connect::Report;
use super::frame::Frame;
use super::link::Replay;
use super::operations::State;
use super::session::SessionId;
use super::{Protocol, drain, emit, rails, rendezvous, resume, rma, tagged};
use crate::wire::{LaneId, Sink, Wire};
use crate::{Error, Kind, Level, OpId};

impl Protocol {
    /// Whether [`Protocol::advance`] has something to try.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.cx.is_parked() | self.cx.sessions.has_dirty()
    }

    #[inline(always)]
    pub fn has_operations(&self) -> bool {
        self.cx.ops.live() > 0
    }

    /// Whether taking a message has made work for [`Protocol::advance`], since that last ran.
    #[inline(always)]
    pub fn has_new_replies(&self) -> bool {
        self.cx.has_new_replies()
    }

    /// Whether a peer has accessed a region since this was last asked.
    pub fn take_accessed(&mut self) -> bool {
        std::mem::take(&mut self.cx.was_accessed)
    }

    /// When [`Protocol::advance`] next has a timer to fire.
    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.cx.timers.due()
    }

    /// Whether it waits for something that wakes no sleeper: a region's closing, or a peer's copy.
    pub fn needs_watching(&self) -> bool {
        self.cx.is_parked()
    }

    #[inline(always)]
    pub fn has_starving(&self) -> bool {
        self.flow.has_starving()
    }

    pub fn relieve(&mut self, now: Instant) {
        self.flow.relieve(&mut self.cx, now);
    }

    /// Fires timers and retries all parked work, once. Returns whether any of it got somewhere.
    pub fn advance(&mut self, wire: &mut impl Wire) -> bool {
        self.cx.begin_turn();
        if self.connector.has_work() || self.connector.due().is_some() {
            self.run_connector(wire);
        }
        if self.cx.timers.has_alarms() {
            self.fire_alarms(wire);
        }
        if self.target.is_serving() {
            for id in self.target.take_revoked(&self.cx.ops) {
                self.stop(wire, id, Error::RegionClosed);
            }
        }
        // Before the sessions, so that a transfer has stopped by the time its FIN leaves.
        self.cx.release_memory(wire);
        self.tagged.settle(&mut self.cx);
        let stall = self.tagged.give_way(&mut self.cx, wire);
        let dirty = self.cx.sessions.dirty().len();
        for at in 0..dirty {
            let id = self.cx.sessions.dirty()[at];
            let has_more = self.serve(wire, id);
            self.cx.sessions.served(id, has_more);
        }
        self.cx.sessions.end_round(dirty);
        if !self.parting.is_empty() {
            self.say_goodbyes(wire);
        }
        let is_parked = self.connector.has_work() || self.target.is_serving();
        (self.cx).end_turn(
            is_parked,
            stall.into_iter().chain(self.connector.due()).min(),
        )
    }

    /// Ends the operations whose bytes the wire has just sent. Returns whether there were any.
    #[inline(always)]
    pub fn flushed(&mut self, wire: &mut impl Wire) -> bool {
        let has_moved = self.cx.flushed(wire);
        if has_moved {
            self.tagged.settle(&mut self.cx);
        }
        has_moved
    }

    #[inline(never)]
    fn run_connector(&mut self, wire: &mut impl Wire) {
        while let Some(report) = self.connector.poll(&mut self.cx, wire) {
            match report {
                Report::Linked {
                    session,
                    lane,
                    charter,
                    early,
                } => {
                    if let Some(charter) = charter {
                        self.link(wire, session, lane);
                        let link = &mut self.cx.sessions[session].link;
                        link.has_paths = lane.can_lose_bytes() && charter.paths().count() > 1;
                        link.charter = charter;
                    }
                    if !early.is_empty() {
                        self.received(lane, &early);
                    }
                }
                Report::Alias { alias, session } => self.make_alias(alias, session),
                Report::Unreachable(session, cause) => self.peer_lost(wire, session, cause),
            }
        }
    }

    /// Replies, then new operations, then data. Returns whether there is work left that no frame
    /// from the peer will prompt.
    fn serve(&mut self, wire: &mut impl Wire, id: SessionId) -> bool {
        if self.cx.sessions[id].link.is_interrupted && resume::catch_up(&mut self.cx, wire, id) {
            return true;
        }
        let Some(lane) = self.cx.sessions[id].flowing_lane() else {
            return false;
        };
        let mut has_more = self.cx.complete_sent(wire, id);
        // The peer may be waiting for these, and what follows can take long.
        self.emit_replies(wire, id, lane);
        let cx = &mut self.cx;
        if cx.sessions[id].link.has_paths {
            has_more |= rails::measure(cx, wire, id, lane);
            self.connector.review_paths(cx, wire, id);
        }
        if cx.sessions[id].link.comeback.is_some() {
            self.connector.try_comeback(cx, wire, id, lane);
        }
        if cx.sessions[id].link.pause.is_peers {
            self.connector.yield_to_peers_move(cx, wire, id);
        }
        cx.sessions[id]
            .mappings
            .map_answered(|name| wire.map_region(name));
        rma::Target::export(cx, wire, id, lane);
        // One that ended now would complete, and its FIN might be lost with the lane.
        if !cx.sessions[id].link.pause.is_on() {
            rendezvous::advance_imports(cx, wire, id, lane);
        }
        rma::one_sided::advance(cx, wire, id, lane);
        self.tagged.settle(cx);
        rma::flush::end_flushes(cx, id);
        if self.emit_replies(wire, id, lane) && !self.cx.sessions[id].link.pause.is_on() {
            self.start_backlog(wire, id, lane);
            rendezvous::send_data(&mut self.cx, wire, id, lane);
            self.emit_replies(wire, id, lane);
        } else if self.cx.sessions[id].link.pause.is_own() {
            has_more |= !drain::ask(&mut self.cx, wire, id, lane);
            if drain::is_done(&self.cx, id) {
                self.connector.note_change(&mut self.cx);
            }
        }
        let is_closing = self.cx.is_closing();
        let session = &mut self.cx.sessions[id];
        if !is_closing {
            session.open_express();
        }
        has_more
            || session.transfers.is_busy()
            || !session.mappings.flights.is_empty()
            || !(session.replies.is_empty() && session.backlog.is_empty())
    }

    /// Returns whether they have all left.
    #[inline(always)]
    fn emit_replies(&mut self, wire: &mut impl Wire, id: SessionId, lane: LaneId) -> bool {
        self.cx.sessions[id].replies.is_empty() || self.emit_queued_replies(wire, id, lane)
    }

    #[inline(never)]
    fn emit_queued_replies(&mut self, wire: &mut impl Wire, id: SessionId, lane: LaneId) -> bool {
        let (session, mut has_moved) = (&mut self.cx.sessions[id], false);
        while session
            .replies
            .pop_if(|frame| emit_reply(wire, lane, &mut session.replay, frame))
        {
            has_moved = true;
        }
        if let Some(applied) = session.replies.due_ack() {
            let (grant, elastic) = (session.receive_credit.grant(), self.cx.setup.policy.elastic);
            let reader = &mut self.cx.lanes[lane];
            let ack = Frame::Ack {
                applied,
                headers: grant.headers,
                bytes: grant.bytes,
                elastic,
                receipt: lane.can_lose_bytes().then(|| reader.received()),
            };
            if emit::header(wire, lane, &mut session.replay, ack) {
                reader.note_receipt(session.link.charter.receipt_interval);
                session.replies.note_acked();
                session.receive_credit.granted();
                has_moved = true;
            }
        }
        let have_left = session.replies.is_empty();
        if has_moved {
            self.cx.note_moved();
        }
        have_left
    }

    fn start_backlog(&mut self, wire: &mut impl Wire, id: SessionId, lane: LaneId) {
        let mut at = 0;
        while let session = &mut self.cx.sessions[id]
            && session.replies.queued() == 0
            // An alias's backlog may have joined since, and the peer has stopped reading.
            && !session.has_said_goodbye()
            && let Some(op) = session.backlog.get(at, |op| self.cx.ops.is(op, State::Queued))
        {
            let (request, credit) = (self.cx.ops[op].request(), &session.send_credit);
            let needs_credit = request.needs_header_credit();
            // Sends accepted before the peer's grant may find it smaller. RMA must not wait for them.
            let is_starved = credit.is_granted() && !credit.covers(0) && request.kind == Kind::Send;
            if is_starved && session.backlog.has_unreserved() {
                self.cx.sessions.stall(id);
                at += 1;
            } else if at > 0 && request.kind == Kind::Fence && request.level == Level::Applied {
                // It waits for the sends that have been passed over, too.
                return;
            } else if self.start(wire, lane, op) {
                self.cx.leave_backlog(id, needs_credit);
                self.cx.note_moved();
            } else {
                return;
            }
        }
    }

    /// Starts an operation. False if it must wait, and nothing of it has left.
    pub(super) fn start(&mut self, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
        let cx = &mut self.cx;
        let (op, session) = (cx.ops[id].request(), cx.ops[id].session());
        if op.needs_header_credit() && !cx.sessions[session].send_credit.covers(0) {
            cx.sessions.stall(session);
            return false;
        }
        let (kind, len) = (op.kind, cx.ops[id].len());
        // A peer whose send waits for the receipt posts no receive until that has come. Were it behind
        // a first fragment, that would find none, and be sent again.
        // Only a send past both limits is sure to start, and so offers it once.
        let longest_eager = cx.sessions[session].limits().longest_eager();
        if kind == Kind::Send
            && len > longest_eager.max(super::route::longest_unmatched(lane.transport))
        {
            self.offer_receipt(wire, session, lane);
        }
        let cx = &mut self.cx;
        let has_started = match kind {
            Kind::Send => tagged::start_send(cx, wire, lane, id),
            Kind::Flush => rma::flush::start_flush(cx, wire, lane, id),
            Kind::Fence => rma::flush::start_fence(cx, wire, lane, id),
            _ => rma::origin::start_access(cx, wire, lane, id),
        };
        if has_started && self.offer_receipt(wire, session, lane) {
            // The rest of a burst takes the short paths again.
            self.cx.sessions[session].open_express();
        }
        has_started
    }

    /// Sends a receipt if one is worth sending beside an operation. Returns whether it was.
    #[inline(always)]
    fn offer_receipt(&mut self, wire: &mut impl Wire, session: SessionId, lane: LaneId) -> bool {
        let is_welcome = lane.can_lose_bytes() && self.cx.lanes[lane].is_receipt_welcome();
        if is_welcome {
            self.cx.sessions.ack_soon(session);
            self.emit_replies(wire, session, lane);
        }
        is_welcome
    }
}

/// Of any kind, which takes much more code than a frame whose kind is known.
#[inline(never)]
fn emit_reply(wire: &mut impl Wire, lane: LaneId, replay: &mut Replay, frame: Frame) -> bool {
    emit::header(wire, lane, replay, frame)
}
