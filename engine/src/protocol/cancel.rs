//! Stopping an operation within the grace, with no help from the peer.

use super::frame::Outcome;
use super::operations::{Alarm, Op, State};
use super::{Protocol, rma};
use crate::operation::flag;
use crate::wire::{Hold, Wire};
use crate::{Completion, Error, Fate, Kind, MessageId, OpId, Transport};

fn stopped(timed_out: bool) -> Error {
    match timed_out {
        true => Error::TimedOut(Fate::MayHaveTakenEffect),
        false => Error::Cancelled(Fate::MayHaveTakenEffect),
    }
}

impl Protocol {
    /// Returns whether the operation had yet to end.
    pub fn cancel(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let was_pending = self.stop_for_user(wire, id);
        self.rematch();
        was_pending
    }

    fn stop_for_user(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let is_users = |op: &Op| !op.request().has(flag::HIDDEN | flag::BORROWED);
        let is_pending = self.cx.ops.pending(id).is_some_and(is_users);
        if is_pending {
            self.stop(wire, id, stopped(false));
        }
        is_pending
    }

    /// Cancels a receive that has not matched, or an operation of which nothing has left.
    pub fn cancel_unstarted(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let is_unstarted = self.cx.ops.is(id, State::Queued) || self.cx.ops.is(id, State::Posted);
        is_unstarted && self.cancel(wire, id)
    }

    /// As [`Protocol::cancel`], but a message that has matched goes on for as long as data comes.
    pub fn cancel_unless_arriving(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        match self.cx.ops.pending(id) {
            Some(op) if op.kind() == Kind::Receive && op.is_matched() => {
                self.watch_for_stall(wire, id)
            }
            Some(op) if op.kind() == Kind::ReceiveMany && op.has_pieces() => {
                if op.state() == State::Posted {
                    self.tagged.unpost(&mut self.cx, id, stopped(false));
                }
                for piece in self.pieces_of(id) {
                    self.watch_for_stall(wire, piece);
                }
            }
            _ => return self.cancel(wire, id),
        }
        true
    }

    /// Cancels an operation that nobody waits for. Returns whether it will still have a completion.
    /// [`Protocol::rematch`] must follow.
    pub fn abandon(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let is_hidden = self.tagged.abandon(&mut self.cx, id);
        if !is_hidden {
            self.stop_for_user(wire, id);
        }
        !is_hidden
    }

    /// [`Protocol::rematch`] must follow.
    pub fn give_back(&mut self, done: &Completion, buffer: Option<&[u8]>) {
        self.tagged.give_back(&mut self.cx, done, buffer);
    }

    /// Offers the messages that have been put back to the posted receives.
    #[inline]
    pub fn rematch(&mut self) {
        self.tagged.rematch(&mut self.cx);
        self.tagged.settle(&mut self.cx);
    }

    pub fn message_id(&self, id: OpId) -> Option<MessageId> {
        self.cx.ops.unreaped(id)?.request().message_id()
    }

    pub(super) fn fire_alarms(&mut self, wire: &mut impl Wire) {
        let now = wire.now();
        while let Some((id, alarm)) = self.cx.timers.pop(now) {
            self.cx.note_moved();
            match alarm {
                Alarm::Deadline => self.stop(wire, id, stopped(true)),
                Alarm::Grace => self.force(wire, id),
                Alarm::Stall(heard) => self.stop_if_stalled(wire, id, heard),
                Alarm::Importing { timed_out } => self.stop_importing(wire, id, timed_out),
            }
            self.rematch();
        }
    }

    /// Most of the grace is for the peer. The rest is left for a reset to drain.
    fn after_grace(&mut self, wire: &mut impl Wire, id: OpId, alarm: Alarm) {
        let at = wire.now() + self.cx.setup.cancel_grace * 3 / 4;
        self.cx.set_alarm(id, at, alarm);
    }

    fn watch_for_stall(&mut self, wire: &mut impl Wire, id: OpId) {
        let heard = self.cx.sessions[self.cx.ops[id].session()]
            .transfers
            .data_heard();
        self.after_grace(wire, id, Alarm::Stall(heard));
    }

    fn stop_if_stalled(&mut self, wire: &mut impl Wire, id: OpId, heard: u64) {
        let Some(op) = self.cx.ops.pending(id) else {
            return;
        };
        // A direct transfer needs nothing from the peer.
        let has_heard = self.cx.sessions[op.session()].transfers.data_heard() != heard;
        match op.state() == State::Importing || has_heard {
            true => self.watch_for_stall(wire, id),
            false => self.stop(wire, id, stopped(false)),
        }
    }

