//! Goodbyes, and closing the endpoint.

use super::frame::{Frame, Outcome};
use super::operations::{Op, State};
use super::session::SessionId;
use super::{Protocol, emit};
use crate::operation::flag;
use crate::wire::{Parting, Wire};
use crate::{Error, Fate, Kind, Level};

/// Whether this is a send that its user takes to be done, though its data has yet to leave.
fn is_owed(op: &Op) -> bool {
    let request = op.request();
    request.has(flag::LINGER) || request.has(flag::INJECT) && request.level == Level::Reusable
}

impl Protocol {
    /// Accepts no more operations, and starts saying goodbye.
    pub fn begin_close(&mut self, wire: &mut impl Wire) {
        self.cx.begin_close();
        // Closing looks through the table for raw memory that a message could still fill.
        self.cx.ops.name_receives();
        for id in self.cx.sessions.ids() {
            let session = &mut self.cx.sessions[id];
            session.close_express();
            if session.lane().is_some() {
                self.part_with(id);
                // Two endpoints that close at once must not each wait for the other to receive.
                (self.tagged).disown_all(&mut self.cx, id, Error::Closed, Some(Outcome::Closed));
            } else if session.backlog.is_empty() && !self.connector.has_proved(id) {
                // Once it has sent its proof, the peer may take a dial for a lane, and is owed a goodbye.
                self.stop_dialling(wire, id, Error::Closed);
            }
        }
        // No receive will come for them, and their senders may need the credit in order to finish.
        self.tagged.drop_messages(&mut self.cx, None);
        self.flow.relieve_all(&mut self.cx);
    }

    /// Whether a send that counts as complete has yet to hand over its data.
    pub fn owes_data(&self) -> bool {
        self.cx.ops.all_pending().any(|(_, op)| is_owed(op))
            || self.cx.sessions.iter().any(|it| it.link.is_interrupted)
    }

    /// Whether every lane and dial has ended.
    pub fn has_parted(&self) -> bool {
        !self.connector.has_dials() && self.cx.sessions.iter().all(|it| it.lane().is_none())
    }

    /// Drops every link, with whatever its lanes have yet to send.
    pub fn reset_links(&mut self, wire: &mut impl Wire) {
        for id in self.cx.sessions.ids() {
            // A panic may have left an operation there that had started.
            let (backlog, ops) = (&mut self.cx.sessions[id].backlog, &self.cx.ops);
            for op in std::mem::take(backlog).to_vec() {
                if ops.is(op, State::Queued) {
                    backlog.push(op, ops[op].request().needs_header_credit());
                }
            }
            if self.cx.sessions[id].lane().is_some() {
                self.unlink(wire, id, Parting::Reset, Error::Closed);
            }
        }
    }

    /// Cuts what is left. Returns whether every peer confirmed that it has what was sent.
    pub fn finish_close(&mut self, wire: &mut impl Wire) -> Result<(), Error> {
        let timed_out = (!self.has_parted()).then_some(Error::TimedOut(Fate::MayHaveTakenEffect));
        for id in self.cx.sessions.ids() {
            if self.cx.sessions[id].lane().is_some() || self.connector.is_dialling(id) {
                // What the kernel has taken may still reach a peer that is only slow.
                self.unlink(wire, id, Parting::Graceful, Error::Closed);
            }
        }
        self.connector.close_handshakes(&mut self.cx, wire);
        for id in self.cx.ops.select(|op| op.state() == State::Posted) {
            self.tagged.unpost(&mut self.cx, id, Error::Closed);
        }
        self.unconfirmed.or(timed_out).map_or(Ok(()), Err)
    }

    /// Whether the wire holds no operation's memory.
    pub fn is_drained(&self) -> bool {
        self.cx.is_drained()
    }

    pub fn can_leak_held_memory(&self) -> bool {
        (self.cx.ops.all_pending()).all(|(_, op)| op.request().memory.can_be_leaked())
    }

    /// Gives up for good the memory that could not be shown to be released.
    pub fn leak_held_memory(&mut self) {
        self.cx.ops.leak_pending();
    }

    pub(super) fn part_with(&mut self, id: SessionId) {
        if !self.parting.contains(&id) {
            self.parting.push(id);
        }
        self.cx.sessions.mark_dirty(id);
    }

    /// A send that held up the answer to a goodbye may have ended.
    pub(super) fn retry_goodbye(&mut self, id: SessionId) {
        if self.cx.sessions[id].has_heard_goodbye() {
            self.cx.sessions.mark_dirty(id);
        }
    }

    pub(super) fn on_goodbye(&mut self, id: SessionId) {
        self.cx.sessions[id].hear_goodbye();
        self.tagged
            .disown_all(&mut self.cx, id, Error::PeerClosed, None);
        self.part_with(id);
    }

    /// Says goodbye on each parting lane that has gone quiet, and ends those where both sides have.
    #[cold]
    pub(super) fn say_goodbyes(&mut self, wire: &mut impl Wire) {
        // Matched transfers and completed sends finish first: a peer reads until it hears a goodbye.
        let holds_up = |op: &&Op| {
            // Only the answer waits for a receipt. The first goodbye must not need the peer.
            let awaits_receipt = op.state() == State::Unacknowledged && op.kind() == Kind::Send;
            op.transfer().is_some_and(|it| it.to_origin || is_owed(op))
                || op.is_leaving_unasked()
                || op.state() == State::Staged
                || awaits_receipt && !self.cx.is_closing()
        };
        let pending = self.cx.ops.all_pending().map(|(_, op)| op);
        let busy: foldhash::HashSet<SessionId> =
            pending.filter(holds_up).map(Op::session).collect();
        for id in std::mem::take(&mut self.parting) {
            let session = &mut self.cx.sessions[id];
            let Some(lane) = session.flowing_lane() else {
                self.parting.extend(session.lane().map(|_| id));
                continue;
            };
            // A peer that is leaving posts no receive, and so frees no more credit.
            let is_starved = session.has_heard_goodbye() && !session.send_credit.covers(0);
            let is_quiet = session.replies.is_empty() && (session.backlog.is_empty() || is_starved);
            if !session.has_said_goodbye() && is_quiet && !busy.contains(&id) {
                if emit::header(wire, lane, &mut session.replay, Frame::Goodbye) {
                    session.say_goodbye();
                    self.cx.note_moved();
                }
                // It is tried again, or a pause must now ask for its receipt too.
                self.cx.sessions.mark_dirty(id);
            }
            let session = &self.cx.sessions[id];
            match session.has_said_goodbye() && session.has_heard_goodbye() {
                true => self.peer_left(wire, id),
                false => self.parting.push(id),
            }
        }
    }
}
