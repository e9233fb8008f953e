//! The wide rings that shared-memory links earn by carrying bulk.

use std::collections::HashMap;
use std::fs;

use spinwire::{Error, Fate, Memory, OpId, Operation, Peer, Tag};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(small_messages_never_widen_a_ring),
        scenario!(packed_bursts_widen_a_ring),
        scenario!(locking_all_memory_leaves_wide_rings_empty),
        scenario!(messages_keep_their_order_as_a_ring_widens),
        scenario!(a_wide_ring_takes_a_lone_large_message_whole),
        scenario!(a_wide_ring_is_read_to_its_end_after_a_death),
        scenario!(only_four_links_are_wide_at_once).roles(6),
    ];
    let with_loans = [
        scenario!(a_head_start_goes_ahead_of_a_loan),
        scenario!(a_head_start_that_no_receive_takes_is_pulled_again),
        scenario!(a_loan_behind_a_head_start_can_fail_or_be_withdrawn),
    ];
    let lends = |variant| matches!(variant, Variant::Shm | Variant::ShmUnsplit);
    let all = all.map(|it| it.only(Variant::is_shm));
    (all.into_iter().chain(with_loans.map(|it| it.only(lends)))).collect()
}

/// How much of each pair's segment this process has touched.
fn resident_segments() -> Vec<usize> {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |mapping: &str| {
        let line = mapping.lines().find_map(|line| line.strip_prefix("Rss:"));
        KIB * (line.unwrap().trim_end_matches("kB").trim())
            .parse::<usize>()
            .unwrap()
    };
    // One segment is several mappings, which share its name.
    let mut segments = HashMap::new();
    for mapping in maps.split("/memfd:spinwire-").skip(1) {
        *segments.entry(mapping.lines().next()).or_default() += resident(mapping);
    }
    segments.into_values().collect()
}

fn wide_segments() -> usize {
    let segments = resident_segments();
    segments.iter().filter(|&&len| len > 256 * KIB).count()
}

/// How many messages of 32 KiB earn a wide ring: sixteen for each step.
const TO_WIDEN: usize = 65 * 16;

/// Role 0 sends just enough to earn a wide ring, and hears an answer to each message.
fn widen(me: &mut Node, peer: Peer) {
    for _ in 0..=TO_WIDEN {
        if me.role.id == 0 {
            me.send_pattern(peer, Tag(1), 32 * KIB);
            me.receive_pattern(peer, Tag(1), 0);
        } else {
            me.receive_pattern(peer, Tag(1), 32 * KIB);
            me.send_pattern(peer, Tag(1), 0);
        }
    }
}

fn small_messages_never_widen_a_ring(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for _ in 0..30 {
        let sends = Vec::from_iter((0..100).map(|_| me.start_send(peer, Tag(1), KIB)));
        (0..100).for_each(|_| me.receive_pattern(peer, Tag(1), KIB));
        me.wait_all(sends);
    }
    assert_eq!((resident_segments().len(), wide_segments()), (1, 0));
    me.barrier();
}

/// Each burst fits the narrow ring, so all but its first few messages share records.
fn packed_bursts_widen_a_ring(role: Role) {
    const BURST: usize = 20;
    let (mut me, peer) = role.linked_pair(role.config().bypass_cache(true));
    for _ in 0..TO_WIDEN * 5 / 4 {
        if role.id == 0 {
            let sends = Vec::from_iter((0..BURST).map(|_| me.start_send(peer, Tag(1), 2 * KIB)));
            me.wait_all(sends);
            me.receive_pattern(peer, Tag(1), 0);
        } else {
            (0..BURST).for_each(|_| me.receive_pattern(peer, Tag(1), 2 * KIB));
            me.send_pattern(peer, Tag(1), 0);
        }
    }
    assert!(role.id == 1 || resident_segments()[0] > 2 * MIB);
    me.barrier();
}

