//! Peers that die, addresses that are dead, and peers that only look it.

use std::thread;
use std::time::{Duration, Instant};

use spinwire::{
    Address, AtomicOp, Cause, Element, Error, Event, Filter, Kind, Level, Memory, OpId, Operation,
    Peer, RemoteRegion, Tag, Transport,
};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, ipv4, pattern, scale, scenario};

use super::{KEY, assert_within, cause_of_failure, each_driver, each_path, private_place};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(prompt_after_a_kill_at_any_moment).roles(3),
        scenario!(killed_target_ends_ten_thousand_writes),
        scenario!(killed_target_ends_a_vectored_get),
        scenario!(cancels_race_a_reset),
        scenario!(dead_addresses_fail_within_five_seconds)
            .namespaces()
            .unlinked()
            .only(each_driver),
        scenario!(silent_partition_fails_by_the_deadline)
            .roles(4)
            .namespaces()
            .only(|variant| variant.is_tcp() || variant == Variant::Shm),
        scenario!(stopped_or_computing_peer_is_not_down)
            .roles(4)
            .only(each_path),
        scenario!(server_may_start_late_and_restart_at_once).only(each_path),
        scenario!(dial_to_a_free_port_never_meets_itself)
            .roles(1)
            .namespaces()
            .unlinked()
            .only(each_driver),
    ]
}

/// The seed of all the data in the kill scenario, and the tag of the messages that flow.
const FLOWING: Tag = Tag(1);
const UNMATCHED: Tag = Tag(2);
const CLAIMED: Tag = Tag(3);
const BYSTANDER: Tag = Tag(4);
const BULK: usize = 2 * MIB;

fn kills() -> usize {
    scale::count(12)
}

/// Role 0 works with role 1 and role 2. Role 2 kills role 1, again and again.
fn prompt_after_a_kill_at_any_moment(role: Role) {
    let mut me = role.open(role.config());
    let region = me.patterned(FLOWING.0, BULK + 8);
    let region = me.domain().register(region, spinwire::Rights::READ_WRITE);
    let region = region.unwrap();
    let card = (me.address().to_string(), region.remote().to_bytes());
    let meet = |me: &mut Node, id| {
        role.tell(id, &card);
        let (address, region): (String, _) = me.hear(id);
        let peer = me.peer(&address.parse().unwrap()).unwrap();
        (peer, RemoteRegion::from_bytes(region))
    };
    if role.id == 0 {
        let (bystander, _) = meet(&mut me, 2);
        for round in 0..kills() {
            if round > 0 {
                role.restart(1);
            }
            let (victim, remote) = meet(&mut me, 1);
            outlive(&mut me, victim, remote, bystander);
        }
        let closing = region.deregister();
        return me.until(|_| closing.is_done());
    }
    let (survivor, remote) = meet(&mut me, 0);
    if role.id == 1 {
        me.start_send(survivor, CLAIMED, BULK);
        me.start_send(survivor, UNMATCHED, BULK);
        loop {
            let work = start_flowing_work(&mut me, survivor, remote);
            me.wait_all(work);
        }
    }
    for _ in 0..kills() {
        me.hear::<()>(0);
        let send = me.start_send(survivor, BYSTANDER, BULK);
        let receive = me.start_receive(survivor, BYSTANDER, BULK);
        let (delay, stop) = (fastrand::u64(..20_000), fastrand::bool());
        println!("killing after {delay} us; stopping first: {stop}");
        me.poll_for(Duration::from_micros(delay));
        if stop {
            role.stop(1);
            me.poll_for(Duration::from_millis(5));
        }
        role.kill(1);
        role.tell(0, ());
        me.wait_pattern(receive, BYSTANDER.0, BULK);
        me.wait_ok(send);
    }
    assert_eq!((me.next_event(), me.traffic().links), (None, 1));
}

/// Work that finishes while the peer does the same, or as much of it as is accepted.
fn start_flowing_work(me: &mut Node, peer: Peer, remote: RemoteRegion) -> Vec<OpId> {
    let (sum, word) = (AtomicOp::Sum, remote.at(BULK as u64));
    let mut work = Vec::new();
    for len in [8, 40 * KIB, BULK] {
        work.extend([
            Operation::receive(peer, FLOWING, me.poisoned(len)),
            Operation::send(peer, FLOWING, me.patterned(FLOWING.0, len)),
            Operation::put(peer, me.patterned(FLOWING.0, len), remote.at(0)),
            Operation::get(peer, me.poisoned(len), remote.at(0)),
        ]);
    }
    work.extend([
        Operation::atomic(peer, sum, Element::U64, me.poisoned(8), word),
        Operation::fence(peer),
        Operation::fetch_atomic(peer, sum, Element::U64, me.poisoned(8), word),
        Operation::flush(peer),
    ]);
    work.into_iter().map(|each| me.start(each)).collect()
}