    /// Stops an operation in any state. It ends with `error`, unless it succeeds first.
    pub(super) fn stop(&mut self, wire: &mut impl Wire, id: OpId, error: Error) {
        let cx = &mut self.cx;
        let Some(op) = cx
            .ops
            .pending(id)
            .filter(|op| !op.is_stopping() && !op.is_bounce())
        else {
            return;
        };
        let timed_out = matches!(error, Error::TimedOut(_));
        let (session, kind, is_untouched) = (op.session(), op.kind(), op.cursor() == 0);
        let was_one_sided = kind == Kind::Put && cx.sessions[session].mappings.flights.has(id);
        let (never_started, fin) = (
            error.with_fate(Fate::NeverStarted),
            Some(Outcome::of(error)),
        );
        match op.state() {
            _ if op.is_matched() && op.is_moving() => {
                return self.after_grace(wire, id, Alarm::Importing { timed_out });
            }
            _ if op.is_matched() => {
                self.tagged.put_back(cx, id);
                cx.ops[id].shorten(0);
                cx.finish(id, Err(never_started), None)
            }
            State::Queued => cx.unqueue(id, never_started),
            State::Posted | State::Exhausted if kind == Kind::ReceiveMany => {
                let is_untouched = is_untouched && op.state() == State::Posted;
                self.stop_pieces(wire, id, if is_untouched { never_started } else { error })
            }
            State::Posted => self.tagged.unpost(cx, id, never_started),
            State::Unacknowledged | State::Staged => {
                if kind == Kind::Flush {
                    rma::flush::pass_on_refusal(cx, id);
                }
                cx.finish(id, Err(error), None);
                self.retry_goodbye(session);
            }
            State::Waiting if kind == Kind::Send => {
                let op = &mut cx.ops[id];
                op.enter(State::Withdrawing);
                op.set_error(Some(error));
                op.owe_fin(fin);
                cx.send_fin(id);
            }
            State::Waiting if is_untouched && kind != Kind::Recall && !was_one_sided => {
                cx.finish(id, Err(never_started), fin)
            }
            State::Waiting | State::Sending | State::Receiving | State::Importing => {
                cx.finish(id, Err(error), fin)
            }
            State::Releasing | State::Withdrawing | State::Collecting | State::Exhausted => {}
            State::Done | State::Free => unreachable!("it is pending"),
        }
        if self.cx.ops.pending(id).is_some() {
            self.cx.ops[id].begin_stopping();
            if !self.cx.ops.is(id, State::Releasing)
                || self.cx.try_release(wire, id) != Hold::Nobody
            {
                self.after_grace(wire, id, Alarm::Grace);
            }
        }
    }

    fn pieces_of(&mut self, buffer: OpId) -> Vec<OpId> {
        self.cx.ops.select(|op| op.parent() == Some(buffer.slot()))
    }

    fn stop_pieces(&mut self, wire: &mut impl Wire, buffer: OpId, error: Error) {
        let pieces = self.pieces_of(buffer);
        if self.cx.ops.is(buffer, State::Posted) {
            self.tagged.unpost(&mut self.cx, buffer, error);
        }
        for piece in pieces {
            self.stop(wire, piece, error.with_fate(Fate::MayHaveTakenEffect));
        }
    }

    /// The grace is nearly over. A copy by CMA is sure to end, but a NIC's read is not.
    fn stop_importing(&mut self, wire: &mut impl Wire, id: OpId, timed_out: bool) {
        let Some(op) = self.cx.ops.pending(id) else {
            return;
        };
        let is_on_a_nic = op
            .holder()
            .is_some_and(|lane| lane.transport != Transport::Shm);
        if op.is_matched() && op.is_moving() && is_on_a_nic {
            self.cx
                .finish(id, Err(stopped(timed_out)), Some(Outcome::Withdrawn));
            self.cx.ops[id].begin_stopping();
        } else {
            self.stop(wire, id, stopped(timed_out));
        }
        self.force(wire, id);
    }

    /// The grace is nearly over: stop waiting for the peer, and take the memory back by force.
    fn force(&mut self, wire: &mut impl Wire, id: OpId) {
        let cx = &mut self.cx;
        if cx.ops.is(id, State::Withdrawing) {
            cx.finish(id, Ok(()), None);
        }
        let is_held = cx.ops.is(id, State::Releasing) && cx.try_release(wire, id) == Hold::Device;
        if is_held && cx.ops[id].transfer().is_some() {
            let session = cx.ops[id].session();
            // An earlier lane that still holds it has been reset already.
            if cx.sessions[session].live_lane().is_some()
                && !cx.sessions[session].link.held.contains(&id)
            {
                crate::log::info!(
                    "resetting the lane to {}, which holds a cancelled operation's memory",
                    cx.sessions[session]
                );
                self.connector.reset_lane(cx, wire, session);
            }
        }
    }
}
