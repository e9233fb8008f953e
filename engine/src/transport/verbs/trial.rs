//! Finding a pair of ports that works, inside the handshake.
//!
//! The dialler offers its paths, and so makes no queue pair unless verbs is chosen. The acceptor picks
//! a pair and asks for a trial. Once both ends are connected, it writes a full packet to the dialler and
//! reads one back. If anything fails it picks the next pair, and when none is left the lane is TCP's.
//! A rail is found in the same way.

use std::time::{Duration, Instant};

use spinwire_rdma::{QueuePair, QueuePairAddress, RemoteAddress};

use super::Verbs;
use super::keys::PAGE;
use super::lane::Phase;
use super::nic::Nic;
use super::paths::{self, Path};
use crate::wire;

/// For how long a pair that has failed is not tried again, where TCP will do.
const MEMORY: Duration = Duration::from_secs(60);

/// The first byte of the dialler's terms.
mod offer {
    /// Whether TCP will do, and its paths.
    pub const PATHS: u8 = 0;
    /// Its queue pair is connected: the address and key of its scratch page, its term, and its own
    /// address.
    pub const READY: u8 = 1;
    /// It could not connect its queue pair.
    pub const FAILED: u8 = 2;
    pub const WITHDRAWN: u8 = 3;
    /// It could not make one, as when that port is down.
    pub const NO_PORT: u8 = 4;
}

/// In place of the number of a path, the acceptor says that none works.
const NO_PATH: u8 = u8::MAX;

enum Stage {
    Idle,
    /// The acceptor waits for the dialler's address.
    Asked(QueuePair),
    /// The resolver has the queue pair, under this ticket.
    Connecting(u64),
    /// The queue pair is a lane.
    Connected,
    Probing,
    Failed(String),
}

/// What the acceptor has yet to try.
struct Search {
    theirs: Vec<Path>,
    /// The last is being tried.
    pairs: Vec<(usize, usize)>,
    /// When it stops, if TCP is waiting to take over.
    until: Option<Instant>,
}

pub(super) struct Trial {
    stage: Stage,
    is_rail: bool,
    /// The port that has its lane, and at the dialler the number of that lane's path.
    nic: Option<usize>,
    path: u8,
    /// The acceptor's search, and what it has to say.
    search: Option<Search>,
    pub request: Option<Vec<u8>>,
    last_failure: Option<String>,
}

/// Where a trial has left an open lane.
pub(super) struct Proved {
    pub nic: usize,
    /// The numbers of this side's path and of the dialler's.
    pub near: usize,
    pub id: u8,
    /// At the acceptor, all the dialler's paths.
    pub theirs: Vec<Path>,
}

impl Trial {
    fn new(search: Option<Search>, is_rail: bool) -> Trial {
        Trial {
            stage: Stage::Idle,
            is_rail,
            nic: None,
            path: 0,
            search,
            request: None,
            last_failure: None,
        }
    }

    pub fn need(&self) -> wire::Trial {
        (self.request.clone()).map_or(wire::Trial::Time, wire::Trial::Dialler)
    }
}

/// In microseconds, how long a peer may count on this side's memory once it has seen a flag up. The rest
/// of the notice allows for the two clocks' rates.
fn term_of(nic: &Nic) -> [u8; 4] {
    let term = u32::try_from((nic.pipeline.notice / 2).as_micros());
    term.unwrap_or(u32::MAX).to_le_bytes()
}

fn term_from(bytes: [u8; 4]) -> Duration {
    Duration::from_micros(u32::from_le_bytes(bytes).into())
}

/// The dialler's side.
impl Verbs {
    pub(super) fn offer_paths(&mut self, slot: u32, allows_tcp: bool) -> Vec<u8> {
        self.trials.insert(slot, Trial::new(None, false));
        let paths = self.paths.iter().flat_map(|own| own.path.to_bytes());
        Vec::from_iter([offer::PATHS, allows_tcp.into()].into_iter().chain(paths))
    }

    pub(super) fn join_rail_trial(&mut self, slot: u32) {
        (self.trials.entry(slot)).or_insert_with(|| Trial::new(None, true));
    }