fn outlive(me: &mut Node, victim: Peer, remote: RemoteRegion, bystander: Peer) {
    let hopeless = [
        me.start_receive(victim, Tag(99), 8),
        me.start_send(victim, Tag(98), BULK),
        me.start(Operation::send(victim, Tag(98), me.poisoned(8)).level(Level::Applied)),
    ];
    let claim = loop {
        let peek = me.start(Operation::claim(victim, CLAIMED));
        match me.wait(peek).claim {
            Some(claim) => break claim,
            None => me.poll_for(Duration::from_millis(1)),
        }
    };
    let send = me.start_send(bystander, BYSTANDER, BULK);
    let receive = me.start_receive(bystander, BYSTANDER, BULK);
    me.role.tell(2, ());
    let mut alive = true;
    let mut last_seen = Instant::now();
    while alive {
        for op in start_flowing_work(me, victim, remote) {
            let done = me.wait(op);
            match done.result {
                Ok(()) if matches!(done.kind, Kind::Receive | Kind::Get) => {
                    pattern::check(FLOWING.0, done.bytes());
                    last_seen = Instant::now();
                }
                Ok(()) => {}
                Err(Error::PeerDown(_)) => alive = false,
                Err(_) => panic!("{done:?}"),
            }
        }
    }
    for op in hopeless {
        assert!(matches!(me.wait_err(op), Error::PeerDown(_)));
    }
    let claimed = me.outcome(Operation::receive_claimed(claim, me.poisoned(BULK)));
    assert!(matches!(claimed, Err(Error::PeerDown(_))), "{claimed:?}");
    assert_within(last_seen, scale::seconds(5));
    me.hear::<()>(2);
    cause_of_failure(me, victim);
    assert!(matches!(me.wait_event(), Event::PeerDown { peer, .. } if peer == victim));
    assert_eq!(me.next_event(), None);
    me.wait_pattern(receive, BYSTANDER.0, BULK);
    me.wait_ok(send);
    me.drop_unmatched(spinwire::Filter {
        from: Some(victim),
        tag: Tag(0),
        ignore: !0,
    });
    me.forget(victim).unwrap();
}

/// Links to role 1, which serves a region until it is killed, and stops it.
fn stopped_target(role: Role, len: usize) -> (Node, Peer, RemoteRegion) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let _region = me.expose(me.patterned(1, len));
        me.until(|_| false);
    }
    let remote = me.hear_region(1);
    role.stop(1);
    (me, peer, remote)
}

fn killed_target_ends_ten_thousand_writes(role: Role) {
    let (mut me, peer, remote) = stopped_target(role, MIB);
    let put = |me: &mut Node| me.start(Operation::put(peer, me.poisoned(KIB), remote.at(0)));
    let mut writes: Vec<_> = (0..scale::count(10_000)).map(|_| put(&mut me)).collect();
    writes.push(me.start(Operation::flush(peer)));
    me.poll_for(Duration::from_millis(20));
    role.kill(1);
    let killed = Instant::now();
    for write in writes {
        assert!(matches!(me.wait_err(write), Error::PeerDown(_)));
    }
    assert_within(killed, scale::seconds(5));
}

