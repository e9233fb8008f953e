//! What the C part does for this one: the calls that need Open MPI's headers.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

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

/// `SPINWIRE_NAME`.
const NAME: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(dead_code, reason = "the C part makes them")]
pub enum LockState {
    None,
    Held,
    Awaited,
}

/// `spinwire_window_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Window {
    pub name: [u8; NAME],
    pub waits: u32,
    pub target: c_int,
    pub comm: u16,
    pub state: LockState,
    pub is_exclusive: bool,
}

/// The text before the first zero.
pub fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&it| it == 0).next().unwrap_or_default()).into()
}

/// `spinwire_host_t`. Whoever passes one in vouches for its functions.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Host {
    name: extern "C" fn(Communicator, rank: c_int) -> Name,
    card: extern "C" fn(Name, &mut Card) -> bool,
    pack: Copier,
    unpack: Copier,
    describe: extern "C" fn(Communicator, &mut [u8; NAME]) -> u32,
    windows: extern "C" fn(*mut c_void, unsafe extern "C" fn(*mut c_void, &Window)),
    awaited: &'static AtomicUsize,
}

impl Host {
    /// Its name, and the rank in the job of its first member.
    pub fn describe(&self, communicator: Communicator) -> (String, u32) {
        let mut name = [0; NAME];
        let leader = (self.describe)(communicator, &mut name);
        (text_of(&name), leader)
    }

    pub fn windows(&self) -> Vec<Window> {
        unsafe extern "C" fn tell(all: *mut c_void, window: &Window) {
            // SAFETY: the C part hands back what it was given, during the call below.
            unsafe { &mut *all.cast::<Vec<Window>>() }.push(*window);
        }
        let mut all = Vec::<Window>::new();
        (self.windows)((&raw mut all).cast(), tell);
        all
    }

    /// The token of the transfer that a lone thread is waiting for.
    pub fn awaited(&self) -> Option<u64> {
        Some(self.awaited.load(Relaxed) as u64).filter(|&it| it != 0)
    }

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
