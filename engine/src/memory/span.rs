//! The memory of one operation, whoever owns it.

use std::sync::atomic::AtomicU64;
use std::{fmt, mem, ptr};

use bytemuck::Pod;
use bytes::Bytes;

use super::copy::copy;
use super::pool::Lease;
use super::racy::Cells;
use super::region::Access;
use super::{Buffer, Packer, Stores, uncached};

/// The bytes that an operation reads or writes: a [`Buffer`], a `Vec` of plain values, or the caller's
/// raw memory.
pub struct Memory {
    /// Unused if the memory is scattered or packed.
    start: *mut u8,
    len: usize,
    owner: Owner,
}

enum Owner {
    Caller,
    Buffer {
        lease: Lease,
        room: usize,
    },
    /// A buffer that offers all its room to a receive, and is `len` long if no message comes.
    Sink {
        lease: Lease,
        len: usize,
    },
    Region(Access),
    /// Only a [`Source`](super::Source) has it, so nothing writes it.
    Shared(Box<Bytes>),
    Scattered(Box<[Piece]>),
    /// Only a send or a receive has it, and only `read` and `write` reach its bytes.
    Packed(Box<dyn Packer>),
}

// SAFETY: each constructor's contract makes the bytes valid from any thread.
unsafe impl Send for Memory {}
// SAFETY: a shared reference offers the public nothing but the length.
unsafe impl Sync for Memory {}

/// A contiguous run of an operation's memory, for the kernel or a NIC.
///
/// It is valid until that operation completes, which the protocol holds back until the transport
/// has released it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub start: *mut u8,
    pub len: usize,
}

// SAFETY: a piece is only an address; those who follow it state their own reasons.
unsafe impl Send for Piece {}

impl Piece {
    #[inline]
    pub fn skip(self, bytes: usize) -> Piece {
        Piece {
            start: self.start.wrapping_add(bytes),
            len: self.len - bytes,
        }
    }

    #[inline]
    pub fn first(self, most: usize) -> Piece {
        Piece {
            start: self.start,
            len: self.len.min(most),
        }
    }
}

impl Memory {
    /// No bytes.
    #[inline]
    pub const fn empty() -> Memory {
        Memory {
            start: ptr::dangling_mut(),
            len: 0,
            owner: Owner::Caller,
        }
    }

