//! What every transport implements.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use super::{
    Access, Direction, Hold, Import, Limits, Parting, Progress, Release, Rkey, Role, Sink,
    first_fragment,
};
use crate::memory::{Piece, Stores};
use crate::{Memory, OpId, Stats};

/// What a dialler knows of the other side when it makes its offers.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub struct Acceptor {
    pub is_on_this_machine: bool,
    /// Whether TCP will do, if nothing better is offered.
    pub allows_tcp: bool,
}

/// What an acceptor needs before it can answer, while it proves that a path works.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
pub enum Trial {
    /// The lane will receive no bytes, as a sign to give the same offer again.
    Time,
    /// The dialler must be sent this request, and will make another offer.
    Dialler(Vec<u8>),
}

/// What the transports have found so far in one turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    /// Whether to make the checks that most turns leave out.
    pub thorough: bool,
    pub moved: bool,
    /// Whether one of them has lanes that it polls with no system call.
    pub spins: bool,
}

/// A lane on another transport keeps the socket of its handshake. The socket's end shows the peer's
/// death, and the lane's transport can ask this of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketRequest {
    /// Send a byte, which wakes the peer.
    Wake(u32),
    /// The lane has sent its last frames, so the socket may close.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code))]
    Close(u32),
}

/// One kind of lane. It moves frames and bytes, and knows no tags. Lanes are named by their slots.
///
/// After `attach`, `export` or `import` has succeeded, the protocol keeps that operation's memory
/// valid until `release` says [`Hold::Nobody`], even if the lane is closed meanwhile.
#[allow(unused_variables)]
pub trait Transport {
    // Making and ending lanes.

    /// The dialler's terms, if it can make a lane to that acceptor.
    fn offer(&mut self, slot: u32, to: Acceptor) -> Option<Vec<u8>> {
        Some(Vec::new())
    }

    /// The acceptor's terms, if the offer works. The lane then exists on its side.
    fn answer(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        Some(Vec::new())
    }

    /// If `answer` has given none because a path is still on trial, what that needs.
    fn trial(&self, slot: u32) -> Option<Trial> {
        None
    }

    /// The dialler's next terms, for a trial's `request`. `None` while they take time.
    fn offer_again(&mut self, slot: u32, request: &[u8]) -> Option<Vec<u8>> {
        Some(Vec::new())
    }

    /// Makes the lane on the dialler's side.
    fn confirm(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        Some(())
    }

    /// Drops the lane or the offer that it has in a slot, if any. Returns whether it still needs
    /// the socket, in which case it asks for [`SocketRequest::Close`] later.
    fn close(&mut self, slot: u32, how: Parting) -> bool;

    /// A lane's socket has ended. Passes on what the peer sent before that, and returns whether the
    /// lane was still open.
    fn drain(&mut self, slot: u32, sink: &mut impl Sink) -> bool {
        true
    }

    /// Ends every lane.
    fn shut_down(&mut self, sockets: &mut Vec<SocketRequest>) {}

    // Sending.

    /// The sizes that suit its lanes at their best.
    fn limits(&self) -> Limits;

    /// Changes the `limits` to what suits a lane just now, for a message of `len` bytes.
    fn adapt(&mut self, slot: u32, len: usize, limits: &mut Limits) {}

    /// Room for one frame of `len` bytes. If there is none now, the transport must wake a sleeping
    /// endpoint when there is.
    fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]>;

    /// Has `fill` write one frame. False if there is no room now.
    #[inline(always)]
    fn emit(&mut self, slot: u32, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        let room = self.reserve(slot, len);
        room.map(|room| fill(room, Stores::Cached)).is_some()
    }

    /// As `emit`, for `header` and a payload of `len` bytes. `fill` writes the fragment that starts
    /// at an offset, so the peer can read one during the next.
    fn emit_pipelined(
        &mut self,
        slot: u32,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        self.emit(slot, header.len() + len, first_fragment(header, fill))
    }

    /// Sends `header`, then `payload` from where it lies. False if there is no room now.
    fn attach(&mut self, slot: u32, header: &[u8], op: OpId, payload: Piece, role: Role) -> bool {
        false
    }

    /// Sends what is staged, as far as the lanes have room.
    fn flush(&mut self, sockets: &mut Vec<SocketRequest>) {}

    /// Whether something emitted needs another turn or flush to reach its peer.
    fn has_staged(&self) -> bool;

    /// Whether a frame is out of its peer's sight until the next flush.
    #[inline(always)]
    fn holds_frames(&self) -> bool {
        self.has_staged()
    }

    /// If a flush has left frames behind on a lane, a number that changes once those have gone.
    fn unsent(&mut self, slot: u32) -> Option<u64> {
        None
    }

    // Direct transfers.

    /// Lets the peer read or write `memory`. `None` if it cannot.
    fn export(&mut self, slot: u32, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey> {
        None
    }

    /// Starts a direct transfer. False if it cannot.
    fn import(&mut self, slot: u32, import: Import<'_>) -> bool {
        false
    }

    /// Starts a one-sided access, which then goes on as an import does. False if it cannot.
    fn access(&mut self, slot: u32, access: Access<'_>) -> bool {
        false
    }

    /// Does a bounded amount of a transfer's work. It is called each turn until it is not pending.
    fn advance_import(&mut self, slot: u32, op: OpId) -> Progress {
        Progress::Failed
    }

    /// Gives up whatever it keeps for `op`. It is called each turn until nobody holds that.
    fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        Hold::Nobody
    }

    // Polling and sleeping.

    /// Sends what is staged, and passes on what has arrived.
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, sockets: &mut Vec<SocketRequest>);

    /// Whether no frame can come from it.
    fn is_unused(&self) -> bool;

    /// Whether a turn should be thorough now and then, because ordinary ones leave things out.
    #[inline(always)]
    fn skimps(&self) -> bool {
        false
    }

    /// When it next needs a thorough turn.
    #[inline(always)]
    fn due(&self) -> Option<Instant> {
        None
    }

    /// Has later traffic make a descriptor readable. False if there is something to do already.
    fn arm(&mut self, sockets: &mut Vec<SocketRequest>) -> bool;

    /// That descriptor, unless the lanes' sockets serve.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn add_stats(&self, stats: &mut Stats) {}
}
