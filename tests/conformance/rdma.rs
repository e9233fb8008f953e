//! What only the verbs transport has: work requests, registrations, queue pairs and ports.

mod crowds;
mod one_sided;
mod paths;
mod rails;
mod registrations;
mod stand_in;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use rails::rails_work_on_a_real_driver;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use spinwire::{Cause, Error, Event, Operation, Peer, Tag, Transport};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        scenario!(small_sends_share_doorbells_and_signals),
        scenario!(a_stopped_receiver_is_never_overrun),
        scenario!(large_transfers_copy_nothing),
        scenario!(a_low_memlock_limit_falls_back_to_copying),
        scenario!(links_share_the_receive_buffers),
        scenario!(a_killed_lender_is_down_and_is_relinked),
        scenario!(a_lent_region_is_taken_back_by_a_reset),
    ];
    all.extend([one_sided::scenarios(), registrations::scenarios()].concat());
    if stand_in::is_in_use() {
        all.extend([crowds::scenarios(), paths::scenarios(), rails::scenarios()].concat());
        all.push(scenario!(a_port_that_flaps_only_delays_its_links));
        all.push(scenario!(a_pull_takes_one_round_trip));
        all.push(scenario!(a_slow_pull_does_not_trust_an_early_flag));
    } else if env::var_os("RDMA_GUEST").is_some() {
        // These add devices and take them down, which only a throw-away machine can allow.
        all.push(scenario!(a_port_that_flaps_only_delays_its_links));
        all.push(scenario!(an_unreachable_port_gives_way_to_tcp));
        all.push(scenario!(rails_work_on_a_real_driver));
    }
    let on_verbs = |scenario: Scenario| scenario.only(|variant| variant == Variant::Verbs);
    all.into_iter().map(on_verbs).collect()
}

/// The bytes that the message headers of one large transfer may take.
const HEADERS: u64 = 512;

/// Every send is posted by itself, which is the worst case for signals, and then in bursts.
fn small_sends_share_doorbells_and_signals(role: Role) {
    const SENDS: u64 = 256;
    let (mut me, peer) = role.linked_pair(role.config());
    for burst in [1, 64] {
        let before = me.stats().verbs;
        for first in (0..SENDS).step_by(burst) {
            let tags = (first..).take(burst).map(Tag);
            if role.id == 0 {
                let sends = Vec::from_iter(tags.map(|tag| me.start_send(peer, tag, 8)));
                me.wait_all(sends);
                me.receive_pattern(peer, Tag(first), 0);
            } else {
                tags.for_each(|tag| me.receive_pattern(peer, tag, 8));
                me.send_pattern(peer, Tag(first), 0);
            }
        }
        let after = me.stats().verbs;
        let doorbells = after.doorbells - before.doorbells;
        assert!(
            after.signalled - before.signalled <= SENDS / 16,
            "{after:?}"
        );
        assert!(doorbells >= SENDS / burst as u64, "{after:?}");
        assert!(burst == 1 || doorbells <= SENDS / 8, "{after:?}");
    }
}

/// How often the device has met a receiver with no buffer, where its driver counts that.
fn not_ready_count(me: &Node) -> Option<u64> {
    let port = me.rdma_port()?;
    let mut parts = port.split(':');
    let (device, number) = (parts.next()?, parts.next()?);
    let counters = format!("/sys/class/infiniband/{device}/ports/{number}/hw_counters");
    let read = |name| fs::read_to_string(format!("{counters}/{name}")).ok();
    ["send_rnr_err", "out_of_buffer"]
        .into_iter()
        .find_map(read)?
        .trim()
        .parse()
        .ok()
}

/// More packets are sent than the receiver has buffers, while it cannot post any.
fn a_stopped_receiver_is_never_overrun(role: Role) {
    const SENDS: u64 = 200;
    const LEN: usize = 5000;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        return (0..SENDS).for_each(|tag| me.receive_pattern(peer, Tag(tag), LEN));
    }
    let (not_ready, before) = (not_ready_count(&me), me.stats().verbs);
    role.stop(1);
    let sends = Vec::from_iter((0..SENDS).map(|tag| me.start_send(peer, Tag(tag), LEN)));
    me.poll_for(scale::millis(50));
    let posted = me.stats().verbs.work_requests - before.work_requests;
    assert!((1..=64).contains(&posted), "{posted} sends were posted");
    role.resume(1);
    me.wait_all(sends);
    assert_eq!(not_ready_count(&me), not_ready);
}

