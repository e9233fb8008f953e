//! Access to a region, which other threads, processes and NICs may touch meanwhile.
//!
//! Atomics that race must have the same place and size. So a region is cut into fixed cells, which
//! are aligned words but for narrower ones at its ends, and every access takes a whole cell.
//!
//! Each byte is stored exactly once, and each aligned word of 2, 4 or 8 bytes whole. `memcpy`
//! promises neither: it stores some bytes twice, and so can raise a flag that was just taken.

use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::Piece;

/// The bounds of a whole region, which decide its cells.
#[derive(Clone, Copy)]
pub(super) struct Cells(pub Piece);

/// Some bytes of one cell.
struct Field {
    cell: *mut u8,
    width: usize,
    skipped: usize,
    len: usize,
}

impl Cells {
    /// The first of `len` bytes at `place` that share a cell: the widest aligned one in the region.
    #[inline(always)]
    fn field(self, place: *mut u8, len: usize) -> Field {
        let before = place.addr() - self.0.start.addr();
        let fits = |&width: &usize| {
            let skipped = place.addr() % width;
            skipped <= before && width - skipped <= self.0.len - before
        };
        let width = [8, 4, 2].into_iter().find(fits).unwrap_or(1);
        let skipped = place.addr() % width;
        Field {
            cell: place.wrapping_sub(skipped),
            width,
            skipped,
            len: len.min(width - skipped),
        }
    }

    /// # Safety
    /// `from` must be valid to read for `len` bytes. The region must be valid to write, and hold as
    /// many at `place`.
    #[inline(always)]
    pub unsafe fn store(self, from: *const u8, place: *mut u8, len: usize) {
        // SAFETY: each part lies in both ranges, and each word is aligned in the region.
        unsafe {
            let (head, tail) = ends(place, len);
            if head > 0 {
                self.store_fields(from, place, head);
            }
            for word in 0..(tail - head) / 8 {
                let at = head + 8 * word;
                let bits = from.add(at).cast::<u64>().read_unaligned();
                AtomicU64::from_ptr(place.wrapping_add(at).cast()).store(bits, Relaxed);
            }
            if tail < len {
                self.store_fields(from.add(tail), place.wrapping_add(tail), len - tail);
            }
        }
    }

    /// # Safety
    /// `to` must be valid to write for `len` bytes. The region must be valid to read, and hold as
    /// many at `place`.
    #[inline(always)]
    pub unsafe fn load(self, place: *mut u8, to: *mut u8, len: usize) {
        // SAFETY: each part lies in both ranges, and each word is aligned in the region.
        unsafe {
            let (head, tail) = ends(place, len);
            if head > 0 {
                self.load_fields(place, to, head);
            }
            for word in 0..(tail - head) / 8 {
                let at = head + 8 * word;
                let bits = AtomicU64::from_ptr(place.wrapping_add(at).cast()).load(Relaxed);
                to.add(at).cast::<u64>().write_unaligned(bits);
            }
            if tail < len {
                self.load_fields(place.wrapping_add(tail), to.add(tail), len - tail);
            }
        }
    }

    /// # Safety
    /// As for [`Cells::store`].
    #[inline(never)]
    unsafe fn store_fields(self, from: *const u8, place: *mut u8, len: usize) {
        let mut at = 0;
        while at < len {
            let field = self.field(place.wrapping_add(at), len - at);
            // SAFETY: the field's bytes lie in both ranges, and its cell in the region.
            unsafe {
                let bytes = (at..at + field.len).rev().map(|at| *from.add(at));
                let bits = bytes.fold(0, |bits, byte| bits << 8 | u64::from(byte));
                field.update(Relaxed, |_| Some(bits));
            }
            at += field.len;
        }
    }

    /// # Safety
    /// As for [`Cells::load`].
    #[inline(never)]
    unsafe fn load_fields(self, place: *mut u8, to: *mut u8, len: usize) {
        let mut at = 0;
        while at < len {
            let field = self.field(place.wrapping_add(at), len - at);
            // SAFETY: the field's bytes lie in both ranges, and its cell in the region.
            unsafe {
                let bits = field.update(Relaxed, |_| None);
                (0..field.len).for_each(|byte| *to.add(at + byte) = (bits >> (8 * byte)) as u8);
            }
            at += field.len;
        }
    }

