//! Which ports a link takes, how its packets are marked, and what happens where none works.

use std::time::{Duration, Instant};

use spinwire::{Cause, Config, Endpoint, Error, Operation, Tag, Transport};
use spinwire_tests::{MIB, Node, Role, Scenario, scale, scenario};

use super::stand_in::{calls, plug_in};

/// They all need the stand-in.
pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_path_that_fails_either_way_gives_way_to_tcp),
        scenario!(a_path_that_fails_is_told_once_and_remembered),
        scenario!(with_no_other_transport_a_failed_path_fails_the_dial).unlinked(),
        scenario!(the_fastest_ports_that_meet_are_chosen),
        scenario!(packets_follow_the_port_or_the_settings),
        scenario!(a_lost_packet_is_sent_again_within_milliseconds),
        scenario!(no_poll_waits_for_a_neighbours_address),
        scenario!(a_dial_within_the_host_makes_no_queue_pair),
    ]
}

const BOTH: [Transport; 2] = [Transport::Verbs, Transport::Tcp];
const WARNING: &str = "does not reach a peer that TCP does";

/// The stand-in loses nothing by chance, so a short timeout only makes a failure quick.
fn config(role: Role) -> Config {
    let config = role.config().transports(BOTH);
    config.rdma_timeout(Duration::from_millis(2))
}

/// Role 0 dials. Nothing may fail or be reported on the way.
fn link_over(role: Role, config: Config, transport: Transport) -> Node {
    let (mut me, peer) = role.pair(config);
    me.expect_transports(&[transport]);
    me.greet(peer, role.id == 0);
    match role.id {
        0 => me.send_pattern(peer, Tag(1), MIB),
        _ => me.receive_pattern(peer, Tag(1), MIB),
    }
    me.barrier();
    assert_eq!(me.peer_stats(peer).unwrap().transport, Some(transport));
    assert_eq!((me.traffic().links, me.next_event()), (1, None));
    me
}

fn a_path_that_fails_either_way_gives_way_to_tcp(role: Role) {
    let cases = [
        ["apart,fabric=1", "plain"],
        ["deaf,hears=-1", "plain"],
        ["plain", "deaf,hears=-1"],
        ["narrow,hears=1024", "plain"],
        ["plain", "narrow,hears=1024"],
        ["other,infiniband=1", "plain"],
        ["guest,pkeys=0x8001", "plain"],
    ];
    for (case, devices) in cases.into_iter().enumerate() {
        plug_in(devices[role.id]);
        link_over(role, config(role), Transport::Tcp);
        assert_eq!(
            role.output().matches(WARNING).count(),
            case + 1,
            "{devices:?}"
        );
    }
}

fn a_path_that_fails_is_told_once_and_remembered(role: Role) {
    const CLIENTS: u64 = 3;
    plug_in(["server,fabric=1", "client"][role.id]);
    if role.id == 1 {
        let address = role.hear_address(0);
        for tag in (0..CLIENTS).map(Tag) {
            let mut me = role.open(config(role));
            me.expect_transports(&[Transport::Tcp]);
            let server = me.peer(&address).unwrap();
            me.send_pattern(server, tag, 8);
        }
    } else {
        let mut me = role.open(config(role));
        me.expect_transports(&[Transport::Tcp]);
        role.tell_address(1, me.address());
        (0..CLIENTS).for_each(|tag| me.receive_pattern(None, Tag(tag), 8));
        assert_eq!(role.output().matches(WARNING).count(), 1);
    }
    assert_eq!(calls(role, "create_qp").len(), 1);
}

fn with_no_other_transport_a_failed_path_fails_the_dial(role: Role) {
    plug_in(["apart,fabric=1", "plain"][role.id]);
    let (mut me, peer) = role.pair(config(role).transports([Transport::Verbs]));
    if role.id == 0 {
        let sent = me.outcome(Operation::send(peer, Tag(1), me.poisoned(8)));
        assert_eq!(sent, Err(Error::PeerDown(Cause::NoTransport)));
        assert!(role.output().contains(WARNING));
    }
    me.barrier();
    assert_eq!(me.traffic().links, 0);
}

