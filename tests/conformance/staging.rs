//! What has completed leaves with no further call, and a burst still leaves together.

use spinwire::{Counter, Endpoint, Kind, Level, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Role, Scenario, Variant, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(what_has_completed_leaves_with_no_further_call),
        scenario!(a_send_that_a_full_link_holds_has_not_completed),
        scenario!(a_reaped_receive_has_answered_its_sender),
        scenario!(a_burst_shares_one_packet)
            .namespaces()
            .only(|variant| matches!(variant, Variant::Uring | Variant::Epoll)),
    ]
}

const LEN: usize = 8;

fn message(endpoint: &Endpoint, peer: Peer, tag: u64) -> Operation {
    let bytes = endpoint.domain().pool().copy_of(&pattern::bytes(tag, LEN));
    Operation::send(peer, Tag(tag), bytes.unwrap())
}

fn send_and_reap(endpoint: &mut Endpoint, peer: Peer, count: u64) {
    for tag in 0..count {
        endpoint.submit(message(endpoint, peer, tag)).unwrap();
    }
    for _ in 0..count {
        assert_eq!(endpoint.next_completion().unwrap().result, Ok(()));
    }
}

/// After each way of sending, the sender blocks outside the library until the receiver, which
/// sleeps, has every message. Six are enough for shared memory to pack, and fit an RDMA window.
fn what_has_completed_leaves_with_no_further_call(role: Role) {
    let ways: [fn(&mut Endpoint, Peer, u64); 6] = [
        send_and_reap,
        |me, peer, count| {
            (0..count).for_each(|tag| _ = me.submit(message(me, peer, tag)).unwrap());
            (1..count).for_each(|_| _ = me.take_completion().unwrap());
            assert_eq!(me.next_completion().unwrap().result, Ok(()));
        },
        |me, peer, count| {
            (0..count).for_each(|tag| {
                me.inject(peer, Tag(tag), &pattern::bytes(tag, LEN))
                    .unwrap()
            })
        },
        |me, peer, count| {
            for tag in 0..count {
                me.try_send(peer, Tag(tag), None, &pattern::bytes(tag, LEN))
                    .unwrap();
            }
        },
        |me, peer, count| {
            (0..count).for_each(|tag| _ = me.submit(message(me, peer, tag).silent()).unwrap())
        },
        |me, peer, count| {
            let counter = Counter::new();
            let id = me.attach_counter(&counter);
            (0..count).for_each(|tag| _ = me.submit(message(me, peer, tag).counter(id)).unwrap());
            assert_eq!(counter.succeeded(), count);
        },
    ];
    let (mut me, peer) = role.linked_pair(role.config());
    for (way, count) in ways.into_iter().flat_map(|way| [(way, 1), (way, 6)]) {
        me.barrier();
        if role.id == 0 {
            way(&mut me, peer, count);
            role.hear::<()>(1);
            while Endpoint::next_completion(&mut me).is_some() {}
        } else {
            (0..count).for_each(|tag| me.receive_pattern(peer, Tag(tag), LEN));
            role.tell(0, ());
        }
    }
    if role.id == 0 {
        let place = me.hear_region(1).at(0);
        me.run(Operation::get(peer, me.poisoned(LEN), place));
        let put = Operation::put(peer, me.patterned(1, LEN), place).data(7);
        let op = me.start(put.level(Level::Reusable));
        assert!(!me.is_pending(op));
        return role.hear(1);
    }
    let region = me.expose(me.poisoned(LEN));
    while me.wait_any().kind != Kind::RemotePut {}
    role.tell(0, ());
    pattern::check(1, &me.deregister(region));
}

fn a_reaped_receive_has_answered_its_sender(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        let send = message(&me, peer, 1).level(Level::Applied);
        me.run(send);
        return role.tell(1, ());
    }
    me.until(|it| it.stats().in_use.unexpected_messages == 1);
    let receive = me.start_receive(peer, Tag(1), LEN);
    assert!(!me.is_pending(receive));
    role.hear::<()>(0);
    me.wait_pattern(receive, 1, LEN);
}

/// Sockets do not delay, so each call that sends makes a packet. The burst fits in one.
fn a_burst_shares_one_packet(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        return (0..32).for_each(|tag| me.receive_pattern(peer, Tag(tag), LEN));
    }
    let packets = || -> u64 {
        let report = role.shell("ss -Htin state established");
        let count = |word: &str| word.strip_prefix("data_segs_out:")?.parse::<u64>().ok();
        report.split_whitespace().filter_map(count).sum()
    };
    let before = packets();
    send_and_reap(&mut me, peer, 32);
    assert_eq!(packets() - before, 1);
}

/// The receiver reads nothing until the sender has reaped all that it can, and then gets each of
/// those messages from a sender that makes no call.
fn a_send_that_a_full_link_holds_has_not_completed(role: Role) {
    const MESSAGES: u64 = 4000;
    const LEN: usize = 4 * KIB;
    let (mut me, peer) = role.linked_pair(role.config().unexpected_bytes(64 * MIB));
    for counted in [false, true] {
        me.barrier();
        if role.id == 1 {
            role.barrier();
            let completed = role.hear::<u64>(0);
            (0..completed).for_each(|tag| me.receive_pattern(peer, Tag(tag), LEN));
            role.tell(0, ());
            (completed..MESSAGES).for_each(|tag| me.receive_pattern(peer, Tag(tag), LEN));
            continue;
        }
        role.barrier();
        let (counter, mut reaped) = (Counter::new(), 0);
        let id = me.attach_counter(&counter);
        for tag in 0..MESSAGES {
            let send = Operation::send(peer, Tag(tag), me.patterned(tag, LEN));
            Endpoint::submit(&mut me, if counted { send.counter(id) } else { send }).unwrap();
        }
        let mut reap = |me: &mut Endpoint| {
            me.poll();
            while let Some(done) = me.next_completion() {
                assert_eq!(done.result, Ok(()));
                reaped += 1;
            }
            reaped
        };
        let completed = (0..100).map(|_| reap(&mut me)).max().unwrap();
        assert!(completed < MESSAGES, "the link never filled");
        assert_eq!(counter.succeeded(), if counted { completed } else { 0 });
        role.tell(1, completed);
        role.hear::<()>(1);
        while reap(&mut me) < MESSAGES {}
    }
}