fn large_transfers_copy_nothing(role: Role) {
    const ROUNDS: u64 = 2;
    const LEN: usize = MIB + 1;
    let (mut me, peer) = role.linked_pair(role.config());
    let before = me.stats().verbs;
    if role.id == 1 {
        let _region = me.expose(me.poisoned(LEN));
        (0..ROUNDS).for_each(|round| me.send_pattern(peer, Tag(round), LEN));
        me.barrier();
    } else {
        let place = me.hear_region(1).at(0);
        for round in 0..ROUNDS {
            me.receive_pattern(peer, Tag(round), LEN);
            me.run(Operation::put(peer, me.patterned(7 + round, LEN), place));
            me.run(Operation::flush(peer));
            let get = me.start(Operation::get(peer, me.poisoned(LEN), place));
            me.wait_pattern(get, 7 + round, LEN);
        }
        me.barrier();
        assert_eq!(me.stats().verbs.bytes_direct, 3 * ROUNDS * LEN as u64);
    }
    let after = me.stats().verbs;
    assert!(
        after.bytes_copied - before.bytes_copied < 3 * ROUNDS * HEADERS,
        "{after:?}"
    );
    // One chunk at each end, and the region.
    assert_eq!(after.registrations, 1 + role.id as u64);
}

/// With this grace no load on the machine makes the reads late.
fn a_pull_takes_one_round_trip(role: Role) {
    const LEN: usize = 64 * KIB;
    stand_in::plug_in("plain");
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(800)));
    if role.id == 1 {
        return me.send_pattern(peer, Tag(1), LEN);
    }
    let before = stand_in::posted(0, false);
    me.receive_pattern(peer, Tag(1), LEN);
    assert_eq!(stand_in::posted(0, false) - before, LEN + 8);
    assert_eq!(stand_in::calls(role, "fence"), [""; 0]);
}

/// The flag is fetched at once, and the data only after its sender has taken it back and changed it.
fn a_slow_pull_does_not_trust_an_early_flag(role: Role) {
    stand_in::plug_in(["slow,speed=1", "eager,overtakes=1"][role.id]);
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::millis(200)));
    if role.id == 0 {
        let receive = me.start_receive(peer, Tag(1), MIB);
        role.tell(1, ());
        me.until(|me| me.stats().verbs.bytes_direct == MIB as u64);
        role.tell(1, ());
        role.hear::<()>(1);
        // The word of the cancel waits behind this, so the reads' end is all that it sees.
        std::thread::sleep(std::time::Duration::from_millis(1200));
        me.poll_for(scale::millis(20));
        role.tell(1, ());
        assert_eq!(me.wait_err(receive), Error::Withdrawn);
        (0..80).for_each(|_| me.receive_pattern(peer, Tag(2), 5000));
        return assert_eq!(me.traffic().reconnects, 0);
    }
    role.hear::<()>(0);
    let send = me.start_send(peer, Tag(1), MIB);
    me.push();
    role.hear::<()>(0);
    // They use up the lane's credit, which the receiver does not return while it is not polled.
    let fillers = Vec::from_iter((0..80).map(|_| me.start_send(peer, Tag(2), 5000)));
    me.cancel(send);
    let done = me.wait(send);
    assert!(matches!(done.result, Err(Error::Cancelled(_))), "{done:?}");
    let mut buffer = done.buffer.unwrap();
    buffer.fill(pattern::POISON);
    role.tell(0, ());
    role.hear::<()>(0);
    me.wait_all(fillers);
}

fn limit_locked_memory(bytes: usize) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    let bytes = Some(bytes as u64);
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current: bytes,
            maximum: bytes,
        },
    )
    .unwrap();
}

fn a_low_memlock_limit_falls_back_to_copying(role: Role) {
    const LIMIT: usize = 4 * MIB;
    if role.id == 0 {
        limit_locked_memory(LIMIT);
    }
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        me.receive_pattern(peer, Tag(1), LIMIT);
        assert_eq!(me.traffic().direct_transfers, 0);
        me.send_pattern(peer, Tag(2), LIMIT);
        me.send_pattern(peer, Tag(3), 200 * KIB);
    } else {
        me.send_pattern(peer, Tag(1), LIMIT);
        assert!(role.output().contains("ulimit -l"));
        me.receive_pattern(peer, Tag(2), LIMIT);
        assert_eq!(me.traffic().direct_transfers, 0);
        // This leaves a chunk of 2 MiB pinned, which must give way to another endpoint's queues.
        me.receive_pattern(peer, Tag(3), 200 * KIB);
        assert_eq!(me.traffic().direct_transfers, 1);
    }
    me.barrier();
    (0..2).for_each(|_| _ = role.linked_pair(role.config()));
}

/// More links than have receive buffers of their own.
fn links_share_the_receive_buffers(role: Role) {
    const LINKS: u64 = 36;
    if role.id == 0 {
        let mut me = role.open(role.config());
        role.tell_address(1, me.address());
        for tag in (0..LINKS).map(Tag) {
            let receive = me.start_receive(None, tag, 8);
            let client = me.wait_pattern(receive, tag.0, 8).peer.unwrap();
            me.send_pattern(client, tag, 8);
        }
        assert_eq!(me.traffic().links, LINKS);
        assert_eq!(me.next_event(), None);
        return role.tell(1, ());
    }
    let address = role.hear_address(0);
    for tag in (0..LINKS).map(Tag) {
        let mut me = role.open(role.config());
        let server = me.peer(&address).unwrap();
        me.send_pattern(server, tag, 8);
        me.receive_pattern(server, tag, 8);
    }
    role.hear::<()>(0);
}

