//! A session's life: its handle, its lanes as they come and go, and its end.

use super::connect::{hello, may_dial};
use super::frame::Frame;
use super::link::Replay;
use super::operations::{Op, State};
use super::session::{SELF, SessionId, Standing};
use super::{Protocol, emit};
use crate::operation::flag;
use crate::wire::{LaneId, Parting, Wire};
use crate::{Address, Cause, Error, Kind, OpId, Peer};

/// What the user asks for.
impl Protocol {
    /// The handle for an address. The same endpoint gives the same handle, even if it called first.
    pub fn peer(&mut self, address: &Address) -> Peer {
        let instance = address.token.as_ref().map(hello::instance_of);
        let id = self.cx.sessions.for_address(address, instance);
        self.cx.sessions[id].handle()
    }

    /// The handle that completions use for `peer`.
    pub fn canonical(&self, peer: Peer) -> Result<Peer, Error> {
        Ok(self.cx.sessions[self.cx.sessions.resolve(peer)?].handle())
    }

    pub fn connect(&mut self, wire: &mut impl Wire, peer: Peer) -> Result<(), Error> {
        let id = self.cx.sessions.resolve(peer)?;
        if self.cx.is_closing() {
            return Err(Error::Closed);
        }
        self.check_reachable(id, may_dial(&self.cx, peer))?;
        if self.cx.sessions[id].lane().is_none() {
            self.connector.dial_now(&mut self.cx, wire, id);
        }
        Ok(())
    }

    pub fn set_no_connect(
        &mut self,
        wire: &mut impl Wire,
        peer: Peer,
        no_connect: bool,
    ) -> Result<(), Error> {
        let id = self.cx.sessions.resolve(peer)?;
        self.cx.sessions[peer.index].name.set_no_connect(no_connect);
        self.cx.has_forbidden_dials |= no_connect;
        self.connector.note_change(&mut self.cx);
        let dialled = self.connector.dialled_handle(id);
        if no_connect && dialled.is_some_and(|dialled| id == peer.index || dialled == peer) {
            match self.cx.sessions.aliases_of(id).is_empty() {
                true => self.stop_dialling(wire, id, Error::NotConnected),
                // An alias's receives would wait on a handle that nothing dials for.
                false => self.unlink(wire, id, Parting::Reset, Error::NotConnected),
            }
        }
        Ok(())
    }

    /// Ends everything to do with `peer`. If it has gone, its messages can still be received.
    pub fn forget(&mut self, wire: &mut impl Wire, peer: Peer) -> Result<(), Error> {
        match self.cx.sessions.resolve(peer) {
            Ok(_) if peer.index != SELF => {}
            // One that it once had may have been freed unasked.
            Err(error) if !self.cx.sessions.once_had(peer) => return Err(error),
            _ => return Ok(()),
        }
        let (id, lane) = (peer.index, self.cx.sessions[peer.index].lane());
        let session = &mut self.cx.sessions[id];
        if let Some(lane) = session.flowing_lane() {
            emit::header(wire, lane, &mut session.replay, Frame::Goodbye);
        }
        self.unlink(wire, id, Parting::Graceful, Error::StaleHandle);
        if lane.is_none() && self.cx.sessions[id].counts.links > 0 {
            self.cx.sessions.retire(id);
            self.note_departure(id);
        } else {
            self.tagged.drop_messages(&mut self.cx, Some(id));
            self.cx.sessions.free(id);
        }
        Ok(())
    }

    /// Checks that a session has a lane that takes operations, or can be given one.
    pub(super) fn check_reachable(&self, id: SessionId, dials: bool) -> Result<(), Error> {
        let session = &self.cx.sessions[id];
        if session.lane().is_none() && !dials {
            let loss = session
                .standing()
                .error()
                .filter(|_| !self.cx.setup.policy.redials);
            Err(loss.unwrap_or(Error::NotConnected))
        } else if session.has_heard_goodbye() || self.has_left(id) {
            Err(Error::PeerClosed)
        } else {
            Ok(())
        }
    }

    /// Whether the one instance that it names said goodbye, and no alias has reached it since.
    pub(super) fn has_left(&self, id: SessionId) -> bool {
        let session = &self.cx.sessions[id];
        session.standing() == Standing::Closed
            && !session.name.is_host_and_port()
            && !self.connector.is_dialling(id)
    }
}

