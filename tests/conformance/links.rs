//! Making links: addresses, crossed connects, restarts and the choice of driver.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Instant;

use spinwire::{Address, Driver, Error, Event, Operation, Tag, ZeroCopy};
use spinwire_tests::{
    MIB, Role, Scenario, Variant, ipv6, pattern, refuse_system_calls, scale, scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(variant_takes_its_own_path),
        scenario!(crossed_connects).roles(4),
        scenario!(a_crowd_of_links_shares_system_calls)
            .unlinked()
            .only(|variant| matches!(variant, Variant::Uring | Variant::Epoll)),
        scenario!(epoll_makes_zero_copy_sends).only(|variant| variant == Variant::Epoll),
        scenario!(ipv6_loopback),
        scenario!(ipv6_only_hosts).namespaces(),
        scenario!(host_and_port_survive_a_restart),
        scenario!(refused_io_uring_falls_to_epoll).only(|variant| variant == Variant::Uring),
    ]
}

/// All have sent before the hub polls. In the last round each also leaves, with no goodbye, so the end
/// of its stream lies behind its message.
fn a_crowd_of_links_shares_system_calls(role: Role) {
    const CROWD: u64 = 100;
    if role.id == 1 {
        let hub = role.hear_address(0);
        let mut crowd = Vec::from_iter((0..CROWD).map(|_| {
            let mut endpoint = role.open(role.config()).into_endpoint();
            let peer = endpoint.peer(&hub).unwrap();
            while endpoint.peer_stats(peer).unwrap().transport.is_none() {
                endpoint.connect(peer).unwrap();
                endpoint.poll();
            }
            (endpoint, peer)
        }));
        role.tell(0, ());
        for round in 0..4 {
            role.hear::<()>(0);
            for ((endpoint, peer), tag) in crowd.iter_mut().zip(0..) {
                endpoint
                    .inject(*peer, Tag(tag), &pattern::bytes(tag, 8))
                    .unwrap();
                if round == 3 {
                    let _ = endpoint.close(Instant::now());
                }
            }
            role.tell(0, ());
        }
        return;
    }
    let mut me = role.open(role.config());
    role.tell_address(1, me.address());
    me.hear::<()>(1);
    for round in 0..4 {
        role.tell(1, ());
        role.hear::<()>(1);
        let before = me.stats().system_calls;
        me.until(|it| it.stats().in_use.unexpected_messages == CROWD as usize);
        let calls = me.stats().system_calls - before;
        (0..CROWD).for_each(|tag| me.receive_pattern(None, Tag(tag), 8));
        let most = if role.variant == Variant::Uring {
            CROWD / 5
        } else {
            CROWD + 20
        };
        assert!(round != 2 || calls <= most, "{calls} system calls");
    }
    me.until(|it| {
        it.peers()
            .all(|peer| it.peer_stats(peer).unwrap().transport.is_none())
    });
}

/// The harness checks the transport and the driver. This checks what tells the rest apart.
fn variant_takes_its_own_path(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        me.send_pattern(peer, Tag(1), MIB);
        let direct = me.traffic().direct_transfers + me.hear::<u64>(1);
        assert_eq!(
            direct > 0,
            role.variant.is_direct(),
            "{direct} direct transfers"
        );
        assert_eq!(me.traffic().rendezvous_sent, 1);
        match role.variant {
            Variant::ZeroCopy => assert!(me.stats().zero_copy_sends > 0),
            Variant::Uring => {}
            _ => assert_eq!(me.stats().zero_copy_sends, 0),
        }
    } else {
        me.receive_pattern(peer, Tag(1), MIB);
        role.tell(0, me.traffic().direct_transfers);
    }
}

fn epoll_makes_zero_copy_sends(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().zero_copy(ZeroCopy::Always));
    let send = me.start_send(peer, Tag(1), 8 * MIB);
    me.receive_pattern(peer, Tag(1), 8 * MIB);
    me.wait_ok(send);
    assert!(me.stats().zero_copy_sends > 0);
}

