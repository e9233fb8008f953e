//! Stopping an operation within the grace, with no help from the peer; and deadlines.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use super::Core;
use super::frame::Outcome;
use super::inspect::note;
use super::ops::{State, mark};
use crate::wire::{Hold, Parting, Wire};
use crate::{Error, Fate, Kind, OpId, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Deadline,
    /// Most of the grace has passed. The rest is left for a reset to drain.
    Grace {
        timed_out: bool,
    },
    /// A matched receive is cancelled if its link's `data_heard` still has this value.
    Stall(u64),
    /// A receive was pulling its bytes when it was stopped, and was left to finish.
    Pulling {
        timed_out: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// An ended operation's entry stays until it reaches the top, or the heap is swept.
    heap: BinaryHeap<Reverse<(Instant, OpId, Alarm)>>,
    /// When a sender in mid-message will count as stalled.
    pub give_way: Option<Instant>,
    /// The earliest of these and of the connections' timers.
    pub due: Option<Instant>,
}

fn stopped(timed_out: bool) -> Error {
    match timed_out {
        true => Error::TimedOut(Fate::MayHaveTakenEffect),
        false => Error::Cancelled(Fate::MayHaveTakenEffect),
    }
}

impl Core {
    /// Returns whether the operation had yet to end.
    pub fn cancel(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let pending = self.cancel_one_of_many(wire, id);
        self.rematch();
        pending
    }

    /// As [`Core::cancel`], but [`Core::rematch`] must follow.
    pub fn cancel_one_of_many(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let hidden = |op: &super::ops::Op| {
            op.request
                .has(crate::operation::flag::HIDDEN | crate::operation::flag::BORROWED)
        };
        let pending = self.ops.pending(id).is_some_and(|op| !hidden(op));
        if pending {
            self.stop(wire, id, Error::Cancelled(Fate::MayHaveTakenEffect));
        }
        pending
    }

    /// As [`Core::cancel`], but a message that has matched goes on for as long as data comes.
    pub fn cancel_unless_arriving(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        match self.ops.pending(id).map(|op| (op.request.kind, op.state)) {
            Some((Kind::Receive, State::Receiving | State::Transferring | State::Collecting)) => {
                self.watch_for_stall(wire, id)
            }
            Some((Kind::ReceiveMany, state)) if self.ops[id.slot()].progress.family > 0 => {
                if state == State::Posted {
                    self.unpost(id.slot(), Error::Cancelled(Fate::MayHaveTakenEffect));
                }
                for piece in self.pieces_of(id.slot()) {
                    self.watch_for_stall(wire, piece);
                }
            }
            _ => return self.cancel(wire, id),
        }
        true
    }

    fn watch_for_stall(&mut self, wire: &mut impl Wire, id: OpId) {
        let heard = self.peers[self.ops[id.slot()].peer()].link.data_heard;
        let at = wire.now() + self.setup.cancel_grace * 3 / 4;
        self.set_alarm(id, at, Alarm::Stall(heard));
    }

    fn stop_if_stalled(&mut self, wire: &mut impl Wire, id: OpId, heard: u64) {
        let Some(op) = self.ops.pending(id) else {
            return;
        };
        // A direct transfer needs nothing from the peer.
        if op.state == State::Transferring || self.peers[op.peer()].link.data_heard != heard {
            self.watch_for_stall(wire, id)
        } else {
            self.stop(wire, id, Error::Cancelled(Fate::MayHaveTakenEffect))
        }
    }

    pub(super) fn set_deadline(&mut self, id: OpId, deadline: Instant) {
        self.set_alarm(id, deadline, Alarm::Deadline);
    }

    fn set_alarm(&mut self, id: OpId, at: Instant, alarm: Alarm) {
        if self.ops.pending(id).is_some() {
            self.timers.heap.push(Reverse((at, id, alarm)));
            self.refresh_due();
        }
    }

    pub(super) fn refresh_due(&mut self) {
        let alarm = self.timers.heap.peek().map(|Reverse((at, ..))| *at);
        let all = [alarm, self.timers.give_way, self.connections.due];
        self.timers.due = all.into_iter().flatten().min();
    }

    /// Drops the alarms of ended operations, at a constant cost for each.
    pub(super) fn prune_timers(&mut self) {
        let (heap, ops) = (&mut self.timers.heap, &self.ops);
        if heap.len() > 4 * ops.live() + 64 {
            heap.retain(|Reverse((_, id, _))| ops.pending(*id).is_some());
        }
        while heap
            .peek()
            .is_some_and(|Reverse((_, id, _))| ops.pending(*id).is_none())
        {
            heap.pop();
        }
        self.refresh_due();
    }

    pub(super) fn fire_timers(&mut self, wire: &mut impl Wire) {
        if self.timers.heap.is_empty() {
            return;
        }
        let now = wire.now();
        while let Some(&Reverse((_, id, alarm))) = self
            .timers
            .heap
            .peek()
            .filter(|Reverse((at, ..))| *at <= now)
        {
            self.timers.heap.pop();
            self.steps += 1;
            match alarm {
                Alarm::Deadline => self.stop(wire, id, Error::TimedOut(Fate::MayHaveTakenEffect)),
                Alarm::Grace { timed_out } => self.force(wire, id, timed_out),
                Alarm::Stall(heard) => self.stop_if_stalled(wire, id, heard),
                Alarm::Pulling { timed_out } => self.stop_pulling(wire, id, timed_out),
            }
            self.rematch();
        }
    }

    /// Stops an operation in any state. It ends with `error`, unless it succeeds first.
    pub(super) fn stop(&mut self, wire: &mut impl Wire, id: OpId, error: Error) {
        let stoppable = |op: &&super::ops::Op| !op.marked(mark::STOPPING | mark::KEEPER);
        let Some(op) = self.ops.pending(id).filter(stoppable) else {
            return;
        };
        let timed_out = matches!(error, Error::TimedOut(_));
        let (slot, index, kind, untouched) = (
            id.slot(),
            op.peer(),
            op.request.kind,
            op.progress.cursor == 0,
        );
        let never_started = error.with_fate(Fate::NeverStarted);
        let tell = Some(Outcome::of(error));
        match op.state {
            _ if op.is_matched() && op.is_pulling() => {
                let at = wire.now() + self.setup.cancel_grace * 3 / 4;
                return self.set_alarm(id, at, Alarm::Pulling { timed_out });
            }
            _ if op.is_matched() => {
                self.put_back(id);
                self.ops[slot].len = 0;
                self.finish(slot, Err(never_started), None)
            }
            State::Queued => self.unqueue(slot, never_started),
            State::Posted if kind == Kind::ReceiveMany => {
                self.stop_pieces(wire, slot, if untouched { never_started } else { error })
            }
            State::Exhausted => self.stop_pieces(wire, slot, error),
            State::Posted => self.unpost(slot, never_started),
            State::Unacknowledged => {
                // A refusal that this flush would have reported goes to the next one.
                let refusal = self.ops[slot].error.take().filter(|_| kind == Kind::Flush);
                refusal
                    .into_iter()
                    .for_each(|refusal| self.report_to_flush_after(index, id, refusal));
                self.finish(slot, Err(error), None);
                self.retry_goodbye(index);
            }
            State::Waiting if kind == Kind::Send => {
                let op = &mut self.ops[slot];
                (op.state, op.error, op.progress.farewell) =
                    (State::Withdrawing, Some(error), tell);
                self.send_farewell(slot);
            }
            State::Waiting if untouched && kind != Kind::Recall => {
                self.finish(slot, Err(never_started), tell)
            }
            State::Waiting | State::Sending | State::Receiving | State::Transferring => {
                self.finish(slot, Err(error), tell)
            }
            State::Releasing | State::Withdrawing | State::Collecting => {}
            State::Done | State::Free => {}
        }
        if self.ops.pending(id).is_none() {
            return;
        }
        self.ops[slot].marks |= mark::STOPPING;
        if !self.ops.is(id, State::Releasing) || self.try_release(wire, id) != Hold::Nobody {
            self.set_alarm(
                id,
                wire.now() + self.setup.cancel_grace * 3 / 4,
                Alarm::Grace { timed_out },
            );
        }
    }

    /// The grace is nearly over. A copy between processes is sure to end, but a NIC's read is not.
    fn stop_pulling(&mut self, wire: &mut impl Wire, id: OpId, timed_out: bool) {
        let Some(op) = self.ops.pending(id) else {
            return;
        };
        let error = stopped(timed_out);
        if op.is_matched() && op.is_pulling() && op.progress.link.transport != Transport::Shm {
            self.finish(id.slot(), Err(error), Some(Outcome::Withdrawn));
            self.ops[id.slot()].marks |= mark::STOPPING;
        } else {
            self.stop(wire, id, error);
        }
        self.force(wire, id, timed_out);
    }

    /// Ends an operation that is still in its peer's backlog.
    pub(super) fn unqueue(&mut self, slot: u32, error: Error) {
        let op = &self.ops[slot];
        let (index, reserved) = (op.peer(), u64::from(op.request.needs_header_credit()));
        self.finish(slot, Err(error), None);
        let link = &mut self.peers[index].link;
        link.queued -= 1;
        link.reserved -= reserved;
        if link.backlog.len() > 2 * link.queued + 16 {
            link.backlog.retain(|&id| self.ops.is(id, State::Queued));
        }
        self.peers.mark_dirty(index);
    }

    /// Ends a receive that is still posted. A buffer for many messages first waits for its pieces.
    pub(super) fn unpost(&mut self, slot: u32, error: Error) {
        self.queue_fresh();
        note!(self, Unposted(self.ops[slot].request.context));
        let op = &mut self.ops[slot];
        if op.request.kind == Kind::ReceiveMany {
            op.error = Some(error);
            return self.exhaust(slot);
        }
        (op.len, op.message_len) = (0, 0);
        self.posted[op.request.space()].remove(slot);
        self.finish(slot, Err(error), None);
    }

    fn pieces_of(&self, slot: u32) -> Vec<OpId> {
        let ours =
            |op: &super::ops::Op| op.request.kind == Kind::Piece && op.progress.family == slot;
        let pieces = self.ops.all_pending().filter(|(_, op)| ours(op));
        pieces.map(|(id, _)| id).collect()
    }

    fn stop_pieces(&mut self, wire: &mut impl Wire, slot: u32, error: Error) {
        let pieces = self.pieces_of(slot);
        if self.ops[slot].state == State::Posted {
            self.unpost(slot, error);
        }
        for piece in pieces {
            self.stop(wire, piece, error.with_fate(Fate::MayHaveTakenEffect));
        }
    }

    /// The grace is nearly over: stop waiting for the peer, and take the memory back by force.
    fn force(&mut self, wire: &mut impl Wire, id: OpId, timed_out: bool) {
        if self.ops.is(id, State::Withdrawing) {
            self.finish(id.slot(), Ok(()), None);
        }
        if !self.ops.is(id, State::Releasing) || self.try_release(wire, id) != Hold::Device {
            return;
        }
        let op = &mut self.ops[id.slot()];
        if op.marked(mark::ON_LINK) {
            if op.marked(mark::UNSENT) {
                op.error.get_or_insert(stopped(timed_out));
            }
            let index = op.peer();
            crate::log::info!(
                "resetting the link to peer {index}, which holds a cancelled operation's memory"
            );
            self.end_link(wire, index, Parting::Reset, Error::LinkReset);
            self.note_departure(index);
        }
    }
}
