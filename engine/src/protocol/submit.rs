//! Accepting an operation: the checks that can reject it, and the backlog.

use super::Core;
use super::frame::Envelope;
use super::ops::State;
use super::peers::{PeerState, Standing};
use crate::operation::flag;
use crate::wire::Wire;
use crate::{Error, Kind, OpId, Operation, Peer, Rejected};

/// What even an empty inject is taken to cost while it waits.
const LEAST_COPY: usize = 64;
/// Waiting injects may take this many times the cap, since programs count on a burst never waiting.
const CAPS_OF_COPIES: u64 = 8;

impl Operation {
    #[inline(always)]
    pub(super) fn envelope(&self) -> Envelope {
        Envelope {
            untagged: self.has(flag::UNTAGGED),
            tag: self.tag,
            data: self.side_data(),
        }
    }

    /// Whether the peer must keep something for it until its user looks.
    pub(super) fn needs_header_credit(&self) -> bool {
        self.kind == Kind::Send || self.has(flag::DATA)
    }

    pub(super) fn is_write(&self) -> bool {
        matches!(self.kind, Kind::Put | Kind::Atomic | Kind::FetchAtomic)
    }
}

impl Core {
    #[inline(never)]
    pub(super) fn submit_slowly(
        &mut self,
        wire: &mut impl Wire,
        mut operation: Operation,
    ) -> Result<OpId, Rejected> {
        let may_dial = self.may_dial(&operation);
        if let Err(error) = self.admit(wire, &mut operation, may_dial) {
            return Err(Rejected { error, operation });
        }
        let deadline = operation.deadline;
        let id = match operation.kind {
            Kind::Receive | Kind::Discard => self.receive(operation),
            Kind::ReceiveMany => {
                let id = self.receive(operation);
                self.readmit(wire, id, may_dial);
                id
            }
            Kind::Peek => self.peek(operation),
            Kind::Recall => self.recall(operation),
            _ => self.enqueue(wire, operation),
        };
        if let Some(deadline) = deadline {
            self.set_deadline(id, deadline);
        }
        Ok(id)
    }

    /// It costs nothing where the caller's options are known when it is compiled.
    #[inline(always)]
    pub(super) fn check_options(&self, operation: &Operation) -> Result<(), Error> {
        match operation.counter {
            _ if operation.has(flag::BAD_OPTION) => Err(Error::BadOption(operation.kind)),
            Some(id) if self.counters.get(id).is_none() => Err(Error::StaleHandle),
            _ => Ok(()),
        }
    }

    /// Makes every check that can reject an operation, and dials if it needs a link.
    fn admit(
        &mut self,
        wire: &mut impl Wire,
        operation: &mut Operation,
        may_dial: bool,
    ) -> Result<(), Error> {
        if self.closing {
            return Err(Error::Closed);
        }
        self.check_options(operation)?;
        if !self.ops.has_room() {
            return Err(Error::QueueFull);
        }
        if operation.has(flag::CLAIM) && operation.kind != Kind::Peek {
            return self
                .arrivals
                .claimed(operation.tag)
                .map(drop)
                .ok_or(Error::StaleHandle);
        }
        let (op, element) = operation.arithmetic;
        if matches!(operation.kind, Kind::Atomic | Kind::FetchAtomic) {
            op.target_len(element, operation.memory.len())
                .ok_or(Error::BadOperands)?;
        }
        let Some(given) = operation.peer else {
            return Ok(());
        };
        let index = self.peers.resolve(given)?;
        let resolved = self.peers[index].handle;
        match operation.kind {
            Kind::Peek => {}
            Kind::Recall => self.admit_recall(index, operation)?,
            Kind::Receive | Kind::ReceiveMany => {
                self.admit_receive(wire, index, operation, may_dial)?
            }
            _ => self.admit_outbound(wire, index, operation, may_dial)?,
        }
        operation.peer = Some(resolved);
        Ok(())
    }

    fn may_dial(&self, operation: &Operation) -> bool {
        !operation.has(flag::NO_CONNECT) && operation.peer.is_some_and(|it| self.may_dial_peer(it))
    }

