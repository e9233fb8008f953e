//! One send, receive or probe, as both parts see it.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use spinwire::{Claim, MessageId, OpId, Probed};

use crate::tag;

/// The bits of [`Transfer::flags`].
pub const SYNCHRONOUS: u16 = 1;
/// Its caller waits for it, and so can never cancel it.
pub const BLOCKING: u16 = 2;
/// It has matched a message, through a probe.
pub const CLAIMED: u16 = 4;
/// Its caller watches its stage, so no poll reports it.
pub const WATCHED: u16 = 8;

/// The values of [`Status::failure`] below the numbers of failures.
pub const TRUNCATED: c_int = -1;
pub const CANCELLED: c_int = -2;

/// `spinwire_status_t`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Status {
    pub len: usize,
    /// Two `int`s, stored as one. The C part loads them as one, and would stall on two stores.
    source_and_tag: u64,
    /// Zero for success.
    pub failure: c_int,
}

impl Status {
    #[inline(always)]
    pub fn new(len: usize, (source, tag): (c_int, c_int), failure: c_int) -> Status {
        let [first, second] = [source, tag].map(|it| u64::from(it.to_le() as u32));
        Status {
            len,
            source_and_tag: u64::from_le(first | second << 32),
            failure,
        }
    }
}

impl From<Probed> for Status {
    #[inline(always)]
    fn from(message: Probed) -> Status {
        Status::new(message.len, tag::read(message.tag, message.data), 0)
    }
}

/// `spinwire_transfer_t`. While it is under way, only the holder of the guard touches it.
#[derive(Debug)]
#[repr(C)]
pub struct Transfer {
    pub start: *mut u8,
    pub len: usize,
    /// With this, the bytes do not lie in one piece, and `start` means nothing.
    pub cursor: Option<NonNull<c_void>>,
    pub rank: c_int,
    pub tag: c_int,
    pub comm: u16,
    pub flags: u16,
    pub status: Status,
    /// The C part sets it for a send that needed no operation.
    pub message: Option<MessageId>,
    pub stage: Stage,
}

/// Which messages a receive or a probe is for, in MPI's terms.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub comm: u16,
    pub rank: c_int,
    pub tag: c_int,
}

impl Transfer {
    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        let Transfer {
            comm, rank, tag, ..
        } = *self;
        Envelope { comm, rank, tag }
    }
}

const _: () = assert!(size_of::<Transfer>() == 88 && size_of::<Option<MessageId>>() == 8);

/// The C part knows only its size, and that it starts with a zero word when it is over.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Stage {
    Over = 0,
    Submitted(OpId),
    /// A receive that was posted with no id.
    Posted,
    Claimed(Claim),
    /// Its peer has finalized. A receive stays until it is cancelled. A send has failed, unless it is.
    Orphaned,
}

/// A transfer's address, with its lowest bit set if it is the transfer's recall that has ended.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Token(pub u64);

impl Token {
    #[inline(always)]
    pub fn of(transfer: &mut Transfer) -> Token {
        Token(std::ptr::from_mut(transfer).expose_provenance() as u64)
    }

    pub fn for_recall(self) -> Token {
        Token(self.0 | 1)
    }

    /// # Safety
    /// Its operation has not been reported to the C part, and the caller holds the guard.
    #[inline(always)]
    pub unsafe fn transfer<'a>(self) -> &'a mut Transfer {
        // SAFETY: the C part keeps a transfer until it hears of the end of each of its operations.
        unsafe { &mut *std::ptr::with_exposed_provenance_mut(self.0 as usize & !1) }
    }
}
