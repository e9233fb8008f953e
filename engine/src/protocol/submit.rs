//! Accepting an operation: the short paths, the checks that can reject it, and the backlog.
//!
//! A short path does nothing unless it can do everything. They are inlined, so that a caller who
//! builds an operation in place pays for one kind only and never stores it. Taking its address for any
//! call would undo that, and so would a drop on unwinding. Check a change with callgrind.

use std::mem::ManuallyDrop;

use super::connect::may_dial;
use super::context::UNUSUAL;
use super::frame::Frame;
use super::operations::{Alarm, State};
use super::session::{SessionId, Standing};
use super::{Protocol, rma, tagged};
use crate::memory::RawSink;
use crate::operation::flag;
use crate::wire::Wire;
use crate::{
    Claim, Error, Filter, Kind, Memory, MessageId, OpId, Operation, Peer, Rejected, Route, Tag,
};

/// What even an empty inject is taken to cost while it waits.
const LEAST_COPY: usize = 64;
/// Waiting injects may take this many times the cap, since programs count on a burst never waiting.
const CAPS_OF_COPIES: u64 = 8;

/// The short paths.
impl Protocol {
    #[inline(always)]
    pub fn submit(&mut self, wire: &mut impl Wire, operation: Operation) -> Result<OpId, Rejected> {
        let mut operation = ManuallyDrop::new(operation);
        if operation.has(flag::NO_CONNECT) {
            self.cx.has_forbidden_dials = true;
        }
        if self.cx.ops.has_room() && self.check_options(&operation).is_ok() {
            let sessions = &mut self.cx.sessions;
            let route = match (operation.kind, operation.peer) {
                (Kind::Send, Some(peer)) if let Some(session) = sessions.get_mut(peer) => {
                    let is_sent = tagged::send_at_once(session, wire, &mut operation);
                    if is_sent {
                        self.cx.sizes.add(operation.memory.len());
                    }
                    is_sent.then_some(Route::EagerCopy)
                }
                (Kind::Put | Kind::Get | Kind::Atomic, Some(peer))
                    if let Some(session) = sessions.get_mut(peer) =>
                {
                    rma::origin::access_at_once(session, wire, &mut operation)
                }
                (Kind::Receive, _) if self.tagged.can_post_at_once(&self.cx, &operation) => {
                    return Ok(self
                        .cx
                        .ops
                        .insert_fresh(ManuallyDrop::into_inner(operation)));
                }
                _ => None,
            };
            if let Some(route) = route {
                return Ok(self.ended_at_once(ManuallyDrop::into_inner(operation), route));
            }
        }
        std::hint::cold_path();
        // It passes a copy, since passing the original would force that onto the stack on the short paths too.
        let operation = ManuallyDrop::into_inner(operation);
        self.submit_slowly(wire, Operation { ..operation })
    }

    #[inline(always)]
    fn ended_at_once(&mut self, operation: Operation, route: Route) -> OpId {
        if operation.flags & (flag::SILENT | flag::COUNTED) == flag::SILENT {
            drop(operation.memory.into_buffer());
            return OpId::OVER;
        }
        if !operation.has(UNUSUAL) {
            let id = self.cx.ops.insert_done(operation);
            if route != Route::Mapped {
                self.cx.ops.note_unflushed(id.slot());
            }
            return id;
        }
        let id = self.cx.ops.insert(operation, State::Queued);
        self.cx.complete(id);
        id
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        wire: &mut impl Wire,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        raw: Memory,
    ) -> Option<MessageId> {
        let mut send = ManuallyDrop::new(Operation::send(peer, tag, raw));
        if let Some(data) = data {
            (send.data, send.flags) = (data, flag::DATA);
        }
        let (session, len) = (self.cx.sessions.get_mut(peer)?, send.memory.len());
        // Counting first and taking it back leaves the path that succeeds as it was.
        self.cx.sizes.add(len);
        let is_sent = tagged::send_at_once(session, wire, &mut send);
        if !is_sent {
            self.cx.sizes.take_back(len);
        }
        send.message_id().filter(|_| is_sent)
    }

    /// Whether a put or an atomic from raw memory has been staged.
    #[inline(always)]
    pub fn try_write(&mut self, wire: &mut impl Wire, peer: Peer, write: Operation) -> bool {
        let mut write = ManuallyDrop::new(write);
        (self.cx.sessions.get_mut(peer))
            .and_then(|session| rma::origin::access_at_once(session, wire, &mut write))
            .is_some()
    }

