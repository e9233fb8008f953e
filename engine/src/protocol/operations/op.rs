//! One operation, from its submission until its completion is reaped.

mod receive;

use std::mem;

use super::NONE;
use crate::operation::flag;
use crate::protocol::frame::{Envelope, Frame, Outcome, Transfer};
use crate::wire::{LaneId, Release};
use crate::{Error, Kind, Level, Memory, OpId, Operation, Peer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    /// In its session's backlog: nothing of it has left.
    Queued,
    /// A receive that waits for a message.
    Posted,
    /// A buffer for many messages that takes no more, and waits for its pieces.
    Exhausted,
    /// Copied to a lane that has yet to send it.
    Staged,
    /// Sent eagerly, and waiting for an `Ack` to cover it.
    Unacknowledged,
    /// Waiting for the peer's next frame about it.
    Waiting,
    /// A cancelled send, waiting to hear whether it had matched.
    Withdrawing,
    /// The source of data frames.
    Sending,
    /// The sink of a payload or of data frames.
    Receiving,
    /// Moving its bytes by CMA or RDMA.
    Importing,
    /// A receive that waits for its message to fill a bounce buffer.
    Collecting,
    /// Decided, and waiting for the wire to let go of its memory.
    Releasing,
    /// Its completion waits to be reaped.
    Done,
}

impl State {
    fn may_follow(self, old: State) -> bool {
        use State::*;
        match self {
            Free | Queued => false,
            Posted => matches!(old, Receiving | Importing | Collecting),
            Exhausted | Collecting => old == Posted,
            Staged => matches!(old, Queued | Sending | Waiting | Withdrawing | Done),
            Unacknowledged => old == Queued,
            Waiting => matches!(old, Queued | Waiting | Sending | Importing),
            Withdrawing => old == Waiting,
            Sending => matches!(old, Waiting | Importing),
            Receiving => matches!(old, Queued | Posted | Receiving | Importing),
            Importing => matches!(old, Waiting | Receiving),
            Releasing => !matches!(old, Free | Releasing | Done),
            Done => !matches!(old, Free | Done),
        }
    }
}

/// The wire may touch its memory.
const HELD: u16 = 1;
/// It succeeds only if what the wire still holds gets sent.
const UNSENT: u16 = 1 << 1;
/// The wire has nothing of it any more.
const RELEASED: u16 = 1 << 2;
/// It takes part in a transfer that it began, or that the peer began.
const ORIGIN: u16 = 1 << 3;
const RESPONDER: u16 = 1 << 4;
const IMPORTER: u16 = 1 << 5;
/// Its route is direct, and the peer has yet to answer.
const AWAITS_RKEY: u16 = 1 << 6;
/// The origin waits for a FIN after the last byte.
const CONFIRMS: u16 = 1 << 7;
const FIN_SENT: u16 = 1 << 8;
/// The peer is done with its memory, by a FIN or by choosing data frames.
const RETURNED: u16 = 1 << 9;
/// It has been told to stop, and its grace is running.
const STOPPING: u16 = 1 << 10;
/// It has matched, and would have taken a message from any peer.
const ANY_SOURCE: u16 = 1 << 11;
const ALIASED: u16 = 1 << 12;
/// Its link may have borrowed its memory, to send again from.
const LENT: u16 = 1 << 13;
/// The peer has been given an rkey for its memory.
const EXPORTED: u16 = 1 << 14;
/// Its data frames may be out of order. In a sink, the cursor then only counts their bytes.
const ANY_ORDER: u16 = 1 << 15;

/// The message that a receive has met.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub source: Peer,
    pub envelope: Envelope,
    pub len: usize,
    /// Its place among its source's messages.
    pub sequence: u64,
}

/// It takes three cache lines, and no store to it crosses one.
#[derive(Debug)]
#[repr(align(64))]
pub struct Op {
    pub(super) request: Operation,
    pub(super) state: State,
    marks: u16,
    pub(super) generation: u32,
    /// The next free slot, or the next in its chain.
    pub(super) next: u32,
    error: Option<Error>,
    /// How many bytes it moves.
    len: usize,
    /// A message's whole length.
    pub(super) message_len: usize,

    // A new operation leaves the rest as it finds it, and each is set before it is used.
    pub(super) sequence: u64,
    /// How many bytes have been streamed, or given to pieces.
    cursor: usize,
    /// The id of its transfer, or of the bounce receive that it waits for.
    transfer: u64,
    /// The lane that holds its memory.
    holder: LaneId,
    /// What to tell the peer once the wire has let go.
    fin: Option<Outcome>,
    /// For a piece, the slot of its buffer; for that buffer, how many pieces are unfinished.
    pub(super) family: u32,
    /// The handle that a receive was posted to, if that was an alias.
    alias: Option<Peer>,
}

