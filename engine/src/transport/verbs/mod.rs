//! The verbs transport: a reliable queue pair for each lane, agreed in the TCP handshake.
//!
//! | Files | Purpose |
//! |---|---|
//! | `paths.rs`, `trial.rs`, `resolver.rs` | choosing a pair of ports for a lane, and proving it |
//! | `nic.rs`, `turn.rs`, `closing.rs` | an open port, which drives its lanes and ends them |
//! | `lane.rs`, `outbox.rs`, `buffers.rs`, `send_queue.rs` | frames, packed into sends |
//! | `inbox.rs`, `credits.rs` | the shared receive queue that they land in |
//! | `transfer.rs`, `keys.rs` | large transfers, as RDMA on the user's memory |
//! | `lending.rs`, `borrowing.rs`, `notes.rs` | puts and gets that need nothing of their target |
//! | `rails.rs`, `spread.rs`, `share.rs` | more ports for a busy link, and large transfers dealt among them |

mod borrowing;
mod buffers;
mod closing;
mod credits;
mod inbox;
mod keys;
mod lane;
mod lanes;
mod lending;
mod nic;
mod notes;
mod outbox;
mod paths;
mod rails;
mod resolver;
mod send_queue;
mod share;
mod spread;
mod transfer;
mod trial;
mod turn;

use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use lending::Lender;
use nic::Nic;
use paths::OwnPath;
use rails::Rails;
use resolver::Resolver;
use rustix::event::epoll;
use rustix::io::fcntl_dupfd_cloexec;
use spinwire_rdma::{QueuePair, QueuePairAddress};

use crate::bell::{AnyOf, Bell};
use crate::config::Settings;
use crate::memory::RegionTable;
use crate::wire::{
    Acceptor, Access, Direction, Hold, Import, LaneId, Limits, MAX_HEADER, Parting, Progress,
    Release, Rkey, Sink, SocketRequest, Transport, Trial, Turn,
};
use crate::{Cause, Memory, OpId, Stats, VerbsStats};

/// The longest payload that is copied. Longer ones move by RDMA.
const FRAME: usize = 8 << 10;
/// The size of a send or receive buffer, and so the most that one send carries.
const SLOT: usize = FRAME + 128;
const _: () = assert!(MAX_HEADER <= 128);
/// How many descriptors opening a device may need at once.
const DESCRIPTORS: usize = 6;

pub(super) struct Verbs {
    /// By slot. First, since a queue pair must go before the buffers of its port.
    trials: HashMap<u32, trial::Trial>,
    resolver: Resolver,
    /// The trials that wait for room to post their probe.
    deferred: Vec<u32>,
    /// The best port, and any others that a lane has needed. There is always one.
    nics: Vec<Nic>,
    paths: Vec<OwnPath>,
    /// When one of those paths last failed to reach an address.
    failures: HashMap<(usize, Ipv6Addr), Instant>,
    has_warned: bool,
    /// By slot, for each link that has several ports at both ends.
    rails: HashMap<u32, Rails>,
    /// How often the process had reached `ulimit -l` when last asked, and until when that rules out rails.
    shortages: u64,
    short_until: Option<Instant>,
    /// False while a turn has nothing to do here, so that other transports' turns pay one test.
    is_active: bool,
    /// Watches the ports' descriptors, and the bell that other threads ring.
    wake: AnyOf,
    bell: Arc<Bell>,
    /// The counts of the ports that have been closed.
    past: VerbsStats,
    regions: Arc<RegionTable>,
    settings: Box<Settings>,
}

impl Verbs {
    /// Opens the best port that can be had, or says what is lacking.
    pub fn open(settings: &Settings, regions: &Arc<RegionTable>) -> Result<Verbs, String> {
        let bell = Arc::new(Bell::new().map_err(lacking)?);
        let wake = AnyOf::new([bell.as_fd()]).map_err(lacking)?;
        // Short of descriptors, libibverbs reports a missing library or device, and remembers it.
        let spare = (0..DESCRIPTORS).map(|_| fcntl_dupfd_cloexec(&wake, 0));
        spare.collect::<Result<Vec<_>, _>>().map_err(lacking)?;
        let mut verbs = Verbs {
            trials: HashMap::default(),
            resolver: Resolver::new(bell.clone()),
            deferred: Vec::new(),
            nics: Vec::new(),
            paths: paths::list(settings).map_err(|error| error.to_string())?,
            failures: HashMap::default(),
            has_warned: false,
            rails: HashMap::default(),
            shortages: keys::shortages(),
            short_until: None,
            is_active: false,
            wake,
            bell,
            past: VerbsStats::default(),
            regions: regions.clone(),
            settings: Box::new(settings.clone()),
        };
        let mut refusal = None;
        while let Err(why) = verbs.nic_for(0) {
            verbs.paths.remove(0);
            let first = refusal.get_or_insert(why);
            if verbs.paths.is_empty() {
                return Err(first.clone());
            }
        }
        Ok(verbs)
    }

