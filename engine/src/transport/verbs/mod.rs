//! The verbs transport: a reliable queue pair for each lane, agreed in the TCP handshake.
//!
//! Frames are packed into sends (`outbox.rs`), which land in a shared receive queue (`inbox.rs`)
//! on credit (`credits.rs`). Large transfers are RDMA reads and writes on the user's memory
//! (`rdma.rs`). This file makes lanes, `turn.rs` drives them, and `closing.rs` ends them.

mod closing;
mod credits;
mod inbox;
mod keys;
mod lane;
mod lanes;
mod outbox;
mod queues;
mod rdma;
mod turn;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use keys::Keys;
use lane::{Doorbell, Lane, Phase};
use lanes::Lanes;
use queues::Queues;
use rdma::Pipeline;
use rustix::event::epoll;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use spinwire_rdma::{Completions, QueuePairAddress, Selector};

use crate::bell::AnyOf;
use crate::config::Settings;
use crate::wire::{
    Acceptor, Direction, Hold, Import, Limits, MAX_HEADER, Parting, Progress, Release, Rkey, Sink,
    SocketRequest, Transport, Turn,
};
use crate::{Cause, Memory, OpId, Stats};

/// The longest payload that is copied. Longer ones move by RDMA.
const FRAME: usize = 8 << 10;
/// The size of a receive buffer, and so the most that one send carries.
const SLOT: usize = FRAME + 128;
const _: () = assert!(MAX_HEADER <= 128);
const COMPLETIONS_PER_POLL: u16 = 64;
/// How many descriptors opening a device may need at once.
const DESCRIPTORS: usize = 6;

pub(super) struct Verbs {
    /// First, so that the queue pairs have stopped before any memory that they use is let go.
    lanes: Lanes,
    keys: Keys,
    queues: Queues,
    selector: Selector,
    /// Whether the port or the queues have failed, and the next lane needs them opened afresh.
    stale: bool,
    /// Watches the queues' descriptors, and stays the same when they are opened afresh.
    wake: AnyOf,
    bell: Doorbell,
    pipeline: Pipeline,
    /// The last poll's completions, and whether they have yet to be dealt with.
    reaped: Completions,
    unread: bool,
    /// The slots of lanes with frames or credits to send.
    senders: Vec<u32>,
    lingering: Vec<u32>,
    /// Lanes that the protocol has yet to hear are lost.
    losses: Vec<(u32, Cause)>,
    /// Slots whose lane has finished lingering, and whose socket can now be closed.
    parted: Vec<u32>,
    /// When a closing lane next runs out of time.
    due: Option<Instant>,
    /// Machines that TCP reaches and this port does not.
    unreachable: HashSet<u64>,
    peer_timeout: Duration,
    cancel_grace: Duration,
}

impl Verbs {
    /// Opens the device, or says what is lacking.
    pub fn open(settings: &Settings) -> Result<Verbs, String> {
        let selector = queues::selector(settings);
        let wake = AnyOf::new([]).map_err(lacking)?;
        // Short of descriptors, libibverbs reports a missing library or device, and remembers it.
        let spare = (0..DESCRIPTORS).map(|_| fcntl_dupfd_cloexec(&wake, 0));
        spare.collect::<Result<Vec<_>, _>>().map_err(lacking)?;
        let queues = Queues::open(&selector).map_err(|error| error.to_string())?;
        wake.add(queues.descriptors()).map_err(lacking)?;
        crate::log::info!(
            "RDMA port {}, with {:?}",
            queues.device(),
            queues.device().gid()
        );
        Ok(Verbs {
            lanes: Lanes::default(),
            keys: Keys::new(queues.device()),
            queues,
            selector,
            stale: false,
            wake,
            bell: Doorbell::default(),
            pipeline: Pipeline::new(settings),
            reaped: Completions::with_capacity(COMPLETIONS_PER_POLL),
            unread: false,
            senders: Vec::new(),
            lingering: Vec::new(),
            losses: Vec::new(),
            parted: Vec::new(),
            due: None,
            unreachable: HashSet::default(),
            peer_timeout: settings.peer_timeout,
            cancel_grace: settings.cancel_grace,
        })
    }

    /// After a failure the port may have another address, and the queues may be broken.
    fn reopen(&mut self) -> Result<(), String> {
        let queues = Queues::open(&self.selector).map_err(|error| error.to_string())?;
        self.destroy_all();
        for descriptor in self.queues.descriptors() {
            // It fails only if an earlier attempt got this far.
            let _ = epoll::delete(&self.wake, descriptor);
        }
        self.keys.move_to(queues.device());
        (self.queues, self.unread) = (queues, false);
        self.wake.add(self.queues.descriptors()).map_err(lacking)?;
        self.stale = false;
        Ok(())
    }

    fn add_lane(&mut self, slot: u32) -> Option<&mut Lane> {
        let ready = if self.stale { self.reopen() } else { Ok(()) };
        let lane = ready.and_then(|()| {
            self.queues
                .new_lane(slot)
                .map_err(|error| error.to_string())
        });
        let lane = lane.inspect_err(|why| crate::log::warn!("no RDMA for a link: {why}"));
        self.lanes.insert(lane.ok()?);
        self.lanes.get(slot)
    }

