//! Where buffers come from, and go back to.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use memmap2::{Advice, MmapMut, MmapRaw};

use super::adopted::Adopted;
use super::{Buffer, Piece, lock};
use crate::Error;
use crate::types::errno;

const SMALLEST: usize = 64;
/// Buffers up to this size share mappings and are recycled; a larger one has its own mapping.
pub(super) const LARGEST: usize = 2 << 20;
pub(super) const CLASSES: usize = class_of(LARGEST) + 1;
const HUGE_PAGE: usize = 2 << 20;

#[inline]
pub(super) const fn class_of(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / SMALLEST).leading_zeros()) as usize
}

/// A source of [`Buffer`]s. Clones are the same pool.
///
/// A dropped buffer goes back to its pool, which keeps the memory until it is dropped itself. One of
/// more than 2 MiB is unmapped instead, so reuse those.
/// Pages lie on the NUMA node of the thread that first writes them, but those of a
/// [poller's pool](crate::Port::pool) lie on the poller's.
#[derive(Clone, Debug, Default)]
pub struct Pool(Arc<Shelves>);

#[derive(Debug, Default)]
struct Shelves {
    classes: [Mutex<Vec<Arc<Slot>>>; CLASSES],
    node: Option<usize>,
    /// Whether buffers that would share a huge page get small ones instead.
    small_pages: bool,
}

/// One mapping, cut into slots of one size, or a vector that is one slot.
#[derive(Debug)]
pub(super) struct Chunk {
    #[cfg(feature = "verbs")]
    pins: super::Pins,
    storage: Storage,
    home: Weak<Shelves>,
}

#[derive(Debug)]
enum Storage {
    Mapped(MmapRaw),
    Adopted(Adopted),
}

#[derive(Debug)]
struct Slot {
    chunk: Arc<Chunk>,
    offset: usize,
    len: usize,
    /// How many buffers are pieces of it.
    pieces: AtomicUsize,
    /// Whether a buffer has had it. Until then it holds zeros, and its pages lie on no node.
    used: AtomicBool,
    /// The pool's own slot, if this is a piece that was split from one.
    whole: Option<Arc<Slot>>,
}

/// One buffer's share in a slot. The last one to go returns the slot to its pool.
#[derive(Debug)]
pub(super) struct Lease(ManuallyDrop<Arc<Slot>>);

impl Lease {
    /// The only share in a vector, which belongs to no pool.
    pub(super) fn adopt(vector: Adopted) -> Lease {
        let chunk = Chunk::new(Storage::Adopted(vector), Weak::new());
        let slot = Slot::new(&chunk, 0, chunk.whole().len);
        slot.pieces.store(1, Ordering::Relaxed);
        Lease(ManuallyDrop::new(Arc::new(slot)))
    }

    /// Takes the vector back, if this is the only share in one of that type and starts where it does.
    pub(super) fn take_vec<T: 'static>(&mut self) -> Option<Vec<T>> {
        let slot = Arc::get_mut(&mut self.0).filter(|slot| slot.offset == 0)?;
        match &mut Arc::get_mut(&mut slot.chunk)?.storage {
            Storage::Adopted(vector) => vector.take(),
            Storage::Mapped(_) => None,
        }
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.0.chunk.whole().start.wrapping_add(self.0.offset)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    /// A user's vector has none, since it gets a new chunk each time that it is given.
    #[cfg(feature = "verbs")]
    pub(super) fn home(&self) -> Option<super::pins::Home<'_>> {
        use spinwire_rdma::Access;
        matches!(self.0.chunk.storage, Storage::Mapped(_)).then(|| super::pins::Home {
            pins: &self.0.chunk.pins,
            whole: self.0.chunk.whole(),
            // Peers write only to regions, which have registrations of their own.
            access: Access::LOCAL_WRITE | Access::REMOTE_READ,
        })
    }

    /// A further share, of a range of this one.
    pub(super) fn piece(&self, range: Range<usize>) -> Lease {
        self.0.whole().pieces.fetch_add(1, Ordering::Relaxed);
        Lease(ManuallyDrop::new(Arc::new(Slot {
            whole: Some(self.0.whole().clone()),
            ..Slot::new(&self.0.chunk, self.0.offset + range.start, range.len())
        })))
    }
}

impl Drop for Lease {
    /// A call that took the lease's address would keep every operation and completion that can hold
    /// one out of registers, which halves the message rate.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.release();
    }
}

impl Pool {
    /// An empty pool.
    pub fn new() -> Pool {
        Pool::default()
    }

    /// An empty pool whose pages lie on this NUMA node while it has room, whoever writes them.
    pub(crate) fn on_node(node: usize) -> Pool {
        Pool(Arc::new(Shelves {
            node: Some(node),
            ..Shelves::default()
        }))
    }

    /// An empty pool for buffers that are first written on the data path. A new huge page stops its
    /// writer for 0.1 ms, and for 7 ms in a virtual machine whose host has yet to back it.
    pub(super) fn with_small_pages() -> Pool {
        Pool(Arc::new(Shelves {
            small_pages: true,
            ..Shelves::default()
        }))
    }

