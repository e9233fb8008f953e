//! The registered send buffers that all of a port's lanes share. A lane holds one only from the time
//! that it stages a packet until the device has read it, so their number follows the busy lanes.

use spinwire_rdma::{Access, Device, Error, PinnedMemory, Segment};

use super::SLOT;
use super::keys::with_room;

const BLOCK: usize = 16;
/// Past this many, it adds one block in a turn at most, since that turn may bring others back.
const PLENTY: usize = 256;
/// The most that one lane holds for its frames.
const QUOTA: usize = 32;

/// One buffer of [`SLOT`] bytes. It must be given back.
#[derive(Debug)]
pub(super) struct SendBuffer(u32);

pub(super) struct Buffers {
    device: Device,
    blocks: Vec<PinnedMemory>,
    free: Vec<SendBuffer>,
    has_grown: bool,
    /// Whether the last try to pin more has failed.
    is_tight: bool,
}

impl Buffers {
    pub fn new(device: &Device) -> Result<Buffers, Error> {
        let mut buffers = Buffers {
            device: device.clone(),
            blocks: Vec::new(),
            free: Vec::new(),
            has_grown: false,
            is_tight: false,
        };
        buffers.grow()?;
        Ok(buffers)
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Error> {
        let (len, access) = (BLOCK * SLOT, Access::LOCAL_WRITE | Access::RELAXED);
        let pin = || PinnedMemory::new(&self.device, len, access);
        let block = if self.is_tight {
            pin()
        } else {
            with_room(len, pin)
        };
        (self.is_tight, self.has_grown) = (block.is_err(), true);
        let first = (self.blocks.len() * BLOCK) as u32;
        self.blocks.push(block?);
        (self.free).extend((first..first + BLOCK as u32).rev().map(SendBuffer));
        Ok(())
    }

    pub fn pinned(&self) -> usize {
        self.blocks.len() * BLOCK * SLOT
    }

    #[inline(always)]
    pub fn begin_turn(&mut self) {
        self.has_grown = false;
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    /// Whether one may have been refused that the next turn would give.
    pub fn is_rationed(&self) -> bool {
        self.is_empty() && self.has_grown && !self.is_tight
    }

    /// One more for a lane that has `held` already. When no more can be pinned, half are kept for
    /// lanes that have none, so that a stopped peer cannot starve the others.
    #[inline]
    pub fn take(&mut self, held: usize) -> Option<SendBuffer> {
        let count = self.blocks.len() * BLOCK;
        if held >= QUOTA || self.is_tight && held > 0 && self.free.len() <= count / 2 {
            return None;
        }
        if self.free.is_empty() && (!self.has_grown || count < PLENTY && !self.is_tight) {
            self.grow().ok()?;
        }
        self.free.pop()
    }

    #[inline]
    pub fn give(&mut self, buffer: SendBuffer) {
        self.free.push(buffer);
    }

    #[inline]
    fn place(&self, &SendBuffer(index): &SendBuffer) -> (&PinnedMemory, usize) {
        let index = index as usize;
        (&self.blocks[index / BLOCK], index % BLOCK * SLOT)
    }

    /// The bytes of a buffer that is in no posted request.
    #[inline]
    pub fn bytes(&mut self, buffer: &SendBuffer) -> &mut [u8] {
        let (block, offset) = self.place(buffer);
        // SAFETY: the range lies in the block, and the device is not using it.
        unsafe { std::slice::from_raw_parts_mut(block.as_ptr().add(offset), SLOT) }
    }

    #[inline]
    pub fn segment(&self, buffer: &SendBuffer, len: usize) -> Segment {
        let (block, offset) = self.place(buffer);
        block.segment(offset, len)
    }
}
