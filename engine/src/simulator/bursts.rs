//! How large messages share a lane with each other, and with small ones.

use super::pair::{Pair, TICK};
use crate::Error;
use crate::Transport::Tcp;
use crate::wire::{Intake, Sink};

/// It is even, and so meets a path that holds 8 times the least first fragment.
const LEN: usize = 4000;

/// A pair on a long path, whose first fragments are at least 1,000 bytes.
fn far_apart() -> Pair {
    Pair::with(&[Tcp], 1, 64 << 20, |it| {
        (it.head, it.chunk) = (1000, 1 << 20)
    })
}

fn tally(pair: &Pair, what: &str) -> u64 {
    pair.world.network.tally.get(what).copied().unwrap_or(0)
}

/// Sends a burst, of which the socket takes two messages and the stage a third. Then the socket
/// has room again, before node 1 has had a turn.
fn burst(pair: &mut Pair, count: usize) -> Vec<usize> {
    pair.world.network.scenario.capacity = LEN * 3 / 2;
    let sends = Vec::from_iter((0..count).map(|_| (pair.send(LEN), pair.world.turn(0)).0));
    (0..20).for_each(|_| _ = pair.world.turn(0));
    pair.world.network.scenario.capacity = 1 << 20;
    (0..20).for_each(|_| _ = pair.world.turn(0));
    assert_eq!(tally(pair, "first fragments"), 3);
    sends
}

#[test]
fn a_burst_fills_the_path_before_any_answer_and_nothing_is_sent_twice() {
    let mut pair = far_apart();
    let receives = Vec::from_iter((0..8).map(|_| pair.receive(LEN)));
    let sends = burst(&mut pair, 8);
    assert_eq!(tally(&pair, "deferred fragments"), 2);
    pair.run(&[1], TICK, |it| it.result(receives[4]).is_some());
    assert_eq!(pair.result(receives[5]), None);
    pair.world.settle();
    assert_eq!(tally(&pair, "attached bytes"), 8 * LEN as u64);
    pair.expect_success(&[receives, sends].concat());
}

#[test]
fn a_deferred_fragment_that_finds_no_receive_is_sent_again() {
    let mut pair = far_apart();
    let sends = burst(&mut pair, 5);
    pair.world.settle();
    assert_eq!(tally(&pair, "deferred fragments"), 2);
    let receives = Vec::from_iter((0..5).map(|_| pair.receive(LEN)));
    pair.expect_success(&[receives, sends].concat());
}

#[test]
fn a_deferred_fragment_may_be_longer_than_its_receive() {
    let mut pair = far_apart();
    let [whole @ .., short] = [LEN, LEN, LEN, 100].map(|len| pair.receive(len));
    let sends = burst(&mut pair, 4);
    assert_eq!(tally(&pair, "deferred fragments"), 1);
    pair.world.settle();
    assert_eq!(pair.result(short), Some(Err(Error::Truncated)));
    pair.expect_success(&[&whole[..], &sends].concat());
}

#[test]
fn a_stream_takes_short_steps_while_small_messages_pass() {
    const LONG: usize = (3 << 20) + 1;
    for (small, step) in [(0, 1 << 20), (1, 512 << 10)] {
        let mut pair = far_apart();
        pair.world.network.scenario.capacity = 500 << 10;
        let mut all = vec![pair.receive(LONG), pair.send(LONG)];
        pair.run(&[0, 1], TICK, |it| tally(it, "attached bytes") > 1 << 20);
        for _ in 0..small {
            all.extend([pair.receive(1), pair.send(1)]);
        }
        let before = tally(&pair, "attached bytes");
        pair.run(&[0, 1], TICK, |it| tally(it, "attached bytes") > before);
        assert_eq!(tally(&pair, "attached bytes") - before, step);
        pair.expect_success(&all);
    }
}

#[test]
fn a_deferred_fragment_takes_a_short_step_too() {
    const LONG: usize = 1 << 20;
    let mut pair = Pair::with(&[Tcp], 1, 64 << 20, |it| {
        (it.head, it.chunk) = (LONG / 8, LONG)
    });
    pair.world.network.scenario.capacity = 16 << 20;
    let receives = [1, LONG, LONG].map(|len| pair.receive(len));
    let sends = [1, LONG, LONG].map(|len| pair.send(len));
    let before = tally(&pair, "attached bytes");
    pair.run(&[0], TICK, |it| tally(it, "deferred fragments") == 1);
    assert_eq!(tally(&pair, "attached bytes") - before, 512 << 10);
    pair.expect_success(&[receives, sends].concat());
}

