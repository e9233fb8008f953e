//! Where the protocol meets the transports. Neither knows the other.
//!
//! | Trait | Implemented by | Called by |
//! |---|---|---|
//! | [`Transport`] | TCP, shared memory, verbs, and the lane to oneself | the set of an endpoint's transports |
//! | [`Wire`] | that set, and the simulator | the protocol |
//! | [`Sink`] | the protocol | each transport |
//!
//! A *lane* is one socket, pair of rings or queue pair: an ordered, reliable stream of bytes.

mod gauge;
mod limits;
mod sink;
mod transport;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub use gauge::{Gauge, TOO_SLOW};
pub use limits::{Limits, MAX_EAGER, MAX_HEADER, MAX_PAYLOAD};
pub use sink::{Intake, Sink};
pub use transport::{Acceptor, SocketRequest, Transport, Trial, Turn};

use crate::memory::{Mapping, Piece, SegmentName, Stores};
use crate::{Cause, Memory, OpId, types};

/// Covers the handshake and every frame.
pub const VERSION: u16 = 8;
/// An empty handshake message. A listener with no descriptor to spare sends it by itself.
pub const TURNED_AWAY: [u8; 12] = {
    let mut message = *b"SPINWIRE\0\0\0\0";
    [message[8], message[9]] = VERSION.to_le_bytes();
    message
};

/// A lane starts as a TCP connection, and its handshake may move it to another transport in the
/// same slot. A slot is reused only after the protocol has closed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub slot: u32,
    pub transport: types::Transport,
}

impl LaneId {
    /// The lane from an endpoint to itself.
    pub const LOCAL: LaneId = LaneId::new(0, types::Transport::Local);

    #[inline(always)]
    pub const fn new(slot: u32, transport: types::Transport) -> LaneId {
        LaneId { slot, transport }
    }

    /// Whether bytes can be on their way when it breaks, as they cannot within one host's memory.
    #[inline(always)]
    pub fn can_lose_bytes(self) -> bool {
        use types::Transport::{Tcp, Verbs};
        matches!(self.transport, Tcp | Verbs)
    }
}

/// What an attached payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It may be sent in vain, so it is worth sending only on a lane with nothing else to do.
    FirstFragment,
    /// The kernel must copy it, since no lane is reset to get back an eager send or a rail's stripe.
    Eager,
    /// Data that the peer has asked for. The kernel may hold it until the peer acknowledges it.
    Requested,
}

/// A remote key: it lets the peer reach one operation's memory. Only transports read its words.
///
/// The side that has the memory *exports* it. The other *imports* it, and moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rkey(pub [u64; 4]);

/// What the importer does to the exported memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A direct transfer: a copy between this side's memory and the peer's, by CMA or RDMA.
#[derive(Clone, Copy, Debug)]
pub struct Import<'a> {
    pub op: OpId,
    pub rkey: Rkey,
    pub direction: Direction,
    pub memory: &'a Memory,
    /// How many bytes to move, from the start of both memories.
    pub len: usize,
}

/// A put or get that the wire may be able to carry out with no word to its target.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub struct Access<'a> {
    pub op: OpId,
    /// The region, and the place in it.
    pub key: u64,
    pub offset: u64,
    pub direction: Direction,
    pub memory: &'a Memory,
}

/// How a direct transfer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    /// Every byte has moved, and the rkey was still valid after the last one.
    Done,
    /// The exporter took its memory back.
    Revoked,
    /// It cannot be done, and nothing of it is in flight. The protocol streams the data instead.
    Failed,
}

/// Why the protocol wants an operation's memory back.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    /// The operation is being stopped: start nothing more, and copy what must still be sent.
    pub hurry: bool,
    /// The peer has said that it is done with the rkey, if there was one.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    pub returned: bool,
}

/// Who may still touch an operation's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Nobody,
    /// The kernel or a NIC. Closing the lane with [`Parting::Reset`] makes it let go.
    Device,
    /// The peer's processor, in mid-copy. Only the end of that copy, or its death, ends this.
    Peer,
}

