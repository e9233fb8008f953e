//! The twelve promises, each under its own name. docs/promises.md states them.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{
    Address, AtomicOp, Counter, Element, Error, Event, Level, Operation, RemoteRegion, Tag,
    Transport,
};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Role, Scenario, scale, scenario};

use crate::{cancelling, firewalls, transfers};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(once),
        scenario!(released),
        scenario!(ordered),
        scenario!(no_connect),
        scenario!(peek),
        scenario!(cancel),
        scenario!(delivered),
        scenario!(whole),
        scenario!(bounded),
        scenario!(prompt).roles(3),
        scenario!(closed),
        scenario!(private),
    ]
}

/// Success, refusal, cancel, deadline and the peer's death all compete for the same operations.
fn once(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let _region = me.expose(me.patterned(1, MIB));
        loop {
            me.outcome(Operation::receive(None, Tag(1), me.buffer(MIB).unwrap()))
                .ok();
        }
    }
    let (remote, counter) = (me.hear_region(1), Counter::new());
    let counted = me.attach_counter(&counter);
    let (mut random, mut ops) = (fastrand::Rng::with_seed(1), Vec::new());
    let rounds = scale::count(600).max(40);
    for round in 0..rounds {
        let buffer = me
            .buffer([8, 4000, 32_000, 600_000][random.usize(..4)])
            .unwrap();
        let operation = match round % 6 {
            0 => Operation::send(peer, Tag(1), buffer).level(Level::Applied),
            1 => Operation::put(peer, buffer, remote.at(0)),
            2 => Operation::get(peer, buffer, remote.at(0)),
            3 => Operation::get(peer, buffer, remote.at(MIB as u64)),
            4 => Operation::receive(peer, Tag(2), buffer),
            _ => Operation::flush(peer),
        };
        let operation = operation.counter(counted).context(round as u64);
        ops.push(match random.u8(..8) {
            0 => me.start(operation.deadline(Instant::now())),
            _ => me.start(operation),
        });
        if random.u8(..4) == 0 {
            me.cancel(ops[random.usize(..ops.len())]);
        }
        if round == rounds / 2 {
            me.run(Operation::get(peer, me.poisoned(8), remote.at(0)));
        }
        me.turn();
    }
    role.kill(1);
    let mut succeeded = 0;
    for (round, &op) in ops.iter().enumerate() {
        let done = me.wait(op);
        assert_eq!(
            (done.context, done.buffer.is_some()),
            (round as u64, round % 6 != 5)
        );
        assert!(!me.cancel(op), "an ended operation was cancelled");
        succeeded += u64::from(done.result.is_ok());
    }
    assert!(0 < succeeded && succeeded < rounds as u64);
    assert_eq!(
        (counter.succeeded(), counter.failed()),
        (succeeded, rounds as u64 - succeeded)
    );
}

/// Memory is poisoned the moment that it is handed back, while the peer lags behind.
fn released(role: Role) {
    const LENGTHS: [usize; 5] = [8, 10_000, 70_000, 300_000, 3 * MIB];
    let (mut me, peer) = role.linked_pair(role.config());
    let mut returned = Vec::new();
    for len in LENGTHS {
        if role.id == 0 {
            let remote = me.hear_region(1);
            let send = Operation::send(peer, Tag(1), me.patterned(1, len));
            let put = Operation::put(peer, me.patterned(2, len), remote.at(0));
            for operation in [send, put.level(Level::Reusable)] {
                let mut buffer = me.run(operation).buffer.unwrap();
                buffer.fill(POISON);
                returned.push(buffer);
            }
            me.run(Operation::flush(peer));
            me.barrier();
            me.barrier();
            let late = me.outcome(Operation::put(peer, me.patterned(3, len), remote.at(0)));
            assert_eq!(late, Err(Error::RegionClosed));
            assert_eq!(me.outcome(Operation::flush(peer)), late);
        } else {
            let region = me.expose(me.poisoned(len));
            let receive = me.start_receive(peer, Tag(1), len);
            while me.is_pending(receive) {
                me.turn();
                thread::sleep(Duration::from_micros(200));
            }
            let received = me.wait_pattern(receive, 1, len).buffer.unwrap();
            me.barrier();
            let written = me.deregister(region);
            pattern::check(2, &written);
            returned.extend([received, written]);
            returned
                .iter_mut()
                .rev()
                .take(2)
                .for_each(|buffer| buffer.fill(POISON));
            me.barrier();
        }
    }
    me.barrier();
    returned
        .iter()
        .for_each(|buffer| pattern::check_poison(buffer));
}

