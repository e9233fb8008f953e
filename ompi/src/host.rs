//! What the C part does for this one: the calls that need Open MPI's headers.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use spinwire::Packer;

use crate::neighbours::Card;

/// A process, as Open MPI names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C)]
pub struct Name {
    pub job: u32,
    pub rank: u32,
}

/// An `ompi_communicator_t`, from `add_comm` until `del_comm`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Communicator(NonNull<c_void>);

// SAFETY: Open MPI lets any thread use a communicator.
unsafe impl Send for Communicator {}

type Copier = unsafe extern "C" fn(cursor: NonNull<c_void>, offset: usize, *mut u8, len: usize);

/// `spinwire_host_t`. Whoever passes one in vouches for its functions.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Host {
    name: extern "C" fn(Communicator, rank: c_int) -> Name,
    card: extern "C" fn(Name, &mut Card) -> bool,
    pack: Copier,
    unpack: Copier,
}

impl Host {
    /// Which process a rank is.
    pub fn name(&self, communicator: Communicator, rank: i32) -> Name {
        (self.name)(communicator, rank)
    }

    /// What a process has published.
    pub fn card(&self, name: Name) -> Option<Card> {
        let mut card = Card::BLANK;
        (self.card)(name, &mut card).then_some(card)
    }

    /// # Safety
    /// `cursor` is the C part's for one operation, and outlasts it.
    pub unsafe fn packer(&self, cursor: NonNull<c_void>) -> impl Packer + use<> {
        Datatype {
            cursor,
            pack: self.pack,
            unpack: self.unpack,
        }
    }
}

struct Datatype {
    cursor: NonNull<c_void>,
    pack: Copier,
    unpack: Copier,
}

// SAFETY: only the holder of the endpoint's guard uses the cursor, which belongs to no thread.
unsafe impl Send for Datatype {}
// SAFETY: likewise.
unsafe impl Sync for Datatype {}

// SAFETY: the operation is as long as its datatype's bytes, so the cursor fills every part.
unsafe impl Packer for Datatype {
    fn pack(&self, offset: usize, part: &mut [u8]) {
        // SAFETY: the cursor is valid, and writes only the part.
        unsafe { (self.pack)(self.cursor, offset, part.as_mut_ptr(), part.len()) }
    }

    fn unpack(&self, offset: usize, part: &[u8]) {
        // SAFETY: the cursor is valid, and only reads the part.
        unsafe { (self.unpack)(self.cursor, offset, part.as_ptr().cast_mut(), part.len()) }
    }
}
