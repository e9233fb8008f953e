//! Where buffers come from, and go back to.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use memmap2::{Advice, MmapMut, MmapRaw};

use super::{Buffer, lock};
use crate::Error;
use crate::api::errno;

const SMALLEST: usize = 64;
/// Buffers up to this size share mappings and are recycled; a larger one has its own mapping.
const LARGEST: usize = 2 << 20;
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

/// One mapping, cut into slots of one size.
#[derive(Debug)]
pub(super) struct Chunk {
    #[cfg(feature = "verbs")]
    pins: super::Pins,
    map: MmapRaw,
    home: Weak<Shelves>,
}

#[derive(Debug)]
struct Slot {
    chunk: Arc<Chunk>,
    offset: usize,
    len: usize,
    /// How many buffers are pieces of it.
    pieces: AtomicUsize,
}

/// One buffer's share in a slot. The last one to go returns the slot to its pool.
#[derive(Debug)]
pub(super) struct Lease(Arc<Slot>);

impl Lease {
    pub(super) fn start(&self) -> *mut u8 {
        self.0.chunk.map.as_mut_ptr().wrapping_add(self.0.offset)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    #[cfg(feature = "verbs")]
    pub(super) fn home(&self) -> super::pins::Home<'_> {
        use spinwire_rdma::Access;
        let Chunk { pins, map, .. } = &*self.0.chunk;
        super::pins::Home {
            pins,
            whole: super::Piece {
                start: map.as_mut_ptr(),
                len: map.len(),
            },
            // Peers write only to regions, which have registrations of their own.
            access: Access::LOCAL_WRITE | Access::REMOTE_READ,
        }
    }

    pub(super) fn share(&self) -> Lease {
        self.0.pieces.fetch_add(1, Ordering::Relaxed);
        Lease(self.0.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.0.pieces.fetch_sub(1, Ordering::AcqRel) == 1
            && let Some(home) = self.0.chunk.home.upgrade()
        {
            lock(&home.classes[class_of(self.0.len)]).push(self.0.clone());
        }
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

    /// A buffer of `len` bytes, aligned to 64. It holds zeros, or what its last user left.
    pub fn take(&self, len: usize) -> Result<Buffer, Error> {
        let slot = if len > LARGEST {
            Slot::new(&Chunk::map(len, self.0.node, Weak::new())?, 0, len)
        } else {
            self.take_slot(class_of(len))?
        };
        slot.pieces.store(1, Ordering::Relaxed);
        Ok(Buffer::new(Lease(slot), len))
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer, Error> {
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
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
                .map(|index| Slot::new(&chunk, index * size, size)),
        );
        Ok(Slot::new(&chunk, 0, size))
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
        Ok(Arc::new(Chunk {
            #[cfg(feature = "verbs")]
            pins: super::Pins::default(),
            map: map.into(),
            home,
        }))
    }
}

impl Slot {
    fn new(chunk: &Arc<Chunk>, offset: usize, len: usize) -> Arc<Slot> {
        Arc::new(Slot {
            chunk: chunk.clone(),
            offset,
            len,
            pieces: AtomicUsize::new(0),
        })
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
