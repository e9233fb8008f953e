//! libfabric's types and constants, from the installed headers.

use std::ffi::c_int;

pub use generated::*;

#[allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::restriction)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

/// Also `FI_ADDR_NOTAVAIL`. bindgen does not evaluate the headers' casts.
pub const NO_ADDRESS: fi_addr_t = u64::MAX;

// These came with libfabric 2.2, and the build may use the headers of 1.17.
pub const FIREWALL_ADDR: u64 = 1 << 42;
pub const OPT_FIREWALL_ADDR: u32 = 20;
pub const EFIREWALLADDR: i32 = 271;

// This came with libfabric 2.3.
pub const SOCKADDR_IP: u32 = 17;

// libfabric 2 deprecates these with a pragma, which hides them from bindgen.
pub const MR_BASIC: c_int = 1;
pub const MR_SCALABLE: c_int = 2;

/// The operation flag that forbids dialling. libfabric leaves this bit to providers.
pub const NO_CONNECT: u64 = 1 << 60;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

impl fi_domain_attr {
    pub fn data_progress(&self) -> fi_progress {
        let start = std::ptr::from_ref(self).cast::<fi_progress>();
        // SAFETY: the C compiler found a field of this type there.
        unsafe { start.byte_add(OFFSET_OF_DATA_PROGRESS).read() }
    }

    pub fn set_data_progress(&mut self, progress: fi_progress) {
        let start = std::ptr::from_mut(self).cast::<fi_progress>();
        // SAFETY: the C compiler found a field of this type there.
        unsafe { start.byte_add(OFFSET_OF_DATA_PROGRESS).write(progress) }
    }
}

impl fi_mr_attr {
    pub fn mr_iov(&self) -> *const iovec {
        let start = std::ptr::from_ref(self).cast::<*const iovec>();
        // SAFETY: the C compiler found a field of this type there.
        unsafe { start.byte_add(OFFSET_OF_MR_IOV).read() }
    }
}
