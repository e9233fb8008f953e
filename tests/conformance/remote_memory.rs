//! Puts and gets: ordering, acknowledgements, refusals, and the life of a region.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use spinwire::{
    AtomicOp, Counter, Domain, Element, Endpoint, Error, Kind, Level, Operation, Peer, Region,
    RemoteAddress, RemoteRegion, Rights, Tag,
};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scale, scenario};

use crate::cancelling::take_turns;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(put_with_side_data),
        scenario!(fence_orders_puts_gets_and_sends),
        scenario!(a_fence_waits_for_a_send_that_lacks_credit),
        scenario!(put_levels),
        scenario!(counters_and_silent_operations),
        scenario!(flush_costs_one_acknowledgement),
        scenario!(refusals_touch_nothing),
        scenario!(flush_reports_a_refusal_once),
        scenario!(deregistration_in_flight),
        scenario!(a_taken_flag_stays_down).only(Variant::is_plain),
        #[cfg(target_arch = "x86_64")]
        crate::store_buffer::scenario(),
        scenario!(mapped_regions),
        scenario!(a_dynamic_region_holds_only_what_is_attached),
        scenario!(one_region_through_two_endpoints),
    ]
}

const SMALL_AND_LARGE: [usize; 2] = [64, 300 * KIB];

fn contents(region: &Region, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

fn put_with_side_data(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        let place = me.hear_region(1).at(24);
        for len in [0, 64, MIB] {
            me.run(Operation::put(peer, me.poisoned(len), place));
            me.run(Operation::put(peer, me.patterned(1, len), place).data(!(len as u64)));
            me.barrier();
        }
        return;
    }
    let region = me.expose(me.poisoned(24 + MIB));
    for len in [0, 64, MIB] {
        let done = me.wait_any();
        assert_eq!(
            (done.kind, done.result, done.peer),
            (Kind::RemotePut, Ok(()), Some(peer))
        );
        assert_eq!(
            (done.tag.0, done.offset, done.len),
            (region.remote().key(), 24, len)
        );
        assert_eq!(done.data, Some(!(len as u64)));
        pattern::check(1, &contents(&region, 24, len));
        me.barrier();
    }
    assert!(me.next_completion().is_none());
}

/// A small operation would overtake a large one each time, but for the fence.
fn fence_orders_puts_gets_and_sends(role: Role) {
    const LEN: usize = 2 * MIB;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let region = me.expose(me.poisoned(LEN));
        me.receive_pattern(peer, Tag(1), 8);
        pattern::check(1, &contents(&region, 0, LEN));
        me.barrier();
        me.barrier();
        return pattern::check(3, &contents(&region, LEN - 8, 8));
    }
    let remote = me.hear_region(1);
    let large_put = |me: &Node, seed| {
        Operation::put(peer, me.patterned(seed, LEN), remote.at(0)).level(Level::Reusable)
    };
    let first = [
        large_put(&me, 1),
        Operation::fence(peer),
        Operation::send(peer, Tag(1), me.patterned(1, 8)),
    ];
    let first = first.map(|operation| me.start(operation));
    me.barrier();
    let second = [
        large_put(&me, 2),
        Operation::fence(peer),
        Operation::get(peer, me.poisoned(LEN), remote.at(0)),
        Operation::fence(peer),
        Operation::put(peer, me.patterned(3, 8), remote.at(LEN as u64 - 8)),
    ];
    let [put, fence, get, rest @ ..] = second.map(|operation| me.start(operation));
    me.wait_pattern(get, 2, LEN);
    me.wait_all(first.into_iter().chain([put, fence]).chain(rest));
    me.barrier();
}

