//! The analysis, on made-up snapshots.

use serde_json::{Value, json};
use spinwire::inspect::Silence;

use super::findings::Kind;
use super::graph::Graph;
use super::{Explanation, Verdict};
use crate::jobs::{Job, Member};

fn seconds(seconds: u64) -> Value {
    json!({ "secs": seconds, "nanos": 0 })
}

/// An MPI rank's state. Peers' indexes and ids are their ranks.
fn polling(call: &str, more: Value) -> Value {
    let mut state = json!({
        "time": { "away": seconds(0) },
        "call": { "name": call },
        "communicators": [{ "name": "MPI_COMM_WORLD" }],
    });
    state
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    state
}

fn envelope(peer: impl Into<Option<u32>>, tag: u32) -> Value {
    json!({ "space": "tagged", "peer": peer.into(), "tag": tag, "communicator": 0 })
}

fn peer(rank: u32) -> Value {
    json!({ "index": rank, "id": rank, "link": "up", "traffic": { "links": 1 } })
}

fn receiving(from: impl Into<Option<u32>>, tag: u32) -> Value {
    let from = from.into();
    let operation =
        json!({ "action": "receive", "envelope": envelope(from, tag), "is_awaited": true });
    polling(
        "MPI_Recv",
        json!({ "operations": [operation], "peers": Vec::from_iter(from.map(peer)) }),
    )
}

fn in_collective(kind: &str, size: u32) -> Value {
    let open = json!({ "kind": kind, "needs_all": kind != "broadcast", "ranks": [[0, size - 1]] });
    polling(
        "MPI_Collective",
        json!({ "groups": [{ "started": 1, "open": open, "communicator": 0, "blocks": true }] }),
    )
}

fn computing() -> Value {
    json!({ "communicators": [{}] })
}

/// Each state is at both looks, but for `"moving"` and the names of silences.
fn explain(states: impl IntoIterator<Item = Value>) -> Explanation {
    let states = Vec::from_iter(states);
    let members = states.iter().enumerate().map(|(rank, state)| {
        let answer = |look: u64| {
            if let Ok(silence) = serde_json::from_value::<Silence>(state.clone()) {
                return Err(silence);
            }
            let state = if state == "moving" { json!({ "steps": look }) } else { state.clone() };
            let endpoint = json!({ "id": rank, "terms": "mpi", "threads": [1], "state": state });
            let snapshot = json!({ "uptime": seconds(look), "threads": [{ "id": 1 }], "endpoints": [endpoint] });
            Ok(serde_json::from_value(snapshot).unwrap())
        };
        let card = json!({ "id": rank + 1, "rank": rank, "ranks": states.len(), "host": "h\u{1b}", "endpoints": [rank] });
        Member {
            card: serde_json::from_value(card).unwrap(),
            pid: 100 + rank as u32,
            handle: None,
            is_chosen: true,
            before: answer(1),
            after: answer(2),
        }
    });
    Explanation::of(&Job {
        members: members.collect(),
    })
}

#[track_caller]
fn assert_is(it: &Explanation, verdict: Verdict, summary: &str) {
    assert!(
        it.verdict == verdict && it.summary.starts_with(summary),
        "{it}"
    );
}