/// What it is.
impl Op {
    pub(super) fn free(generation: u32) -> Op {
        Op {
            request: Operation::new(Kind::Send, None, 0, Memory::empty()),
            state: State::Free,
            marks: 0,
            generation,
            next: NONE,
            error: None,
            len: 0,
            message_len: 0,
            sequence: 0,
            cursor: 0,
            transfer: 0,
            holder: LaneId::LOCAL,
            fin: None,
            family: 0,
            alias: None,
        }
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, request: Operation, state: State) {
        (self.state, self.marks, self.error) = (state, 0, None);
        (self.len, self.message_len) = (request.memory.len(), request.memory.len());
        // A free slot owns no memory, so there is nothing to drop.
        mem::forget(mem::replace(&mut self.request, request));
    }

    #[inline(always)]
    fn is(&self, marks: u16) -> bool {
        self.marks & marks != 0
    }

    #[inline(always)]
    pub fn request(&self) -> &Operation {
        &self.request
    }

    /// What the wire holds must stay as it is.
    #[inline(always)]
    pub fn request_mut(&mut self) -> &mut Operation {
        debug_assert!(!self.is(HELD));
        &mut self.request
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.request.kind
    }

    #[inline(always)]
    pub fn state(&self) -> State {
        self.state
    }

    #[inline(always)]
    pub fn enter(&mut self, state: State) {
        debug_assert!(state.may_follow(self.state), "{state:?} after {self:?}");
        debug_assert!(
            state != State::Done || !self.is(HELD | LENT),
            "the wire holds {self:?}"
        );
        self.state = state;
    }

    pub fn is_pending(&self) -> bool {
        !matches!(self.state, State::Free | State::Done)
    }

