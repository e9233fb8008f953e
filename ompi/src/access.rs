//! One put, get, atomic or flush on a window, as both parts see it.

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;

use spinwire::{AtomicOp, Element, RemoteAddress, RemoteRegion};

use crate::transfer::Token;

/// By the codes of `c/spinwire.h`.
pub const ELEMENTS: [Element; 10] = {
    use Element::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
};

/// The value of a [`Tally::failure`] for an access outside the target's memory.
pub const OUT_OF_RANGE: c_int = -3;

/// `spinwire_kind_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(dead_code, reason = "the C part makes them")]
pub enum AccessKind {
    Put,
    Get,
    Atomic,
    Fetch,
    Flush,
}

/// `spinwire_access_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Access {
    pub start: *mut u8,
    pub len: usize,
    key: u64,
    offset: u64,
    pub kind: AccessKind,
    op: u8,
    element: u8,
}

impl Access {
    #[inline(always)]
    pub fn place(&self) -> RemoteAddress {
        RemoteRegion::from_key(self.key).at(self.offset)
    }

    #[inline(always)]
    pub fn arithmetic(&self) -> (AtomicOp, Element) {
        use AtomicOp::*;
        const OPS: [AtomicOp; 13] = [
            Sum,
            Product,
            Min,
            Max,
            And,
            Or,
            Xor,
            LogicalAnd,
            LogicalOr,
            LogicalXor,
            Swap,
            Read,
            CompareSwap,
        ];
        (
            OPS[usize::from(self.op)],
            ELEMENTS[usize::from(self.element)],
        )
    }
}

/// `spinwire_tally_t`: whom some accesses are for, and how one has failed.
#[derive(Debug)]
#[repr(C, align(8))]
pub struct Tally {
    pub failure: AtomicI32,
    pub rank: c_int,
    pub comm: u16,
}

/// Set in the token of a tally.
const ACCESS: u64 = 4;

impl Token {
    #[inline(always)]
    pub fn of_tally(tally: &Tally) -> Token {
        Token(std::ptr::from_ref(tally).expose_provenance() as u64 | ACCESS)
    }

    /// # Safety
    /// Its operation has not been reported to the C part.
    #[inline(always)]
    pub unsafe fn tally<'a>(self) -> Option<&'a Tally> {
        let tally = std::ptr::with_exposed_provenance((self.0 & !ACCESS) as usize);
        // SAFETY: the C part keeps a tally until it hears of the end of each of its operations.
        (self.0 & ACCESS != 0).then(|| unsafe { &*tally })
    }
}
