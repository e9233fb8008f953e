//! The protocol: frames, matching, rendezvous, RMA, credits and peer state.
//!
//! It does no I/O and reads no clock, so a simulator can step it. Its driver
//!
//! 1. passes on operations with [`Core::submit`] and [`Core::cancel`];
//! 2. reports what the transports saw, with `accepted`, `connected`, `received`, `absorbed` and
//!    `lost`, which only change state;
//! 3. calls [`Core::advance`] while [`Core::has_work`], and once [`Core::due`] has passed;
//! 4. reaps with [`Core::next_completion`] and [`Core::next_event`].
//!
//! Each file adds one group of methods to [`Core`].

#![forbid(unsafe_code)]

mod accept;
mod arrivals;
mod cancel;
mod closing;
mod departed;
mod dial;
mod direct;
mod finish;
mod followers;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod gaps;
mod give_way;
mod handshake;
mod hello;
mod inbound;
pub(crate) mod inspect;
mod link;
mod long;
mod matching;
mod ops;
mod overdraft;
mod peers;
mod probe;
mod put_back;
mod read_ahead;
mod recall;
mod receive;
mod report;
mod rma;
mod short;
mod submit;
mod transfer;
mod transmit;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::wire::{LaneId, Wire};
use arrivals::Arrivals;
use cancel::Timers;
use handshake::{Connections, Owner};
pub(crate) use link::Credit;
use matching::Posted;
use ops::Ops;
use peers::Peers;
use put_back::Heir;

use crate::memory::{RegionTable, Spare};
use crate::types::{Counters, Token};
use crate::{Completion, Counter, CounterId, Error, Event, Kind, OpId, Peer};

/// The index of the peer that is this endpoint itself.
const SELF: u32 = 0;

/// Who this endpoint is, and the limits it keeps.
#[derive(Clone)]
pub(crate) struct Setup {
    pub token: Token,
    /// Random, and never shown: the source of nonces.
    pub seed: [u8; 32],
    pub key: Option<[u8; 32]>,
    /// Whether a caller needs neither token nor key.
    pub open: bool,
    /// The port at which peers reach it.
    pub port: u16,
    /// Equal on endpoints that share a loopback interface.
    pub host: u32,
    pub no_connect: bool,
    pub firewalled: bool,
    pub queue_depth: usize,
    /// The room for each peer's unexpected messages.
    pub unexpected: Credit,
    pub transfer_window: usize,
    pub connect_timeout: Duration,
    pub cancel_grace: Duration,
    /// Whether peers wait for credit, which this side lends when it must (`overdraft.rs`).
    pub elastic: bool,
    /// Whether a peer that is down is dialled again.
    pub redials: bool,
}

pub(crate) struct Core {
    pub setup: Setup,
    instance: u64,
    ops: Ops,
    peers: Peers,
    /// What each of the wire's slots is for.
    owners: Vec<Owner>,
    connections: Connections,
    /// Tagged, then untagged.
    posted: [Posted; 2],
    arrivals: Arrivals,
    /// What each keeper's bytes are for, unless nothing wants them any more.
    heirs: HashMap<OpId, Heir>,
    /// The messages that have been put back, and that no posted receive has been offered yet.
    put_back: Vec<u32>,
    /// The receives that may have to give way, oldest first. Some may have ended.
    watched: Vec<give_way::Watched>,
    #[cfg(test)]
    pub notes: Vec<inspect::Note>,
    regions: Arc<RegionTable>,
    spare: Spare,
    counters: Counters,
    timers: Timers,
    /// Operations whose memory the wire still holds.
    releasing: Vec<OpId>,
    /// Peers' transfers that hold one of the domain's regions.
    in_regions: Vec<OpId>,
    /// Peers that have gone and may be freed, oldest first, each with the number of its departure.
    departed: VecDeque<(u32, u64)>,
    departures: u64,
    /// Peers with a goodbye to send.
    parting: Vec<u32>,
    /// Peers that may have said that they are starved.
    starving: Vec<u32>,
    /// The source that the last probe to miss asked for.
    last_miss: Option<Option<Peer>>,
    /// The numbers of messages that were dropped unmatched, which a recall may yet ask for.
    dropped: std::collections::BTreeSet<u64>,
    /// How many links there have been.
    links: u64,
    events: VecDeque<Event>,
    /// Whether any of the lists that `advance` works through, but for the dirty peers, has entries.
    parked: bool,
    new_replies: bool,
    /// Rises whenever parked work gets somewhere.
    steps: u64,
    closing: bool,
    /// Why closing could not confirm delivery.
    unconfirmed: Option<Error>,
    /// Whether receives from a `HOST:PORT` peer that has closed wait for its successor.
    pub awaits_successors: bool,
    /// False if the user reports a lost link itself.
    pub logs_losses: bool,
}

