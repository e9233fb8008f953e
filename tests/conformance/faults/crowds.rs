//! Everyone dialling at once, and what a full backlog does to them.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use spinwire::{Cause, Driver, Endpoint, Tag};
use spinwire_tests::{KIB, Role, Scenario, ipv4, pattern, scale, scenario};

use super::descriptors::allow_descriptors;
use super::{KEY, assert_within, cause_of_failure, each_driver, each_path, use_every_operation};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(sixteen_peers_dial_each_other_at_once)
            .roles(16)
            .only(each_path),
        scenario!(two_thousand_dials_meet_a_small_backlog)
            .namespaces()
            .only(each_driver),
        scenario!(two_thousand_dials_are_short_of_descriptors)
            .namespaces()
            .only(each_driver),
        scenario!(dials_that_connect_while_their_caller_computes)
            .namespaces()
            .only(each_driver),
        scenario!(calls_are_dropped_after_their_answer)
            .namespaces()
            .only(each_driver),
        scenario!(every_call_is_dropped_after_its_answer)
            .namespaces()
            .unlinked()
            .only(each_driver),
        scenario!(a_call_in_the_backlog_keeps_its_place)
            .namespaces()
            .only(each_driver),
    ]
}

fn sixteen_peers_dial_each_other_at_once(role: Role) {
    const LENGTHS: [usize; 3] = [8, 40 * KIB, 9];
    // One round, of 120 links, is all that an emulated guest has time for.
    for _ in 0..scale::count(64) / 4 {
        let (mut me, peers) = role.mesh(role.config());
        role.barrier();
        for len in LENGTHS {
            (role.others()).for_each(|id| _ = me.start_send(peers[id], Tag(role.id as u64), len));
        }
        for len in LENGTHS {
            (role.others()).for_each(|id| me.receive_pattern(peers[id], Tag(id as u64), len));
        }
        me.barrier();
        assert_eq!((me.next_event(), me.traffic().links), (None, 15));
        let me = me.into_endpoint();
        role.barrier();
        drop(me);
    }
}

