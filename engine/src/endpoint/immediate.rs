//! The short ways to send, receive and probe, for embedders. Each does all of its job or nothing.

use crate::{Claim, Endpoint, Error, Filter, Memory, MessageId, OpId, Peer, Probed, Tag};

impl Endpoint {
    /// Sends a small message, with any side `data`, if that can be done at once. Otherwise it does nothing, and the caller
    /// submits an [`Operation::send`](crate::Operation::send).
    #[inline(always)]
    pub fn try_send(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Option<MessageId> {
        let message = self.try_stage(peer, tag, data, bytes)?;
        self.send_completed();
        Some(message)
    }

    /// As `try_send`, for a caller that sees to it that what is staged leaves.
    #[inline(always)]
    pub(crate) fn try_stage(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Option<MessageId> {
        // SAFETY: the memory is only read, and only during the call.
        let memory = unsafe { Memory::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.core.try_send(&mut *self.wire, peer, tag, data, memory)
    }

    /// Receives the message that a receive would take, if it has arrived whole, fits, and its sender
    /// waits for no answer. Otherwise it does nothing, and the caller submits an
    /// [`Operation::receive`](crate::Operation::receive). It does not poll. Memory that was made from
    /// a [`Buffer`](crate::Buffer) is cut to the message, and keeps its room.
    #[inline(always)]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        self.core.try_receive(filter, into)
    }

    /// Whether any tagged message has arrived and waits for a receive. It does not poll.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.core.has_unexpected()
    }

    /// Posts a receive with this `context`, if its source is linked and no message that has arrived
    /// fits it. Otherwise it gives the memory back. It is the cheapest way to post one.
    #[inline(always)]
    pub fn try_post(
        &mut self,
        filter: Filter,
        memory: Memory,
        context: u64,
    ) -> Result<OpId, Memory> {
        self.core.try_post(filter, memory, context)
    }

    /// Describes the message that a receive would take. It does not poll.
    ///
    /// With no such message it fails with [`Error::NoMessage`], or with [`Error::PeerDown`] or
    /// [`Error::PeerClosed`] if the filter names a peer that has gone.
    #[inline(always)]
    pub fn probe(&mut self, filter: Filter) -> Result<Probed, Error> {
        self.core.probe(&mut *self.wire, filter)
    }

    /// Drops every message that has arrived and that `filter` accepts, with no match. A send that
    /// waits for one ends as cancelled, and a [recall](crate::Operation::recall) of one succeeds.
    pub fn drop_unmatched(&mut self, filter: Filter) {
        self.core.drop_unmatched(filter);
    }

    /// A [probe](Endpoint::probe) that also hides the message, for
    /// [`Operation::receive_claimed`](crate::Operation::receive_claimed) or
    /// [`Operation::discard`](crate::Operation::discard).
    pub fn claim(&mut self, filter: Filter) -> Result<(Probed, Claim), Error> {
        self.core.claim(&mut *self.wire, filter)
    }
}