fn a_fence_waits_for_a_send_that_lacks_credit(role: Role) {
    const SENDS: u64 = 20;
    let (mut me, peer) = role.pair(role.config().unexpected_headers(16));
    me.set_policy(|policy| policy.elastic = true);
    role.barrier();
    me.greet(peer, role.id == 0);
    if role.id == 1 {
        let region = me.expose(me.poisoned(16));
        me.barrier();
        assert_eq!(contents(&region, 8, 8), [POISON; 8]);
        (0..SENDS).for_each(|tag| me.receive_pattern(peer, Tag(tag), 8));
        me.barrier();
        return pattern::check(2, &contents(&region, 8, 8));
    }
    let remote = me.hear_region(1);
    let mut all = Vec::from_iter(
        (0..SENDS).map(|tag| me.start(Operation::send(peer, Tag(tag), me.patterned(tag, 8)))),
    );
    // With no fence before it, a put passes those sends.
    let passing = me.start(Operation::put(peer, me.patterned(1, 8), remote.at(0)));
    all.push(me.start(Operation::fence(peer).level(Level::Applied)));
    all.push(me.start(Operation::put(peer, me.patterned(2, 8), remote.at(8))));
    me.wait_all([passing]);
    me.poll_for(Duration::from_millis(20));
    me.barrier();
    me.wait_all(all);
    me.barrier();
}

/// Only a small put at `Reusable` can end while its target is stopped.
fn put_levels(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for len in SMALL_AND_LARGE {
        for level in [Level::Reusable, Level::Received, Level::Applied] {
            if role.id == 1 {
                let region = me.expose(me.poisoned(len));
                me.hear::<()>(0);
                pattern::check(1, &contents(&region, 0, len));
                continue;
            }
            let place = me.hear_region(1).at(0);
            role.stop(1);
            let put = me.start(Operation::put(peer, me.patterned(1, len), place).level(level));
            me.poll_for(scale::millis(10));
            if role.variant != Variant::Verbs {
                assert_eq!(
                    me.is_pending(put),
                    level > Level::Reusable || len > 64,
                    "{level:?}"
                );
            }
            role.resume(1);
            me.wait_ok(put);
            if level < Level::Applied {
                me.run(Operation::flush(peer));
            }
            role.tell(1, ());
        }
    }
}

fn counters_and_silent_operations(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let region = me.expose(me.poisoned(MIB));
    let (remote, counter) = (me.hear_region(role.other()), Counter::new());
    let counted = me.attach_counter(&counter);
    for len in SMALL_AND_LARGE {
        let operations = [
            Operation::receive(peer, Tag(1), me.poisoned(len)),
            Operation::send(peer, Tag(1), me.patterned(1, len)),
            Operation::put(peer, me.patterned(2, len), remote.at(0)),
            Operation::get(peer, me.poisoned(len), remote.at(0)),
            Operation::put(peer, me.poisoned(len), remote.at(MIB as u64)).context(7),
        ];
        for operation in operations {
            me.submit_silent(operation.counter(counted)).unwrap();
        }
    }
    me.until(|_| counter.succeeded() + counter.failed() == 10);
    assert_eq!((counter.succeeded(), counter.failed()), (8, 2));
    for _ in 0..2 {
        let failure = me.next_completion().expect("a silent failure is reported");
        assert_eq!(
            (failure.result, failure.context),
            (Err(Error::OutOfBounds), 7)
        );
        assert!(failure.buffer.is_some());
    }
    assert!(me.next_completion().is_none());
    me.barrier();
    pattern::check(2, &contents(&region, 0, SMALL_AND_LARGE[1]));
}

fn flush_costs_one_acknowledgement(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let bytes = pattern::bytes(1, 8 * scale::count(10_000));
    if role.id == 1 {
        let region = me.expose(me.poisoned(bytes.len()));
        me.barrier();
        return pattern::check(1, &me.deregister(region));
    }
    let (remote, before) = (me.hear_region(1), me.traffic().acks_received);
    for (offset, word) in (0..).step_by(8).zip(bytes.chunks(8)) {
        let put = Operation::put(peer, me.copy_of(word), remote.at(offset));
        me.submit_silent(put.level(Level::Reusable)).unwrap();
        me.turn();
    }
    // The second flush has nothing to ask about.
    (0..2).for_each(|_| _ = me.run(Operation::flush(peer)));
    let acks = me.traffic().acks_received - before;
    assert!(
        acks == 1 || acks == 0 && role.variant == Variant::Verbs,
        "{acks} acknowledgements"
    );
    me.barrier();
}

