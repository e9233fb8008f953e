//! A busy link's further queue pairs, each between two ports that the link does not yet use.
//!
//! A *rail* is a lane like any other, in the same slot as the link's own lane, its *trunk*, but on another
//! port. It carries no frames, so the protocol never hears of it. The acceptor finds rails one at a time,
//! by the handshake's own trials, whose messages then travel as notes on the trunk.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::notes::{Grant, Note, RailNote, Said};
use super::paths::{self, OwnPath, Path};
use super::spread::{LEAST_PART, Meter, Spreads};
use super::trial::Proved;
use super::{Verbs, keys};
use crate::Memory;
use crate::memory::Pins;
use crate::wire::TOO_SLOW;

/// A shorter transfer stays on the trunk.
const SHORTEST: usize = 2 * LEAST_PART;
/// A link is reviewed only when it has carried this much more in longer ones.
const BUSY: usize = 4 << 20;
/// The time from one review to the next, which doubles.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(10)];
/// A rail that fails sooner than this doubles the wait for the next, up to so many times.
const STEADY: Duration = Duration::from_secs(60);
const MOST_STRIKES: u32 = 6;
/// For how long no rail is used once `ulimit -l` has been reached.
const SHORTAGE: Duration = Duration::from_secs(60);
/// The oldest go first, since they are mostly of transfers that never began.
const MOST_GRANTS: usize = 1024;

/// The trunk or a rail.
pub(super) struct Way {
    /// Its port, and the number of the dialler's path, by which both ends know it.
    pub nic: usize,
    pub id: u8,
    /// The number of this side's path, and the rate that its port claims.
    near: usize,
    pub rate_mbps: u32,
    since: Instant,
    /// Whether its ports claim to be faster than the trunk's.
    is_better: bool,
    pub meter: Meter,
    /// The peer's exports on this rail, by the token that each has on the trunk.
    pub grants: BTreeMap<u64, Grant>,
    /// It is forgotten only once neither end's device can touch memory for it.
    ending: Option<Ending>,
}

/// Whether each side has said that its queue pair is gone.
#[derive(Default)]
struct Ending {
    has_told: bool,
    has_heard: bool,
}

impl Way {
    fn new(proved: &Proved, own: &[OwnPath], is_better: bool) -> Way {
        Way {
            nic: proved.nic,
            id: proved.id,
            near: proved.near,
            rate_mbps: own[proved.near].path.rate_mbps,
            since: Instant::now(),
            is_better,
            meter: Meter::default(),
            grants: BTreeMap::new(),
            ending: None,
        }
    }

    fn is_open(&self) -> bool {
        self.ending.is_none()
    }
}

/// What a link has that might get rails.
pub(super) struct Rails {
    /// The trunk comes first.
    pub ways: Vec<Way>,
    pub spreads: Spreads,
    /// The dialler's paths. Only the acceptor has them.
    theirs: Vec<Path>,
    /// The note that a trial must hear again when its wait is over.
    waiting: Option<RailNote>,
    carried: usize,
    due: Instant,
    pause: Duration,
    strikes: u32,
}

fn has_several_ports(mut paths: impl Iterator<Item = Path>) -> bool {
    (paths.next()).is_some_and(|first| paths.any(|it| it.place != first.place))
}

/// Finding rails.
impl Verbs {
    /// A handshake has made a trunk.
    pub(super) fn allow_rails(&mut self, slot: u32, trunk: Proved) {
        if has_several_ports(self.paths.iter().map(|it| it.path))
            && (trunk.theirs.is_empty() || has_several_ports(trunk.theirs.iter().copied()))
        {
            let rails = Rails {
                ways: vec![Way::new(&trunk, &self.paths, false)],
                spreads: Spreads::default(),
                theirs: trunk.theirs,
                waiting: None,
                carried: 0,
                due: Instant::now(),
                pause: Duration::ZERO,
                strikes: 0,
            };
            self.rails.insert(slot, rails);
        }
    }

