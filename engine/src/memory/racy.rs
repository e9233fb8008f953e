//! Copies to and from a region, which other threads, processes and NICs may touch meanwhile.
//!
//! Each byte is stored exactly once, and each aligned word of 2, 4 or 8 bytes whole. `memcpy`
//! promises neither: it stores some bytes twice, and so can raise a flag that was just taken.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// Calls `step` with the offset and width of each aligned unit in a range.
#[inline(always)]
fn units(start: usize, len: usize, mut step: impl FnMut(usize, usize)) {
    let mut at = 0;
    while at < len {
        let aligned = |width: usize| (start + at).is_multiple_of(width) && len - at >= width;
        if aligned(8) {
            let words = (len - at) / 8;
            (0..words).for_each(|word| step(at + 8 * word, 8));
            at += 8 * words;
        } else {
            let width = [4, 2].into_iter().find(|&it| aligned(it)).unwrap_or(1);
            step(at, width);
            at += width;
        }
    }
}

/// # Safety
/// `from` must be valid to read and `region` to write, for `len` bytes.
#[inline(always)]
pub(super) unsafe fn store(from: *const u8, region: *mut u8, len: usize) {
    units(region.addr(), len, |at, width| {
        // SAFETY: the unit lies in both ranges, and is aligned in the region.
        unsafe {
            let (from, to) = (from.add(at), region.add(at));
            match width {
                8 => AtomicU64::from_ptr(to.cast())
                    .store(from.cast::<u64>().read_unaligned(), Relaxed),
                4 => AtomicU32::from_ptr(to.cast())
                    .store(from.cast::<u32>().read_unaligned(), Relaxed),
                2 => AtomicU16::from_ptr(to.cast())
                    .store(from.cast::<u16>().read_unaligned(), Relaxed),
                _ => AtomicU8::from_ptr(to).store(*from, Relaxed),
            }
        }
    });
}

/// # Safety
/// `region` must be valid to read and `to` to write, for `len` bytes.
#[inline(always)]
pub(super) unsafe fn load(region: *mut u8, to: *mut u8, len: usize) {
    units(region.addr(), len, |at, width| {
        // SAFETY: the unit lies in both ranges, and is aligned in the region.
        unsafe {
            let (from, to) = (region.add(at), to.add(at));
            match width {
                8 => (to.cast::<u64>())
                    .write_unaligned(AtomicU64::from_ptr(from.cast()).load(Relaxed)),
                4 => (to.cast::<u32>())
                    .write_unaligned(AtomicU32::from_ptr(from.cast()).load(Relaxed)),
                2 => (to.cast::<u16>())
                    .write_unaligned(AtomicU16::from_ptr(from.cast()).load(Relaxed)),
                _ => *to = AtomicU8::from_ptr(from).load(Relaxed),
            }
        }
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn units_are_aligned_as_wide_as_can_be_and_cover_the_range_once() {
        for (start, len) in (8..24).flat_map(|start| (0..40).map(move |len| (start, len))) {
            let mut next = 0;
            super::units(start, len, |at, width| {
                let fits = |width: &usize| (start + at) % width == 0 && at + width <= len;
                assert_eq!(
                    (at, Some(width)),
                    (next, [8, 4, 2, 1].into_iter().find(fits))
                );
                next += width;
            });
            assert_eq!(next, len);
        }
    }
}
