//! A lane's outgoing frames, packed into packets of one work request each.

use std::collections::VecDeque;

use super::SLOT;
use super::buffers::{Buffers, SendBuffer};

/// Each packet is a buffer and how much of it is filled, with whole frames. The last takes more.
#[derive(Default)]
pub(super) struct Outbox(VecDeque<(SendBuffer, usize)>);

impl Outbox {
    #[inline]
    pub fn has_room_for(&self, len: usize) -> bool {
        self.0.back().is_some_and(|(_, used)| used + len <= SLOT)
    }

    /// Room for one frame of at most [`SLOT`] bytes, on a lane that has `lent` other buffers.
    #[inline]
    pub fn reserve<'a>(
        &mut self,
        buffers: &'a mut Buffers,
        len: usize,
        lent: usize,
    ) -> Option<&'a mut [u8]> {
        if !self.has_room_for(len) {
            self.0.push_back((buffers.take(self.0.len() + lent)?, 0));
        }
        let (buffer, used) = self.0.back_mut()?;
        *used += len;
        Some(&mut buffers.bytes(buffer)[*used - len..*used])
    }

    #[inline]
    pub fn packets(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the oldest packet.
    #[inline]
    pub fn take(&mut self) -> Option<(SendBuffer, usize)> {
        self.0.pop_front()
    }
}
