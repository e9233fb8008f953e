//! Links that have several ports at both ends, and links that get a lost port back.

use std::ffi::c_int;
use std::time::Duration;

use spinwire::{Config, Error, Memory, Operation, Peer, RemoteAddress, Tag, Transport};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, scale, scenario};

use super::stand_in::{calls, plug_in, posted, set_cable, set_port};
use super::{add_device, limit_locked_memory};

/// They all need the stand-in.
pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(messages_are_spread_by_measured_speed),
        scenario!(puts_and_gets_are_spread_with_their_target_stopped),
        scenario!(a_put_on_a_rail_has_landed_when_its_target_hears_of_it),
        scenario!(a_cancelled_put_leaves_no_write_on_its_way_along_a_rail),
        scenario!(raw_memory_is_registered_once_on_each_port),
        scenario!(only_busy_links_get_rails_and_only_between_unused_ports_that_meet),
        scenario!(a_rail_that_fails_costs_a_delay_and_is_tried_again),
        scenario!(spread_operations_let_go_of_their_memory),
        scenario!(a_region_that_is_lent_on_rails_comes_back),
        scenario!(rails_give_way_where_locked_memory_is_short),
        scenario!(a_link_returns_from_tcp_to_its_port),
        scenario!(a_link_returns_to_the_faster_port),
    ]
}

const LEN: usize = 2 * MIB;
/// The ports are slow enough that the load on the machine does not decide their speeds.
const TWINS: &str = "a,fabric=1,speed=100 b,fabric=2,speed=100";
const FAILED: &str = "has failed, and will be tried again";
const BOTH: [Transport; 2] = [Transport::Verbs, Transport::Tcp];

/// No load on the machine makes a lease run out, and a cut cable shows within 60 ms.
fn config(role: Role) -> Config {
    let config = role.config().cancel_grace(Duration::from_secs(32));
    config.rdma_timeout(Duration::from_millis(8))
}

/// Both roles repeat `step` until `is_done` holds in both.
fn repeat(me: &mut Node, mut step: impl FnMut(&mut Node), is_done: impl Fn(&Node) -> bool) {
    loop {
        step(me);
        let (other, is_done) = (me.role.other(), is_done(me));
        me.role.tell(other, is_done);
        if me.hear::<bool>(other) && is_done {
            return;
        }
    }
}

fn pass(me: &mut Node, peer: Peer, sender: usize, len: usize) {
    match me.role.id == sender {
        true => me.send_pattern(peer, Tag(len as u64), len),
        false => me.receive_pattern(peer, Tag(len as u64), len),
    }
}

fn logged(me: &Node, text: &str) -> usize {
    me.role.output().matches(text).count()
}

/// Role 1 sends until one more message has used the link's second port.
fn use_rail(me: &mut Node, peer: Peer) {
    let before = me.stats().verbs.rail_bytes;
    let has_used = |me: &Node| me.role.id == 1 || me.stats().verbs.rail_bytes > before;
    repeat(me, |me| pass(me, peer, 1, LEN), has_used);
}

fn pair_with_rail(role: Role, devices: &str, config: Config) -> (Node, Peer) {
    plug_in(devices);
    let (mut me, peer) = role.linked_pair(config);
    use_rail(&mut me, peer);
    (me, peer)
}

/// The bytes that `work` reads and writes on each of two ports.
fn carried(work: impl FnOnce()) -> [usize; 2] {
    let before = [0, 1].map(|port| posted(port, false));
    work();
    [0, 1].map(|port| posted(port, false) - before[port as usize])
}

#[track_caller]
fn assert_shared([first, second]: [usize; 2], least: f64, most: f64) {
    let share = second as f64 / (first + second) as f64;
    assert!((least..most).contains(&share), "{first} and {second} bytes");
}