    fn connect(&mut self, slot: u32, address: &[u8]) -> Option<&mut Lane> {
        let lane = self
            .lanes
            .get(slot)
            .filter(|lane| lane.phase == Phase::Offered)?;
        let connected = match QueuePairAddress::from_bytes(address) {
            Some(address) => lane
                .pair
                .connect(&address, self.peer_timeout)
                .map_err(|error| error.to_string()),
            None => Err("the peer's queue pair address is malformed".into()),
        };
        match connected {
            Ok(()) => lane.phase = Phase::Open,
            Err(why) => {
                crate::log::warn!("no RDMA for a link: {why}");
                self.unreachable.extend(lane.unproven);
                self.reset(slot);
            }
        }
        self.lanes.open(slot)
    }

    pub fn port(&self) -> String {
        self.queues.device().to_string()
    }

    /// Has the sockets closed that were kept open for a queue pair's last frames.
    #[inline]
    fn free_sockets(&mut self, sockets: &mut Vec<SocketRequest>) {
        sockets.extend(self.parted.drain(..).map(SocketRequest::Close));
    }
}

impl Transport for Verbs {
    fn offer(&mut self, slot: u32, to: Acceptor) -> Option<Vec<u8>> {
        if to.allows_tcp && self.unreachable.contains(&to.machine) {
            return None;
        }
        let lane = self.add_lane(slot)?;
        lane.unproven = Some(to.machine);
        Some(lane.pair.address().to_bytes().to_vec())
    }

    /// This side starts with no credit, and so sends nothing until the dialler can receive.
    fn answer(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        self.add_lane(slot)?;
        let lane = self.connect(slot, offer)?;
        let credits = lane.credits.grant().to_le_bytes();
        Some([&credits[..], &lane.pair.address().to_bytes()].concat())
    }

    fn confirm(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        let (&credits, address) = answer.split_first_chunk()?;
        let lane = self.connect(slot, address)?;
        lane.credits.gain(u32::from_le_bytes(credits));
        lane.listed = true;
        self.senders.push(slot);
        Some(())
    }

    fn close(&mut self, slot: u32, how: Parting) -> bool {
        self.close_lane(slot, how)
    }

    fn drain(&mut self, slot: u32, sink: &mut impl Sink) -> bool {
        self.deliver_all(sink);
        if self.lingering.contains(&slot) {
            self.stop_lingering(slot);
        }
        !self.parted.contains(&slot)
    }

    fn shut_down(&mut self, sockets: &mut Vec<SocketRequest>) {
        self.close_all();
        self.free_sockets(sockets);
    }

    fn limits(&self) -> Limits {
        Limits {
            direct: Some(FRAME),
            ..Limits::copying(FRAME)
        }
    }

    fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        self.stage(slot, len)
    }

    #[inline]
    fn flush(&mut self, sockets: &mut Vec<SocketRequest>) {
        if self.has_staged() {
            self.post_staged();
            self.free_sockets(sockets);
        }
    }

    #[inline]
    fn has_staged(&self) -> bool {
        self.senders.len() + self.lingering.len() + self.parted.len() > 0
    }

    fn unsent(&mut self, slot: u32) -> Option<u64> {
        self.lanes.get(slot)?.unsent()
    }

    fn export(&mut self, slot: u32, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey> {
        self.export_memory(slot, op, memory, way)
    }

    fn import(&mut self, slot: u32, import: Import<'_>) -> bool {
        self.start_transfer(slot, import)
    }

    fn advance_import(&mut self, slot: u32, op: OpId) -> Progress {
        self.advance_transfer(slot, op)
    }

    fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        self.release_memory(slot, op, why)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, sockets: &mut Vec<SocketRequest>) {
        if !self.is_unused() | turn.thorough {
            turn.moved |= self.turn(sink, turn.thorough);
            turn.spins |= !self.is_unused();
            self.free_sockets(sockets);
        }
    }

    #[inline(always)]
    fn is_unused(&self) -> bool {
        self.lanes.is_empty()
    }

    #[inline(always)]
    fn skimps(&self) -> bool {
        !self.is_unused()
    }

    #[inline(always)]
    fn due(&self) -> Option<Instant> {
        self.due
    }

    fn arm(&mut self, _: &mut Vec<SocketRequest>) -> bool {
        self.arm_queue()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wake.as_fd())
    }

    fn add_stats(&self, stats: &mut Stats) {
        let held = (self.lanes.iter()).map(|lane| lane.held.len() + lane.fragments.len());
        stats.in_use.fragments += held.sum::<usize>();
        stats.verbs = self.bell.stats;
        stats.verbs.registrations = self.keys.registrations;
    }
}

fn lacking(errno: Errno) -> String {
    Cause::System(errno.raw_os_error()).to_string()
}