fn locking_all_memory_leaves_wide_rings_empty(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    drop(me.poisoned(8));
    // SAFETY: it changes no memory's contents.
    assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
    me.greet(peer, role.id == 0);
    assert_eq!((resident_segments().len(), wide_segments()), (1, 0));
    // SAFETY: likewise.
    assert_eq!(unsafe { libc::munlockall() }, 0);
    me.barrier();
    widen(&mut me, peer);
    me.barrier();
}

/// Both ways at once, and long enough for several laps and for trials of both kinds of store.
fn messages_keep_their_order_as_a_ring_widens(role: Role) {
    const LENGTHS: [usize; 9] = [8, 2000, 0, 9000, 700, 20_000, 56, 50_000, 300_000];
    let (mut me, peer) = role.linked_pair(role.config());
    let mut tag = 0;
    for window in (1..30).cycle().take(330) {
        let batch = Vec::from_iter((tag..tag + window).map(|at| (at, LENGTHS[at as usize % 9])));
        let mut start = |&(at, len): &(u64, usize)| {
            let receive = Operation::receive(peer, Tag(0), me.poisoned(len)).ignore(!0);
            (me.start(receive), me.start_send(peer, Tag(at), len))
        };
        let started = Vec::from_iter(batch.iter().map(&mut start));
        for ((at, len), (receive, send)) in batch.into_iter().zip(started) {
            assert_eq!(me.wait_pattern(receive, at, len).tag, Tag(at));
            me.wait_ok(send);
        }
        tag += window;
    }
    assert!(resident_segments()[0] > 4 * MIB);
    me.barrier();
}

fn a_wide_ring_takes_a_lone_large_message_whole(role: Role) {
    const LEN: usize = 512 * KIB;
    let (mut me, peer) = role.linked_pair(role.config());
    widen(&mut me, peer);
    if role.id == 1 {
        me.barrier();
        return (0..2).for_each(|_| me.receive_pattern(peer, Tag(2), LEN));
    }
    me.send_pattern(peer, Tag(2), LEN);
    assert_eq!(me.traffic().rendezvous_sent, 0);
    let second = me.start_send(peer, Tag(2), LEN);
    assert_eq!(me.traffic().rendezvous_sent, 1);
    me.barrier();
    me.wait_ok(second);
}

const HEAD: usize = 512 * KIB;
const PAST_HEAD: usize = HEAD + 200 * KIB + 1;

/// Sends raw memory as a lone message. The peer does not poll until the next barrier.
fn start_raw(me: &mut Node, peer: Peer, bytes: &mut [u8]) -> OpId {
    me.receive_pattern(peer, Tag(3), 0);
    me.role.barrier();
    // SAFETY: each caller keeps the bytes until the send has ended.
    let memory = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
    me.start(Operation::send(peer, Tag(2), memory))
}

/// The other side of `start_raw`, and that barrier.
fn await_raw(me: &mut Node, peer: Peer) {
    me.send_pattern(peer, Tag(3), 0);
    me.push();
    me.role.barrier();
    me.role.barrier();
}

fn a_head_start_goes_ahead_of_a_loan(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    widen(&mut me, peer);
    for room in [PAST_HEAD, HEAD + 1, HEAD + 100 * KIB] {
        if role.id == 0 {
            let mut bytes = pattern::bytes(2, PAST_HEAD);
            let send = start_raw(&mut me, peer, &mut bytes);
            // Nobody reads them yet, and only the ring's copy of these bytes is now right.
            bytes[..HEAD].fill(POISON);
            role.barrier();
            me.wait_ok(send);
        } else {
            let receive = me.start_receive(peer, Tag(2), room);
            await_raw(&mut me, peer);
            let done = me.wait(receive);
            assert_eq!((done.len, done.result.is_ok()), (room, room == PAST_HEAD));
            pattern::check(2, &done.buffer.unwrap());
        }
    }
    assert_eq!(me.traffic().direct_transfers, 3 * role.id as u64);
}