/// How to close a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Send what has been emitted first.
    Graceful,
    /// Drop everything at once.
    Reset,
}

/// How the socket of a lost lane ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The other end closed it, as the kernel does for a process that has read all its input.
    Orderly,
    /// It was reset, or something else than the socket has failed.
    Abrupt,
    /// Nothing had been answered for this long.
    Silent(Duration),
}

/// Writes `header`, and has `fill` write as much of the payload as there is room for.
pub fn first_fragment(
    header: &[u8],
    fill: impl FnOnce(usize, &mut [u8], Stores),
) -> impl FnOnce(&mut [u8], Stores) {
    move |out, stores| {
        let (start, payload) = out.split_at_mut(header.len());
        start.copy_from_slice(header);
        fill(0, payload, stores);
    }
}

/// All that the protocol asks of the world. The methods from [`Wire::limits`] on are those of the
/// lane's [`Transport`], and are described there.
pub trait Wire {
    /// The time. The protocol asks only when it sets or fires a timer.
    fn now(&mut self) -> Instant;

    /// Starts a connection, which takes frames at once. `connected` or `lost` follows.
    fn dial(&mut self, to: SocketAddr) -> Result<LaneId, Cause>;

    /// Ends a lane. Nothing more is reported about it.
    fn close(&mut self, lane: LaneId, how: Parting);

    /// Says more about a lane that has been reported lost.
    fn ending(&mut self, _lane: LaneId) -> Ending {
        Ending::Abrupt
    }

    /// Gives a lane in shared memory the socket of a finished handshake, whose own slot is freed.
    fn replace_socket(&mut self, lane: LaneId, handshake: LaneId);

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
    fn offer(&mut self, lane: LaneId, abilities: &[u8]) -> Vec<u8>;

    /// Chooses from an offer. The answer still travels on the old `lane`; frames use the new one.
    /// One that `resumes` a link is never in shared memory.
    fn answer(&mut self, lane: LaneId, offer: &[u8], resumes: bool) -> Option<(LaneId, Vec<u8>)>;

    /// If `answer` has given none because a path is still on trial, what that needs.
    fn trial(&self, _lane: LaneId) -> Option<Trial> {
        None
    }

    /// The dialler's next offer, for a trial's `request`. `None` means a wait, as for [`Trial::Time`].
    fn offer_again(&mut self, _lane: LaneId, _request: &[u8]) -> Option<Vec<u8>> {
        Some(Vec::new())
    }

    /// Completes the choice on the dialler's side.
    fn confirm(&mut self, lane: LaneId, answer: &[u8]) -> Option<LaneId>;

    /// Ends a handshake with no choice, on either side: the lane stays on TCP.
    fn keep_tcp(&mut self, lane: LaneId);

    /// Whether another handshake might now give a link that has lost an RDMA port a faster lane.
    fn has_better_lane(&mut self, _lane: LaneId) -> bool {
        false
    }

    /// Maps a region of a peer on this host.
    fn map_region(&mut self, name: SegmentName) -> Option<Mapping>;

    fn limits(&self, lane: LaneId) -> Limits;

    fn adapt(&mut self, _lane: LaneId, _len: usize, _limits: &mut Limits) {}

    fn emit(&mut self, lane: LaneId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool;

    fn emit_pipelined(
        &mut self,
        lane: LaneId,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        self.emit(lane, header.len() + len, first_fragment(header, fill))
    }

    fn attach(&mut self, lane: LaneId, header: &[u8], op: OpId, payload: Piece, role: Role)
    -> bool;

    /// Whether any lane holds [frames that it could not send](Wire::unsent).
    fn is_congested(&self) -> bool;

    fn unsent(&mut self, lane: LaneId) -> Option<u64>;

    fn export(&mut self, lane: LaneId, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey>;

    fn import(&mut self, lane: LaneId, import: Import<'_>) -> bool;

    fn access(&mut self, _lane: LaneId, _access: Access<'_>) -> bool {
        false
    }

    fn advance_import(&mut self, lane: LaneId, op: OpId) -> Progress;

    fn release(&mut self, lane: LaneId, op: OpId, why: Release) -> Hold;
}
