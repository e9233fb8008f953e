//! The table of operations. A slot lives from submission until its completion is reaped, so room
//! for the completion is reserved from the start.

use std::mem::{self, ManuallyDrop};
use std::ops::{Index, IndexMut};

use super::frame::{Outcome, Transfer};
use crate::operation::flag;
use crate::wire::LaneId;
use crate::{Claim, Completion, Error, Kind, Memory, OpId, Operation, Probed, Tag};

const NONE: u32 = u32::MAX;
/// No slot, and not the start of an empty chain either.
const ALL_FLUSHED: u32 = NONE - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Free,
    /// In its peer's backlog: nothing of it has left.
    Queued,
    /// A receive that waits for a message.
    Posted,
    /// A buffer for many messages that takes no more, and waits for its pieces.
    Exhausted,
    /// Sent whole, and waiting for the peer's count to cover it.
    Unacknowledged,
    /// Waiting for the peer's next frame about it.
    Waiting,
    /// A cancelled send, waiting to hear whether it had matched.
    Withdrawing,
    /// The source of data frames.
    Sending,
    /// The sink of data frames.
    Receiving,
    /// The borrower of a loan.
    Transferring,
    /// A receive that waits for the keeper of its message.
    Collecting,
    /// Decided, and waiting for the wire to let go of its memory.
    Releasing,
    /// Its completion waits to be reaped.
    Done,
}

/// The bits of [`Op::marks`].
pub(super) mod mark {
    /// The wire may touch its memory.
    pub const HELD: u16 = 1;
    /// It takes part in a transfer on its peer's present link.
    pub const ON_LINK: u16 = 1 << 1;
    /// The peer began the transfer.
    pub const RESPONDER: u16 = 1 << 2;
    pub const BORROWER: u16 = 1 << 3;
    /// The origin waits for an `End` after the last byte.
    pub const CONFIRM: u16 = 1 << 4;
    pub const END_SENT: u16 = 1 << 5;
    pub const END_HEARD: u16 = 1 << 6;
    /// It has been told to stop, and its grace is running.
    pub const STOPPING: u16 = 1 << 7;
    /// It counts against the link's window of requests.
    pub const REQUEST: u16 = 1 << 8;
    /// It succeeds only if what the wire still holds gets sent.
    pub const UNSENT: u16 = 1 << 9;
    /// It takes the bytes of a message that has no receive (`put_back.rs`).
    pub const KEEPER: u16 = 1 << 10;
    /// It has matched, and would have taken a message from any peer.
    pub const ANY_SOURCE: u16 = 1 << 11;
}

#[derive(Debug)]
pub(super) struct Op {
    pub request: Operation,
    pub state: State,
    pub marks: u16,
    generation: u32,
    /// The next free slot, or the next in its chain.
    next: u32,
    pub error: Option<Error>,
    /// How many bytes it moves.
    pub len: usize,
    /// A message's whole length.
    pub message_len: usize,
    /// For a receive that has matched, its message's place among those of its source.
    pub place: u64,
    /// The rest is set only by the states that use it.
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    /// How many bytes have been streamed, or given to pieces.
    pub cursor: usize,
    /// The id of the transfer it takes part in, or of the keeper that it waits for.
    pub transfer: u64,
    /// The link that holds its memory.
    pub link: LaneId,
    /// What to tell the peer once the wire has let go.
    pub farewell: Option<Outcome>,
    /// For a piece, the slot of its buffer; for that buffer, how many pieces are unfinished.
    pub family: u32,
}

impl Op {
    #[inline(always)]
    pub fn marked(&self, marks: u16) -> bool {
        self.marks & marks != 0
    }

    /// Its transfer, as a frame from this side names it.
    pub fn transfer(&self) -> Transfer {
        Transfer {
            id: self.progress.transfer,
            to_origin: self.marked(mark::RESPONDER),
        }
    }

    /// The index of its peer. Only a receive from any source has none, until it matches.
    pub fn peer(&self) -> u32 {
        self.request.peer.map_or(NONE, |peer| peer.index)
    }

    pub fn is_pending(&self) -> bool {
        !matches!(self.state, State::Free | State::Done)
    }
}

/// Slots linked through [`Op::next`], oldest first.
#[derive(Debug)]
struct Chain {
    first: u32,
    /// Means nothing while the chain is empty.
    last: u32,
}

impl Chain {
    const EMPTY: Chain = Chain {
        first: NONE,
        last: NONE,
    };

