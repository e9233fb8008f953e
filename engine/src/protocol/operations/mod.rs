//! The table of operations. A slot lives from submission until its completion is reaped, so room
//! for the completion is reserved from the start.

mod aside;
mod op;
#[cfg(test)]
mod tests;
mod timers;
mod unnamed;

use std::mem::{self, ManuallyDrop};
use std::ops::{Index, IndexMut};

pub use aside::Aside;
pub use op::{Match, Op, State};
pub use timers::{Alarm, Timers};
pub use unnamed::Unnamed;

use crate::memory::RawSink;
use crate::operation::flag;
use crate::protocol::frame::Envelope;
use crate::{Claim, Completion, Error, Filter, Kind, Memory, OpId, Operation, Peer, Probed, Tag};

const NONE: u32 = u32::MAX;
/// No slot, and not the start of an empty chain either.
const ALL_FLUSHED: u32 = NONE - 1;

/// Slots linked through `Op::next`, oldest first.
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

    #[inline]
    fn pop(&mut self, slots: &mut [Op]) -> Option<u32> {
        let next = mem::replace(&mut slots.get_mut(self.first as usize)?.next, NONE);
        Some(mem::replace(&mut self.first, next))
    }
}

/// A chain that a new operation joins.
enum Which {
    Fresh,
    Done,
}

#[derive(Debug)]
pub struct Operations {
    slots: Vec<Op>,
    free: u32,
    done: Chain,
    /// The first completion since the wire was last flushed. Its frames, and later ones', may be
    /// staged, so reaping it takes a flush.
    unflushed: u32,
    /// Plain receives, newer than any in the matching queues. Messages that come in the order of
    /// their receives take them from here, and they never enter those queues.
    fresh: Chain,
    /// Newer still than the fresh ones. They count as live.
    unnamed: Unnamed,
    live: usize,
    depth: usize,
    /// The generation of a new slot.
    brand: u32,
}