    #[inline(always)]
    pub fn try_post(&mut self, filter: Filter, memory: Memory, context: u64) -> Result<(), Memory> {
        let memory = RawSink::new(memory)?;
        let Filter { from, tag, ignore } = filter;
        if !self.cx.ops.has_room() || !self.tagged.would_only_wait(&self.cx, from, tag.0, ignore) {
            return Err(memory.into_memory());
        }
        self.cx.ops.insert_unnamed(filter, memory, context);
        Ok(())
    }

    /// It costs nothing where the caller's options are known when it is compiled.
    #[inline(always)]
    fn check_options(&self, operation: &Operation) -> Result<(), Error> {
        match operation.counter {
            _ if operation.has(flag::BAD_OPTION) => Err(Error::BadOption(operation.kind)),
            Some(id) if self.cx.counters.get(id).is_none() => Err(Error::StaleHandle),
            _ => Ok(()),
        }
    }
}

/// The general path.
impl Protocol {
    #[inline(never)]
    fn submit_slowly(
        &mut self,
        wire: &mut impl Wire,
        mut operation: Operation,
    ) -> Result<OpId, Rejected> {
        let (given, deadline) = (operation.peer, operation.deadline);
        let dials =
            !operation.has(flag::NO_CONNECT) && given.is_some_and(|it| may_dial(&self.cx, it));
        if let Err(error) = self.admit(wire, &mut operation, dials) {
            return Err(Rejected { error, operation });
        }
        let peer = operation.peer;
        if operation.kind == Kind::Send {
            self.cx.sizes.add(operation.memory.len());
        }
        let id = match (operation.kind, peer) {
            (Kind::Peek, _) => {
                let (tag, ignore) = (Tag(operation.tag), operation.mask);
                let (id, has_missed) = self.tagged.peek(&mut self.cx, operation);
                if has_missed {
                    self.flow.note_miss(peer);
                    self.last_probe = Some(Filter {
                        from: peer,
                        tag,
                        ignore,
                    });
                }
                id
            }
            (Kind::Receive | Kind::ReceiveMany, _) | (_, None) => {
                let id = self.tagged.receive(&mut self.cx, operation);
                self.keep_posted(wire, id, given, dials);
                id
            }
            (Kind::Recall, Some(peer)) => tagged::start_recall(&mut self.cx, peer.index, operation),
            (_, Some(peer)) => self.enqueue(wire, peer.index, operation),
        };
        deadline.inspect(|&at| self.cx.set_alarm(id, at, Alarm::Deadline));
        Ok(id)
    }

    /// Makes every check that can reject an operation, and dials if it needs a lane.
    fn admit(
        &mut self,
        wire: &mut impl Wire,
        operation: &mut Operation,
        dials: bool,
    ) -> Result<(), Error> {
        if self.cx.is_closing() {
            return Err(Error::Closed);
        }
        self.check_options(operation)?;
        if !self.cx.ops.has_room() {
            return Err(Error::QueueFull);
        }
        if operation.has(flag::CLAIM) && operation.kind != Kind::Peek {
            let claimed = self.tagged.messages().claimed(Claim(operation.tag));
            return claimed.map(drop).ok_or(Error::StaleHandle);
        }
        if matches!(operation.kind, Kind::Atomic | Kind::FetchAtomic) {
            let (op, element) = operation.arithmetic;
            (op.target_len(element, operation.memory.len())).ok_or(Error::BadOperands)?;
        }
        let Some(given) = operation.peer else {
            return Ok(());
        };
        let id = self.cx.sessions.resolve(given)?;
        match operation.kind {
            Kind::Peek => {}
            Kind::Recall => tagged::admit_recall(&self.cx.sessions[id], operation)?,
            Kind::Receive | Kind::ReceiveMany => {
                if self.cx.sessions[id].lane().is_none()
                    && !self.tagged.has_message_for(operation, id)
                {
                    self.await_lane(wire, id, dials)?
                }
            }
            _ => self.admit_outbound(wire, id, operation, dials)?,
        }
        operation.peer = Some(self.cx.sessions[id].handle());
        Ok(())
    }

