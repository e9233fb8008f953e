//! The large rings that shared-memory links earn by carrying bulk.

use std::collections::HashMap;
use std::fs;

use spinwire::{Error, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(small_messages_never_grow_a_ring),
        scenario!(locking_all_memory_leaves_large_rings_empty),
        scenario!(messages_keep_their_order_as_a_ring_grows),
        scenario!(a_large_ring_takes_a_lone_large_message_whole),
        scenario!(a_large_ring_is_read_to_its_end_after_a_death),
        scenario!(only_four_links_are_large_at_once).roles(6),
    ];
    all.map(|it| it.only(Variant::is_shm)).into()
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

fn large_segments() -> usize {
    let segments = resident_segments();
    segments.iter().filter(|&&len| len > 256 * KIB).count()
}

/// How many messages of 32 KiB earn a large ring: sixteen for each step.
const TO_GROW: usize = 65 * 16;

/// Role 0 sends just enough to earn a large ring, and hears an answer to each message.
fn grow(me: &mut Node, peer: Peer) {
    for _ in 0..=TO_GROW {
        if me.role.id == 0 {
            me.send_pattern(peer, Tag(1), 32 * KIB);
            me.receive_pattern(peer, Tag(1), 0);
        } else {
            me.receive_pattern(peer, Tag(1), 32 * KIB);
            me.send_pattern(peer, Tag(1), 0);
        }
    }
}

fn small_messages_never_grow_a_ring(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for _ in 0..30 {
        let sends = Vec::from_iter((0..100).map(|_| me.start_send(peer, Tag(1), KIB)));
        (0..100).for_each(|_| me.receive_pattern(peer, Tag(1), KIB));
        me.wait_all(sends);
    }
    assert_eq!((resident_segments().len(), large_segments()), (1, 0));
    me.barrier();
}

fn locking_all_memory_leaves_large_rings_empty(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    drop(me.poisoned(8));
    // SAFETY: it changes no memory's contents.
    assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
    me.greet(peer, role.id == 0);
    assert_eq!((resident_segments().len(), large_segments()), (1, 0));
    // SAFETY: likewise.
    assert_eq!(unsafe { libc::munlockall() }, 0);
    me.barrier();
    grow(&mut me, peer);
    me.barrier();
}

/// Both ways at once, and long enough for several laps and for trials of both kinds of store.
fn messages_keep_their_order_as_a_ring_grows(role: Role) {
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

fn a_large_ring_takes_a_lone_large_message_whole(role: Role) {
    const LEN: usize = 512 * KIB;
    let (mut me, peer) = role.linked_pair(role.config());
    grow(&mut me, peer);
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

/// The reader meets the death before it has followed its peer to the large ring.
fn a_large_ring_is_read_to_its_end_after_a_death(role: Role) {
    const MESSAGES: u64 = 1500;
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        (1..TO_GROW).for_each(|_| me.send_pattern(peer, Tag(1), 32 * KIB));
        me.barrier();
        role.barrier();
        me.send_pattern(peer, Tag(1), 32 * KIB);
        assert_eq!(large_segments(), 1);
        (0..MESSAGES).for_each(|at| me.send_pattern(peer, Tag(2 + at), 500));
        role.tell(0, ());
        return role.barrier();
    }
    (1..TO_GROW).for_each(|_| me.receive_pattern(peer, Tag(1), 32 * KIB));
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

fn only_four_links_are_large_at_once(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    if role.id != 0 {
        (0..1 + role.id / 5).for_each(|_| grow(&mut me, peers[0]));
        return me.barrier();
    }
    role.others().for_each(|id| grow(&mut me, peers[id]));
    assert_eq!((resident_segments().len(), large_segments()), (5, 4));
    me.forget(peers[1]).unwrap();
    grow(&mut me, peers[5]);
    assert_eq!((resident_segments().len(), large_segments()), (4, 4));
    me.barrier();
}