/// A link comes.
impl Protocol {
    pub(super) fn link(&mut self, wire: &mut impl Wire, id: SessionId, lane: LaneId) {
        if self.cx.sessions[id].lane().is_some() {
            // The peer has ended the old link, and this side had not yet noticed.
            self.unlink(wire, id, Parting::Reset, Error::LinkReset);
        }
        // They may not dial, and so would not find this session by themselves.
        for alias in self.cx.sessions.former_aliases_of(id) {
            if !self.connector.is_dialling(alias) {
                self.make_alias(alias, id);
            }
        }
        self.cx.sessions.set_standing(id, Standing::Good);
        self.cx.lanes.open(lane, id);
        self.lanes_made[lane.transport as usize] += 1;
        let session = &mut self.cx.sessions[id];
        session.attach(
            lane,
            wire.limits(lane),
            self.connector
                .instance()
                .wrapping_add(self.lanes_made.iter().sum()),
        );
        if lane.can_lose_bytes() {
            session.replay = Replay::new(self.cx.setup.replay_bytes);
        }
        if lane != LaneId::LOCAL {
            crate::log::info!("{session}: linked over {}", lane.transport);
        }
        if let sent @ 1.. = session.sequence.sent_before() {
            self.cx.sessions.reply(id, Frame::Resume { sent });
        }
        self.cx.sessions.ack_soon(id);
        if self.cx.is_closing() {
            self.part_with(id);
        }
    }

    /// Gives a session all that another handle of its peer had queued and posted.
    pub(super) fn make_alias(&mut self, alias: SessionId, id: SessionId) {
        let (handle, cx) = (self.cx.sessions[id].handle(), &mut self.cx);
        for op in cx.sessions[alias].backlog.to_vec() {
            if cx.ops.is(op, State::Queued) {
                cx.ops[op].redirect(handle);
            }
        }
        cx.sessions.make_alias(alias, id);
        self.tagged.redirect_all(cx, alias, handle);
    }
}

/// A link ends.
impl Protocol {
    /// A dial has failed, or a link has lost its lane and will get no other.
    pub(super) fn peer_lost(&mut self, wire: &mut impl Wire, id: SessionId, cause: Cause) {
        let session = &self.cx.sessions[id];
        if let Some(trunk) = session.link.trunk {
            return match session.replay.kept().start < session.link.owed {
                true => self.peer_lost(wire, trunk, cause),
                false => self.remove_rail(wire, id, Parting::Reset),
            };
        }
        if session.has_heard_goodbye() {
            return self.peer_left(wire, id);
        }
        if self.cx.is_closing() {
            self.unconfirmed.get_or_insert(Error::PeerDown(cause));
        }
        self.cx.sessions.set_standing(id, Standing::Down(cause));
        self.unlink(wire, id, Parting::Reset, Error::PeerDown(cause));
        self.note_departure(id);
    }

    fn remove_rail(&mut self, wire: &mut impl Wire, id: SessionId, how: Parting) {
        let trunk = self.cx.sessions.trunk_of(id);
        self.cx.sessions[trunk].link.rails.retain(|&it| it != id);
        self.unlink(wire, id, how, Error::Closed);
        // Only a peer that breaks the protocol sends any there.
        self.tagged.drop_messages(&mut self.cx, Some(id));
        self.cx.sessions.free(id);
    }

    pub(super) fn peer_left(&mut self, wire: &mut impl Wire, id: SessionId) {
        if self.cx.sessions[id].link.trunk.is_some() {
            return self.peer_lost(wire, id, Cause::Malformed);
        }
        let error = if self.cx.is_closing() {
            Error::Closed
        } else {
            Error::PeerClosed
        };
        self.cx.sessions.set_standing(id, Standing::Closed);
        self.unlink(wire, id, Parting::Graceful, error);
        self.note_departure(id);
    }

    /// Gives up a dial with no lane in its place, and ends what waited for it with `error`.
    pub(super) fn stop_dialling(&mut self, wire: &mut impl Wire, id: SessionId, error: Error) {
        self.connector.abandon_dial(&mut self.cx, wire, id);
        self.fail_backlog(id, error);
        self.cx.sessions.release_aliases(id);
    }

    /// Closes a session's link or dial, and ends every operation toward its peer with `error`.
    pub(super) fn unlink(
        &mut self,
        wire: &mut impl Wire,
        id: SessionId,
        how: Parting,
        error: Error,
    ) {
        self.log_loss(id, error);
        while let Some(&rail) = self.cx.sessions[id].link.rails.last() {
            self.remove_rail(wire, rail, how);
        }
        let cx = &mut self.cx;
        self.connector.abandon_dial(cx, wire, id);
        self.connector.end_outage(cx, wire, id);
        if matches!(error, Error::PeerDown(_) | Error::LinkReset) {
            self.tagged.mark_losses(cx, id);
        }
        self.tagged.disown_all(cx, id, error, None);
        cx.complete_sent(wire, id);
        let started = cx
            .ops
            .select(|op| op.session() == id && op.state() != State::Queued);
        // There is no lane to send a FIN on.
        started.iter().for_each(|&op| cx.ops[op].leave_transfer());
        started.into_iter().for_each(|op| self.cut_off(op, error));
        self.fail_backlog(id, error);
        // The next lane may come before the goodbyes are next looked at, and is owed none.
        self.parting.retain(|&other| other != id);
        let cx = &mut self.cx;
        let session = &mut cx.sessions[id];
        let lane = session.live_lane();
        let reader = lane
            .map(|it| cx.lanes.park(it))
            .or(session.link.parked.take());
        reader
            .into_iter()
            .for_each(|mut it| it.break_off(&mut cx.spare));
        session.replay.clear(&mut cx.replay_copies);
        session.detach(error);
        if let Some(lane) = lane {
            self.connector.close(cx, wire, lane, how);
        }
        cx.sessions.release_aliases(id);
        cx.note_moved();
    }

