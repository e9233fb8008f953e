//! Combining vectors, element by element, with the widest instructions that the processor has.

use std::array;
use std::mem::MaybeUninit;

use super::plan::Pairs;
use crate::{Element, Reduction};

/// The most vectors that one fold takes.
pub const MOST_FOLDED: usize = 1 << 10;
/// A fold of more than two works on this much at a time, so that its partial sums stay in the cache.
const BLOCK: usize = 1 << 10;
/// Two partial sums for each level of the tree.
const PARTIAL_SUMS: usize = 2 * BLOCK * MOST_FOLDED.ilog2() as usize;

type Combine = unsafe fn(*const u8, *const u8, *mut u8, usize);

/// One reduction of one type of element.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(Combine);

/// # Safety
/// As for [`Kernel::combine`].
#[inline(always)]
unsafe fn zip<T: Copy, const LANES: usize>(
    [left, right]: [*const u8; 2],
    to: *mut u8,
    len: usize,
    op: impl Fn(T, T) -> T,
) {
    /// Each step loads before it stores, so it is vectorised even though `to` may be an operand.
    #[inline(always)]
    unsafe fn steps<V>(places: [*const u8; 3], at: &mut usize, len: usize, op: impl Fn(V, V) -> V) {
        while len - *at >= size_of::<V>() {
            // SAFETY: the step lies in the first `len` bytes of each.
            unsafe {
                let [left, right, to] = places.map(|it| it.add(*at).cast::<V>());
                (to.cast_mut()).write_unaligned(op(left.read_unaligned(), right.read_unaligned()));
            }
            *at += size_of::<V>();
        }
    }
    let (places, at) = ([left, right, to.cast_const()], &mut 0);
    let lanes = |a: [T; LANES], b: [T; LANES]| array::from_fn(|lane| op(a[lane], b[lane]));
    // SAFETY: the caller's promise, and any bytes are a number.
    unsafe {
        steps(places, at, len, lanes);
        steps(places, at, len, &op);
    }
}

macro_rules! kernel {
    ($type:ty, $op:expr) => {{
        #[inline(always)]
        unsafe fn plain(left: *const u8, right: *const u8, to: *mut u8, len: usize) {
            // SAFETY: the contract is the same.
            unsafe { zip::<$type, { 64 / size_of::<$type>() }>([left, right], to, len, $op) }
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        unsafe fn wide(left: *const u8, right: *const u8, to: *mut u8, len: usize) {
            // SAFETY: the contract is the same.
            unsafe { plain(left, right, to, len) }
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Some(Kernel(wide));
        }
        Some(Kernel(plain))
    }};
}

macro_rules! floats {
    ($type:ty, $reduction:expr) => {
        match $reduction {
            Reduction::Sum => kernel!($type, |a, b| a + b),
            Reduction::Product => kernel!($type, |a, b| a * b),
            Reduction::Min => kernel!($type, |a, b| if b < a { b } else { a }),
            Reduction::Max => kernel!($type, |a, b| if b > a { b } else { a }),
            _ => None,
        }
    };
}

/// Only the order of two integers depends on their sign.
macro_rules! integers {
    ($unsigned:ty, $signed:ty, $is_signed:expr, $reduction:expr) => {
        match $reduction {
            Reduction::Min if $is_signed => kernel!($signed, Ord::min),
            Reduction::Max if $is_signed => kernel!($signed, Ord::max),
            Reduction::Min => kernel!($unsigned, Ord::min),
            Reduction::Max => kernel!($unsigned, Ord::max),
            Reduction::Sum => kernel!($unsigned, <$unsigned>::wrapping_add),
            Reduction::Product => kernel!($unsigned, <$unsigned>::wrapping_mul),
            Reduction::And => kernel!($unsigned, |a, b| a & b),
            Reduction::Or => kernel!($unsigned, |a, b| a | b),
            Reduction::Xor => kernel!($unsigned, |a, b| a ^ b),
            Reduction::LogicalAnd => kernel!($unsigned, |a, b| ((a != 0) & (b != 0)).into()),
            Reduction::LogicalOr => kernel!($unsigned, |a, b| ((a != 0) | (b != 0)).into()),
            Reduction::LogicalXor => kernel!($unsigned, |a, b| ((a != 0) ^ (b != 0)).into()),
        }
    };
}

impl Kernel {
    /// `None` if the reduction is not defined on the element.
    pub fn of(reduction: Reduction, element: Element) -> Option<Kernel> {
        use Element::*;
        match element {
            F64 => floats!(f64, reduction),
            F32 => floats!(f32, reduction),
            I8 | U8 => integers!(u8, i8, element == I8, reduction),
            I16 | U16 => integers!(u16, i16, element == I16, reduction),
            I32 | U32 => integers!(u32, i32, element == I32, reduction),
            I64 | U64 => integers!(u64, i64, element == I64, reduction),
        }
    }

    /// # Safety
    /// Each has `len` bytes, and `to` is either one of the operands or apart from it.
    #[inline(always)]
    pub unsafe fn combine(self, left: *const u8, right: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, and `of` has seen that the processor can run it.
        unsafe { (self.0)(left, right, to, len) }
    }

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