impl Core {
    pub fn new(setup: Setup, regions: Arc<RegionTable>, wire: &mut impl Wire) -> Core {
        let instance = hello::instance_of(&setup.token);
        let brand = instance as u32;
        let mut core = Core {
            instance,
            ops: Ops::new(setup.queue_depth, brand),
            peers: Peers::new(setup.unexpected, brand),
            owners: Vec::new(),
            connections: Connections::default(),
            posted: Default::default(),
            arrivals: Arrivals::new(brand),
            heirs: HashMap::default(),
            put_back: Vec::new(),
            watched: Vec::new(),
            #[cfg(test)]
            notes: Vec::new(),
            regions,
            spare: Spare::default(),
            counters: Counters::new(brand),
            timers: Timers::default(),
            releasing: Vec::new(),
            in_regions: Vec::new(),
            departed: VecDeque::new(),
            departures: 0,
            parting: Vec::new(),
            starving: Vec::new(),
            last_miss: None,
            dropped: Default::default(),
            links: 0,
            events: VecDeque::new(),
            parked: false,
            new_replies: false,
            steps: 0,
            closing: false,
            unconfirmed: None,
            awaits_successors: false,
            logs_losses: true,
            setup,
        };
        let own = core.peers.add();
        core.peers.bind(own, Some(core.instance));
        core.establish(wire, own, LaneId::LOCAL);
        core
    }

    /// Whether [`Core::advance`] has something to try.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.parked | !self.peers.dirty.is_empty()
    }

    /// Whether taking a message has made work for [`Core::advance`], since that last ran.
    #[inline(always)]
    pub fn has_new_replies(&self) -> bool {
        self.new_replies
    }

    /// When [`Core::advance`] next has a timer to fire.
    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.timers.due
    }

    /// Whether it waits for something that wakes no sleeper: a region's closing, or a peer's copy.
    pub fn needs_watching(&self) -> bool {
        self.parked
    }

    /// Fires timers and retries all parked work, once. Returns whether any of it got somewhere.
    pub fn advance(&mut self, wire: &mut impl Wire) -> bool {
        let steps = self.steps;
        self.new_replies = false;
        self.run_connections(wire);
        self.fire_timers(wire);
        self.leave_closed_regions(wire);
        // Before the peers, so that a transfer has stopped by the time its `End` leaves.
        self.release_memory(wire);
        self.timers.give_way = self.give_way(wire);
        self.serve_peers(wire);
        self.say_goodbyes(wire);
        self.parked = self.connections.is_dirty()
            || !self.releasing.is_empty()
            || !self.in_regions.is_empty();
        self.refresh_due();
        self.steps != steps
    }

    /// Ends the operations whose memory the wire has just sent. Returns whether there were any.
    #[inline]
    pub fn flushed(&mut self, wire: &mut impl Wire) -> bool {
        let steps = self.steps;
        if !self.releasing.is_empty() {
            self.release_memory(wire);
        }
        self.ops.note_flushed();
        self.steps != steps
    }

    /// Whether the wire may still hold back a frame of the operation that is reaped next.
    #[inline(always)]
    pub fn is_next_unflushed(&self) -> bool {
        self.ops.is_next_unflushed()
    }

    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        self.ops.has_done()
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        // Nothing may drop it on the way, or it would have to be built in memory.
        let done = ManuallyDrop::new(self.ops.pop_done()?);
        if done.kind == Kind::RemotePut {
            self.notification_reaped(done.peer);
        }
        Some(ManuallyDrop::into_inner(done))
    }

    #[inline(always)]
    pub fn next_received(&mut self) -> Option<(u64, crate::Probed)> {
        self.ops.pop_received()
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn attach_counter(&mut self, counter: &Counter) -> CounterId {
        self.counters.attach(counter)
    }
}

impl crate::wire::Sink for Core {
    fn accepted(&mut self, lane: LaneId, from: std::net::SocketAddr) {
        Core::accepted(self, lane, from)
    }
    fn connected(&mut self, lane: LaneId) {
        Core::connected(self, lane)
    }
    #[inline(always)]
    fn received(&mut self, lane: LaneId, bytes: &[u8]) {
        Core::received(self, lane, bytes)
    }
    fn intake(&self, lane: LaneId) -> crate::wire::Intake {
        Core::intake(self, lane)
    }
    fn absorbed(&mut self, lane: LaneId, len: usize) {
        Core::absorbed(self, lane, len)
    }
    fn lost(&mut self, lane: LaneId, cause: crate::Cause) {
        Core::lost(self, lane, cause)
    }
    #[inline(always)]
    fn awaits(&self, lane: LaneId) -> bool {
        Core::awaits(self, lane)
    }
    #[inline(always)]
    fn has_completion(&self) -> bool {
        Core::has_completion(self)
    }
}
