//! Registering operations' memory, and the words that show an importer that an export is still valid.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use spinwire_rdma::{
    Access, Device, Error, PinnedMemory, Registration, RemoteAddress, Segment, locked_memory_limit,
};

use crate::Memory;
use crate::memory::{Piece, Pins};

const WORDS_PER_PAGE: u32 = 512;

/// Runs `pin`, which pins about `len` bytes. If kept registrations may be what stops it, it is
/// run again without them: otherwise buffers that were used once could keep out a new lane.
pub(super) fn with_room<T>(len: usize, pin: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    pin().or_else(|error| {
        let could_fit = locked_memory_limit().is_some_and(|limit| len as u64 <= limit / 2);
        if !(could_fit && matches!(error, Error::LockedMemory { .. })) {
            return Err(error);
        }
        Pins::evict_all();
        pin()
    })
}

/// One of the registered words.
#[derive(Clone, Copy, Debug)]
pub(super) struct Word(u32);

pub(super) struct Keys {
    device: Device,
    pages: Vec<PinnedMemory>,
    free: Vec<Word>,
    tokens: u64,
    pub registrations: u64,
    /// Whether the user has been told that transfers are being copied.
    warned: bool,
}

impl Keys {
    pub fn new(device: &Device) -> Keys {
        Keys {
            device: device.clone(),
            pages: Vec::new(),
            free: Vec::new(),
            // Words also receive the peers' tokens, which must not pass for this side's.
            tokens: RandomState::new().hash_one(()) >> 1,
            registrations: 0,
            warned: false,
        }
    }

    /// Starts afresh on `device`. No word may be in use.
    pub fn move_to(&mut self, device: &Device) {
        self.device = device.clone();
        self.pages.clear();
        self.free.clear();
    }

    pub fn largest_message(&self) -> usize {
        self.device.limits().message_bytes as usize
    }

    /// The registration that the owner of `memory` keeps, if it has an owner and that can be pinned.
    pub fn kept(&mut self, memory: &Memory, access: Access) -> Option<Arc<Registration>> {
        let home = memory.home().filter(|home| home.access.contains(access))?;
        let device = self.device.clone();
        home.registration(&device, || self.pin(home.whole, home.access))
            .ok()
    }

    /// Registers part of an operation's memory, for that operation alone.
    pub fn register(&mut self, piece: Piece, access: Access) -> Option<Arc<Registration>> {
        let made = self.pin(piece, access);
        self.or_warn(made).map(Arc::new)
    }

    fn pin(&mut self, piece: Piece, access: Access) -> Result<Registration, Error> {
        // SAFETY: the memory's owner, or the operation that holds it, outlasts the registration.
        // Peers are told where to write only in regions, which nothing refers to.
        let pin = || unsafe { Registration::new(&self.device, piece.start, piece.len, access) };
        with_room(piece.len, pin).inspect(|_| self.registrations += 1)
    }

    fn or_warn<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        if let Err(error) = &result
            && !std::mem::replace(&mut self.warned, true)
        {
            crate::log::warn!("copying large transfers that cannot use RDMA: {error}");
        }
        result.ok()
    }

    /// A value that no word has held, and that is not zero.
    pub fn new_token(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens
    }

    pub fn take_word(&mut self) -> Option<Word> {
        if self.free.is_empty() {
            let (len, access) = (
                8 * WORDS_PER_PAGE as usize,
                Access::LOCAL_WRITE | Access::REMOTE_READ,
            );
            let page = with_room(len, || PinnedMemory::new(&self.device, len, access));
            let page = self.or_warn(page)?;
            let first = self.pages.len() as u32 * WORDS_PER_PAGE;
            self.pages.push(page);
            self.free
                .extend((first..first + WORDS_PER_PAGE).rev().map(Word));
        }
        self.free.pop()
    }

    /// An export's word may be given back while a peer still reads it, since tokens never repeat.
    pub fn give_word(&mut self, word: Word) {
        self.free.push(word);
    }

    fn place(&self, Word(index): Word) -> (&PinnedMemory, usize) {
        (
            &self.pages[(index / WORDS_PER_PAGE) as usize],
            8 * (index % WORDS_PER_PAGE) as usize,
        )
    }

    pub fn value(&self, word: Word) -> &AtomicU64 {
        let (page, offset) = self.place(word);
        // SAFETY: the word is aligned and inside the page, and this process uses it only atomically.
        unsafe { AtomicU64::from_ptr(page.as_ptr().add(offset).cast()) }
    }

    pub fn segment(&self, word: Word) -> Segment {
        let (page, offset) = self.place(word);
        page.segment(offset, 8)
    }

    pub fn remote(&self, word: Word) -> RemoteAddress {
        let (page, offset) = self.place(word);
        page.remote(offset, 8)
    }
}
