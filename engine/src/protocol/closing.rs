//! Ending links: by goodbye, by loss, and when the endpoint closes.

use super::frame::{Frame, Outcome};
use super::link::{Link, Parsing};
use super::ops::{Op, State, mark};
use super::peers::Standing;
use super::put_back::Heir;
use super::transmit::emit;
use super::{Core, SELF};
use crate::operation::flag;
use crate::wire::{Parting, Wire};
use crate::{Cause, Error, Event, Fate, Kind, Level, OpId};

impl Op {
    /// Whether this is a send that its user takes to be done, though its data has yet to leave.
    fn is_owed(&self) -> bool {
        self.request.has(flag::LINGER)
            || self.request.has(flag::INJECT) && self.request.level == Level::Reusable
    }

    fn awaits_receipt(&self) -> bool {
        self.state == State::Unacknowledged && self.request.kind == Kind::Send
    }

    /// Whether the wire has yet to send bytes of it that the peer is not waiting for.
    fn is_leaving_unasked(&self) -> bool {
        self.state == State::Releasing
            && self.marks & (mark::UNSENT | mark::END_HEARD) == mark::UNSENT
    }
}

impl Core {
    /// Accepts no more operations, and starts saying goodbye.
    pub fn begin_close(&mut self, wire: &mut impl Wire) {
        self.closing = true;
        self.parked = true;
        for index in self
            .peers
            .iter()
            .map(|peer| peer.handle.index)
            .collect::<Vec<_>>()
        {
            let peer = &mut self.peers[index];
            let link = &mut peer.link;
            link.express = None;
            if link.id.is_some() {
                self.part_with(index);
                // Two endpoints that close at once must not each wait for the other to receive.
                self.disown_arrivals(index, Error::Closed, Some(Outcome::Closed));
            } else if link.queued == 0 && peer.dial.as_ref().is_some_and(|dial| !dial.proof_sent) {
                // Once it has sent its proof, the peer may take a dial for a link, and is owed a goodbye.
                self.stop_dialling(wire, index, Error::Closed);
            }
        }
        // No receive will come for them, and their senders may need the credit in order to finish.
        self.drop_arrivals(|_| true, None);
        for index in std::mem::take(&mut self.starving) {
            self.overdraw(index);
        }
    }

    /// Whether an injected send has yet to hand over its data.
    pub fn owes_data(&self) -> bool {
        self.ops.all_pending().any(|(_, op)| op.is_owed())
    }

    /// Whether every link has ended.
    pub fn has_parted(&self) -> bool {
        self.peers
            .iter()
            .all(|peer| peer.link.id.is_none() && peer.dial.is_none())
    }

    /// Cuts what is left. Returns whether every peer confirmed that it has what was sent.
    pub fn finish_close(&mut self, wire: &mut impl Wire) -> Result<(), Error> {
        let timed_out = (!self.has_parted()).then_some(Error::TimedOut(Fate::MayHaveTakenEffect));
        for index in self
            .peers
            .iter()
            .map(|peer| peer.handle.index)
            .collect::<Vec<_>>()
        {
            let peer = &self.peers[index];
            if peer.link.id.is_some() || peer.dial.is_some() {
                // What the kernel has taken may still reach a peer that is only slow.
                self.end_link(wire, index, Parting::Graceful, Error::Closed);
            }
        }
        self.drop_handshakes(wire);
        for id in self.ops.all_pending().map(|(id, _)| id).collect::<Vec<_>>() {
            if self.ops.is(id, State::Posted) {
                self.unpost(id.slot(), Error::Closed);
            }
        }
        self.unconfirmed.or(timed_out).map_or(Ok(()), Err)
    }

    /// Whether the wire holds no operation's memory.
    pub fn is_drained(&self) -> bool {
        self.releasing.is_empty()
    }

    pub fn can_leak_held_memory(&self) -> bool {
        (self.ops.all_pending()).all(|(_, op)| op.request.memory.can_be_leaked())
    }

    /// Gives up for good the memory that could not be shown to be released.
    pub fn leak_held_memory(&mut self) {
        self.ops.leak_pending();
    }

