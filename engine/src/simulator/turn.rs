//! Driving a node's protocol as an endpoint does, and no more: a node that would sleep is left asleep.

use std::time::Duration;

use super::bytes::write;
use super::network::{EndId, Input, Phase, socket_on};
use super::rules::send_of;
use super::world::{Life, World};
use crate::protocol::inspect::{Meaning, Note};
use crate::wire::{Intake, Sink};
use crate::{InUse, Level, Transport};

impl World {
    /// Returns whether anything moved.
    pub fn turn(&mut self, node: usize) -> bool {
        let mut moved = self.flush(node);
        for end in self.network.ends_of(node) {
            moved |= self.listen(node, end);
        }
        let (protocol, now) = (&self.nodes[node].protocol, self.network.now);
        let awake =
            std::mem::take(&mut self.network.hosts[node].woken) || protocol.needs_watching();
        if awake && protocol.has_work() || protocol.due().is_some_and(|due| due <= now) {
            let before = self.network.hosts[node].emitted;
            let advanced = self.call(node, |protocol, wire| protocol.advance(wire));
            let host = &mut self.network.hosts[node];
            assert!(
                advanced || host.emitted == before,
                "prompt: it would sleep on a staged frame"
            );
            host.woken |= advanced;
            self.observe(node);
            self.flush(node);
            self.network.hosts[node].woken |=
                self.call(node, |protocol, wire| protocol.flushed(wire));
            self.observe(node);
        }
        if self.nodes[node].protocol.has_starving() && self.nodes[node].life == Life::Running {
            // Its user polls, and so is awake.
            self.nodes[node].protocol.relieve(now);
            self.network.hosts[node].woken |=
                self.call(node, |protocol, wire| protocol.advance(wire));
            self.observe(node);
            self.network.count("turns with a starved peer");
        }
        self.check_turn(node);
        self.finish_deregistrations(node);
        moved | self.go_on_closing(node) | self.network.hosts[node].woken
    }

    fn flush(&mut self, node: usize) -> bool {
        let capacity = self.network.scenario.capacity;
        let ends = self.network.ends_of(node).into_iter();
        ends.fold(false, |moved, end| {
            self.network.flush(end, capacity) | moved
        })
    }

    fn listen(&mut self, node: usize, end: EndId) -> bool {
        if let Phase::Unaccepted(at) = self.network.end(end).phase {
            if at > self.network.now {
                return false;
            }
            let (link, far) = (self.network.give_slot(end), self.network.far(end));
            let on = self.network.connections[end.connection].network;
            let from = socket_on(on, self.nodes[self.network.end(far).host].site);
            self.network.end(end).phase = Phase::Open;
            self.network.hosts[node].woken = true;
            self.nodes[node].protocol.accepted(link, from);
            return true;
        }
        let (link, mut moved) = (self.network.end(end).link, false);
        for _ in 0..1 + self.network.random.below(4) {
            match self.network.input(end) {
                Some(Input::Connected) => self.nodes[node].protocol.connected(link),
                Some(Input::Tried) => self.nodes[node].protocol.received(link, &[]),
                Some(Input::Stalled) => {
                    self.network.count("stalled lanes");
                    self.nodes[node].protocol.stalled(link);
                }
                Some(Input::Lost(cause)) => {
                    trace!(self.network, "{node} loses connection {}", end.connection);
                    self.nodes[node].protocol.lost(link, cause);
                }
                Some(Input::Bytes(bytes, meanings)) => {
                    trace!(
                        self.network,
                        "{node} reads {} on connection {}: {meanings:?}",
                        bytes.len(),
                        end.connection
                    );
                    self.pass_on(node, end, &bytes);
                    // A gap comes before every message of its lane.
                    if matches!(self.nodes[node].protocol.notes()[..], [Note::Gap(..), ..]) {
                        self.follow_notes(node);
                    }
                    for meaning in meanings {
                        let withdraws =
                            matches!(meaning, Meaning::Withdrawal(_) | Meaning::Recall { .. });
                        let before = self.nodes[node].matcher.unexpected.len();
                        self.hear(node, end, meaning);
                        let matcher = &mut self.nodes[node].matcher;
                        if withdraws {
                            matcher.just_withdrawn += before - matcher.unexpected.len();
                        }
                    }
                    for (tag, id) in self.nodes[node].protocol.take_filled() {
                        if self.end_gathering(node, end, tag, Some(id)) {
                            self.network.count("fragments that outgrew their copies");
                        }
                    }
                    self.observe(node);
                    self.nodes[node].matcher.just_withdrawn = 0;
                }
                None => break,
            }
            moved = true;
        }
        moved
    }

    fn pass_on(&mut self, node: usize, end: EndId, mut bytes: &[u8]) {
        let link = self.network.end(end).link;
        let intake = self.nodes[node].protocol.intake(link);
        if let Some((tag, id)) = self.nodes[node].protocol.take_met_late() {
            self.arrive(node, end, tag, id, false);
            let taker = self.records[send_of(tag)].taker;
            assert!(taker.is_some(), "matching: a late receive took {tag}");
            self.network
                .count("gathered payloads that a receive took over");
            if id.is_some() {
                self.network.count("gathered fragments that were taken");
            }
        } else if let Some(tag) = self.nodes[node].protocol.gathering(link) {
            self.foresee(node, end, tag);
        }
        let protocol = &mut self.nodes[node].protocol;
        if let (Transport::Tcp, Intake::Payload(piece)) = (link.transport, intake) {
            let direct = bytes
                .split_off(..piece.len.min(bytes.len()))
                .unwrap_or_default();
            write(piece, direct);
            protocol.absorbed(link, direct.len());
        }
        if !bytes.is_empty() {
            protocol.received(link, bytes);
        }
    }

