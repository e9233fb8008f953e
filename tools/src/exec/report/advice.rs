//! What a job's figures suggest changing.

use serde::Serialize;

use super::{Pair, Rank, Report};
use crate::text::{bytes, counted, listed, number};

/// Less than this is not worth a change: bytes, messages, seconds, and a difference in waiting.
const MUCH_DATA: u64 = 16 << 20;
const MANY_MESSAGES: u64 = 100_000;
const LONG: f64 = 0.5;
const IMBALANCE: f64 = 0.25;
const TINY: u64 = 63;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub kind: &'static str,
    pub sign: String,
    pub remedy: &'static str,
}

pub fn of(report: &Report) -> Vec<Advice> {
    let mut all = Vec::new();
    let mut advise = |kind, sign: Option<String>, remedy| {
        all.extend(sign.map(|sign| Advice { kind, sign, remedy }))
    };
    let ranks = &report.ranks;
    let sum =
        |count: fn(&Rank) -> u64| Some(ranks.iter().map(count).sum::<u64>()).filter(|&it| it > 0);
    let pairs = |chosen: &dyn Fn(&Pair) -> u64| report.pairs.iter().map(chosen).sum::<u64>();
    let is_local = |it: &Pair| {
        it.to
            .is_some_and(|to| ranks[to].host == ranks[it.from].host)
    };
    let over_tcp = |local| {
        pairs(&|it| {
            if it.transport == "tcp" && is_local(it) == local {
                it.bytes
            } else {
                0
            }
        })
    };

    advise(
        "unused",
        ranks
            .is_empty()
            .then(|| "No process of this job reported.".into()),
        "Check that it uses spinwire, with SPINWIRE_LOG=info, and that its hosts can connect to this one.",
    );
    let unfinished = Vec::from_iter(
        ranks
            .iter()
            .filter(|it| !it.is_final)
            .map(|it| it.name.clone()),
    );
    advise(
        "unfinished",
        (!unfinished.is_empty()).then(|| format!("There was no last word from {}, so the figures are from the latest sample, if there was one.", listed(unfinished, 4))),
        "A rank reports as it closes its endpoint, as in MPI_Finalize. If the job hung, run it with --stall.",
    );
    advise(
        "imbalance",
        imbalance(ranks),
        "The others probably wait for it. Give it less work, or see whether it shares a core: spinwire check.",
    );
    advise(
        "tcp_within_a_host",
        Some(over_tcp(true)).filter(|&it| it > 0).map(|it| {
            format!(
                "{} went over TCP between ranks of one host.",
                bytes(it as f64)
            )
        }),
        "Shared memory is much faster. Allow shm in SPINWIRE_TRANSPORTS, and run the ranks as one user. SPINWIRE_LOG=info says what else is in the way.",
    );
    advise(
        "tcp_between_hosts",
        Some(over_tcp(false))
            .filter(|&it| it >= MUCH_DATA)
            .map(|it| format!("{} went over TCP between hosts.", bytes(it as f64))),
        "If the hosts have RDMA ports, spinwire info there says why they were not used. Otherwise place the ranks that talk most on one host.",
    );
    let uses_epoll =
        ranks.iter().any(|it| it.driver == "epoll") && over_tcp(true) + over_tcp(false) > 0;
    advise(
        "epoll",
        uses_epoll.then(|| "TCP ran on epoll.".into()),
        "Unless you chose that, io_uring was refused: spinwire info has the remedy.",
    );
    advise(
        "direct_fallbacks",
        sum(|it| it.direct_fallbacks).map(|it| {
            format!(
                "{} fell back from a single copy or RDMA to streaming.",
                counted(it, "large transfer")
            )
        }),
        "See the lines single_copy and memlock of spinwire info, under the launcher.",
    );
    let streams = |it: &Pair| {
        it.routes
            .get("rendezvous-stream")
            .filter(|_| it.bytes >= MUCH_DATA && matches!(&*it.transport, "shm" | "verbs"))
            .map_or(0, |it| *it)
    };
    advise(
        "streamed",
        Some(pairs(&streams)).filter(|&it| it > 0).map(|it| {
            format!(
                "{} took two copies over shared memory or RDMA.",
                counted(it, "message")
            )
        }),
        "Send large data from contiguous memory, and leave single_copy on.",
    );
    advise(
        "credit_stalls",
        sum(|it| it.credit_stalls)
            .map(|it| format!("A sender ran out of credit {}.", counted(it, "time"))),
        "Post receives earlier, or raise unexpected_headers at the receivers.",
    );
    let mended = ranks.iter().filter(|it| it.reconnects > 0);
    advise(
        "reconnects",
        sum(|it| it.reconnects).map(|_| {
            let names = listed(mended.map(|it| it.name.clone()), 4);
            format!("Connections of {names} broke and were mended, with nothing lost.")
        }),
        "Each break is a pause, so check the network. SPINWIRE_LOG=warn says when, and for how long.",
    );
    advise(
        "relinks",
        Some(pairs(&|it| u64::from(it.links > 1)))
            .filter(|&it| it > 0)
            .map(|it| {
                format!(
                    "A link was made more than once toward {}.",
                    counted(it, "peer")
                )
            }),
        "Links were lost or reset. SPINWIRE_LOG=info says why.",
    );
    let messages = |most| {
        report
            .sizes
            .iter()
            .filter(|it| it.most <= most)
            .map(|it| it.messages)
            .sum::<u64>()
    };
    let (tiny, every) = (messages(TINY), messages(u64::MAX));
    advise(
        "tiny_messages",
        (tiny >= MANY_MESSAGES && tiny > every / 5 * 4).then(|| {
            format!(
                "{} of {} messages had under {} bytes.",
                number(tiny as f64),
                number(every as f64),
                TINY + 1
            )
        }),
        "Each costs about as much as one of a few hundred bytes. Combine those that go to one rank.",
    );
    all
}

fn imbalance(ranks: &[Rank]) -> Option<String> {
    let timed = ranks.iter().filter(|it| it.seconds >= LONG);
    let mut shares = Vec::from_iter(timed.filter_map(|it| Some((it.waiting()?, &it.name))));
    shares.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (&(least, name), others) = shares.split_first()?;
    let usual = others.get(others.len() / 2)?.0;
    let [least_percent, usual_percent] = [least, usual].map(|it| (100.0 * it).round());
    (usual - least >= IMBALANCE).then(|| {
        format!("The one that waited least is {name}, with {least_percent}% of its time, against {usual_percent}% for a typical other.")
    })
}