    pub(super) fn part_with(&mut self, index: u32) {
        if !self.parting.contains(&index) {
            self.parting.push(index);
        }
        self.peers.mark_dirty(index);
    }

    /// A send that held up the answer to a goodbye may have ended.
    pub(super) fn retry_goodbye(&mut self, index: u32) {
        if self.peers[index].link.goodbye_heard {
            self.peers.mark_dirty(index);
        }
    }

    pub(super) fn on_goodbye(&mut self, index: u32) {
        let link = &mut self.peers[index].link;
        (link.goodbye_heard, link.express) = (true, None);
        self.disown_arrivals(index, Error::PeerClosed, None);
        self.part_with(index);
    }

    /// Says goodbye on each parting link that has gone quiet, and ends those where both have.
    pub(super) fn say_goodbyes(&mut self, wire: &mut impl Wire) {
        if self.parting.is_empty() {
            return;
        }
        // Matched transfers and completed sends finish first: a peer reads until it hears a goodbye.
        let holds_up = |op: &&Op| {
            op.marked(mark::ON_LINK) && (op.marked(mark::RESPONDER) || op.is_owed())
                || op.is_leaving_unasked()
                // Only the answer waits for a receipt. The first goodbye must not need the peer.
                || op.awaits_receipt() && !self.closing
        };
        let busy: foldhash::HashSet<u32> = self
            .ops
            .all_pending()
            .map(|(_, op)| op)
            .filter(holds_up)
            .map(Op::peer)
            .collect();
        for index in std::mem::take(&mut self.parting) {
            let link = &mut self.peers[index].link;
            let Some(id) = link.id else { continue };
            // A peer that is leaving posts no receive, and so frees no more credit.
            let starved = link.goodbye_heard && link.credit.headers == 0;
            let quiet =
                link.control.is_empty() && !link.status_due && (link.queued == 0 || starved);
            if !link.goodbye_sent && quiet && !busy.contains(&index) {
                link.goodbye_sent = emit(wire, id, Frame::Goodbye);
                self.steps += u64::from(link.goodbye_sent);
                if !link.goodbye_sent {
                    self.peers.mark_dirty(index);
                }
            }
            let link = &self.peers[index].link;
            if link.goodbye_sent && link.goodbye_heard {
                self.peer_left(wire, index)
            } else {
                self.parting.push(index)
            }
        }
    }

    fn peer_left(&mut self, wire: &mut impl Wire, index: u32) {
        let error = match self.closing {
            true => Error::Closed,
            false => Error::PeerClosed,
        };
        self.set_standing(index, Standing::Closed);
        self.end_link(wire, index, Parting::Graceful, error);
        self.note_departure(index);
    }

    /// A link or a dial has failed.
    pub(super) fn peer_lost(&mut self, wire: &mut impl Wire, index: u32, cause: Cause) {
        if self.peers[index].link.goodbye_heard {
            return self.peer_left(wire, index);
        }
        if self.closing {
            self.unconfirmed.get_or_insert(Error::PeerDown(cause));
        }
        self.set_standing(index, Standing::Down(cause));
        self.end_link(wire, index, Parting::Reset, Error::PeerDown(cause));
        self.note_departure(index);
    }

    /// Records how a peer's link stands, for each of its handles, and reports what is news.
    pub(super) fn set_standing(&mut self, index: u32, standing: Standing) {
        for handle in self
            .peers
            .handles_of(index)
            .into_iter()
            .filter(|&it| it != SELF)
        {
            let state = &mut self.peers[handle];
            let peer = state.handle;
            let event = match (std::mem::replace(&mut state.standing, standing), standing) {
                (Standing::Down(_), Standing::Down(_)) | (_, Standing::Good) => continue,
                (_, Standing::Down(cause)) => {
                    crate::log::info!("{peer} is down: {cause}");
                    Event::PeerDown { peer, cause }
                }
                (_, Standing::Closed) => Event::PeerClosed { peer },
            };
            // A user who never looks must not lose memory to a peer that keeps coming and going.
            if self.events.len() >= self.setup.queue_depth.max(1 << 16) {
                self.events.pop_front();
            }
            self.events.push_back(event);
        }
    }

