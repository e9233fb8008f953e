//! Puts and gets to a region that its target has lent, and what closing the region does to them.

use std::time::{Duration, Instant};

use spinwire::{
    Error, Level, Operation, Peer, RemoteAddress, RemoteRegion, Rights, Route, Tag, Transport,
};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, scale, scenario};

use super::stand_in;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        scenario!(puts_and_gets_need_nothing_of_a_stopped_target),
        scenario!(flushes_and_fences_wait_for_the_device),
        scenario!(a_loan_is_returned_at_once_by_a_peer_that_polls),
        scenario!(a_loan_that_was_never_used_ends_at_once),
        scenario!(a_loan_runs_out_while_its_borrower_is_stopped),
        scenario!(an_access_that_meets_a_closed_flag_goes_to_the_target),
        scenario!(a_cancelled_access_lets_go_of_its_memory),
    ];
    if stand_in::is_in_use() {
        all.push(scenario!(a_cancel_does_not_wait_for_a_device_that_is_stuck));
        all.push(scenario!(accesses_outlive_their_port));
    }
    all
}

/// A lease then lasts for a second, so that no load on the machine makes one run out unasked.
const LONG_GRACE: Duration = Duration::from_secs(32);

/// The first access asks for the loan, and the second starts to use it.
fn borrow(me: &mut Node, peer: Peer, region: RemoteRegion) -> RemoteAddress {
    (0..2).for_each(|_| _ = me.run(Operation::get(peer, me.poisoned(8), region.at(0))));
    region.at(0)
}

/// How many there have been since the region was borrowed.
fn one_sided(me: &Node) -> u64 {
    me.traffic().routes[Route::OneSided] - 1
}

fn puts_and_gets_need_nothing_of_a_stopped_target(role: Role) {
    const SIZES: [usize; 5] = [1, 8, 8 * KIB, 8 * KIB + 1, MIB];
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(LONG_GRACE));
    if role.id == 1 {
        let region = me.expose(me.poisoned(MIB));
        me.barrier();
        assert_eq!(me.stats().verbs.registrations, 1);
        return pattern::check(MIB as u64, &me.deregister(region));
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    role.stop(1);
    for len in SIZES {
        let (before, seed) = (me.stats().verbs, len as u64);
        me.run(Operation::put(peer, me.patterned(seed, len), place));
        me.run(Operation::flush(peer));
        let get = me.start(Operation::get(peer, me.poisoned(len), place));
        me.wait_pattern(get, seed, len);
        let (after, is_short) = (me.stats().verbs, len <= 8 * KIB);
        let copied = after.bytes_copied - before.bytes_copied;
        assert_eq!(copied, if is_short { 2 * seed } else { 0 });
        // Each fragment follows a read of the flag, and a put's is followed by one. A lease that has
        // run out takes one more.
        let least = 5 * len.div_ceil(256 * KIB) as u64;
        let posted = after.work_requests - before.work_requests;
        assert!(
            (least..=least + 2).contains(&posted),
            "{posted} for {len} bytes"
        );
    }
    assert_eq!(one_sided(&me), 2 * SIZES.len() as u64);
    role.resume(1);
    me.barrier();
}

/// A small access would overtake a large one each time, but for the fence.
fn flushes_and_fences_wait_for_the_device(role: Role) {
    const LEN: usize = 4 * MIB;
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(LONG_GRACE));
    if role.id == 1 {
        let region = me.expose(me.poisoned(LEN));
        me.receive_pattern(peer, Tag(1), 8);
        let mut bytes = vec![0; LEN];
        region.read(0, &mut bytes).unwrap();
        return pattern::check(3, &bytes);
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    let put = |me: &mut Node, seed| {
        me.start(Operation::put(peer, me.patterned(seed, LEN), place).level(Level::Reusable))
    };
    role.stop(1);
    let first = put(&mut me, 1);
    me.run(Operation::flush(peer));
    assert!(!me.is_pending(first));
    let (second, fence) = (put(&mut me, 2), me.start(Operation::fence(peer)));
    let end = me.run(Operation::get(
        peer,
        me.poisoned(8),
        region.at(LEN as u64 - 8),
    ));
    assert_eq!(end.bytes(), &pattern::bytes(2, LEN)[LEN - 8..]);
    role.resume(1);
    let (third, last_fence) = (put(&mut me, 3), me.start(Operation::fence(peer)));
    me.send_pattern(peer, Tag(1), 8);
    me.wait_all([first, second, fence, third, last_fence]);
    assert_eq!(one_sided(&me), 4);
}

