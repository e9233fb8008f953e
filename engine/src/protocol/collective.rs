//! What collectives need beyond sends and receives.
//!
//! Their messages have a matching space of their own, and their operations stay out of the queue of
//! completions.

use std::mem::ManuallyDrop;

use super::operations::State;
use super::session::Session;
use super::{Protocol, tagged};
use crate::operation::flag;
use crate::wire::{Parting, Wire};
use crate::{Error, Filter, Level, Memory, OpId, Operation, Peer, Probed, Tag};

impl Protocol {
    #[inline(always)]
    pub fn is_closing(&self) -> bool {
        self.cx.is_closing()
    }

    #[inline(always)]
    pub fn is_always_polled(&self) -> bool {
        self.cx.setup.policy.always_polled
    }

    /// Sends a small message with no operation, or else hands the send back. Unless polls are promised,
    /// only an operation can tell when its frame has left.
    #[inline(always)]
    pub fn try_send_collective(
        &mut self,
        wire: &mut impl Wire,
        send: Operation,
    ) -> Result<(), Operation> {
        let mut send = ManuallyDrop::new(send.flagged(flag::COLLECTIVE));
        let peer = send.peer.filter(|_| self.is_always_polled());
        let session = peer.and_then(|peer| self.cx.sessions.get_mut(peer));
        match session.is_some_and(|it| tagged::send_at_once(it, wire, &mut send)) {
            true => {
                self.cx.sizes.add(send.memory.len());
                Ok(())
            }
            false => Err(Operation {
                ..ManuallyDrop::into_inner(send)
            }),
        }
    }

    /// The level at which a long message to `peer` is copied least. A link that keeps what it sends
    /// needs no copy once the peer has that. A ring needs none if the message waits for its receive.
    pub fn thrifty_level(&self, peer: Peer) -> Level {
        match self.cx.sessions.get(peer).and_then(Session::lane) {
            Some(lane) if lane.can_lose_bytes() => Level::Received,
            _ => Level::Applied,
        }
    }

    #[inline(always)]
    pub fn try_receive_collective(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        (self.tagged).try_receive_collective(&mut self.cx, filter, into)
    }

    /// Frees a collective's operation if it has ended, and gives its length and its side data.
    pub fn take_collective(&mut self, id: OpId) -> Option<Result<(usize, Option<u64>), Error>> {
        let op = Some(&self.cx.ops[id]).filter(|op| op.state() == State::Done)?;
        let result = op
            .error()
            .map_or(Ok((op.len(), op.request().side_data())), Err);
        self.cx.ops.remove(id.slot());
        Some(result)
    }

    /// Drops the oldest message of collectives with this tag, from any peer, and describes it.
    pub fn drop_collective_message(&mut self, tag: u64) -> Option<Probed> {
        self.tagged.drop_collective(&mut self.cx, tag)
    }

    /// Drops the messages and the notices that are here for the group with this tag.
    pub fn drop_leftovers(&mut self, tag: u64) {
        self.tagged.drop_leftovers(&mut self.cx, tag);
    }

    /// The group with this tag has been freed. Once it is known to have failed, by this notice or by
    /// one that comes later, all its messages are dropped.
    pub fn retire(&mut self, tag: u64, notice: Option<u64>) {
        self.tagged.retire(&mut self.cx, tag, notice);
    }

    /// Undoes that for a new group, and returns the notice.
    pub fn revive(&mut self, tag: u64) -> Option<u64> {
        self.tagged.revive(tag)
    }

    /// Whether the table has room for another operation.
    pub fn has_room(&self) -> bool {
        self.cx.ops.has_room()
    }

    pub fn reset(&mut self, wire: &mut impl Wire, peer: Peer) {
        if let Ok(session) = self.cx.sessions.resolve(peer) {
            self.unlink(wire, session, Parting::Reset, Error::LinkReset);
        }
    }

    /// How many links `peer` has had, and whether it has one now.
    #[inline(always)]
    pub fn link_number(&self, peer: Peer) -> Result<(u32, bool), Error> {
        let session = &self.cx.sessions[self.cx.sessions.resolve(peer)?];
        Ok((session.counts.links as u32, session.lane().is_some()))
    }

    /// Counts as waiting for `peer`, as a probe that misses does. Fails if that has gone.
    pub fn watch(&mut self, wire: &mut impl Wire, peer: Peer) -> Result<(), Error> {
        let (from, tag) = (Some(peer), Tag(0));
        let (ignore, users) = (0, self.last_probe);
        let error = self.missed(wire, Filter { from, tag, ignore });
        self.last_probe = users;
        match error {
            Error::NoMessage => Ok(()),
            error => Err(error),
        }
    }
}
