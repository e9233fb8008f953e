//! Two endpoints that a test drives step by step.

use std::time::Duration;

use super::bytes::pattern;
use super::matching::Receive;
use super::network::{EndId, Phase};
use super::scenario::Scenario;
use super::workload::TAG_BITS;
use super::world::World;
use crate::{Error, Operation, Tag, Transport};

pub const TICK: Duration = Duration::from_millis(10);
/// The lengths of a message that is attached to its header, and of one that is a transfer.
pub const EAGER: usize = 60;
pub const LARGE: usize = 2000;

/// Two endpoints on a wire with no faults of its own, and node 0's handle for node 1.
pub struct Pair {
    pub world: World,
    pub handle: usize,
}

impl Pair {
    pub fn new(transports: &'static [Transport], networks: u8, replay_bytes: usize) -> Pair {
        Pair::with(transports, networks, replay_bytes, |_| ())
    }

    pub fn with(
        transports: &'static [Transport],
        networks: u8,
        replay_bytes: usize,
        adjust: impl FnOnce(&mut Scenario),
    ) -> Pair {
        let mut world = World::new(0, false);
        let mut scenario = Scenario::calm(&mut world.network.random, transports);
        (scenario.steps, scenario.is_plain) = (0, true);
        (scenario.delay, scenario.capacity) = (Duration::ZERO, 1 << 20);
        (scenario.short_reads, scenario.refusals, scenario.zero_copy) = (0, 0, 0);
        (scenario.failed_exports, scenario.bad_access) = (0, 0);
        (scenario.verbs.only_copies, scenario.verbs.lends) = (true, true);
        adjust(&mut scenario);
        world.network.scenario = scenario;
        let extras = &mut world.extras;
        (extras.networks, extras.replay_bytes) = (networks, replay_bytes);
        (extras.elastic, extras.packed, extras.recalls, extras.moves) = (0, 0, 0, 0);
        world.work();
        let mut pair = Pair { world, handle: 0 };
        pair.handle = pair.new_handle(0);
        pair.pass(1);
        pair
    }

    /// A node's handle for the other.
    pub fn new_handle(&mut self, node: usize) -> usize {
        loop {
            let handle = self.world.handle(node);
            if self.world.handles[handle].site != node {
                return handle;
            }
        }
    }

    /// Returns its number.
    pub fn send(&mut self, len: usize) -> usize {
        self.send_from(0, self.handle, len)
    }

    pub fn send_from(&mut self, node: usize, handle: usize, len: usize) -> usize {
        let (number, peer) = (self.world.records.len(), self.world.handles[handle].peer);
        let (tag, bytes) = (Tag((number << TAG_BITS) as u64), pattern(number, len));
        let send = |memory| Operation::send(peer, tag, memory);
        assert!(self.world.submit(node, Some(handle), &bytes, None, send));
        self.world.network.hosts[node].woken = true;
        self.world.observe(node);
        number
    }

    pub fn receive(&mut self, len: usize) -> usize {
        let op = self.world.records.len();
        let receive = Receive {
            op,
            source: None,
            tag: 0,
            ignore: !0,
            untagged: false,
            len,
            many: None,
        };
        self.world.post(1, None, receive, None);
        self.world.network.hosts[1].woken = true;
        self.world.observe(1);
        op
    }

    pub fn pass(&mut self, len: usize) {
        let both = [self.receive(len), self.send(len)];
        self.world.settle();
        assert_eq!(both.map(|it| self.result(it)), [Some(Ok(())); 2]);
    }

    pub fn result(&self, number: usize) -> Option<Result<(), Error>> {
        self.world.records[number].result
    }

    /// Gives the nodes turns until it `is_done`, which must be within the `limit`.
    pub fn run(
        &mut self,
        nodes: &[usize],
        limit: Duration,
        mut is_done: impl FnMut(&mut Pair) -> bool,
    ) {
        let until = self.world.network.now + limit;
        for &node in nodes.iter().cycle() {
            if is_done(self) {
                return;
            }
            assert!(self.world.network.now <= until, "prompt: it goes on and on");
            self.world.turn(node);
            self.world.network.now += TICK.min(limit / 1000);
        }
    }

    /// Node 0's open connections to node 1.
    pub fn ends(&mut self) -> Vec<EndId> {
        let network = &mut self.world.network;
        let mut ends = network.ends_of(0);
        ends.retain(|&end| network.far(end) != end && network.end(end).phase == Phase::Open);
        ends
    }

    pub fn end_on(&mut self, network: u8) -> EndId {
        let mut ends = self.ends().into_iter();
        let on = |end: &EndId| self.world.network.connections[end.connection].network == network;
        ends.find(on).expect("a connection on that network")
    }

    /// Resets a connection, and loses all that node 0 has on it.
    pub fn reset(&mut self, end: EndId) {
        self.world.network.end(end).outbound.clear();
        self.world.network.cut(end);
    }

    /// Starts a transfer, and stops when a rail has taken a stripe of it. Returns its two operations.
    pub fn stripe(&mut self) -> [usize; 2] {
        let on_rails = |it: &Pair| it.world.nodes[0].protocol.stats().traffic.rail_bytes;
        (0..5).for_each(|_| self.pass(LARGE));
        let (before, both) = (on_rails(self), [self.receive(LARGE), self.send(LARGE)]);
        self.run(&[0, 1], TICK, |it| on_rails(it) > before);
        both
    }

    pub fn expect_success(mut self, operations: &[usize]) {
        self.world.settle();
        for &number in operations {
            assert_eq!(self.result(number), Some(Ok(())), "operation {number}");
        }
        self.world.finish_work();
        self.world.close_all();
    }
}
