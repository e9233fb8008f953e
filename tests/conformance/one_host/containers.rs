//! Ranks that the kernel keeps apart: in containers of their own, or under Yama.

use std::fs;
use std::process::{Command, Stdio};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use spinwire::{Algorithm, Collective, Group, Operation, Rights, Route, Tag, Transport};
use spinwire_tests::{KIB, MIB, Role, Scenario, Variant, pattern, scenario};

use crate::transfers::every_way;

const USERS: &[&str] = &["unshare", "--map-current-user"];
const EVERYTHING: &[&str] = &[
    "unshare",
    "--map-root-user",
    "--ipc",
    "--pid",
    "--mount-proc",
    "--kill-child",
];
/// Its /proc is still the host's, where its own id means another process.
const PROCESSES: &[&str] = &["unshare", "--map-root-user", "--pid", "--kill-child"];

pub fn scenarios() -> Vec<Scenario> {
    let shm = |variant| variant == Variant::Shm;
    vec![
        scenario!(containers_share_links_regions_and_boards)
            .roles(4)
            .only(shm)
            .launcher(|id| [EVERYTHING, EVERYTHING, USERS, PROCESSES][id]),
        scenario!(a_host_copies_straight_from_and_to_its_container)
            .only(shm)
            .launcher(|id| [&[][..], EVERYTHING][id]),
        // The emulated machine that runs this variant has Yama. The stand-in's host may have none.
        scenario!(siblings_keep_the_single_copy_under_yama)
            .only(|it| it == Variant::Verbs && std::env::var_os("STAND_IN_VERBS").is_none()),
    ]
}

fn has_lender() -> bool {
    let mut threads = fs::read_dir("/proc/self/task").unwrap();
    threads.any(|it| {
        fs::read(it.unwrap().path().join("comm")).is_ok_and(|it| it == b"spinwire-lender\n")
    })
}

fn containers_share_links_regions_and_boards(role: Role) {
    let (mut me, peers) = role.mesh(role.config().transports([Transport::Shm, Transport::Tcp]));
    let region = me
        .domain()
        .allocate(role.count * KIB, Rights::READ_WRITE)
        .unwrap();
    me.announce(&region);
    let sends = Vec::from_iter(
        role.others()
            .map(|id| me.start_send(peers[id], Tag(1), MIB)),
    );
    role.others()
        .for_each(|id| me.receive_pattern(peers[id], Tag(1), MIB));
    me.wait_all(sends);
    for id in role.others() {
        let place = me.hear_region(id).at((role.id * KIB) as u64);
        me.run(Operation::get(peers[id], me.poisoned(8), place));
        me.run(Operation::put(
            peers[id],
            me.patterned(role.id as u64, KIB),
            place,
        ));
    }
    assert_eq!(me.traffic().routes[Route::Mapped], 3);
    me.barrier();
    for id in role.others() {
        let mut bytes = [0; KIB];
        region.read(id * KIB, &mut bytes).unwrap();
        pattern::check(id as u64, &bytes);
    }
    let group = Group::new(&mut me, 0, &peers).unwrap();
    (0..20).for_each(|_| group.run(&mut me, Collective::barrier()).unwrap());
    assert!(me.stats().collectives.of(Algorithm::Shared) > 0 && has_lender());
    me.barrier();
    drop(me.into_endpoint());
    while has_lender() {
        std::thread::yield_now();
    }
}

/// The kernel lets a user reach into a namespace of its own making, where the process has another id.
fn a_host_copies_straight_from_and_to_its_container(role: Role) {
    assert_eq!(std::process::id() == 1, role.id == 1);
    for dialler in [0, 1] {
        let (mut me, peer) = role.pair(role.config());
        me.greet(peer, role.id == dialler);
        every_way(&mut me, peer, &[100_000, 3 * MIB]);
        assert_eq!(me.traffic().direct_transfers > 0, role.id == 0);
        me.barrier();
    }
}

/// Whether a process may be traced by one that is no descendant of its launcher.
fn may_be_traced_by_a_stranger(pid: u32) -> bool {
    // The reader waits until its parent has exited, and it has become a child of the first process.
    let script = "(while kill -0 $$ 2>/dev/null; do sleep 0.1; done
        setpriv --bounding-set -sys_ptrace sh -c \"exec </proc/$0/mem\" && echo opened) &";
    let mut command = Command::new("sh");
    command
        .args(["-c", script, &pid.to_string()])
        .stdout(Stdio::piped());
    let mut shell = command.spawn().unwrap();
    let output = shell.stdout.take().unwrap();
    shell.wait().unwrap();
    std::io::read_to_string(output).unwrap().contains("opened")
}

fn siblings_keep_the_single_copy_under_yama(role: Role) {
    const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
    if std::env::var_os("RDMA_GUEST").is_some() {
        fs::write(SCOPE, "1").unwrap();
    }
    let has_yama = fs::read_to_string(SCOPE).is_ok_and(|scope| scope.trim() == "1");
    assert!(
        has_yama,
        "set {SCOPE} to 1, or run this under tools/rdma-guest"
    );
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::SYS_PTRACE;
    sets.permitted -= CapabilitySet::SYS_PTRACE;
    set_capabilities(None, sets).unwrap();
    let (mut me, peer) = role.pair(role.config().transports([Transport::Shm]));
    me.expect_transports(&[Transport::Shm]);
    me.greet(peer, role.id == 0);
    every_way(&mut me, peer, &[100_000, MIB]);
    let traffic = me.traffic();
    assert!(traffic.direct_transfers > 0 && traffic.direct_fallbacks == 0);
    assert!(!may_be_traced_by_a_stranger(std::process::id()));
    me.barrier();
    // The variant's own transport must be seen too.
    role.linked_pair(role.config());
}
