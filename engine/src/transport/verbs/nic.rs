//! One open port, and what all of an endpoint's lanes through it share.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use spinwire_rdma::{
    CompletionQueue, Completions, Device, Error, Events, Gid, QueuePair, Routing, Selector, Service,
};

use super::buffers::Buffers;
use super::inbox::Inbox;
use super::keys::{Keys, with_room};
use super::lane::Lane;
use super::lanes::Lanes;
use super::lending::Lender;
use super::notes::{Note, RailNote};
use super::send_queue::{self, Doorbell};
use super::transfer::Pipeline;
use crate::config::Settings;
use crate::{Cause, Stats};

pub(super) const COMPLETIONS_PER_POLL: u16 = 64;
const FIRST_DEPTH: u32 = 4095;
/// Below this, a completion queue has no room for one busy lane.
const LEAST_DEPTH: u32 = 255;

pub(super) struct Nic {
    /// First, so that the queue pairs have stopped before any memory that they use is let go.
    pub lanes: Lanes,
    pub keys: Keys,
    pub bell: Doorbell,
    pub inbox: Inbox,
    pub events: Events,
    pub completions: CompletionQueue,
    /// The depth of that queue, unless it has refused to grow.
    depth: Option<u32>,
    routing: Routing,
    pub lender: Lender,
    pub pipeline: Pipeline,
    /// Whether the port or the queues have failed, so that it takes no more lanes.
    pub has_failed: bool,
    /// The last poll's completions, and whether they have yet to be dealt with.
    pub reaped: Completions,
    pub unread: bool,
    /// The notes of the send that is being read.
    pub notes: Vec<Note>,
    /// The slots of lanes with something to send.
    pub senders: Vec<u32>,
    pub lingering: Vec<u32>,
    /// The slots in which a probe has ended, or a rail has failed or been destroyed.
    pub stirred: Vec<u32>,
    /// What has come on trunks about their rails, which are on other ports.
    pub rail_notes: VecDeque<(u32, RailNote)>,
    /// Lanes that the protocol has yet to hear are lost.
    pub losses: Vec<(u32, Cause)>,
    /// Slots whose lane has finished lingering, and whose socket can now be closed.
    pub parted: Vec<u32>,
    /// When a closing lane next runs out of time.
    pub closing_due: Option<Instant>,
    pub cancel_grace: Duration,
}

/// Half of the places that receives leave. Each request may yet need a marker behind it.
fn most_unfinished(depth: u32, inbox: &Inbox) -> u64 {
    u64::from(depth - inbox.depth()) / 2
}

impl Nic {
    pub fn open(selector: &Selector, settings: &Settings, lender: Lender) -> Result<Nic, Error> {
        let device = Device::open(selector)?;
        let service = Service {
            partition: settings.rdma_pkey,
            level: settings.rdma_service_level,
            traffic_class: settings.rdma_traffic_class,
            timeout: settings.rdma_timeout,
        };
        let routing = Routing::new(&device, &service)?;
        let depth = (device.limits().completion_depth).clamp(LEAST_DEPTH, FIRST_DEPTH);
        let completions = with_room(0, || CompletionQueue::new(&device, depth))?;
        let inbox = Inbox::new(&completions, depth.div_ceil(4))?;
        Ok(Nic {
            lanes: Lanes::default(),
            keys: Keys::new(&device)?,
            bell: Doorbell::new(Buffers::new(&device)?, most_unfinished(depth, &inbox)),
            inbox,
            events: Events::new(&completions)?,
            completions,
            depth: Some(depth),
            routing,
            lender,
            pipeline: Pipeline::new(settings),
            has_failed: false,
            reaped: Completions::with_capacity(COMPLETIONS_PER_POLL),
            unread: false,
            notes: Vec::new(),
            senders: Vec::new(),
            lingering: Vec::new(),
            stirred: Vec::new(),
            rail_notes: VecDeque::new(),
            losses: Vec::new(),
            parted: Vec::new(),
            closing_due: None,
            cancel_grace: settings.cancel_grace,
        })
    }

    pub fn device(&self) -> &Device {
        self.completions.device()
    }

    /// One of these is readable when an armed queue has news.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        let [device, mailbox] = self.events.descriptors();
        [self.completions.as_fd(), device, mailbox]
    }

    /// An unconnected queue pair, with the source address `gid` if the port still has that.
    pub fn new_pair(&self, gid: Gid) -> Result<QueuePair, Error> {
        let mut routing = self.routing;
        let mut gids = self.device().port().gids.iter().copied();
        let same = gids.find(|it| (it.kind, it.address) == (gid.kind, gid.address));
        routing.gid = same.unwrap_or(routing.gid);
        with_room(0, || {
            QueuePair::new(&self.inbox.queue, send_queue::DEPTH, routing)
        })
    }

    pub fn add_lane(&mut self, slot: u32, is_rail: bool, pair: QueuePair) {
        let lane = Lane::new(slot, is_rail, pair, self.inbox.open_window());
        self.lanes.insert(lane);
    }

    /// Makes room for more requests at once. Where the device cannot, lanes wait their turn.
    #[cold]
    pub fn deepen(&mut self) {
        let most = self.device().limits().completion_depth;
        let deeper = self
            .depth
            .filter(|&it| it < most)
            .map(|it| most.min(2 * it + 1));
        self.depth = deeper.filter(|&depth| self.completions.resize(depth).is_ok());
        if let Some(depth) = self.depth {
            self.bell.most_unfinished = most_unfinished(depth, &self.inbox);
        }
    }

    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.closing_due.into_iter().chain(self.lender.due()).min()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let held = (self.lanes.iter()).map(|lane| lane.held.len() + lane.borrowings.accesses());
        stats.in_use.fragments += held.sum::<usize>();
        let (sum, own) = (&mut stats.verbs, self.bell.stats);
        sum.work_requests += own.work_requests;
        sum.doorbells += own.doorbells;
        sum.signalled += own.signalled;
        sum.bytes_copied += own.bytes_copied;
        sum.bytes_direct += own.bytes_direct;
        sum.rail_bytes += own.rail_bytes;
        sum.registrations += self.keys.registrations;
        sum.buffer_bytes += (self.inbox.pinned() + self.bell.buffers.pinned()) as u64;
    }
}