    /// Its next terms, or `None` while its queue pair is being connected.
    pub(super) fn take_part(&mut self, slot: u32, request: &[u8]) -> Option<Vec<u8>> {
        let Some(mut trial) = self.trials.remove(&slot) else {
            return Some(vec![offer::WITHDRAWN]);
        };
        if let Stage::Idle = trial.stage {
            // A trial that has failed leaves its lane behind.
            self.drop_lane(slot, &mut trial);
            let asked = request.split_first().and_then(|(&path, address)| {
                let path = Some(usize::from(path)).filter(|&it| it < self.paths.len());
                path.zip(QueuePairAddress::from_bytes(address))
            });
            let Some((path, address)) = asked else {
                self.report_no_path(&mut trial);
                return Some(vec![offer::WITHDRAWN]);
            };
            trial.path = path as u8;
            match self.new_pair(path) {
                Ok(pair) => trial.stage = Stage::Connecting(self.connect(slot, pair, address)),
                Err(why) => trial.last_failure = Some(why),
            }
        }
        let terms = match std::mem::replace(&mut trial.stage, Stage::Idle) {
            Stage::Idle => Some(vec![offer::NO_PORT]),
            Stage::Connected => Some(self.ready(slot, &trial).unwrap_or(vec![offer::FAILED])),
            Stage::Failed(why) => {
                trial.last_failure = Some(why);
                Some(vec![offer::FAILED])
            }
            waiting => {
                trial.stage = waiting;
                None
            }
        };
        self.trials.insert(slot, trial);
        terms
    }

    fn ready(&mut self, slot: u32, trial: &Trial) -> Option<Vec<u8>> {
        let nic = &mut self.nics[trial.nic?];
        let RemoteAddress { address, key } = nic.keys.scratch.remote(0, PAGE);
        let pair = nic.lanes.get(slot)?.queue.pair.address().to_bytes();
        Some(
            [
                &[offer::READY][..],
                &address.to_le_bytes(),
                &key.to_le_bytes(),
                &term_of(nic),
                &pair,
            ]
            .concat(),
        )
    }

    pub(super) fn adopt(&mut self, slot: u32, answer: &[u8]) -> Option<Proved> {
        let mut trial = self.trials.remove(&slot)?;
        let nic = &mut self.nics[trial.nic?];
        let lane = nic.lanes.get(slot).filter(|it| it.phase == Phase::Trying);
        let (Some(lane), (&[credits, term], [])) = (lane, answer.as_chunks()) else {
            self.drop_lane(slot, &mut trial);
            return None;
        };
        (lane.phase, lane.term) = (Phase::Open, term_from(term));
        lane.credits.gain(u32::from_le_bytes(credits));
        lane.enlist(&mut nic.senders);
        Some(Proved {
            nic: trial.nic?,
            near: trial.path.into(),
            id: trial.path,
            theirs: Vec::new(),
        })
    }
}

/// The acceptor's side.
impl Verbs {
    /// The answer, once a queue pair is proved. It is called again with the same terms after a wait.
    pub(super) fn judge(&mut self, slot: u32, terms: &[u8]) -> Option<(Vec<u8>, Proved)> {
        let (&kind, terms) = terms.split_first().unwrap_or((&offer::WITHDRAWN, &[]));
        let mut trial = match (kind, self.trials.remove(&slot)) {
            (offer::PATHS, None) => Trial::new(Some(self.plan(terms)?), false),
            (offer::READY | offer::FAILED | offer::NO_PORT, Some(it)) if it.search.is_some() => it,
            (_, old) => {
                self.drop_lane(slot, &mut old?);
                return None;
            }
        };
        trial.request = None;
        let stage = std::mem::replace(&mut trial.stage, Stage::Idle);
        trial.stage = match kind {
            offer::PATHS => Stage::Idle,
            offer::READY => match self.prove(slot, trial.nic, stage, terms) {
                Ok(Stage::Idle) => return self.accept(slot, trial),
                Ok(stage) => stage,
                Err(why) => Stage::Failed(why),
            },
            // That took no time to learn, so it is not remembered, and the port is used once it is back.
            offer::NO_PORT => {
                let pairs = &mut trial.search.as_mut()?.pairs;
                let far = pairs.last().map(|it| it.1);
                pairs.retain(|it| Some(it.1) != far);
                trial.last_failure = Some("the peer cannot use its port".into());
                Stage::Idle
            }
            _ => Stage::Failed("the peer could not connect a queue pair".into()),
        };
        if let Stage::Idle | Stage::Failed(_) = trial.stage {
            self.ask_for_next(slot, &mut trial);
        }
        self.trials.insert(slot, trial);
        None
    }

