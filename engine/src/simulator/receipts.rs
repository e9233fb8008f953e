//! When receipts leave, and what a sender keeps until they come.

use std::time::Duration;

use super::pair::{EAGER, Pair, TICK};
use crate::Transport::Tcp;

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
fn an_exchange_keeps_few_copies() {
    let mut pair = Pair::new(&[Tcp], 1, 1 << 20);
    let back = pair.new_handle(1);
    for _ in 0..100 {
        pair.pass(EAGER);
        // It is short enough for the short path.
        pair.send_from(1, back, 0);
        assert!(pair.world.nodes[0].protocol.replay_copies() < 50);
    }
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

#[test]
fn a_receipt_goes_ahead_of_a_large_reply() {
    const LEN: usize = 100 << 10;
    let mut pair = Pair::new(&[Tcp], 1, 5000);
    let (back, end) = (pair.new_handle(1), pair.end_on(0));
    pair.send_from(1, back, 0);
    pair.world.settle();
    pair.pass(1);
    pair.send_from(1, back, EAGER);
    pair.world.settle();
    assert_eq!(pair.world.nodes[1].protocol.replay_copies(), 1);

    let both = [pair.send(LEN), pair.receive(LEN)];
    // The reply and all that is behind it are held back.
    let outbound = &mut pair.world.network.end(end).outbound;
    let reply = outbound.iter().position(|it| it.meaning.is_some());
    let behind = outbound.split_off(reply.expect("a staged reply"));
    pair.run(&[0, 1], TICK, |it| {
        it.world.nodes[1].protocol.replay_copies() == 0
    });
    pair.world.network.end(end).outbound.extend(behind);
    pair.expect_success(&both);
}

#[test]
fn a_transfer_waits_for_its_receipt_as_long_as_its_copy_would_take() {
    const LEN: usize = 400_000;
    let mut pair = Pair::new(&[Tcp], 1, 64 << 20);
    let both = [pair.receive(LEN), pair.send(LEN)];
    let kept = |it: &Pair| it.world.nodes[0].protocol.most_unreceipted();
    let rest = |it: &mut Pair| assert!((0..100_000).any(|_| !it.world.turn(0)));
    pair.run(&[1, 0], Duration::from_micros(1), |it| kept(it) >= 2000);
    // Node 1 has asked for the bytes, and has no more turns.
    rest(&mut pair);
    assert!(kept(&pair) > 390_000);
    for (microseconds, result) in [(2300, None), (2000, Some(Ok(())))] {
        pair.world.network.now += Duration::from_micros(microseconds);
        rest(&mut pair);
        assert_eq!(pair.result(both[1]), result);
    }
    pair.expect_success(&both);
}
