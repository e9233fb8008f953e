//! What a real cluster does to an endpoint: deaths, bad networks, floods, strangers and limits.

mod crowds;
mod death;
mod descriptors;
mod floods;
mod limits;
mod networks;
mod strangers;

use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use spinwire::{AtomicOp, Cause, Element, Error, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Scenario, Variant, scale};

const KEY: &str = "the key of this job";

pub fn scenarios() -> Vec<Scenario> {
    [
        crowds::scenarios(),
        death::scenarios(),
        descriptors::scenarios(),
        floods::scenarios(),
        limits::scenarios(),
        networks::scenarios(),
        strangers::scenarios(),
    ]
    .concat()
}

/// Each transport and each driver, without the options that only change how large data moves.
fn each_path(variant: Variant) -> bool {
    variant.is_plain() || variant == Variant::Epoll
}

/// For what happens before a transport has been chosen.
fn each_driver(variant: Variant) -> bool {
    matches!(variant, Variant::Uring | Variant::Epoll)
}

#[track_caller]
fn assert_within(start: Instant, limit: Duration) {
    let took = start.elapsed();
    assert!(took < limit, "it took {took:?}, not under {limit:?}");
}

/// The most memory that this process has had resident.
fn peak_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM"));
    let kibibytes = line.unwrap().split_whitespace().nth(1).unwrap();
    kibibytes.parse::<usize>().unwrap() * KIB
}

/// A loopback address of this process's own, so that no other test takes a port that it frees.
fn private_place() -> SocketAddr {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    ([127, high + 1, middle, low], 7000).into()
}

/// Why a small send to `peer` finds it down.
#[track_caller]
fn cause_of_failure(me: &mut Node, peer: Peer) -> Cause {
    match me.outcome(Operation::send(peer, Tag(0), me.poisoned(8))) {
        Err(Error::PeerDown(cause)) => cause,
        other => panic!("the peer should be down: {other:?}"),
    }
}

/// Small and large messages, a put, a get and an atomic, each way between a pair of roles.
#[track_caller]
fn use_every_operation(me: &mut Node, peer: Peer) {
    let region = me.expose(me.poisoned(2 * MIB));
    let remote = me.hear_region(me.role.other());
    for len in [0, 8, 5000, scale::size(3 * MIB)] {
        let tag = Tag(len as u64);
        let send = me.start_send(peer, tag, len);
        me.receive_pattern(peer, tag, len);
        me.wait_ok(send);
    }
    for len in [8, MIB] {
        me.run(Operation::put(peer, me.patterned(1, len), remote.at(8)));
        let get = me.start(Operation::get(peer, me.poisoned(len), remote.at(8)));
        me.wait_pattern(get, 1, len);
    }
    let word = me.patterned(2, 8);
    let swap = Operation::atomic(peer, AtomicOp::Swap, Element::U64, word, remote.at(0));
    me.run(swap);
    me.run(Operation::flush(peer));
    let get = me.start(Operation::get(peer, me.poisoned(8), remote.at(0)));
    me.wait_pattern(get, 2, 8);
    me.role.tell(me.role.other(), ());
    me.hear::<()>(me.role.other());
    drop(region);
}