/// Polls many endpoints in turn until `done`.
fn poll_all(endpoints: &mut [Endpoint], mut done: impl FnMut() -> bool) {
    while !done() {
        for endpoint in &mut *endpoints {
            endpoint.poll();
            let failure = endpoint.next_completion();
            assert!(failure.is_none(), "{failure:?}");
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// So that the server cannot empty its backlog while the callers fill it.
fn share_one_core(role: Role) {
    let mut cores = CpuSet::new();
    if role.id == 0 {
        let core = sched_getcpu();
        role.tell(1, core);
        cores.set(core);
    } else {
        cores.set(role.hear(0));
    }
    sched_setaffinity(None, &cores).unwrap();
}

/// The kernel drops the calls that do not fit in the backlog, and retries them all in step.
fn two_thousand_dials_meet_a_small_backlog(role: Role) {
    // Three for an endpoint, and one for each of the server's two addresses.
    crowd_a_small_backlog(role, 5);
}

/// At first no call can be made anew, so the kernel's retries arrive together. It answers most of
/// them, and then drops them.
fn two_thousand_dials_are_short_of_descriptors(role: Role) {
    crowd_a_small_backlog(role, 4);
}

fn crowd_a_small_backlog(role: Role, descriptors_each: usize) {
    let callers = scale::count(2000);
    allow_descriptors(descriptors_each * callers);
    share_one_core(role);
    if role.id == 0 {
        role.shell("echo 16 >/proc/sys/net/core/somaxconn");
        let mut me = role.open(role.config());
        role.tell_address(1, me.address());
        role.barrier();
        (0..callers).for_each(|caller| me.receive_pattern(None, Tag(caller as u64), 8));
        role.tell(1, ());
        return assert!(kernel_count(role, "TcpExtListenOverflows") > 0);
    }
    let server = role.hear_address(0);
    // On a crowded machine the server may not run for much of the default timeout.
    let config = role.config().connect_timeout(scale::seconds(15));
    let open = |_| Endpoint::open(config.clone().driver(Driver::Epoll)).unwrap();
    let mut endpoints: Vec<_> = (0..callers).map(open).collect();
    for (caller, endpoint) in (0..).zip(&mut endpoints) {
        let peer = endpoint.peer(&server).unwrap();
        (endpoint.inject(peer, Tag(caller), &pattern::bytes(caller, 8))).unwrap();
    }
    role.barrier();
    poll_all(&mut endpoints, || role.try_hear::<()>(0).is_some());
}

/// More dials connect than one turn hears of, and the first turn comes after their deadline.
fn dials_that_connect_while_their_caller_computes(role: Role) {
    const TIMEOUT: Duration = Duration::from_millis(500);
    let servers = scale::count(1200) as u16;
    allow_descriptors(5 * usize::from(servers));
    let config = role.config().key(KEY).connect_timeout(TIMEOUT);
    let places = (0..servers).map(|server| SocketAddr::new(ipv4(1), 7000 + server));
    if role.id == 1 {
        let open = |place| Endpoint::open(config.clone().driver(Driver::Epoll).listen(place));
        let mut endpoints: Vec<_> = places.map(open).map(Result::unwrap).collect();
        role.barrier();
        poll_all(&mut endpoints, || role.try_hear::<()>(0).is_some());
        return role.kill(1);
    }
    let mut me = role.open(config);
    role.barrier();
    // Until the next hop is known, the kernel holds only a few packets for it.
    let closed = me.peer(&SocketAddr::new(ipv4(1), 1).into()).unwrap();
    cause_of_failure(&mut me, closed);
    let sends = places.map(|place| {
        let peer = me.peer(&place.into()).unwrap();
        me.start_send(peer, Tag(1), 8)
    });
    let sends: Vec<_> = sends.collect();
    thread::sleep(2 * TIMEOUT);
    me.wait_all(sends);
    role.tell(1, ());
}

/// Has the router act as a backlog that fills at the wrong moment: of the first `calls`
/// connections, the opening packet gets through, and nothing that the caller sends after it.
fn drop_after_the_answer(role: Role, calls: u32) {
    role.nft_on_router(&format!(
        "table inet backlog {{ chain c {{
            type filter hook forward priority 0;
            meta l4proto tcp ct mark 0 ct mark set numgen inc mod 1000000 offset 1;
            ct mark 1-{calls} ct direction original tcp flags & syn == 0 counter drop;
        }}; }}"
    ));
}

fn calls_are_dropped_after_their_answer(role: Role) {
    if role.id == 0 {
        drop_after_the_answer(role, 2);
    }
    role.barrier();
    let (mut me, peer) = role.linked_pair(role.config().bind(ipv4(role.id)));
    use_every_operation(&mut me, peer);
    assert_eq!((me.next_event(), me.traffic().links), (None, 1));
    role.shell_on_router("nft list table inet backlog | grep -q 'packets [1-9]'");
}

/// Each new call is answered, which must not start the time limit again.
fn every_call_is_dropped_after_its_answer(role: Role) {
    let config = (role.config().bind(ipv4(role.id)))
        .connect_timeout(scale::seconds(2))
        .peer_timeout(scale::seconds(40));
    let (mut me, peer) = role.pair(config);
    if role.id == 0 {
        drop_after_the_answer(role, 1_000_000);
        let start = Instant::now();
        assert_eq!(cause_of_failure(&mut me, peer), Cause::Unreachable);
        assert_within(start, scale::seconds(6));
    }
    me.barrier();
}

/// The kernel has taken the hello, and only the endpoint is slow to accept it.
fn a_call_in_the_backlog_keeps_its_place(role: Role) {
    let timeout = scale::millis(500);
    let (mut me, peer) = role.pair(role.config().bind(ipv4(role.id)).connect_timeout(timeout));
    if role.id == 1 {
        role.hear::<()>(0);
        me.receive_pattern(None, Tag(1), 8);
        return assert_eq!(kernel_count(role, "TcpPassiveOpens"), 1);
    }
    let send = me.start_send(peer, Tag(1), 8);
    me.poll_for(3 * timeout);
    assert!(me.is_pending(send));
    role.tell(1, ());
    me.wait_ok(send);
}

/// One of the counters of this role's network namespace.
fn kernel_count(role: Role, name: &str) -> usize {
    let count = role.shell(&format!("nstat -asz {name} | awk 'NR == 2 {{ print $2 }}'"));
    count.trim().parse().unwrap()
}