fn killed_target_ends_a_vectored_get(role: Role) {
    const SEGMENTS: usize = 4;
    let len = scale::size(64 * MIB);
    let (mut me, peer, remote) = stopped_target(role, len);
    let mut segments = vec![vec![pattern::POISON; len / SEGMENTS]; SEGMENTS];
    let parts: Vec<_> = (segments.iter_mut())
        .map(|segment| (segment.as_mut_ptr(), segment.len()))
        .collect();
    // SAFETY: the segments outlive the get, and are left alone until it has ended.
    let memory = unsafe { Memory::from_raw_ranges(parts) };
    let get = me.start(Operation::get(peer, memory, remote.at(0)));
    role.resume(1);
    // A turn moves a bounded amount, so this stops polling in the middle.
    let started = |me: &Node| me.dump().contains("waits for data");
    while me.is_pending(get) && !(started(&me) && me.turn()) {
        me.turn();
    }
    role.kill(1);
    match me.wait(get).result {
        // A NIC needs no turns, and can finish before the kill lands.
        Ok(()) if role.variant.transport() == Transport::Verbs => {
            pattern::check(1, &segments.concat());
        }
        result => assert!(matches!(result, Err(Error::PeerDown(_))), "{result:?}"),
    }
    (segments.iter_mut()).for_each(|segment| segment.fill(pattern::POISON));
    me.poll_for(Duration::from_millis(20));
    (segments.iter()).for_each(|segment| pattern::check_poison(segment));
}

/// The ledger fails the test if any operation ends twice, or never.
fn cancels_race_a_reset(role: Role) {
    let (mut me, peer, remote) = stopped_target(role, MIB);
    let mut ops = Vec::new();
    for len in [8, 20 * KIB, 200 * KIB].repeat(scale::count(60)) {
        let level = Level::Applied;
        ops.push(me.start(Operation::send(peer, Tag(1), me.poisoned(len)).level(level)));
        ops.push(me.start(Operation::put(peer, me.poisoned(len), remote.at(0))));
        ops.push(me.start(Operation::get(peer, me.poisoned(len), remote.at(0))));
        ops.push(me.start_receive(peer, Tag(1), len));
    }
    me.poll_for(Duration::from_millis(10));
    fastrand::shuffle(&mut ops);
    for (count, &op) in ops.iter().enumerate() {
        if count == ops.len() / 3 {
            role.kill(1);
        }
        me.cancel(op);
        if count >= ops.len() / 2 {
            me.turn();
        }
    }
    for op in ops {
        let error = me.wait_err(op);
        let expected = matches!(error, Error::Cancelled(_) | Error::PeerDown(_));
        assert!(expected, "{error:?}");
    }
}

/// A closed port, a firewall, an absent neighbour and a missing route; for sends and receives.
fn dead_addresses_fail_within_five_seconds(role: Role) {
    if role.id == 1 {
        role.nft(
            "table inet t { chain c { type filter hook input priority 0; tcp dport 2-3 drop; }; }",
        );
        return role.barrier();
    }
    role.barrier();
    role.shell("ip route add unreachable 10.9.0.0/16");
    let mut me = role.open(role.config().key(KEY));
    let (absent, unrouted) = ([10, 0, 0, 77].into(), [10, 9, 0, 1].into());
    let (start, mut ops) = (Instant::now(), Vec::new());
    for (ip, port, cause) in [
        (ipv4(1), 4, Cause::Refused),
        (ipv4(1), 2, Cause::Unreachable),
        (absent, 2, Cause::Unreachable),
        (unrouted, 2, Cause::Unreachable),
    ] {
        let [first, second] = [port, port + 1].map(|port| {
            let place = std::net::SocketAddr::new(ip, port);
            me.peer(&place.into()).unwrap()
        });
        ops.push((me.start_send(first, Tag(1), 8), cause));
        ops.push((me.start_receive(second, Tag(1), 8), cause));
    }
    for (op, cause) in ops {
        assert_eq!(me.wait_err(op), Error::PeerDown(cause));
        assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
    }
    assert_within(start, scale::seconds(5));
}

