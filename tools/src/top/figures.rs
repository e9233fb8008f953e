//! What `top` shows, worked out from two looks.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use spinwire::Traffic;
use spinwire::inspect::{Link, PeerState};

use crate::jobs::Job;
use crate::why::scene::{Node, Scene};
use crate::why::{Explanation, Verdict};

/// Each is per second. Puts, gets and atomics count as sent.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Rates {
    pub messages_sent: f64,
    pub bytes_sent: f64,
    pub messages_received: f64,
    pub bytes_received: f64,
}

#[derive(Debug, Serialize)]
pub struct PeerFigures {
    pub name: String,
    pub rank: Option<u32>,
    pub transport: Option<String>,
    pub link: Link,
    pub is_out_of_credit: bool,
    /// The share of the rank's time in which it waited for this peer, from 0 to 1.
    pub waiting: Option<f64>,
    pub rates: Option<Rates>,
    pub queued: usize,
    pub posted: usize,
    pub unexpected: usize,
    /// How many operations have taken each route since the start.
    pub routes: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct RankFigures {
    pub name: String,
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
    pub state: &'static str,
    /// What `why` says of it.
    pub text: String,
    /// The share of its time, from 0 to 1.
    pub waiting: Option<f64>,
    pub rates: Option<Rates>,
    pub collectives_per_second: Option<f64>,
    pub unfinished: Option<usize>,
    pub posted: Option<usize>,
    pub unexpected: Option<usize>,
    pub transports: Vec<String>,
    pub peers: Vec<PeerFigures>,
}

#[derive(Debug, Serialize)]
pub struct JobFigures {
    pub job: u32,
    pub batch_job: Option<String>,
    pub command: String,
    #[serde(skip)]
    pub extent: String,
    pub verdict: Verdict,
    pub summary: String,
    pub ranks: Vec<RankFigures>,
}

impl Rates {
    fn between(was: &Traffic, now: &Traffic, seconds: f64) -> Rates {
        let rate =
            |count: fn(&Traffic) -> u64| count(now).saturating_sub(count(was)) as f64 / seconds;
        Rates {
            messages_sent: rate(|it| it.messages_sent) + rate(|it| it.rma_started),
            bytes_sent: rate(|it| it.bytes_sent) + rate(|it| it.rma_bytes),
            messages_received: rate(|it| it.messages_received),
            bytes_received: rate(|it| it.bytes_received),
        }
    }
}

fn share(was: Duration, now: Duration, seconds: f64) -> f64 {
    (now.saturating_sub(was).as_secs_f64() / seconds).min(1.0)
}

impl JobFigures {
    pub fn of(job: &Job) -> JobFigures {
        let (scene, explanation) = (Scene::of(job), Explanation::of(job));
        let ranks = scene
            .nodes
            .iter()
            .zip(explanation.processes)
            .filter_map(|(node, process)| {
                let (member, state) = (node.member?, node.state);
                let seconds = member.span().map(|it| it.as_secs_f64());
                let both = node.earlier.zip(state).zip(seconds);
                let peers = node
                    .peers()
                    .map(|(at, it)| peer(node, it, &scene.nodes[at], seconds));
                let mut peers = Vec::from_iter(peers);
                peers.sort_by(|a, b| (a.rank, &a.name).cmp(&(b.rank, &b.name)));
                let mut transports =
                    Vec::from_iter(peers.iter().filter_map(|it| it.transport.clone()));
                transports.sort();
                transports.dedup();
                let started = |it: &spinwire::inspect::State| {
                    it.groups.iter().map(|it| it.started).sum::<u64>()
                };
                Some(RankFigures {
                    name: process.name,
                    rank: node.rank,
                    host: member.card.host.clone(),
                    pid: member.pid,
                    state: process.state,
                    text: process.text,
                    waiting: both.map(|((was, now), seconds)| {
                        share(was.time.waited, now.time.waited, seconds)
                    }),
                    rates: both.map(|((was, now), seconds)| {
                        Rates::between(&was.traffic, &now.traffic, seconds)
                    }),
                    collectives_per_second: both.map(|((was, now), seconds)| {
                        started(now).saturating_sub(started(was)) as f64 / seconds
                    }),
                    unfinished: state.map(|it| it.unfinished),
                    posted: state.map(|it| it.posted),
                    unexpected: state.map(|it| it.unexpected),
                    transports,
                    peers,
                })
            });
        JobFigures {
            ranks: ranks.collect(),
            job: explanation.job,
            batch_job: explanation.batch_job,
            command: explanation.command,
            extent: job.extent(),
            verdict: explanation.verdict,
            summary: explanation.summary,
        }
    }
}

fn peer(of: &Node, peer: &PeerState, node: &Node, seconds: Option<f64>) -> PeerFigures {
    let was = of.earlier_peer(peer).zip(seconds);
    PeerFigures {
        name: node.name(),
        rank: node.rank,
        transport: peer.transport.clone(),
        link: peer.link,
        is_out_of_credit: peer.is_out_of_credit,
        waiting: was.map(|(was, seconds)| share(was.waited, peer.waited, seconds)),
        rates: was.map(|(was, seconds)| Rates::between(&was.traffic, &peer.traffic, seconds)),
        queued: peer.queued,
        posted: peer.posted,
        unexpected: peer.unexpected,
        routes: peer
            .traffic
            .routes
            .taken()
            .map(|it| (it.0.to_string(), it.1))
            .collect(),
    }
}