fn expect_peer_down(me: &mut Node, peer: Peer) -> Cause {
    match me.wait_event() {
        Event::PeerDown {
            peer: down, cause, ..
        } if down == peer => cause,
        other => panic!("{other:?}"),
    }
}

/// The receiver starts reading memory whose queue pair has gone with its process.
fn a_killed_lender_is_down_and_is_relinked(role: Role) {
    if role.id == 1 {
        let mut me = role.open(role.config());
        let peer = me.peer(&role.hear_address(0)).unwrap();
        me.send_pattern(peer, Tag(role.life as u64), MIB);
        return;
    }
    let mut me = role.open(role.config());
    role.tell_address(1, me.address());
    me.until(|me| me.stats().in_use.unexpected_messages == 1);
    let peer = me.peers().next().unwrap();
    role.kill(1);
    let receive = me.start_receive(None, Tag(0), MIB);
    assert_eq!(me.wait_err(receive), Error::PeerDown(Cause::Reset));
    assert_eq!(expect_peer_down(&mut me, peer), Cause::Reset);
    role.restart(1);
    role.tell_address(1, me.address());
    me.receive_pattern(None, Tag(1), MIB);
}

/// A writer holds an rkey and says nothing, so only the queue pair's end takes the region back.
fn a_lent_region_is_taken_back_by_a_reset(role: Role) {
    let grace = scale::millis(400);
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(grace));
    if role.id == 1 {
        let place = me.hear_region(0).at(0);
        let put = me.start(Operation::put(peer, me.patterned(1, MIB), place));
        me.push();
        role.hear::<()>(0);
        assert_eq!(me.wait_err(put), Error::RegionClosed);
        return me.send_pattern(peer, Tag(2), MIB);
    }
    let region = me.expose(me.poisoned(MIB));
    me.until(|me| me.stats().in_use.fragments == 1);
    let (start, ending) = (Instant::now(), region.deregister());
    me.until(|_| ending.is_done());
    assert!(
        start.elapsed() >= grace / 2,
        "the region came back while the peer could write it"
    );
    let Ok(Some(buffer)) = ending.finish() else {
        panic!("no buffer")
    };
    role.tell(1, ());
    me.receive_pattern(None, Tag(2), MIB);
    pattern::check_poison(&buffer);
    assert_eq!((me.traffic().links, me.traffic().reconnects), (1, 1));
}

fn shell(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}");
}

/// Adds a Soft-RoCE device, on an interface that leads nowhere.
fn add_device(name: &str, address: &str) {
    shell(&format!(
        "ip link add {name}_net type dummy
         ip address add {address}/32 dev {name}_net
         ip link set {name}_net up
         rdma link add {name} type rxe netdev {name}_net"
    ));
}

fn a_port_that_flaps_only_delays_its_links(role: Role) {
    let set_port = |is_up| match (stand_in::is_in_use(), is_up) {
        (true, _) => stand_in::set_port(0, is_up),
        (false, false) => shell("ip link set falling_net down"),
        (false, true) => shell(
            "ip link set falling_net up; until rdma link show falling/1 | grep -q ACTIVE; do :; done",
        ),
    };
    if stand_in::is_in_use() {
        stand_in::plug_in("falling");
    } else if role.id == 0 {
        add_device("falling", "198.51.100.1");
    }
    role.barrier();
    let (mut me, peer) = role.linked_pair(role.config().rdma_device("falling"));
    me.barrier();
    if role.id == 1 {
        // It does not poll meanwhile, so the other end can only learn from its own port.
        role.hear::<()>(0);
        return me.send_pattern(peer, Tag(1), MIB);
    }
    let receive = me.start_receive(peer, Tag(1), MIB);
    set_port(false);
    me.until(|me| me.peer_stats(peer).unwrap().reconnecting);
    set_port(true);
    role.tell(1, ());
    me.wait_pattern(receive, 1, MIB);
    assert_eq!((me.traffic().links, me.next_event()), (1, None));
}

/// Each device is on an interface that leads nowhere.
fn an_unreachable_port_gives_way_to_tcp(role: Role) {
    let name = ["island0", "island1"][role.id];
    add_device(name, &format!("203.0.113.{}", role.id + 1));
    let both = [Transport::Verbs, Transport::Tcp];
    let config = role.config().transports(both).rdma_device(name);
    let (mut me, peer) = role.pair(config.rdma_timeout(scale::millis(16)));
    me.expect_transports(&[Transport::Tcp]);
    me.greet(peer, role.id == 0);
    assert!(role.output().contains("rdma_device"));
    assert_eq!((me.traffic().links, me.next_event()), (1, None));
}
