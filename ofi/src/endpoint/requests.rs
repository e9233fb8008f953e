//! What the provider remembers about each unfinished operation. The engine's context indexes it.

use spinwire::OpId;

use crate::sys::*;

/// An operation that has no request has this bit in the engine's context, beside its entry's flags.
pub(super) const NO_REQUEST: u64 = 1 << 63;
/// The bits of [`Request::flags`] that go into an entry.
pub(super) const ENTRY_FLAGS: u64 =
    FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

#[derive(Default)]
pub(super) struct Request {
    pub context: usize,
    /// The entry's flags, `FI_COMPLETION` if success is reported, and how it was posted. Zero if free.
    pub flags: u64,
    /// Where a receive's buffer starts.
    pub buffer: usize,
    /// `None` for a receive whose source has gone for good. It can only be cancelled.
    pub op: Option<OpId>,
    next_free: usize,
    /// Where a fetching atomic's results go: address and length.
    pub results: Vec<(usize, usize)>,
}

#[derive(Default)]
pub(super) struct Requests {
    slots: Vec<Request>,
    /// The number of slots if none is free.
    first_free: usize,
    last_found: usize,
}

impl Requests {
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.first_free >= self.slots.len()
    }

    #[cold]
    pub fn grow(&mut self) {
        let len = self.slots.len();
        self.slots.extend((len..2 * len + 128).map(|slot| Request {
            next_free: slot + 1,
            ..Request::default()
        }));
    }

    /// The slot that [`Requests::add`] will use. The table must not be full.
    #[inline(always)]
    pub fn next(&self) -> usize {
        self.first_free
    }

    #[inline(always)]
    pub fn add(&mut self, context: usize, flags: u64, buffer: usize, op: Option<OpId>) {
        let request = &mut self.slots[self.first_free];
        self.first_free = request.next_free;
        (request.context, request.flags) = (context, flags);
        (request.buffer, request.op) = (buffer, op);
    }

    #[inline(always)]
    pub fn get(&mut self, slot: usize) -> Option<&mut Request> {
        self.slots.get_mut(slot)
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: usize) {
        let request = &mut self.slots[slot];
        request.flags = 0;
        request.next_free = std::mem::replace(&mut self.first_free, slot);
    }

    /// The requests that have `context`. The search spreads out from the last one taken, so
    /// cancelling many in the order posted, or its reverse, takes constant time for each.
    pub fn with_context(&self, context: usize) -> impl Iterator<Item = usize> {
        let (len, from) = (self.slots.len(), self.last_found);
        let outward = (0..len).map(move |step| match step % 2 {
            0 => (from + step / 2) % len,
            _ => (from + len - step.div_ceil(2)) % len,
        });
        outward
            .filter(move |&slot| self.slots[slot].flags != 0 && self.slots[slot].context == context)
    }

    pub fn search_from(&mut self, slot: usize) {
        self.last_found = slot;
    }
}
