//! A session's open transfers. An operation that has ended may stay in a queue until it is passed.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;

use super::deferred::Deferred;
use super::sharing::Sharing;
use crate::OpId;
use crate::protocol::link::STALE_RKEY;
use crate::wire::Rkey;

const LATEST_SINKS: usize = 8;

/// What a transfer that the peer began has become here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inbound {
    /// An unexpected message, by its slot.
    Unexpected(u32),
    Op(OpId),
}

#[derive(Debug, Default)]
pub struct Transfers {
    /// By the peer's id.
    inbound: HashMap<u64, Inbound>,
    /// How many of those are gets, fetching atomics or large puts.
    serving: usize,
    /// The ones whose origin waits for an rkey.
    to_export: VecDeque<OpId>,
    /// The ids of small rendezvous messages that may be read ahead, oldest first.
    small: VecDeque<u64>,
    /// The sources of data frames.
    streams: VecDeque<OpId>,
    /// The last few that have asked for data frames.
    sinks: VecDeque<OpId>,
    pub deferred: Deferred,
    pub sharing: Sharing,
    /// Direct transfers: those that wait for a place in the window, and those in it.
    to_import: VecDeque<(OpId, Rkey)>,
    importing: Vec<OpId>,
    /// Rises whenever some of a payload is taken.
    data_heard: u64,
    /// A value of that, and when the peer has stalled if it is still the same.
    silence: Option<(u64, Instant)>,
}

impl Transfers {
    /// Whether it has work that no frame from the peer will prompt.
    pub fn is_busy(&self) -> bool {
        !(self.streams.is_empty() && self.to_import.is_empty() && self.importing.is_empty())
            || self.deferred.has_unsent()
    }

    pub fn inbound(&self, id: u64) -> Option<Inbound> {
        self.inbound.get(&id).copied()
    }

    pub fn open(&mut self, id: u64, what: Inbound, is_request: bool) {
        self.inbound.insert(id, what);
        self.serving += usize::from(is_request);
    }

    pub fn close(&mut self, id: u64, is_request: bool) {
        let closed = self.inbound.remove(&id);
        debug_assert!(closed.is_some());
        self.serving -= usize::from(is_request);
    }

    pub fn serving(&self) -> usize {
        self.serving
    }

    /// The unexpected messages whose sender waits, each with its slot.
    pub fn unexpected(&self) -> Vec<(u64, u32)> {
        let unexpected = self.inbound.iter().filter_map(|(&id, what)| match *what {
            Inbound::Unexpected(slot) => Some((id, slot)),
            Inbound::Op(_) => None,
        });
        let mut unexpected = Vec::from_iter(unexpected);
        // The map's order is random, and a simulation must repeat.
        unexpected.sort_unstable();
        unexpected
    }

    pub fn note_small(&mut self, id: u64) {
        if self.small.len() > 2 * self.inbound.len() + 16 {
            self.small.retain(|id| self.inbound.contains_key(id));
        }
        self.small.push_back(id);
    }

    #[inline(always)]
    pub fn oldest_small(&self) -> Option<u64> {
        self.small.front().copied()
    }

    pub fn pass_small(&mut self) {
        self.small.pop_front();
    }

    pub fn queue_export(&mut self, op: OpId) {
        self.to_export.push_back(op);
    }

    pub fn next_export(&mut self) -> Option<OpId> {
        self.to_export.pop_front()
    }

    pub fn note_sink(&mut self, op: OpId) {
        if self.sinks.len() == LATEST_SINKS {
            self.sinks.pop_front();
        }
        self.sinks.push_back(op);
    }

    pub fn latest_sinks(&self) -> impl Iterator<Item = OpId> {
        self.sinks.iter().copied()
    }

    pub fn is_streaming(&self) -> bool {
        !self.streams.is_empty()
    }

    /// How many streams wait, if none has ended early.
    pub fn streams(&self) -> usize {
        self.streams.len()
    }

    pub fn queue_stream(&mut self, op: OpId) {
        self.streams.push_back(op);
    }

    /// The stream whose turn it is.
    pub fn stream(&mut self, is_live: impl Fn(OpId) -> bool) -> Option<OpId> {
        while self.streams.pop_front_if(|op| !is_live(*op)).is_some() {}
        self.streams.front().copied()
    }

    /// That one gives way to the next, and goes on later unless it `is_over`.
    pub fn rotate_streams(&mut self, is_over: bool) {
        let first = self.streams.pop_front();
        self.streams.extend(first.filter(|_| !is_over));
    }

    pub fn queue_import(&mut self, op: OpId, rkey: Rkey) {
        self.to_import.push_back((op, rkey));
    }

    /// The next to start, if fewer than `window` are under way.
    pub fn next_import(&mut self, window: usize) -> Option<(OpId, Rkey)> {
        self.to_import
            .pop_front_if(|_| self.importing.len() < window)
    }

    pub fn begin_import(&mut self, op: OpId) {
        self.importing.push(op);
    }

    pub fn import_at(&self, at: usize) -> Option<OpId> {
        self.importing.get(at).copied()
    }

    pub fn end_import(&mut self, at: usize) {
        self.importing.remove(at);
    }

    /// The lane has gone, and its rkeys with it.
    pub fn abandon_imports(&mut self) {
        self.importing.clear();
        self.to_import.iter_mut().for_each(|it| it.1 = STALE_RKEY);
    }

    /// Has `new` take the place of a receive that is not importing yet.
    pub fn replace(&mut self, old: OpId, new: OpId, id: u64) {
        debug_assert_eq!(self.inbound(id), Some(Inbound::Op(old)));
        self.inbound.insert(id, Inbound::Op(new));
        for (op, _) in self.to_import.iter_mut().filter(|it| it.0 == old) {
            *op = new;
        }
    }

    pub fn note_data(&mut self) {
        self.data_heard += 1;
    }

    pub fn data_heard(&self) -> u64 {
        self.data_heard
    }

    /// When the peer counts as stalled if no more data comes. Fresh data moves that to `at`.
    pub fn stalls_at(&mut self, at: Instant) -> Instant {
        let is_unchanged = |it: &(u64, _)| it.0 == self.data_heard && self.importing.is_empty();
        let at = self.silence.filter(is_unchanged).map_or(at, |it| it.1);
        self.silence = Some((self.data_heard, at));
        at
    }

    pub fn has_stalled(&self, now: Instant) -> bool {
        (self.silence).is_some_and(|(heard, at)| heard == self.data_heard && at <= now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn streams_take_turns_and_ended_ones_take_none() {
        let mut transfers = Transfers::default();
        (0..3).for_each(|op| transfers.queue_stream(OpId(op)));
        let order = [false, true, true, true].map(|is_over| {
            let op = transfers.stream(|op| op != OpId(1));
            transfers.rotate_streams(is_over);
            op.map(|op| op.0)
        });
        assert_eq!(order, [Some(0), Some(2), Some(0), None]);
    }

    #[test]
    fn data_puts_a_stall_off() {
        let (mut transfers, now) = (Transfers::default(), Instant::now());
        let later = now + Duration::from_secs(1);
        assert_eq!([now, later].map(|at| transfers.stalls_at(at)), [now, now]);
        assert!(transfers.has_stalled(now));
        transfers.note_data();
        assert!(!transfers.has_stalled(now));
        assert_eq!(transfers.stalls_at(later), later);
    }
}
