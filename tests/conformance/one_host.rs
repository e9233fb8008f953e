//! When shared memory is chosen, and what it leaves behind.

mod containers;

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinwire::{Config, Operation, Rights, Tag, Transport};
use spinwire_tests::{KIB, MIB, Role, Scenario, Variant, pattern, refuse_system_calls, scenario};

use crate::mid_copy;
use crate::transfers::every_way;

pub fn scenarios() -> Vec<Scenario> {
    let shm = |variant| variant == Variant::Shm;
    let mut all = vec![
        scenario!(transports_side_by_side)
            .roles(4)
            .only(|variant| matches!(variant, Variant::Shm | Variant::Verbs)),
        scenario!(a_quiet_socket_is_heard_soon_beside_shared_memory)
            .roles(4)
            .only(|variant| matches!(variant, Variant::Uring | Variant::Epoll)),
        scenario!(a_put_that_has_been_copied_lets_its_origin_sleep).only(shm),
        scenario!(a_container_with_its_own_network_falls_back_to_tcp)
            .only(shm)
            .namespaces()
            .launcher(|id| match id {
                0 => &[],
                _ => &["unshare", "--pid", "--mount-proc", "--kill-child"],
            }),
        scenario!(nothing_is_left_in_dev_shm)
            .only(shm)
            .namespaces()
            .launcher(|_| {
                &[
                    "unshare",
                    "--mount",
                    "sh",
                    "-ec",
                    "mount -t tmpfs none /dev/shm; exec \"$@\"",
                    "sh",
                ]
            }),
        scenario!(single_copy_is_refused_on_one_side).only(shm),
        scenario!(the_first_endpoint_raises_the_limit_on_descriptors).only(shm),
        scenario!(a_kernel_for_thousands_of_cpus_can_place_pollers)
            .roles(1)
            .unlinked()
            .only(shm),
        scenario!(one_setting_of_interfaces_serves_unlike_hosts)
            .only(|variant| variant == Variant::Epoll)
            .namespaces(),
        scenario!(all_peers_together_are_held_to_one_cap)
            .roles(7)
            .only(Variant::is_plain),
    ];
    all.extend(containers::scenarios());
    all.extend(mid_copy::scenarios());
    all
}

/// Role 0 allows every transport, and one receive from any source serves them all.
fn transports_side_by_side(role: Role) {
    let theirs = [Transport::Tcp, Transport::Shm, role.variant.transport()];
    let mine = if role.id == 0 {
        &theirs[..]
    } else {
        &theirs[role.id - 1..role.id]
    };
    let (mut me, peers) = role.mesh(role.config().transports(mine.iter().copied()));
    me.expect_transports(mine);
    for len in [8, MIB] {
        if role.id != 0 {
            me.send_pattern(peers[0], Tag(role.id as u64), len);
            me.receive_pattern(peers[0], Tag(0), len);
            continue;
        }
        let mut senders = Vec::from_iter(role.others().map(|_| {
            let done = me.run(Operation::receive(None, Tag(0), me.poisoned(len)).ignore(!0));
            let id = done.tag.0 as usize;
            assert_eq!((done.peer, done.len), (Some(peers[id]), len));
            assert_eq!(
                me.peer_stats(peers[id]).unwrap().transport,
                Some(theirs[id - 1])
            );
            pattern::check(done.tag.0, done.bytes());
            id
        }));
        senders.sort_unstable();
        assert_eq!(senders, [1, 2, 3]);
        role.others()
            .for_each(|id| me.send_pattern(peers[id], Tag(0), len));
    }
}