    /// A buffer of `len` zeros, aligned to 64. Clearing takes time, which a loop saves by reusing
    /// the buffers that completions return.
    pub fn take(&self, len: usize) -> Result<Buffer, Error> {
        let mut buffer = self.take_uncleared(len)?;
        if buffer.lease.0.used.load(Ordering::Relaxed) {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// For a caller that overwrites every byte before anyone sees it.
    pub(crate) fn take_uncleared(&self, len: usize) -> Result<Buffer, Error> {
        let slot = if len > LARGEST {
            Arc::new(Slot::new(
                &Chunk::map(len, self.0.node, Weak::new())?,
                0,
                len,
            ))
        } else {
            self.take_slot(class_of(len))?
        };
        slot.pieces.store(1, Ordering::Relaxed);
        Ok(Buffer::new(Lease(ManuallyDrop::new(slot)), len))
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer, Error> {
        let mut buffer = self.take_uncleared(bytes.len())?;
        super::copy_slice(bytes, &mut buffer);
        Ok(buffer)
    }

    fn take_slot(&self, class: usize) -> Result<Arc<Slot>, Error> {
        let mut shelf = lock(&self.0.classes[class]);
        if let Some(slot) = shelf.pop() {
            return Ok(slot);
        }
        let size = SMALLEST << class;
        let longest = HUGE_PAGE >> u32::from(self.0.small_pages);
        let len = (size * 16).clamp(16 << 10, longest).max(size);
        let chunk = Chunk::map(len, self.0.node, Arc::downgrade(&self.0))?;
        shelf.extend(
            (1..len / size)
                .rev()
                .map(|index| Arc::new(Slot::new(&chunk, index * size, size))),
        );
        Ok(Arc::new(Slot::new(&chunk, 0, size)))
    }
}

impl Chunk {
    fn map(len: usize, node: Option<usize>, home: Weak<Shelves>) -> Result<Arc<Chunk>, Error> {
        let map = MmapMut::map_anon(len).map_err(|error| Error::System(errno(&error)))?;
        if len >= HUGE_PAGE {
            // Huge pages only make copies and registration faster, so a refusal is no error.
            let _ = map.advise(Advice::HugePage);
        }
        if let Some(node) = node {
            // The same goes for placement, which containers often forbid.
            let _ = super::numa::prefer(&map, node);
        }
        Ok(Chunk::new(Storage::Mapped(map.into()), home))
    }

    fn new(storage: Storage, home: Weak<Shelves>) -> Arc<Chunk> {
        Arc::new(Chunk {
            #[cfg(feature = "verbs")]
            pins: super::Pins::default(),
            storage,
            home,
        })
    }

    fn whole(&self) -> Piece {
        match &self.storage {
            Storage::Mapped(map) => Piece {
                start: map.as_mut_ptr(),
                len: map.len(),
            },
            Storage::Adopted(vector) => vector.bytes(),
        }
    }
}

impl Slot {
    fn whole(self: &Arc<Slot>) -> &Arc<Slot> {
        self.whole.as_ref().unwrap_or(self)
    }

    #[inline(never)]
    fn release(self: Arc<Slot>) {
        let slot = self.whole();
        if slot.pieces.fetch_sub(1, Ordering::AcqRel) == 1
            && let Some(home) = slot.chunk.home.upgrade()
        {
            slot.used.store(true, Ordering::Relaxed);
            lock(&home.classes[class_of(slot.len)]).push(slot.clone());
        }
    }

    fn new(chunk: &Arc<Chunk>, offset: usize, len: usize) -> Slot {
        Slot {
            chunk: chunk.clone(),
            offset,
            len,
            pieces: AtomicUsize::new(0),
            used: AtomicBool::new(false),
            whole: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_returns_only_when_its_last_piece_is_dropped() {
        let pool = Pool::new();
        let mut head = pool.take(100).unwrap();
        let start = head.as_ptr();
        let tail = head.split_off(40);
        assert_eq!((head.len(), head.capacity(), tail.len()), (40, 40, 60));
        drop(head);
        let other = pool.take(100).unwrap();
        assert_ne!(other.as_ptr(), start);
        drop(tail);
        assert_eq!(pool.take(100).unwrap().as_ptr(), start);
    }

    #[test]
    fn a_buffer_shows_nothing_of_an_earlier_owner() {
        let pool = Pool::new();
        for size in [SMALLEST, 4096, LARGEST] {
            let start = pool.copy_of(&vec![7; size]).unwrap().as_ptr();
            let mut head = pool.take(size / 2 + 1).unwrap();
            assert_eq!(head.as_ptr(), start);
            let mut tail = head.split_off(3);
            tail.set_len(tail.capacity());
            assert_eq!([&head[..], &tail[..]].concat(), vec![0; size]);
        }
    }

    #[test]
    fn every_size_fits_its_class() {
        for len in [0, 1, 64, 65, 128, 129, LARGEST - 1, LARGEST, LARGEST + 1] {
            let buffer = Pool::new().take(len).unwrap();
            assert!(buffer.len() == len && buffer.capacity() <= (2 * len).max(SMALLEST));
        }
        assert!(matches!(
            Pool::new().take(usize::MAX),
            Err(Error::System(_))
        ));
    }
}