/// More messages under one tag than a 16-bit sequence number could count, of every protocol.
fn ordered(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let (mut random, mut window) = (fastrand::Rng::with_seed(2), VecDeque::new());
    let count = scale::count(70_000) as u64;
    for number in 0..count {
        let len = match random.u8(..) {
            0 => random.usize(..200 * KIB),
            _ => random.usize(..100),
        };
        let operation = match role.id {
            0 => Operation::send(peer, Tag(1), me.patterned(number, len)).data(number),
            _ => Operation::receive(peer, Tag(1), me.buffer(len).unwrap()),
        };
        window.push_back((me.start(operation), number, len));
        // Windows of unlike sizes, so that some messages find their receive and some wait for it.
        if window.len() == [700, 300][role.id] || number + 1 == count {
            for (op, number, len) in window.drain(..) {
                let done = me.wait_pattern(op, number, len);
                assert!(role.id == 0 || done.data == Some(number), "{done:?}");
            }
        }
    }
    if role.id == 1 {
        let _region = me.expose(me.copy_of(&[0; 8]));
        return me.barrier();
    }
    let word = me.hear_region(1).at(0);
    let swaps = Vec::from_iter((1..=scale::count(1000) as u64).map(|value| {
        let new = me.copy_of(&value.to_le_bytes());
        me.start(Operation::fetch_atomic(
            peer,
            AtomicOp::Swap,
            Element::U64,
            new,
            word,
        ))
    }));
    for (old, op) in (0u64..).zip(swaps) {
        assert_eq!(me.wait_ok(op).bytes(), old.to_le_bytes());
    }
    me.barrier();
}

fn no_connect(role: Role) {
    firewalls::every_scope_on_loopback(role);
}

fn peek(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let len = scale::size(8 * MIB);
    if role.id == 0 {
        me.barrier();
        let first = me.start(Operation::send(peer, Tag(5), me.patterned(1, len)).data(77));
        let second = me.start(Operation::send(peer, Tag(5), me.patterned(2, 100)));
        return me.wait_all([first, second]);
    }
    let miss = me
        .submit(Operation::peek(None, Tag(5)))
        .expect("a miss is not a rejection");
    assert_eq!(me.wait_err(miss), Error::NoMessage);
    assert_eq!(
        me.stats().in_use.operations,
        0,
        "a miss left something posted"
    );
    role.barrier();
    // Nothing but peeks drives the endpoint here, through the handshake too.
    let found = loop {
        me.submit(Operation::peek(None, Tag(0)).ignore(!0)).unwrap();
        let done = me.next_completion().expect("a peek's outcome");
        match done.result {
            Err(Error::NoMessage) => thread::sleep(Duration::from_micros(100)),
            _ => break done,
        }
    };
    assert_eq!(
        (found.result, found.peer, found.tag),
        (Ok(()), Some(peer), Tag(5))
    );
    assert_eq!(
        (found.message_len, found.data, found.claim),
        (len, Some(77), None)
    );

    let claim = me.run(Operation::claim(peer, Tag(5))).claim.unwrap();
    let wildcard = me.start(Operation::receive(None, Tag(0), me.poisoned(100)).ignore(!0));
    me.wait_pattern(wildcard, 2, 100);
    assert_eq!(
        me.outcome(Operation::peek(peer, Tag(5))),
        Err(Error::NoMessage)
    );
    let claimed = me.start(Operation::receive_claimed(claim, me.poisoned(len)));
    let done = me.wait_pattern(claimed, 1, len);
    assert_eq!(
        (done.peer, done.tag, done.data),
        (Some(peer), Tag(5), Some(77))
    );
    assert_eq!(
        me.outcome(Operation::discard(claim)),
        Err(Error::StaleHandle)
    );
}

fn cancel(role: Role) {
    cancelling::on_the_wire(role, cancelling::Means::Cancel, scale::size(256 * MIB));
}