/// Role 1 shares memory with role 0. Role 2 speaks over TCP after a silence, and in every other
/// round role 3 has spoken just before. The wait is counted in polls, so no clock is involved.
fn a_quiet_socket_is_heard_soon_beside_shared_memory(role: Role) {
    const POLLS_TO_FALL_QUIET: usize = 5000;
    let mine: &[_] = match role.id {
        0 => &[Transport::Shm, Transport::Tcp],
        1 => &[Transport::Shm],
        _ => &[Transport::Tcp],
    };
    let (mut me, peers) = role.mesh(role.config().transports(mine.iter().copied()));
    me.expect_transports(mine);
    match role.id {
        0 => role.others().for_each(|id| me.greet(peers[id], true)),
        _ => me.greet(peers[0], false),
    }
    let mut late = Vec::new();
    for round in 0..20 {
        let speakers = if round % 2 == 0 { &[2][..] } else { &[3, 2] };
        if role.id != 0 {
            if speakers.contains(&role.id) {
                me.hear::<()>(0);
                me.send_pattern(peers[0], Tag(round), 8);
                role.tell(0, ());
            }
            continue;
        }
        (0..POLLS_TO_FALL_QUIET).for_each(|_| _ = me.turn());
        for &id in speakers {
            let receive = me.start_receive(peers[id], Tag(round), 8);
            role.tell(id, ());
            role.hear::<()>(id);
            (0..100).for_each(|_| _ = me.turn());
            late.extend(me.is_pending(receive).then_some((round, id)));
            me.wait_pattern(receive, round, 8);
        }
    }
    // A busy kernel may leave a packet to its softirq thread, even on loopback.
    assert!(late.len() <= 3, "late, by round and role: {late:?}");
    me.barrier();
}

fn a_container_with_its_own_network_falls_back_to_tcp(role: Role) {
    assert_eq!(std::process::id() == 1, role.id == 1);
    for dialler in [0, 1] {
        let (mut me, peer) = role.pair(role.config().transports([Transport::Shm, Transport::Tcp]));
        me.expect_transports(&[Transport::Tcp]);
        me.greet(peer, role.id == dialler);
        let send = me.start_send(peer, Tag(1), MIB);
        me.receive_pattern(peer, Tag(1), MIB);
        me.wait_ok(send);
        me.barrier();
    }
}

/// Each role has an empty /dev/shm of its own, so that other programs' files do not count.
fn nothing_is_left_in_dev_shm(role: Role) {
    let (me, _) = role.linked_pair(role.config());
    let _region = me.domain().allocate(MIB, Rights::READ_WRITE).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps
        .lines()
        .filter(|line| line.contains(" rw-s ") && !line.contains("[io_uring]"));
    let shared = Vec::from_iter(shared);
    assert!(
        shared.len() >= 2 && shared.iter().all(|line| line.contains("/memfd:")),
        "{shared:#?}"
    );
    if role.id == 1 {
        role.tell(0, std::process::id());
        return role.barrier();
    }
    let theirs = fs::read_dir(format!("/proc/{}/root/dev/shm", role.hear::<u32>(1))).unwrap();
    role.kill(1);
    assert_eq!(theirs.chain(fs::read_dir("/dev/shm").unwrap()).count(), 0);
}

/// As under Yama, where a parent may read its child but not the reverse. The refusal also comes
/// after single copy has worked.
fn single_copy_is_refused_on_one_side(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let lengths = [100_000, 3 * MIB];
    every_way(&mut me, peer, &lengths);
    if role.id == 1 {
        refuse_system_calls(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
    }
    let direct = me.traffic().direct_transfers;
    assert!(direct > 0);
    (0..2).for_each(|_| every_way(&mut me, peer, &lengths));
    assert!(role.id == 0 || me.traffic().direct_transfers == direct);
}

/// The target lends its memory and then computes, so the put's last word is long in coming.
fn a_put_that_has_been_copied_lets_its_origin_sleep(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let region = me.expose(me.poisoned(MIB));
        while me.stats().in_use.fragments == 0 {
            me.turn();
        }
        role.barrier();
        me.barrier();
        return pattern::check(1, &me.deregister(region));
    }
    let place = me.hear_region(1).at(0);
    let put = me.start(Operation::put(peer, me.patterned(1, MIB), place));
    me.until(|endpoint| endpoint.stats().traffic.direct_transfers == 1);
    assert!((0..100).any(|_| !me.turn() && me.prepare_to_sleep()));
    role.barrier();
    me.wait_ok(put);
    me.barrier();
}

