//! The functions of NA that the plugin calls. They are looked up, since it is built without Mercury.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_LAZY};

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
unsafe fn function<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: nothing new is loaded, NA outlasts its calls to the plugin, and the caller gives the type.
    let found = unsafe {
        // An interpreter loads Mercury privately.
        let library = Library::open(Some("libna.so.6"), RTLD_LAZY | libc::RTLD_NOLOAD);
        let library = library.unwrap_or_else(|_| Library::this());
        library.get::<F>(name.to_bytes_with_nul()).map(|it| *it)
    };
    found.map_err(|_| {
        let remedy = "build Mercury 2.4.1 with BUILD_SHARED_LIBS and NA_USE_DYNAMIC_PLUGINS";
        let reason = format_args!("Mercury does not export {name:?}: {remedy}");
        explain(Status::ProtocolNotSupported, reason)
    })
}
