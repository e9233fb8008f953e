//! The end of a run: with the faults over, everything that can finish must, and nothing may be left.

use std::time::Duration;

use super::matching::{Message, Receive};
use super::rules::never_started;
use super::world::{Life, World};
use crate::{InUse, Kind};

/// Far more rounds than any run needs in order to come to rest.
const MOST_ROUNDS: usize = 100_000;

impl World {
    pub fn finish_work(&mut self) {
        let scenario = &mut self.network.scenario;
        (
            scenario.failed_dials,
            scenario.deadlines,
            scenario.no_connect,
        ) = (0, 0, 0);
        self.settle();
        self.check_waiting();
        if (self.nodes.iter()).any(|it| it.protocol.stats().traffic.rail_bytes > 0) {
            self.network.count("bytes on rails");
        }
        // The other runs close with their work unfinished.
        if self.network.random.percent(70) {
            self.drain();
        }
    }

    pub fn close_all(&mut self) {
        let running = self.running();
        for &node in &running {
            self.begin_close(node, Duration::from_secs(3600));
            self.observe(node);
            if self.network.random.percent(30) {
                self.turn(node);
            }
        }
        let started = self.network.now;
        self.settle();
        assert!(
            self.network.now < started + Duration::from_secs(3600),
            "closed: it waited in vain"
        );
        assert_eq!(
            self.network.held().count(),
            0,
            "whole: the wire holds memory"
        );
        self.check_records();
        self.check_regions();
    }

    fn running(&self) -> Vec<usize> {
        Vec::from_iter((0..self.nodes.len()).filter(|&node| self.nodes[node].life == Life::Running))
    }

    /// Runs every node until nothing moves and no timer is left.
    pub fn settle(&mut self) {
        trace!(self.network, "settling");
        for _ in 0..MOST_ROUNDS {
            let living = Vec::from_iter(
                (0..self.nodes.len()).filter(|&it| self.nodes[it].life != Life::Gone),
            );
            // A second pass lets a node see what a later one has let go of.
            let passes = living.iter().chain(&living);
            if passes.fold(false, |moved, &node| {
                moved | (self.nodes[node].life != Life::Gone && self.turn(node))
            }) {
                self.network.now += Duration::from_micros(100);
                continue;
            }
            let timers = living.iter().flat_map(|&node| {
                let closing = match self.nodes[node].life {
                    Life::Parting(until) | Life::Draining(until) => Some(until),
                    Life::Running | Life::Gone => None,
                };
                let protocol = &self.nodes[node].protocol;
                let lends = protocol.has_starving() && closing.is_none();
                let next_poll = lends.then(|| self.network.now + Duration::from_millis(30));
                [closing, protocol.due(), next_poll].into_iter().flatten()
            });
            match timers.chain(self.network.due()).min() {
                Some(due) => self.network.now = self.network.now.max(due),
                None => return,
            }
        }
        panic!("prompt: the endpoints never come to rest");
    }

    /// At rest, an operation may wait only for something that a user has yet to do.
    fn check_waiting(&self) {
        for node in self.running() {
            assert!(
                !self.is_deregistering(node),
                "released: a deregistration never ends"
            );
            let (protocol, setup) = (&self.nodes[node].protocol, &self.nodes[node].setup);
            assert!(!protocol.is_mending(), "prompt: an outage never ends");
            assert!(
                protocol.most_unreceipted() <= setup.replay_bytes as u64,
                "bounded: a receipt never comes"
            );
            for &number in &self.nodes[node].pending {
                assert!(
                    self.has_reason_to_wait(number),
                    "prompt: {number} has stalled"
                );
            }
        }
    }

