//! Completions that a wait passes over. They keep their slots, and so their ids and their order.

use super::{Chain, NONE, Operations};
use crate::OpId;

/// Until they are put back, no reaping sees them.
#[derive(Debug)]
#[must_use]
pub struct Aside(Chain);

impl Aside {
    pub const EMPTY: Aside = Aside(Chain::EMPTY);
}

impl Operations {
    /// The operation of the oldest completion.
    pub fn next_done(&self) -> Option<OpId> {
        (self.done.first != NONE).then(|| self.id(self.done.first))
    }

    /// Passes over the oldest completion, which must need no flush.
    pub fn set_aside(&mut self, aside: &mut Aside) {
        debug_assert!(!self.is_next_unflushed());
        if let Some(slot) = self.done.pop(&mut self.slots) {
            aside.0.append(&mut self.slots, slot, slot);
        }
    }

    /// Makes them the oldest completions again.
    pub fn put_back(&mut self, Aside(mut chain): Aside) {
        if self.done.first != NONE {
            chain.append(&mut self.slots, self.done.first, self.done.last);
        }
        self.done = chain;
    }
}
