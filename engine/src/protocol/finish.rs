//! Ending an operation exactly once, and only when nothing can touch its memory.

use super::Core;
use super::frame::{Frame, Outcome};
use super::ops::{State, mark};
use crate::operation::flag;
use crate::wire::{Hold, Release, Wire};
use crate::{Error, Kind, OpId};

/// The flags that make completing an operation more than queueing it.
pub(super) const UNUSUAL: u16 =
    flag::SILENT | flag::COUNTED | flag::COPIED | flag::HIDDEN | flag::BORROWED | flag::DEADLINE;

impl Core {
    /// Hands an operation to its user. It must be on no link and in no queue.
    #[inline(always)]
    pub(super) fn complete(&mut self, slot: u32) {
        if self.ops[slot].request.has(UNUSUAL) {
            self.complete_unusual(slot)
        } else {
            self.ops.push_done(slot)
        }
    }

    fn complete_unusual(&mut self, slot: u32) {
        if self.ops[slot].marked(mark::KEEPER) {
            self.keeper_ended(slot);
        }
        let op = &mut self.ops[slot];
        let (request, succeeded) = (&mut op.request, op.error.is_none());
        if request.has(flag::COPIED | flag::BORROWED) {
            // Dropping part of a region lets its deregistration end.
            request
                .memory
                .take()
                .into_buffer()
                .into_iter()
                .for_each(|copy| self.spare.give(copy));
        }
        let counter = request.counter.and_then(|id| self.counters.get(id));
        if let Some(counter) = counter {
            counter.bump(succeeded);
        }
        let (kind, peer, had_deadline) = (request.kind, request.peer, request.has(flag::DEADLINE));
        let notifies = kind == Kind::RemotePut && request.has(flag::DATA);
        let reported = match kind {
            Kind::RemotePut => notifies && succeeded,
            _ => !(request.has(flag::HIDDEN) || request.has(flag::SILENT) && succeeded),
        };
        let family = op.progress.family;
        if reported {
            self.ops.push_done(slot);
        } else {
            self.ops.remove(slot);
            if notifies {
                self.notification_reaped(peer);
            }
        }
        if kind == Kind::Piece {
            self.piece_ended(family);
        }
        if had_deadline {
            self.prune_timers();
        }
    }

    /// Decides how an operation ends. `tell` is what its peer should hear, if anything.
    pub(super) fn finish(&mut self, slot: u32, result: Result<(), Error>, tell: Option<Outcome>) {
        let id = self.ops.id(slot);
        let op = &mut self.ops[slot];
        // A success keeps what was found earlier: truncation, or a refusal that a flush must report.
        op.error = result.err().or(op.error);
        op.progress.farewell = tell;
        // A borrower's `End` says that the lender's memory is free, so it waits until that is true.
        if !op.marked(mark::BORROWER) {
            self.send_farewell(slot);
        }
        let op = &mut self.ops[slot];
        if op.marked(mark::HELD) {
            op.state = State::Releasing;
            self.releasing.push(id);
            self.parked = true;
        } else {
            self.retire(slot);
        }
    }

    pub(super) fn send_farewell(&mut self, slot: u32) {
        let op = &mut self.ops[slot];
        if let Some(outcome) = op.progress.farewell.take()
            && op.marks & (mark::ON_LINK | mark::END_SENT) == mark::ON_LINK
        {
            op.marks |= mark::END_SENT;
            self.peers.reply(
                op.peer(),
                Frame::End {
                    transfer: op.transfer(),
                    outcome,
                },
            );
        }
    }

    /// Takes an operation off its link's books, and completes it.
    fn retire(&mut self, slot: u32) {
        self.send_farewell(slot);
        let op = &self.ops[slot];
        if op.marked(mark::ON_LINK) {
            let link = &mut self.peers[op.peer()].link;
            let request = usize::from(op.marked(mark::REQUEST));
            if op.marked(mark::RESPONDER) {
                link.inbound.remove(&op.progress.transfer);
                link.serving -= request;
            } else {
                link.ledger.reads -= request;
            }
            self.peers.mark_dirty(op.peer());
        }
        let stopping = op.marked(mark::STOPPING);
        self.steps += 1;
        self.complete(slot);
        if stopping {
            self.prune_timers();
        }
    }

    pub(super) fn release_memory(&mut self, wire: &mut impl Wire) {
        let mut releasing = std::mem::take(&mut self.releasing);
        releasing.retain(|&id| {
            self.ops.is(id, State::Releasing) && self.try_release(wire, id) != Hold::Nobody
        });
        releasing.append(&mut self.releasing);
        self.releasing = releasing;
    }

    /// Asks the wire for the memory of an operation that is releasing, and ends it if it gets it.
    pub(super) fn try_release(&mut self, wire: &mut impl Wire, id: OpId) -> Hold {
        let op = &self.ops[id.slot()];
        let failed = op.error.is_some_and(|error| error != Error::Truncated);
        let why = Release {
            hurry: failed || op.marked(mark::STOPPING),
            returned: op.marked(mark::END_HEARD),
        };
        let hold = wire.release(op.progress.link, id, why);
        if hold == Hold::Nobody {
            self.retire(id.slot());
        }
        hold
    }
}
