//! Combining vectors, element by element, with the widest instructions that the processor has.

use std::array;

use crate::{Element, Reduction};

type Combine = unsafe fn(*const u8, *const u8, *mut u8, usize);

/// One reduction of one type of element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(Combine);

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
}
