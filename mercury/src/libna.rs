//! The functions of NA that the plugin calls. They are looked up, since it is built without Mercury.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::transmute_copy;
use std::ptr::null_mut;

use crate::abi::{Context, MAJOR_VERSION, ProtocolInfo, Record, Status};
use crate::status::{Result, explain};

#[derive(Clone, Copy)]
pub struct Libna {
    pub completion_add: unsafe extern "C" fn(*mut Context, *mut Record),
    pub protocol_info_alloc:
        unsafe extern "C" fn(*const c_char, *const c_char, *const c_char) -> *mut ProtocolInfo,
}

impl Libna {
    /// Fails unless NA has the plugin's layouts, which nothing else checks.
    pub fn find() -> Result<Libna> {
        // Every use of the plugin starts here.
        spinwire::log_to_stderr();
        let mut major = 0;
        // SAFETY: every release has this function, which skips null pointers.
        unsafe {
            let version: unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint) =
                function(c"NA_Version_get")?;
            version(&mut major, null_mut(), null_mut());
        }
        if major != MAJOR_VERSION {
            return Err(explain(
                Status::ProtocolNotSupported,
                format_args!(
                    "this Mercury has NA {major}, and the plugin needs NA {MAJOR_VERSION}: \
                     use Mercury 2.4.1"
                ),
            ));
        }
        // SAFETY: these are their types in that version.
        unsafe {
            Ok(Libna {
                completion_add: function(c"na_cb_completion_add")?,
                protocol_info_alloc: function(c"na_protocol_info_alloc")?,
            })
        }
    }
}

/// # Safety
/// `F` must be the type of a pointer to that function.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    // SAFETY: the names end in a zero, and RTLD_NOLOAD loads nothing.
    let found: *mut c_void = unsafe {
        // An interpreter loads Mercury privately. Failing that, null stands for the global scope.
        let library = libc::dlopen(c"libna.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        libc::dlsym(library, name.as_ptr())
    };
    if found.is_null() {
        return Err(explain(
            Status::ProtocolNotSupported,
            format_args!(
                "Mercury does not export {name:?}: build Mercury 2.4.1 with \
                 BUILD_SHARED_LIBS and NA_USE_DYNAMIC_PLUGINS"
            ),
        ));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { transmute_copy(&found) })
}
