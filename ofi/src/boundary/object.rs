//! Our objects behind libfabric's handles.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::Arc;

use super::{refuse5, status};
use crate::error::{Errno, Result};
use crate::sys::{fi_ops, fid};

/// One kind of libfabric object.
pub trait Class: Sized + Send + Sync + 'static {
    /// The public structure, which starts with a `fid`.
    type Handle;
    const CLASS: u32;

    /// Its part of `fi_close`, once no other object depends on it.
    fn close(&self) {}

    /// `fi_close` in a forked child. It must wait for no lock, since the fork may have caught a
    /// thread inside one. The object is never used or dropped afterwards.
    fn abandon(&self) {}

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
    /// The process that opened it.
    process: u32,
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
        let process = std::process::id();
        let object = Arc::into_raw(Arc::new(Object {
            handle,
            body,
            process,
        }));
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
            if object.process != std::process::id() {
                std::mem::ManuallyDrop::new(object).body.abandon();
                return Ok(());
            }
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
