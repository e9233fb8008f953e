//! `exec --report`: what a job sent, how, and how long its ranks waited.

mod advice;
mod page;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use serde::Serialize;
use spinwire::inspect::{Card, EndpointSnapshot, Muster};

/// The `ending` of a job that is still running, or that was killed together with `exec`.
const UNFINISHED: &str = "unfinished";

/// The latest state of each endpoint, by its id.
pub type Seen = BTreeMap<u64, (Card, EndpointSnapshot)>;

#[derive(Debug, Default, Serialize)]
pub struct Rank {
    pub name: String,
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
    /// Whether its figures are those of its end, and not of the last look at it.
    pub is_final: bool,
    pub seconds: f64,
    pub seconds_waiting: f64,
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub accesses: u64,
    pub bytes_accessed: u64,
    pub direct_transfers: u64,
    pub direct_fallbacks: u64,
    pub credit_stalls: u64,
    pub reconnects: u64,
    pub driver: String,
}

/// What one rank has sent, put or got toward another. Puts and gets count as messages.
#[derive(Debug, Default, Serialize)]
pub struct Pair {
    /// Places among the ranks. The second is `None` for a peer outside the job.
    pub from: usize,
    pub to: Option<usize>,
    pub transport: String,
    pub messages: u64,
    pub bytes: u64,
    pub links: u64,
    pub routes: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct Size {
    /// In bytes, both included.
    pub least: u64,
    pub most: u64,
    pub messages: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub command: String,
    pub ending: String,
    pub seconds: f64,
    pub advice: Vec<advice::Advice>,
    pub ranks: Vec<Rank>,
    pub pairs: Vec<Pair>,
    pub sizes: Vec<Size>,
    pub routes: BTreeMap<String, u64>,
    pub collectives: BTreeMap<String, u64>,
}

impl Report {
    /// There is no `status` while the launcher runs.
    pub fn of(
        command: &str,
        status: Option<ExitStatus>,
        time: Duration,
        muster: &Muster,
        mut seen: Seen,
    ) -> Report {
        let closed = muster
            .farewells()
            .into_iter()
            .map(|it| (it.card, it.endpoint, true));
        let mut endpoints = Vec::from_iter(closed);
        endpoints.iter().for_each(|it| drop(seen.remove(&it.1.id)));
        endpoints.extend(seen.into_values().map(|it| (it.0, it.1, false)));
        let mut report = Report::from_endpoints(muster.cards(), &endpoints);
        report.command = command.into();
        report.ending = status.map_or(UNFINISHED.into(), |it| it.to_string());
        report.seconds = time.as_secs_f64();
        report.advice = advice::of(&report);
        report
    }

    fn from_endpoints(
        mut cards: Vec<Card>,
        endpoints: &[(Card, EndpointSnapshot, bool)],
    ) -> Report {
        let process = |it: &Card| (it.job.clone(), it.rank, it.host.clone(), it.pid);
        cards.extend(endpoints.iter().map(|it| it.0.clone()));
        cards.sort_by_cached_key(process);
        let (mut report, mut places, mut by_id) =
            (Report::default(), HashMap::new(), HashMap::new());
        let has_launches = cards.iter().any(|it| it.job != cards[0].job);
        for card in &cards {
            let place = *places.entry(process(card)).or_insert_with(|| {
                report.ranks.push(Rank {
                    name: match card.rank {
                        Some(rank) if has_launches => format!("rank {rank} of job {}", card.job),
                        Some(rank) => format!("rank {rank}"),
                        None => format!("process {}", card.pid),
                    },
                    rank: card.rank,
                    host: card.host.clone(),
                    pid: card.pid,
                    ..Rank::default()
                });
                report.ranks.len() - 1
            });
            by_id.extend(card.endpoints.iter().map(|&id| (id, place)));
        }
        by_id.extend(
            endpoints
                .iter()
                .map(|it| (it.1.id, places[&process(&it.0)])),
        );
        let mut sizes = [0; 64];
        for (card, endpoint, is_final) in endpoints {
            let from = places[&process(card)];
            report.add(from, endpoint, &by_id);
            report.ranks[from].is_final = *is_final;
            let counts = endpoint.state.iter().flat_map(|it| &it.sizes);
            sizes
                .iter_mut()
                .zip(counts)
                .for_each(|(sum, count)| *sum += count);
        }
        report.pairs.sort_by_key(|it| (it.from, it.to));
        let sizes = (0..)
            .zip(sizes)
            .filter(|it| it.1 > 0)
            .map(|(bits, messages)| Size {
                least: (1 << bits) / 2,
                most: (1 << bits) - 1,
                messages,
            });
        report.sizes = sizes.collect();
        report
    }

    fn add(&mut self, from: usize, endpoint: &EndpointSnapshot, by_id: &HashMap<u64, usize>) {
        let (Some(state), rank) = (&endpoint.state, &mut self.ranks[from]) else {
            return;
        };
        let traffic = &state.traffic;
        // Of a rank's endpoints, the busiest tells how it has spent its time.
        if traffic.messages_sent + traffic.rma_started >= rank.messages_sent + rank.accesses {
            rank.seconds = state.time.watched.as_secs_f64();
            rank.seconds_waiting = state.time.waited.as_secs_f64().min(rank.seconds);
            rank.driver.clone_from(&state.driver);
        }
        rank.messages_sent += traffic.messages_sent;
        rank.bytes_sent += traffic.bytes_sent;
        rank.accesses += traffic.rma_started;
        rank.bytes_accessed += traffic.rma_bytes;
        rank.direct_transfers += traffic.direct_transfers;
        rank.direct_fallbacks += traffic.direct_fallbacks;
        rank.credit_stalls += traffic.credit_stalls;
        rank.reconnects += traffic.reconnects;
        for (route, count) in traffic.routes.taken() {
            *self.routes.entry(route.to_string()).or_default() += count;
        }
        for (algorithm, count) in &state.collectives {
            *self.collectives.entry(algorithm.clone()).or_default() += count;
        }
        let pairs = state.peers.iter().map(|peer| Pair {
            from,
            to: peer.id.and_then(|id| by_id.get(&id).copied()),
            transport: peer.transport.clone().unwrap_or_default(),
            messages: peer.traffic.messages_sent + peer.traffic.rma_started,
            bytes: peer.traffic.bytes_sent + peer.traffic.rma_bytes,
            links: peer.traffic.links,
            routes: peer
                .traffic
                .routes
                .taken()
                .map(|it| (it.0.to_string(), it.1))
                .collect(),
        });
        self.pairs.extend(pairs.filter(|it| it.messages > 0));
    }

    /// As JSON if the file's name ends so, and otherwise as a page.
    pub fn text_for(&self, file: &Path) -> serde_json::Result<String> {
        match (file.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json")) {
            true => Ok(serde_json::to_string(self)? + "\n"),
            false => Ok(page::of(self)),
        }
    }
}

impl Rank {
    /// From 0 to 1, unless it was never seen.
    pub fn waiting(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.seconds_waiting / self.seconds)
    }
}