/// Every kind of access to one place: the writes, and then the reads.
fn accesses(me: &Node, peer: Peer, place: RemoteAddress) -> [Vec<Operation>; 2] {
    let (data, word) = (|len| me.patterned(1, len), Element::U64);
    let mut writes = Vec::from(SMALL_AND_LARGE.map(|len| Operation::put(peer, data(len), place)));
    writes.extend(SMALL_AND_LARGE.map(|len| Operation::put(peer, data(len), place).data(1)));
    writes.push(Operation::atomic(
        peer,
        AtomicOp::Swap,
        word,
        data(64),
        place,
    ));
    writes.push(Operation::fetch_atomic(
        peer,
        AtomicOp::Swap,
        word,
        data(64),
        place,
    ));
    let mut reads = Vec::from(SMALL_AND_LARGE.map(|len| Operation::get(peer, data(len), place)));
    reads.push(Operation::fetch_atomic(
        peer,
        AtomicOp::Read,
        word,
        data(64),
        place,
    ));
    [writes, reads]
}

fn refusals_touch_nothing(role: Role) {
    const RIGHTS: [Rights; 4] = [
        Rights::READ_WRITE,
        Rights::READ,
        Rights::WRITE,
        Rights::READ_WRITE,
    ];
    let (mut me, peer) = role.linked_pair(role.config());
    for allocated in [false, true] {
        if role.id == 1 {
            let [kept @ .., closed] = RIGHTS.map(|rights| {
                let region = match allocated {
                    true => me.domain().allocate(MIB, rights).unwrap(),
                    false => me
                        .domain()
                        .register(me.buffer(MIB).unwrap(), rights)
                        .unwrap(),
                };
                region.write(0, &vec![POISON; MIB]).unwrap();
                me.announce(&region);
                region
            });
            me.barrier();
            drop(closed);
            me.barrier();
            me.barrier();
            kept.iter()
                .for_each(|region| pattern::check_poison(&contents(region, 0, MIB)));
            assert!(
                me.next_completion().is_none(),
                "a refused put was announced"
            );
            continue;
        }
        let [open, read_only, write_only, closed] = RIGHTS.map(|_| me.hear_region(1));
        // Good accesses first, so that whatever is cached for a region is in play.
        for _ in 0..2 {
            for remote in [open, read_only, closed] {
                me.run(Operation::get(peer, me.poisoned(8), remote.at(0)));
            }
            me.run(Operation::put(peer, me.poisoned(8), write_only.at(0)));
        }
        me.barrier();
        me.barrier();
        let cases = [
            (
                RemoteRegion::from_key(!open.key()).at(0),
                0..2,
                Error::BadKey,
            ),
            (open.at(MIB as u64 - 56), 0..2, Error::OutOfBounds),
            (open.at(1 << 32), 0..2, Error::OutOfBounds),
            (open.at(u64::MAX - 7), 0..2, Error::OutOfBounds),
            (read_only.at(0), 0..1, Error::AccessDenied),
            (write_only.at(0), 1..2, Error::AccessDenied),
            (closed.at(0), 0..2, Error::RegionClosed),
        ];
        for (place, groups, refusal) in cases {
            let mut all = Vec::from(accesses(&me, peer, place));
            for operation in all.drain(groups).flatten() {
                let refused = me.start(operation);
                let neighbour = me.start(Operation::get(peer, me.patterned(1, 8), open.at(0)));
                let done = me.wait(refused);
                assert_eq!(done.result, Err(refusal), "{done:?}");
                pattern::check(1, &done.buffer.unwrap());
                pattern::check_poison(me.wait_ok(neighbour).bytes());
            }
        }
        assert_eq!(me.traffic().links, 1);
        me.barrier();
    }
}

