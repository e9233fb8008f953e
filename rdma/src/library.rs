//! libibverbs, loaded at run time, and ownership of the objects that it returns.
//!
//! Only control calls are looked up here. Posting and polling go through the table of driver
//! functions in each context, as the inline functions of `verbs.h` do.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use ibverbs_sys::*;

use crate::error::Error;

macro_rules! verbs {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: libloading::Library,
        }

        // Checks each signature against the header, without linking to the function.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = ibverbs_sys::$name;)*

        fn load() -> Result<Library, libloading::Error> {
            // SAFETY: libibverbs' initialisers need nothing of us, and the signatures are the
            // header's.
            unsafe {
                let loaded = libloading::Library::new("libibverbs.so.1")?;
                Ok(Library {
                    $($name: *loaded.get(stringify!($name).as_bytes())?,)*
                    _loaded: loaded,
                })
            }
        }
    };
}

verbs! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
}

/// The library, which stays loaded for the life of the process.
pub(crate) fn library() -> Result<&'static Library, Error> {
    static LIBRARY: LazyLock<Result<Library, String>> =
        LazyLock::new(|| load().map_err(|error| error.to_string()));
    LIBRARY.as_ref().map_err(|why| Error::Library(why.clone()))
}

/// A verbs object, destroyed on drop. Its holder declares it before the objects it was made from.
pub(crate) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the kernel's object, and must not destroy it under its parent.
    process: u32,
}

// SAFETY: libibverbs and its drivers lock their objects, so any thread may call any verb.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what the verb `call` has just returned.
    ///
    /// # Safety
    /// `object` is null, or a new object that `destroy` frees.
    pub unsafe fn new(
        call: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self, Error> {
        let failed = || Error::call(call, std::io::Error::last_os_error());
        let object = NonNull::new(object).ok_or_else(failed)?;
        Ok(Self {
            object,
            destroy,
            process: std::process::id(),
        })
    }

    pub fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> std::fmt::Debug for Owned<T> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.object.fmt(out)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.is_of_this_process() {
            return;
        }
        // SAFETY: the object is ours, and all that was made from it has gone. That leaves one way
        // to fail, a device that was removed, and then the kernel has freed the object.
        unsafe { (self.destroy)(self.object.as_ptr()) };
    }
}
