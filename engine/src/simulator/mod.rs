//! A seeded simulation of several endpoints, which checks every promise against naive models.
//!
//! Each endpoint runs the real protocol; the wire and the clock are simulated. A seed picks the limits,
//! the fault rates and every step, so a failure repeats exactly.
//!
//! | Variable | Effect |
//! |---|---|
//! | `SIMULATOR_SEEDS=100000` | runs that many seeds |
//! | `SIMULATOR_SEED=17` | runs that one, and prints each step |

/// Prints a step, if this run is traced.
macro_rules! trace {
    ($network:expr, $($words:tt)*) => {
        if $network.traced {
            eprintln!("{:>12.6?} {}", $network.now - $network.start, format_args!($($words)*));
        }
    };
}

mod access;
mod bursts;
mod bytes;
mod direct;
mod ending;
mod links;
mod matching;
mod moves;
mod network;
mod one_sided;
mod outages;
mod pair;
mod receipts;
mod rules;
mod scenario;
mod turn;
mod wire;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use scenario::Scenario;
use world::World;

use crate::Transport;

const SEEDS: u64 = 5000;
/// Faults that the first seeds do not reach.
const RARE_SEEDS: &[u64] = &[
    12948,  // A backlog joins a lane after its goodbye.
    17148,  // A write is lost under another handle.
    23813,  // A deadline forces a reset.
    38820,  // A flush is cancelled while it holds a refusal, and an earlier one waits.
    43509,  // A peer says goodbye and dials again within one turn.
    124123, // Its dial overtakes its answer to a goodbye.
    69053,  // A write is lost before its handle joins another.
    113873, // A dial that has joined another handle is retried, and finds a successor.
    176646, // A handle that must not dial is using another's dial.
];
/// Likewise, but these need the `Extras`, which those above go without.
const RARE_WITH_EXTRAS: &[u64] = &[
    23605, // A request for credit follows the end of the put that holds it.
    24503, // A buffer is too full for a message that is being gathered.
];

/// How often each thing of note happened, to show that the runs reach it.
type Tally = BTreeMap<&'static str, u64>;

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.trim().parse().expect("a whole number"))
}

fn run(seed: u64, traced: bool) -> Option<Tally> {
    let mut world = World::new(seed, traced);
    if catch_unwind(AssertUnwindSafe(|| world.run())).is_ok() {
        return Some(world.network.tally);
    }
    if traced {
        world.dump();
    }
    eprintln!("seed {seed} failed; to see its steps:");
    eprintln!("    SIMULATOR_SEED={seed} cargo test -p spinwire --lib simulator::every");
    None
}

#[test]
fn every_promise_holds() {
    if let Some(seed) = variable("SIMULATOR_SEED") {
        return assert!(run(seed, true).is_some());
    }
    let (mut total, mut failed) = (Tally::new(), Vec::new());
    let rare = RARE_SEEDS.iter().chain(RARE_WITH_EXTRAS).copied();
    for seed in (0..variable("SIMULATOR_SEEDS").unwrap_or(SEEDS)).chain(rare) {
        match run(seed, false) {
            Some(tally) => tally.into_iter().for_each(|(what, count)| {
                *total.entry(what).or_default() += count;
            }),
            None if failed.len() < 30 => failed.push(seed),
            None => break,
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    eprintln!("{total:#?}");
    for what in [
        "acknowledged long messages",
        "checked flushes",
        "checked gets",
        "checked messages",
        "clean closes",
        "crossed dials",
        "failed transfers",
        "fetched atomics",
        "full peers",
        "full wires",
        "gaps",
        "first fragments",
        "deferred fragments",
        "fragments that outgrew their copies",
        "gathered fragments that were taken",
        "gathered payloads that a receive took over",
        "held by a device",
        "held by a peer",
        "late recalls",
        "long messages that were awaited",
        "long messages that were not",
        "merged handles",
        "messages put back",
        "messages read ahead",
        "moves",
        "one-sided accesses",
        "one-sided accesses that lost their lane",
        "packed operations",
        "direct reads",
        "direct writes",
        "recalls",
        "receives that gave way",
        "replaced sockets",
        "resumed links",
        "resumed rails",
        "bytes on rails",
        "revoked exports",
        "segments sent again",
        "stalled lanes",
        "trials",
        "turns with a starved peer",
        "withdrawn messages",
    ] {
        assert!(total.contains_key(what), "no run had any {what}");
    }
}

/// The same run again and again, with its connection cut after each byte that is read, in either
/// direction. No cut may show in any result.
fn cut_at_every_byte(transports: &'static [Transport], seed: u64) {
    let run = |cut_at: Option<usize>, traced| {
        let mut world = World::new(seed, traced);
        world.network.scenario = Scenario::calm(&mut world.network.random, transports);
        world.network.scenario.verbs.lends = true;
        (world.extras.cuts, world.network.cut_at) = (0, cut_at);
        (world.extras.networks, world.extras.moves) = (1, 0);
        world.work();
        world.finish_work();
        let reconnects = world
            .nodes
            .iter()
            .map(|it| it.protocol.stats().traffic.reconnects);
        let outcome = (world.network.bytes_read, reconnects.sum::<u64>());
        world.close_all();
        assert!(world.broken.is_empty());
        outcome
    };
    let (len, mut mended) = (run(None, false).0, 0);
    for at in 1..=len {
        let Ok((_, reconnects)) = catch_unwind(|| run(Some(at), false)) else {
            run(Some(at), true);
            unreachable!("a run repeats exactly");
        };
        mended += usize::from(reconnects > 0);
    }
    eprintln!("{transports:?}: {mended} of {len} cuts came after the first handshake");
    assert!(2 * mended > len);
}

#[test]
fn a_cut_at_any_byte_is_mended_over_tcp() {
    cut_at_every_byte(&[Transport::Tcp], 1);
    cut_at_every_byte(&[Transport::Tcp], 2);
}

#[test]
fn a_cut_at_any_byte_is_mended_over_verbs() {
    cut_at_every_byte(&[Transport::Verbs], 3);
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..50 {
        assert_eq!(run(seed, false), run(seed, false));
    }
}