    /// Changes one element atomically, unless `change` says `None`, and returns its old bits.
    ///
    /// # Safety
    /// The region must be valid, and hold `size` bytes at `place`, aligned to `size`.
    pub unsafe fn update(
        self,
        place: *mut u8,
        size: usize,
        change: impl Fn(u64) -> Option<u64>,
    ) -> u64 {
        // SAFETY: an aligned element lies in one cell of the region.
        unsafe { self.field(place, size).update(Ordering::SeqCst, change) }
    }
}

/// The offsets at which the aligned words of a range start and end.
#[inline(always)]
fn ends(place: *mut u8, len: usize) -> (usize, usize) {
    let head = (place.addr().wrapping_neg() % 8).min(len);
    (head, len - (len - head) % 8)
}

impl Field {
    /// As [`Cells::update`]. The cell's other bytes keep whatever they hold at that moment.
    ///
    /// # Safety
    /// The cell must be valid to read, and to write unless `change` says `None`.
    #[inline(always)]
    unsafe fn update(&self, order: Ordering, change: impl Fn(u64) -> Option<u64>) -> u64 {
        let (shift, mask) = (8 * self.skipped, u64::MAX >> (64 - 8 * self.len));
        let step = |cell: u64| {
            change(cell >> shift & mask).map(|new| cell & !(mask << shift) | (new & mask) << shift)
        };
        macro_rules! through {
            ($atomic:ty, $bits:ty) => {{
                // SAFETY: the caller vouches for the cell, which is aligned to this size.
                let cell = unsafe { <$atomic>::from_ptr(self.cell.cast()) };
                let step =
                    |old| step(<$bits>::from_le(old).into()).map(|new| (new as $bits).to_le());
                let (Ok(old) | Err(old)) = cell.fetch_update(order, order, step);
                u64::from(<$bits>::from_le(old))
            }};
        }
        let old = match self.width {
            8 => through!(AtomicU64, u64),
            4 => through!(AtomicU32, u32),
            2 => through!(AtomicU16, u16),
            _ => through!(AtomicU8, u8),
        };
        old >> shift & mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AtomicOp, Domain, Element, Memory, Rights};

    #[test]
    fn a_byte_has_one_cell_which_lies_in_the_region_and_holds_aligned_elements_whole() {
        for (start, len) in (8..16).flat_map(|start| (1..26).map(move |len| (start, len))) {
            let place = std::ptr::without_provenance_mut;
            let cells = Cells(Piece {
                start: place(start),
                len,
            });
            let cell_of = |at| {
                let field = cells.field(place(at), 1);
                field.cell.addr()..field.cell.addr() + field.width
            };
            for at in start..start + len {
                let cell = cell_of(at);
                assert!(start <= cell.start && cell.end <= start + len);
                assert!(cell.start % cell.len() == 0 && cell.contains(&at));
                assert!(cell.clone().all(|other| cell_of(other) == cell));
                for size in [2, 4, 8] {
                    assert!(at % size != 0 || at + size > start + len || at + size <= cell.end);
                }
            }
        }
    }

    /// Under Miri this also shows that no two accesses of different sizes race.
    #[test]
    fn accesses_of_every_size_share_a_word() {
        const ROUNDS: u16 = if cfg!(miri) { 10 } else { 50_000 };
        let (domain, mut words) = (Domain::new(), [0u64; 3]);
        // SAFETY: the words outlast the region.
        let memory = unsafe { Memory::from_raw(words.as_mut_ptr().cast::<u8>().add(1), 22) };
        let region = domain.register_with_key(memory, Rights::WRITE, 1).unwrap();
        std::thread::scope(|scope| {
            for (offset, len) in [(0, 2), (2, 6), (8, 1), (13, 9)] {
                let region = &region;
                scope.spawn(move || {
                    for round in 0..ROUNDS {
                        let (written, mut all) = (&[round as u8; 9][..len], [0; 22]);
                        region.write(offset, written).unwrap();
                        region.read(0, &mut all).unwrap();
                        assert_eq!(&all[offset..][..len], written);
                    }
                });
            }
            let mut element = domain.regions.enter(1, 9, 2, Rights::WRITE).unwrap();
            for _ in 0..ROUNDS {
                element
                    .apply(0, (AtomicOp::Sum, Element::U16), &[1, 0], None)
                    .unwrap();
                region
                    .with_atomic(7, |word| word.fetch_or(0, Relaxed))
                    .unwrap();
            }
        });
        let mut sum = [0; 2];
        region.read(9, &mut sum).unwrap();
        assert_eq!(u16::from_le_bytes(sum), ROUNDS);
    }
}
