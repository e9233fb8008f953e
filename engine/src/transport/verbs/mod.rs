//! The verbs transport: a reliable queue pair for each link, agreed in the TCP handshake.
//!
//! Frames are packed into sends (`outbox.rs`), which land in a shared receive queue (`inbox.rs`)
//! on credit (`credits.rs`). Large transfers are RDMA reads and writes on the user's memory
//! (`loans.rs`). This file makes links, `turn.rs` drives them, and `closing.rs` ends them.

mod closing;
mod credits;
mod inbox;
mod keys;
mod link;
mod links;
mod loans;
mod outbox;
mod queues;
mod turn;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use keys::Keys;
use link::{Doorbell, Link, Phase};
use links::Links;
use loans::Pipeline;
use queues::Queues;
use rustix::event::epoll;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use spinwire_rdma::{Completions, QueuePairAddress, Selector};

use super::VERBS_LIMITS;
use super::wake::AnyOf;
use crate::protocol::MAX_HEADER;
use crate::runtime::config::Settings;
use crate::{Cause, Stats};

/// The size of a receive buffer, and so the most that one send carries.
const SLOT: usize = VERBS_LIMITS.frame + 128;
const _: () = assert!(MAX_HEADER <= 128);
const COMPLETIONS_PER_POLL: u16 = 64;
/// How many descriptors opening a device may need at once.
const DESCRIPTORS: usize = 6;

pub(super) struct Verbs {
    /// First, so that the queue pairs have stopped before any memory that they use is let go.
    links: Links,
    keys: Keys,
    queues: Queues,
    selector: Selector,
    /// Whether the port or the queues have failed, and the next link needs them opened afresh.
    stale: bool,
    /// Watches the queues' descriptors, and stays the same when they are opened afresh.
    wake: AnyOf,
    bell: Doorbell,
    pipeline: Pipeline,
    /// The last poll's completions, and whether they have yet to be dealt with.
    reaped: Completions,
    unread: bool,
    /// The slots of links with frames or credits to send.
    senders: Vec<u32>,
    lingering: Vec<u32>,
    /// Links that the protocol has yet to hear are lost.
    losses: Vec<(u32, Cause)>,
    /// Slots whose link has finished lingering, and whose socket can now be closed.
    parted: Vec<u32>,
    /// When a closing link next runs out of time.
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
            links: Links::default(),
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

    fn add_link(&mut self, slot: u32) -> Option<&mut Link> {
        let ready = if self.stale { self.reopen() } else { Ok(()) };
        let link = ready.and_then(|()| {
            self.queues
                .new_link(slot)
                .map_err(|error| error.to_string())
        });
        let link = link.inspect_err(|why| crate::log::warn!("no RDMA for a link: {why}"));
        self.links.insert(link.ok()?);
        self.links.get(slot)
    }

    /// Whether a link to `machine` was once agreed, and then carried nothing.
    pub fn cannot_reach(&self, machine: u64) -> bool {
        self.unreachable.contains(&machine)
    }

    pub fn offer(&mut self, slot: u32, machine: u64) -> Option<Vec<u8>> {
        let link = self.add_link(slot)?;
        link.unproven = Some(machine);
        Some(link.pair.address().to_bytes().to_vec())
    }

    /// This side starts with no credit, and so sends nothing until the dialler can receive.
    pub fn answer(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        self.add_link(slot)?;
        let link = self.connect(slot, offer)?;
        let credits = link.credits.grant().to_le_bytes();
        Some([&credits[..], &link.pair.address().to_bytes()].concat())
    }

    pub fn confirm(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        let (&credits, address) = answer.split_first_chunk()?;
        let link = self.connect(slot, address)?;
        link.credits.gain(u32::from_le_bytes(credits));
        link.listed = true;
        self.senders.push(slot);
        Some(())
    }

    fn connect(&mut self, slot: u32, address: &[u8]) -> Option<&mut Link> {
        let link = self
            .links
            .get(slot)
            .filter(|link| link.phase == Phase::Offered)?;
        let connected = match QueuePairAddress::from_bytes(address) {
            Some(address) => link
                .pair
                .connect(&address, self.peer_timeout)
                .map_err(|error| error.to_string()),
            None => Err("the peer's queue pair address is malformed".into()),
        };
        match connected {
            Ok(()) => link.phase = Phase::Open,
            Err(why) => {
                crate::log::warn!("no RDMA for a link: {why}");
                self.unreachable.extend(link.unproven);
                self.reset(slot);
            }
        }
        self.links.open(slot)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn port(&self) -> String {
        self.queues.device().to_string()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let held = self
            .links
            .iter()
            .map(|link| link.held.len() + link.fragments.len());
        stats.in_use.fragments += held.sum::<usize>();
        stats.verbs = self.bell.stats;
        stats.verbs.registrations = self.keys.registrations;
    }
}

fn lacking(errno: Errno) -> String {
    Cause::System(errno.raw_os_error()).to_string()
}
