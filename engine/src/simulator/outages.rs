//! Faults and loads that a random run seldom makes, or would excuse. The rules still judge each step.

use std::time::Duration;

use super::bytes::pattern;
use super::matching::Receive;
use super::network::{EndId, Phase, socket_of, socket_on};
use super::scenario::{Action, Scenario};
use super::workload::TAG_BITS;
use super::world::{World, pair};
use crate::Transport::{self, Tcp, Verbs};
use crate::{Cause, Error, Fate, Operation, Tag};

const TICK: Duration = Duration::from_millis(10);
/// The lengths of a message that is attached to its header, and of one that is a transfer.
const EAGER: usize = 60;
const LARGE: usize = 2000;

/// Two endpoints on a wire with no faults of its own, and node 0's handle for node 1.
struct Pair {
    world: World,
    handle: usize,
}

impl Pair {
    fn new(transports: &'static [Transport], networks: u8, replay_bytes: usize) -> Pair {
        let mut world = World::new(0, false);
        let mut scenario = Scenario::calm(&mut world.network.random, transports);
        (scenario.steps, scenario.is_plain) = (0, true);
        (scenario.delay, scenario.capacity) = (Duration::ZERO, 1 << 20);
        (scenario.short_reads, scenario.refusals, scenario.zero_copy) = (0, 0, 0);
        (scenario.failed_exports, scenario.bad_access) = (0, 0);
        (scenario.verbs.only_copies, scenario.verbs.lends) = (true, true);
        world.network.scenario = scenario;
        let extras = &mut world.extras;
        (extras.networks, extras.replay_bytes) = (networks, replay_bytes);
        (extras.elastic, extras.packed, extras.recalls) = (0, 0, 0);
        world.work();
        let mut pair = Pair { world, handle: 0 };
        pair.handle = pair.new_handle();
        pair.pass(1);
        pair
    }

    fn new_handle(&mut self) -> usize {
        loop {
            let handle = self.world.handle(0);
            if self.world.handles[handle].site == 1 {
                return handle;
            }
        }
    }

    /// Returns its number.
    fn send(&mut self, len: usize) -> usize {
        let (number, peer) = (
            self.world.records.len(),
            self.world.handles[self.handle].peer,
        );
        let (tag, bytes) = (Tag((number << TAG_BITS) as u64), pattern(number, len));
        let send = |memory| Operation::send(peer, tag, memory);
        assert!(self.world.submit(0, Some(self.handle), &bytes, None, send));
        self.world.network.hosts[0].woken = true;
        self.world.observe(0);
        number
    }

