//! Messages that travel whole, but reach their receive in pieces.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use spinwire::{Error, Fate, Level, OpId, Operation, Peer, Tag, Transport};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(a_long_send_needs_no_receive),
        scenario!(a_long_send_ends_when_it_is_pushed),
        scenario!(long_sends_leave_credit_for_small_ones),
        scenario!(a_long_send_is_acknowledged_whatever_receives_it),
        scenario!(a_send_that_crosses_a_goodbye_is_acknowledged),
        scenario!(a_cancel_lets_the_answer_to_a_goodbye_go),
    ];
    let on_sockets = [
        scenario!(a_receive_posted_midway_takes_a_long_message),
        scenario!(a_receive_cancelled_midway_leaves_its_message),
        scenario!(long_messages_do_not_starve_a_large_one),
        scenario!(a_long_send_that_never_left_fails),
        scenario!(a_cancel_midway_keeps_the_count_of_acknowledgements),
        scenario!(a_goodbye_waits_for_a_long_send_to_be_acknowledged),
    ];
    let all = all.map(|it| it.only(|variant| variant != Variant::Verbs));
    let on_sockets = on_sockets.map(|it| it.namespaces().only(Variant::is_tcp));
    all.into_iter().chain(on_sockets).collect()
}

/// The shortest and the longest.
fn lengths(role: Role) -> [usize; 2] {
    match role.variant.transport() {
        Transport::Tcp => [16 * KIB + 1, 512 * KIB],
        _ => [16 * KIB + 1, 32 * KIB],
    }
}

fn a_long_send_needs_no_receive(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for len in lengths(role) {
        if role.id == 0 {
            let done = me.run(Operation::send(peer, Tag(1), me.patterned(1, len)).data(9));
            done.buffer.unwrap().fill(POISON);
            me.barrier();
        } else {
            me.barrier();
            me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == 1);
            assert_eq!(me.run(Operation::peek(peer, Tag(1))).message_len, len);
            let receive = me.start_receive(peer, Tag(1), len);
            assert_eq!(me.wait_pattern(receive, 1, len).data, Some(9));
        }
        me.barrier();
    }
    assert_eq!(me.traffic().rendezvous_sent, 0);
}

/// A poll might read the reply before the caller has posted its receive.
fn a_long_send_ends_when_it_is_pushed(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let [len, _] = lengths(role);
    if role.id == 1 {
        return me.receive_pattern(peer, Tag(1), len);
    }
    let send = me.start_send(peer, Tag(1), len);
    me.push();
    assert!(!me.is_pending(send));
    me.wait_ok(send);
}

fn long_sends_leave_credit_for_small_ones(role: Role) {
    const LEN: usize = 32 * KIB;
    let config = role.config().unexpected_bytes(3 * LEN + KIB);
    let (mut me, peer) = role.linked_pair(config.eager_limit(LEN));
    if role.id == 1 {
        me.receive_pattern(peer, Tag(2), 100);
        me.barrier();
        return (0..8).for_each(|_| me.receive_pattern(peer, Tag(1), LEN));
    }
    let sends = Vec::from_iter((0..8).map(|_| me.start_send(peer, Tag(1), LEN)));
    me.send_pattern(peer, Tag(2), 100);
    me.barrier();
    me.wait_all(sends);
    assert!((5..=6).contains(&me.traffic().rendezvous_sent));
}

fn start_acknowledged(me: &mut Node, peer: Peer, tag: u64, len: usize) -> OpId {
    me.start(Operation::send(peer, Tag(tag), me.patterned(tag, len)).level(Level::Received))
}