fn the_first_endpoint_raises_the_limit_on_descriptors(role: Role) {
    let limit = |current| Rlimit {
        current: Some(current),
        maximum: Some(512),
    };
    setrlimit(Resource::Nofile, limit(64)).unwrap();
    let _first = role.linked_pair(role.config());
    assert_eq!(getrlimit(Resource::Nofile), limit(512));
    setrlimit(Resource::Nofile, limit(100)).unwrap();
    let _second = role.open(role.config());
    assert_eq!(getrlimit(Resource::Nofile), limit(100));
}

/// Such a kernel refuses a mask with fewer bits than it has CPUs, and so does this filter.
fn a_kernel_for_thousands_of_cpus_can_place_pollers(_: Role) {
    use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};
    let before = Config::default().placements().unwrap()[0];
    let (dword, below) = (
        seccompiler::SeccompCmpArgLen::Dword,
        seccompiler::SeccompCmpOp::Lt,
    );
    let is_short = SeccompCondition::new(1, dword, below, 4096 / 8).unwrap();
    let rules = vec![SeccompRule::new(vec![is_short]).unwrap()];
    let filter = SeccompFilter::new(
        [(libc::SYS_sched_getaffinity, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EINVAL as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    assert!(rustix::thread::sched_getaffinity(None).is_err());
    let after = Config::default().placements().unwrap()[0];
    assert_eq!(after.cpu, before.cpu);
    after.pin().unwrap();
    assert_eq!(rustix::thread::sched_getcpu(), after.cpu);
}

/// Only role 0 has `ib0` and `docker0`, and neither leads anywhere.
fn one_setting_of_interfaces_serves_unlike_hosts(role: Role) {
    if role.id == 0 {
        role.shell(
            "ip link add ib0 type veth peer name docker0
             ip address add 10.9.0.2/24 dev ib0; ip address add 172.17.0.1/16 dev docker0
             ip link set ib0 up; ip link set docker0 up",
        );
    }
    let (own, fabric) = (format!("10.0.{}.2", role.id), "10.9.0.2".to_owned());
    let both = Vec::from_iter(
        [own.clone()]
            .into_iter()
            .chain((role.id == 0).then_some(fabric)),
    );
    for (setting, expected) in [
        ("eth*,ib0", &both[..]),
        ("10.0.0.0/16", &both[..1]),
        ("^docker0,ib*", &both[..1]),
    ] {
        let (me, _) = role.linked_pair(role.config().interfaces([setting]));
        let told = me.address().sockets().iter().filter(|it| it.is_ipv4());
        assert_eq!(Vec::from_iter(told.map(|it| it.ip().to_string())), expected);
    }
}

/// Each sender is within the cap for one peer. Its last message, which is wanted first, must get through.
fn all_peers_together_are_held_to_one_cap(role: Role) {
    const TOTAL: usize = 256 * KIB;
    const MESSAGES: u64 = 60;
    let (mut me, peers) = role.mesh(role.config().unexpected_total(TOTAL));
    if role.id != 0 {
        let sends = (0..MESSAGES).map(|tag| me.start_send(peers[0], Tag(tag), 4 * KIB));
        let sends = Vec::from_iter(sends);
        me.wait_all(sends);
        return me.barrier();
    }
    me.until(|me| me.stats().in_use.unexpected_messages == 6 * MESSAGES as usize);
    let held = me.stats().in_use.unexpected_bytes;
    assert!((TOTAL / 16..=TOTAL).contains(&held), "{held}");
    for tag in (0..MESSAGES).rev() {
        role.others()
            .for_each(|id| me.receive_pattern(peers[id], Tag(tag), 4 * KIB));
        assert!(me.stats().in_use.unexpected_bytes <= 2 * TOTAL);
    }
    me.barrier();
}
