//! The registrations of operations' memory, and the words that show a peer that it may use one.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spinwire_rdma::{
    Access, Device, Error, PinnedMemory, Registration, Segment, locked_memory_limit,
};

use crate::Memory;
use crate::memory::loans::{Loan, Word};
use crate::memory::{Cache, Piece, Pins, Uncached};
use crate::wire::Direction;

/// No port's packets are longer than this.
pub(super) const PAGE: usize = 4096;
/// Scattered memory in shorter pieces than this is cheaper to copy than to register.
const SHORTEST_PIECE: usize = 16 << 10;

static SHORTAGES: AtomicU64 = AtomicU64::new(0);

/// How often `ulimit -l`, which is the whole process's, has refused a registration of data.
pub(super) fn shortages() -> u64 {
    SHORTAGES.load(Ordering::Relaxed)
}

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

pub(super) struct Keys {
    device: Device,
    pub cache: Cache,
    /// A page that anyone may read and write, and whose bytes mean nothing.
    pub scratch: PinnedMemory,
    free: Vec<Word>,
    /// Words that peers write. A late write only makes another loan seem to be in use.
    marks: Vec<Word>,
    tokens: u64,
    pub registrations: u64,
    /// Whether the user has been told that transfers are being copied.
    warned: bool,
}

fn register(device: &Device, piece: Piece, access: Access) -> Result<Registration, Error> {
    // SAFETY: a key is given out only while an operation or a loan holds the memory. Peers are told
    // where to write only in regions, which nothing refers to.
    let made =
        unsafe { Registration::new(device, piece.start, piece.len, access | Access::RELAXED) };
    if let Err(Error::LockedMemory { .. }) = made {
        SHORTAGES.fetch_add(1, Ordering::Relaxed);
    }
    made
}

impl Keys {
    pub fn new(device: &Device) -> Result<Keys, Error> {
        let open = Access::REMOTE_READ | Access::REMOTE_WRITE;
        Ok(Keys {
            device: device.clone(),
            cache: Cache::default(),
            scratch: with_room(PAGE, || PinnedMemory::new(device, PAGE, open))?,
            free: Vec::new(),
            marks: Vec::new(),
            // Words also receive the peers' tokens, which must not pass for this side's.
            tokens: RandomState::new().hash_one(()) >> 1,
            registrations: 0,
            warned: false,
        })
    }

    /// The registration that the owner of `memory` keeps, if it has an owner and that can be pinned.
    pub fn kept(&mut self, memory: &Memory, access: Access) -> Option<Arc<Registration>> {
        let home = memory.home().filter(|home| home.access.contains(access))?;
        let kept = home.registration(&self.device, || {
            with_room(home.whole.len, || {
                register(&self.device, home.whole, home.access)
            })
            .inspect(|_| self.registrations += 1)
        });
        self.or_warn(kept)
    }

    /// A registration of a piece of memory that has no owner to keep one.
    pub fn cached(&mut self, piece: Piece, access: Access) -> Option<Arc<Registration>> {
        // One entry serves a buffer that is both sent from and received into.
        let cached = (self.cache).cover(piece, access | Access::REMOTE_READ, |whole, access| {
            register(&self.device, whole, access).inspect(|_| self.registrations += 1)
        });
        match cached {
            Err(Uncached::Shunned) => None,
            other => self.or_warn(other),
        }
    }

    fn or_warn<T>(&mut self, result: Result<T, impl std::fmt::Display>) -> Option<T> {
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
            self.free = self.new_words(Access::LOCAL_WRITE | Access::REMOTE_READ)?;
        }
        self.free.pop()
    }

    /// A loan's flag and its mark.
    pub fn take_loan_words(&mut self) -> Option<(Word, Word)> {
        if self.marks.is_empty() {
            self.marks = self.new_words(Access::REMOTE_WRITE)?;
        }
        Some((self.take_word()?, self.marks.pop()?))
    }

    fn new_words(&mut self, access: Access) -> Option<Vec<Word>> {
        let page = with_room(PAGE, || PinnedMemory::new(&self.device, PAGE, access));
        Some(Word::all_in(self.or_warn(page)?, PAGE).collect())
    }

    /// A flag may be given back while a peer still reads it, since tokens never repeat.
    pub fn give_word(&mut self, word: Word) {
        self.free.push(word);
    }

    pub fn give_loan_words(&mut self, flag: Word, mark: Word) {
        self.free.push(flag);
        self.marks.push(mark);
    }

    pub fn end_loan(&mut self, loan: Loan) {
        self.give_loan_words(loan.flag.clone(), loan.mark.clone());
    }
}

/// This side's memory in a transfer, and the registrations that its requests use.
pub(super) struct Local {
    pub memory: Memory,
    keys: Vec<Arc<Registration>>,
}

impl Local {
    pub fn new(memory: &Memory, len: usize) -> Local {
        Local {
            memory: memory.part(0, len),
            keys: Vec::new(),
        }
    }

    /// Finds the first registration, given the memory that this was made from. False if copying
    /// would be better.
    pub fn register(&mut self, keys: &mut Keys, whole: &Memory, direction: Direction) -> bool {
        let (memory, len) = (&self.memory, self.memory.len());
        let next = |&at: &usize| Some(at + memory.piece(at).len).filter(|&next| next < len);
        let mut pieces = std::iter::successors(Some(0), next);
        if pieces.nth((len / SHORTEST_PIECE).max(1)).is_some() {
            return false;
        }
        let access = match direction {
            Direction::Read => Access::LOCAL_WRITE,
            Direction::Write => Access::LOCAL_READ,
        };
        let key = keys.kept(whole, access);
        (self.keys).extend(key.or_else(|| keys.cached(memory.piece(0), Access::LOCAL_WRITE)));
        !self.keys.is_empty()
    }

    /// Up to `most` bytes from `offset`, and their number.
    pub fn fragment(
        &mut self,
        keys: &mut Keys,
        offset: usize,
        most: usize,
    ) -> Option<(Segment, usize)> {
        let rest = self.memory.piece(offset);
        if !(self.keys.last()).is_some_and(|key| key.covers(rest.start, rest.len)) {
            self.keys.push(keys.cached(rest, Access::LOCAL_WRITE)?);
        }
        let len = rest
            .len
            .min(most)
            .min(keys.device.limits().message_bytes as usize);
        Some((self.keys.last()?.segment(rest.start, len)?, len))
    }
}
