//! The copy that every payload takes.

use std::ptr;

/// `memcpy`, without the call for the sizes at which the call would cost more than the copy.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every access lies in the first `len` bytes, for which the caller vouches.
    unsafe {
        if (8..=16).contains(&len) {
            let (head, tail) = (
                from.cast::<u64>().read_unaligned(),
                from.add(len - 8).cast::<u64>().read_unaligned(),
            );
            to.cast::<u64>().write_unaligned(head);
            to.add(len - 8).cast::<u64>().write_unaligned(tail);
        } else if len > SHORT_COPY
            && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
        {
            copy_in_steps(from, to, len);
        } else if len != 0 {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}

/// [`copy`] for slices, which must have one length.
#[inline(always)]
pub(crate) fn copy_slice(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: both have that length, and a mutable slice overlaps no other.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), to.len()) }
}

/// Past this length `memcpy` uses `rep movsb`, which on Zen 3 is twenty times slower to a place
/// that lies 1 to 31 bytes further into its page. A header puts a payload just there.
pub(crate) const SHORT_COPY: usize = 2048;

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[cold]
unsafe fn copy_in_steps(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(SHORT_COPY) {
        // SAFETY: the step lies in the first `len` bytes.
        unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), SHORT_COPY.min(len - at)) };
    }
}