    /// Counts a transfer that is starting, and returns whether it should use rails. Stripes of
    /// scattered memory would each be registered by themselves.
    pub(super) fn weigh(&mut self, slot: u32, memory: &Memory, len: usize) -> bool {
        let is_bulk = len >= SHORTEST && memory.contiguous().is_some();
        let Some(rails) = is_bulk.then(|| self.rails.get_mut(&slot)).flatten() else {
            return false;
        };
        rails.carried = rails.carried.saturating_add(len);
        let has_rails = rails.ways.len() > 1;
        if rails.carried >= BUSY {
            self.review(slot);
        }
        has_rails && self.has_room_for_rails()
    }

    /// Each port's registration counts against `ulimit -l`. Where that is short, the trunks need it all.
    fn has_room_for_rails(&mut self) -> bool {
        let shortages = keys::shortages();
        if std::mem::replace(&mut self.shortages, shortages) != shortages
            && (self.short_until.replace(Instant::now() + SHORTAGE)).is_none()
        {
            crate::log::info!("RDMA links keep to one port for now, since ulimit -l is reached");
            Pins::evict_all();
        }
        self.short_until.take_if(|until| *until <= Instant::now());
        self.short_until.is_none()
    }

    fn review(&mut self, slot: u32) {
        let (Some(rails), now) = (self.rails.get_mut(&slot), Instant::now()) else {
            return;
        };
        rails.carried = 0;
        if now < rails.due {
            return;
        }
        rails.pause = (2 * rails.pause).clamp(PAUSES[0], PAUSES[1]);
        rails.due = now + rails.pause;
        rails.measure_afresh();
        if rails.theirs.is_empty() {
            self.tell(slot, RailNote::Busy);
        } else if !self.trials.contains_key(&slot) {
            self.seek_rail(slot);
        }
    }

    /// The acceptor starts a trial of the pairs whose ports are both unused.
    fn seek_rail(&mut self, slot: u32) {
        let has_room = self.has_room_for_rails();
        let Some(rails) = self.rails.get_mut(&slot).filter(|_| has_room) else {
            return;
        };
        let ends = |(near, far): (usize, usize)| (self.paths[near].path, rails.theirs[far]);
        let used = Vec::from_iter(rails.ways.iter().map(|it| ends((it.near, it.id.into()))));
        let mut pairs = paths::pairs(&self.paths, &rails.theirs);
        pairs.retain(|&pair| {
            let ((near, far), trunk) = (ends(pair), used[0]);
            (used.iter()).all(|it| it.0.place != near.place && it.1.place != far.place)
                && near.is_unconfigured_with(&far) <= trunk.0.is_unconfigured_with(&trunk.1)
                && f64::from(near.rate_with(&far)) * TOO_SLOW >= trunk.0.rate_with(&trunk.1).into()
        });
        if !pairs.is_empty() {
            // Each pair that fails costs both ends a queue pair.
            rails.due = Instant::now() + rails.pause * pairs.len() as u32;
            let theirs = rails.theirs.clone();
            self.begin_rail_trial(slot, theirs, pairs);
            self.ask_or_wait(slot, None);
        }
    }

    fn ask_or_wait(&mut self, slot: u32, heard: Option<RailNote>) {
        match self.trials.get(&slot).map(|it| it.request.as_deref()) {
            Some(Some(request)) => self.tell(slot, RailNote::Try(Said::new(request))),
            Some(None) => self.wait_with(slot, heard),
            None => {}
        }
    }

    fn wait_with(&mut self, slot: u32, heard: Option<RailNote>) {
        if let Some(rails) = self.rails.get_mut(&slot) {
            rails.waiting = heard;
        }
    }

    pub(super) fn tell(&mut self, slot: u32, note: RailNote) {
        if let Some(nic) = self.nic_of(slot)
            && let Some(lane) = nic.lanes.open(slot)
        {
            lane.notes.push_back(Note::Rail(note));
            lane.enlist(&mut nic.senders);
        }
    }