/// The ports all claim one rate. The bounds are wide, since the load on the machine blurs their speeds.
fn messages_are_spread_by_measured_speed(role: Role) {
    for (speeds, least, most) in [
        ([100, 100], 0.25, 0.75),
        ([60, 6], 0.002, 0.25),
        ([12, 120], 0.75, 0.998),
    ] {
        let [a, b] = speeds;
        // A process opens a device of one name only once.
        let devices = format!("a{a},fabric=1,speed={a} b{b},fabric=2,speed={b}");
        let (mut me, peer) = pair_with_rail(role, &devices, config(role));
        (0..4).for_each(|_| pass(&mut me, peer, 1, LEN));
        let (registrations, sent) = (me.stats().verbs.registrations, posted(1, true));
        let bytes = carried(|| (0..8).for_each(|_| pass(&mut me, peer, 1, LEN)));
        assert_eq!(me.stats().verbs.registrations, registrations);
        let middling = carried(|| pass(&mut me, peer, 1, 256 * KIB));
        assert!(b > 6 || middling[1] == 0, "{middling:?}");
        let small = carried(|| {
            [8, 8 * KIB, 100 * KIB]
                .into_iter()
                .for_each(|len| pass(&mut me, peer, 1, len))
        });
        if role.id == 0 {
            assert_shared(bytes, least, most);
            assert_eq!((bytes[0] + bytes[1]) / KIB, 8 * LEN / KIB);
        }
        assert_eq!((small[1], posted(1, true)), (0, sent));
        assert_eq!(me.traffic().direct_fallbacks, 0);
    }
}

/// The first access asks for the loan on the trunk, and the second on the rail.
fn borrow(me: &mut Node, peer: Peer) -> RemoteAddress {
    let place = me.hear_region(1).at(0);
    (0..4).for_each(|_| _ = me.run(Operation::get(peer, me.poisoned(LEN), place)));
    place
}

fn put_and_get(me: &mut Node, peer: Peer, place: RemoteAddress, seed: u64) {
    me.run(Operation::put(peer, me.patterned(seed, LEN), place));
    let get = me.start(Operation::get(peer, me.poisoned(LEN), place));
    me.wait_pattern(get, seed, LEN);
}

fn puts_and_gets_are_spread_with_their_target_stopped(role: Role) {
    let (mut me, peer) = pair_with_rail(role, TWINS, config(role));
    if role.id == 1 {
        let region = me.expose(me.poisoned(LEN));
        me.barrier();
        return pattern::check(9, &me.deregister(region));
    }
    let place = borrow(&mut me, peer);
    role.stop(1);
    let bytes = carried(|| (1..4).for_each(|seed| put_and_get(&mut me, peer, place, seed)));
    assert_shared(bytes, 0.2, 0.8);
    // More than a link runs at once, which a flush must wait for on both ports.
    let puts =
        Vec::from_iter((0..6).map(|_| me.start(Operation::put(peer, me.patterned(9, LEN), place))));
    me.run(Operation::flush(peer));
    assert!(puts.iter().all(|&put| !me.is_pending(put)));
    me.wait_all(puts);
    role.resume(1);
    me.barrier();
}

/// A real driver refuses a key of another device. Each device here reaches only itself.
pub fn rails_work_on_a_real_driver(role: Role) {
    add_device(
        &format!("rail{}", role.id),
        &format!("198.18.{}.1", role.id),
    );
    // SAFETY: no other thread of a role reads the environment while it has no endpoint at work.
    unsafe { std::env::remove_var("SPINWIRE_RDMA_DEVICE") };
    role.barrier();
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(32)));
    use_rail(&mut me, peer);
    if role.id == 1 {
        let region = me.expose(me.poisoned(LEN));
        me.barrier();
        return pattern::check(1, &me.deregister(region));
    }
    let (place, before) = (borrow(&mut me, peer), me.stats().verbs.rail_bytes);
    while me.stats().verbs.rail_bytes == before {
        put_and_get(&mut me, peer, place, 1);
    }
    me.barrier();
}

