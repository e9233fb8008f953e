//! Finding a pair of ports that works, inside the handshake.
//!
//! The dialler offers its paths, and so makes no queue pair unless verbs is chosen. The acceptor picks
//! a pair and asks for a trial. Once both ends are connected, it writes a full packet to the dialler and
//! reads one back. If anything fails it picks the next pair, and when none is left the lane is TCP's.

use std::time::{Duration, Instant};

use spinwire_rdma::{QueuePair, QueuePairAddress, RemoteAddress};

use super::Verbs;
use super::keys::PAGE;
use super::lane::Phase;
use super::nic::Nic;
use super::paths::{self, Path};
use crate::wire::{self, LaneId, Sink};

/// For how long a pair that has failed is not tried again, where TCP will do.
const MEMORY: Duration = Duration::from_secs(60);

/// The first byte of the dialler's terms.
mod offer {
    /// Whether TCP will do, and its paths.
    pub const PATHS: u8 = 0;
    /// Its queue pair is connected: the address and key of its scratch page, its term, and its own
    /// address.
    pub const READY: u8 = 1;
    /// It has no queue pair for that trial.
    pub const FAILED: u8 = 2;
    pub const WITHDRAWN: u8 = 3;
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
    allows_tcp: bool,
    until: Instant,
}

pub(super) struct Trial {
    stage: Stage,
    /// The acceptor's search, and what it has to say.
    search: Option<Search>,
    request: Option<Vec<u8>>,
    last_failure: Option<String>,
}

