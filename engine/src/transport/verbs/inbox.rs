//! The shared receive queue's buffers, and their division into the lanes' windows.
//!
//! Their number follows the lanes that are busy, so the windows of all lanes may add up to more. If
//! many idle ones then send at once, the devices try again until the next poll has made room.
//!
//! A batch more is posted than the windows count on. So a credit can go back as soon as its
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
const FIRST_WINDOW: u32 = 16;
const NARROWEST_WINDOW: u32 = 2 * LEAST_WINDOW;
const WIDEST_WINDOW: u32 = 64;
/// This many lanes have buffers for their first window, whether they are busy or not.
const BACKED_LANES: u32 = 16;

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
    /// How many buffers the device has kept, when they were last counted.
    lost: u32,
    /// Whether the last try to pin more has failed. A new lane brings another.
    is_tight: bool,
    /// A period lasts until each busy lane has been given credits a few times.
    period: u64,
    grants: u32,
    /// How many lanes have been busy in this period, and in the last.
    busy: [u32; 2],
}

impl Inbox {
    /// It never has more than `depth` buffers.
    pub fn new(completions: &CompletionQueue, depth: u32) -> Result<Inbox, Error> {
        let depth = (depth.min(completions.device().limits().receive_depth)).max(2 * BATCH);
        let mut inbox = Inbox {
            queue: with_room(0, || SharedReceiveQueue::new(completions, depth))?,
            depth,
            blocks: Vec::new(),
            order: Vec::new(),
            posts: 0,
            newest_filled: 0,
            repost: ReceiveChain::default(),
            lanes: 0,
            lost: 0,
            is_tight: false,
            period: 1,
            grants: 0,
            busy: [0; 2],
        };
        inbox.provide()?;
        Ok(inbox)
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    fn buffers(&self) -> u32 {
        self.order.len() as u32
    }

    pub fn pinned(&self) -> usize {
        self.order.len() * SLOT
    }

    fn busy_lanes(&self) -> u32 {
        self.busy[0].max(self.busy[1]).min(self.lanes)
    }

    /// Posts as many buffers as the lanes are worth.
    fn provide(&mut self) -> Result<(), Error> {
        let firsts = FIRST_WINDOW * self.lanes.clamp(1, BACKED_LANES);
        let widened = (WIDEST_WINDOW - FIRST_WINDOW) * self.busy_lanes();
        let wanted = BATCH + self.lost + firsts + widened;
        while self.buffers() < wanted && self.buffers() + BATCH <= self.depth {
            let (device, len) = (self.queue.completions().device(), BATCH as usize * SLOT);
            let access = Access::LOCAL_WRITE | Access::RELAXED;
            (self.blocks).push(with_room(len, || PinnedMemory::new(device, len, access))?);
            for _ in 0..BATCH {
                self.order.push(0);
                self.recycle(self.order.len() - 1)?;
            }
        }
        Ok(())
    }

    /// The first window of a new lane.
    pub fn open_window(&mut self) -> Credits {
        // Soft-RoCE never returns the buffer of a message that a reset cut short. Such a buffer has
        // been overtaken by later ones, as has one for each lane that is in mid-message.
        let overtaken = self.order.iter().filter(|&&it| it < self.newest_filled);
        self.lost = (overtaken.count() as u32).saturating_sub(self.lanes.min(BACKED_LANES));
        self.lanes += 1;
        self.is_tight = self.provide().is_err();
        Credits::new(FIRST_WINDOW)
    }

    pub fn close_window(&mut self) {
        self.lanes -= 1;
    }

    /// Moves the window of a peer that is using it up toward its share.
    #[inline]
    pub fn adjust_window(&mut self, credits: &mut Credits) {
        if credits.are_due() && credits.has_heard() {
            self.share_with(credits);
        }
    }

    fn share_with(&mut self, credits: &mut Credits) {
        self.busy[0] +=
            u32::from(std::mem::replace(&mut credits.busy_in, self.period) != self.period);
        self.is_tight = self.is_tight || self.provide().is_err();
        let usable = self.buffers().saturating_sub(BATCH + self.lost);
        let share = (usable / self.busy_lanes().max(1)).clamp(NARROWEST_WINDOW, WIDEST_WINDOW);
        credits.window = share.min(2 * credits.window).max(credits.granted());
        self.grants += 1;
        if self.grants > 4 * self.busy_lanes() {
            (self.period, self.grants, self.busy) = (self.period + 1, 0, [0, self.busy[0]]);
        }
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