/// The messages meet a receive, one that is too small, and none.
fn a_long_send_is_acknowledged_whatever_receives_it(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for len in lengths(role) {
        if role.id == 0 {
            me.barrier();
            role.stop(1);
            let sends = [1, 2, 3].map(|tag| start_acknowledged(&mut me, peer, tag, len));
            me.poll_for(scale::millis(50));
            assert_eq!(me.pending(), 3);
            role.resume(1);
            for send in sends {
                me.wait_ok(send).buffer.unwrap().fill(POISON);
            }
            me.barrier();
        } else {
            let whole = me.start_receive(peer, Tag(1), len);
            let small = me.start_receive(peer, Tag(2), KIB);
            me.barrier();
            me.barrier();
            assert_eq!(me.stats().in_use.unexpected_messages, 1);
            me.wait_pattern(whole, 1, len);
            assert_eq!(me.wait_err(small), Error::Truncated);
            me.receive_pattern(peer, Tag(3), len);
        }
    }
    assert_eq!(me.traffic().rendezvous_sent, 0);
}

/// Role 0 gets a send that has crossed role 1's goodbye, with role 1 stopped.
fn cross_a_goodbye(role: Role) -> Option<(Node, Peer, OpId)> {
    let (mut me, peer) = role.linked_pair(role.config());
    let [len, _] = lengths(role);
    if role.id == 1 {
        let receive = me.start_receive(peer, Tag(1), len);
        role.barrier();
        assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
        me.wait_pattern(receive, 1, len);
        return None;
    }
    while !me.prepare_to_sleep() {
        me.turn();
    }
    role.barrier();
    // The goodbye stays unread, since a send after it would be rejected.
    let woken = PollFd::from_borrowed_fd(me.descriptor().unwrap(), PollFlags::IN);
    assert_eq!(poll(&mut [woken], None), Ok(1));
    role.stop(1);
    let send = start_acknowledged(&mut me, peer, 1, len);
    me.poll_for(scale::millis(50));
    Some((me, peer, send))
}

fn a_send_that_crosses_a_goodbye_is_acknowledged(role: Role) {
    if let Some((mut me, peer, send)) = cross_a_goodbye(role) {
        role.resume(1);
        me.wait_ok(send);
        assert_eq!(me.wait_goodbye(), peer);
    }
}

fn a_cancel_lets_the_answer_to_a_goodbye_go(role: Role) {
    if let Some((mut me, peer, send)) = cross_a_goodbye(role) {
        assert!(me.cancel(send));
        assert_eq!(
            me.wait_err(send),
            Error::Cancelled(Fate::MayHaveTakenEffect)
        );
        assert_eq!(me.wait_goodbye(), peer);
        role.resume(1);
    }
}

const SLOW_LEN: usize = 512 * KIB;

/// Sends a message that cannot leave whole while its sender does not poll, and then a small one.
fn send_slowly(role: Role) {
    let (mut me, peer) = linked_with_small_sockets(role);
    role.barrier();
    let send = me.start_send(peer, Tag(1), SLOW_LEN);
    me.push();
    assert!(me.is_pending(send));
    role.barrier();
    role.barrier();
    me.wait_ok(send);
    me.send_pattern(peer, Tag(2), 100);
    assert_eq!(me.traffic().rendezvous_sent, 0);
}

fn linked_with_small_sockets(role: Role) -> (Node, Peer) {
    role.shell("for way in r w; do echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_${way}mem; done");
    role.linked_pair(role.config())
}

/// Takes what has left, and keeps the sender from sending more until the next barrier.
fn take_the_start(me: &mut Node) {
    me.role.barrier();
    me.role.barrier();
    me.poll_for(scale::millis(50));
}

fn a_receive_posted_midway_takes_a_long_message(role: Role) {
    if role.id == 0 {
        return send_slowly(role);
    }
    let (mut me, peer) = linked_with_small_sockets(role);
    take_the_start(&mut me);
    let peek = Operation::peek(peer, Tag(1));
    assert_eq!(me.outcome(peek), Err(Error::NoMessage));
    let receive = me.start(Operation::receive(peer, Tag(0), me.poisoned(SLOW_LEN)).ignore(!0));
    role.barrier();
    me.wait_pattern(receive, 1, SLOW_LEN);
    me.receive_pattern(peer, Tag(2), 100);
}