    /// Only a receive from any source has none, until it matches.
    #[inline(always)]
    pub fn session(&self) -> u32 {
        self.request.peer.map_or(NONE, |peer| peer.index)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// As `len`, but for a receive that is too small it is the message's.
    pub fn whole_len(&self) -> usize {
        self.len.max(self.message_len)
    }

    /// Has it move fewer bytes than its memory holds.
    pub fn shorten(&mut self, len: usize) {
        debug_assert!(len <= self.len);
        self.len = len;
    }

    #[inline(always)]
    pub fn error(&self) -> Option<Error> {
        self.error
    }

    pub fn set_error(&mut self, error: Option<Error>) {
        self.error = error;
    }

    /// Keeps an earlier error.
    pub fn note_error(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Its error, unless that is only that its memory was too short.
    pub fn failure(&self) -> Option<Error> {
        self.error.filter(|&error| error != Error::Truncated)
    }

    pub fn note_message_id(&mut self, id: u64) {
        debug_assert_eq!(self.kind(), Kind::Send);
        self.request.mask = id;
    }

    pub fn is_stopping(&self) -> bool {
        self.is(STOPPING)
    }

    pub fn begin_stopping(&mut self) {
        self.marks |= STOPPING;
    }

    /// Whether it has succeeded by copying its bytes to a lane, which may not have sent them yet.
    pub fn may_be_staged(&self) -> bool {
        matches!(self.kind(), Kind::Send | Kind::Put | Kind::Atomic)
            && self.request.level == Level::Reusable
            && !self.request.has(flag::HIDDEN)
            && self.error.is_none()
            && !self.is(RELEASED | STOPPING)
    }
}

/// Who holds its memory.
impl Op {
    pub fn holder(&self) -> Option<LaneId> {
        self.is(HELD).then_some(self.holder)
    }

    pub fn hold(&mut self, lane: LaneId) {
        debug_assert!(self.holder().is_none_or(|holder| holder == lane));
        (self.marks, self.holder) = (self.marks | HELD, lane);
    }

    /// A lane has taken a payload, to send from where it lies.
    pub fn attach_to(&mut self, lane: LaneId) {
        self.hold(lane);
        self.lend();
    }

    pub fn lend(&mut self) {
        self.marks |= UNSENT | LENT;
    }

    pub fn has_lent(&self) -> bool {
        self.is(LENT)
    }

    pub fn export_to(&mut self, lane: LaneId) {
        self.hold(lane);
        self.marks |= EXPORTED;
    }

    pub fn has_exported(&self) -> bool {
        self.is(EXPORTED)
    }

    /// Its lane holds nothing of it any more.
    pub fn note_let_go(&mut self) {
        self.marks &= !HELD;
    }

    pub fn is_unsent(&self) -> bool {
        self.is(UNSENT)
    }

    /// The peer has all of it, so losing the lane can no longer fail it.
    pub fn note_delivered(&mut self) {
        self.marks &= !UNSENT;
    }

    /// Whether the wire has yet to send bytes of it that the peer is not waiting for.
    pub fn is_leaving_unasked(&self) -> bool {
        self.state == State::Releasing && self.marks & (UNSENT | RETURNED) == UNSENT
    }

    /// Its frames have left the lane's stage.
    pub fn note_sent(&mut self) {
        self.marks |= RELEASED;
    }

    pub fn release(&self) -> Release {
        Release {
            hurry: self.failure().is_some() || self.is(STOPPING),
            returned: self.is(RETURNED),
        }
    }

    pub fn note_released(&mut self) {
        debug_assert_eq!(self.state, State::Releasing);
        self.marks = self.marks & !(HELD | LENT) | RELEASED;
    }
}

/// Its part in a transfer.
impl Op {
    pub fn originate(&mut self, id: OpId, state: State) {
        self.join(ORIGIN, id.0, state);
    }

    pub fn respond(&mut self, transfer: u64, state: State, confirms: bool) {
        self.join(
            RESPONDER | if confirms { CONFIRMS } else { 0 },
            transfer,
            state,
        );
    }

    fn join(&mut self, marks: u16, transfer: u64, state: State) {
        debug_assert!(self.transfer().is_none());
        self.enter(state);
        (self.marks, self.transfer, self.cursor) = (self.marks | marks, transfer, 0);
    }

    /// Its transfer, as a frame from this side names it.
    pub fn transfer(&self) -> Option<Transfer> {
        self.is(ORIGIN | RESPONDER).then_some(Transfer {
            id: self.transfer,
            to_origin: self.is(RESPONDER),
        })
    }

    /// Whether it counts against the window of requests, or serves one that does.
    pub fn is_request(&self) -> bool {
        matches!(self.kind(), Kind::Get | Kind::FetchAtomic | Kind::RemotePut)
    }

    /// It has nothing more to say or to hear.
    pub fn leave_transfer(&mut self) {
        self.marks &= !(ORIGIN | RESPONDER);
    }

    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// Returns whether all its bytes have now moved.
    pub fn advance(&mut self, len: usize) -> bool {
        debug_assert!(len <= self.len - self.cursor);
        self.cursor += len;
        self.cursor == self.len
    }

    /// Writes some bytes of a payload, as far as it has room.
    pub fn fill(&mut self, offset: usize, bytes: &[u8]) {
        debug_assert_eq!(self.state, State::Receiving);
        let room = self.len - offset;
        (self.request.memory).write(offset, &bytes[..bytes.len().min(room)]);
    }

    pub fn allow_any_order(&mut self) {
        self.marks |= ANY_ORDER;
    }

    /// No get is packed, so its target need not be told.
    pub fn takes_any_order(&self) -> bool {
        self.is(ANY_ORDER) || self.kind() == Kind::Get && self.is(RESPONDER)
    }

    /// How far into its memory the bytes that have arrived may lie.
    fn reach(&self) -> usize {
        if self.is(ANY_ORDER) {
            self.len
        } else {
            self.cursor
        }
    }

    pub fn confirms(&self) -> bool {
        self.is(CONFIRMS)
    }

    pub fn await_rkey(&mut self) {
        self.marks |= AWAITS_RKEY;
    }

    /// Whether it was still waiting for one.
    pub fn forgo_rkey(&mut self) -> bool {
        let awaited = self.is(AWAITS_RKEY);
        self.marks &= !AWAITS_RKEY;
        awaited
    }

    pub fn begin_import(&mut self) {
        self.enter(State::Importing);
        self.marks |= IMPORTER;
    }

    pub fn has_imported(&self) -> bool {
        self.is(IMPORTER)
    }

    /// Whether the wire is moving its bytes, which needs nothing from the peer.
    pub fn is_moving(&self) -> bool {
        self.state == State::Importing && self.is(HELD)
    }

    pub fn note_returned(&mut self) {
        self.marks |= RETURNED;
    }

    pub fn owe_fin(&mut self, outcome: Option<Outcome>) {
        self.fin = outcome;
    }

    /// The FIN that it owes. It sends one at most.
    pub fn take_fin(&mut self) -> Option<Frame> {
        let outcome = self.fin.take().filter(|_| !self.is(FIN_SENT))?;
        let transfer = self.transfer()?;
        self.marks |= FIN_SENT;
        Some(Frame::Fin { transfer, outcome })
    }
}

/// What the protocol reads in a user's request.
impl Operation {
    #[inline(always)]
    pub(in crate::protocol) fn envelope(&self) -> Envelope {
        Envelope {
            space: self.space(),
            tag: self.tag,
            data: self.side_data(),
        }
    }

    /// Whether the peer must keep something for it until its user looks.
    pub(in crate::protocol) fn needs_header_credit(&self) -> bool {
        self.kind == Kind::Send || self.has(flag::DATA)
    }

    pub(in crate::protocol) fn is_write(&self) -> bool {
        matches!(self.kind, Kind::Put | Kind::Atomic | Kind::FetchAtomic)
    }

    /// For a send that has started, the name of its message.
    #[inline(always)]
    pub(in crate::protocol) fn message_id(&self) -> Option<crate::MessageId> {
        let number = std::num::NonZeroU64::new(self.mask).filter(|_| self.kind == Kind::Send);
        number.map(crate::MessageId)
    }
}
