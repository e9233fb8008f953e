//! Large transfers: every threshold, tiny fragments, many at once, and past 4 GiB.

use std::fs::File;
use std::io::Write;
use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use spinwire::{Memory, Operation, Peer, Tag};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(sizes_around_every_threshold),
        scenario!(tiny_chunks_and_windows),
        scenario!(long_pipeline_without_single_copy),
        scenario!(more_transfers_than_slots),
        scenario!(thirty_two_senders_into_one).roles(33),
        scenario!(one_buffer_is_reused),
        scenario!(a_small_message_passes_a_stream).only(|variant| !variant.is_direct()),
        scenario!(messages_past_four_gibibytes)
            .only(Variant::is_plain)
            .seconds(240),
    ]
}

/// The small one is sent when the large one has matched, and has filled its link.
fn a_small_message_passes_a_stream(role: Role) {
    const LARGE: usize = 64 * MIB;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        let large = me.start_send(peer, Tag(1), LARGE);
        me.receive_pattern(peer, Tag(2), 8);
        while me.turn() {}
        let small = me.start_send(peer, Tag(3), 8);
        role.tell(1, ());
        return me.wait_all([large, small]);
    }
    let buffer = me.poisoned(LARGE);
    me.until(|it| it.stats().in_use.unexpected_messages == 1);
    let large = me.start(Operation::receive(peer, Tag(1), buffer));
    me.send_pattern(peer, Tag(2), 8);
    role.hear::<()>(0);
    me.receive_pattern(peer, Tag(3), 8);
    assert!(me.is_pending(large));
    me.wait_pattern(large, 1, LARGE);
}

/// Each size, and one byte either side.
pub fn around(sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    sizes
        .into_iter()
        .flat_map(|size| [size - 1, size, size + 1])
        .collect()
}

/// Both roles send, put and get every length, all in flight at once. A poisoned byte follows each.
pub fn every_way(me: &mut Node, peer: Peer, lengths: &[usize]) {
    let mut end = 0;
    let cases = Vec::from_iter((0..).zip(lengths).map(|(seed, &len)| {
        end += len + 1;
        (seed, end - len - 1, len)
    }));
    let region = me.expose(me.poisoned(end));
    let remote = me.hear_region(me.role.other());
    let (mut writes, mut reads) = (Vec::new(), Vec::new());
    for &(seed, at, len) in &cases {
        writes.push(me.start_send(peer, Tag(seed), len));
        writes.push(me.start(Operation::put(
            peer,
            me.patterned(seed, len),
            remote.at(at as u64),
        )));
        reads.push((me.start_receive(peer, Tag(seed), len + 1), seed, len));
    }
    writes.push(me.start(Operation::fence(peer)));
    for &(seed, at, len) in &cases {
        let mut buffer = me.poisoned(len + 1);
        buffer.set_len(len);
        reads.push((
            me.start(Operation::get(peer, buffer, remote.at(at as u64))),
            seed,
            len,
        ));
    }
    me.wait_all(writes);
    for (op, seed, len) in reads {
        let buffer = me.wait_pattern(op, seed, len).buffer.unwrap();
        assert_eq!(
            pattern::past_the_end(&buffer, 1),
            [POISON],
            "a transfer of {len} bytes overran"
        );
    }
    me.barrier();
    let written = me.deregister(region);
    for (seed, at, len) in cases {
        pattern::check(seed, &written[at..at + len]);
        assert_eq!(written[at + len], POISON, "a put of {len} bytes overran");
    }
    me.settle();
    me.barrier();
}

/// The limits of frames, rings, reads and chunks are powers of two, or a header short of one.
fn sizes_around_every_threshold(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    every_way(&mut me, peer, &Vec::from_iter(0..=130));
    for power in (8..=21).map(|shift| 1 << shift) {
        let short = [power - 128, power - 256, power - 16].map(|size: usize| size.max(1));
        let short = short.into_iter().filter(|_| power <= 128 * KIB);
        every_way(&mut me, peer, &around(short.chain([power])));
    }
    // The largest whole messages, and TCP's first fragment with one chunk more.
    every_way(
        &mut me,
        peer,
        &around([30 * KIB, 48 * KIB, MIB + 512 * KIB]),
    );
}

fn tiny_chunks_and_windows(role: Role) {
    for (chunk, window, single_copy) in [
        (64, 1, false),
        (64, 4, true),
        (1000, 4, false),
        (4096, 1, true),
    ] {
        let config = role
            .config()
            .eager_limit(chunk / 2)
            .chunk(chunk)
            .transfer_window(window);
        spinwire_tests::fail_direct_transfers(3);
        let config = config.single_copy(single_copy);
        let (mut me, peer) = role.linked_pair(config);
        let multiples = (1..=scale::count(33)).map(|count| count * chunk);
        every_way(&mut me, peer, &around(multiples.chain([chunk / 2])));
    }
}