/// The receive is too small to leave anything for the loan, or is not there yet.
fn a_head_start_that_no_receive_takes_is_pulled_again(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    widen(&mut me, peer);
    for room in [Some(HEAD), Some(KIB), None] {
        if role.id == 0 {
            let mut bytes = pattern::bytes(2, PAST_HEAD);
            let send = start_raw(&mut me, peer, &mut bytes);
            role.barrier();
            me.wait_ok(send);
        } else if let Some(room) = room {
            let receive = me.start_receive(peer, Tag(2), room);
            await_raw(&mut me, peer);
            let done = me.wait(receive);
            assert_eq!((done.len, done.result), (room, Err(Error::Truncated)));
            pattern::check(2, &done.buffer.unwrap());
        } else {
            await_raw(&mut me, peer);
            me.until(|endpoint| endpoint.stats().in_use.unexpected_messages == 1);
            me.receive_pattern(peer, Tag(2), PAST_HEAD);
        }
    }
    assert_eq!(me.traffic().direct_transfers, 3 * role.id as u64);
}

fn a_loan_behind_a_head_start_can_fail_or_be_withdrawn(role: Role) {
    let config = role.config().fail_registration_every(role.id as u32);
    let (mut me, peer) = role.linked_pair(config);
    widen(&mut me, peer);
    if role.id == 1 {
        let receive = me.start_receive(peer, Tag(2), PAST_HEAD);
        await_raw(&mut me, peer);
        me.wait_pattern(receive, 2, PAST_HEAD);
        assert_eq!(me.traffic().direct_fallbacks, 1);
        let receive = me.start_receive(peer, Tag(2), PAST_HEAD);
        await_raw(&mut me, peer);
        return assert_eq!(me.wait_err(receive), Error::Withdrawn);
    }
    let mut bytes = pattern::bytes(2, PAST_HEAD);
    let send = start_raw(&mut me, peer, &mut bytes);
    bytes[..HEAD].fill(POISON);
    role.barrier();
    me.wait_ok(send);
    let send = start_raw(&mut me, peer, &mut bytes);
    assert!(me.cancel(send));
    let error = me.wait_err(send);
    assert_eq!(error, Error::Cancelled(Fate::MayHaveTakenEffect));
    role.barrier();
}

/// The reader meets the death before it has followed its peer to the wide ring.
fn a_wide_ring_is_read_to_its_end_after_a_death(role: Role) {
    const MESSAGES: u64 = 1500;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        (1..TO_WIDEN).for_each(|_| me.send_pattern(peer, Tag(1), 32 * KIB));
        me.barrier();
        role.barrier();
        me.send_pattern(peer, Tag(1), 32 * KIB);
        assert_eq!(wide_segments(), 1);
        (0..MESSAGES).for_each(|at| me.send_pattern(peer, Tag(2 + at), 500));
        role.tell(0, ());
        return role.barrier();
    }
    (1..TO_WIDEN).for_each(|_| me.receive_pattern(peer, Tag(1), 32 * KIB));
    me.barrier();
    role.barrier();
    role.hear::<()>(1);
    role.kill(1);
    me.wait_event();
    me.receive_pattern(peer, Tag(1), 32 * KIB);
    (0..MESSAGES).for_each(|at| me.receive_pattern(peer, Tag(2 + at), 500));
    let more = me.outcome(Operation::peek(peer, Tag(0)).ignore(!0));
    assert!(matches!(more, Err(Error::PeerDown(_))), "{more:?}");
}

fn only_four_links_are_wide_at_once(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    if role.id != 0 {
        (0..1 + role.id / 5).for_each(|_| widen(&mut me, peers[0]));
        return me.barrier();
    }
    role.others().for_each(|id| widen(&mut me, peers[id]));
    assert_eq!((resident_segments().len(), wide_segments()), (5, 4));
    me.forget(peers[1]).unwrap();
    widen(&mut me, peers[5]);
    assert_eq!((resident_segments().len(), wide_segments()), (4, 4));
    me.barrier();
}