/// With this grace, a loan that had to run out would outlast the watchdog.
fn a_loan_is_returned_at_once_by_a_peer_that_polls(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::seconds(800)));
    if role.id == 1 {
        let region = me.expose(me.poisoned(8));
        me.barrier();
        pattern::check(1, &me.deregister(region));
        me.barrier();
        return me.barrier();
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    me.run(Operation::put(peer, me.patterned(1, 8), place));
    me.barrier();
    me.barrier();
    let late = me.outcome(Operation::put(peer, me.patterned(2, 8), place));
    assert_eq!((late, one_sided(&me)), (Err(Error::RegionClosed), 1));
    me.barrier();
}

fn a_loan_that_was_never_used_ends_at_once(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(LONG_GRACE));
    if role.id == 1 {
        let region = me.expose(me.poisoned(8));
        me.hear::<()>(0);
        let buffer = region.deregister().finish().unwrap().unwrap();
        role.tell(0, ());
        role.hear::<()>(0);
        me.barrier();
        return pattern::check_poison(&buffer);
    }
    let place = me.hear_region(1).at(0);
    me.run(Operation::get(peer, me.poisoned(8), place));
    role.tell(1, ());
    role.hear::<()>(1);
    let late = me.start(Operation::put(peer, me.patterned(1, 8), place));
    role.tell(1, ());
    assert_eq!(me.wait_err(late), Error::RegionClosed);
    let traffic = me.traffic();
    assert_eq!((traffic.routes[Route::OneSided], traffic.links), (1, 1));
    me.barrier();
}

/// Neither endpoint is polled meanwhile, so the borrower still has its lease when it next puts.
fn a_loan_runs_out_while_its_borrower_is_stopped(role: Role) {
    let grace = scale::seconds(1);
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(grace));
    if role.id == 1 {
        let region = me.expose(me.poisoned(MIB));
        me.hear::<()>(0);
        role.stop(0);
        let (start, closing) = (Instant::now(), region.deregister());
        while !closing.is_done() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(start.elapsed() >= grace / 8, "the region was not lent");
        let buffer = closing.finish().unwrap().unwrap();
        role.resume(0);
        role.tell(0, ());
        role.hear::<()>(0);
        me.barrier();
        return pattern::check_poison(&buffer);
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    role.tell(1, ());
    role.hear::<()>(1);
    let put = me.start(Operation::put(peer, me.patterned(1, MIB), place));
    let flush = me.start(Operation::flush(peer));
    me.poll_for(scale::millis(20));
    role.tell(1, ());
    assert_eq!(
        [put, flush].map(|op| me.wait_err(op)),
        [Error::RegionClosed; 2]
    );
    assert_eq!(me.outcome(Operation::flush(peer)), Ok(()));
    assert_eq!((one_sided(&me), me.traffic().links), (1, 1));
    me.barrier();
}

/// The key names another region by then, and the lease is fresh and has not been recalled.
fn an_access_that_meets_a_closed_flag_goes_to_the_target(role: Role) {
    const KEY: u64 = 7;
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(LONG_GRACE));
    if role.id == 1 {
        let open = |me: &Node, seed| {
            (me.domain()).register_with_key(me.patterned(seed, 128), Rights::READ_WRITE, KEY)
        };
        let old = open(&me, 1).unwrap();
        role.tell(0, ());
        me.hear::<()>(0);
        let (closing, new) = (old.deregister(), open(&me, 2).unwrap());
        role.tell(0, ());
        role.hear::<()>(0);
        me.barrier();
        me.until(|_| closing.is_done());
        return pattern::check(3, &me.deregister(new)[64..]);
    }
    me.hear::<()>(1);
    let region = RemoteRegion::from_key(KEY);
    let place = borrow(&mut me, peer, region);
    role.tell(1, ());
    role.hear::<()>(1);
    let get = me.start(Operation::get(peer, me.poisoned(64), place));
    let put = me.start(Operation::put(peer, me.patterned(3, 64), region.at(64)));
    me.poll_for(scale::millis(20));
    assert!(me.is_pending(get) && me.is_pending(put));
    role.tell(1, ());
    assert_eq!(me.wait_ok(get).bytes(), &pattern::bytes(2, 128)[..64]);
    me.wait_ok(put);
    assert_eq!((one_sided(&me), me.traffic().links), (2, 1));
    me.barrier();
}

