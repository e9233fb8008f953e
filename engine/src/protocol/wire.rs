//! What the protocol asks of the world: the transports, or a simulation of them.
//!
//! The other direction is [`Core`](super::Core)'s input methods (`accepted`, `connected`,
//! `received`, `intake`, `absorbed` and `lost`), which never call back into the wire.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use crate::memory::{Piece, Stores};
use crate::{Cause, Memory, OpId, Transport};

/// One connection. It starts as TCP; the handshake may move it to another transport, in the same
/// slot. The wire reuses a slot only after the protocol has closed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId {
    pub slot: u32,
    pub transport: Transport,
}

impl LinkId {
    /// The in-process link that carries a send to oneself.
    pub const LOCAL: LinkId = LinkId {
        slot: 0,
        transport: Transport::Local,
    };
}

/// The sizes that suit a link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    /// The largest payload that [`Wire::emit`] takes, behind a header of up to
    /// [`MAX_HEADER`](super::MAX_HEADER) bytes. At least [`MAX_ATOMIC_BYTES`](crate::MAX_ATOMIC_BYTES).
    pub frame: usize,
    /// The largest message or put that may be copied behind its header. At most `frame`.
    pub eager: usize,
    /// The largest message for which that is the fastest way. At most `eager`.
    pub short: usize,
    /// The largest message that may travel whole if it is attached, or else emitted in parts.
    pub long: usize,
    /// The most that one data frame carries. It may pass `frame` only if the link `attaches`.
    pub chunk: usize,
    /// How much of a large message travels with its offer, to cover the round trip.
    pub head: usize,
    /// Whether [`Wire::attach`] works.
    pub attaches: bool,
}

/// What an attached payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It may be sent in vain, so it is worth sending only on a wire with nothing else to do.
    HeadStart,
    /// A long message. The kernel must copy it, since a cancel resets no link to get it back.
    Whole,
    /// Data that the peer has asked for. The kernel may hold it until the peer acknowledges it.
    Requested,
}

/// Lets the peer move an operation's memory by itself. Only the two transports read the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loan(pub [u64; 4]);

/// Which way the borrower of a loan moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the lender's memory into its own.
    Pull,
    /// From its own memory into the lender's.
    Push,
}

/// How a direct transfer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Pending,
    /// Every byte has moved, and the loan was still valid after the last one.
    Done,
    /// The lender took the loan back.
    Revoked,
    /// It cannot be done, and nothing of it is in flight. The protocol streams the data instead.
    Failed,
}

/// Why the protocol wants an operation's memory back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Release {
    /// The operation is being stopped: start nothing more, and copy what must still be sent.
    pub hurry: bool,
    /// The peer has said that it is done with the loan, if there was one.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    pub returned: bool,
}

/// Who may still touch an operation's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    Nobody,
    /// The kernel or a NIC. Closing the link with [`Parting::Reset`] makes it let go.
    Device,
    /// The peer's processor, in mid-copy. Only the end of that copy, or its death, ends this.
    Peer,
}

/// How to close a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parting {
    /// Send what has been emitted first.
    Graceful,
    /// Drop everything at once.
    Reset,
}

/// Where the next bytes of a stream should be read to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Intake {
    /// Anywhere, for `received`.
    Frames,
    /// A data frame is likely next: read little, so that its payload can go straight to its place.
    Header,
    /// Here; then report how many with `absorbed`, before anything else about this link.
    Payload(Piece),
}

/// Writes `header`, and has `fill` write as much of the payload as there is room for.
pub(crate) fn first_part(
    header: &[u8],
    fill: impl FnOnce(usize, &mut [u8], Stores),
) -> impl FnOnce(&mut [u8], Stores) {
    move |out, stores| {
        let (start, payload) = out.split_at_mut(header.len());
        start.copy_from_slice(header);
        fill(0, payload, stores);
    }
}

/// Ordered, reliable byte streams to peers, and direct access to lent memory.
///
/// After `attach`, `lend` or `start_transfer` has succeeded, the protocol keeps that operation's
/// memory valid until `release` says [`Hold::Nobody`], even if the link is closed meanwhile.
pub(crate) trait Wire {
    /// The time. The protocol asks only when it sets or fires a timer.
    fn now(&mut self) -> Instant;

    /// Starts a connection, which takes frames at once. `connected` or `lost` follows.
    fn dial(&mut self, to: SocketAddr) -> Result<LinkId, Cause>;

    /// Ends a link. Nothing more is reported about it.
    fn close(&mut self, link: LinkId, how: Parting);

    /// How many descriptors the process may have.
    fn descriptor_limit(&self) -> usize {
        usize::MAX
    }

    /// Whether the process has no descriptor left, which is then why a transport cannot be set up.
    fn is_out_of_descriptors(&self) -> bool {
        false
    }

    /// What the accepting side tells a dialler about its transports.
    fn abilities(&self) -> Vec<u8>;

    /// The dialler's offer of transports, given the other side's abilities.
    fn offer(&mut self, link: LinkId, abilities: &[u8]) -> Vec<u8>;

    /// Chooses from an offer. The answer still travels on the old `link`; frames use the new one.
    fn answer(&mut self, link: LinkId, offer: &[u8]) -> Option<(LinkId, Vec<u8>)>;

    /// Completes the choice on the dialler's side.
    fn confirm(&mut self, link: LinkId, answer: &[u8]) -> Option<LinkId>;

    fn limits(&self, link: LinkId) -> Limits;

    /// Has `fill` write one frame of `len` bytes. False if there is no room now; the wire must
    /// then wake a sleeping endpoint when there is.
    fn emit(&mut self, link: LinkId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool;

    /// As `emit`, for `header` and a payload of `len` bytes, up to the link's `long` or `head`.
    /// `fill` writes the part that starts at an offset, so the peer can read one during the next.
    fn emit_in_parts(
        &mut self,
        link: LinkId,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        self.emit(link, header.len() + len, first_part(header, fill))
    }

    /// Whether a message of `len` bytes, up to the link's `long`, should travel whole just now.
    fn takes_whole(&mut self, _link: LinkId, _len: usize) -> bool {
        true
    }

    /// Sends `header`, then `payload` from where it lies. False if there is no room now.
    fn attach(&mut self, link: LinkId, header: &[u8], op: OpId, payload: Piece, role: Role)
    -> bool;

    /// Lets the peer move `memory` in `direction`. `None` if this link cannot.
    fn lend(
        &mut self,
        link: LinkId,
        op: OpId,
        memory: &Memory,
        direction: Direction,
    ) -> Option<Loan>;

    /// Starts moving a range between `memory` and the same place in the peer's. False if it cannot.
    fn start_transfer(
        &mut self,
        link: LinkId,
        op: OpId,
        loan: Loan,
        memory: &Memory,
        range: Range<usize>,
        direction: Direction,
    ) -> bool;

    /// Does a bounded amount of a transfer's work. It is called each turn until it is not pending.
    fn advance_transfer(&mut self, link: LinkId, op: OpId) -> Progress;

    /// Gives up whatever the wire keeps for `op`. It is called each turn until nobody holds it.
    fn release(&mut self, link: LinkId, op: OpId, why: Release) -> Hold;
}
