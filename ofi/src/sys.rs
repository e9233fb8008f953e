//! libfabric's types and constants, from the installed headers.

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

/// The operation flag that forbids dialling. libfabric leaves this bit to providers.
pub const NO_CONNECT: u64 = 1 << 60;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
