//! What the users of the endpoints do.

use std::time::Duration;

use super::access::Target;
use super::bytes::{BLANK, Packed, Watched, pattern};
use super::matching::Receive;
use super::scenario::Action;
use super::world::{Record, World};
use crate::operation::flag;
use crate::{Counter, Error, Kind, Level, Memory, OpId, Operation, Peer, Tag};

/// A tag's high bits are the number of its send, and every receive ignores them.
pub const TAG_BITS: u32 = 2;

impl World {
    pub fn act(&mut self, node: usize, action: Action) {
        self.network.hosts[node].woken = true;
        let handle = self.handle(node);
        let peer = self.handles[handle].peer;
        match action {
            Action::Send => self.send(node, handle),
            Action::Receive | Action::ReceiveMany | Action::Peek => {
                self.receive(node, handle, action)
            }
            Action::UseClaim => _ = self.use_claim(node),
            Action::Put | Action::Get | Action::Atomic => self.access(node, handle, action),
            Action::Flush => {
                _ = self.submit(node, Some(handle), &[], None, |_| Operation::flush(peer))
            }
            Action::Fence => {
                _ = self.submit(node, Some(handle), &[], None, |_| Operation::fence(peer))
            }
            Action::Cancel => {
                // Mostly a recent one, which is more likely to be in mid-flight.
                let back = self.network.random.pick(&[2, 6, 40]);
                let recent = self.nodes[node]
                    .pending
                    .iter()
                    .nth_back(self.network.random.below(back));
                recent
                    .copied()
                    .into_iter()
                    .for_each(|number| self.cancel(number));
            }
            Action::Deregister => self.deregister(node),
            Action::ForbidDialling => self.forbid_dialling(handle),
            Action::Forget => self.forget(handle),
            Action::Close => {
                let patience = self.network.random.pick(&[0, 100, 60_000, 60_000]);
                self.broken.extend(&self.cuts);
                self.begin_close(node, Duration::from_millis(patience));
            }
            Action::Turn | Action::Reset | Action::Kill | Action::Stop => unreachable!(),
        }
        self.observe(node);
        if self.extras.random.percent(self.extras.recalls) && !matches!(action, Action::Close) {
            self.recall(node);
            self.observe(node);
        }
    }

    /// Recalls one of a node's latest messages, whatever has become of it.
    fn recall(&mut self, node: usize) {
        let sends = (self.records.iter()).filter(|it| (it.node, it.kind) == (node, Kind::Send));
        let Some(send) = sends.rev().nth(self.extras.random.below(6)) else {
            return;
        };
        let pending = send.result.is_none();
        let message = (self.nodes[node].protocol.message_id(send.id)).filter(|_| pending);
        let (Some(message), Some(handle)) = (message.or(send.message), send.handle) else {
            return;
        };
        let recall = Operation::recall(self.handles[handle].peer, Tag(send.tag), message);
        let recall = recall.flagged(if send.untagged { flag::UNTAGGED } else { 0 });
        self.submit(node, Some(handle), &[], None, |_| recall);
    }

    fn send(&mut self, node: usize, handle: usize) {
        let (random, number) = (&mut self.network.random, self.records.len());
        let tag = Tag((number << TAG_BITS | random.below(1 << TAG_BITS)) as u64);
        let (len, untagged) = (self.network.scenario.length(random), random.percent(10));
        let peer = self.handles[handle].peer;
        self.submit(node, Some(handle), &pattern(number, len), None, |memory| {
            Operation::send(peer, tag, memory).flagged(if untagged { flag::UNTAGGED } else { 0 })
        });
    }

    fn receive(&mut self, node: usize, handle: usize, action: Action) {
        let (random, scenario) = (&mut self.network.random, &self.network.scenario);
        let handle = random.percent(60).then_some(handle);
        let receive = Receive {
            op: self.records.len(),
            source: handle.map(|handle| self.handles[handle].peer),
            tag: random.below(1 << TAG_BITS) as u64,
            ignore: !0 << TAG_BITS | random.pick(&[0, 0, 1, 2, 3, 3]),
            untagged: random.percent(10),
            len: scenario.length(random) + random.pick(&[0, 4 * scenario.chunk]),
            many: matches!(action, Action::ReceiveMany).then(|| (0, random.below(100))),
        };
        let peek = matches!(action, Action::Peek).then(|| random.percent(50));
        self.post(node, handle, receive, peek);
    }

