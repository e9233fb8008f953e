//! Two hosts that share two networks, with no setting.

use spinwire::{Error, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scenario};

use crate::reconnects::work_until;

pub fn scenarios() -> Vec<Scenario> {
    let on_two_networks = |scenario: Scenario| scenario.namespaces().only(Variant::is_tcp);
    let scenarios = [
        scenario!(large_transfers_use_both_paths_and_survive_their_loss),
        scenario!(a_firewall_that_closes_one_network_does_not_end_the_link),
        scenario!(a_link_leaves_the_slow_path_that_answered_first),
        scenario!(a_cancelled_receive_leaves_its_stripes_for_the_next),
    ];
    scenarios.map(on_two_networks).into()
}

/// The first address of each leads through `eth0`, so the link starts there.
fn linked(role: Role, rates: [&str; 2]) -> (Node, Peer) {
    role.add_second_network();
    for (device, rate) in ["eth0", "eth1"].into_iter().zip(rates) {
        role.shell(&format!(
            "tc qdisc add dev {device} root tbf rate {rate} burst 64k latency 100ms"
        ));
    }
    role.linked_pair(role.config().interfaces(["eth0", "eth1"]))
}

fn bytes_sent(role: Role) -> [usize; 2] {
    let count = |device| {
        role.shell(&format!(
            "awk '/{device}:/ {{ print $10 }}' /proc/self/net/dev"
        ))
    };
    ["eth0", "eth1"].map(|device| count(device).trim().parse().unwrap())
}

/// Role 0 sends messages until it has had `enough`.
fn stream(me: &mut Node, peer: Peer, len: usize, mut enough: impl FnMut(&mut Node) -> bool) {
    loop {
        let is_over = if me.role.id == 0 {
            let sends = [1, 2, 3, 4].map(|tag| me.start_send(peer, Tag(tag), len));
            me.wait_all(sends);
            me.hear::<()>(1);
            let is_over = enough(me);
            me.role.tell(1, is_over);
            is_over
        } else {
            (1..=4).for_each(|tag| me.receive_pattern(peer, Tag(tag), len));
            me.role.tell(0, ());
            me.hear(0)
        };
        if is_over {
            return;
        }
    }
}

fn large_transfers_use_both_paths_and_survive_their_loss(role: Role) {
    let (mut me, peer) = linked(role, ["500mbit"; 2]);
    stream(&mut me, peer, 2 * MIB, |me| {
        let are_both_used = bytes_sent(role).iter().all(|&sent| sent > 8 * MIB);
        are_both_used && me.traffic().rail_bytes > 8 * MIB as u64
    });
    assert_eq!(me.traffic().reconnects, 0);
    let mut steps = [
        "ss -HK -t state established",
        "ip link set eth1 down",
        "true",
        "ip link set eth1 up",
    ]
    .into_iter();
    work_until(&mut me, peer, |_| {
        steps.next().map(|step| role.shell(step)).is_none()
    });
    // The path that has come back is used again.
    let before = bytes_sent(role)[1];
    stream(&mut me, peer, 2 * MIB, |_| {
        bytes_sent(role)[1] > before + 4 * MIB
    });
    assert!(me.traffic().reconnects > 0);
}

fn a_firewall_that_closes_one_network_does_not_end_the_link(role: Role) {
    let (mut me, peer) = linked(role, ["500mbit"; 2]);
    stream(&mut me, peer, 2 * MIB, |me| me.traffic().rail_bytes > 0);
    if role.id == 1 {
        role.nft(
            "table inet t { chain in {
                type filter hook input priority 0; iifname eth1 meta l4proto tcp reject with tcp reset;
            }; }",
        );
    }
    me.barrier();
    stream(&mut me, peer, 2 * MIB, |me| me.traffic().reconnects > 0);
    assert_eq!((me.traffic().links, me.next_event()), (1, None));
    me.barrier();
}

/// The messages are eager, so they take only the link's own path.
fn a_link_leaves_the_slow_path_that_answered_first(role: Role) {
    let (mut me, peer) = linked(role, ["50mbit", "2gbit"]);
    let mut before = [0; 2];
    stream(&mut me, peer, 200 * KIB, |_| {
        let [slow, fast] = std::mem::replace(&mut before, bytes_sent(role));
        fast > 4 * MIB && before[0] < slow + 50 * KIB
    });
    let traffic = me.traffic();
    assert_eq!((traffic.links, traffic.reconnects), (1, 0));
    assert_eq!((traffic.rail_bytes, role.output()), (0, String::new()));
}

fn a_cancelled_receive_leaves_its_stripes_for_the_next(role: Role) {
    const LEN: usize = 16 * MIB;
    let (mut me, peer) = linked(role, ["500mbit"; 2]);
    stream(&mut me, peer, 2 * MIB, |me| me.traffic().rail_bytes > 0);
    if role.id == 0 {
        return me.send_pattern(peer, Tag(9), LEN);
    }
    let receive = me.start_receive(peer, Tag(9), LEN);
    let count = || role.shell("awk '/eth1:/ { print $2 }' /proc/self/net/dev");
    let received = || count().trim().parse::<usize>().unwrap();
    let before = received();
    while received() < before + MIB {
        me.turn();
    }
    me.cancel(receive);
    assert!(matches!(me.wait_err(receive), Error::Cancelled(_)));
    me.receive_pattern(peer, Tag(9), LEN);
}