/// A put with side data is written under an rkey, and then announced on the trunk.
fn a_put_on_a_rail_has_landed_when_its_target_hears_of_it(role: Role) {
    let devices = "a,fabric=1,lags=1 b,fabric=2,lags=1";
    let (mut me, peer) = pair_with_rail(role, devices, config(role));
    if role.id == 1 {
        let (region, mut bytes) = (me.expose(me.poisoned(LEN)), vec![0; LEN]);
        for seed in 1..4 {
            me.wait_any().result.unwrap();
            region.read(0, &mut bytes).unwrap();
            pattern::check(seed, &bytes);
            me.barrier();
        }
        return;
    }
    let place = me.hear_region(1).at(0);
    let bytes = carried(|| {
        for seed in 1..4 {
            me.run(Operation::put(peer, me.patterned(seed, LEN), place).data(seed));
            me.barrier();
        }
    });
    assert!(bytes[1] > KIB, "{bytes:?}");
}

fn a_cancelled_put_leaves_no_write_on_its_way_along_a_rail(role: Role) {
    let devices = "a,fabric=1,lags=1,speed=20 b,fabric=2,lags=1,speed=20";
    let (mut me, peer) = pair_with_rail(role, devices, config(role));
    if role.id == 1 {
        let (region, mut bytes) = (me.expose(me.poisoned(LEN)), vec![POISON; LEN]);
        pass(&mut me, peer, 0, 8);
        region.write(0, &bytes).unwrap();
        // Its reads on the rail would push a late write into memory.
        pass(&mut me, peer, 1, LEN);
        region.read(0, &mut bytes).unwrap();
        return pattern::check_poison(&bytes);
    }
    let (place, before) = (me.hear_region(1).at(0), posted(1, false));
    let put = me.start(Operation::put(peer, me.patterned(1, LEN), place).data(1));
    me.until(|_| posted(1, false) > before + KIB);
    me.cancel(put);
    assert!(matches!(me.wait_err(put), Error::Cancelled(_)));
    pass(&mut me, peer, 0, 8);
    pass(&mut me, peer, 1, LEN);
}

fn raw_memory_is_registered_once_on_each_port(role: Role) {
    let (mut me, peer) = pair_with_rail(role, TWINS, config(role));
    let (mut bytes, before) = (vec![0; LEN], me.stats().verbs.registrations);
    let moved = carried(|| {
        for seed in 0..6 {
            let sends = seed % 2 == role.id as u64;
            pattern::fill(if sends { seed } else { 99 }, &mut bytes);
            // SAFETY: the bytes stay untouched until the operation has ended.
            let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), LEN) };
            me.run(match sends {
                true => Operation::send(peer, Tag(seed), memory),
                false => Operation::receive(peer, Tag(seed), memory),
            });
            pattern::check(seed, &bytes);
        }
    });
    assert_shared(moved, 0.1, 0.9);
    assert_eq!(me.stats().verbs.registrations - before, 2);
}

fn only_busy_links_get_rails_and_only_between_unused_ports_that_meet(role: Role) {
    // Only `a` and `c` meet, and the second host has those in other places.
    let devices = [
        "a,rate=200,fabric=1 b,fabric=2 c,fabric=3",
        "c,fabric=3 d,fabric=4 a,rate=200,fabric=1",
    ];
    plug_in(devices[role.id]);
    let (mut me, peer) = role.linked_pair(config(role));
    (0..50).for_each(|_| pass(&mut me, peer, 1, 100 * KIB));
    pass(&mut me, peer, 1, LEN);
    me.poll_for(scale::millis(20));
    assert_eq!(calls(role, "create_qp"), ["device=a"]);
    me.barrier();
    use_rail(&mut me, peer);
    pass(&mut me, peer, 1, LEN);
    // The port that leads nowhere has had its probes at most.
    assert!(posted(1, false) < 64 * KIB);
    assert_eq!(me.traffic().direct_fallbacks, 0);
    let on_a = calls(role, "create_qp")
        .into_iter()
        .filter(|it| it == "device=a");
    assert_eq!(on_a.count(), 1);
    assert!(!role.output().contains("does not reach"));

    plug_in(["one,fabric=5", "x,fabric=5 y,fabric=5"][role.id]);
    let before = calls(role, "create_qp").len();
    let (mut me, peer) = role.linked_pair(config(role));
    (0..4).for_each(|_| pass(&mut me, peer, 1, LEN));
    assert_eq!(calls(role, "create_qp").len(), before + 1);
}