    /// It goes by the handle that was given, even if that follows another.
    pub(super) fn may_dial_peer(&self, given: Peer) -> bool {
        let allows = |peer: &PeerState| {
            let lost = !self.setup.redials && peer.standing != Standing::Good;
            peer.address.is_some() && !peer.no_connect && !peer.firewalled && !lost
        };
        self.peers.get(given).is_some_and(allows) && !self.setup.no_connect
    }

    /// Checks that the peer has a link that takes operations, or can be given one.
    pub(super) fn check_reachable(&self, index: u32, may_dial: bool) -> Result<(), Error> {
        let peer = &self.peers[index];
        if peer.link.id.is_none() && !may_dial {
            let lost = peer.standing.error().filter(|_| !self.setup.redials);
            Err(lost.unwrap_or(Error::NotConnected))
        } else if peer.link.goodbye_heard || peer.has_left() {
            Err(Error::PeerClosed)
        } else {
            Ok(())
        }
    }

    fn admit_outbound(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        operation: &Operation,
        may_dial: bool,
    ) -> Result<(), Error> {
        self.check_reachable(index, may_dial)?;
        let cap = self.peers.cap.headers;
        let peer = &self.peers[index];
        let unlinked = peer.link.id.is_none();
        // Until the peer says how much room it has, it is taken to have as much as this side.
        let headers = if peer.link.granted {
            peer.link.credit.headers
        } else {
            cap
        };
        if operation.needs_header_credit() && peer.link.reserved >= headers && !self.setup.elastic {
            return Err(self.plead(wire, index));
        }
        // An inject that waits is a copy, and no completion holds its user back.
        let copies = peer
            .link
            .queued
            .saturating_mul(operation.memory.len().max(LEAST_COPY));
        let injects = operation.kind == Kind::Send && operation.has(flag::INJECT);
        if self.setup.elastic && injects && copies as u64 / CAPS_OF_COPIES > self.peers.cap.bytes {
            return Err(Error::QueueFull);
        }
        if unlinked && !self.is_moot(index, operation) {
            self.dial_now(wire, index);
        }
        Ok(())
    }

    /// Whether this is a flush or fence with no link and nothing before it, which needs no dial.
    fn is_moot(&self, index: u32, operation: &Operation) -> bool {
        let link = &self.peers[index].link;
        matches!(operation.kind, Kind::Flush | Kind::Fence) && link.id.is_none() && link.queued == 0
    }

    fn enqueue(&mut self, wire: &mut impl Wire, operation: Operation) -> OpId {
        let index = operation.peer.map_or(0, |peer| peer.index);
        let (moot, needs_credit) = (
            self.is_moot(index, &operation),
            operation.needs_header_credit(),
        );
        let id = self.ops.insert(operation, State::Queued);
        if moot {
            if self.ops[id.slot()].request.kind == Kind::Flush {
                self.ops[id.slot()].error = self.peers[index].unreported.take();
            }
            self.complete(id.slot());
            return id;
        }
        // Replies go first, which keeps the peer's count of open requests within the window.
        let link = &self.peers[index].link;
        if let Some(express) = link.express.filter(|_| link.control.is_empty())
            && self.start(wire, index, express, id)
        {
            return id;
        }
        self.copy_if_injected(id.slot());
        let link = &mut self.peers[index].link;
        link.express = None;
        link.backlog.push_back(id);
        link.queued += 1;
        link.reserved += u64::from(needs_credit);
        self.peers.mark_dirty(index);
        id
    }

    /// Replaces an injected operation's raw memory, which will not outlast the submission.
    pub(super) fn copy_if_injected(&mut self, slot: u32) {
        let request = &mut self.ops[slot].request;
        if request.has(flag::INJECT) && request.memory.is_raw() {
            let mut copy = self.spare.take(request.memory.len());
            request.memory.read(0, &mut copy);
            request.memory = copy.into();
            request.flags |= flag::COPIED;
        }
    }
}