#[test]
fn a_thousand_ranks_fit_on_a_screen() {
    let ring = explain((0..1000).map(|rank| receiving((rank + 1) % 1000, 7)));
    assert_is(
        &ring,
        Verdict::Stuck,
        "ranks 0-999 wait for each other in a cycle",
    );
    assert!(
        ring.causes[0].details[0]
            .starts_with("each of ranks 0-999 waits in a receive from its own rank + 1, tag 7,")
    );
    let pairs = explain((0..1000).map(|rank| receiving(rank ^ 1, 7)));
    assert_is(
        &pairs,
        Verdict::Stuck,
        "ranks 0-999 wait for each other in 500 cycles",
    );
    let tangle = explain((0..1000).map(|rank| receiving((rank * 37 + 11) % 1000, rank)));
    let straggler = explain((0..1000).map(|rank| {
        if rank == 617 {
            computing()
        } else {
            in_collective("barrier", 1000)
        }
    }));
    assert_is(
        &straggler,
        Verdict::Waiting,
        "ranks 0-616,618-999 wait for rank 617, which is computing",
    );
    for text in [ring, pairs, tangle, straggler].map(|it| it.to_string()) {
        assert!(
            text.lines().count() <= 12 && text.len() < 1500 && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[test]
fn waiting_for_a_rank_that_moves_is_progress_and_a_deadlock_beside_it_is_not() {
    let job = explain([
        json!("moving"),
        receiving(0, 1),
        receiving(1, 1),
        computing(),
        receiving(3, 1),
    ]);
    assert!(
        job.verdict == Verdict::Progressing && job.causes.is_empty(),
        "{job}"
    );
    let job = explain([
        json!("moving"),
        receiving(2, 1),
        receiving(1, 1),
        receiving(0, 1),
    ]);
    assert_is(&job, Verdict::Stuck, "ranks 1-2 wait for each other");
    assert_is(
        &explain([computing(), computing()]),
        Verdict::Progressing,
        "ranks 0-1 are computing",
    );
}

#[test]
fn a_receive_from_any_rank_is_stuck_only_if_all_are() {
    assert_is(
        &explain([receiving(None, 1), receiving(0, 1), computing()]),
        Verdict::Waiting,
        "ranks 0-1 wait for rank 2",
    );
    assert_is(
        &explain([receiving(None, 1), receiving(0, 1)]),
        Verdict::Stuck,
        "ranks 0-1 wait for each other",
    );
    assert_is(
        &explain([receiving(None, 1)]),
        Verdict::Stuck,
        "rank 0 waits for itself",
    );
}

#[test]
fn a_cycle_comes_before_the_ranks_that_wait_behind_it() {
    let job = explain([
        in_collective("barrier", 3),
        receiving(2, 1),
        receiving(1, 1),
    ]);
    assert!(
        job.causes.len() == 1 && job.causes[0].kind == Kind::Cycle,
        "{job}"
    );
    let all = explain([(); 3].map(|()| receiving(None, 1)));
    assert_is(&all, Verdict::Stuck, "ranks 0-2 wait for each other");
}

#[test]
fn a_barrier_needs_every_rank_and_a_broadcast_may_not() {
    let job = |kind| explain([computing(), in_collective(kind, 3), receiving(1, 1)]);
    assert_is(
        &job("barrier"),
        Verdict::Stuck,
        "rank 1 waits in a barrier on MPI_COMM_WORLD, which ranks 0,2 have not",
    );
    assert_eq!(job("broadcast").verdict, Verdict::Waiting);
    let mixed = explain(["barrier", "allreduce", "barrier"].map(|it| in_collective(it, 3)));
    assert!(
        mixed.causes[0].kind == Kind::Mismatch && mixed.causes[0].blamed == [1],
        "{mixed}"
    );
}

#[test]
fn an_early_message_is_no_cause_while_its_sender_computes() {
    let mut early = receiving(1, 7);
    early["messages"] = json!([envelope(1, 8)]);
    let kinds = |other| {
        Vec::from_iter(
            explain([early.clone(), other])
                .causes
                .iter()
                .map(|it| it.kind),
        )
    };
    assert_eq!(kinds(computing()), [Kind::Holdup, Kind::NearMiss]);
    assert_eq!(kinds(receiving(0, 1)), [Kind::NearMiss, Kind::Cycle]);
    assert_eq!(kinds(json!("moving")), []);
}

#[test]
fn ranks_that_only_test_may_go_on() {
    let mut testing = receiving(1, 7);
    (
        testing["call"]["name"],
        testing["operations"][0]["is_awaited"],
    ) = (json!("MPI_Test"), json!(false));
    let job = explain([testing, receiving(0, 7)]);
    assert_is(
        &job,
        Verdict::Waiting,
        "ranks 0-1 wait for each other in a cycle",
    );
    assert!(job.to_string().contains("not certain for rank 0"), "{job}");
}

#[test]
fn a_rank_that_does_not_answer_is_named() {
    for (silence, verdict, what) in [
        ("stopped", Verdict::Stuck, "is stopped"),
        ("gone", Verdict::Stuck, "is gone"),
        ("mute", Verdict::Stuck, "does not answer"),
        ("unreachable", Verdict::Waiting, "does not answer"),
        ("other_release", Verdict::Waiting, "has another release"),
    ] {
        let job = explain([receiving(1, 1), receiving(2, 1), json!(silence)]);
        assert_is(
            &job,
            verdict,
            &format!("ranks 0-1 wait for rank 2, which {what}"),
        );
    }
    let job = explain([polling("MPI_Abort", json!({})), json!("gone")]);
    assert_is(&job, Verdict::Idle, "nothing moves, and rank 1 is gone");
    let job = explain([json!("moving"), json!("mute"), json!("gone")]);
    assert!(
        job.verdict == Verdict::Progressing && job.causes.len() == 1 && job.causes[0].blamed == [1],
        "{job}"
    );
}

#[test]
fn a_link_at_fault_is_not_taken_for_a_cycle() {
    let with = |change: &dyn Fn(&mut Value)| {
        let mut sender = receiving(1, 1);
        change(&mut sender["peers"][0]);
        explain([sender, receiving(0, 1)])
    };
    let reconnecting = with(&|it| it["link"] = json!("reconnecting"));
    assert_is(
        &reconnecting,
        Verdict::Waiting,
        "the link from rank 0 to rank 1 has broken, and is reconnecting",
    );
    let undelivered = with(&|it| it["traffic"]["messages_sent"] = json!(2));
    assert_is(
        &undelivered,
        Verdict::Waiting,
        "the link from rank 0 to rank 1 does not deliver, with 2 messages",
    );
    let down = with(&|it| it["link"] = json!("down"));
    assert_is(
        &down,
        Verdict::Stuck,
        "the link from rank 0 to rank 1 is down",
    );
    assert!(
        [reconnecting, undelivered, down]
            .iter()
            .all(|it| it.causes.len() == 1)
    );
}

#[test]
fn a_receive_from_any_rank_may_wait_for_a_link() {
    let (mut master, mut worker) = (receiving(None, 1), in_collective("barrier", 2));
    (master["peers"], worker["peers"]) = (json!([peer(1)]), json!([peer(0)]));
    assert_eq!(
        explain([master.clone(), worker.clone()]).verdict,
        Verdict::Stuck
    );
    worker["peers"][0]["traffic"]["messages_sent"] = json!(1);
    worker["peers"][0]["link"] = json!("reconnecting");
    let job = explain([master, worker]);
    assert_is(
        &job,
        Verdict::Waiting,
        "the link from rank 1 to rank 0 has broken",
    );
    assert!(
        job.causes.len() == 1 && job.causes[0].waiting == [0, 1],
        "{job}"
    );
}

#[test]
fn the_graph_agrees_with_a_naive_search() {
    let mut seed = 7u64;
    let mut below = |limit: usize| {
        seed = seed
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (seed >> 33) as usize % limit
    };
    for _ in 0..2000 {
        let (mut graph, size) = (Graph::default(), 1 + below(8));
        let needs_all = Vec::from_iter((0..size).map(|_| below(2) == 0));
        needs_all.iter().for_each(|&it| _ = graph.add_vertex(it));
        (0..below(3 * size)).for_each(|_| graph.add_edge(below(size), below(size)));
        let mut released = Vec::from_iter((0..size).map(|it| graph.edges(it).is_empty()));
        let free = Vec::from_iter((0..size).filter(|&it| released[it]));
        for at in (0..size * size).map(|it| it % size) {
            let count = graph.edges(at).iter().filter(|&&it| released[it]).count();
            released[at] |= if needs_all[at] {
                count == graph.edges(at).len()
            } else {
                count > 0
            };
        }
        assert_eq!(graph.released_by(&free, &[]), released, "{graph:?}");
        let cycles = graph.cycles(&released);
        let is_behind = graph.behind(&cycles.concat());
        assert!(
            (0..size).all(|it| released[it] || is_behind[it]),
            "{graph:?}"
        );
        for cycle in cycles {
            let mut steps = cycle.iter().zip(cycle.iter().cycle().skip(1));
            assert!(
                steps.all(|(&from, to)| !released[from] && graph.edges(from).contains(to)),
                "{graph:?}"
            );
        }
    }
}
