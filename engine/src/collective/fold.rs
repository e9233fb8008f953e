//! Combining many vectors, in the one order that all algorithms keep.

use std::mem::MaybeUninit;

use super::plan::Pairs;
use crate::memory::Kernel;

/// The most vectors that one fold takes.
pub const MOST_FOLDED: usize = 1 << 10;
/// A fold of more than two works on this much at a time, so that its partial sums stay in the cache.
const BLOCK: usize = 1 << 10;
/// Two partial sums for each level of the tree.
const PARTIAL_SUMS: usize = 2 * BLOCK * MOST_FOLDED.ilog2() as usize;

impl Kernel {
    /// Combines `count` vectors, which is at least two, in the order of [`Pairs`].
    ///
    /// # Safety
    /// As for [`Kernel::combine`], with each of them.
    #[inline(always)]
    pub unsafe fn fold(
        self,
        count: usize,
        vector: impl Fn(usize) -> *const u8,
        to: *mut u8,
        len: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                2 => self.combine(vector(0), vector(1), to, len),
                _ => self.fold_many(count, &vector, to, len),
            }
        }
    }

    #[inline(never)]
    unsafe fn fold_many(
        self,
        count: usize,
        vector: &impl Fn(usize) -> *const u8,
        to: *mut u8,
        len: usize,
    ) {
        #[repr(align(64))]
        struct Room([MaybeUninit<u8>; PARTIAL_SUMS]);

        assert!((2..=MOST_FOLDED).contains(&count));
        let (pairs, mut room) = (Pairs::new(count), Room([MaybeUninit::uninit(); _]));
        for at in (0..len).step_by(BLOCK) {
            let block = Block {
                kernel: self,
                pairs,
                start: |member| vector(member).wrapping_add(at),
                len: BLOCK.min(len - at),
            };
            // SAFETY: the block lies in each vector, and the room has a place for each level.
            unsafe { block.sum(0, pairs.leaves(), to.add(at), room.0.as_mut_ptr().cast()) };
        }
    }
}

/// The same bytes of every vector of a fold.
struct Block<F> {
    kernel: Kernel,
    pairs: Pairs,
    start: F,
    len: usize,
}

impl<F: Fn(usize) -> *const u8> Block<F> {
    /// Returns where the sum of so many leaves is, which is `to` unless it is just one vector.
    ///
    /// # Safety
    /// `room` has two blocks for each level beneath.
    unsafe fn sum(&self, first: usize, leaves: usize, to: *mut u8, room: *mut u8) -> *const u8 {
        let half = leaves / 2;
        // SAFETY: the caller's promise. `to` is written last, so it may be one of the vectors.
        unsafe {
            let (left, right) = match self.pairs.members(first) {
                (only, None) if half == 0 => return (self.start)(only),
                (one, Some(other)) if half == 0 => ((self.start)(one), (self.start)(other)),
                _ => (
                    self.sum(first, half, room, room.add(2 * BLOCK)),
                    self.sum(first + half, half, room.add(BLOCK), room.add(2 * BLOCK)),
                ),
            };
            self.kernel.combine(left, right, to, self.len);
        }
        to
    }
}