fn flush_reports_a_refusal_once(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let _region = me.expose(me.poisoned(MIB));
        return me.barrier();
    }
    let remote = me.hear_region(1);
    for len in SMALL_AND_LARGE {
        let puts = [0, MIB as u64, 0].map(|offset| {
            me.start(
                Operation::put(peer, me.poisoned(len), remote.at(offset)).level(Level::Reusable),
            )
        });
        let flushes = [(); 2].map(|()| me.start(Operation::flush(peer)));
        assert_eq!(
            flushes.map(|op| me.wait(op).result),
            [Err(Error::OutOfBounds), Ok(())]
        );
        let results = puts.map(|op| me.wait(op).result);
        assert!(
            matches!(results, [Ok(()), Ok(()) | Err(Error::OutOfBounds), Ok(())]),
            "{results:?}"
        );
    }
    me.barrier();
}

/// The initiator is stopped in mid-transfer, and the target takes its memory back.
fn deregistration_in_flight(role: Role) {
    let len = scale::size(24 * MIB).max(8 * MIB);
    for kind in [Kind::Put, Kind::Get] {
        let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::millis(200)));
        if role.id == 0 {
            let place = me.hear_region(1).at(0);
            let op = me.start(match kind {
                Kind::Put => Operation::put(peer, me.patterned(2, len), place),
                _ => Operation::get(peer, me.poisoned(len), place),
            });
            take_turns(&mut me);
            role.tell(1, ());
            role.hear::<()>(1);
            let done = me.wait(op);
            match done.result {
                Ok(()) if kind == Kind::Get => pattern::check(1, done.bytes()),
                Ok(()) | Err(Error::RegionClosed) => {}
                Err(error) => panic!("{error:?}"),
            }
            role.tell(1, done.result.is_ok());
            let late = me.outcome(Operation::get(peer, me.poisoned(8), place));
            assert_eq!(late, Err(Error::RegionClosed));
            me.barrier();
        } else {
            let region = me.expose(me.patterned(1, len));
            take_turns(&mut me);
            role.hear::<()>(0);
            role.stop(0);
            assert!(
                me.stats().in_use.operations > 0 || role.variant == Variant::Verbs,
                "nothing is in flight"
            );
            let mut buffer = me.deregister(region);
            let whole = pattern::mismatch(2, &buffer).is_none();
            buffer.fill(POISON);
            role.resume(0);
            role.tell(0, ());
            let succeeded: bool = me.hear(0);
            assert!(
                kind == Kind::Get || whole || !succeeded,
                "part of a put passed for success"
            );
            me.barrier();
            pattern::check_poison(&buffer);
        }
    }
}

fn mapped_regions(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let region = me.domain().allocate(MIB + 1, Rights::READ_WRITE).unwrap();
        me.announce(&region);
        me.barrier();
        pattern::check(MIB as u64, &contents(&region, 1, MIB));
        let closing = region.deregister();
        me.until(|_| closing.is_done());
        let next = me.domain().allocate(MIB + 1, Rights::READ_WRITE).unwrap();
        me.barrier();
        me.barrier();
        return assert!(contents(&next, 0, MIB + 1).iter().all(|&byte| byte == 0));
    }
    let place = me.hear_region(1).at(1);
    assert_eq!(
        me.run(Operation::get(peer, me.poisoned(8), place)).bytes(),
        [0; 8]
    );
    // Loads and stores need nothing of the target.
    if role.variant.is_shm() {
        role.stop(1);
    }
    for len in [0, 1, 4096, MIB] {
        me.run(Operation::put(peer, me.patterned(len as u64, len), place));
        me.run(Operation::flush(peer));
        let get = me.start(Operation::get(peer, me.poisoned(len), place));
        me.wait_pattern(get, len as u64, len);
    }
    assert_eq!(
        me.traffic().rma_mapped,
        if role.variant.is_shm() { 8 } else { 0 }
    );
    role.resume(1);
    me.barrier();
    me.barrier();
    assert_eq!(
        me.outcome(Operation::put(peer, me.poisoned(MIB), place)),
        Err(Error::RegionClosed)
    );
    me.barrier();
}