/// The router drops everything while one link is idle, one has data in flight, and one has a full
/// window. Keepalive, retransmission and window probes each watch one of these.
fn silent_partition_fails_by_the_deadline(role: Role) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (mut me, peers) = role.mesh(role.config().peer_timeout(TIMEOUT));
    if role.id != 0 {
        me.greet(peers[0], false);
        role.tell(0, ());
        me.hear::<()>(0);
        let Event::PeerDown { peer, cause, .. } = me.wait_event() else {
            panic!("a silent peer said goodbye");
        };
        assert_eq!((peer, cause), (peers[0], Cause::Silent));
        me.barrier();
        me.drop_unmatched(Filter {
            from: Some(peers[0]),
            tag: Tag(1),
            ignore: 0,
        });
        me.forget(peers[0]).unwrap();
        me.barrier();
        return me.receive_after_a_reset(Tag(2), MIB);
    }
    for id in role.others() {
        me.greet(peers[id], true);
        me.hear::<()>(id);
    }
    role.stop(3);
    while me.inject(peers[3], Tag(1), &[0; 8 * KIB]).is_ok() && me.pending() == 0 {
        if !me.turn() && me.stats().in_use.copies > 0 {
            break;
        }
    }
    me.poll_for(Duration::from_millis(100));
    role.nft_on_router(
        "table inet cut { chain c { type filter hook forward priority 0; drop; }; }",
    );
    let cut = Instant::now();
    me.inject(peers[2], Tag(1), &[0; 8]).unwrap();
    let receives = [1, 2, 3].map(|id| me.start_receive(peers[id], Tag(9), 8));
    for receive in receives {
        assert_eq!(me.wait_err(receive), Error::PeerDown(Cause::Silent));
    }
    assert_within(cut, TIMEOUT + scale::millis(1500));
    while let Some(inject) = me.next_completion() {
        assert_eq!(inject.result, Err(Error::PeerDown(Cause::Silent)));
    }
    role.resume(3);
    role.others().for_each(|id| role.tell(id, ()));
    me.barrier();
    role.shell_on_router("nft delete table inet cut");
    me.barrier();
    (role.others()).for_each(|id| me.send_pattern(peers[id], Tag(2), MIB));
}

/// For longer than every time limit, role 1 is stopped with its link full, role 2 computes before
/// it has answered a dial, and role 3 computes in the middle of its own dial.
fn stopped_or_computing_peer_is_not_down(role: Role) {
    const ABSENCE: Duration = Duration::from_millis(5500);
    const MESSAGES: u64 = 1000;
    let config = role.config().peer_timeout(Duration::from_secs(2));
    let (mut me, peers) = role.mesh(config.connect_timeout(Duration::from_secs(2)));
    let messages = (0..scale::count(MESSAGES as usize) as u64).map(Tag);
    match role.id {
        0 => {
            me.greet(peers[1], true);
            role.stop(1);
            let mut sends: Vec<_> =
                (messages.map(|tag| me.start_send(peers[1], tag, 8 * KIB))).collect();
            sends.push(me.start_send(peers[2], Tag(1), MIB));
            me.poll_for(ABSENCE);
            role.resume(1);
            me.receive_pattern(None, Tag(1), MIB);
            me.wait_all(sends);
        }
        1 => {
            me.greet(peers[0], false);
            messages.for_each(|tag| me.receive_pattern(peers[0], tag, 8 * KIB));
        }
        2 => {
            thread::sleep(ABSENCE);
            me.receive_pattern(peers[0], Tag(1), MIB);
        }
        _ => {
            let send = me.start_send(peers[0], Tag(1), MIB);
            thread::sleep(ABSENCE);
            me.wait_ok(send);
        }
    }
    me.barrier();
    assert_eq!(me.next_event(), None);
}

/// A refused dial spoils nothing, and a killed server's port is free for its successor.
fn server_may_start_late_and_restart_at_once(role: Role) {
    let config = role.config().key(KEY);
    if role.id == 1 {
        let mut me = role.open(config.clone().listen(role.hear(0)));
        role.tell(0, ());
        me.receive_pattern(None, Tag(role.life as u64), MIB);
        role.tell(0, ());
        me.until(|_| false);
    }
    let (mut me, place) = (role.open(config.clone()), private_place());
    let server = me.peer(&Address::from(place)).unwrap();
    assert_eq!(cause_of_failure(&mut me, server), Cause::Refused);
    assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
    for life in 0..scale::count(8) {
        if life > 0 {
            role.restart(1);
        }
        role.tell(1, place);
        me.hear::<()>(1);
        me.send_pattern(server, Tag(life as u64), MIB);
        me.hear::<()>(1);
        role.kill(1);
        // No process starts as quickly as this.
        drop(role.open(config.clone().listen(place)).into_endpoint());
        assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
    }
}

/// When the kernel gives a dial the very port that it calls, TCP connects the socket to itself.
fn dial_to_a_free_port_never_meets_itself(role: Role) {
    let mut me = role.open(role.config().key(KEY));
    role.shell("echo 7000 7000 >/proc/sys/net/ipv4/ip_local_port_range");
    let server = me.peer(&"127.0.0.1:7000".parse().unwrap()).unwrap();
    assert_eq!(cause_of_failure(&mut me, server), Cause::Refused);
}