    pub(super) fn on_rail_note(&mut self, slot: u32, note: RailNote) {
        let Some(rails) = self.rails.get_mut(&slot) else {
            return;
        };
        let (accepts, is_trying) = (!rails.theirs.is_empty(), self.trials.contains_key(&slot));
        let mut others = rails.ways[1..].iter_mut();
        match note {
            RailNote::Grant(id, token, grant) => {
                if let Some(way) = others.find(|it| it.id == id) {
                    way.grants.insert(token, grant);
                    if way.grants.len() > MOST_GRANTS {
                        way.grants.pop_first();
                    }
                }
            }
            RailNote::Gone(id) => {
                if let Some(at) = others.position(|it| it.id == id) {
                    self.end_rail(slot, 1 + at).has_heard = true;
                    self.tend_rails(slot);
                }
            }
            RailNote::Busy if accepts => self.review(slot),
            RailNote::Try(request) if !accepts => {
                self.join_rail_trial(slot);
                match self.take_part(slot, request.bytes()) {
                    Some(terms) => self.tell(slot, RailNote::Terms(Said::new(&terms))),
                    None => self.wait_with(slot, Some(note)),
                }
            }
            RailNote::Terms(terms) if accepts && is_trying => match self.judge(slot, terms.bytes())
            {
                Some((answer, rail)) => {
                    let Rails { ways, theirs, .. } = &self.rails[&slot];
                    let rate = |near: usize, far: u8| {
                        self.paths[near].path.rate_with(&theirs[usize::from(far)])
                    };
                    let is_better = rate(rail.near, rail.id) > rate(ways[0].near, ways[0].id);
                    self.tell(slot, RailNote::Open(rail.id, is_better, Said::new(&answer)));
                    self.add_rail(slot, &rail, is_better);
                    self.seek_rail(slot);
                }
                None => self.ask_or_wait(slot, Some(note)),
            },
            RailNote::Open(id, is_better, answer) if !accepts => {
                match self.adopt(slot, answer.bytes()) {
                    Some(rail) => self.add_rail(slot, &rail, is_better),
                    None => self.tell(slot, RailNote::Gone(id)),
                }
            }
            RailNote::Busy | RailNote::Try(_) | RailNote::Terms(_) | RailNote::Open(..) => {}
        }
    }

    fn add_rail(&mut self, slot: u32, rail: &Proved, is_better: bool) {
        let port = self.nics[rail.nic].device();
        crate::log::info!("an RDMA link now has a rail on port {port}");
        if let Some(rails) = self.rails.get_mut(&slot) {
            rails.ways.push(Way::new(rail, &self.paths, is_better));
        }
    }

    /// Whether a new handshake would give the link a faster trunk.
    pub(super) fn has_better_rail(&self, slot: u32) -> bool {
        let mut ways = self.rails.get(&slot).into_iter().flat_map(|it| &it.ways);
        ways.any(|it| it.is_better && it.is_open())
    }
}

/// Losing them.
impl Verbs {
    fn end_rail(&mut self, slot: u32, at: usize) -> &mut Ending {
        let rails = self.rails.get_mut(&slot).expect("it has that rail");
        let (way, now) = (&mut rails.ways[at], Instant::now());
        if way.is_open() {
            let nic = &mut self.nics[way.nic];
            crate::log::warn!(
                "an RDMA link's rail on port {} has failed, and will be tried again; nothing was lost",
                nic.device()
            );
            nic.reset(slot);
            rails.spreads.fail_those_on(way.nic);
            rails.strikes = match now < way.since + STEADY {
                true => MOST_STRIKES.min(rails.strikes + 1),
                false => 0,
            };
            rails.due = now + rails.pause * (1 << rails.strikes);
        }
        way.ending.get_or_insert_default()
    }

    /// One of a link's rails has failed or been destroyed, or a trial's wait is over.
    pub(super) fn tend_rails(&mut self, slot: u32) {
        for at in (1..self.rails.get(&slot).map_or(0, |it| it.ways.len())).rev() {
            let Way { nic, id, .. } = self.rails[&slot].ways[at];
            let lanes = &mut self.nics[nic].lanes;
            if lanes.open(slot).is_some() {
                continue;
            }
            let is_gone = !lanes.in_slot(slot).any(|it| it.is_rail);
            let ending = self.end_rail(slot, at);
            let tells = is_gone && !std::mem::replace(&mut ending.has_told, true);
            if is_gone && ending.has_heard {
                let rails = self.rails.get_mut(&slot).expect("it has that rail");
                rails.ways.remove(at);
                rails.spreads.forget_parts_on(nic);
            }
            if tells {
                self.tell(slot, RailNote::Gone(id));
            }
        }
        if let Some(note) = self.rails.get_mut(&slot).and_then(|it| it.waiting.take()) {
            self.on_rail_note(slot, note);
        }
    }
}