    /// With `peek`, it only peeks, and claims if that is true.
    pub fn post(
        &mut self,
        node: usize,
        handle: Option<usize>,
        mut receive: Receive,
        peek: Option<bool>,
    ) {
        let (from, tag) = (receive.source, Tag(receive.tag));
        let build = |memory| {
            let operation = match (peek, receive.many) {
                (Some(true), _) => Operation::claim(from, tag),
                (Some(false), _) => Operation::peek(from, tag),
                (None, Some((_, least))) => Operation::receive_many(from, tag, memory, least),
                (None, None) => Operation::receive(from, tag, memory),
            };
            let space = if receive.untagged { flag::UNTAGGED } else { 0 };
            operation.ignore(receive.ignore).flagged(space)
        };
        let contents = vec![BLANK; if peek.is_some() { 0 } else { receive.len }];
        if !self.submit(node, handle, &contents, None, build) {
            return;
        }
        receive.source = from.and_then(|peer| self.nodes[node].protocol.canonical(peer).ok());
        match peek {
            Some(claims) => self.check_peek(node, &receive, claims),
            None => self.nodes[node].matcher.posted.push(receive),
        }
    }

    /// Returns whether there was one, and its use was accepted.
    pub fn use_claim(&mut self, node: usize) -> bool {
        let mut messages = self.nodes[node].matcher.unexpected.iter().zip(0..);
        let Some((claim, at)) = messages.find_map(|(message, at)| Some((message.claim?, at)))
        else {
            return false;
        };
        let (random, number) = (&mut self.network.random, self.records.len());
        let len = random
            .percent(70)
            .then(|| self.network.scenario.length(random));
        let build = |memory| match len {
            Some(_) => Operation::receive_claimed(claim, memory),
            None => Operation::discard(claim),
        };
        if !self.submit(node, None, &vec![BLANK; len.unwrap_or(0)], None, build) {
            return false;
        }
        self.nodes[node]
            .matcher
            .take(number, at, 0, len.unwrap_or(0));
        let again = self.call(node, |protocol, wire| {
            protocol.submit(wire, Operation::discard(claim))
        });
        assert!(again.is_err(), "peek: a claim was used twice");
        true
    }

    /// Adds random options to an operation, and submits it. Returns whether it was accepted.
    pub fn submit(
        &mut self,
        node: usize,
        handle: Option<usize>,
        contents: &[u8],
        target: Option<Target>,
        build: impl FnOnce(Memory) -> Operation,
    ) -> bool {
        let (mut memory, number) = (Watched::new(&self.pool, contents), self.records.len());
        let given = match self.network.random.below(4) {
            _ if self.network.scenario.is_plain => memory.raw(0),
            0 if !contents.is_empty() => memory.buffer.take().map_or(Memory::empty(), Memory::from),
            1 => memory.raw(self.network.random.below(contents.len() + 1)),
            _ => memory.raw(0),
        };
        let mut operation = build(given).context(number as u64);
        let can_pack = matches!(operation.kind, Kind::Send | Kind::Receive);
        if can_pack && operation.memory.is_raw() && self.extras.random.percent(self.extras.packed) {
            operation = operation.packed(contents.len(), Packed(memory.piece));
            self.network.count("packed operations");
        }
        let (operation, counter) = self.add_options(node, operation);
        let injected = operation.has(flag::INJECT);
        let may_dial = handle.is_some_and(|handle| self.may_dial(handle, &operation));
        let mut record = Record {
            node,
            handle,
            id: OpId::OVER,
            kind: operation.kind,
            level: operation.level,
            tag: operation.tag,
            untagged: operation.has(flag::UNTAGGED),
            data: operation.side_data(),
            may_dial,
            silent: operation.has(flag::SILENT),
            memory,
            counter,
            target,
            deadline: operation.deadline,
            cancelled: false,
            overdue: None,
            result: None,
            connection: None,
            arrived: false,
            unfinished: false,
            gave_way: false,
            taker: None,
            pulled: false,
            message: None,
            recalled: None,
        };
        trace!(self.network, "{node} submits {number}: {operation:?}");
        let linked = operation
            .peer
            .is_some_and(|peer| self.is_linked(node, peer));
        let outcome = self.call(node, |protocol, wire| protocol.submit(wire, operation));
        let outcome = outcome.map_err(Error::from);
        trace!(self.network, "  {outcome:?}");
        self.check_admission(&record, linked, outcome);
        if let Some(handle) = handle {
            self.handles[handle].wanted |= may_dial;
        }
        let Ok(id) = outcome else { return false };
        record.id = id;
        if injected {
            assert!(
                !self.network.holds(record.memory.piece),
                "released: an inject is held"
            );
            record.memory.poison();
        }
        self.records.push(record);
        self.nodes[node].pending.push(number);
        true
    }