fn crossed_connects(role: Role) {
    const LENGTHS: [usize; 3] = [8, 100_000, 9];
    for _ in 0..scale::count(12) {
        let (mut me, peers) = role.mesh(role.config());
        role.barrier();
        for id in role.others() {
            LENGTHS
                .iter()
                .for_each(|&len| _ = me.start_send(peers[id], Tag(role.id as u64), len));
        }
        for id in role.others() {
            LENGTHS
                .iter()
                .for_each(|&len| me.receive_pattern(peers[id], Tag(id as u64), len));
        }
        me.barrier();
        assert_eq!(me.traffic().links, role.count as u64 - 1);
        assert_eq!(me.next_event(), None);
        me.settle();
        me.barrier();
        drop(me.into_endpoint());
    }
}

fn ipv6_loopback(role: Role) {
    let (me, _) = role.linked_pair(role.config().bind(Ipv6Addr::LOCALHOST.into()));
    assert!(me.address().sockets().iter().all(SocketAddr::is_ipv6));
}

fn ipv6_only_hosts(role: Role) {
    role.shell("ip -4 address flush dev eth0; ip -4 address flush dev lo");
    let (mut me, peer) = role.linked_pair(role.config());
    let advertised: Vec<_> = me.address().sockets().iter().map(SocketAddr::ip).collect();
    assert_eq!(advertised, [ipv6(role.id)]);
    let send = me.start_send(peer, Tag(1), MIB);
    me.receive_pattern(peer, Tag(1), MIB);
    me.wait_ok(send);
}

fn host_and_port_survive_a_restart(role: Role) {
    let config = role.config().key("the key of this job");
    if role.id == 1 {
        let place: SocketAddr = role.hear(0);
        let mut me = role.open(config.listen(place));
        role.tell(0, me.address().sockets()[0]);
        let request = me.start_receive(None, Tag(1), 64);
        let client = me.wait_pattern(request, 1, 64).peer.unwrap();
        return me.send_pattern(client, Tag(2 + role.life as u64), MIB);
    }
    let mut me = role.open(config);
    // An address of its own, so that no other test takes the port between the server's lives.
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    role.tell(1, SocketAddr::from(([127, high + 1, middle, low], 0)));
    let place: SocketAddr = role.hear(1);
    let server = me
        .peer(&place.to_string().parse::<Address>().unwrap())
        .unwrap();
    me.send_pattern(server, Tag(1), 64);
    me.receive_pattern(server, Tag(2), MIB);

    role.stop(1);
    let old = me.start_send(server, Tag(9), MIB);
    role.kill(1);
    assert!(matches!(me.wait_err(old), Error::PeerDown(_)));
    assert!(matches!(me.wait_event(), Event::PeerDown { peer, .. } if peer == server));
    let early = me.outcome(Operation::send(server, Tag(9), me.poisoned(8)));
    assert!(matches!(early, Err(Error::PeerDown(_))), "{early:?}");

    role.restart(1);
    role.tell(1, place);
    assert_eq!(role.hear::<SocketAddr>(1), place);
    me.send_pattern(server, Tag(1), 64);
    me.receive_pattern(server, Tag(3), MIB);
}

fn refused_io_uring_falls_to_epoll(role: Role) {
    if role.id == 0 {
        refuse_system_calls(&[libc::SYS_io_uring_setup]);
    }
    let (mut me, peer) = role.linked_pair(role.config());
    let send = me.start_send(peer, Tag(1), MIB);
    me.receive_pattern(peer, Tag(1), MIB);
    me.wait_ok(send);
    let output = role.output();
    if role.id == 0 {
        me.expect_driver(Driver::Epoll);
        assert_eq!(output.lines().count(), 1, "{output}");
        assert!(output.contains("io_uring is refused") && output.contains("epoll"));
    } else {
        assert_eq!(output, "");
    }
}
