//! Crossing from C: catching panics, and finding our objects behind libfabric's handles.
//!
//! Every `unsafe extern "C"` function of this crate has the contract of the libfabric call that it
//! implements. "The caller's promise" in a safety comment means that call's manual page.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Errno, Result};
use crate::sys::{fi_ops, fid};

/// Runs a call that returns a count or a negated error. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub fn counted(call: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno::OTHER)) {
        Ok(count) => count as isize,
        Err(Errno(errno)) => -(errno as isize),
    }
}

/// Runs a call that returns zero or a negated error.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result) -> c_int {
    counted(
        #[inline(always)]
        || call().map(|()| 0),
    ) as c_int
}

/// A panic has already been reported to the caller whose call it ended.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Declares functions that fill a slot of an operations table, one for each number of arguments.
macro_rules! refusals {
    ($($name:ident($($argument:ident)*);)*) => {$(
        pub extern "C" fn $name<$($argument,)* R: From<i16>>($(_: $argument),*) -> R {
            R::from(-libc::ENOSYS as i16)
        }
    )*};
}

refusals! {
    refuse1(A);
    refuse2(A B);
    refuse3(A B C);
    refuse4(A B C D);
    refuse5(A B C D E);
    refuse6(A B C D E F);
    refuse9(A B C D E F G H I);
    refuse10(A B C D E F G H I J);
    refuse11(A B C D E F G H I J K);
    refuse12(A B C D E F G H I J K L);
}

/// One kind of libfabric object.
pub trait Class: Sized + Send + Sync + 'static {
    /// The public structure, which starts with a `fid`.
    type Handle;
    const CLASS: u32;

    /// Its part of `fi_close`, once no other object depends on it.
    fn close(&self) {}

    /// `fi_control`.
    ///
    /// # Safety
    /// `argument` must be what the manual asks for with `command`.
    unsafe fn control(&self, _command: u32, _argument: *mut c_void) -> Result {
        Err(Errno::NOT_IMPLEMENTED)
    }

    /// `fi_ep_bind` and its like.
    ///
    /// # Safety
    /// `other` must be null or an open object.
    unsafe fn bind(&self, _other: *mut fid, _flags: u64) -> Result {
        Err(Errno::NOT_IMPLEMENTED)
    }
}

/// What a handle points at. The application holds one count, and each dependent object another.
#[repr(C)]
pub struct Object<T: Class> {
    handle: UnsafeCell<T::Handle>,
    body: T,
}

// SAFETY: the handle is the application's to use, and points only at constant tables.
unsafe impl<T: Class> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Class> Sync for Object<T> {}

impl<T: Class> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T: Class> Object<T> {
    const OPS: &'static fi_ops = &fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(Self::close),
        bind: Some(Self::bind),
        control: Some(Self::control),
        ops_open: Some(refuse5),
        tostr: None,
        ops_set: Some(refuse5),
    };

    /// Gives the application a new object. `handle` builds its public structure around a `fid`.
    ///
    /// # Safety
    /// `out` must be null or writable.
    pub unsafe fn publish(
        body: T,
        context: *mut c_void,
        out: *mut *mut T::Handle,
        handle: impl FnOnce(fid) -> T::Handle,
    ) -> Result {
        Errno::INVALID.unless(!out.is_null())?;
        let handle = UnsafeCell::new(handle(fid {
            fclass: T::CLASS as usize,
            context,
            ops: table(Self::OPS),
        }));
        let object = Arc::into_raw(Arc::new(Object { handle, body }));
        // SAFETY: it is not null, so it is writable.
        unsafe { out.write(object.cast_mut().cast()) };
        Ok(())
    }

    /// # Safety
    /// `handle` must be an open object of this class, as is any that came through its own table.
    #[inline(always)]
    pub unsafe fn of<'a, H>(handle: *mut H) -> &'a T {
        // SAFETY: the handle is the first field of its object.
        unsafe { &(*handle.cast::<Self>()).body }
    }

    /// A count on an object that was passed as an argument, if it is ours and of this class.
    ///
    /// # Safety
    /// `handle` must be null or an open object of any provider.
    pub unsafe fn share<H>(handle: *mut H) -> Result<Arc<Self>> {
        // SAFETY: every object starts with a `fid`, and those that `publish` made are in an `Arc`.
        unsafe {
            let header = handle.cast::<fid>().as_ref().ok_or(Errno::INVALID)?;
            let ours = is_in_this_library(header.ops.cast());
            Errno::INVALID.unless(header.fclass == T::CLASS as usize && ours)?;
            Arc::increment_strong_count(handle.cast::<Self>());
            Ok(Arc::from_raw(handle.cast()))
        }
    }

    unsafe extern "C" fn close(handle: *mut fid) -> c_int {
        status(|| {
            // SAFETY: the application gives up the count that `publish` gave it.
            let object = unsafe { Arc::from_raw(handle.cast::<Self>()) };
            if Arc::strong_count(&object) > 1 {
                std::mem::forget(object);
                return Err(Errno::BUSY);
            }
            object.body.close();
            Ok(())
        })
    }

    unsafe extern "C" fn bind(handle: *mut fid, other: *mut fid, flags: u64) -> c_int {
        // SAFETY: the caller's promise.
        status(|| unsafe { Self::of(handle).bind(other, flags) })
    }

    unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: the caller's promise.
        status(|| unsafe { Self::of(handle).control(command as u32, argument) })
    }
}

/// Tells our tables from another provider's. A constant has no one address to compare with.
fn is_in_this_library(table: *const c_void) -> bool {
    fn library(address: *const c_void) -> *mut c_void {
        // SAFETY: zeroes are a valid value, and `dladdr` only writes to it.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut found);
            found.dli_fbase
        }
    }
    library(table) == library(library as *const c_void)
}

/// libfabric's handles point at their tables without `const`, and never write to them.
pub const fn table<T>(ops: &'static T) -> *mut T {
    std::ptr::from_ref(ops).cast_mut()
}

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
