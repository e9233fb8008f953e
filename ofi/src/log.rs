//! What a return code cannot tell the user.

use std::ffi::CString;

use crate::sys;

/// Says why `fi_getinfo` gave nothing. Callers probe with hints that may fail, so it takes
/// `FI_LOG_LEVEL=info` or `SPINWIRE_LOG=info` to show.
pub fn refusal(reason: &str) {
    tracing::info!("fi_getinfo: {reason}");
    let text = CString::new(reason).unwrap_or_default();
    let (provider, level, part) = (
        &raw const crate::PROVIDER,
        sys::FI_LOG_INFO,
        sys::FI_LOG_CORE,
    );
    // SAFETY: the provider is registered, and the format takes one C string.
    unsafe {
        if sys::fi_log_enabled(provider, level, part) != 0 {
            let (place, format) = (c"getinfo".as_ptr(), c"%s\n".as_ptr());
            sys::fi_log(provider, level, part, place, 0, format, text.as_ptr());
        }
    }
}