fn the_fastest_ports_that_meet_are_chosen(role: Role) {
    // Each role's devices, and the start of the route that it must end up with.
    let cases = [
        [("slow,rate=10 fast,rate=200,node=1", "fast gid=3"); 2],
        [("slow,rate=10,node=1 fast,rate=200", "fast gid=3"); 2],
        [
            ("fast,rate=200,fabric=1 slow,rate=10", "slow"),
            ("fast,rate=200,fabric=2 slow,rate=10", "slow"),
        ],
        [
            ("fast,rate=400,infiniband=1 roce", "roce"),
            ("only", "only"),
        ],
        [
            ("a,infiniband=1,fabric=1 b,infiniband=1,fabric=2", "b"),
            ("b,infiniband=1,fabric=2", "b"),
        ],
        [
            ("vlans,ip=10.0.0.1+10.9.0.1", "vlans gid=5"),
            ("one,ip=10.9.0.2", "one gid=3"),
        ],
    ];
    for case in cases {
        let (devices, expected) = case[role.id];
        plug_in(devices);
        let before = calls(role, "route").len();
        link_over(role, config(role), Transport::Verbs);
        let routes = calls(role, "route").split_off(before);
        let last = routes.last().unwrap();
        assert!(
            last.starts_with(&format!("device={expected} ")),
            "{routes:?}"
        );
        assert!(
            routes.len() == 1 || case[0].0.contains("fabric"),
            "{routes:?}"
        );
    }
    assert!(!role.output().contains(WARNING));
}

fn packets_follow_the_port_or_the_settings(role: Role) {
    let marked = || {
        config(role)
            .rdma_pkey(2)
            .rdma_service_level(5)
            .rdma_traffic_class(32)
    };
    let (plain, keys) = (
        "ib,infiniband=1",
        "keys,infiniband=1,pkeys=0x7fff+0x8001+0x8002",
    );
    let cases = [
        (
            [plain; 2],
            config(role),
            "global=0 level=0 class=0 pkey=0xffff",
        ),
        (
            ["vf,infiniband=1,needs_grh=1", plain],
            config(role),
            "global=1 level=0 class=0 pkey=0xffff",
        ),
        (
            [keys; 2],
            config(role),
            "global=0 level=0 class=0 pkey=0x8001",
        ),
        ([keys; 2], marked(), "global=0 level=5 class=32 pkey=0x8002"),
        (
            ["roce"; 2],
            config(role).rdma_traffic_class(106),
            "global=1 level=3 class=106 pkey=0xffff",
        ),
    ];
    for (devices, config, expected) in cases {
        plug_in(devices[role.id]);
        link_over(role, config, Transport::Verbs);
        let route = calls(role, "route").pop().unwrap();
        assert!(route.ends_with(expected), "{route}");
    }
    plug_in(keys);
    let refusal = Endpoint::open(role.config().rdma_pkey(0x8007)).unwrap_err();
    let expected = "not in partition 0x8007; its keys are 0x7fff, 0x8001, 0x8002";
    assert!(refusal.to_string().contains(expected), "{refusal}");
}

fn a_lost_packet_is_sent_again_within_milliseconds(role: Role) {
    plug_in("lossy,loses=5");
    link_over(role, role.config(), Transport::Verbs);
    // 4.096 us times two to that power is 67 ms.
    assert_eq!(calls(role, "start"), ["timeout=14"]);
}

fn no_poll_waits_for_a_neighbours_address(role: Role) {
    let wait = scale::millis(800);
    plug_in(&format!("far,resolves_ms={}", wait.as_millis()));
    let (mut me, peer) = role.pair(role.config());
    let op = match role.id {
        0 => me.start_send(peer, Tag(1), 8),
        _ => me.start_receive(None, Tag(1), 8),
    };
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    while me.is_pending(op) {
        me.sleep(Some(wait));
        let before = Instant::now();
        me.turn();
        longest = longest.max(before.elapsed());
    }
    me.wait_ok(op);
    assert!(
        start.elapsed() > wait && longest < wait,
        "a poll took {longest:?}"
    );
}

fn a_dial_within_the_host_makes_no_queue_pair(role: Role) {
    plug_in("idle");
    let all = [Transport::Shm, Transport::Verbs, Transport::Tcp];
    let me = link_over(role, role.config().transports(all), Transport::Shm);
    assert!(me.rdma_port().is_some());
    assert_eq!(calls(role, "create_qp"), [""; 0]);
}