impl Trial {
    fn new(search: Option<Search>) -> Trial {
        Trial {
            stage: Stage::Idle,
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
        self.trials.insert(slot, Trial::new(None));
        let paths = self.paths.iter().flat_map(|own| own.path.to_bytes());
        Vec::from_iter([offer::PATHS, allows_tcp.into()].into_iter().chain(paths))
    }

    /// Its next terms, or `None` while its queue pair is being connected.
    pub(super) fn take_part(&mut self, slot: u32, request: &[u8]) -> Option<Vec<u8>> {
        let Some(mut trial) = self.trials.remove(&slot) else {
            return Some(vec![offer::WITHDRAWN]);
        };
        if let Stage::Idle = trial.stage {
            // A trial that has failed leaves its lane behind.
            self.drop_lane(slot);
            let asked = request.split_first().and_then(|(&path, address)| {
                let path = Some(usize::from(path)).filter(|&it| it < self.paths.len());
                path.zip(QueuePairAddress::from_bytes(address))
            });
            let Some((path, address)) = asked else {
                self.report_no_path(trial.last_failure);
                return Some(vec![offer::WITHDRAWN]);
            };
            trial.stage = match self.new_pair(path) {
                Ok(pair) => Stage::Connecting(self.connect(slot, pair, address)),
                Err(why) => Stage::Failed(why),
            };
        }
        let terms = match std::mem::replace(&mut trial.stage, Stage::Idle) {
            Stage::Connected => Some(self.ready(slot).unwrap_or(vec![offer::FAILED])),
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

    fn ready(&mut self, slot: u32) -> Option<Vec<u8>> {
        let nic = self.nic_of(slot)?;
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

    pub(super) fn adopt(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        self.trials.remove(&slot);
        let (&[credits, term], []) = answer.as_chunks() else {
            return None;
        };
        let nic = self.nic_of(slot)?;
        let lane = nic.lanes.get(slot).filter(|it| it.phase == Phase::Trying)?;
        (lane.phase, lane.term) = (Phase::Open, term_from(term));
        lane.credits.gain(u32::from_le_bytes(credits));
        lane.enlist(&mut nic.senders);
        Some(())
    }
}

/// The acceptor's side.
impl Verbs {
    /// The answer, once a queue pair is proved. It is called again with the same terms after a wait.
    pub(super) fn judge(&mut self, slot: u32, terms: &[u8]) -> Option<Vec<u8>> {
        let (old, (&kind, terms)) = (self.trials.remove(&slot), terms.split_first()?);
        let mut trial = match (kind, old) {
            (offer::PATHS, None) => Trial::new(Some(self.plan(terms)?)),
            (offer::READY | offer::FAILED, Some(trial)) if trial.search.is_some() => trial,
            _ => {
                self.drop_lane(slot);
                return None;
            }
        };
        trial.request = None;
        let stage = std::mem::replace(&mut trial.stage, Stage::Idle);
        trial.stage = match (kind, stage) {
            (offer::PATHS, _) => Stage::Idle,
            (offer::READY, stage) => match self.prove(slot, stage, terms) {
                Ok(Stage::Idle) => return self.accept(slot),
                Ok(stage) => stage,
                Err(why) => Stage::Failed(why),
            },
            _ => Stage::Failed("the peer could not connect a queue pair".into()),
        };
        if let Stage::Idle | Stage::Failed(_) = trial.stage {
            self.ask_for_next(slot, &mut trial);
        }
        self.trials.insert(slot, trial);
        None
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
            allows_tcp: allows_tcp != 0,
            until: now + self.settings.connect_timeout,
        })
    }

    /// Takes a trial one step on. It is idle again once it has succeeded.
    fn prove(&mut self, slot: u32, stage: Stage, terms: &[u8]) -> Result<Stage, String> {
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
        let nic = self.nic_of(slot).ok_or_else(silent)?;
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
    fn accept(&mut self, slot: u32) -> Option<Vec<u8>> {
        let nic = self.nic_of(slot)?;
        let lane = nic.lanes.get(slot)?;
        lane.phase = Phase::Open;
        Some([lane.credits.grant().to_le_bytes(), term_of(nic)].concat())
    }

    fn ask_for_next(&mut self, slot: u32, trial: &mut Trial) {
        let (search, now) = (trial.search.as_mut().expect("it accepts"), Instant::now());
        if let Stage::Failed(why) = std::mem::replace(&mut trial.stage, Stage::Idle)
            && let Some((near, far)) = search.pairs.pop()
        {
            self.drop_lane(slot);
            let far = search.theirs[far].gid.address;
            self.failures.insert((near, far), now);
            trial.last_failure = Some(format!("{why}, toward {}", far.to_canonical()));
            if search.allows_tcp && now >= search.until {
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
        self.report_no_path(trial.last_failure.take());
        trial.request = Some(vec![NO_PATH]);
    }
}

/// Both sides.
impl Verbs {
    fn report_no_path(&mut self, why: Option<String>) {
        let why = why.unwrap_or_else(|| "no pair of ports carries packets both ways".into());
        if std::mem::replace(&mut self.has_warned, true) {
            return crate::log::info!("no RDMA for a link: {why}");
        }
        crate::log::warn!(
            "RDMA port {} does not reach a peer that TCP does, so such links go without it ({why}): \
             check the network, rdma_device, rdma_gid and rdma_pkey",
            self.port()
        );
    }

    /// Has the handshakes go on whose wait is over. Returns whether there were any.
    #[cold]
    pub(super) fn resume_trials(&mut self, sink: &mut impl Sink) -> bool {
        let mut slots = Vec::new();
        for (slot, ticket, connected) in self.resolver.take() {
            let is_awaited =
                |it: &&mut Trial| matches!(it.stage, Stage::Connecting(it) if it == ticket);
            let Some(trial) = self.trials.get_mut(&slot).filter(is_awaited) else {
                continue;
            };
            let adopted = connected.map_err(|it| it.to_string()).and_then(|pair| {
                let mut nics = self.nics.iter_mut().filter(|nic| !nic.has_failed);
                let nic = nics.find(|nic| pair.receives_from(&nic.inbox.queue));
                nic.ok_or("the port has failed")?.add_lane(slot, pair);
                Ok(())
            });
            trial.stage = adopted.map_or_else(Stage::Failed, |()| Stage::Connected);
            slots.push(slot);
        }
        (self.nics.iter_mut()).for_each(|nic| slots.append(&mut nic.probed));
        let has_moved = !slots.is_empty();
        slots.append(&mut self.deferred);
        for slot in slots.into_iter().filter(|it| self.trials.contains_key(it)) {
            sink.received(LaneId::new(slot, crate::Transport::Tcp), &[]);
        }
        has_moved
    }
}
