//! `libspinwire_fi.so`: spinwire as a libfabric provider, for libfabric 1.17 and 2.x.
//!
//! There is one module for each libfabric object. Matching, protocol and transports are the
//! engine's; this crate translates calls into operations, and completions into entries.

mod av;
mod boundary;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error;
mod fabric;
mod info;
mod log;
mod mr;
mod name;
mod settings;
mod sys;
mod wait;

use std::ffi::CStr;

/// The name of the provider, and of its one fabric and domain.
const NAME: &CStr = c"spinwire";

/// libfabric keeps its own notes in the context field, so this must be writable.
static mut PROVIDER: sys::fi_provider = sys::fi_provider {
    version: sys::version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: 0,
    context: sys::fi_context {
        internal: [std::ptr::null_mut(); 4],
    },
    name: NAME.as_ptr(),
    getinfo: Some(info::getinfo),
    fabric: Some(fabric::open),
    cleanup: Some(endpoint::send_last_words),
};

const fn number(text: &str) -> u32 {
    match u32::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => 0,
    }
}

/// What libfabric calls when it has loaded this library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut sys::fi_provider {
    // SAFETY: libfabric calls this under a lock, before it uses the provider.
    unsafe {
        // A provider that claims less than the application asks for is skipped in silence.
        PROVIDER.fi_version = sys::fi_version();
    }
    &raw mut PROVIDER
}