    fn receive(&mut self, len: usize) -> usize {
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

    fn pass(&mut self, len: usize) {
        let both = [self.receive(len), self.send(len)];
        self.world.settle();
        assert_eq!(both.map(|it| self.result(it)), [Some(Ok(())); 2]);
    }

    fn result(&self, number: usize) -> Option<Result<(), Error>> {
        self.world.records[number].result
    }

    /// Gives the nodes turns until it `is_done`, which must be within the `limit`.
    fn run(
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
    fn ends(&mut self) -> Vec<EndId> {
        let network = &mut self.world.network;
        let mut ends = network.ends_of(0);
        ends.retain(|&end| network.far(end) != end && network.end(end).phase == Phase::Open);
        ends
    }

    fn end_on(&mut self, network: u8) -> EndId {
        let mut ends = self.ends().into_iter();
        let on = |end: &EndId| self.world.network.connections[end.connection].network == network;
        ends.find(on).expect("a connection on that network")
    }

    /// Resets a connection, and loses all that node 0 has on it.
    fn reset(&mut self, end: EndId) {
        self.world.network.end(end).outbound.clear();
        self.world.network.cut(end);
    }

    /// Starts a transfer, and stops when a rail has taken a stripe of it. Returns its two operations.
    fn stripe(&mut self) -> [usize; 2] {
        let on_rails = |it: &Pair| it.world.nodes[0].protocol.stats().traffic.rail_bytes;
        (0..5).for_each(|_| self.pass(LARGE));
        let (before, both) = (on_rails(self), [self.receive(LARGE), self.send(LARGE)]);
        self.run(&[0, 1], TICK, |it| on_rails(it) > before);
        both
    }

    fn expect_success(mut self, operations: &[usize]) {
        self.world.settle();
        for &number in operations {
            assert_eq!(self.result(number), Some(Ok(())), "operation {number}");
        }
        self.world.finish_work();
        self.world.close_all();
    }
}

#[test]
fn a_rail_whose_address_refuses_goes_on_over_another() {
    let mut pair = Pair::new(&[Tcp], 2, 5000);
    let (both, rail) = (pair.stripe(), pair.end_on(1));
    pair.world.network.walls = vec![socket_on(1, 0), socket_on(1, 1)];
    pair.reset(rail);
    pair.expect_success(&both);
}

#[test]
fn a_trunk_that_moves_to_verbs_may_pass_the_stripes_on_its_rails() {
    let mut pair = Pair::new(&[Tcp], 2, 5000);
    (0..5).for_each(|_| pair.pass(LARGE));
    let (trunk, rail) = (pair.end_on(0), pair.end_on(1));
    pair.world.network.connections[rail.connection].silent_since = Some(pair.world.network.now);
    pair.world.network.scenario.transports = &[Verbs];
    pair.world.network.scenario.capacity = 1;
    let on_rails = |it: &Pair| it.world.nodes[0].protocol.stats().traffic.rail_bytes;
    // The first leaves the trunk a backlog, so that the rail takes the next one's first stripe.
    let (before, mut all) = (on_rails(&pair), Vec::new());
    while on_rails(&pair) == before {
        all.extend([pair.receive(LARGE), pair.send(LARGE)]);
        pair.world.turn(1);
        pair.world.turn(0);
    }
    pair.reset(trunk);
    pair.expect_success(&all);
}

#[test]
fn a_dialler_behind_a_firewall_that_refuses_calls_mends_its_link() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    pair.world.network.walls = vec![socket_of(0)];
    let (both, end) = ([pair.receive(LARGE), pair.send(LARGE)], pair.end_on(0));
    pair.reset(end);
    (0..5).for_each(|_| _ = pair.world.turn(1));
    pair.expect_success(&both);
}

/// Starts a send that needs the peer, and expects it to fail in time while `fault` follows each turn.
fn expect_down(mut pair: Pair, nodes: &[usize], mut fault: impl FnMut(&mut Pair)) -> Error {
    pair.world.broken.insert(self::pair(0, 1));
    let (send, timeout) = (pair.send(LARGE), pair.world.nodes[0].setup.peer_timeout);
    pair.run(nodes, 2 * timeout, |it| {
        fault(it);
        it.result(send).is_some()
    });
    pair.result(send).expect("it has ended").unwrap_err()
}

#[test]
fn a_relay_that_takes_each_call_and_leads_nowhere_is_given_up() {
    let pair = Pair::new(&[Tcp], 1, 5000);
    let mut due = pair.world.network.now;
    let error = expect_down(pair, &[0], |it| {
        if it.world.network.now >= due {
            due += Duration::from_secs(2);
            it.ends().into_iter().for_each(|end| it.reset(end));
        }
    });
    assert_eq!(error, Error::PeerDown(Cause::Reset));
}

#[test]
fn a_path_that_passes_only_handshakes_is_given_up() {
    let error = expect_down(Pair::new(&[Tcp], 1, 5000), &[0, 1], |it| {
        let network = &mut it.world.network;
        for both in &mut network.connections {
            if both.ends.len() == 2 && both.ends.iter().all(|end| end.is_linked) {
                both.silent_since.get_or_insert(network.now);
            }
        }
    });
    assert_eq!(error, Error::PeerDown(Cause::Silent));
}

/// Ends so many lanes in a row as soon as both sides have them, in order as a relay would, or by resets.
fn spoil_lanes(pair: &mut Pair, count: u64, in_order: bool) {
    let reconnects = |it: &Pair, node: usize| {
        let stats = it.world.nodes[node].protocol.stats();
        stats.traffic.reconnects
    };
    for done in 0..count {
        pair.run(&[0, 1], 200 * TICK, |it| {
            // Of what follows a verdict, nothing arrives.
            for both in &mut it.world.network.connections {
                if both.ends.iter().any(|end| !end.is_linked) {
                    let linked = both.ends.iter_mut().filter(|end| end.is_linked);
                    linked.for_each(|end| end.outbound.truncate(1));
                }
            }
            (0..2).all(|node| reconnects(it, node) >= done)
        });
        for end in pair.ends() {
            let far = pair.world.network.far(end);
            pair.world.network.end(far).outbound.clear();
            pair.world.network.connections[end.connection].is_relayed = in_order;
            pair.reset(end);
        }
    }
}

#[test]
fn a_relay_that_closes_many_lanes_in_a_row_is_outlived() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    spoil_lanes(&mut pair, 9, true);
    pair.pass(LARGE);
}

#[test]
fn a_peer_that_computes_after_many_barren_lanes_is_not_down() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    spoil_lanes(&mut pair, 9, false);
    let (send, timeout) = (pair.send(LARGE), pair.world.nodes[0].setup.peer_timeout);
    let until = pair.world.network.now + 2 * timeout;
    pair.run(&[0], 3 * timeout, |it| it.world.network.now > until);
    let receive = pair.receive(LARGE);
    pair.expect_success(&[send, receive]);
}

