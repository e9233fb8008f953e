//! Reading and writing through a caller's pointers, any of which may be null.

use std::ffi::{c_char, c_void};

use crate::error::{Errno, Result};

/// # Safety
/// `pointer` must be null or valid for `'a`.
#[inline(always)]
pub unsafe fn required<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the contract is the same.
    unsafe { pointer.as_ref() }.ok_or(Errno::INVALID)
}

/// Writes a result for the caller.
///
/// # Safety
/// `out` must be null or writable.
pub unsafe fn put<T>(out: *mut T, value: T) -> Result {
    Errno::INVALID.unless(!out.is_null())?;
    // SAFETY: it is not null, so it is writable.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

/// # Safety
/// `start` must be null or hold `count` values for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match (count, start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(Errno::INVALID),
        // SAFETY: it is not null, so it holds them.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// Copies what fits in `*len` bytes, and sets `*len` to the whole length. Returns whether all fit.
///
/// # Safety
/// `len` must be null or valid, and `out` null or writable for `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Result<bool> {
    // SAFETY: the contract is the same.
    unsafe {
        let room = if out.is_null() { 0 } else { *required(len)? };
        if room > 0 {
            out.cast::<u8>()
                .copy_from(bytes.as_ptr(), room.min(bytes.len()));
        }
        put(len, bytes.len())?;
        Ok(room >= bytes.len())
    }
}

/// Copies what fits as a C string.
///
/// # Safety
/// `out` must be null or writable for `room` bytes.
pub unsafe fn copy_text(text: &[u8], out: *mut c_char, room: usize) {
    if !out.is_null() && room > 0 {
        let len = text.len().min(room - 1);
        // SAFETY: `len` is less than `room`.
        unsafe {
            out.copy_from(text.as_ptr().cast(), len);
            out.add(len).write(0);
        }
    }
}

/// # Safety
/// `text` must be null or a C string.
pub unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: it is not null, so it is a C string.
    let text = (!text.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(text) })?;
    Some(text.to_string_lossy().into())
}