    /// A receive from one peer must end if that peer is dead, and only a lane can tell.
    fn await_lane(
        &mut self,
        wire: &mut impl Wire,
        id: SessionId,
        dials: bool,
    ) -> Result<(), Error> {
        let session = &self.cx.sessions[id];
        let has_successors =
            self.cx.setup.policy.awaits_successors && session.name.is_host_and_port();
        match (session.standing(), dials) {
            (Standing::Closed, false) if has_successors => {}
            (Standing::Closed, _) if !dials || self.has_left(id) => return Err(Error::PeerClosed),
            (Standing::Down(cause), false) => return Err(Error::PeerDown(cause)),
            (Standing::Down(_), true) => self.connector.dial_now(&mut self.cx, wire, id),
            (_, true) => self.connector.dial_later(&mut self.cx, wire, id),
            (_, false) => {}
        }
        Ok(())
    }

    /// A receive has taken what had arrived, and may still be posted.
    fn keep_posted(&mut self, wire: &mut impl Wire, id: OpId, given: Option<Peer>, dials: bool) {
        if given.is_none() || !self.cx.ops.is(id, State::Posted) {
            return;
        }
        let op = &mut self.cx.ops[id];
        op.came_by(given);
        // A buffer for many messages may have been admitted for those that it has now taken.
        let (session, takes_many) = (op.session(), op.kind() == Kind::ReceiveMany);
        if takes_many
            && self.cx.sessions[session].lane().is_none()
            && let Err(error) = self.await_lane(wire, session, dials)
        {
            self.tagged.unpost(&mut self.cx, id, error);
        }
    }

    fn admit_outbound(
        &mut self,
        wire: &mut impl Wire,
        id: SessionId,
        operation: &Operation,
        dials: bool,
    ) -> Result<(), Error> {
        self.check_reachable(id, dials)?;
        let (setup, session) = (&self.cx.setup, &mut self.cx.sessions[id]);
        // Until the peer says how much room it has, it is taken to have as much as this side.
        let credit = match session.send_credit.is_granted() {
            true => session.send_credit.left(),
            false => setup.unexpected,
        };
        if setup.policy.elastic {
            // An inject that waits is a copy, and no completion holds its user back.
            let copies = session
                .backlog
                .len()
                .saturating_mul(operation.memory.len().max(LEAST_COPY));
            let injects = operation.kind == Kind::Send && operation.has(flag::INJECT);
            if injects && copies as u64 / CAPS_OF_COPIES > setup.unexpected.bytes {
                return Err(Error::QueueFull);
            }
        } else if operation.needs_header_credit() && session.backlog.reserved() >= credit.headers {
            session.counts.credit_stalls += 1;
            let (error, asks) = session.send_credit.refuse(|| wire.now());
            if asks {
                self.cx.sessions.reply(id, Frame::CreditRequest);
            }
            return Err(error);
        }
        if session.lane().is_none() && !self.is_moot(id, operation) {
            self.connector.dial_now(&mut self.cx, wire, id);
        }
        Ok(())
    }

    /// Whether this is a flush or fence with no lane and nothing before it, which needs no dial.
    fn is_moot(&self, id: SessionId, operation: &Operation) -> bool {
        let session = &self.cx.sessions[id];
        matches!(operation.kind, Kind::Flush | Kind::Fence)
            && session.lane().is_none()
            && session.backlog.is_empty()
    }

    /// Starts a send, an access, a flush or a fence, or else has it wait in the backlog.
    fn enqueue(&mut self, wire: &mut impl Wire, to: SessionId, operation: Operation) -> OpId {
        let (is_moot, needs_credit) = (
            self.is_moot(to, &operation),
            operation.needs_header_credit(),
        );
        let id = self.cx.ops.insert(operation, State::Queued);
        let session = &mut self.cx.sessions[to];
        if is_moot {
            if self.cx.ops[id].kind() == Kind::Flush {
                self.cx.ops[id].set_error(session.acks.take_unreported());
            }
            self.cx.complete(id);
            return id;
        }
        // Replies go first, which keeps the peer's count of open requests within the window.
        let lane = session.express().filter(|_| session.replies.queued() == 0);
        if !lane.is_some_and(|lane| self.start(wire, lane, id)) {
            self.cx.copy_if_injected(id);
            self.cx.sessions[to].close_express();
            self.cx.sessions[to].backlog.push(id, needs_credit);
            self.cx.sessions.mark_dirty(to);
        }
        id
    }
}
