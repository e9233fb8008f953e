//! What an endpoint's guard covers.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use spinwire::{Attended, Claim, Embedder};

use super::completions::Held;
use super::peers::Peers;
use super::requests::Requests;
use crate::counter::Counts;
use crate::sys::*;
use crate::wait::WaitObject;

/// The two sides of an endpoint, as indexes.
pub const TX: usize = 0;
pub const RX: usize = 1;
/// The kinds of operation that can each have a counter.
pub const COUNTED: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];

#[derive(Clone, Copy)]
pub struct Options {
    /// For each side, the flags of the calls that take none.
    pub defaults: [u64; 2],
    /// For each side, `FI_COMPLETION` if every operation is reported.
    pub always: [u64; 2],
    /// Whether a receive's source address counts.
    pub directed: bool,
    /// Whether the application needs an order that takes a fence before each operation.
    pub ordered: bool,
    pub least_room: usize,
}

pub struct State {
    pub engine: Attended,
    pub(super) options: Options,
    pub(super) peers: Peers,
    pub(super) requests: Requests,
    /// For each side that has a completion queue, its outlet: the index of that queue's entries in `held`.
    pub(super) outlets: [Option<usize>; 2],
    /// Entries reaped from the engine that could not go straight to a reader.
    pub(super) held: [VecDeque<Held>; 2],
    pub(super) counters: [Option<Arc<Counts>>; 4],
    /// The kinds that have a counter.
    pub(super) counted: u64,
    /// Claimed messages, by the context of the peek.
    pub(super) claims: HashMap<usize, Claim>,
    /// The bells to ring at the next completion.
    pub(super) sleepers: Vec<Arc<WaitObject>>,
}

impl Embedder for State {
    fn attended(&mut self) -> &mut Attended {
        &mut self.engine
    }

    fn progressed(&mut self) {
        self.reap();
        // What a sleeper waits for may lie behind that backlog, and only its own polls lend.
        if self.engine.has_starving() {
            self.announce();
        }
    }
}

impl State {
    pub(super) fn new(
        mut engine: Attended,
        options: Options,
        outlets: [Option<usize>; 2],
        counters: [Option<Arc<Counts>>; 4],
    ) -> State {
        engine.as_mut().set_policy(|policy| {
            (policy.elastic, policy.awaits_successors) = (true, true);
        });
        let bound = COUNTED
            .iter()
            .zip(&counters)
            .filter(|(_, counter)| counter.is_some());
        State {
            engine,
            options,
            peers: Peers::default(),
            requests: Requests::default(),
            outlets,
            held: Default::default(),
            counted: bound.map(|(kind, _)| kind).sum(),
            counters,
            claims: HashMap::new(),
            sleepers: Vec::new(),
        }
    }

    pub fn ring_on_news(&mut self, bell: &Arc<WaitObject>) {
        if !self.sleepers.iter().any(|known| Arc::ptr_eq(known, bell)) {
            self.sleepers.push(bell.clone());
        }
    }

    /// Something has completed.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
    }

    /// A call that polls keeps the progress thread away, so it must reap for the sleepers in its place.
    #[inline(always)]
    pub(super) fn tend_sleepers(&mut self) {
        if !self.sleepers.is_empty() {
            self.reap();
        }
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).for_each(|bell| bell.ring());
        self.engine.nobody_waits();
    }

    /// Delivers what was sent, and drops what is unfinished without an entry, as the manual says.
    pub(super) fn close(&mut self, goodbye: Duration) {
        let owes = self.engine.owes_data();
        match self.engine.as_mut().close_when_delivered(goodbye) {
            Err(error) if owes => {
                tracing::warn!("a peer may have gone before it took every send: {error}")
            }
            Err(error) => tracing::info!("closed without every peer's goodbye: {error}"),
            Ok(()) => {}
        }
        while self.engine.next_completion().is_some() {}
        self.held = Default::default();
    }
}
