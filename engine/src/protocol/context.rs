//! What every part of the protocol works on, and how an operation ends: exactly once, and only when
//! nothing can touch its memory.

use std::mem;
use std::time::{Duration, Instant};

use super::frame::Outcome;
use super::lane::{INTERRUPTED, Lane, Lanes};
use super::link::Lenders;
use super::operations::{Alarm, Op, Operations, State, Timers};
use super::session::{Credit, Session, SessionId, Sessions};
use crate::inspect::Sizes;
use crate::memory::Spare;
use crate::operation::flag;
use crate::types::{Counters, Token};
use crate::wire::{Hold, Wire};
use crate::{Address, Error, Kind, OpId};

/// The flags that make completing an operation more than queueing it.
pub const UNUSUAL: u16 = flag::COLLECTIVE
    | flag::SILENT
    | flag::COUNTED
    | flag::COPIED
    | flag::HIDDEN
    | flag::BORROWED
    | flag::DEADLINE;
/// The flags of an operation whose end is seen with no reaping.
const UNREAPED: u16 = flag::COUNTED | flag::COLLECTIVE;

/// Who this endpoint is, and the limits it keeps. Most are the settings of the same names.
#[derive(Clone)]
pub struct Setup {
    pub token: Token,
    /// Random, and never shown: the source of nonces.
    pub seed: [u8; 32],
    pub key: Option<[u8; 32]>,
    pub open: bool,
    /// Where peers reach it, without the token.
    pub address: Address,
    /// Equal on endpoints that share a loopback interface.
    pub host: u32,
    /// What its peers are to call it.
    pub label: crate::types::Label,
    pub no_connect: bool,
    pub firewalled: bool,
    pub queue_depth: usize,
    /// The room for each peer's unexpected messages.
    pub unexpected: Credit,
    pub unexpected_total: u64,
    pub transfer_window: usize,
    pub connect_timeout: Duration,
    pub peer_timeout: Duration,
    /// The most that a link keeps for sending again.
    pub replay_bytes: usize,
    pub cancel_grace: Duration,
    pub policy: crate::Policy,
}

/// Its public fields are its parts, which each keep their own rules.
pub struct Context {
    pub setup: Setup,
    pub ops: Operations,
    pub sessions: Sessions,
    pub lanes: Lanes,
    pub timers: Timers,
    pub counters: Counters,
    pub spare: Spare,
    /// For the payloads that links keep. Unlike the others, these outlast their operations.
    pub replay_copies: Spare,
    pub lenders: Lenders,
    /// Whether any operation or peer has ever been marked no-connect.
    pub has_forbidden_dials: bool,
    pub sizes: Sizes,
    #[cfg(test)]
    pub notes: Vec<super::inspect::Note>,
    /// The tags of the messages whose first fragments were gathered.
    #[cfg(test)]
    pub gathered: Vec<u64>,
    /// The tags and transfers of those whose copies have just filled.
    #[cfg(test)]
    pub filled: Vec<(u64, u64)>,
    /// The messages that a receive has taken while they were being gathered.
    #[cfg(test)]
    pub met_late: Vec<super::lane::Heading>,

    /// Operations whose memory the wire still holds.
    releasing: Vec<OpId>,
    /// Counted operations that have succeeded, if the next flush sends their frames.
    uncounted: Vec<OpId>,
    /// Bounce receives that have ended, and whose bytes have yet to be passed on.
    ended_bounces: Vec<OpId>,
    is_closing: bool,
    /// Whether a peer's put, get or atomic has come since this was last taken.
    pub was_accessed: bool,
    /// Whether a turn has work to retry, apart from the dirty sessions'.
    is_parked: bool,
    has_new_replies: bool,
    has_moved: bool,
}

