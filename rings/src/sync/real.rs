//! Every atomic and every shared cell that the rings use. `model.rs` is its twin for loom.

pub use std::sync::Arc;
pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};

use crate::record::CONTROL_BYTES;

/// `std`'s cell behind loom's interface.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// The shared memory of one record ring. Offsets count from the first line of records.
pub struct Mapping {
    records: *mut u8,
}

impl Mapping {
    /// # Safety
    /// `memory` is line-aligned, and valid for the whole ring while this value lives.
    pub unsafe fn new(memory: *mut u8) -> Self {
        // SAFETY: the records follow the control lines in the same mapping.
        let records = unsafe { memory.add(CONTROL_BYTES) };
        Self { records }
    }

    /// The position that the reader has published.
    #[inline]
    pub fn consumed(&self) -> &AtomicU32 {
        // SAFETY: this is the aligned start of the mapping, which is only accessed atomically.
        unsafe { AtomicU32::from_ptr(self.records.sub(CONTROL_BYTES).cast()) }
    }

    /// Asks for a line that will soon be written. It changes nothing that a program can see.
    #[inline(always)]
    pub fn prefetch_for_write(&self, offset: usize) {
        let _line = self.records.wrapping_add(offset);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly))
        };
    }

    /// The same for a line that will soon be read.
    #[inline(always)]
    pub fn prefetch_for_read(&self, offset: usize) {
        let _line = self.records.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0)
        };
    }

    /// The first word of a line.
    ///
    /// # Safety
    /// `offset` starts a line of the ring, and nobody is using that line as payload.
    #[inline]
    pub unsafe fn header(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: in bounds and aligned, as the caller promises.
        unsafe { AtomicU64::from_ptr(self.records.add(offset).cast()) }
    }

    /// # Safety
    /// The range is within the ring, and the writer has handed it over.
    #[inline(always)]
    pub unsafe fn read<R>(&self, offset: usize, len: usize, visit: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: in bounds and not being written, as the caller promises.
        visit(unsafe { std::slice::from_raw_parts(self.records.add(offset), len) })
    }

    /// # Safety
    /// The range is within the ring, and the reader has handed it back.
    #[inline(always)]
    pub unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: in bounds and not being read, as the caller promises.
        fill(unsafe { std::slice::from_raw_parts_mut(self.records.add(offset), len) });
    }
}
