//! Starting operations, stopping them, and reaping them.

use crate::operation::flag;
use crate::{
    Buffer, Completion, Endpoint, Error, Event, Kind, Memory, MessageId, OpId, Operation, Peer,
    Rejected, RemoteAddress, Tag,
};

/// # Operations
impl Endpoint {
    /// Starts an operation. Once accepted it ends exactly once, in a [`Completion`].
    #[inline(always)]
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        // These are taken to be complete with no reaping. A silent write still has its flush to come.
        let is_awaited = operation.kind == Kind::Send || operation.has(flag::DATA);
        let ends_unseen = operation.has(flag::COUNTED) || operation.has(flag::SILENT) && is_awaited;
        let id = self.stage(operation)?;
        if ends_unseen {
            self.send_completed();
        }
        Ok(id)
    }

    /// Submits a plain [`Operation::send`].
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: Tag, buffer: Buffer) -> Result<OpId, Rejected> {
        self.submit(Operation::send(peer, tag, buffer))
    }

    /// Sends a copy of `bytes`. It never waits for a match, and has a completion only if it fails.
    ///
    /// A small one leaves before this returns, which over TCP takes a system call. The messages of a
    /// burst share one if they are [sent](Endpoint::send), and then reaped.
    #[inline(always)]
    pub fn inject(&mut self, peer: Peer, tag: Tag, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: an injected send only reads its memory, and only until `submit` returns.
        let memory = unsafe { Memory::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.submit(Operation::send(peer, tag, memory).inject().silent())
            .map(drop)
            .map_err(Error::from)
    }

    /// Submits a plain [`Operation::receive`].
    #[inline(always)]
    pub fn receive(
        &mut self,
        from: impl Into<Option<Peer>>,
        tag: Tag,
        buffer: Buffer,
    ) -> Result<OpId, Rejected> {
        self.submit(Operation::receive(from, tag, buffer))
    }

    /// Submits a plain [`Operation::put`].
    #[inline(always)]
    pub fn put(&mut self, peer: Peer, buffer: Buffer, to: RemoteAddress) -> Result<OpId, Rejected> {
        self.submit(Operation::put(peer, buffer, to))
    }

    /// Submits a plain [`Operation::get`].
    #[inline(always)]
    pub fn get(
        &mut self,
        peer: Peer,
        buffer: Buffer,
        from: RemoteAddress,
    ) -> Result<OpId, Rejected> {
        self.submit(Operation::get(peer, buffer, from))
    }

    /// Submits a plain [`Operation::flush`].
    pub fn flush(&mut self, peer: Peer) -> Result<OpId, Rejected> {
        self.submit(Operation::flush(peer))
    }

    /// Whether the queue has a slot for one more operation. Ask before claiming a message, since it
    /// takes an operation to receive or discard it.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.protocol.has_room()
    }

    /// Asks an operation to stop. While the endpoint is polled it ends within the cancel grace,
    /// with no help from the peer. Returns false if it had already ended.
    ///
    /// A receive either delivers its message, or leaves it in its place for the next receive.
    pub fn cancel(&mut self, op: OpId) -> bool {
        // Only a flush tells whether a staged send has ended.
        self.push();
        self.protocol.cancel(&mut *self.wire, op)
    }

    /// Cancels a receive that has not matched, or an operation of which nothing has left, and leaves
    /// any other alone. Returns whether it did. The operation then ends with
    /// [`Fate::NeverStarted`](crate::Fate::NeverStarted).
    pub fn cancel_unstarted(&mut self, op: OpId) -> bool {
        self.protocol.cancel_unstarted(&mut *self.wire, op)
    }

    /// What [`Operation::recall`] names a send's message by, from when anything of it has left until
    /// its completion is reaped. The completion has it too.
    pub fn message_id(&self, send: OpId) -> Option<MessageId> {
        self.protocol.message_id(send)
    }

    /// As [`cancel`](Endpoint::cancel), but a receive that has matched is left to finish, so that
    /// no later receive overtakes it, as MPI requires. It is stopped only if its peer sends no data
    /// for most of the cancel grace.
    pub fn cancel_unless_arriving(&mut self, op: OpId) -> bool {
        self.protocol.cancel_unless_arriving(&mut *self.wire, op)
    }

    /// The oldest completion not yet reaped. It does not poll, but first sends what is staged if
    /// that operation's own frames may be.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn next_completion(&mut self) -> Option<Completion> {
        if self.protocol.is_next_unflushed() {
            self.send_completed();
        }
        self.protocol.next_completion()
    }

    /// The oldest news of a peer not yet taken. It does not poll.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.protocol.next_event()
    }
}
