//! A link that goes on over a new connection, so that the program sees only a delay.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{Address, AtomicOp, Cause, Element, Error, Event, Level, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let each_driver = |variant| matches!(variant, Variant::Uring | Variant::Epoll);
    vec![
        scenario!(resets_lose_and_repeat_nothing).namespaces(),
        scenario!(a_reset_is_one_log_line_and_a_count).namespaces(),
        scenario!(a_server_that_never_dials_is_called_again)
            .namespaces()
            .only(Variant::is_plain),
        scenario!(a_peer_that_computes_through_a_reset_is_not_down)
            .namespaces()
            .only(Variant::is_plain),
        scenario!(a_link_moves_to_the_path_that_works)
            .namespaces()
            .only(each_driver),
        scenario!(a_reset_and_then_silence_is_down_after_the_timeout)
            .namespaces()
            .only(each_driver),
        scenario!(a_path_that_drops_long_packets_is_down)
            .namespaces()
            .only(|variant| variant == Variant::Uring),
        scenario!(a_cancel_that_resets_a_lane_harms_no_other_operation)
            .namespaces()
            .only(|variant| variant == Variant::ZeroCopy),
        scenario!(hosts_with_one_id_reach_each_other)
            .namespaces()
            .only(each_driver),
    ]
}

const SIZES: [usize; 6] = [0, 8, 5000, 40 * KIB, 200 * KIB, MIB + 5];
const WALL: &str = "table inet cut { chain c { type filter hook forward priority 0; drop; }; }";

fn reset(role: Role) {
    role.shell("ss -HK -t state established >/dev/null");
}

/// Both roles use every kind of operation on each other, until role 0 has had `enough`. All messages
/// have one tag, so one that is lost, repeated or late meets the wrong receive.
pub fn work_until(me: &mut Node, peer: Peer, mut enough: impl FnMut(&mut Node) -> bool) {
    let region = me.expose(me.copy_of(&vec![0; 8 + 2 * MIB]));
    let remote = me.hear_region(me.role.other());
    for round in 0u64.. {
        let seed = |len: usize| round << 32 | len as u64;
        let mut ops = Vec::new();
        let receives = SIZES.map(|len| me.start_receive(peer, Tag(1), len));
        for (len, level) in SIZES
            .into_iter()
            .zip([Level::Reusable, Level::Received].repeat(3))
        {
            let send = Operation::send(peer, Tag(1), me.patterned(seed(len), len));
            ops.push(me.start(send.level(if round % 2 == 0 {
                level
            } else {
                Level::Reusable
            })));
        }
        let (one, sum, word) = (1u64.to_ne_bytes(), AtomicOp::Sum, Element::U64);
        let len = SIZES[round as usize % SIZES.len()].max(1);
        ops.extend(
            [
                Operation::put(peer, me.patterned(seed(len), len), remote.at(8)),
                Operation::atomic(peer, sum, word, me.copy_of(&one), remote.at(0)),
                Operation::fence(peer),
            ]
            .map(|operation| me.start(operation)),
        );
        let get = me.start(Operation::get(peer, me.poisoned(len), remote.at(8)));
        let count = me.run(Operation::fetch_atomic(
            peer,
            sum,
            word,
            me.copy_of(&one),
            remote.at(0),
        ));
        assert_eq!(count.bytes(), (2 * round + 1).to_ne_bytes());
        me.wait_pattern(get, seed(len), len);
        for (receive, len) in receives.into_iter().zip(SIZES) {
            me.wait_pattern(receive, seed(len), len);
        }
        me.wait_all(ops);
        let is_over = me.role.id == 0 && enough(me);
        me.role.tell(me.role.other(), is_over);
        if me.hear::<bool>(me.role.other()) || is_over {
            break;
        }
    }
    me.barrier();
    assert_eq!((me.next_event(), me.traffic().links), (None, 1));
    me.deregister(region);
}

fn resets_lose_and_repeat_nothing(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let began = Instant::now();
            while !is_over.load(Relaxed) && began.elapsed() < scale::seconds(50) {
                reset(role);
                thread::sleep(Duration::from_micros(fastrand::u64(..60_000)));
            }
        });
        work_until(&mut me, peer, |me| me.traffic().reconnects >= 15);
        is_over.store(true, Relaxed);
    });
    me.barrier();
    me.greet(peer, role.id == 0);
}

fn a_reset_is_one_log_line_and_a_count(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    // It waits for its receive across the reset, with an rkey that may go stale.
    let offer = me.start_send(peer, Tag(1), MIB);
    me.until(|me| me.stats().in_use.unexpected_messages == 1);
    me.barrier();
    if role.id == 0 {
        reset(role);
    }
    me.until(|me| me.stats().traffic.reconnects > 0 && !me.peer_stats(peer).unwrap().reconnecting);
    me.receive_pattern(peer, Tag(1), MIB);
    me.wait_ok(offer);
    let (traffic, output) = (me.traffic(), role.output());
    assert_eq!(
        (traffic.links, traffic.reconnects, me.next_event()),
        (1, 1, None)
    );
    assert!(
        output.lines().count() == 1 && output.contains("goes on over"),
        "{output}"
    );
}

fn a_server_that_never_dials_is_called_again(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().no_connect(role.id == 1));
    work_until(&mut me, peer, |me| {
        let is_enough = me.traffic().reconnects >= 3;
        (!is_enough).then(|| reset(role));
        is_enough
    });
    assert_eq!(me.traffic().dials > 0, role.id == 0);
}

