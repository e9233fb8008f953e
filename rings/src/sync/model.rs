//! loom's twin of `real.rs`.

pub use loom::cell::UnsafeCell;
pub use loom::sync::Arc;
pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};

use crate::record::LINE;

/// Stands in for a ring's shared memory, since loom's atomics cannot live in plain bytes.
pub struct ModelMemory {
    consumed: AtomicU32,
    lines: Vec<Line>,
}

struct Line {
    first_word: AtomicU64,
    bytes: UnsafeCell<[u8; LINE]>,
}

impl ModelMemory {
    pub fn zeroed(capacity: usize) -> Self {
        let line = |_| Line {
            first_word: AtomicU64::new(0),
            bytes: UnsafeCell::new([0; LINE]),
        };
        Self {
            consumed: AtomicU32::new(0),
            lines: (0..capacity / LINE).map(line).collect(),
        }
    }
}

pub struct Mapping(*const ModelMemory);

impl Mapping {
    /// # Safety
    /// `memory` points to a `ModelMemory` that outlives this value.
    pub unsafe fn new(memory: *mut u8) -> Self {
        Self(memory.cast())
    }

    fn memory(&self) -> &ModelMemory {
        // SAFETY: the contract of `new`.
        unsafe { &*self.0 }
    }

    pub fn prefetch_for_write(&self, _offset: usize) {}

    pub fn prefetch_for_read(&self, _offset: usize) {}

    pub fn consumed(&self) -> &AtomicU32 {
        &self.memory().consumed
    }

    /// # Safety
    /// Always safe here: loom reports what would be a race in real memory.
    pub unsafe fn header(&self, offset: usize) -> &AtomicU64 {
        &self.memory().lines[offset / LINE].first_word
    }

    /// # Safety
    /// As for `header`.
    pub unsafe fn read<R>(&self, offset: usize, len: usize, visit: impl FnOnce(&[u8]) -> R) -> R {
        let bytes: Vec<u8> = self.lines(offset, len).iter().flat_map(copy).collect();
        visit(&bytes[offset % LINE..][..len])
    }

    /// # Safety
    /// As for `header`.
    pub unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        let lines = self.lines(offset, len);
        let mut bytes: Vec<u8> = lines.iter().flat_map(copy).collect();
        fill(&mut bytes[offset % LINE..][..len]);
        for (index, (line, new)) in lines.iter().zip(bytes.as_chunks().0).enumerate() {
            // SAFETY: loom checks that the access is exclusive.
            line.bytes.with_mut(|old| unsafe { *old = *new });
            // Past a record's first line, payload lands where a later lap looks for a header.
            if index > 0 {
                let word = u64::from_ne_bytes(*new.first_chunk().unwrap());
                line.first_word.store(word, Ordering::Relaxed);
            }
        }
    }

    fn lines(&self, offset: usize, len: usize) -> &[Line] {
        &self.memory().lines[offset / LINE..(offset + len).div_ceil(LINE)]
    }
}

fn copy(line: &Line) -> [u8; LINE] {
    // SAFETY: loom checks that no write is concurrent.
    line.bytes.with(|bytes| unsafe { *bytes })
}