    fn add_options(
        &mut self,
        node: usize,
        mut operation: Operation,
    ) -> (Operation, Option<Counter>) {
        let (random, scenario) = (&mut self.network.random, &self.network.scenario);
        if scenario.is_plain {
            return (operation, None);
        }
        let writes = matches!(operation.kind, Kind::Send | Kind::Put | Kind::Atomic);
        if writes {
            let levels = [
                Level::Reusable,
                Level::Reusable,
                Level::Received,
                Level::Applied,
            ];
            operation = operation.level(random.pick(&levels));
        }
        if random.percent(25) && matches!(operation.kind, Kind::Send | Kind::Put) {
            operation = operation.data(self.records.len() as u64);
        }
        if operation.memory.is_raw() && random.percent(25) && writes {
            operation = operation.inject();
        }
        if random.percent(scenario.deadlines) {
            operation = operation.deadline(self.network.now + random.up_to(scenario.tick * 40));
        }
        if random.percent(scenario.no_connect) {
            operation = operation.no_connect();
        }
        let counter =
            (operation.kind != Kind::ReceiveMany && random.percent(20)).then(Counter::new);
        if let Some(counter) = &counter {
            operation = operation.counter(self.nodes[node].protocol.attach_counter(counter));
            // Only its counter shows that a silent operation has ended, and its buffer is gone then.
            if writes && operation.memory.is_raw() && random.percent(60) {
                operation = operation.silent();
            }
        }
        (operation, counter)
    }

    fn may_dial(&self, handle: usize, operation: &Operation) -> bool {
        let handle = &self.handles[handle];
        let firewalled = handle
            .token
            .is_some_and(|node| self.nodes[node].setup.firewalled);
        let forbidden = handle.no_connect || self.nodes[handle.node].setup.no_connect;
        !(firewalled || forbidden || operation.has(flag::NO_CONNECT))
    }

    pub fn is_linked(&self, node: usize, peer: Peer) -> bool {
        self.nodes[node]
            .protocol
            .peer_stats(peer)
            .is_ok_and(|stats| stats.transport.is_some())
    }

    pub fn cancel(&mut self, number: usize) {
        let record = &mut self.records[number];
        let (node, id) = (record.node, record.id);
        let due = self.network.now + self.nodes[node].setup.cancel_grace;
        record.cancelled = true;
        record.overdue = record.overdue.filter(|old| old.0 < due).or(Some((due, 0)));
        trace!(self.network, "{node} cancels {number}");
        self.network.hosts[node].woken = true;
        let pending = self.call(node, |protocol, wire| protocol.cancel(wire, id));
        assert!(
            pending,
            "once: operation {number} has ended with no completion"
        );
    }

    pub fn forbid_dialling(&mut self, handle: usize) {
        let (node, peer) = (self.handles[handle].node, self.handles[handle].peer);
        let forbid = !self.handles[handle].no_connect;
        trace!(self.network, "{node} sets no-connect on {peer} to {forbid}");
        self.forbids_dials = true;
        self.broken.extend(&self.cuts);
        // A dial that is dropped may have got far enough to look like a link from the other side.
        self.broken.insert(self.pair_of(handle));
        let result = self.call(node, |protocol, wire| {
            protocol.set_no_connect(wire, peer, forbid)
        });
        assert_eq!(result, Ok(()));
        for twin in self
            .handles
            .iter_mut()
            .filter(|it| (it.node, it.peer) == (node, peer))
        {
            (twin.no_connect, twin.wanted) = (forbid, twin.wanted && !forbid);
        }
    }

    fn forget(&mut self, handle: usize) {
        let (node, peer) = (self.handles[handle].node, self.handles[handle].peer);
        if peer.index() == 0 {
            return;
        }
        trace!(self.network, "{node} forgets {peer}");
        self.forgot.insert(self.pair_of(handle));
        self.broken.insert(self.pair_of(handle));
        for end in self.network.ends_of(node) {
            let lane = self.network.end(end).link;
            self.network.stream(end).may_part |=
                self.nodes[node].protocol.peer_on(lane) == Some(peer);
        }
        // Only the messages of a peer that is still linked go with it.
        let linked = self.is_linked(node, peer);
        assert_eq!(
            self.call(node, |protocol, wire| protocol.forget(wire, peer)),
            Ok(())
        );
        self.nodes[node]
            .matcher
            .unexpected
            .retain(|message| message.source != peer || !linked);
        for twin in self
            .handles
            .iter_mut()
            .filter(|it| (it.node, it.peer) == (node, peer))
        {
            (twin.forgotten, twin.wanted) = (true, false);
        }
    }
}
