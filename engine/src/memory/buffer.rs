//! Owned bytes that can be moved into an operation.

use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use bytemuck::Pod;

use super::adopted::Adopted;
use super::pool::Lease;
use crate::Error;

/// Bytes from a [`Pool`](crate::Pool) or from a `Vec` of plain values, used as a slice.
///
/// An operation takes the buffer and its completion gives it back, so safe code can neither free
/// nor touch memory in flight. It never shows what an earlier owner left in its memory.
///
/// A send sends `len()` bytes. A receive takes up to [`room()`](Buffer::room), and hands the buffer
/// back cut to the message. So it can be sent on as it is, or posted again with the same room.
pub struct Buffer {
    /// The start of the lease's slot, which no other buffer overlaps.
    pub(super) start: *mut u8,
    pub(super) len: usize,
    /// At least `len`, and at most the slot's length.
    pub(super) room: usize,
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
            room: len,
            lease,
        }
    }

    /// The most that [`Buffer::set_len`] accepts.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.lease.len()
    }

    /// The most that a receive takes: the length that the buffer was made with, or last set to.
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Shortens the buffer, or lengthens it with zeros. Its room becomes the same.
    ///
    /// # Panics
    /// If `len` is above the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity(),
            "a length of {len} is above the buffer's capacity"
        );
        let kept = self.len.min(len);
        (self.len, self.room) = (len, len);
        self[kept..].fill(0);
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
            room: self.room - at,
            lease: self.lease.piece(at..self.capacity()),
        };
        (self.len, self.room, self.lease) = (at, at, self.lease.piece(0..at));
        tail
    }

    /// The bytes as values. A buffer that was made from a `Vec<T>` gives that vector back with no
    /// copy, cut to its own length. Any other is copied.
    ///
    /// It fails with [`Error::PartialValue`] unless the bytes are a whole number of values.
    pub fn into_vec<T: Pod>(mut self) -> Result<Vec<T>, Error> {
        let count = values_in::<T>(self.len)?;
        if let Some(mut vector) = self.lease.take_vec() {
            vector.truncate(count);
            return Ok(vector);
        }
        let mut copy = vec![T::zeroed(); count];
        super::copy_slice(&self, bytemuck::cast_slice_mut(&mut copy));
        Ok(copy)
    }
}

/// How many values `len` bytes are.
fn values_in<T>(len: usize) -> Result<usize, Error> {
    match len.is_multiple_of(size_of::<T>()) {
        true => Ok(len.checked_div(size_of::<T>()).unwrap_or(0)),
        false => Err(Error::PartialValue),
    }
}

/// Takes the vector's memory over, with no copy. A receive has room for as many values as it holds.
impl<T: Pod + Send> From<Vec<T>> for Buffer {
    fn from(vector: Vec<T>) -> Buffer {
        let lease = Lease::adopt(Adopted::new(vector));
        let len = lease.len();
        Buffer::new(lease, len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the lease keeps the range alive, and its bytes are initialised.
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
