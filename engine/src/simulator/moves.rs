//! Sound links that move to a new lane, beside users who stop polling.

use std::time::Duration;

use super::pair::{EAGER, Pair, TICK};
use crate::Transport::{Tcp, Verbs};

impl Pair {
    fn start_move(&mut self, node: usize) {
        let protocol = &self.world.nodes[node].protocol;
        let mut linked = protocol
            .peers()
            .filter(|&it| protocol.link_with(it) > Some(0));
        let peer = linked.next().expect("it has a link");
        drop(linked);
        assert!(self.world.call(node, |it, wire| it.move_link(wire, peer)));
        self.world.network.hosts[node].woken = true;
    }

    /// Expects that the link has left the `old` connection, and that nothing counted as a break.
    fn expect_moved(&mut self, old: usize) {
        self.world.settle();
        assert!(self.ends().iter().all(|it| it.connection != old));
        let breaks = |node: usize| self.world.nodes[node].protocol.stats().traffic.reconnects;
        assert_eq!([0, 1].map(breaks), [0, 0]);
        self.pass(EAGER);
    }
}

#[test]
fn what_has_completed_arrives_with_no_poll_at_any_step_of_a_move() {
    let steps = (0..2).flat_map(|mover| (0..24).map(move |turns| (mover, turns)));
    for (transports, (mover, turns)) in steps.flat_map(|it| [(&[Tcp], it), (&[Verbs], it)]) {
        let mut pair = Pair::new(transports, 1, 5000);
        let old = pair.end_on(0).connection;
        pair.start_move(mover);
        (0..turns / 2).for_each(|at| _ = pair.world.turn((at + turns) % 2));
        // Node 1 reads nothing of these for as long as node 0 needs no help with them.
        let sends = Vec::from_iter((0..20).map(|_| pair.send(1)));
        pair.world.turn(0);
        let sent = (sends.iter()).take_while(|&&it| pair.result(it).is_some());
        let receives = Vec::from_iter((0..sent.count()).map(|_| pair.receive(1)));
        pair.run(&[1], 100 * TICK, |it| {
            receives.iter().all(|&op| it.result(op) == Some(Ok(())))
        });
        (receives.len()..sends.len()).for_each(|_| _ = pair.receive(1));
        pair.expect_moved(old);
        pair.expect_success(&sends);
    }
}

#[test]
fn a_link_that_both_sides_move_at_once_moves_once_and_soon() {
    for (first, lead) in (0..2).flat_map(|first| (0..4).map(move |lead| (first, lead))) {
        let mut pair = Pair::new(&[Tcp], 1, 5000);
        let (old, began) = (pair.end_on(0).connection, pair.world.network.now);
        pair.start_move(first);
        (0..lead).for_each(|at| _ = pair.world.turn((first + at) % 2));
        pair.start_move(1 - first);
        pair.expect_moved(old);
        assert!(pair.world.network.now < began + Duration::from_secs(2));
    }
}

#[test]
fn a_move_whose_peer_stops_polling_is_given_up() {
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    let old = pair.end_on(0).connection;
    pair.start_move(0);
    pair.run(&[0, 1], TICK, |it| it.world.nodes[0].protocol.is_paused());
    let send = pair.send(1);
    let mut dump = String::new();
    pair.world.nodes[0].protocol.dump(&mut dump).unwrap();
    assert!(dump.contains("moving"), "{dump}");
    pair.run(&[0], Duration::from_secs(5), |it| it.result(send).is_some());
    assert_eq!(pair.end_on(0).connection, old);
    let receive = pair.receive(1);
    pair.expect_success(&[send, receive]);
}