fn a_peer_that_computes_through_a_reset_is_not_down(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().peer_timeout(Duration::from_secs(1)));
    if role.id == 0 {
        role.tell(1, ());
        thread::sleep(Duration::from_millis(2500));
        me.receive_pattern(peer, Tag(1), MIB);
    } else {
        me.hear::<()>(0);
        let send = me.start_send(peer, Tag(1), MIB);
        reset(role);
        me.until(|me| me.peer_stats(peer).unwrap().reconnecting);
        assert!(me.dump().contains("reconnecting"));
        me.wait_ok(send);
    }
    me.barrier();
    assert_eq!(me.next_event(), None);
}

/// Nothing tells either side: the packets of one path and then of the other are dropped.
fn a_link_moves_to_the_path_that_works(role: Role) {
    role.add_second_network();
    let (mut me, peer) = role.linked_pair(role.config().peer_timeout(scale::seconds(40)));
    let (mut cuts, began) = (["eth0", "eth1", "eth0"].into_iter(), Instant::now());
    work_until(&mut me, peer, |_| {
        let cut = cuts.next().inspect(|device| {
            role.nft(&format!(
                "flush ruleset
                 table inet t {{
                     chain in {{ type filter hook input priority 0; iifname {device} drop; }}
                     chain out {{ type filter hook output priority 0; oifname {device} drop; }}
                 }}"
            ))
        });
        cut.is_none()
    });
    assert!(me.traffic().reconnects >= 2 && began.elapsed() < scale::seconds(20));
}

fn a_reset_and_then_silence_is_down_after_the_timeout(role: Role) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (mut me, peer) = role.linked_pair(role.config().peer_timeout(TIMEOUT));
    for lasts in [false, true] {
        if role.id == 0 {
            role.nft_on_router(WALL);
        }
        me.barrier();
        let (receive, began) = (me.start_receive(peer, Tag(1), 8), Instant::now());
        reset(role);
        if lasts {
            assert_eq!(me.wait_err(receive), Error::PeerDown(Cause::Reset));
            assert!((TIMEOUT..TIMEOUT + scale::seconds(2)).contains(&began.elapsed()));
            assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
        } else {
            let send = me.start_send(peer, Tag(1), 8);
            me.poll_for(TIMEOUT / 4);
            if role.id == 0 {
                role.shell_on_router("nft delete table inet cut");
            }
            me.wait_pattern(receive, 1, 8);
            me.wait_ok(send);
            me.barrier();
        }
    }
}

/// Every handshake gets through, as where one switch has too small an MTU.
fn a_path_that_drops_long_packets_is_down(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config().peer_timeout(Duration::from_secs(3)));
    if role.id == 0 {
        role.nft_on_router(&WALL.replace("drop", "meta length > 600 drop"));
    }
    me.barrier();
    let op = match role.id {
        0 => me.start(Operation::send(peer, Tag(1), me.patterned(1, 5000)).level(Level::Received)),
        _ => me.start_receive(peer, Tag(1), 5000),
    };
    assert!(matches!(me.wait_err(op), Error::PeerDown(_)));
    assert!(matches!(me.wait_event(), Event::PeerDown { .. }));
    assert!(me.traffic().reconnects >= 5);
}

/// The kernel holds the pages of a zero-copy send for as long as its packets go unanswered.
fn a_cancel_that_resets_a_lane_harms_no_other_operation(role: Role) {
    const LEN: usize = 8 * MIB;
    let (mut me, peer) = role.linked_pair(role.config().cancel_grace(scale::millis(200)));
    if role.id == 1 {
        me.until(|me| me.stats().in_use.unexpected_messages == 2);
        me.barrier();
        role.hear::<()>(0);
        let [doomed, other] = [1, 2].map(|tag| me.start_receive(peer, Tag(tag), LEN));
        me.turn();
        role.nft_on_router(WALL);
        role.tell(0, ());
        assert_eq!(me.wait_err(doomed), Error::Withdrawn);
        me.wait_pattern(other, 2, LEN);
        return me.receive_pattern(peer, Tag(3), 8);
    }
    let [doomed, other] = [1, 2].map(|tag| me.start_send(peer, Tag(tag), LEN));
    // A new socket may have no room for both headers at once.
    me.barrier();
    role.tell(1, ());
    role.hear::<()>(1);
    me.until(|me| me.stats().zero_copy_sends > 0);
    let later = me.start_send(peer, Tag(3), 8);
    me.cancel(doomed);
    let mut done = me.wait(doomed);
    assert!(matches!(done.result, Err(Error::Cancelled(_))), "{done:?}");
    done.buffer.as_mut().unwrap().fill(0);
    role.shell_on_router("nft delete table inet cut");
    me.wait_all([other, later]);
    assert_eq!((me.traffic().reconnects, me.next_event()), (1, None));
}

fn hosts_with_one_id_reach_each_other(role: Role) {
    const HOST_ID: std::ops::Range<usize> = 4..8;
    let mut me = role.open(role.config());
    if role.id == 1 {
        role.tell_address(0, me.address());
        return me.receive_pattern(None, Tag(1), 8);
    }
    let mut theirs = role.hear_address(1).to_bytes();
    theirs[HOST_ID].copy_from_slice(&me.address().to_bytes()[HOST_ID]);
    let peer = me.peer(&Address::from_bytes(&theirs).unwrap()).unwrap();
    me.send_pattern(peer, Tag(1), 8);
    assert_eq!(me.traffic().dials, 3);
}
