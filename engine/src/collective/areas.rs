//! The memory that a plan's spans refer to, and the steps that touch nothing else.

use std::collections::TryReserveError;
use std::{ptr, slice};

use super::board::SHORTEST_BULK;
use super::plan::{Area, Span};
use crate::memory::Kernel;
use crate::memory::{copy, uncached};
use crate::{Element, Memory, Reduction};

/// Scratch memory starts on a line.
const LINE: usize = 64;
/// About the size of a processor's last cache.
const CACHE: usize = 32 << 20;

pub struct Areas {
    starts: [*mut u8; 3],
    lens: [usize; 3],
    scratch: Vec<u8>,
    kernel: Kernel,
    /// Whether the output is too long to stay in the cache, so that stores had better go past it.
    streams: bool,
}

// SAFETY: its addresses are of its own scratch memory, and of a `Call`'s.
unsafe impl Send for Areas {}

impl Default for Areas {
    fn default() -> Areas {
        Areas {
            starts: [ptr::null_mut(); 3],
            lens: [0; 3],
            scratch: Vec::new(),
            kernel: Kernel::of(Reduction::Or, Element::U8).expect("it is defined"),
            streams: false,
        }
    }
}

impl Areas {
    /// Sets how much of the input and of the output steps may touch, and what their elements are.
    /// So many `seats` share the cache, if stores may go past that.
    pub fn describe(&mut self, [input, output]: [usize; 2], kernel: Kernel, seats: usize) {
        self.streams = output.saturating_mul(seats) >= CACHE;
        (self.lens[0], self.lens[1], self.kernel) = (input, output, kernel);
    }

    #[inline(always)]
    pub fn point_at(&mut self, input: *const u8, output: *mut u8) {
        (self.starts[0], self.starts[1]) = (input.cast_mut(), output);
    }

    /// No message may be using the scratch memory, since it may move.
    pub fn set_scratch(&mut self, len: usize) -> Result<(), TryReserveError> {
        if let Some(lack @ 1..) = (len + LINE).checked_sub(self.scratch.len()) {
            self.scratch.try_reserve_exact(lack)?;
            self.scratch.resize(len + LINE, 0);
        }
        let (start, area) = (self.scratch.as_mut_ptr(), Area::Scratch as usize);
        self.starts[area] = start.wrapping_add(start.addr().wrapping_neg() % LINE);
        self.lens[area] = len;
        Ok(())
    }

    #[inline(always)]
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// The start of a span, all of which lies in its area.
    #[inline(always)]
    pub fn address(&self, span: &Span) -> *mut u8 {
        assert!(span.at + span.len <= self.lens[span.area as usize] || span.len == 0);
        self.starts[span.area as usize].wrapping_add(span.at)
    }

    /// # Safety
    /// The areas stay valid, and no step touches the span, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn memory(&self, span: &Span) -> Memory {
        // SAFETY: the caller's promise.
        unsafe { Memory::from_raw(self.address(span), span.len) }
    }

    /// # Safety
    /// The areas are valid.
    #[inline(always)]
    pub unsafe fn copy(&self, from: &Span, to: &Span) {
        assert!(from.len == to.len);
        let source = self.address(from);
        if source != self.address(to) {
            // SAFETY: both are checked, and a plan's spans are the same or apart.
            unsafe { self.fill(source, to) };
        }
    }

    /// # Safety
    /// The areas are valid, and `from` has as many bytes apart from the span.
    #[inline(always)]
    pub unsafe fn fill(&self, from: *const u8, to: &Span) {
        let target = self.address(to);
        // SAFETY: the caller's promise, and the span is checked.
        unsafe {
            match self.streams && to.len >= SHORTEST_BULK {
                true => uncached::copy(from, slice::from_raw_parts_mut(target, to.len)),
                false => copy(from, target, to.len),
            }
        }
    }

    /// # Safety
    /// The areas are valid.
    pub unsafe fn combine(&self, left: &Span, right: &Span, to: &Span) {
        assert!(left.len == to.len && right.len == to.len);
        let [left, right, target] = [left, right, to].map(|it| self.address(it));
        // SAFETY: likewise.
        unsafe { self.kernel.combine(left, right, target, to.len) };
    }

    /// # Safety
    /// The areas are valid.
    pub unsafe fn transpose(&self, from: &Span, to: &Span, rows: usize, block: usize) {
        assert!(from.len == to.len);
        let (source, target) = (self.address(from), self.address(to));
        let columns = from.len / block / rows;
        for (column, row) in (0..columns).flat_map(|it| (0..rows).map(move |row| (it, row))) {
            let [from, to] = [row * columns + column, column * rows + row].map(|it| it * block);
            // SAFETY: both blocks lie in spans that are checked, and apart.
            unsafe { copy(source.add(from), target.add(to), block) };
        }
    }
}