/// The size at which Open MPI's pipeline once stopped, and a long run of fragments.
fn long_pipeline_without_single_copy(role: Role) {
    let config = role
        .config()
        .single_copy(false)
        .chunk(8 * KIB)
        .transfer_window(1);
    let (mut me, peer) = role.linked_pair(config);
    every_way(&mut me, peer, &[scale::size(6_185_592) + 1]);
    match role.id {
        0 => me.send_pattern(peer, Tag(1), scale::size(64 * MIB) + 1),
        _ => me.receive_pattern(peer, Tag(1), scale::size(64 * MIB) + 1),
    }
}

/// More than a link has rkeys or open requests for.
fn more_transfers_than_slots(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().eager_limit(64));
    every_way(&mut me, peer, &vec![3000; scale::count(1200)]);
}

/// The senders go quiet after submitting, so nothing but the receiver's own polls can finish them.
fn thirty_two_senders_into_one(role: Role) {
    const LEN: usize = 80_000;
    let mut me = role.open(role.config().connect_timeout(scale::seconds(30)));
    let each = scale::count(16) as u64;
    if role.id != 0 {
        let receiver = me.peer(&role.hear_address(0)).unwrap();
        let tags = (0..each).map(|number| Tag(role.id as u64 * each + number));
        let sends = Vec::from_iter(tags.map(|tag| me.start_send(receiver, tag, LEN)));
        return me.wait_all(sends);
    }
    role.others()
        .for_each(|id| role.tell_address(id, me.address()));
    let total = role.others().count() * each as usize;
    me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == total);
    for _ in 0..total {
        me.start(Operation::receive(None, Tag(0), me.poisoned(LEN)).ignore(!0));
    }
    let mut tags = Vec::from_iter((0..total).map(|_| {
        let done = me.wait_any();
        assert_eq!((done.result, done.len), (Ok(()), LEN));
        pattern::check(done.tag.0, done.bytes());
        done.tag.0
    }));
    tags.sort_unstable();
    assert!(tags.into_iter().eq(each..each * role.count as u64));
}

/// A persistent send once leaked a fragment on each use, from this size up.
fn one_buffer_is_reused(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().eager_limit(KIB));
    let mut buffer = me.buffer(4041).unwrap();
    for round in 0..scale::count(1000) as u64 {
        let op = if role.id == 0 {
            pattern::fill(round, &mut buffer);
            me.start(Operation::send(peer, Tag(1), buffer))
        } else {
            me.start(Operation::receive(peer, Tag(1), buffer))
        };
        buffer = me.wait_pattern(op, round, 4041).buffer.unwrap();
        let held = me.stats().in_use;
        assert_eq!(
            (held.operations, held.fragments),
            (0, 0),
            "after round {round}"
        );
    }
}

/// It divides no power of two, so an offset that wraps finds the wrong bytes.
const PERIOD: usize = 255 * 64 * KIB;

/// `len` bytes that repeat one pattern, and take only a period of memory. They are never unmapped.
fn repeating(len: usize) -> *mut u8 {
    let mut file = File::from(memfd_create("period", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(&pattern::bytes(1, PERIOD)).unwrap();
    let (span, access) = (
        len.next_multiple_of(PERIOD),
        ProtFlags::READ | ProtFlags::WRITE,
    );
    // SAFETY: a new mapping, at a place of the kernel's choice.
    let start =
        unsafe { mmap_anonymous(ptr::null_mut(), span, ProtFlags::empty(), MapFlags::PRIVATE) }
            .unwrap();
    for at in (0..span).step_by(PERIOD) {
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        // SAFETY: it replaces part of the mapping just made, which nothing else uses.
        unsafe { mmap(start.wrapping_byte_add(at), PERIOD, access, flags, &file, 0) }.unwrap();
    }
    start.cast()
}

fn messages_past_four_gibibytes(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    // An emulated guest has no room for these, so they shrink twice.
    let half = scale::size(scale::size(1 << 31));
    let lengths = [half - 1, half, 2 * half + 1];
    if role.id == 0 {
        let start = repeating(lengths[2]);
        for len in lengths {
            // SAFETY: the mapping is this long, lasts as long as the process, and is not written.
            let memory = unsafe { Memory::from_raw(start, len) };
            assert_eq!(me.run(Operation::send(peer, Tag(1), memory)).len, len);
        }
        return;
    }
    let mut buffer = me.buffer(lengths[2]).unwrap();
    for len in lengths {
        let done = me.run(Operation::receive(peer, Tag(1), buffer));
        assert_eq!((done.len, done.message_len), (len, len));
        buffer = done.buffer.unwrap();
        for period in buffer[..len].chunks_mut(PERIOD) {
            pattern::check(1, period);
            if len <= half {
                period.fill(POISON);
            }
        }
    }
}
