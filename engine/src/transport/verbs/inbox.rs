//! The shared receive queue's buffers, and their division into the lanes' windows.
//!
//! A batch more is posted than the windows add up to. So a credit can go back as soon as its
//! buffer is read, though buffers are reposted only a batch at a time.

use spinwire_rdma::{
    Access, CompletionQueue, Error, PinnedMemory, ReceiveChain, SharedReceiveQueue,
};

use super::SLOT;
use super::credits::{Credits, LEAST_WINDOW};
use super::keys::with_room;

/// Set in the id of a receive, and of nothing else.
pub(super) const RECEIVE: u64 = 1 << 63;
const BATCH: u32 = 16;
/// The buffers that busy lanes share, beyond the least window that each lane brings.
const SHARED: u32 = 128;
const FIRST_WINDOW: u32 = 16;
const WIDEST_WINDOW: u32 = 64;
const DEPTH: u32 = 8192;

pub(super) struct Inbox {
    pub queue: SharedReceiveQueue,
    depth: u32,
    /// A batch of buffers each.
    blocks: Vec<PinnedMemory>,
    /// For each buffer, its number in the order of posting.
    order: Vec<u64>,
    posts: u64,
    /// The highest such number that has completed.
    newest_filled: u64,
    repost: ReceiveChain,
    lanes: u32,
    /// How many of the shared buffers are in no window.
    unshared: u32,
}

impl Inbox {
    pub fn new(completions: &CompletionQueue) -> Result<Inbox, Error> {
        let depth = DEPTH.min(completions.device().limits().receive_depth);
        let mut inbox = Inbox {
            queue: with_room(0, || SharedReceiveQueue::new(completions, depth))?,
            depth,
            blocks: Vec::new(),
            order: Vec::new(),
            posts: 0,
            newest_filled: 0,
            repost: ReceiveChain::default(),
            lanes: 0,
            unshared: SHARED,
        };
        inbox.provide_for(1)?;
        Ok(inbox)
    }

    pub fn buffers(&self) -> u32 {
        self.order.len() as u32
    }

    /// Posts enough buffers for `lanes` lanes.
    pub fn provide_for(&mut self, lanes: u32) -> Result<(), Error> {
        let wanted = (BATCH + SHARED + LEAST_WINDOW * lanes + self.lost()).next_multiple_of(BATCH);
        if wanted > self.depth {
            return Err(Error::DeviceLimit {
                what: "shared receives",
                wanted,
                limit: self.depth,
            });
        }
        while self.buffers() < wanted {
            let (device, len) = (self.queue.completions().device(), BATCH as usize * SLOT);
            self.blocks.push(with_room(len, || {
                PinnedMemory::new(device, len, Access::LOCAL_WRITE)
            })?);
            for _ in 0..BATCH {
                self.order.push(0);
                self.recycle(self.order.len() - 1)?;
            }
        }
        Ok(())
    }

    /// Soft-RoCE never returns the buffer of a message that a reset cut short. Such a buffer has
    /// been overtaken by later ones, as has at most one for each lane that is still receiving.
    fn lost(&self) -> u32 {
        let overtaken = self
            .order
            .iter()
            .filter(|&&order| order < self.newest_filled);
        (overtaken.count() as u32).saturating_sub(self.lanes)
    }

    pub fn lanes(&self) -> u32 {
        self.lanes
    }

    /// Sets aside a window for a new lane, which `provide_for` has made room for.
    pub fn open_window(&mut self) -> Credits {
        self.lanes += 1;
        let mut credits = Credits::new(LEAST_WINDOW);
        self.set_window(&mut credits, FIRST_WINDOW);
        credits
    }

    pub fn close_window(&mut self, credits: &Credits) {
        self.lanes -= 1;
        self.unshared += credits.window - LEAST_WINDOW;
    }

    /// Widens a window that the peer is using up, and narrows one that is more than its share.
    #[inline]
    pub fn adjust_window(&mut self, credits: &mut Credits) {
        if credits.are_due() || self.unshared == 0 {
            let growth = if credits.are_due() { 2 } else { 1 };
            self.set_window(credits, growth * credits.window);
        }
    }

    fn set_window(&mut self, credits: &mut Credits, wanted: u32) {
        let share = WIDEST_WINDOW.min(LEAST_WINDOW + SHARED / self.lanes);
        let available = credits.window + self.unshared;
        credits.window = wanted.min(share).min(available).max(credits.granted());
        self.unshared = available - credits.window;
    }

    /// Lends the bytes of a completed receive to `read`, and then takes the buffer back.
    #[inline]
    pub fn consume(&mut self, id: u64, len: usize, read: impl FnOnce(&[u8])) -> Result<(), Error> {
        let buffer = (id & !RECEIVE) as usize;
        let (block, offset) = self.place(buffer);
        // SAFETY: the range lies in the buffer, which the device has finished with.
        read(unsafe { std::slice::from_raw_parts(block.as_ptr().add(offset), len.min(SLOT)) });
        let order = self.order[buffer];
        self.newest_filled = self.newest_filled.max(order);
        self.recycle(buffer)
    }

    #[inline]
    fn place(&self, buffer: usize) -> (&PinnedMemory, usize) {
        (
            &self.blocks[buffer / BATCH as usize],
            buffer % BATCH as usize * SLOT,
        )
    }

    #[inline]
    fn recycle(&mut self, buffer: usize) -> Result<(), Error> {
        let (block, offset) = self.place(buffer);
        let segment = block.segment(offset, SLOT);
        self.repost.push(RECEIVE | buffer as u64, segment);
        self.posts += 1;
        self.order[buffer] = self.posts;
        if self.repost.len() < BATCH as usize {
            return Ok(());
        }
        // SAFETY: a buffer is read only once it completes, and the lanes go before the inbox.
        unsafe { self.queue.post(&mut self.repost) }
    }
}