fn delivered(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let region = me.expose(me.poisoned(8));
        me.hear::<()>(0);
        let mut seen = [0; 8];
        region.read(0, &mut seen).unwrap();
        pattern::check(1, &seen);
        role.tell(0, ());
        return me.barrier();
    }
    let place = me.hear_region(1).at(0);
    role.stop(1);
    me.run(Operation::put(peer, me.patterned(1, 8), place).level(Level::Reusable));
    let flush = me.start(Operation::flush(peer));
    me.poll_for(scale::millis(100));
    // A NIC can apply a write for a process that is stopped.
    assert!(me.is_pending(flush) || role.variant.transport() == Transport::Verbs);
    role.resume(1);
    me.wait_ok(flush);
    role.tell(1, ());
    me.hear::<()>(1);

    role.stop(1);
    let add = Operation::atomic(peer, AtomicOp::Sum, Element::U64, me.patterned(2, 8), place);
    me.run(add.level(Level::Reusable));
    let flush = me.start(Operation::flush(peer));
    me.poll_for(scale::millis(20));
    role.kill(1);
    assert!(matches!(me.wait_err(flush), Error::PeerDown(_)));
}

fn whole(role: Role) {
    for period in [0, 1, 2, 5] {
        spinwire_tests::fail_direct_transfers(period);
        let (mut me, peer) = role.linked_pair(role.config());
        transfers::every_way(
            &mut me,
            peer,
            &transfers::around([64 * KIB, MIB, 3 * MIB / 2]),
        );
        let fallbacks = me.traffic().direct_fallbacks;
        role.tell(role.other(), fallbacks);
        let fallbacks = fallbacks + me.hear::<u64>(role.other());
        if role.variant.is_direct() && period != 1 {
            assert_eq!(fallbacks > 0, period > 0, "failing one in {period}");
        }
    }
}

fn bounded(role: Role) {
    const BYTES: usize = 16 * KIB;
    const HEADERS: usize = 200;
    let config = role
        .config()
        .unexpected_bytes(BYTES)
        .unexpected_headers(HEADERS as u32);
    let (mut me, peer) = role.linked_pair(config);
    if role.id == 1 {
        let _region = me.expose(me.patterned(1, MIB));
        me.receive_pattern(peer, Tag(u64::MAX), KIB);
        assert_eq!(me.stats().in_use.unexpected_messages, HEADERS / 2);
        role.tell(0, ());
        let sent: usize = me.hear(0);
        let held = me.stats().in_use;
        assert!(
            held.unexpected_messages <= HEADERS && held.unexpected_bytes <= 2 * BYTES,
            "{held:?}"
        );
        for number in 0..=sent as u64 {
            let next = me.start(Operation::receive(peer, Tag(0), me.poisoned(KIB)).ignore(!0));
            me.wait_pattern(next, number, KIB);
        }
        return;
    }
    let remote = me.hear_region(1);
    let mut sends =
        Vec::from_iter((0..HEADERS as u64 / 2).map(|tag| me.start_send(peer, Tag(tag), KIB)));
    me.send_pattern(peer, Tag(u64::MAX), KIB);
    me.hear::<()>(1);
    let refused = loop {
        let tag = sends.len() as u64;
        match me.submit(Operation::send(peer, Tag(tag), me.patterned(tag, KIB))) {
            Ok(op) => sends.push(op),
            Err(refused) => break refused,
        }
        assert!(sends.len() <= HEADERS, "the cap on headers does not hold");
    };
    assert_eq!(
        (refused.error, me.traffic().credit_stalls),
        (Error::QueueFull, 1)
    );
    let get = me.start(Operation::get(peer, me.poisoned(MIB), remote.at(0)));
    me.wait_pattern(get, 1, MIB);
    me.run(Operation::put(peer, me.patterned(1, 8), remote.at(0)));
    role.tell(1, sends.len());
    sends.push(me.start(refused.operation));
    me.wait_all(sends);
}

