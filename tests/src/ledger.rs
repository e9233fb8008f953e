//! Holds an endpoint to its word: every accepted operation ends exactly once.

use std::collections::{BTreeMap, HashMap, HashSet};

use spinwire::{Completion, Kind, OpId};

#[derive(Default)]
pub(crate) struct Ledger {
    open: HashSet<OpId>,
    /// Silent and injected operations, each of which may end in one failure or in nothing.
    silent: usize,
    /// Completions that the scenario has not taken, by order of arrival.
    kept: BTreeMap<u64, Completion>,
    places: HashMap<OpId, u64>,
    arrivals: u64,
}

impl Ledger {
    pub fn accept(&mut self, op: OpId) {
        assert!(self.open.insert(op), "{op:?} was given out twice");
    }

    pub fn accept_silent(&mut self) {
        self.silent += 1;
    }

    pub fn end(&mut self, done: Completion) {
        let asked_for = !matches!(done.kind, Kind::Piece | Kind::RemotePut);
        if asked_for && !self.open.remove(&done.op) {
            let silent = done.result.is_err() && self.silent > 0;
            assert!(silent, "a completion for no open operation: {done:?}");
            self.silent -= 1;
        }
        self.arrivals += 1;
        if asked_for {
            self.places.insert(done.op, self.arrivals);
        }
        self.kept.insert(self.arrivals, done);
    }

    pub fn is_open(&self, op: OpId) -> bool {
        self.open.contains(&op)
    }

    pub fn open(&self) -> usize {
        self.open.len()
    }

    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        self.kept.remove(&self.places.remove(&op)?)
    }

    pub fn take_oldest(&mut self) -> Option<Completion> {
        let (_, done) = self.kept.pop_first()?;
        self.places.remove(&done.op);
        Some(done)
    }

    /// A failure that the scenario never looked at.
    pub fn unseen_failure(&self) -> Option<&Completion> {
        self.kept.values().find(|done| done.result.is_err())
    }
}