#[test]
fn a_matched_transfer_that_follows_a_goodbye_outlives_a_cut_at_any_byte() {
    for at in 1..400 {
        let mut pair = Pair::new(&[Tcp], 1, 5000);
        let both = [pair.receive(200), pair.send(200)];
        pair.world.network.cut_at = Some(pair.world.network.bytes_read + at);
        pair.world.begin_close(0, Duration::from_secs(60));
        pair.world.settle();
        assert_eq!(pair.result(both[0]), Some(Ok(())), "cut at {at}");
    }
}

#[test]
fn no_connect_on_an_alias_forbids_the_call_that_would_mend_its_link() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    let node = &mut pair.world.nodes[0].protocol;
    let alias = node.peer(&socket_of(1).into());
    pair.world
        .call(0, |it, wire| it.connect(wire, alias))
        .unwrap();
    pair.world.settle();
    let known = pair.world.handles[pair.handle].peer;
    assert_eq!(pair.world.nodes[0].protocol.canonical(alias), Ok(known));
    (pair
        .world
        .call(0, |it, wire| it.set_no_connect(wire, alias, true)))
    .unwrap();
    let dials = |it: &Pair| it.world.nodes[0].protocol.stats().traffic.dials;
    let (before, end) = (dials(&pair), pair.end_on(0));
    pair.reset(end);
    pair.pass(LARGE);
    assert_eq!(dials(&pair), before);
}

#[test]
fn a_one_sided_put_that_lost_its_lane_is_not_cancelled_as_never_started() {
    let mut checked = 0;
    for seed in 0..30 {
        let mut pair = Pair::new(&[Verbs], 1, 5000);
        pair.world.network.random.0 = seed;
        let put = pair.world.records.len();
        pair.world.access(0, pair.handle, Action::Put);
        pair.world.network.hosts[0].woken = true;
        pair.world.turn(0);
        if pair.world.network.flights.is_empty() {
            continue;
        }
        let end = pair.end_on(0);
        pair.reset(end);
        let reconnects = |it: &Pair| it.world.nodes[0].protocol.stats().traffic.reconnects;
        pair.run(&[0, 1], TICK, |it| reconnects(it) > 0);
        pair.world.cancel(put);
        pair.world.settle();
        let stopped = Error::Cancelled(Fate::MayHaveTakenEffect);
        assert_eq!(pair.result(put), Some(Err(stopped)));
        checked += 1;
    }
    assert!(checked > 5);
}

#[test]
fn a_stream_of_eager_messages_is_not_copied() {
    let mut pair = Pair::new(&[Tcp], 1, 600);
    pair.world.network.scenario.capacity = 200;
    let receives = Vec::from_iter((0..60).map(|_| pair.receive(EAGER)));
    let sends = Vec::from_iter((0..60).map(|_| pair.send(EAGER)));
    pair.run(&[0, 1], TICK, |it| {
        assert_eq!(it.world.nodes[0].protocol.replay_copies(), 0);
        it.result(sends[40]).is_some()
    });
    pair.expect_success(&[receives, sends].concat());
}

#[test]
fn eager_sends_that_have_left_do_not_wait_for_their_peer() {
    for count in [1, 30] {
        let mut pair = Pair::new(&[Tcp], 1, 5000);
        let sends = Vec::from_iter((0..count).map(|_| pair.send(EAGER)));
        // The clock stands still, and node 1 has no turn.
        (0..count).for_each(|_| _ = pair.world.turn(0));
        assert!(sends.iter().all(|&it| pair.result(it) == Some(Ok(()))));
        assert_eq!(pair.world.nodes[0].protocol.replay_copies(), count);
        pair.expect_success(&[]);
    }
}

#[test]
fn eager_sends_that_have_left_do_not_wait_for_a_broken_link() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    let sends = Vec::from_iter((0..30).map(|_| pair.send(EAGER)));
    pair.world.turn(0);
    assert_eq!(pair.result(sends[29]), None);
    let end = pair.end_on(0);
    pair.reset(end);
    pair.run(&[0], TICK, |it| it.result(sends[29]).is_some());
    pair.expect_success(&sends);
}

#[test]
fn an_eager_send_with_others_stuck_behind_it_completes() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    pair.world.network.scenario.capacity = 200;
    let sends = Vec::from_iter((0..30).map(|_| pair.send(EAGER)));
    pair.run(&[0], TICK, |it| it.result(sends[0]).is_some());
    assert_eq!(pair.result(sends[29]), None);
    pair.expect_success(&sends);
}