/// Turns.
impl Context {
    /// `brand` is the generation that each kind of handle starts with.
    pub fn new(setup: Setup, brand: u32) -> Context {
        Context {
            ops: Operations::new(setup.queue_depth, brand),
            sessions: Sessions::new(
                super::session::Room::new(setup.unexpected, setup.unexpected_total),
                setup.queue_depth.max(1 << 16),
                brand,
            ),
            lanes: Lanes::default(),
            timers: Timers::default(),
            counters: Counters::new(brand),
            spare: Spare::default(),
            replay_copies: Spare::default(),
            has_forbidden_dials: false,
            sizes: Sizes::NONE,
            #[cfg(test)]
            notes: Vec::new(),
            #[cfg(test)]
            gathered: Vec::new(),
            #[cfg(test)]
            filled: Vec::new(),
            #[cfg(test)]
            met_late: Vec::new(),
            releasing: Vec::new(),
            lenders: Lenders::default(),
            uncounted: Vec::new(),
            ended_bounces: Vec::new(),
            is_closing: false,
            was_accessed: false,
            is_parked: false,
            has_new_replies: false,
            has_moved: false,
            setup,
        }
    }

    #[inline(always)]
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn begin_close(&mut self) {
        (self.is_closing, self.is_parked) = (true, true);
    }

    #[inline(always)]
    pub fn is_parked(&self) -> bool {
        self.is_parked
    }

    /// Asks for a turn.
    #[inline(always)]
    pub fn park(&mut self) {
        self.is_parked = true;
    }

    #[inline(always)]
    pub fn has_new_replies(&self) -> bool {
        self.has_new_replies
    }

    /// Taking a message may have made replies that its sender waits for.
    #[inline(always)]
    pub fn note_replies(&mut self, any: bool) {
        self.has_new_replies |= any;
    }

    /// Parked work has got somewhere.
    pub fn note_moved(&mut self) {
        self.has_moved = true;
    }

    pub fn begin_turn(&mut self) {
        (self.has_moved, self.has_new_replies) = (false, false);
    }

    /// Takes what the other parts need. Returns whether anything has moved.
    pub fn end_turn(&mut self, is_parked: bool, due: Option<Instant>) -> bool {
        debug_assert!(self.ended_bounces.is_empty());
        self.is_parked = is_parked || !self.releasing.is_empty() || !self.uncounted.is_empty();
        self.timers
            .set_other(due.into_iter().chain(self.lenders.due).min());
        self.has_moved
    }

    pub fn set_alarm(&mut self, id: OpId, at: Instant, alarm: Alarm) {
        if self.ops.pending(id).is_some() {
            self.timers.set(id, at, alarm);
        }
    }
}

/// Links.
impl Context {
    /// A session's place in its peer's stream, if it has a link.
    pub fn reader(&self, id: SessionId) -> Option<&Lane> {
        let session = &self.sessions[id];
        (session.link.parked.as_ref()).or_else(|| self.lanes.get(session.lane()?))
    }

    #[inline]
    pub fn reader_mut(&mut self, id: SessionId) -> Option<&mut Lane> {
        let session = &mut self.sessions[id];
        let lane = session.lane()?;
        self.lanes.get_mut(lane).or(session.link.parked.as_mut())
    }
}

/// As [`Wire::unsent`]. While a link is interrupted, nothing on it is known to have left.
fn unsent(wire: &mut impl Wire, session: &Session) -> Option<u64> {
    match session.link.is_interrupted {
        true => Some(INTERRUPTED),
        false => wire.unsent(session.lane()?),
    }
}

/// Ending operations.
impl Context {
    /// Decides how an operation ends. `fin` is what its peer should hear, if anything.
    pub fn finish(&mut self, id: OpId, result: Result<(), Error>, fin: Option<Outcome>) {
        let op = &mut self.ops[id];
        // A success keeps what was found earlier: truncation, or a refusal that a flush must report.
        op.set_error(result.err().or(op.error()));
        op.owe_fin(fin);
        // An importer's FIN says that the exporter's memory is free, so it waits until that is true.
        if !op.has_imported() {
            self.send_fin(id);
        }
        if self.ops[id].holder().is_some() || self.ops[id].has_lent() {
            self.ops[id].enter(State::Releasing);
            self.releasing.push(id);
            self.park();
        } else {
            self.retire(id);
        }
    }

    #[inline]
    pub fn send_fin(&mut self, id: OpId) {
        if let Some(fin) = self.ops[id].take_fin() {
            self.sessions.reply(self.ops[id].session(), fin);
        }
    }