    /// An embedder that never dials again takes a loss for the peer's end, and reports it itself.
    fn log_loss(&self, id: SessionId, error: Error) {
        let (session, policy) = (&self.cx.sessions[id], self.cx.setup.policy);
        let why: &dyn std::fmt::Display = match &error {
            Error::PeerDown(cause) => cause,
            Error::LinkReset => &"it was reset",
            _ => return,
        };
        if session.lane().is_some() && !session.has_heard_goodbye() && policy.logs_losses {
            crate::log::error!("lost the link to {session}, and any messages on their way: {why}");
        }
    }

    fn cut_off(&mut self, id: OpId, error: Error) {
        let cx = &mut self.cx;
        let Some(op) = cx.ops.pending(id) else { return };
        if self.tagged.fills_a_message(id) && op.state() != State::Releasing {
            cx.sessions[op.session()].sequence.uncount_arrival();
        }
        let has_successors = |&peer: &Peer| {
            let session = cx
                .sessions
                .get(peer)
                .filter(|_| cx.sessions.is_live(peer.index));
            cx.setup.policy.awaits_successors
                && session.is_some_and(|it| it.name.is_host_and_port())
        };
        match (op.state(), error) {
            (State::Posted, Error::PeerClosed)
                if let Some(name) = op.addressee().filter(has_successors) =>
            {
                if name.index != op.session() {
                    self.tagged.redirect(cx, id, name);
                }
            }
            (State::Posted, _) => self.tagged.unpost(cx, id, error),
            // A goodbye comes after the data that the peer asked for, though the kernel may not know.
            (State::Releasing, Error::PeerClosed) if !op.is_leaving_unasked() => {}
            (State::Releasing, _) if op.is_unsent() => cx.ops[id].note_error(error),
            // The last two end with their pieces and their bounce receive.
            (State::Releasing | State::Exhausted | State::Collecting, _) => {}
            (State::Withdrawing, _) => cx.finish(id, Ok(()), None),
            _ => cx.finish(id, Err(error), None),
        }
        self.tagged.settle(&mut self.cx);
    }

    fn fail_backlog(&mut self, id: SessionId, error: Error) {
        let cx = &mut self.cx;
        let session = &cx.sessions[id];
        // A send that fails here leaves no gap if it only shows its user that a first lane cannot be
        // had yet. But a program for MPI has no way to send it again.
        let is_refused = matches!(error, Error::NotConnected | Error::PeerDown(Cause::Denied));
        let has_started =
            session.counts.links > 0 || cx.setup.policy.elastic && !session.name.is_host_and_port();
        let is_lost = |op: &Op| {
            op.kind() == Kind::Send
                && (op.request().has(flag::INJECT) || has_started && !is_refused)
        };
        for queued in session.backlog.to_vec() {
            if let Some(op) = cx
                .ops
                .pending(queued)
                .filter(|op| op.state() == State::Queued)
            {
                let session = &mut cx.sessions[id];
                session
                    .acks
                    .note_unreported(op.request().is_write().then_some(error));
                session.sequence.count_unsent(is_lost(op).into());
                cx.unqueue(queued, error);
            }
        }
    }

    /// A peer has lost its lane, or has been forgotten. It may push out the ones that went first.
    pub(super) fn note_departure(&mut self, id: SessionId) {
        if self.is_unwanted(id) {
            self.cx.sessions.note_departure(id);
        }
        // Two for each, so that the list shrinks again once messages have been taken.
        for _ in 0..2 {
            let Some(id) = self
                .cx
                .sessions
                .pop_departed()
                .filter(|&id| self.is_unwanted(id))
            else {
                continue;
            };
            let is_in_use = self.cx.sessions[id].receive_credit.held().headers > 0
                || self.cx.ops.all_pending().any(|(_, op)| op.session() == id);
            match is_in_use {
                true => self.cx.sessions.note_departure(id),
                false => self.cx.sessions.free(id),
            }
        }
    }

    /// Whether it has no lane, and has been forgotten or only ever called this endpoint unasked.
    fn is_unwanted(&self, id: SessionId) -> bool {
        let session = &self.cx.sessions[id];
        let is_unasked =
            session.name.address().is_none() && self.cx.setup.policy.redials && id != SELF;
        let is_gone = session.lane().is_none() && !self.connector.is_dialling(id);
        is_gone && (is_unasked || !self.cx.sessions.is_live(id))
    }
}
