//! The engine's own buffers, recycled with no lock.

use std::alloc::{Layout, handle_alloc_error};

use super::pool::{CLASSES, class_of};
use super::{Buffer, Pool};

#[derive(Debug, Default)]
pub(crate) struct Spare {
    pool: Pool,
    shelves: [Vec<Buffer>; CLASSES],
    in_use: usize,
}

impl Spare {
    /// Running out of memory here ends the process, as it does for any allocation.
    #[inline]
    pub fn take(&mut self, len: usize) -> Buffer {
        self.in_use += 1;
        match self.shelves.get_mut(class_of(len)).and_then(Vec::pop) {
            Some(mut buffer) => {
                buffer.set_len(len);
                buffer
            }
            None => self
                .pool
                .take(len)
                .unwrap_or_else(|_| handle_alloc_error(Layout::new::<u8>())),
        }
    }

    #[inline]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.take(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        self.in_use -= 1;
        if let Some(shelf) = self.shelves.get_mut(class_of(buffer.capacity())) {
            shelf.push(buffer);
        }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }
}
