//! The rings that shared-memory links earn by what they carry, from the space that they share.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use spinwire::{Driver, Endpoint, Error, Kind, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(small_messages_never_grow_a_ring),
        scenario!(locking_all_memory_leaves_large_rings_empty),
        scenario!(messages_keep_their_order_as_a_ring_grows),
        scenario!(a_large_ring_takes_a_lone_large_message_whole),
        scenario!(a_large_ring_is_read_to_its_end_after_a_death),
        scenario!(four_large_rings_go_to_the_links_that_use_them).roles(6),
        scenario!(hundreds_of_links_share_their_endpoints_space).seconds(120),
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

fn four_large_rings_go_to_the_links_that_use_them(role: Role) {
    let (mut me, peers) = role.mesh(role.config());
    // The fifth waits for sixteen reviews, and the first comes back after it has lost its ring.
    for (id, is_new) in [
        (1, true),
        (2, true),
        (3, true),
        (4, true),
        (5, false),
        (1, false),
    ] {
        for _ in 0..if is_new { 1 } else { 2 } {
            match role.id {
                0 => grow(&mut me, peers[id]),
                _ if role.id == id => grow(&mut me, peers[0]),
                _ => {}
            }
        }
        // Only a large ring takes so much whole.
        if role.id == id {
            me.receive_pattern(peers[0], Tag(2), 512 * KIB);
        } else if role.id == 0 {
            let before = me.traffic().rendezvous_sent;
            me.send_pattern(peers[id], Tag(2), 512 * KIB);
            assert_eq!(me.traffic().rendezvous_sent, before);
            assert_eq!(large_segments(), if is_new { id } else { 4 });
        }
        me.barrier();
    }
}

/// Role 1 has an endpoint for each of role 0's links, and echoes what each receives.
fn hundreds_of_links_share_their_endpoints_space(role: Role) {
    const LINKS: usize = 255;
    const LENGTHS: [usize; 8] = [8, 1900, 2000, 16 * KIB, 0, 9000, 20_000, 70_000];
    let config = role.config().driver(Driver::Epoll);
    if role.id == 1 {
        return echo(
            role,
            (0..LINKS)
                .map(|_| Endpoint::open(config.clone()).unwrap())
                .collect(),
        );
    }
    let mut me = role.open(config);
    let peers = Vec::from_iter((0..LINKS).map(|_| me.peer(&role.hear_address(1)).unwrap()));
    let exchange = |me: &mut Node, peers: &[Peer], lengths: &[usize]| {
        let all = peers
            .iter()
            .flat_map(|&peer| lengths.iter().map(move |&len| (peer, len)));
        let mut start = |(peer, len)| {
            let tag = Tag(len as u64);
            (
                me.start_receive(peer, tag, len),
                me.start_send(peer, tag, len),
                len,
            )
        };
        for (receive, send, len) in Vec::from_iter(all.map(&mut start)) {
            me.wait_pattern(receive, len as u64, len);
            me.wait_ok(send);
        }
    };
    let before = LINKS * 12 * KIB;
    exchange(&mut me, &peers, &[8]);
    assert_eq!(resident_segments().iter().sum::<usize>(), before);

    // With the peers stopped, the last link has no space. Only a send that is all in its ring may end.
    role.stop(1);
    let mut send = |&peer: &Peer| me.start_send(peer, Tag(SILENT), 16 * KIB);
    let sends = Vec::from_iter(peers.iter().map(&mut send));
    me.poll_for(Duration::from_millis(20));
    assert!(!me.is_pending(sends[0]) && me.is_pending(sends[LINKS - 1]));
    let taken = resident_segments().iter().sum::<usize>() - before;
    assert!(taken < 2500 * KIB, "{taken}");
    role.resume(1);
    me.wait_all(sends);
    exchange(&mut me, &peers, &LENGTHS);

    // A link that is busy takes space from those that are not, and then ends a send by itself.
    let last = peers[LINKS - 1];
    (0..60).for_each(|_| exchange(&mut me, &[last], &[16 * KIB]));
    role.stop(1);
    me.send_pattern(last, Tag(SILENT), 16 * KIB);
    role.resume(1);
    exchange(&mut me, &peers, &LENGTHS[..4]);
    role.kill(1);
    peers.into_iter().for_each(|peer| me.forget(peer).unwrap());
}

/// A message with this tag gets no echo.
const SILENT: u64 = 1;

fn echo(role: Role, mut endpoints: Vec<Endpoint>) {
    let listen = |endpoint: &mut Endpoint| {
        let into = endpoint.buffer(70_000).unwrap();
        (endpoint.submit(Operation::receive(None, Tag(0), into).ignore(!0))).unwrap();
    };
    for endpoint in &mut endpoints {
        role.tell_address(0, endpoint.address());
        listen(endpoint);
    }
    loop {
        for endpoint in &mut endpoints {
            while endpoint.poll() {}
            while let Some(done) = endpoint.next_completion() {
                if done.kind == Kind::Receive && done.result.is_ok() {
                    pattern::check(done.tag.0, done.bytes());
                    listen(endpoint);
                    let copy = endpoint.domain().pool().copy_of(done.bytes()).unwrap();
                    let reply = Operation::send(done.peer.unwrap(), done.tag, copy);
                    (done.tag.0 != SILENT).then(|| endpoint.submit(reply).unwrap());
                }
            }
        }
        std::thread::yield_now();
    }
}
