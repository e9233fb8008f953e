//! Owned bytes that can be moved into an operation.

use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use super::pool::Lease;

/// Bytes from a [`Pool`](crate::Pool), used as a slice.
///
/// An operation takes the buffer and its completion gives it back, so safe code can neither free
/// nor touch memory in flight. A send sends `len()` bytes, and a receive takes up to `len()`.
pub struct Buffer {
    /// `start..start + capacity` lies in the lease's slot, and no other buffer overlaps it.
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) capacity: usize,
    pub(super) lease: Lease,
}

// SAFETY: a buffer is the only way to its bytes, as a `Box<[u8]>` is.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(super) fn new(lease: Lease, len: usize) -> Buffer {
        assert!(len <= lease.len());
        Buffer {
            start: lease.start(),
            len,
            capacity: lease.len(),
            lease,
        }
    }

    /// The most that [`Buffer::set_len`] accepts.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Shortens or lengthens the buffer, leaving its bytes as they are.
    ///
    /// # Panics
    /// If `len` is above the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity,
            "a length of {len} is above the buffer's capacity"
        );
        self.len = len;
    }

    /// Keeps the first `at` bytes, and returns the rest as a buffer of its own, with no copy.
    ///
    /// # Panics
    /// If `at` is above the length.
    pub fn split_off(&mut self, at: usize) -> Buffer {
        assert!(at <= self.len, "a split at {at} is past the buffer's end");
        let tail = Buffer {
            start: self.start.wrapping_add(at),
            len: self.len - at,
            capacity: self.capacity - at,
            lease: self.lease.share(),
        };
        (self.len, self.capacity) = (at, at);
        tail
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the lease keeps the range mapped, and mapped bytes are initialised.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and no other buffer overlaps this one.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