/// Either end's port goes down, or a cable is cut, with a message, a put and a get on their way.
fn a_rail_that_fails_costs_a_delay_and_is_tried_again(role: Role) {
    type Switch = fn(c_int, bool);
    let cases: [(usize, Switch); 3] = [(0, set_port), (1, set_port), (0, set_cable)];
    for (case, (victim, set)) in cases.into_iter().enumerate() {
        let (mut me, peer) = pair_with_rail(role, TWINS, config(role));
        let mut region = None;
        if role.id == 1 {
            region = Some(me.expose(me.patterned(1, 2 * LEN)));
            let send = me.start_send(peer, Tag(1), LEN);
            me.hear::<()>(0);
            set(1, victim != 1);
            role.tell(0, ());
            me.wait_ok(send);
        } else {
            let place = me.hear_region(1);
            (0..4).for_each(|_| _ = me.run(Operation::get(peer, me.poisoned(LEN), place.at(0))));
            let put = Operation::put(peer, me.patterned(2, LEN), place.at(LEN as u64));
            let get = Operation::get(peer, me.poisoned(LEN), place.at(0));
            let ops = [
                me.start(put),
                me.start(get),
                me.start_receive(peer, Tag(1), LEN),
            ];
            me.turn();
            set(1, victim != 0);
            role.tell(1, ());
            role.hear::<()>(1);
            me.wait_ok(ops[0]);
            assert!(me.wait_ok(ops[1]).bytes() == &pattern::bytes(1, 2 * LEN)[..LEN]);
            me.wait_pattern(ops[2], 1, LEN);
        }
        repeat(
            &mut me,
            |me| pass(me, peer, 1, LEN),
            |me| logged(me, FAILED) > case,
        );
        if let Some(region) = region {
            pattern::check(2, &me.deregister(region)[LEN..]);
        }
        // It is tried in vain meanwhile.
        let bytes = carried(|| (0..6).for_each(|_| pass(&mut me, peer, 1, LEN)));
        assert!(bytes[1] < 64 * KIB, "{bytes:?}");
        me.barrier();
        set(1, true);
        use_rail(&mut me, peer);
        assert_eq!(
            (me.traffic().reconnects, logged(&me, FAILED)),
            (0, case + 1)
        );
    }
}

fn spread_operations_let_go_of_their_memory(role: Role) {
    let config = role.config().rdma_timeout(scale::seconds(60));
    let (mut me, peer) = pair_with_rail(role, TWINS, config.cancel_grace(scale::millis(800)));
    if role.id == 1 {
        let _region = me.expose(me.patterned(1, LEN));
        let send = me.start_send(peer, Tag(1), LEN);
        assert_eq!(me.wait_err(send), Error::Withdrawn);
        return me.barrier();
    }
    let place = borrow(&mut me, peer);
    let get = Operation::get(peer, me.poisoned(LEN), place);
    let receive = Operation::receive(peer, Tag(1), me.poisoned(LEN));
    // The receive is stuck on the rail, and only a reset takes its memory back.
    for (operation, is_stuck) in [(get, false), (receive, true)] {
        set_cable(1, !is_stuck);
        let (before, op) = (posted(1, false), me.start(operation));
        me.until(|_| posted(1, false) > before + KIB);
        me.cancel(op);
        let done = me.wait(op);
        assert!(matches!(done.result, Err(Error::Cancelled(_))), "{done:?}");
        let mut buffer = done.buffer.unwrap();
        buffer.fill(POISON);
        set_cable(1, true);
        put_and_get(&mut me, peer, place, 1);
        pattern::check_poison(&buffer);
        assert_eq!(me.traffic().reconnects, u64::from(is_stuck));
    }
    me.barrier();
}