    /// The open port of a path. One that has failed is opened afresh, since its address may differ.
    fn nic_for(&mut self, path: usize) -> Result<&mut Nic, String> {
        let selector = &self.paths[path].selector;
        let is_it = |nic: &Nic| {
            let port = nic.device().port();
            (Some(&port.device), Some(port.number)) == (selector.device.as_ref(), selector.port)
        };
        let old = self.nics.iter().position(is_it);
        if let Some(at) = old.filter(|&at| !self.nics[at].has_failed) {
            return Ok(&mut self.nics[at]);
        }
        let (regions, bell) = (self.regions.clone(), self.bell.clone());
        let lender = Lender::new(regions, bell, self.settings.cancel_grace);
        let mut nic = Nic::open(selector, &self.settings, lender).map_err(|it| it.to_string())?;
        crate::log::info!("RDMA port {}, with {:?}", nic.device(), nic.device().gid());
        let at = old.unwrap_or(self.nics.len());
        if old.is_some() {
            let old = self.nics.remove(at);
            self.retire(old, &mut nic);
        }
        self.nics.insert(at, nic);
        let added = self.wake.add(self.nics[at].descriptors());
        self.nics[at].has_failed = added.is_err();
        added.map(|()| &mut self.nics[at]).map_err(lacking)
    }

    /// The protocol still hears of the lanes that a port had lost, through its `successor`.
    fn retire(&mut self, mut old: Nic, successor: &mut Nic) {
        old.destroy_all();
        for descriptor in old.descriptors() {
            // It fails only if it was never added.
            let _ = epoll::delete(&self.wake, descriptor);
        }
        let mut stats = Stats {
            verbs: self.past,
            ..Stats::default()
        };
        old.add_stats(&mut stats);
        self.past = stats.verbs;
        self.past.buffer_bytes = 0;
        (successor.losses, successor.parted, successor.stirred) =
            (old.losses, old.parted, old.stirred);
        self.is_active = true;
    }

    /// Starts connecting a trial's queue pair, and returns the resolver's ticket.
    fn connect(&mut self, slot: u32, pair: QueuePair, peer: QueuePairAddress) -> u64 {
        self.is_active = true;
        self.resolver.connect(slot, pair, peer)
    }

    fn new_pair(&mut self, path: usize) -> Result<QueuePair, String> {
        let gid = self.paths[path].path.gid;
        (self.nic_for(path)?.new_pair(gid)).map_err(|error| error.to_string())
    }

    /// The port of a link's own lane.
    #[inline(always)]
    fn nic_of(&mut self, slot: u32) -> Option<&mut Nic> {
        self.nics.iter_mut().find(|nic| nic.lanes.has_trunk(slot))
    }

    /// Whether a handshake might now do better than a lane on TCP, or on a port that was second best.
    pub fn has_better_lane(&mut self, lane: LaneId) -> bool {
        match lane.transport {
            crate::Transport::Verbs => self.has_better_rail(lane.slot),
            _ => (0..self.paths.len()).any(|path| self.nic_for(path).is_ok()),
        }
    }

    /// The port that it likes best.
    pub fn port(&self) -> String {
        self.nics[0].device().to_string()
    }

    #[inline(never)]
    fn post_staged(&mut self, sockets: &mut Vec<SocketRequest>) {
        for nic in self.nics.iter_mut().filter(|nic| nic.has_staged()) {
            nic.post_staged();
            nic.free_sockets(sockets);
        }
    }

    /// Apart from `poll`, which is inlined into every turn.
    #[inline(never)]
    fn turn(&mut self, sink: &mut impl Sink, turn: &mut Turn, sockets: &mut Vec<SocketRequest>) {
        let mut has_news = self.resolver.is_busy() | !self.deferred.is_empty();
        for nic in &mut self.nics {
            if !nic.is_unused() | turn.thorough {
                turn.moved |= nic.turn(sink, turn.thorough);
                nic.free_sockets(sockets);
            }
            has_news |= nic.stirred.len() + nic.rail_notes.len() > 0;
        }
        if has_news {
            turn.moved |= self.pass_on_news(sink);
        }
        self.is_active = self.resolver.is_busy() || !self.nics.iter().all(Nic::is_unused);
        turn.spins |= self.is_active;
    }

    /// Has the handshakes and rails go on that have news. Returns whether there was any.
    #[inline(never)]
    fn pass_on_news(&mut self, sink: &mut impl Sink) -> bool {
        let (mut slots, mut has_moved) = (self.take_connected(), false);
        for at in 0..self.nics.len() {
            slots.append(&mut self.nics[at].stirred);
            while let Some((slot, note)) = self.nics[at].rail_notes.pop_front() {
                self.on_rail_note(slot, note);
                has_moved = true;
            }
        }
        has_moved |= !slots.is_empty();
        slots.append(&mut self.deferred);
        for slot in slots {
            if self.rails.contains_key(&slot) {
                self.tend_rails(slot);
            } else if self.trials.contains_key(&slot) {
                sink.received(LaneId::new(slot, crate::Transport::Tcp), &[]);
            }
        }
        (self.nics.iter_mut()).fold(has_moved, |moved, nic| nic.post_staged() | moved)
    }
}