impl Operations {
    pub fn new(depth: usize, brand: u32) -> Operations {
        Operations {
            slots: Vec::new(),
            free: NONE,
            done: Chain::EMPTY,
            unflushed: ALL_FLUSHED,
            fresh: Chain::EMPTY,
            unnamed: Unnamed::default(),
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

    #[inline(always)]
    pub fn live(&self) -> usize {
        self.live
    }

    #[inline(always)]
    pub fn insert(&mut self, request: Operation, state: State) -> OpId {
        self.insert_in(None, request, state)
    }

    #[inline(always)]
    fn insert_in(&mut self, chain: Option<Which>, request: Operation, state: State) -> OpId {
        // Nothing may drop it on the way, or it would have to be built in memory first.
        let request = ManuallyDrop::new(request);
        while self.free as usize >= self.slots.len() {
            self.grow();
        }
        let (slot, slots) = (self.free, &mut self.slots[..]);
        let op = &mut slots[slot as usize];
        debug_assert_eq!(op.state, State::Free);
        self.free = mem::replace(&mut op.next, NONE);
        self.live += 1;
        op.begin(ManuallyDrop::into_inner(request), state);
        let id = OpId::new(slot, op.generation);
        match chain {
            Some(Which::Fresh) => self.fresh.append(slots, slot, slot),
            Some(Which::Done) => self.done.append(slots, slot, slot),
            None => {}
        }
        id
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.slots.len() as u32;
        self.slots.push(Op::free(self.brand));
    }

    /// Adds the receive for one message of the buffer in `parent`.
    pub fn insert_piece(&mut self, piece: Operation, parent: OpId) -> OpId {
        let id = self.insert(piece, State::Posted);
        self[id].family = parent.slot();
        id
    }

    /// Frees a slot that gets no completion, and drops the memory it owned.
    pub fn remove(&mut self, slot: u32) {
        assert!(self[slot].holder().is_none(), "the wire holds its memory");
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

    pub fn both(&mut self, one: OpId, other: OpId) -> [&mut Op; 2] {
        let slots = [one.slot() as usize, other.slot() as usize];
        self.slots.get_disjoint_mut(slots).expect("two slots")
    }

    pub fn id(&self, slot: u32) -> OpId {
        OpId::new(slot, self[slot].generation)
    }

    /// The operation that `id` names, unless its completion has been reaped.
    #[inline]
    pub fn unreaped(&self, id: OpId) -> Option<&Op> {
        (self.slots.get(id.slot() as usize)).filter(|op| op.generation == id.generation())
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

    /// Every operation that has not ended, but for the unnamed receives.
    pub fn all_pending(&self) -> impl Iterator<Item = (OpId, &Op)> {
        let slots = self.slots.iter().zip(0..).filter(|(op, _)| op.is_pending());
        slots.map(|(op, slot)| (OpId::new(slot, op.generation), op))
    }

    /// The ids of those that are `chosen`. It names the unnamed receives first, so it misses none.
    pub fn select(&mut self, chosen: impl Fn(&Op) -> bool) -> Vec<OpId> {
        self.name_receives();
        let chosen = self.all_pending().filter(|(_, op)| chosen(op));
        chosen.map(|(id, _)| id).collect()
    }

    /// Forgets the memory of every unfinished operation, since something may still touch it.
    pub fn leak_pending(&mut self) {
        for op in self.slots.iter_mut().filter(|op| op.is_pending()) {
            mem::forget(op.request.memory.take());
        }
    }
}

/// Fresh receives.
impl Operations {
    #[inline(always)]
    pub fn insert_fresh(&mut self, request: Operation) -> OpId {
        debug_assert!(!self.unnamed.has_waiting(), "it would pass older receives");
        self.insert_in(Some(Which::Fresh), request, State::Posted)
    }

    /// Offers `fill` each in turn until it declines one, and completes those it took.
    #[inline(always)]
    pub fn complete_fresh(&mut self, mut fill: impl FnMut(&mut Op) -> bool) {
        let (first, mut last, mut next) = (self.fresh.first, NONE, self.fresh.first);
        let slots = &mut self.slots[..];
        while let Some(op) = slots.get_mut(next as usize)
            && fill(op)
        {
            op.enter(State::Done);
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

    /// Takes the oldest off their chain.
    #[inline]
    pub fn pop_fresh(&mut self) -> Option<u32> {
        self.fresh.pop(&mut self.slots)
    }

    /// Oldest first.
    pub fn fresh(&self) -> impl Iterator<Item = &Op> {
        let at = |slot: u32| self.slots.get(slot as usize);
        std::iter::successors(at(self.fresh.first), move |op| at(op.next))
    }
}

/// Unnamed receives.
impl Operations {
    #[inline(always)]
    pub fn insert_unnamed(&mut self, filter: Filter, memory: RawSink, context: u64) {
        self.live += 1;
        self.unnamed.post(filter, memory, context);
    }

    #[inline(always)]
    pub fn unnamed(&self) -> &Unnamed {
        &self.unnamed
    }

    /// As [`Unnamed::deliver`].
    #[inline(always)]
    pub fn deliver_unnamed(&mut self, source: Peer, envelope: Envelope, payload: &[u8]) -> bool {
        debug_assert!(!self.has_fresh(), "it would pass older receives");
        self.unnamed.deliver(source, envelope, payload)
    }

    #[inline(always)]
    pub fn pop_received(&mut self) -> Option<(u64, Probed)> {
        self.unnamed.reap().inspect(|_| self.live -= 1)
    }

    /// Makes fresh receives of those that wait. Whatever looks for posted receives does this first.
    #[inline]
    pub fn name_receives(&mut self) {
        if self.unnamed.has_waiting() {
            let mut unnamed = mem::take(&mut self.unnamed);
            for receive in unnamed.drain_waiting() {
                self.live -= 1;
                self.insert_fresh(receive);
            }
            self.unnamed = unnamed;
        }
    }

    /// Whether a posted receive would take a message from this session.
    pub fn any_waits_for(&self, source: u32) -> bool {
        self.unnamed.waits_for(source) || self.all_pending().any(|(_, op)| op.waits_for(source))
    }
}

/// Completions.
impl Operations {
    /// Adds an operation that has already succeeded.
    #[inline(always)]
    pub fn insert_done(&mut self, request: Operation) -> OpId {
        self.insert_in(Some(Which::Done), request, State::Done)
    }

    #[inline(always)]
    pub fn push_done(&mut self, slot: u32) {
        let op = &mut self.slots[slot as usize];
        assert!(op.holder().is_none(), "the wire holds its memory");
        op.enter(State::Done);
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
    pub fn has_unflushed(&self) -> bool {
        self.unflushed != ALL_FLUSHED
    }

    #[inline(always)]
    pub fn is_next_unflushed(&self) -> bool {
        self.done.first == self.unflushed
    }

    /// The next completion is about to be reaped with no flush, so the one after it needs that instead.
    #[inline(always)]
    pub fn pass_unflushed_on(&mut self) {
        if self.is_next_unflushed() {
            let next = self[self.unflushed].next;
            self.unflushed = if next == NONE { ALL_FLUSHED } else { next };
        }
    }

    #[inline(always)]
    pub fn note_flushed(&mut self) {
        self.unflushed = ALL_FLUSHED;
    }

    /// Takes back the completions, among those since the last flush, whose frames `are_staged`.
    #[cold]
    pub fn reopen(&mut self, mut are_staged: impl FnMut(&Op) -> bool) -> Vec<OpId> {
        let (mut old, mut is_new) = (mem::replace(&mut self.done, Chain::EMPTY), false);
        let mut reopened = Vec::new();
        while let Some(slot) = old.pop(&mut self.slots) {
            is_new |= slot == self.unflushed;
            if is_new && are_staged(&self[slot]) {
                self[slot].enter(State::Staged);
                reopened.push(self.id(slot));
            } else {
                self.done.append(&mut self.slots, slot, slot);
            }
        }
        reopened
    }

    #[inline(always)]
    pub fn has_done(&self) -> bool {
        (self.done.first != NONE) | self.unnamed.has_matched()
    }

    #[inline(always)]
    pub fn pop_done(&mut self) -> Option<Completion> {
        let slot = self.done.first;
        let op = self.slots.get(slot as usize)?;
        self.done.first = op.next;
        let request = &op.request;
        let placed = matches!(request.kind, Kind::Piece | Kind::RemotePut);
        let claimed =
            request.kind == Kind::Peek && request.has(flag::CLAIM) && op.error().is_none();
        let (mut received, mut result) = (op.len(), Ok(()));
        if let Some(error) = op.error() {
            std::hint::cold_path();
            // A buffer for many messages keeps its pieces, however it ends.
            if error != Error::Truncated && request.kind != Kind::ReceiveMany {
                received = request.memory.len_as_given();
            }
            result = Err(error);
        }
        Some(Completion {
            op: OpId::new(slot, op.generation),
            kind: request.kind,
            context: request.context,
            result,
            peer: request.peer,
            tag: Tag(request.tag),
            data: request.side_data(),
            len: op.len(),
            message_len: op.message_len,
            offset: if placed { request.mask as usize } else { 0 },
            claim: claimed.then_some(Claim(request.mask)),
            message: request.message_id(),
            sequence: op.sequence,
            space: request.space(),
            buffer: self.free(slot).take_buffer(received),
        })
    }
}

impl Index<u32> for Operations {
    type Output = Op;

    #[inline(always)]
    fn index(&self, slot: u32) -> &Op {
        &self.slots[slot as usize]
    }
}

impl IndexMut<u32> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, slot: u32) -> &mut Op {
        &mut self.slots[slot as usize]
    }
}

impl Index<OpId> for Operations {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        debug_assert!(self.unreaped(id).is_some(), "a stale id");
        &self[id.slot()]
    }
}

impl IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        debug_assert!(self.unreaped(id).is_some(), "a stale id");
        &mut self[id.slot()]
    }
}