    /// The caller's own memory. `start` may be null if `len` is zero.
    ///
    /// # Safety
    /// The range must be valid to read, and also to write if the operation or region fills it. The
    /// caller must not write it, nor read what is being filled, until the operation completes, its
    /// submission is rejected, or (with [`inject`](crate::Operation::inject)) its submission
    /// returns. For a region, it must stay valid until deregistration is done.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Memory {
        Memory {
            start,
            len,
            owner: Owner::Caller,
        }
    }

    /// Several ranges of the caller's memory, taken as one. The list itself is copied.
    ///
    /// # Safety
    /// As for [`Memory::from_raw`], for each range.
    pub unsafe fn from_raw_ranges(parts: impl IntoIterator<Item = (*mut u8, usize)>) -> Memory {
        let pieces = parts.into_iter().filter(|part| part.1 > 0);
        let pieces: Box<[Piece]> = pieces.map(|(start, len)| Piece { start, len }).collect();
        match *pieces {
            [] => Memory::empty(),
            [Piece { start, len }] => Memory {
                start,
                len,
                owner: Owner::Caller,
            },
            _ => Memory {
                start: ptr::null_mut(),
                len: pieces.iter().map(|piece| piece.len).sum(),
                owner: Owner::Scattered(pieces),
            },
        }
    }

    pub(super) fn shared(bytes: Bytes) -> Memory {
        let bytes = Box::new(bytes);
        Memory {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            owner: Owner::Shared(bytes),
        }
    }

    pub(crate) fn packed(len: usize, packer: Box<dyn Packer>) -> Memory {
        Memory {
            start: ptr::null_mut(),
            len,
            owner: Owner::Packed(packer),
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Part of this memory, which does not keep it alive: the holder must outlast the part.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Memory {
        self.check(offset, len);
        assert!(!self.is_packed());
        match &self.owner {
            // SAFETY: the pieces lie in this memory, which by the rule above outlasts them.
            Owner::Scattered(pieces) => unsafe {
                Memory::from_raw_ranges(
                    runs(pieces, offset, len).map(|piece| (piece.start, piece.len)),
                )
            },
            _ => Memory {
                start: self.start.wrapping_add(offset),
                len,
                owner: Owner::Caller,
            },
        }
    }

    /// A range of a region, which is contiguous, and which `access` keeps alive.
    #[inline]
    pub(super) fn part_kept_by(&self, offset: usize, len: usize, access: Access) -> Memory {
        self.check(offset, len);
        Memory {
            start: self.start.wrapping_add(offset),
            len,
            owner: Owner::Region(access),
        }
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Memory {
        mem::replace(self, Memory::empty())
    }

    /// The memory as a receive sees it: a buffer offers all its room.
    #[inline(always)]
    pub(crate) fn into_sink(self) -> Memory {
        let (len, owner) = match self.owner {
            Owner::Buffer { lease, room } => (
                room,
                Owner::Sink {
                    lease,
                    len: self.len,
                },
            ),
            other => (self.len, other),
        };
        Memory {
            start: self.start,
            len,
            owner,
        }
    }

    /// Does what a receive of `message` would, if it fits. Returns whether it does.
    #[inline(always)]
    pub(crate) fn receive(&mut self, message: &[u8]) -> bool {
        match self.owner {
            Owner::Buffer { room, .. } if message.len() <= room => self.len = message.len(),
            _ if message.len() > self.len => return false,
            _ => {}
        }
        self.write(0, message);
        true
    }

    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        let len = self.len_as_given();
        self.into_filled_buffer(len)
    }

    /// Its length before it became a sink.
    #[inline(always)]
    pub(crate) fn len_as_given(&self) -> usize {
        match self.owner {
            Owner::Sink { len, .. } => len,
            _ => self.len,
        }
    }

    #[inline(always)]
    fn into_filled_buffer(self, received: usize) -> Option<Buffer> {
        match self.owner {
            Owner::Buffer { lease, room } => Some(Buffer {
                start: self.start,
                len: self.len,
                room,
                lease,
            }),
            Owner::Sink { lease, .. } => Some(Buffer {
                start: self.start,
                // The caller is safe code, so its length is not trusted.
                len: received.min(self.len),
                room: self.len,
                lease,
            }),
            Owner::Caller => None,
            Owner::Region(access) => drop_rarely(access),
            Owner::Shared(bytes) => drop_rarely(bytes),
            Owner::Scattered(pieces) => drop_rarely(pieces),
            Owner::Packed(packer) => drop_rarely(packer),
        }
    }

    /// As [`Memory::take`], for a slot that is about to be overwritten: only the owner is reset.
    /// The buffer of a receive is cut to what it has `received`.
    #[inline(always)]
    pub(crate) fn take_buffer(&mut self, received: usize) -> Option<Buffer> {
        let (start, len) = (self.start, mem::take(&mut self.len));
        if let Owner::Buffer { .. } | Owner::Sink { .. } = self.owner {
            let owner = mem::replace(&mut self.owner, Owner::Caller);
            return Memory { start, len, owner }.into_filled_buffer(received);
        }
        if !matches!(self.owner, Owner::Caller) {
            self.disown();
        }
        None
    }

    #[cold]
    #[inline(never)]
    fn disown(&mut self) {
        self.owner = Owner::Caller;
    }

    /// Whether this is part of a region whose atomics race with nothing.
    #[inline(always)]
    pub(super) fn is_serial(&self) -> bool {
        matches!(&self.owner, Owner::Region(access) if access.is_serial())
    }

    /// Whether this is part of a region that has since been closed.
    pub(crate) fn is_revoked(&self) -> bool {
        matches!(&self.owner, Owner::Region(access) if access.is_revoked())
    }

    /// The chunk or region that keeps its registrations. The caller's raw memory has none.
    #[cfg(feature = "verbs")]
    pub(crate) fn home(&self) -> Option<super::pins::Home<'_>> {
        match &self.owner {
            Owner::Buffer { lease, .. } | Owner::Sink { lease, .. } => lease.home(),
            Owner::Region(access) => access.home(),
            Owner::Caller | Owner::Shared(_) | Owner::Scattered(_) | Owner::Packed(_) => None,
        }
    }

    /// Lends the region that this is part of, unless it has been closed.
    #[cfg(feature = "verbs")]
    pub(crate) fn lend(&self, terms: super::loans::Terms) -> Option<super::loans::Loan> {
        match &self.owner {
            Owner::Region(access) => access.lend(terms),
            _ => None,
        }
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn is_in_region(&self) -> bool {
        matches!(self.owner, Owner::Region(_))
    }

    /// Whether it stays valid only by the caller's promise.
    pub(crate) fn is_raw(&self) -> bool {
        matches!(
            self.owner,
            Owner::Caller | Owner::Scattered(_) | Owner::Packed(_)
        )
    }

    /// Whether it is one range of the caller's, and so has nothing to hand back or to drop.
    #[inline(always)]
    pub(crate) fn is_callers(&self) -> bool {
        matches!(self.owner, Owner::Caller)
    }

    /// Whether its bytes have no address that the kernel, a NIC or a peer could be given.
    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.owner, Owner::Packed(_))
    }

    /// Whether forgetting this value keeps its bytes valid for ever.
    pub(crate) fn can_be_leaked(&self) -> bool {
        match &self.owner {
            Owner::Region(access) => access.can_be_leaked(),
            _ => !self.is_raw() || self.len == 0,
        }
    }

    /// All of it, unless it is scattered or packed.
    #[inline]
    pub(crate) fn contiguous(&self) -> Option<Piece> {
        (!matches!(self.owner, Owner::Scattered(_) | Owner::Packed(_))).then_some(Piece {
            start: self.start,
            len: self.len,
        })
    }

    /// The longest contiguous run from `offset`.
    pub(crate) fn piece(&self, offset: usize) -> Piece {
        self.check(offset, 0);
        assert!(!self.is_packed());
        match &self.owner {
            Owner::Scattered(pieces) => runs(pieces, offset, usize::MAX)
                .next()
                .unwrap_or(pieces[0].first(0)),
            _ => Piece {
                start: self.start,
                len: self.len,
            }
            .skip(offset),
        }
    }

    #[inline(always)]
    fn check(&self, offset: usize, len: usize) {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "a range outside the memory"
        );
    }

    /// Copies out from `offset`.
    #[inline(always)]
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
        self.check(offset, into.len());
        match &self.owner {
            Owner::Scattered(pieces) => gather(pieces, offset, into),
            Owner::Packed(packer) => pack(&**packer, offset, into),
            // SAFETY: the range was checked.
            Owner::Region(access) => unsafe {
                read_region(access.cells(), self.start.wrapping_add(offset), into)
            },
            // SAFETY: the range was checked, and `into` is borrowed apart from it.
            _ => unsafe {
                copy(
                    self.start.wrapping_add(offset),
                    into.as_mut_ptr(),
                    into.len(),
                )
            },
        }
    }

    /// As `read`, with such `stores` where it can.
    #[inline(always)]
    pub(crate) fn read_for_peer(&self, offset: usize, into: &mut [u8], stores: Stores) {
        if stores == Stores::Uncached && matches!(self.owner, Owner::Caller | Owner::Buffer { .. })
        {
            self.check(offset, into.len());
            // SAFETY: the range was checked, and `into` is borrowed apart from it.
            unsafe { uncached::copy(self.start.wrapping_add(offset), into) }
        } else {
            self.read(offset, into);
        }
    }

    /// Copies in at `offset`.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.check(offset, bytes.len());
        if let Owner::Caller | Owner::Buffer { .. } | Owner::Sink { .. } = self.owner {
            // SAFETY: the range was checked, and only memory given to be filled is written.
            return unsafe { copy(bytes.as_ptr(), self.start.wrapping_add(offset), bytes.len()) };
        }
        match &self.owner {
            Owner::Scattered(pieces) => scatter(pieces, offset, bytes),
            Owner::Packed(packer) => unpack(&**packer, offset, bytes),
            // SAFETY: the range was checked.
            _ => unsafe { write_region(self.cells(), self.start.wrapping_add(offset), bytes) },
        }
    }

    /// Calls `visit` with each contiguous run, and its offset.
    #[inline(always)]
    pub(super) fn for_each_piece(&self, mut visit: impl FnMut(usize, Piece)) {
        let (start, len) = (self.start, self.len);
        match &self.owner {
            Owner::Scattered(pieces) => {
                std::hint::cold_path();
                pieces.iter().fold(0, |offset, &piece| {
                    visit(offset, piece);
                    offset + piece.len
                });
            }
            _ => visit(0, Piece { start, len }),
        }
    }

    /// The cells of its region, or else its own.
    #[inline(always)]
    pub(super) fn cells(&self) -> Cells {
        match &self.owner {
            Owner::Region(access) => access.cells(),
            _ => Cells(self.whole()),
        }
    }

    /// All of it, for a caller that knows it to be contiguous.
    #[inline(always)]
    pub(super) fn whole(&self) -> Piece {
        debug_assert!(self.contiguous().is_some());
        Piece {
            start: self.start,
            len: self.len,
        }
    }

    /// The memory as one atomic word, if it is one aligned word.
    pub(crate) fn as_atomic(&self) -> Option<&AtomicU64> {
        let word = self
            .contiguous()
            .filter(|all| all.len == 8)?
            .start
            .cast::<u64>();
        // SAFETY: the word is aligned, and valid for as long as `self` is borrowed.
        word.is_aligned()
            .then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

/// Keeps a rare drop out of the short paths, without taking their memory's address.
#[inline(always)]
fn drop_rarely<T>(owner: T) -> Option<Buffer> {
    std::hint::cold_path();
    drop(owner);
    None
}

/// The parts of `pieces` that make up `len` bytes from `offset`.
fn runs(pieces: &[Piece], mut offset: usize, mut len: usize) -> impl Iterator<Item = Piece> {
    let cut = move |piece: &Piece| {
        let skipped = offset.min(piece.len);
        let run = piece.skip(skipped).first(len);
        (offset, len) = (offset - skipped, len - run.len);
        run
    };
    pieces.iter().map(cut).filter(|run| run.len > 0)
}

/// # Safety
/// `from` must be valid to read for as many bytes.
#[cold]
unsafe fn read_region(cells: Cells, from: *mut u8, into: &mut [u8]) {
    // SAFETY: the contract is the same.
    unsafe { cells.load(from, into.as_mut_ptr(), into.len()) }
}

/// # Safety
/// `to` must be valid to write for as many bytes.
#[cold]
unsafe fn write_region(cells: Cells, to: *mut u8, bytes: &[u8]) {
    // SAFETY: the contract is the same.
    unsafe {
        match bytes.len() {
            8 if to.addr().is_multiple_of(8) => cells.store(bytes.as_ptr(), to, 8),
            _ => write_cells(cells, to, bytes),
        }
    }
}

/// Apart, so that a single word does not pay for saving its registers.
///
/// # Safety
/// As for [`write_region`].
#[inline(never)]
unsafe fn write_cells(cells: Cells, to: *mut u8, bytes: &[u8]) {
    // SAFETY: the contract is the same.
    unsafe { cells.store(bytes.as_ptr(), to, bytes.len()) }
}

#[cold]
fn pack(packer: &dyn Packer, offset: usize, into: &mut [u8]) {
    packer.pack(offset, into);
}

#[cold]
fn unpack(packer: &dyn Packer, offset: usize, bytes: &[u8]) {
    packer.unpack(offset, bytes);
}

#[cold]
fn gather(pieces: &[Piece], offset: usize, mut into: &mut [u8]) {
    for piece in runs(pieces, offset, into.len()) {
        let (run, rest) = into.split_at_mut(piece.len);
        // SAFETY: the piece lies in a scattered memory, and `run` is as long.
        unsafe { copy(piece.start, run.as_mut_ptr(), piece.len) };
        into = rest;
    }
}

#[cold]
fn scatter(pieces: &[Piece], offset: usize, mut bytes: &[u8]) {
    for piece in runs(pieces, offset, bytes.len()) {
        let (run, rest) = bytes.split_at(piece.len);
        // SAFETY: the piece lies in a scattered memory, and `run` is as long.
        unsafe { copy(run.as_ptr(), piece.start, piece.len) };
        bytes = rest;
    }
}

impl From<Buffer> for Memory {
    #[inline]
    fn from(
        Buffer {
            start,
            len,
            room,
            lease,
        }: Buffer,
    ) -> Memory {
        Memory {
            start,
            len,
            owner: Owner::Buffer { lease, room },
        }
    }
}

/// The completion has it as a [`Buffer`], and [`Completion::into_vec`](crate::Completion::into_vec)
/// gives it back.
impl<T: Pod + Send> From<Vec<T>> for Memory {
    fn from(vector: Vec<T>) -> Memory {
        Buffer::from(vector).into()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len)
    }
}