fn prompt(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    if role.id != 0 {
        let _region = me.expose(me.patterned(1, MIB));
        me.greet(peers[0], false);
        me.receive_pattern(peers[0], Tag(1), MIB);
        return assert_eq!(me.next_event(), None);
    }
    let (victim, word) = (peers[1], me.hear_region(1).at(0));
    me.greet(victim, true);
    me.greet(peers[2], true);
    role.stop(1);
    let doomed = [
        Operation::send(victim, Tag(2), me.poisoned(MIB)),
        Operation::send(victim, Tag(2), me.poisoned(8)).level(Level::Applied),
        Operation::receive(victim, Tag(2), me.poisoned(8)),
        Operation::fetch_atomic(victim, AtomicOp::Sum, Element::U8, me.poisoned(8), word),
        Operation::fence(victim),
        Operation::put(victim, me.poisoned(MIB), word),
        Operation::get(victim, me.poisoned(MIB), word),
        Operation::flush(victim),
    ];
    let doomed = doomed.map(|operation| me.start(operation));
    me.poll_for(scale::millis(50));
    assert_eq!(
        (me.pending(), me.next_event()),
        (doomed.len(), None),
        "silence is not death"
    );

    let bystander = me.start_send(peers[2], Tag(1), MIB);
    role.kill(1);
    let killed = Instant::now();
    for op in doomed {
        assert!(matches!(me.wait_err(op), Error::PeerDown(_)));
    }
    let again = me.outcome(Operation::send(victim, Tag(2), me.poisoned(8)));
    assert!(matches!(again, Err(Error::PeerDown(_))), "{again:?}");
    assert!(killed.elapsed() < scale::seconds(5));
    assert!(matches!(me.next_event(), Some(Event::PeerDown { peer, .. }) if peer == victim));
    assert_eq!(me.next_event(), None);
    me.wait_ok(bystander);
}

fn closed(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let small = 0..scale::count(2000) as u64;
    if role.id == 1 {
        me.receive_pattern(None, Tag(u64::MAX), MIB);
        assert_eq!(me.wait_goodbye(), peer);
        role.hear::<()>(0);
        small.for_each(|tag| me.receive_pattern(peer, Tag(tag), 200));
        let late = me.outcome(Operation::send(peer, Tag(1), me.poisoned(8)));
        return assert_eq!((late, me.next_event()), (Err(Error::PeerClosed), None));
    }
    let unmatched = [
        me.start_receive(None, Tag(1), 8),
        me.start_send(peer, Tag(1 << 40), MIB),
    ];
    small.for_each(|tag| {
        me.inject(peer, Tag(tag), &pattern::bytes(tag, 200))
            .unwrap()
    });
    me.inject(peer, Tag(u64::MAX), &pattern::bytes(u64::MAX, MIB))
        .unwrap();
    assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
    for op in unmatched {
        assert!(!me.is_pending(op));
        assert_eq!(me.wait_err(op), Error::Closed);
    }
    assert_eq!(me.inject(peer, Tag(1), b"late"), Err(Error::Closed));
    drop(me.into_endpoint());
    role.tell(1, ());
}

fn private(role: Role) {
    if role.id == 1 {
        let mut me = role.open(role.config().key("the right key"));
        role.tell_address(0, me.address());
        let region = me.expose(me.poisoned(64));
        me.barrier();
        assert_eq!((me.traffic().links, me.traffic().messages_received), (0, 0));
        me.barrier();
        (0..2).for_each(|_| me.receive_pattern(None, Tag(1), 8));
        me.barrier();
        return pattern::check_poison(&me.deregister(region));
    }
    let token = role.hear_address(1);
    let named = Address::from(token.sockets()[0]);
    let mut forged = token.to_bytes();
    forged[16] ^= 1;
    let forged = Address::from_bytes(&forged).unwrap();
    assert_eq!(
        forged.sockets(),
        token.sockets(),
        "the change must lie in the token"
    );
    let keyless = || role.config();
    for (config, address) in [
        (keyless(), &forged),
        (keyless(), &named),
        (keyless().key("another"), &named),
    ] {
        let mut me = role.open(config);
        let peer = me.peer(address).unwrap();
        let outcome = me.outcome(Operation::send(peer, Tag(1), me.poisoned(8)));
        assert!(matches!(outcome, Err(Error::PeerDown(_))), "{outcome:?}");
    }
    role.barrier();
    role.barrier();
    let region = RemoteRegion::from_bytes(role.hear(1));
    let guess = RemoteRegion::from_key(region.key() ^ 1);
    for (config, address) in [
        (keyless(), &token),
        (keyless().key("the right key"), &named),
    ] {
        let mut me = role.open(config);
        let peer = me.peer(address).unwrap();
        me.send_pattern(peer, Tag(1), 8);
        for (place, refusal) in [
            (guess.at(0), Error::BadKey),
            (region.at(60), Error::OutOfBounds),
        ] {
            assert_eq!(
                me.outcome(Operation::put(peer, me.patterned(1, 8), place)),
                Err(refusal)
            );
        }
    }
    role.barrier();
}