fn a_cancelled_access_lets_go_of_its_memory(role: Role) {
    const LEN: usize = 6 * MIB;
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(LONG_GRACE));
    if role.id == 1 {
        let region = me.expose(me.patterned(1, LEN));
        me.barrier();
        return pattern::check(1, &me.deregister(region));
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    role.stop(1);
    for access in [
        Operation::put(peer, me.patterned(1, LEN), place),
        Operation::get(peer, me.poisoned(LEN), place),
    ] {
        let op = me.start(access);
        me.push();
        me.cancel(op);
        let done = me.wait(op);
        assert!(matches!(done.result, Err(Error::Cancelled(_))), "{done:?}");
        let mut buffer = done.buffer.unwrap();
        buffer.fill(POISON);
        // The device has finished with everything earlier once this has ended.
        me.run(Operation::get(peer, me.poisoned(8), place));
        pattern::check_poison(&buffer);
    }
    assert_eq!((one_sided(&me), me.traffic().links), (4, 1));
    role.resume(1);
    me.barrier();
}

/// The target's port goes down, and the device would go on trying for longer than the watchdog waits.
fn a_cancel_does_not_wait_for_a_device_that_is_stuck(role: Role) {
    let config = role.config().rdma_timeout(scale::seconds(60));
    let (mut me, peer) = role.linked_pair(config.cancel_grace(scale::millis(400)));
    if role.id == 1 {
        let _region = me.expose(me.poisoned(MIB));
        me.hear::<()>(0);
        stand_in::set_port(0, false);
        role.tell(0, ());
        role.hear::<()>(0);
        return stand_in::set_port(0, true);
    }
    let region = me.hear_region(1);
    let place = borrow(&mut me, peer, region);
    role.tell(1, ());
    role.hear::<()>(1);
    let put = me.start(Operation::put(peer, me.patterned(1, MIB), place));
    me.poll_for(scale::millis(10));
    me.cancel(put);
    assert!(matches!(me.wait_err(put), Error::Cancelled(_)));
    role.tell(1, ());
}

/// The target's port goes down under them, and the link moves to a second port, or else to TCP.
fn accesses_outlive_their_port(role: Role) {
    let both = [Transport::Verbs, Transport::Tcp];
    for (devices, next) in [("fast,rate=200 slow", both[0]), ("only", both[1])] {
        stand_in::plug_in(devices);
        let config = role.config().transports(both).cancel_grace(LONG_GRACE);
        let (mut me, peer) = role.linked_pair(config.rdma_timeout(Duration::from_millis(8)));
        me.expect_transports(&both);
        if role.id == 1 {
            let region = me.expose(me.patterned(1, 2 * MIB));
            me.hear::<()>(0);
            stand_in::set_port(0, false);
            role.tell(0, ());
            role.hear::<()>(0);
            me.barrier();
            pattern::check(2, &me.deregister(region)[MIB..]);
            stand_in::set_port(0, true);
            continue;
        }
        let region = me.hear_region(1);
        let place = borrow(&mut me, peer, region);
        role.tell(1, ());
        role.hear::<()>(1);
        let gets =
            [8, MIB].map(|len| (me.start(Operation::get(peer, me.poisoned(len), place)), len));
        let put = me.start(Operation::put(
            peer,
            me.patterned(2, MIB),
            region.at(MIB as u64),
        ));
        let flush = me.start(Operation::flush(peer));
        me.push();
        role.tell(1, ());
        me.wait_all([flush, put]);
        for (get, len) in gets {
            assert_eq!(me.wait_ok(get).bytes(), &pattern::bytes(1, 2 * MIB)[..len]);
        }
        assert_eq!(me.peer_stats(peer).unwrap().transport, Some(next));
        assert_eq!((one_sided(&me), me.traffic().links), (3, 1));
        me.barrier();
    }
}
