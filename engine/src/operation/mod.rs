//! What a user submits, and what comes back.

mod completion;
mod failure;
mod probe;
mod set;

use std::time::Instant;

pub use completion::{Completion, Event, Rejected};
pub use failure::Failure;
pub use probe::{Filter, Probed};
pub(crate) use set::Set;

use crate::types::Space;
use crate::{
    AtomicOp, Claim, CounterId, Element, Kind, Level, Memory, MessageId, Packer, Peer,
    RemoteAddress, Source, Tag,
};

/// The bits of [`Operation::flags`].
pub(crate) mod flag {
    pub const SILENT: u16 = 1;
    pub const NO_CONNECT: u16 = 1 << 1;
    pub const UNTAGGED: u16 = 1 << 2;
    pub const DATA: u16 = 1 << 3;
    pub const INJECT: u16 = 1 << 4;
    /// A peek hides what it finds; a receive or discard names a claim in `tag`.
    pub const CLAIM: u16 = 1 << 5;
    pub const MAPPABLE: u16 = 1 << 6;
    pub const DEADLINE: u16 = 1 << 7;
    pub const COUNTED: u16 = 1 << 8;
    /// The memory is the engine's own copy, and is not handed back.
    pub const COPIED: u16 = 1 << 9;
    /// The engine started it, and nobody is told how it ends.
    pub const HIDDEN: u16 = 1 << 10;
    /// The memory is part of a region, or of another operation's buffer.
    pub const BORROWED: u16 = 1 << 11;
    pub const LINGER: u16 = 1 << 12;
    /// It is a collective's, which takes it from the table itself once it has ended.
    pub const COLLECTIVE: u16 = 1 << 14;
    /// It was given an option that does not apply to it, and will be refused.
    pub const BAD_OPTION: u16 = 1 << 15;
}

/// Something to do, with its options. Pass it to [`Endpoint::submit`](crate::Endpoint::submit).
///
/// The operation owns its memory until it completes, and the completion hands it back.
///
/// An option that names the kinds of operation it is for has any other refused, with
/// [`Error::BadOption`](crate::Error::BadOption).
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Operation {
    pub(crate) memory: Memory,
    pub(crate) peer: Option<Peer>,
    pub(crate) context: u64,
    /// The tag, a region's key, or a claim.
    pub(crate) tag: u64,
    /// The ignore mask, the offset in a region, or the number of a send's or a recall's message.
    pub(crate) mask: u64,
    /// The side data, or the least room with which a buffer for many messages stays posted.
    pub(crate) data: u64,
    pub(crate) deadline: Option<Instant>,
    pub(crate) counter: Option<CounterId>,
    pub(crate) flags: u16,
    pub(crate) kind: Kind,
    pub(crate) level: Level,
    pub(crate) arithmetic: (AtomicOp, Element),
}

impl Operation {
    #[inline(always)]
    pub(crate) fn new(kind: Kind, peer: Option<Peer>, tag: u64, memory: Memory) -> Operation {
        Operation {
            memory,
            peer,
            context: 0,
            tag,
            mask: 0,
            data: 0,
            deadline: None,
            counter: None,
            flags: 0,
            kind,
            level: Level::Reusable,
            arithmetic: (AtomicOp::Sum, Element::I8),
        }
    }

    #[inline(always)]
    fn remote(kind: Kind, peer: Peer, memory: Memory, at: RemoteAddress) -> Operation {
        let mut operation = Operation::new(kind, Some(peer), at.key, memory);
        operation.mask = at.offset;
        operation.level = Level::Applied;
        operation.flagged(if at.mappable { flag::MAPPABLE } else { 0 })
    }

    #[inline(always)]
    pub(crate) fn flagged(mut self, flags: u16) -> Operation {
        self.flags |= flags;
        self
    }

    /// Sets an option's `flags` if it `applies`, and otherwise marks the operation for refusal.
    #[inline(always)]
    fn option(self, applies: bool, flags: u16) -> Operation {
        self.flagged(if applies { flags } else { flag::BAD_OPTION })
    }

    /// Whether it looks for a message by its tag. One that names a claim does not.
    #[inline(always)]
    fn searches(&self) -> bool {
        match self.kind {
            Kind::Receive => !self.has(flag::CLAIM),
            kind => matches!(kind, Kind::ReceiveMany | Kind::Peek),
        }
    }

