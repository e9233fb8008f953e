//! Opening the device, and the queues that all of an endpoint's lanes share.

use std::os::fd::{AsFd, BorrowedFd};

use spinwire_rdma::{CompletionQueue, Device, Error, Events, QueuePair, Selector};

use super::inbox::Inbox;
use super::keys::with_room;
use super::lane::{self, Lane};
use super::outbox::Outbox;
use crate::config::Settings;

/// Enough for some thirty lanes before the first resize.
const FIRST_DEPTH: u32 = 4095;

/// The port that the settings name, or else the best one for the calling thread.
pub(super) fn selector(settings: &Settings) -> Selector {
    Selector {
        device: settings.rdma_device.clone(),
        port: settings.rdma_port,
        gid_index: settings.rdma_gid,
        numa_node: current_numa_node(),
    }
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: the call writes the two integers, and ignores its third argument.
    let status = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    (status == 0).then_some(node)
}

pub(super) struct Queues {
    pub inbox: Inbox,
    pub events: Events,
    pub completions: CompletionQueue,
    depth: u32,
}

impl Queues {
    pub fn open(selector: &Selector) -> Result<Queues, Error> {
        let device = Device::open(selector)?;
        let depth = FIRST_DEPTH.min(device.limits().completion_depth);
        let completions = with_room(0, || CompletionQueue::new(&device, depth))?;
        Ok(Queues {
            events: Events::new(&completions)?,
            inbox: Inbox::new(&completions)?,
            completions,
            depth,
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

    /// Makes an unconnected lane, and room for all that it can have posted.
    pub fn new_lane(&mut self, slot: u32) -> Result<Lane, Error> {
        let lanes = self.inbox.lanes() + 1;
        self.inbox.provide_for(lanes)?;
        // A queue pair that fails reports every request, signalled or not.
        let needed = self.inbox.buffers() + lanes * lane::DEPTH;
        if needed > self.depth {
            let depth = (2 * needed)
                .min(self.device().limits().completion_depth)
                .max(needed);
            with_room(0, || self.completions.resize(depth))?;
            self.depth = depth;
        }
        let pair = with_room(0, || QueuePair::new(&self.inbox.queue, lane::DEPTH))?;
        let outbox = Outbox::new(self.device())?;
        Ok(Lane::new(slot, pair, outbox, self.inbox.open_window()))
    }
}
