//! Networks as they are: NAT, wrong addresses, link-local IPv6 and loss.

use std::net::{IpAddr, TcpListener};
use std::time::Instant;

use spinwire::{Address, Tag};
use spinwire_tests::{KIB, Role, Scenario, Variant, ipv4, scale, scenario};

use super::{KEY, assert_within, cause_of_failure, each_driver, each_path, use_every_operation};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(nat_with_one_forwarded_port).namespaces(),
        scenario!(first_addresses_lead_astray)
            .roles(3)
            .namespaces()
            .only(each_path),
        scenario!(container_bridges_come_first)
            .namespaces()
            .only(each_driver),
        scenario!(link_local_ipv6).namespaces().only(each_driver),
        scenario!(packet_loss).namespaces().only(Variant::is_tcp),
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

/// Both hosts have the same ten bridges, ahead of the one network that joins them.
fn container_bridges_come_first(role: Role) {
    let id = role.id;
    role.shell(&format!(
        "for n in $(seq 17 26); do
           ip link add docker$n type bridge
           ip link add port$n type veth peer name container$n
           ip link set port$n master docker$n up
           ip link set container$n up
           ip address add 172.$n.0.1/16 dev docker$n
           ip link set docker$n up
         done
         ip address flush dev eth0
         ip link add uplink type bridge
         ip link set eth0 master uplink
         ip address add 10.0.{id}.2/24 dev uplink
         ip link set uplink up
         ip route add default via 10.0.{id}.1
         while ip -brief link show type bridge | grep -qv ' UP '; do sleep 0.05; done"
    ));
    let (mut me, peer) = role.linked_pair(role.config());
    assert_eq!(me.address().sockets()[0].ip(), ipv4(id));
    use_every_operation(&mut me, peer);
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