    /// Ends an operation that is still in its session's backlog.
    pub fn unqueue(&mut self, id: OpId, error: Error) {
        let op = &self.ops[id];
        let (session, needs_credit) = (op.session(), op.request().needs_header_credit());
        self.finish(id, Err(error), None);
        self.leave_backlog(session, needs_credit);
        self.sessions.mark_dirty(session);
    }

    pub fn leave_backlog(&mut self, session: SessionId, needed_credit: bool) {
        let is_queued = |id| self.ops.is(id, State::Queued);
        self.sessions[session]
            .backlog
            .remove(needed_credit, is_queued);
    }

    pub fn release_memory(&mut self, wire: &mut impl Wire) {
        let mut releasing = mem::take(&mut self.releasing);
        self.lenders = Lenders::default();
        releasing.retain(|&id| {
            self.ops.is(id, State::Releasing) && self.try_release(wire, id) != Hold::Nobody
        });
        debug_assert!(self.releasing.is_empty());
        self.releasing = releasing;
    }

    /// Asks the wire for the memory of an operation that is releasing, and ends it if it gets it.
    pub fn try_release(&mut self, wire: &mut impl Wire, id: OpId) -> Hold {
        let op = &mut self.ops[id];
        let hold = (op.holder()).map_or(Hold::Nobody, |lane| wire.release(lane, id, op.release()));
        if hold == Hold::Nobody {
            op.note_let_go();
        }
        if op.has_lent() && !self.end_loans(wire, id) {
            return Hold::Device;
        }
        if hold == Hold::Nobody {
            self.ops[id].note_released();
            self.retire(id);
        }
        hold
    }

    /// Whether the wire holds no ended operation's memory.
    pub fn is_drained(&self) -> bool {
        self.releasing.is_empty()
    }

    /// Takes an operation off its session's books, and completes it.
    fn retire(&mut self, id: OpId) {
        self.send_fin(id);
        let op = &self.ops[id];
        if let Some(transfer) = op.transfer() {
            let session = &mut self.sessions[op.session()];
            match (transfer.to_origin, op.is_request()) {
                (true, is_request) => session.transfers.close(transfer.id, is_request),
                (false, true) => session.acks.close_read(),
                (false, false) => {}
            }
            self.sessions.mark_dirty(op.session());
        }
        let was_stopping = op.is_stopping();
        self.ops[id].leave_transfer();
        self.note_moved();
        self.complete(id);
        if was_stopping {
            self.timers.prune(&self.ops);
        }
    }

    /// Hands an operation to its user. It must be in no transfer and no queue.
    #[inline(always)]
    pub fn complete(&mut self, id: OpId) {
        debug_assert!(self.ops[id].transfer().is_none());
        if self.ops[id].request().has(UNUSUAL) {
            self.complete_unusual(id)
        } else {
            self.ops.push_done(id.slot())
        }
    }

    fn complete_unusual(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        let is_counted = op.request().has(UNREAPED) && !self.setup.policy.always_polled;
        if op.is_bounce() {
            op.enter(State::Done);
            self.ended_bounces.push(id);
        } else if is_counted && op.may_be_staged() && op.state() != State::Staged {
            // A count cannot be taken back, as a completion can until it is reaped.
            op.enter(State::Staged);
            self.uncounted.push(id);
            self.park();
        } else {
            self.report(id);
        }
    }

    #[inline(always)]
    pub fn next_ended_bounce(&mut self) -> Option<OpId> {
        self.ended_bounces.pop()
    }