/// With this grace, a loan that had to run out would outlast the watchdog.
fn a_region_that_is_lent_on_rails_comes_back(role: Role) {
    let config = config(role).cancel_grace(scale::seconds(800));
    let (mut me, peer) = pair_with_rail(role, TWINS, config);
    if role.id == 1 {
        let region = me.expose(me.poisoned(LEN));
        me.hear::<()>(0);
        let mut buffer = me.deregister(region);
        buffer.fill(POISON);
        me.barrier();
        return pattern::check_poison(&buffer);
    }
    let place = borrow(&mut me, peer);
    assert!(carried(|| put_and_get(&mut me, peer, place, 1))[1] > KIB);
    role.tell(1, ());
    let put = |me: &mut Node| me.outcome(Operation::put(peer, me.patterned(2, LEN), place));
    let refusal = std::iter::repeat_with(|| put(&mut me)).find_map(Result::err);
    assert_eq!(refusal, Some(Error::RegionClosed));
    me.barrier();
    assert_eq!((me.traffic().reconnects, logged(&me, FAILED)), (0, 0));
}

/// Two buffers fit once, and not once for each port.
fn rails_give_way_where_locked_memory_is_short(role: Role) {
    if role.id == 0 {
        limit_locked_memory(8 * MIB);
    }
    let (mut me, peer) = pair_with_rail(role, "a,fabric=1 b,fabric=2", config(role));
    let mut buffers = [me.poisoned(LEN), me.poisoned(LEN)].map(Some);
    let mut round = |me: &mut Node| {
        for buffer in &mut buffers {
            if role.id == 1 {
                me.send_pattern(peer, Tag(1), LEN);
                continue;
            }
            let receive = me.start(Operation::receive(peer, Tag(1), buffer.take().unwrap()));
            *buffer = me.wait_pattern(receive, 1, LEN).buffer;
        }
        (
            me.stats().verbs.registrations,
            me.traffic().direct_fallbacks,
        )
    };
    let counts = [(); 6].map(|()| round(&mut me));
    assert_eq!(counts[2], counts[5]);
}

fn a_link_returns_from_tcp_to_its_port(role: Role) {
    for victim in [0, 1] {
        plug_in("only");
        let (mut me, peer) = role.linked_pair(config(role).transports(BOTH));
        me.expect_transports(&BOTH);
        let mut tag = 0;
        let mut step = |me: &mut Node| {
            for (sender, len) in [(0, 8), (1, 100 * KIB), (0, MIB), (1, 8)] {
                tag += 1;
                match role.id == sender {
                    true => me.send_pattern(peer, Tag(tag), len),
                    false => me.receive_pattern(peer, Tag(tag), len),
                }
            }
        };
        let is_on = |it| move |me: &Node| me.peer_stats(peer).unwrap().transport == Some(it);
        set_port(0, role.id != victim);
        repeat(&mut me, &mut step, is_on(Transport::Tcp));
        // Long enough for a try that is in vain.
        me.poll_for(Duration::from_millis(150));
        (0..4).for_each(|_| step(&mut me));
        set_port(0, true);
        repeat(&mut me, &mut step, is_on(Transport::Verbs));
        assert!(carried(|| step(&mut me))[0] >= 100 * KIB);
        let traffic = me.traffic();
        assert_eq!(
            (traffic.links, traffic.reconnects, me.next_event()),
            (1, 1, None)
        );
    }
}

fn a_link_returns_to_the_faster_port(role: Role) {
    let devices = "fast,rate=200,fabric=1 slow,rate=40,fabric=2";
    let (mut me, peer) = pair_with_rail(role, devices, config(role));
    let is_on = |port| {
        move |me: &mut Node| {
            let before = posted(port, true);
            (0..2).for_each(|sender| pass(me, peer, sender, 4 * KIB));
            posted(port, true) - before >= 4 * KIB
        }
    };
    for port in [1, 0] {
        set_port(0, port == 0 || role.id == 0);
        let has_moved = std::cell::Cell::new(false);
        let step = |me: &mut Node| {
            pass(me, peer, 1, LEN);
            has_moved.set(is_on(port)(me));
        };
        repeat(&mut me, step, |_| has_moved.get());
    }
    use_rail(&mut me, peer);
    assert_eq!((me.traffic().links, me.traffic().reconnects), (1, 1));
}