    #[inline(always)]
    pub(crate) fn has(&self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub(crate) fn space(&self) -> Space {
        Space::of(self.has(flag::UNTAGGED), self.has(flag::COLLECTIVE))
    }

    #[inline(always)]
    pub(crate) fn side_data(&self) -> Option<u64> {
        self.has(flag::DATA).then_some(self.data)
    }

    /// Sends a message. Messages to one peer match in the order sent, whatever their sizes.
    #[inline(always)]
    pub fn send(peer: Peer, tag: Tag, memory: impl Into<Source>) -> Operation {
        Operation::new(Kind::Send, Some(peer), tag.0, memory.into().0)
    }

    /// Receives the oldest fitting message from one peer, or from any with `None`.
    #[inline(always)]
    pub fn receive(
        from: impl Into<Option<Peer>>,
        tag: Tag,
        memory: impl Into<Memory>,
    ) -> Operation {
        Operation::new(Kind::Receive, from.into(), tag.0, memory.into().into_sink())
    }

    /// Receives message after message into one buffer, each at a multiple of 8 bytes and each with
    /// a [`Kind::Piece`] completion. It ends once less than `least_room` is left, or when a message
    /// does not fit in what is left. The pieces carry no buffer: it comes back when this ends.
    pub fn receive_many(
        from: impl Into<Option<Peer>>,
        tag: Tag,
        memory: impl Into<Memory>,
        least_room: usize,
    ) -> Operation {
        let memory = memory.into().into_sink();
        let mut operation = Operation::new(Kind::ReceiveMany, from.into(), tag.0, memory);
        operation.data = least_room as u64;
        operation
    }

    /// Reports the source, tag, side data and whole length of the message that a receive would
    /// take, or [`Error::NoMessage`](crate::Error::NoMessage). Submitting it also polls.
    #[inline]
    pub fn peek(from: impl Into<Option<Peer>>, tag: Tag) -> Operation {
        Operation::new(Kind::Peek, from.into(), tag.0, Memory::empty())
    }

    /// A [peek](Operation::peek) that also hides the message, and gives a [`Claim`] for it.
    pub fn claim(from: impl Into<Option<Peer>>, tag: Tag) -> Operation {
        Operation::peek(from, tag).flagged(flag::CLAIM)
    }

    /// Receives a claimed message.
    pub fn receive_claimed(claim: Claim, memory: impl Into<Memory>) -> Operation {
        Operation::new(Kind::Receive, None, claim.0, memory.into().into_sink()).flagged(flag::CLAIM)
    }

    /// Drops a claimed message. Its sender completes with success.
    pub fn discard(claim: Claim) -> Operation {
        Operation::new(Kind::Discard, None, claim.0, Memory::empty()).flagged(flag::CLAIM)
    }

    /// Takes back a message that was sent to `peer` with `tag`, whether or not its send has ended.
    ///
    /// Success means that no receive will ever see it. A send that still waited for its match then
    /// ends as cancelled. If a receive or a claim has taken the message, the recall fails with
    /// [`Error::Matched`](crate::Error::Matched), and the send goes on undisturbed. The peer's
    /// endpoint must be polled, but its program has nothing to do.
    pub fn recall(peer: Peer, tag: Tag, message: MessageId) -> Operation {
        let mut operation = Operation::new(Kind::Recall, Some(peer), tag.0, Memory::empty());
        operation.mask = message.0.get();
        operation
    }

    /// Writes `memory` to a peer's region.
    #[inline(always)]
    pub fn put(peer: Peer, memory: impl Into<Source>, to: RemoteAddress) -> Operation {
        Operation::remote(Kind::Put, peer, memory.into().0, to)
    }

    /// Fills `memory` from a peer's region.
    #[inline(always)]
    pub fn get(peer: Peer, memory: impl Into<Memory>, from: RemoteAddress) -> Operation {
        Operation::remote(Kind::Get, peer, memory.into(), from)
    }

    /// Combines an array of operands with a peer's region, each element atomically. It takes at
    /// most [`MAX_ATOMIC_BYTES`](crate::MAX_ATOMIC_BYTES). Atomics to one peer apply in order.
    #[inline]
    pub fn atomic(
        peer: Peer,
        op: AtomicOp,
        element: Element,
        operands: impl Into<Memory>,
        at: RemoteAddress,
    ) -> Operation {
        let mut operation = Operation::remote(Kind::Atomic, peer, operands.into(), at);
        operation.arithmetic = (op, element);
        operation
    }

    /// An [atomic](Operation::atomic) that overwrites the start of `operands` with the old values.
    #[inline]
    pub fn fetch_atomic(
        peer: Peer,
        op: AtomicOp,
        element: Element,
        operands: impl Into<Memory>,
        at: RemoteAddress,
    ) -> Operation {
        let mut operation = Operation::atomic(peer, op, element, operands, at);
        operation.kind = Kind::FetchAtomic;
        operation
    }

    /// Holds back every later send, put, get and atomic to `peer` until every earlier put, get and
    /// atomic to it is done. At [`Level::Applied`] it also waits for earlier sends to complete.
    pub fn fence(peer: Peer) -> Operation {
        Operation::new(Kind::Fence, Some(peer), 0, Memory::empty())
    }

    /// Ends when every earlier put and atomic to `peer` is applied there. It fails with the error
    /// of the first one since the last flush that was refused or lost.
    #[inline]
    pub fn flush(peer: Peer) -> Operation {
        Operation::new(Kind::Flush, Some(peer), 0, Memory::empty())
    }

    /// Has a send or receive of `len` bytes use `packer` in place of its memory.
    pub fn packed(mut self, len: usize, packer: impl Packer + 'static) -> Operation {
        let applies = matches!(self.kind, Kind::Send | Kind::Receive);
        if applies {
            self.memory = Memory::packed(len, Box::new(packer));
        }
        self.option(applies, 0)
    }

    /// Has [`close`](crate::Endpoint::close) wait for a send to be received, as it does for an
    /// injected one, instead of ending it.
    #[inline(always)]
    pub fn linger(self) -> Operation {
        let sends = self.kind == Kind::Send;
        self.option(sends, flag::LINGER)
    }

    /// What kind of operation it is.
    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Its destination or its source, unless it takes a message from any peer.
    #[inline(always)]
    pub fn peer(&self) -> Option<Peer> {
        self.peer
    }

    /// Sets a value that the completion repeats.
    #[inline(always)]
    pub fn context(mut self, context: u64) -> Operation {
        self.context = context;
        self
    }

    /// Makes a receive or peek disregard the tag bits that are set in `mask`. The receive of a
    /// claimed message has no tag.
    #[inline(always)]
    pub fn ignore(mut self, mask: u64) -> Operation {
        self.mask = mask;
        let searches = self.searches();
        self.option(searches, 0)
    }

    /// Moves a send, receive, peek or recall to the second matching space, which never meets the first.
    #[inline(always)]
    pub fn untagged(self) -> Operation {
        let has_tag = self.searches() || matches!(self.kind, Kind::Send | Kind::Recall);
        self.option(has_tag, flag::UNTAGGED)
    }

    /// Adds side data to a send or put. A put that has it gives the target a
    /// [`Kind::RemotePut`] completion.
    #[inline(always)]
    pub fn data(mut self, data: u64) -> Operation {
        self.data = data;
        let applies = matches!(self.kind, Kind::Send | Kind::Put);
        self.option(applies, flag::DATA)
    }

    /// Sets when a send, put, [fence](Operation::fence) or atomic that fetches nothing completes.
    #[inline(always)]
    pub fn level(mut self, level: Level) -> Operation {
        self.level = level;
        let applies = matches!(
            self.kind,
            Kind::Send | Kind::Put | Kind::Atomic | Kind::Fence
        );
        self.option(applies, 0)
    }

    /// Cancels the operation at `deadline`, with [`Error::TimedOut`](crate::Error::TimedOut).
    #[inline(always)]
    pub fn deadline(mut self, deadline: Instant) -> Operation {
        self.deadline = Some(deadline);
        self.flagged(flag::DEADLINE)
    }

    /// Bumps a counter when the operation ends.
    #[inline(always)]
    pub fn counter(mut self, counter: CounterId) -> Operation {
        self.counter = Some(counter);
        self.flagged(flag::COUNTED)
    }

    /// Leaves out the completion on success, and drops the buffer then. Failure is still reported.
    /// Those that end as they are submitted may share one id. It is for any operation but a claiming
    /// peek, whose message could never be received.
    #[inline(always)]
    pub fn silent(self) -> Operation {
        let claims = self.kind == Kind::Peek && self.has(flag::CLAIM);
        self.option(!claims, flag::SILENT)
    }

    /// Fails at once with [`Error::NotConnected`](crate::Error::NotConnected) instead of dialling.
    /// A receive waits instead.
    #[inline(always)]
    pub fn no_connect(self) -> Operation {
        self.flagged(flag::NO_CONNECT)
    }

    /// Has a send, put or atomic read [raw memory](Memory::from_raw) before submission returns,
    /// copying it if it must wait. At [`Level::Reusable`] such a send never waits for a match.
    #[inline(always)]
    pub fn inject(self) -> Operation {
        let reads_only = matches!(self.kind, Kind::Send | Kind::Put | Kind::Atomic);
        self.option(reads_only, flag::INJECT)
    }
}