    /// Does what the options of an operation that has ended ask for.
    pub fn report(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        let (succeeded, peer, parent) = (op.error().is_none(), op.request().peer, op.parent());
        let request = op.request_mut();
        // Dropping part of a region lets its deregistration end.
        if request.has(flag::COPIED | flag::BORROWED)
            && let Some(copy) = request.memory.take().into_buffer()
        {
            self.spare.give(copy);
        }
        if let Some(counter) = request.counter.and_then(|id| self.counters.get(id)) {
            counter.bump(succeeded);
        }
        let had_deadline = request.has(flag::DEADLINE);
        let notifies = request.kind == Kind::RemotePut && request.has(flag::DATA);
        let is_reported = match request.kind {
            Kind::RemotePut => notifies && succeeded,
            _ => !(request.has(flag::HIDDEN) || request.has(flag::SILENT) && succeeded),
        };
        if is_reported && request.has(flag::COLLECTIVE) {
            op.enter(State::Done);
        } else if is_reported {
            self.ops.push_done(id.slot());
            if notifies {
                self.sessions.expect_reaping(peer);
            }
        } else {
            self.ops.remove(id.slot());
            if notifies {
                self.sessions.free_notification(peer);
            }
        }
        if let Some(parent) = parent {
            self.ops[parent].piece_ended();
            self.complete_if_last_piece(self.ops.id(parent));
        }
        if had_deadline {
            self.timers.prune(&self.ops);
        }
    }

    /// A buffer for many messages ends after its last piece.
    pub fn complete_if_last_piece(&mut self, buffer: OpId) {
        if self.ops[buffer].sum_up_pieces() {
            self.complete(buffer);
        }
    }

    /// Replaces an injected operation's raw memory, which will not outlast the submission.
    pub fn copy_if_injected(&mut self, id: OpId) {
        let request = self.ops[id].request_mut();
        if request.has(flag::INJECT) && request.memory.is_raw() {
            let mut copy = self.spare.take(request.memory.len());
            request.memory.read(0, &mut copy);
            request.memory = copy.into();
            request.flags |= flag::COPIED;
        }
    }
}

/// What has completed must leave with no further call, so a send stays open while its frame is in
/// a lane that had no room for it.
impl Context {
    /// The wire has just been flushed. Returns whether an operation has ended for that.
    #[inline(always)]
    pub fn flushed(&mut self, wire: &mut impl Wire) -> bool {
        self.has_moved = false;
        if !self.releasing.is_empty() {
            self.release_memory(wire);
        }
        let may_reopen = self.ops.has_unflushed() && !self.setup.policy.always_polled;
        if may_reopen && wire.is_congested() || !self.uncounted.is_empty() {
            self.keep_staged(wire);
        }
        self.ops.note_flushed();
        self.has_moved
    }

    #[inline(never)]
    fn keep_staged(&mut self, wire: &mut impl Wire) {
        let mut staged = mem::take(&mut self.uncounted);
        if wire.is_congested() && !self.setup.policy.always_polled {
            let is_staged = |op: &Op| {
                let may_be = op.may_be_staged() && !op.request().has(UNREAPED);
                let session = op.request().peer.and_then(|peer| self.sessions.get(peer));
                may_be && session.and_then(|it| unsent(wire, it)).is_some()
            };
            staged.extend(self.ops.reopen(is_staged));
        }
        for id in staged.drain(..) {
            let Some(op) = self
                .ops
                .pending(id)
                .filter(|op| op.state() == State::Staged)
            else {
                continue;
            };
            let (session, deadline) = (op.session(), op.request().deadline);
            let Some(unsent) = unsent(wire, &self.sessions[session]) else {
                self.note_moved();
                self.complete(id);
                continue;
            };
            self.complete_sent(wire, session);
            (self.reader_mut(session).expect("it has a link")).keep_staged(id, unsent);
            self.sessions.mark_dirty(session);
            deadline.inspect(|&at| self.set_alarm(id, at, Alarm::Deadline));
        }
        self.uncounted = staged;
    }

    /// Completes a session's operations whose frames have left. Returns whether others still wait.
    #[inline]
    pub fn complete_sent(&mut self, wire: &mut impl Wire, session: SessionId) -> bool {
        let lane = self.sessions[session].flowing_lane();
        let Some(lane) = lane.filter(|&lane| self.lanes[lane].has_staged()) else {
            return false;
        };
        for id in self.lanes[lane].take_sent(wire.unsent(lane)) {
            if self.ops.is(id, State::Staged) {
                self.ops[id].note_sent();
                self.note_moved();
                self.complete(id);
            }
        }
        self.lanes[lane].has_staged()
    }
}