fn a_receive_cancelled_midway_leaves_its_message(role: Role) {
    if role.id == 0 {
        return send_slowly(role);
    }
    let (mut me, peer) = linked_with_small_sockets(role);
    let receive = me.start_receive(peer, Tag(1), SLOW_LEN);
    take_the_start(&mut me);
    assert!(me.cancel(receive));
    let done = me.wait(receive);
    assert_eq!(done.result, Err(Error::Cancelled(Fate::NeverStarted)));
    let mut buffer = done.buffer.unwrap();
    pattern::check(1, &buffer[..KIB]);
    buffer.fill(POISON);
    role.barrier();
    me.receive_pattern(peer, Tag(2), 100);
    me.receive_pattern(peer, Tag(1), SLOW_LEN);
    pattern::check_poison(&buffer);
    assert_eq!(me.traffic().links, 1);
}

fn long_messages_do_not_starve_a_large_one(role: Role) {
    const LEN: usize = 60 * KIB;
    let (mut me, peer) = linked_with_small_sockets(role);
    if role.id == 1 {
        let large = me.start_receive(peer, Tag(1), MIB);
        while me
            .run(Operation::receive(peer, Tag(2), me.poisoned(LEN)))
            .len
            > 0
        {}
        me.wait_pattern(large, 1, MIB);
        return;
    }
    let large = me.start(Operation::send(peer, Tag(1), me.patterned(1, MIB)));
    let mut flow = VecDeque::new();
    for sent in 0.. {
        assert!(sent < 500, "the large message is still waiting");
        flow.push_back(me.start_send(peer, Tag(2), LEN));
        if flow.len() > 20 {
            me.wait_all(flow.pop_front());
        }
        if !me.is_pending(large) {
            break;
        }
    }
    me.wait_all(flow.into_iter().chain([large]));
    me.send_pattern(peer, Tag(2), 0);
}

/// The peer's goodbye is still unread when the socket refuses the bytes.
fn a_long_send_that_never_left_fails(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    role.barrier();
    if role.id == 1 {
        drop(me.into_endpoint());
        return role.barrier();
    }
    role.barrier();
    me.inject(peer, Tag(1), b"draws a reset").unwrap();
    me.push();
    thread::sleep(scale::millis(50));
    let send = me.start_send(peer, Tag(2), SLOW_LEN);
    assert_eq!(me.wait_err(send), Error::PeerClosed);
}

/// The rest leaves from a copy, and its acknowledgement must not end the next send.
fn a_cancel_midway_keeps_the_count_of_acknowledgements(role: Role) {
    let (mut me, peer) = linked_with_small_sockets(role);
    role.barrier();
    if role.id == 1 {
        role.barrier();
        me.receive_pattern(peer, Tag(1), SLOW_LEN);
        me.poll_for(scale::millis(50));
        (0..3).for_each(|_| role.barrier());
        return me.receive_pattern(peer, Tag(2), 100);
    }
    let send = start_acknowledged(&mut me, peer, 1, SLOW_LEN);
    me.push();
    assert!(me.cancel(send));
    let done = me.wait(send);
    assert_eq!(done.result, Err(Error::Cancelled(Fate::MayHaveTakenEffect)));
    done.buffer.unwrap().fill(POISON);
    role.barrier();
    // The peer's last poll is over, and its acknowledgement may still be unread.
    me.barrier();
    let next = start_acknowledged(&mut me, peer, 2, 100);
    role.barrier();
    me.poll_for(scale::millis(50));
    assert!(me.is_pending(next));
    role.barrier();
    me.wait_ok(next);
    assert_eq!((me.traffic().links, me.traffic().rendezvous_sent), (1, 0));
}

fn a_goodbye_waits_for_a_long_send_to_be_acknowledged(role: Role) {
    let (mut me, peer) = linked_with_small_sockets(role);
    if role.id == 1 {
        let receive = me.start_receive(peer, Tag(1), SLOW_LEN);
        take_the_start(&mut me);
        role.barrier();
        assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
        me.wait_pattern(receive, 1, SLOW_LEN);
        return;
    }
    role.barrier();
    let send = start_acknowledged(&mut me, peer, 1, SLOW_LEN);
    me.push();
    role.barrier();
    role.barrier();
    me.wait_ok(send);
    assert_eq!(me.wait_goodbye(), peer);
}