    /// Closes a peer's link or dial, and ends every operation toward it with `error`.
    pub(super) fn end_link(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        how: Parting,
        error: Error,
    ) {
        self.log_loss(index, error);
        self.abandon_dial(wire, index);
        if matches!(error, Error::PeerDown(_) | Error::LinkReset) {
            self.mark_losses(index);
        }
        self.disown_arrivals(index, error, None);
        let ours = |op: &Op| op.peer() == index && op.state != State::Queued;
        let started: Vec<OpId> = self
            .ops
            .all_pending()
            .filter(|(_, op)| ours(op))
            .map(|(id, _)| id)
            .collect();
        // No farewells: there is no link to send them on.
        started
            .iter()
            .for_each(|id| self.ops[id.slot()].marks &= !mark::ON_LINK);
        started.into_iter().for_each(|id| self.cut_off(id, error));
        self.fail_backlog(index, error);
        // The next link may come before `say_goodbyes` runs, and is owed no goodbye.
        self.parting.retain(|&other| other != index);

        let peer = &mut self.peers[index];
        peer.close_history();
        let Link {
            id,
            parsing,
            ledger,
            ..
        } = std::mem::take(&mut peer.link);
        if !ledger.settled(ledger.last_write) {
            peer.unreported.get_or_insert(error);
        }
        self.peers.disband(index);
        let unfinished = match parsing {
            Parsing::Partial { buffer, .. } => Some(buffer),
            Parsing::Unmatched(message) => message.copy.into_buffer(),
            Parsing::Boundary | Parsing::Payload { .. } => None,
        };
        if let Some(buffer) = unfinished {
            self.spare.give(buffer);
        }
        if let Some(id) = id {
            self.close_connection(wire, id, how);
        }
        self.steps += 1;
    }

    /// An embedder that never dials again takes a loss for the peer's end, and reports it itself.
    fn log_loss(&self, index: u32, error: Error) {
        let peer = &self.peers[index];
        let why: &dyn std::fmt::Display = match &error {
            Error::PeerDown(cause) => cause,
            Error::LinkReset => &"it was reset",
            _ => return,
        };
        if peer.link.id.is_some()
            && !peer.link.goodbye_heard
            && self.setup.redials
            && self.logs_losses
        {
            let name = super::report::name(peer);
            crate::log::error!("lost the link to {name}, and any messages on their way: {why}");
        }
    }

    fn cut_off(&mut self, id: OpId, error: Error) {
        let Some(state) = self.ops.pending(id).map(|op| op.state) else {
            return;
        };
        let op = &mut self.ops[id.slot()];
        if matches!(self.heirs.get(&id), Some(Heir::Arrival(_))) && state != State::Releasing {
            self.peers[op.peer()].uncount_arrival();
        }
        let awaits_successor = self.awaits_successors && self.peers[op.peer()].is_named();
        match state {
            State::Posted if error == Error::PeerClosed && awaits_successor => {}
            State::Posted => self.unpost(id.slot(), error),
            // A goodbye comes after the data that the peer asked for, though the kernel may not know.
            State::Releasing if error == Error::PeerClosed && !op.is_leaving_unasked() => {}
            State::Releasing if op.marked(mark::UNSENT) => op.error = op.error.or(Some(error)),
            // The last two end with their pieces and their keeper.
            State::Releasing | State::Exhausted | State::Collecting => {}
            State::Withdrawing => self.finish(id.slot(), Ok(()), None),
            _ => self.finish(id.slot(), Err(error), None),
        }
    }

    pub(super) fn fail_backlog(&mut self, index: u32, error: Error) {
        for id in std::mem::take(&mut self.peers[index].link.backlog) {
            if self.ops.is(id, State::Queued) {
                if self.ops[id.slot()].request.is_write() {
                    self.peers[index].unreported.get_or_insert(error);
                }
                self.peers[index].count_unsent(&self.ops[id.slot()], error, self.setup.elastic);
                self.unqueue(id.slot(), error);
            }
        }
    }
}