    /// Has a message arrive, if the model was still gathering its fragment. Returns whether it was.
    fn end_gathering(&mut self, node: usize, end: EndId, tag: u64, id: Option<u64>) -> bool {
        let was_gathered = self.nodes[node].protocol.take_gathered(tag);
        if was_gathered {
            self.arrive(node, end, tag, id, false);
            if self.records[send_of(tag)].taker.is_some() {
                self.network.count("gathered fragments that were taken");
            }
        }
        was_gathered
    }

    /// Shows the model of matching what the protocol has just been shown.
    fn hear(&mut self, node: usize, end: EndId, meaning: Meaning) {
        let is_gathered = matches!(meaning, Meaning::Message { tag, .. }
            if self.nodes[node].protocol.has_gathered(tag));
        let (matcher, on) = (&mut self.nodes[node].matcher, self.network.link_of(end));
        match meaning {
            Meaning::Message { tag, .. } if is_gathered => self.foresee(node, end, tag),
            Meaning::FragmentEnds(tag, id) => _ = self.end_gathering(node, end, tag, id),
            Meaning::Message { tag, id, whole } => self.arrive(node, end, tag, id, whole),
            Meaning::LongBegins(tag) => {
                self.arrive(node, end, tag, None, false);
                // With no receive waiting, it is not there until its last byte is.
                let (send, unexpected) = (send_of(tag), &mut self.nodes[node].matcher.unexpected);
                unexpected.retain(|message| message.send != send);
                self.records[send].arrived = self.records[send].taker.is_some();
                self.records[send].unfinished = true;
            }
            Meaning::LongEnds(tag) => {
                let record = &mut self.records[send_of(tag)];
                record.unfinished = false;
                if record.level == Level::Received {
                    self.network.count("acknowledged long messages");
                }
                if record.arrived {
                    self.network.count("long messages that were awaited");
                } else {
                    self.network.count("long messages that were not");
                    self.arrive(node, end, tag, None, true);
                }
            }
            Meaning::Withdrawal(id) => {
                if matcher.abandon(true, |it| (it.connection, it.id) == (on, Some(id))) {
                    self.network.count("withdrawn messages");
                }
            }
            Meaning::Recall { tag, id } => self.hear_recall(node, tag, id),
            Meaning::Goodbye => {
                matcher.abandon(false, |it| it.connection == on);
                self.network.stream(end).may_part = true;
            }
        }
    }

    pub fn begin_close(&mut self, node: usize, patience: Duration) {
        trace!(self.network, "{node} begins to close, with {patience:?}");
        self.nodes[node].life = Life::Parting(self.network.now + patience);
        self.nodes[node].matcher.unexpected.clear();
        self.parted.extend(self.pairs_of(node));
        self.network.hosts[node].woken = true;
        self.call(node, |protocol, wire| protocol.begin_close(wire));
    }

    /// The steps of `Endpoint::close`. Returns whether it took one.
    fn go_on_closing(&mut self, node: usize) -> bool {
        let (protocol, now) = (&self.nodes[node].protocol, self.network.now);
        match self.nodes[node].life {
            Life::Parting(until)
                if until <= now || protocol.has_parted() && !self.network.has_staged(node) =>
            {
                // Whoever is still linked, or in the middle of calling, is cut off.
                if !protocol.has_parted() || !self.network.ends_of(node).is_empty() {
                    self.broken.extend(self.pairs_of(node));
                }
                self.nodes[node].life = Life::Draining(now + self.nodes[node].setup.cancel_grace);
                let result = self.call(node, |protocol, wire| protocol.finish_close(wire));
                trace!(self.network, "{node} finishes closing: {result:?}");
                (
                    self.network.hosts[node].listens,
                    self.network.hosts[node].woken,
                ) = (false, true);
                for end in self.network.ends_of(node) {
                    let unaccepted = matches!(self.network.end(end).phase, Phase::Unaccepted(_));
                    assert!(unaccepted, "closed: a connection was left open");
                    self.network.close(end, true);
                }
                self.observe(node);
                self.check_close(node, result);
            }
            Life::Draining(until) if until <= now || protocol.is_drained() => {
                if protocol.is_drained() {
                    assert_eq!(
                        self.nodes[node].pending, [0_usize; 0],
                        "closed: operations never ended"
                    );
                    assert_eq!(
                        protocol.stats().in_use,
                        InUse::default(),
                        "whole: node {node}"
                    );
                }
                assert!(
                    protocol.replay_copies() == 0 && !protocol.is_mending(),
                    "whole: node {node} keeps something of a link"
                );
                self.network.kill(node);
                self.nodes[node].life = Life::Gone;
            }
            _ => return false,
        }
        true
    }
}