    fn has_reason_to_wait(&self, number: usize) -> bool {
        let record = &self.records[number];
        let node = &self.nodes[record.node];
        let Some(handle) = record.handle.map(|handle| &self.handles[handle]) else {
            return node.matcher.posted.iter().any(|it| it.op == number);
        };
        let far = &self.nodes[self.node_at(handle.site)];
        let theirs = far
            .matcher
            .unexpected
            .iter()
            .filter(|it| self.records[it.send].node == record.node);
        // Under a `HOST:PORT` handle, what a predecessor left unreceived still takes up the room.
        let from_here = |it: &&Message| self.nodes[self.records[it.send].node].site == node.site;
        let held = far.matcher.unexpected.iter().filter(from_here).count();
        let at_cap = held as u64 >= far.setup.unexpected.headers && !far.setup.policy.elastic;
        // A put with side data needs credit too, and holds up what follows it on the link.
        let needs_credit = |&it: &usize| {
            let other = &self.records[it];
            (it <= number || other.handle != record.handle)
                && other.kind == Kind::Put
                && other.data.is_some()
        };
        match record.kind {
            _ if self.was_stopped(record) => false,
            Kind::Receive | Kind::ReceiveMany => {
                let unknowable = !record.may_dial
                    || self.network.scenario.odd_endpoints > 0
                    || self
                        .broken
                        .contains(&self.pair_of(record.handle.unwrap_or(0)))
                        && self
                            .handles
                            .iter()
                            .any(|it| it.node == record.node && it.no_connect);
                node.matcher.posted.iter().any(|it| it.op == number)
                    && (far.life == Life::Running || unknowable)
            }
            Kind::Send if record.arrived => theirs
                .clone()
                .any(|it| it.send == number && it.id.is_some()),
            Kind::Send => at_cap,
            _ => at_cap && node.pending.iter().any(needs_credit),
        }
    }

    /// Receives every message, cancels what is left, and expects every pool to be empty.
    fn drain(&mut self) {
        loop {
            let mut busy = false;
            for node in self.running() {
                busy |= self.make_room(node) | self.receive_all(node);
            }
            self.settle();
            if !busy {
                break;
            }
        }
        for node in self.running() {
            assert_eq!(
                self.nodes[node].pending, [0_usize; 0],
                "prompt: operations have stalled"
            );
            assert_eq!(
                self.nodes[node].protocol.stats().in_use,
                InUse::default(),
                "whole: node {node}"
            );
        }
    }

    /// Cancels a node's receives, and the rest too if they leave no room for another.
    fn make_room(&mut self, node: usize) -> bool {
        let state = &self.nodes[node];
        let full = state.protocol.stats().in_use.operations >= state.setup.queue_depth;
        let chosen = |&it: &usize| {
            full || matches!(self.records[it].kind, Kind::Receive | Kind::ReceiveMany)
        };
        let chosen = Vec::from_iter(state.pending.iter().copied().filter(chosen));
        chosen.iter().for_each(|&number| self.cancel(number));
        self.observe(node);
        !chosen.is_empty()
    }

    fn receive_all(&mut self, node: usize) -> bool {
        let held = self.nodes[node].matcher.unexpected.clone();
        self.network.hosts[node].woken = true;
        for message in &held {
            let receive = Receive {
                op: self.records.len(),
                source: None,
                tag: 0,
                ignore: !0,
                untagged: message.untagged,
                len: 4 * self.network.scenario.chunk,
                many: None,
            };
            match message.claim {
                Some(_) => _ = self.use_claim(node),
                None => self.post(node, None, receive, None),
            }
            self.observe(node);
        }
        !held.is_empty()
    }

    fn check_records(&self) {
        for (number, record) in self
            .records
            .iter()
            .enumerate()
            .filter(|it| it.1.result.is_some())
        {
            assert!(
                record.memory.is_poisoned(),
                "released: {number} was written after it ended"
            );
            assert!(
                !never_started(record.result) || record.taker.is_none(),
                "cancel: {number} was taken"
            );
            assert!(
                record.recalled != Some(true) || record.taker.is_none(),
                "recall: {number} was received"
            );
            if let (Kind::Send, Some(Ok(())), Some(handle)) =
                (record.kind, record.result, record.handle)
            {
                let broken = self.broken.contains(&self.pair_of(handle));
                assert!(
                    record.arrived || broken,
                    "closed: {number} completed, and never came"
                );
            }
        }
    }
}