impl Transport for Verbs {
    fn offer(&mut self, slot: u32, to: Acceptor) -> Option<Vec<u8>> {
        Some(self.offer_paths(slot, to.allows_tcp))
    }

    fn answer(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        let (answer, trunk) = self.judge(slot, offer)?;
        self.allow_rails(slot, trunk);
        Some(answer)
    }

    fn trial(&self, slot: u32) -> Option<Trial> {
        self.trials.get(&slot).map(trial::Trial::need)
    }

    fn offer_again(&mut self, slot: u32, request: &[u8]) -> Option<Vec<u8>> {
        self.take_part(slot, request)
    }

    fn confirm(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        let trunk = self.adopt(slot, answer)?;
        self.allow_rails(slot, trunk);
        Some(())
    }

    fn close(&mut self, slot: u32, how: Parting) -> bool {
        self.trials.remove(&slot);
        self.rails.remove(&slot);
        (self.nics.iter_mut()).fold(false, |lingers, nic| nic.close_lane(slot, how) | lingers)
    }

    fn drain(&mut self, slot: u32, sink: &mut impl Sink) -> bool {
        if let Some(nic) = self.nic_of(slot) {
            nic.deliver_all(sink);
            if nic.lingering.contains(&slot) {
                nic.stop_lingering(slot);
            }
        }
        !self.nics.iter().any(|nic| nic.parted.contains(&slot))
    }

    fn shut_down(&mut self, sockets: &mut Vec<SocketRequest>) {
        self.trials.clear();
        self.rails.clear();
        for nic in &mut self.nics {
            nic.close_all();
            nic.free_sockets(sockets);
        }
    }

    fn limits(&self) -> Limits {
        Limits {
            direct: Some(FRAME),
            ..Limits::copying(FRAME)
        }
    }

    fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        self.nic_of(slot)?.stage(slot, len)
    }

    #[inline]
    fn flush(&mut self, sockets: &mut Vec<SocketRequest>) {
        if self.is_active {
            self.post_staged(sockets);
        }
    }

    #[inline]
    fn has_staged(&self) -> bool {
        self.is_active && self.nics.iter().any(Nic::has_staged)
    }

    fn unsent(&mut self, slot: u32) -> Option<u64> {
        self.nic_of(slot)?.lanes.get(slot)?.unsent()
    }

    fn export(&mut self, slot: u32, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey> {
        let rkey = self.nic_of(slot)?.export(slot, op, memory, way)?;
        if self.weigh(slot, memory, memory.len()) {
            self.export_on_rails((slot, op), (memory, way), rkey);
        }
        Some(rkey)
    }

    fn import(&mut self, slot: u32, import: Import<'_>) -> bool {
        let has_begun = (self.nic_of(slot)).is_some_and(|nic| nic.import(slot, import).is_some());
        if has_begun && self.weigh(slot, import.memory, import.len) {
            self.spread_import(slot, import);
        }
        has_begun
    }

    fn access(&mut self, slot: u32, access: Access<'_>) -> bool {
        let has_begun = (self.nic_of(slot)).is_some_and(|nic| nic.access(slot, access));
        if has_begun && self.weigh(slot, access.memory, access.memory.len()) {
            self.spread_access(slot, access);
        }
        has_begun
    }

    fn advance_import(&mut self, slot: u32, op: OpId) -> Progress {
        (self.advance_spread(slot, op))
            .or_else(|| Some(self.nic_of(slot)?.advance(slot, op)))
            .unwrap_or(Progress::Pending)
    }

    fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        if self.stop_spread(slot, op) {
            return Hold::Device;
        }
        let holds = self.nics.iter_mut().map(|nic| nic.release(slot, op, why));
        holds.fold(Hold::Nobody, |worst, hold| match (worst, hold) {
            (Hold::Device, _) | (_, Hold::Nobody) => worst,
            _ => hold,
        })
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, sockets: &mut Vec<SocketRequest>) {
        if !self.is_unused() | turn.thorough {
            self.turn(sink, turn, sockets);
        }
    }

    #[inline(always)]
    fn is_unused(&self) -> bool {
        !self.is_active
    }

    #[inline(always)]
    fn skimps(&self) -> bool {
        !self.is_unused()
    }

    #[inline(always)]
    fn due(&self) -> Option<Instant> {
        let due = || self.nics.iter().filter_map(Nic::due).min();
        self.is_active.then(due)?
    }

    fn arm(&mut self, _: &mut Vec<SocketRequest>) -> bool {
        self.bell.silence();
        let is_idle = !self.resolver.has_results();
        (self.nics.iter_mut()).fold(is_idle, |is_idle, nic| nic.arm() & is_idle)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wake.as_fd())
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.verbs = self.past;
        self.nics.iter().for_each(|nic| nic.add_stats(stats));
        stats.in_use.fragments += (self.rails.values().map(|it| it.spreads.len())).sum::<usize>();
    }
}

fn lacking(error: impl Into<std::io::Error>) -> String {
    Cause::System(error.into().raw_os_error().unwrap_or_default()).to_string()
}