#[test]
fn a_message_that_comes_whole_with_its_header_gets_one_answer() {
    const FIN: u8 = 10;
    const ACK: u8 = 13;
    let mut pair = far_apart();
    let both = [pair.receive(LEN), pair.send(LEN)];
    (0..20).for_each(|_| _ = pair.world.turn(0));
    pair.run(&[1], TICK, |it| it.result(both[0]).is_some());
    let end = pair.end_on(0);
    let far = pair.world.network.far(end);
    let answers = pair.world.network.end(far).outbound.iter();
    assert_eq!(Vec::from_iter(answers.map(|it| it.bytes[0])), [FIN, ACK]);
    // Node 1 has no more turns, and the clock stands still.
    (0..20).for_each(|_| _ = pair.world.turn(0));
    assert_eq!(pair.result(both[1]), Some(Ok(())));
    assert_eq!(pair.world.nodes[0].protocol.most_unreceipted(), 0);
    pair.expect_success(&both);
}

#[test]
fn only_the_bytes_of_matched_messages_are_awaited() {
    const ODD: usize = LEN + 1;
    let mut pair = far_apart();
    pair.world.network.scenario.short_reads = 100;
    let mut all = Vec::from_iter((0..2).map(|_| pair.receive(ODD)));
    all.extend((0..6).map(|_| pair.send(ODD)));
    let end = pair.end_on(0);
    let far = pair.world.network.far(end);
    let (lane, mut most) = (pair.world.network.end(far).link, 0);
    pair.run(&[0, 1], TICK, |it| {
        most = most.max(it.world.nodes[1].protocol.awaited(lane));
        it.result(all[0]).and(it.result(all[1])).is_some()
    });
    assert!((ODD + 1..2 * ODD).contains(&most), "{most}");
    assert_eq!(pair.world.nodes[1].protocol.awaited(lane), 0);
    all.extend((0..4).map(|_| pair.receive(ODD)));
    pair.expect_success(&all);
}

#[test]
fn a_late_receive_asks_for_the_rest_before_it_reads_the_first_fragment() {
    let mut pair = far_apart();
    pair.world.network.scenario.short_reads = 100;
    let (send, end) = (pair.send(4 * LEN), pair.end_on(0));
    let far = pair.world.network.far(end);
    let lane = pair.world.network.end(far).link;
    pair.run(&[0, 1], TICK, |it| {
        it.world.nodes[1].protocol.gathering(lane).is_some()
    });
    let receive = pair.receive(4 * LEN);
    let intakes = [(); 2].map(|()| pair.world.nodes[1].protocol.intake(lane));
    assert!(matches!(intakes, [Intake::Header, Intake::Payload(_)]));
    pair.expect_success(&[send, receive]);
}

#[test]
fn a_fragment_past_the_credit_is_sent_once_if_its_receive_is_a_moment_late() {
    const LONG: usize = 5 << 20;
    let mut pair = Pair::with(&[Tcp], 1, 64 << 20, |it| {
        (it.head, it.chunk, it.capacity) = (1 << 20, 8 << 20, 64 << 10)
    });
    assert!(pair.world.nodes[1].setup.unexpected.bytes < LONG as u64);
    pair.world.network.scenario.short_reads = 100;
    let (send, end) = (pair.send(LONG), pair.end_on(0));
    let far = pair.world.network.far(end);
    let lane = pair.world.network.end(far).link;
    pair.run(&[0, 1], TICK, |it| {
        it.world.nodes[1].protocol.gathering(lane).is_some()
    });
    // A longer copy would be mapped and cleared for each message.
    let intake = pair.world.nodes[1].protocol.intake(lane);
    assert!(matches!(intake, Intake::Payload(copy) if copy.len <= 2 << 20));
    pair.world.network.scenario.short_reads = 0;
    let receive = pair.receive(LONG);
    pair.world.settle();
    assert_eq!(tally(&pair, "attached bytes"), LONG as u64);
    pair.expect_success(&[send, receive]);
}
