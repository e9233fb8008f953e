//! Networks as they are: NAT, wrong addresses, link-local IPv6, loss, and everyone dialling at once.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{Address, Driver, Endpoint, Tag};
use spinwire_tests::{KIB, Role, Scenario, Variant, ipv4, pattern, scale, scenario};

use super::descriptors::allow_descriptors;
use super::{KEY, assert_within, cause_of_failure, each_driver, each_path, use_every_operation};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(nat_with_one_forwarded_port).namespaces(),
        scenario!(first_addresses_lead_astray)
            .roles(3)
            .namespaces()
            .only(each_path),
        scenario!(link_local_ipv6).namespaces().only(each_driver),
        scenario!(packet_loss).namespaces().only(Variant::is_tcp),
        scenario!(sixteen_peers_dial_each_other_at_once)
            .roles(16)
            .only(each_path),
        scenario!(two_thousand_dials_meet_a_small_backlog)
            .namespaces()
            .only(each_driver),
        scenario!(dials_that_connect_while_their_caller_computes)
            .namespaces()
            .only(each_driver),
    ]
}

/// Role 1 is reached only through one port of the router, and role 0 not at all.
fn nat_with_one_forwarded_port(role: Role) {
    const OUTSIDE: [u8; 4] = [10, 0, 0, 1];
    if role.id == 0 {
        role.nft_on_router(
            "table inet nat {
                chain in { type nat hook prerouting priority -100; tcp dport 9000 dnat ip to 10.0.1.2:7000; }
                chain out { type nat hook postrouting priority 100; masquerade random; }
                chain through { type filter hook forward priority 0; ct status dnat accept; drop; }
            }",
        );
    }
    let config = match role.id {
        0 => role.config(),
        _ => (role.config().ports(7000..=7000))
            .advertise([OUTSIDE.into()])
            .advertise_port(9000),
    };
    let (mut me, peer) = role.linked_pair(config);
    use_every_operation(&mut me, peer);
    assert_eq!(me.traffic().dials, u64::from(role.id == 0));
}

/// Role 1's address lists a black hole, a mute listener, the caller itself and another endpoint
/// before its real place.
fn first_addresses_lead_astray(role: Role) {
    let config = role.config().ports(7000..=7000).key(KEY);
    let (hole, mute) = (IpAddr::from([10, 0, 0, 77]), IpAddr::from([10, 0, 2, 3]));
    if role.id == 2 {
        role.shell(&format!("ip address add {mute}/24 dev eth0"));
        let _mute = TcpListener::bind((mute, 7000)).unwrap();
        let mut decoy = role.open(config.bind(ipv4(2)));
        decoy.barrier();
        decoy.barrier();
        return assert_eq!(decoy.peers().count(), 0);
    }
    let mut me = role.open(config.advertise([hole, mute, ipv4(0), ipv4(2), ipv4(1)]));
    role.barrier();
    let peer = if role.id == 0 {
        let (address, start) = (role.hear_address(1), Instant::now());
        let peer = me.peer(&address).unwrap();
        me.greet(peer, true);
        assert_within(start, scale::seconds(3));
        assert_eq!(me.traffic().dials, 5);
        peer
    } else {
        role.tell_address(0, me.address());
        me.until(|me| me.peers().count() == 1);
        let peer = me.peers().next().unwrap();
        me.greet(peer, false);
        peer
    };
    use_every_operation(&mut me, peer);
    me.barrier();
}

/// With a zone it works, by name or by number. A token cannot carry one, and fails promptly.
fn link_local_ipv6(role: Role) {
    role.shell(&format!(
        "ip address flush dev eth0; ip address add fe80::{}/64 dev eth0 nodad",
        role.id + 1
    ));
    let (mut me, unreachable) =
        role.pair(role.config().key(KEY).ports(7000 + role.id as u16..=7001));
    if role.id == 1 {
        return (0..2).for_each(|_| me.receive_pattern(None, Tag(1), 100 * KIB));
    }
    role.shell_on_router(
        "ip link add bridge type bridge mcast_snooping 0
         ip link set to0 master bridge; ip link set to1 master bridge; ip link set bridge up",
    );
    let start = Instant::now();
    cause_of_failure(&mut me, unreachable);
    let zoneless = me.peer(&"[fe80::2]:7001".parse().unwrap()).unwrap();
    cause_of_failure(&mut me, zoneless);
    assert_within(start, scale::seconds(1));
    let index = role.shell("ip -o link show eth0 | cut -d: -f1");
    for zone in ["eth0", index.trim()] {
        let mut caller = role.open(role.config().key(KEY));
        let address: Address = format!("[fe80::2%{zone}]:7001").parse().unwrap();
        let peer = caller.peer(&address).unwrap();
        caller.send_pattern(peer, Tag(1), 100 * KIB);
    }
}

fn packet_loss(role: Role) {
    // Otherwise the router sees, and drops, dozens of packets as one.
    role.shell("ip link set eth0 gso_max_segs 1");
    if role.id == 0 {
        role.nft_on_router(
            "table inet lossy { chain c {
                type filter hook forward priority 0; meta l4proto tcp numgen random mod 100 < 2 counter drop;
            }; }",
        );
    }
    role.barrier();
    let (mut me, peer) = role.linked_pair(role.config());
    use_every_operation(&mut me, peer);
    assert_eq!((me.next_event(), me.traffic().links), (None, 1));
    role.shell_on_router("nft list table inet lossy | grep -q 'packets [1-9][0-9]'");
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

/// The kernel drops the calls that do not fit in the backlog, and retries them all in step.
fn two_thousand_dials_meet_a_small_backlog(role: Role) {
    let callers = scale::count(2000);
    allow_descriptors(4 * callers);
    if role.id == 0 {
        role.shell("echo 16 >/proc/sys/net/core/somaxconn");
        let mut me = role.open(role.config());
        role.tell_address(1, me.address());
        role.barrier();
        (0..callers).for_each(|caller| me.receive_pattern(None, Tag(caller as u64), 8));
        role.tell(1, ());
        let overflows = role.shell("nstat -asz TcpExtListenOverflows | awk 'NR == 2 { print $2 }'");
        return assert!(overflows.trim().parse::<usize>().unwrap() > 0);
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
