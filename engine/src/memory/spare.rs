//! The engine's own buffers, recycled with no lock.

use std::alloc::{Layout, handle_alloc_error};

use super::pool::{CLASSES, LARGEST, class_of};
use super::{Buffer, Pool};

#[derive(Debug)]
pub(crate) struct Spare {
    pool: Pool,
    shelves: [Vec<Buffer>; CLASSES],
    in_use: usize,
}

impl Default for Spare {
    fn default() -> Spare {
        Spare {
            pool: Pool::with_small_pages(),
            shelves: Default::default(),
            in_use: 0,
        }
    }
}

impl Spare {
    /// A longer buffer is mapped afresh each time, and its first page alone takes 250 µs to clear.
    pub const LONGEST_KEPT: usize = LARGEST;

    /// Running out of memory here ends the process, as it does for any allocation.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Buffer {
        self.in_use += 1;
        match self.shelves.get_mut(class_of(len)).and_then(Vec::pop) {
            Some(mut buffer) => {
                // It was never split, so it holds any length of its class.
                debug_assert!(len <= buffer.capacity());
                (buffer.len, buffer.room) = (len, len);
                buffer
            }
            None => self
                .pool
                .take_uncleared(len)
                .unwrap_or_else(|_| handle_alloc_error(Layout::new::<u8>())),
        }
    }

    #[inline(always)]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.take(bytes.len());
        super::copy_slice(bytes, &mut buffer);
        buffer
    }

    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer) {
        self.in_use -= 1;
        if let Some(shelf) = self.shelves.get_mut(class_of(buffer.room)) {
            shelf.push(buffer);
        }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }
}

#[test]
fn a_copy_of_a_message_asks_for_no_huge_page() {
    for len in [100 << 10, 512 << 10, 1 << 20] {
        let buffer = Spare::default().take(len);
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let starts_past = |line: &&str| {
            let start = line.split_once('-').map(|(start, _)| start);
            let start = start.and_then(|start| usize::from_str_radix(start, 16).ok());
            start.is_some_and(|start| start > buffer.as_ptr() as usize)
        };
        let before = maps.lines().take_while(|line| !starts_past(line));
        let flags = before.filter(|line| line.starts_with("VmFlags:")).last();
        assert!(!flags.unwrap().contains(" hg"), "{len} bytes: {flags:?}");
    }
}
