//! What the provider, the Open MPI component, ports and the progress thread are built on.

use std::time::Instant;

use crate::wire::Sink;
use crate::{
    AtomicOp, Claim, Completion, Element, Endpoint, Error, Filter, Kind, Level, Memory, MessageId,
    OpId, Operation, Peer, Policy, Probed, Rejected, RemoteAddress, Tag,
};

/// # Embedding
///
/// These calls are for a runtime that stands between its own users and the endpoint. They leave to it
/// what the others do unasked, such as sending what is staged. One that cannot promise to poll holds
/// the endpoint in a [`Guarded`](crate::Guarded), which does that for it.
impl Endpoint {
    /// Changes its [`Policy`]. Call it before the endpoint has any link.
    pub fn set_policy(&mut self, change: impl FnOnce(&mut Policy)) {
        change(self.protocol.policy());
        self.wire.defer_fences(self.protocol.policy().always_polled);
    }

    /// As [`submit`](Endpoint::submit), but what it stages waits for the next [`push`](Endpoint::push)
    /// or poll.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stage(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        if operation.kind == Kind::Peek {
            // So that a loop of peeks alone makes progress.
            self.poll();
        }
        self.protocol.submit(&mut *self.wire, operation)
    }

    /// Sends a small message, with any side `data`, if that can be done at once. Otherwise it does
    /// nothing, and the caller submits an [`Operation::send`](crate::Operation::send).
    #[cfg_attr(not(debug_assertions), inline(always))]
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

    /// As [`try_send`](Endpoint::try_send), but the message waits for the next push or poll.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_stage(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Option<MessageId> {
        // SAFETY: the memory is only read, and only during the call.
        let memory = unsafe { Memory::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.protocol
            .try_send(&mut *self.wire, peer, tag, data, memory)
    }

    /// Stages a small put, or with `arithmetic` an atomic that fetches nothing, if that can be done at
    /// once. It has no completion, and the next [flush](Operation::flush) covers it. Otherwise it does
    /// nothing and returns false, and the caller submits an operation.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_stage_write(
        &mut self,
        peer: Peer,
        bytes: &[u8],
        to: RemoteAddress,
        arithmetic: Option<(AtomicOp, Element)>,
    ) -> bool {
        // SAFETY: the memory is only read, and only during the call.
        let memory = unsafe { Memory::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
        let write = match arithmetic {
            None => Operation::put(peer, memory, to),
            Some((op, element)) => Operation::atomic(peer, op, element, memory, to),
        };
        (self.protocol).try_write(&mut *self.wire, peer, write.level(Level::Reusable))
    }

    /// Receives the message that a receive would take, if it has arrived whole, fits, and its sender
    /// waits for no answer. Otherwise it does nothing, and the caller submits an
    /// [`Operation::receive`](crate::Operation::receive). It does not poll. Memory that was made from
    /// a [`Buffer`](crate::Buffer) is cut to the message, and keeps its room.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        self.protocol.try_receive(filter, into)
    }

    /// Whether any tagged message has arrived and waits for a receive. It does not poll.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.protocol.has_unexpected()
    }

    /// Posts a receive with this `context`, if its memory is one [raw](Memory::from_raw) range, its
    /// source is linked and no message that has arrived fits it. Otherwise it gives the memory back.
    ///
    /// It is the cheapest way to post one, because the receive gets no id. Its end is reported once:
    /// usually by [`take_received`](Endpoint::take_received), and otherwise as a completion. To cancel
    /// it, find it among the [`posted_receives`](Endpoint::posted_receives).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_post(&mut self, filter: Filter, memory: Memory, context: u64) -> Result<(), Memory> {
        self.protocol.try_post(filter, memory, context)
    }

    /// The id and the context of each receive that has yet to match: the tagged ones, newest first, and
    /// then the untagged ones likewise.
    pub fn posted_receives(&mut self) -> impl Iterator<Item = (OpId, u64)> {
        self.protocol.posted_receives()
    }

    /// Describes the message that a receive would take. It does not poll.
    ///
    /// With no such message it fails with [`Error::NoMessage`], or with [`Error::PeerDown`] or
    /// [`Error::PeerClosed`] if the filter names a peer that has gone.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn probe(&mut self, filter: Filter) -> Result<Probed, Error> {
        self.protocol.probe(&mut *self.wire, filter)
    }

    /// Drops every message that has arrived and that `filter` accepts, with no match. A send that
    /// waits for one ends as cancelled, and a [recall](crate::Operation::recall) of one succeeds.
    pub fn drop_unmatched(&mut self, filter: Filter) {
        self.protocol.drop_unmatched(filter);
    }

    /// A [probe](Endpoint::probe) that also hides the message, for
    /// [`Operation::receive_claimed`](crate::Operation::receive_claimed) or
    /// [`Operation::discard`](crate::Operation::discard).
    pub fn claim(&mut self, filter: Filter) -> Result<(Probed, Claim), Error> {
        self.protocol.claim(&mut *self.wire, filter)
    }

    /// Describes a message while it is still in shared memory, and receives it if there is memory to
    /// do so `into`. That is the cheapest way to do either. It looks for one up to `looks` times.
    ///
    /// It finds nothing while any operation is under way or any message is queued. The caller then
    /// goes the usual way, and polls.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_in_place(
        &mut self,
        filter: Filter,
        into: Option<&mut Memory>,
        looks: u32,
    ) -> Option<Probed> {
        let (protocol, takes) = (&mut *self.protocol, into.is_some());
        let pattern = protocol.pattern_if_idle(filter)?;
        let message = self.wire.read_next(
            takes,
            looks,
            #[inline(always)]
            |lane, bytes| protocol.receive_in_place(lane, bytes, pattern, into),
        )?;
        if takes && protocol.has_new_replies() | self.wire.has_unsignalled() {
            self.send_completed();
        }
        Some(message)
    }

    /// As [`next_completion`](Endpoint::next_completion), but it sends nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.protocol.take_completion()
    }

    /// The context and the message of a receive from [`try_post`](Endpoint::try_post) that has
    /// succeeded, and that will have no completion. These are in no order with the completions.
    #[inline(always)]
    pub fn take_received(&mut self) -> Option<(u64, Probed)> {
        self.protocol.next_received()
    }

    /// Whether there is a completion to take, or a [received](Endpoint::take_received) message.
    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        self.protocol.has_completion()
    }

    /// Whether any operation is under way, or waits to be reaped.
    #[inline(always)]
    pub fn has_operations(&self) -> bool {
        self.protocol.has_operations()
    }

    /// Starts undoing receives whose owners have gone.
    pub fn put_back(&mut self) -> PutBack<'_> {
        PutBack(self)
    }

    /// Runs up to `turns` turns that fire no timer, until something moves. Each is much shorter than
    /// a poll, so a caller that waits sees a message sooner.
    #[inline(always)]
    pub fn spin(&mut self, turns: u32) -> bool {
        turns > 0
            && match self.wire.has_only_shm() {
                true => self.spin_on_shm(turns),
                false => self.spin_on_all(turns),
            }
    }

    /// Whether all its links are in shared memory, so that a [`spin`](Endpoint::spin) makes no system call.
    /// Only a poll then hears a new peer.
    #[inline(always)]
    pub fn has_only_shm(&self) -> bool {
        self.wire.has_only_shm()
    }

    /// Whether a poll would find nothing in shared memory, and there is nothing to reap. It costs a
    /// fraction of one. The caller must still poll now and then, so that new peers are answered.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        let protocol = &self.protocol;
        !(protocol.has_work() | protocol.has_completion() | protocol.has_starving())
            && protocol.due().is_none()
            && !self.collectives.is_open()
            && self.wire.is_quiet()
    }

    /// Whether a message that has just been taken has a sender that waits to hear so, or for credit.
    #[inline(always)]
    pub fn has_replies(&self) -> bool {
        self.protocol.has_new_replies()
    }

    /// Sends those replies, and what is staged. It reads nothing.
    pub fn send_replies(&mut self) {
        self.advance();
    }

    /// Whether a frame is out of its peer's sight until the next push or poll.
    #[inline(always)]
    pub fn holds_frames(&self) -> bool {
        self.wire.holds_frames()
    }

    /// Whether something that was handed over still needs this side to poll: staged sends, a
    /// handshake, a transfer or a collective. Receives that merely wait for a message do not count.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.protocol.has_work()
            || self.protocol.due().is_some()
            || self.wire.has_staged()
            || self.collectives.is_open()
    }

    /// Whether a peer's put, get or atomic has needed a poll here, since this was last asked.
    pub fn take_accessed(&mut self) -> bool {
        self.protocol.take_accessed()
    }

    /// Whether a peer waits for [elastic](Policy::elastic) credit.
    #[inline(always)]
    pub fn has_starving(&self) -> bool {
        self.protocol.has_starving()
    }

    /// Lets the caps of such peers give way, once their time has come. Call it after each poll that
    /// a user makes, and after none that is made while the users compute.
    #[cold]
    pub fn relieve_starving(&mut self) {
        self.protocol.relieve(Instant::now());
    }
}

/// Puts messages back in their places, for the next receives. Those that are posted get them, in the
/// order sent, when this is dropped.
#[derive(Debug)]
pub struct PutBack<'a>(&'a mut Endpoint);

impl PutBack<'_> {
    /// Cancels an operation that nobody waits for. Returns whether it will still have a completion,
    /// which a receive whose bytes a device is moving does not.
    pub fn abandon(&mut self, op: OpId) -> bool {
        self.0.protocol.abandon(&mut *self.0.wire, op)
    }

    /// As [`Endpoint::take_completion`].
    #[inline]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.0.take_completion()
    }

    /// Undoes a receive or a claim of this endpoint, whose completion nobody has seen. `buffer` is the
    /// whole buffer that it filled. Without that, the next receive for the message fails.
    pub fn undo(&mut self, done: &Completion, buffer: Option<&[u8]>) {
        self.0.protocol.give_back(done, buffer);
    }
}

impl Drop for PutBack<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.protocol.rematch();
    }
}