    /// Adds the slots that lead from `first` to `last`, after which there is none.
    #[inline(always)]
    fn append(&mut self, slots: &mut [Op], first: u32, last: u32) {
        if self.first == NONE {
            self.first = first;
        } else {
            slots[self.last as usize].next = first;
        }
        self.last = last;
    }
}

#[derive(Debug)]
pub(super) struct Ops {
    slots: Vec<Op>,
    free: u32,
    done: Chain,
    /// The first to end since the wire was last flushed. Its frames, and later ones', may be staged.
    unflushed: u32,
    /// Plain receives, newer than any in the matching queues. Messages that come in the order of
    /// their receives take them from here, and they never enter those queues.
    fresh: Chain,
    live: usize,
    depth: usize,
    /// The generation of a new slot.
    brand: u32,
}

impl Ops {
    pub fn new(depth: usize, brand: u32) -> Ops {
        Ops {
            slots: Vec::new(),
            free: NONE,
            done: Chain::EMPTY,
            unflushed: ALL_FLUSHED,
            fresh: Chain::EMPTY,
            live: 0,
            depth,
            brand,
        }
    }

    /// Whether a user may add one. Work for peers is bounded by their windows and credits instead.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.live < self.depth
    }

    pub fn live(&self) -> usize {
        self.live
    }

    #[inline(always)]
    pub fn insert(&mut self, request: Operation, state: State) -> OpId {
        // Nothing may drop it on the way, or it would have to be built in memory first.
        let request = ManuallyDrop::new(request);
        if self.free == NONE {
            self.grow();
        }
        let slot = self.free;
        let op = &mut self.slots[slot as usize];
        self.free = mem::replace(&mut op.next, NONE);
        self.live += 1;
        (op.state, op.marks, op.error) = (state, 0, None);
        (op.len, op.message_len) = (request.memory.len(), request.memory.len());
        // A free slot owns no memory, so there is nothing to drop.
        mem::forget(mem::replace(
            &mut op.request,
            ManuallyDrop::into_inner(request),
        ));
        OpId::new(slot, op.generation)
    }

    /// Adds an operation that has already succeeded.
    #[inline(always)]
    pub fn insert_done(&mut self, request: Operation) -> OpId {
        let id = self.insert(request, State::Done);
        self.done.append(&mut self.slots, id.slot(), id.slot());
        id
    }

    #[inline(always)]
    pub fn insert_fresh(&mut self, request: Operation) -> OpId {
        let id = self.insert(request, State::Posted);
        self.fresh.append(&mut self.slots, id.slot(), id.slot());
        id
    }

    /// Offers `fill` each fresh receive in turn until it declines one, and completes those it took.
    #[inline(always)]
    pub fn complete_fresh(&mut self, mut fill: impl FnMut(&mut Op) -> bool) {
        let (first, mut last, mut next) = (self.fresh.first, NONE, self.fresh.first);
        let slots = &mut self.slots[..];
        while let Some(op) = slots.get_mut(next as usize)
            && fill(op)
        {
            op.state = State::Done;
            (last, next) = (next, op.next);
        }
        if let Some(op) = slots.get_mut(last as usize) {
            (op.next, self.fresh.first) = (NONE, next);
            self.done.append(slots, first, last);
        }
    }

    #[inline(always)]
    pub fn has_fresh(&self) -> bool {
        self.fresh.first != NONE
    }

    /// Takes the oldest fresh receive off its chain.
    #[inline]
    pub fn pop_fresh(&mut self) -> Option<u32> {
        let next = &mut self.slots.get_mut(self.fresh.first as usize)?.next;
        Some(mem::replace(
            &mut self.fresh.first,
            mem::replace(next, NONE),
        ))
    }

    /// Oldest first.
    pub fn fresh(&self) -> impl Iterator<Item = &Op> {
        let at = |slot: u32| self.slots.get(slot as usize);
        std::iter::successors(at(self.fresh.first), move |op| at(op.next))
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.slots.len() as u32;
        self.slots.push(Op {
            request: Operation::new(Kind::Send, None, 0, Memory::empty()),
            state: State::Free,
            marks: 0,
            generation: self.brand,
            next: NONE,
            error: None,
            len: 0,
            message_len: 0,
            place: 0,
            progress: Progress {
                cursor: 0,
                transfer: 0,
                link: LaneId::LOCAL,
                farewell: None,
                family: 0,
            },
        });
    }

    /// Frees a slot, and drops the memory it owned.
    pub fn remove(&mut self, slot: u32) {
        self.free(slot).take();
    }

    /// The caller must empty the memory.
    #[inline(always)]
    fn free(&mut self, slot: u32) -> &mut Memory {
        let op = &mut self.slots[slot as usize];
        op.state = State::Free;
        op.generation = op.generation.wrapping_add(1);
        op.next = mem::replace(&mut self.free, slot);
        self.live -= 1;
        &mut op.request.memory
    }

    pub fn both(&mut self, one: u32, other: u32) -> [&mut Op; 2] {
        let slots = [one as usize, other as usize];
        self.slots.get_disjoint_mut(slots).expect("two slots")
    }

    pub fn id(&self, slot: u32) -> OpId {
        OpId::new(slot, self[slot].generation)
    }

    /// The operation that `id` names, unless its completion has been reaped.
    #[inline]
    pub fn unreaped(&self, id: OpId) -> Option<&Op> {
        self.slots
            .get(id.slot() as usize)
            .filter(|op| op.generation == id.generation())
    }

    /// The operation that `id` names, unless it has ended.
    #[inline]
    pub fn pending(&self, id: OpId) -> Option<&Op> {
        self.unreaped(id).filter(|op| op.is_pending())
    }

    #[inline]
    pub fn is(&self, id: OpId, state: State) -> bool {
        self.pending(id).is_some_and(|op| op.state == state)
    }

    /// Every operation that has not ended.
    pub fn all_pending(&self) -> impl Iterator<Item = (OpId, &Op)> {
        let slots = self.slots.iter().zip(0..).filter(|(op, _)| op.is_pending());
        slots.map(|(op, slot)| (OpId::new(slot, op.generation), op))
    }

    #[inline(always)]
    pub fn push_done(&mut self, slot: u32) {
        self.slots[slot as usize].state = State::Done;
        self.done.append(&mut self.slots, slot, slot);
        self.note_unflushed(slot);
    }

    #[inline(always)]
    pub fn note_unflushed(&mut self, slot: u32) {
        if self.unflushed == ALL_FLUSHED {
            self.unflushed = slot;
        }
    }

    #[inline(always)]
    pub fn is_next_unflushed(&self) -> bool {
        self.done.first == self.unflushed
    }

    #[inline(always)]
    pub fn note_flushed(&mut self) {
        self.unflushed = ALL_FLUSHED;
    }

    #[inline(always)]
    pub fn has_done(&self) -> bool {
        self.done.first != NONE
    }

    #[inline(always)]
    pub fn pop_done(&mut self) -> Option<Completion> {
        let slot = self.done.first;
        let op = self.slots.get(slot as usize)?;
        self.done.first = op.next;
        let request = &op.request;
        let placed = matches!(request.kind, Kind::Piece | Kind::RemotePut);
        let claimed = request.kind == Kind::Peek && request.has(flag::CLAIM) && op.error.is_none();
        let (mut received, mut result) = (Some(op.len), Ok(()));
        if let Some(error) = op.error {
            std::hint::cold_path();
            // A buffer for many messages keeps its pieces, however it ends.
            let filled = error == Error::Truncated || request.kind == Kind::ReceiveMany;
            (received, result) = (received.filter(|_| filled), Err(error));
        }
        Some(Completion {
            op: OpId::new(slot, op.generation),
            kind: request.kind,
            context: request.context,
            result,
            peer: request.peer,
            tag: Tag(request.tag),
            data: request.side_data(),
            len: op.len,
            message_len: op.message_len,
            offset: if placed { request.mask as usize } else { 0 },
            claim: claimed.then_some(Claim(request.mask)),
            message: request.message_id(),
            place: op.place,
            untagged: request.has(flag::UNTAGGED),
            buffer: self.free(slot).take_buffer(received),
        })
    }

    /// As `pop_done`, if that is a receive into the caller's memory that has succeeded.
    #[inline(always)]
    pub fn pop_received(&mut self) -> Option<(u64, Probed)> {
        let slot = self.done.first;
        let op = self.slots.get(slot as usize)?;
        let request = &op.request;
        if request.kind != Kind::Receive || op.error.is_some() || !request.memory.is_callers() {
            return None;
        }
        let message = Probed {
            peer: request.peer?,
            tag: Tag(request.tag),
            data: request.side_data(),
            len: op.len,
        };
        let context = request.context;
        self.done.first = op.next;
        self.free(slot);
        Some((context, message))
    }

    /// Forgets the memory of every unfinished operation, since something may still touch it.
    pub fn leak_pending(&mut self) {
        for op in self.slots.iter_mut().filter(|op| op.is_pending()) {
            mem::forget(op.request.memory.take());
        }
    }
}

impl Index<u32> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Op {
        &self.slots[slot as usize]
    }
}

impl IndexMut<u32> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Op {
        &mut self.slots[slot as usize]
    }
}
