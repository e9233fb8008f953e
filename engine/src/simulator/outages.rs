//! Faults and loads that a random run seldom makes, or would excuse. The rules still judge each step.

use std::time::Duration;

use super::network::{socket_of, socket_on};
use super::pair::{LARGE, Pair, TICK};
use super::scenario::Action;
use super::world::pair;
use crate::Transport::{Tcp, Verbs};
use crate::wire::Sink;
use crate::{Cause, Error, Fate};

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
        assert!(all.len() < 200, "the rail takes no stripe");
        all.extend([pair.receive(LARGE), pair.send(LARGE)]);
        [1, 0, 1, 0]
            .into_iter()
            .for_each(|it| _ = pair.world.turn(it));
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
fn a_rail_cannot_pile_up_replies_on_its_trunk() {
    let mut pair = Pair::new(&[Tcp], 2, 5000);
    (0..5).for_each(|_| pair.pass(LARGE));
    let (unexpected, rail) = (pair.send(LARGE), pair.end_on(1));
    pair.world.settle();
    let far = pair.world.network.far(rail);
    let lane = pair.world.network.end(far).link;
    // A stripe of one byte, which is answered with `Dropped`.
    let id = pair.world.records[unexpected].id.0.to_le_bytes();
    let stripe = [&[9, 16, 0, 2, 1, 0, 0, 0], &id[..], &[0; 9]].concat();
    let protocol = &mut pair.world.nodes[1].protocol;
    let taken = (0..2 << 20).take_while(|_| {
        protocol.received(lane, &stripe);
        !protocol.is_broken(lane)
    });
    assert_eq!(taken.count(), (1 << 20) + 1);
}