    /// Starts on `pairs`, the best first.
    pub(super) fn begin_rail_trial(
        &mut self,
        slot: u32,
        theirs: Vec<Path>,
        mut pairs: Vec<(usize, usize)>,
    ) {
        pairs.reverse();
        let until = None;
        let mut trial = Trial::new(
            Some(Search {
                theirs,
                pairs,
                until,
            }),
            true,
        );
        self.ask_for_next(slot, &mut trial);
        self.trials.insert(slot, trial);
    }

    fn plan(&mut self, terms: &[u8]) -> Option<Search> {
        let (&allows_tcp, theirs) = terms.split_first()?;
        let theirs = theirs.as_chunks().0.iter().map(Path::from_bytes);
        let (theirs, now) = (theirs.collect::<Option<Vec<_>>>()?, Instant::now());
        self.failures.retain(|_, at| now < *at + MEMORY);
        let mut pairs = paths::pairs(&self.paths, &theirs);
        let has_failed = |near, far: &Path| self.failures.contains_key(&(near, far.gid.address));
        pairs.retain(|&(near, far)| allows_tcp == 0 || !has_failed(near, &theirs[far]));
        pairs.reverse();
        Some(Search {
            theirs,
            pairs,
            until: (allows_tcp != 0).then(|| now + self.settings.connect_timeout),
        })
    }

    /// Takes a trial one step on. It is idle again once it has succeeded.
    fn prove(
        &mut self,
        slot: u32,
        nic: Option<usize>,
        stage: Stage,
        terms: &[u8],
    ) -> Result<Stage, String> {
        let malformed = || String::from("the peer's queue pair address is malformed");
        let (&address, terms) = terms.split_first_chunk().ok_or_else(malformed)?;
        let (&key, terms) = terms.split_first_chunk().ok_or_else(malformed)?;
        let (&term, pair) = terms.split_first_chunk().ok_or_else(malformed)?;
        let peer = QueuePairAddress::from_bytes(pair).ok_or_else(malformed)?;
        let page = RemoteAddress {
            address: u64::from_le_bytes(address),
            key: u32::from_le_bytes(key),
        };
        let is_probing = match stage {
            Stage::Asked(pair) => {
                return Ok(Stage::Connecting(self.connect(slot, pair, peer)));
            }
            Stage::Connecting(_) => return Ok(stage),
            Stage::Failed(why) => return Err(why),
            Stage::Idle => return Err(malformed()),
            Stage::Connected => false,
            Stage::Probing => true,
        };
        let silent = || String::from("nothing came back over a queue pair");
        let nic = &mut self.nics[nic.ok_or_else(silent)?];
        let lane = nic.lanes.get(slot).filter(|it| it.phase == Phase::Trying);
        let lane = lane.ok_or_else(silent)?;
        lane.term = term_from(term);
        let (queue, bell) = (&mut lane.queue, &mut nic.bell);
        if is_probing {
            let is_over = queue.finished == queue.posted;
            return Ok(if is_over { Stage::Idle } else { Stage::Probing });
        }
        if bell.unfinished + 2 > bell.most_unfinished {
            self.deferred.push(slot);
            return Ok(Stage::Connected);
        }
        // A whole page, since a switch with a small MTU passes only short packets.
        let own = nic.keys.scratch.segment(0, PAGE);
        let [write, read] = [(); 2].map(|()| queue.next(bell));
        bell.chain.write(write, own, page);
        bell.chain.read(read, own, page);
        queue.signal(bell);
        queue.ring(bell).map_err(|error| error.to_string())?;
        Ok(Stage::Probing)
    }