/// A put that stored its word twice could raise a flag again after it has been taken.
fn a_taken_flag_stays_down(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let rounds = scale::count(if role.variant.is_shm() { 3000 } else { 200 });
    let region = me
        .domain()
        .allocate(8 * rounds, Rights::READ_WRITE)
        .unwrap();
    me.announce(&region);
    let remote = me.hear_region(role.other());
    let take = |round: usize| region.with_atomic(8 * round, |flag| flag.swap(0, Relaxed) == 1);
    for round in 0..rounds {
        let one = me.domain().pool().copy_of(&1_u64.to_ne_bytes()).unwrap();
        me.run(Operation::put(peer, one, remote.at(8 * round as u64)));
        me.until(|_| take(round).unwrap());
    }
    me.barrier();
    assert!(!(0..rounds).any(|round| take(round).unwrap()));
}

fn one_region_through_two_endpoints(role: Role) {
    const KEY: u64 = 42;
    if role.id == 0 {
        let mut me = role.open(role.config());
        let [first, second] = [(); 2].map(|()| me.peer(&role.hear_address(1)).unwrap());
        let place = RemoteRegion::from_key(KEY).at(0);
        me.run(Operation::put(first, me.patterned(1, MIB), place));
        let get = me.start(Operation::get(second, me.poisoned(MIB), place));
        me.wait_pattern(get, 1, MIB);
        return role.tell(1, ());
    }
    let domain = Domain::new();
    let buffer = domain.pool().take(MIB).unwrap();
    let _region = domain
        .register_with_key(buffer, Rights::READ_WRITE, KEY)
        .unwrap();
    let precious = domain.pool().copy_of(b"precious").unwrap();
    let refused = domain
        .register_with_key(precious, Rights::READ, KEY)
        .unwrap_err();
    assert_eq!(refused.error, Error::KeyInUse);
    assert_eq!(&refused.into_buffer().unwrap()[..], b"precious");
    let [mut first, mut second] =
        [(); 2].map(|()| Node::new(role, Endpoint::open_in(&domain, role.config()).unwrap()));
    role.tell_address(0, first.address());
    role.tell_address(0, second.address());
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| second.until(|_| over.load(Relaxed)));
        first.until(|_| role.try_hear::<()>(0).is_some());
        over.store(true, Relaxed);
    });
}

/// Its two ranges touch, so one access may cross from the first to the second.
fn a_dynamic_region_holds_only_what_is_attached(role: Role) {
    const HALF: usize = 200 * KIB;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        let memory = Vec::leak(vec![0u64; 3 * HALF / 8])
            .as_mut_ptr()
            .cast::<u8>();
        let region = me.domain().register_dynamic(Rights::READ_WRITE).unwrap();
        let halves = [memory, memory.wrapping_add(HALF)];
        // SAFETY: the memory is never freed.
        let attached = halves.map(|half| unsafe { region.attach(half, HALF) });
        assert_eq!(attached, [true; 2]);
        me.announce(&region);
        role.tell(0, memory.addr() as u64);
        me.barrier();
        pattern::check(1, &contents(&region, memory.addr(), 2 * HALF));
        assert!(region.detach(halves[1]) && !region.detach(halves[1]));
        me.barrier();
        return me.barrier();
    }
    let (remote, start) = (me.hear_region(1), me.hear::<u64>(1));
    let put = |me: &mut Node, offset, len| {
        let put = me.start(Operation::put(
            peer,
            me.patterned(1, len),
            remote.at(start + offset as u64),
        ));
        me.wait(put).result
    };
    assert_eq!(put(&mut me, 0, 2 * HALF), Ok(()));
    assert_eq!(put(&mut me, 1, 2 * HALF), Err(Error::OutOfBounds));
    assert_eq!(put(&mut me, 2 * HALF, 8), Err(Error::OutOfBounds));
    me.barrier();
    me.barrier();
    assert_eq!(put(&mut me, HALF - 8, 8), Ok(()));
    assert_eq!(put(&mut me, HALF - 7, 8), Err(Error::OutOfBounds));
    me.barrier();
}