    /// This side starts with no credit, and so sends nothing until the dialler has adopted the lane.
    fn accept(&mut self, slot: u32, trial: Trial) -> Option<(Vec<u8>, Proved)> {
        let (Search { theirs, pairs, .. }, at) = trial.search.zip(trial.nic)?;
        let (&(near, far), nic) = (pairs.last()?, &mut self.nics[at]);
        self.failures.remove(&(near, theirs[far].gid.address));
        let lane = nic.lanes.get(slot)?;
        lane.phase = Phase::Open;
        let answer = [lane.credits.grant().to_le_bytes(), term_of(nic)].concat();
        let (nic, id) = (at, far as u8);
        Some((
            answer,
            Proved {
                nic,
                near,
                id,
                theirs,
            },
        ))
    }

    fn ask_for_next(&mut self, slot: u32, trial: &mut Trial) {
        self.drop_lane(slot, trial);
        let (search, now) = (trial.search.as_mut().expect("it accepts"), Instant::now());
        if let Stage::Failed(why) = std::mem::replace(&mut trial.stage, Stage::Idle)
            && let Some((near, far)) = search.pairs.pop()
        {
            let far = search.theirs[far].gid.address;
            // Rails are tried at their own pace, and nothing waits for them.
            if !trial.is_rail {
                self.failures.insert((near, far), now);
            }
            trial.last_failure = Some(format!("{why}, toward {}", far.to_canonical()));
            if search.until.is_some_and(|until| now >= until) {
                search.pairs.clear();
            }
        }
        while let Some(&(near, far)) = search.pairs.last() {
            match self.new_pair(near) {
                Ok(pair) => {
                    trial.request = Some([&[far as u8][..], &pair.address().to_bytes()].concat());
                    trial.stage = Stage::Asked(pair);
                    return;
                }
                Err(why) => trial.last_failure = Some(why),
            }
            search.pairs.retain(|pair| pair.0 != near);
        }
        self.report_no_path(trial);
        trial.request = Some(vec![NO_PATH]);
    }
}

/// Both sides.
impl Verbs {
    fn drop_lane(&mut self, slot: u32, trial: &mut Trial) {
        if let Some(nic) = trial.nic.take() {
            self.nics[nic].reset(slot);
        }
    }

    fn report_no_path(&mut self, trial: &mut Trial) {
        let why = trial.last_failure.take();
        let why = why.unwrap_or_else(|| "no pair of ports carries packets both ways".into());
        if trial.is_rail {
            return crate::log::info!("no further rail for an RDMA link: {why}");
        } else if std::mem::replace(&mut self.has_warned, true) {
            return crate::log::info!("no RDMA for a link: {why}");
        }
        crate::log::warn!(
            "RDMA port {} does not reach a peer that TCP does, so such links go without it ({why}): \
             check the network, rdma_device, rdma_gid and rdma_pkey",
            self.port()
        );
    }

    /// Makes lanes of the queue pairs that have been connected. Returns the slots whose wait is over.
    pub(super) fn take_connected(&mut self) -> Vec<u32> {
        let mut slots = Vec::new();
        for (slot, ticket, connected) in self.resolver.take() {
            let is_awaited =
                |it: &&mut Trial| matches!(it.stage, Stage::Connecting(it) if it == ticket);
            let Some(trial) = self.trials.get_mut(&slot).filter(is_awaited) else {
                continue;
            };
            let adopted = connected.map_err(|it| it.to_string()).and_then(|pair| {
                let is_its = |nic: &Nic| !nic.has_failed && pair.receives_from(&nic.inbox.queue);
                let at = (self.nics.iter().position(is_its)).ok_or("the port has failed")?;
                let mut ways = self.rails.get(&slot).into_iter().flat_map(|it| &it.ways);
                if ways.any(|it| it.nic == at) {
                    return Err("the link has that port already".into());
                }
                self.nics[at].add_lane(slot, trial.is_rail, pair);
                trial.nic = Some(at);
                Ok(())
            });
            trial.stage = adopted.map_or_else(Stage::Failed, |()| Stage::Connected);
            slots.push(slot);
        }
        slots
    }
}
