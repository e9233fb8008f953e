//! Errors, each with its cause and its remedy.

use std::ffi::c_int;
use std::io;

use rustix::process::{Resource, getrlimit};

/// Why a verbs call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs is missing or too old.
    #[error(
        "cannot load libibverbs ({0}); install rdma-core 32 or later \
         (Debian: libibverbs1 and ibverbs-providers)"
    )]
    Library(String),
    /// The machine has no RDMA device.
    #[error(
        "no RDMA device found; load the adapter's kernel driver and ib_uverbs, install \
         ibverbs-providers, and in a container pass /dev/infiniband through"
    )]
    NoDevice,
    /// There are devices, but none that was asked for can be used.
    #[error("no usable RDMA port: {0}")]
    NoUsablePort(String),
    /// Memory could not be pinned while a limit on locked memory was in force.
    #[error(
        "cannot pin memory for {what}: locked memory is limited to {limit_kib} KiB; raise it with \
         `ulimit -l unlimited` (memlock in /etc/security/limits.conf, LimitMEMLOCK under systemd)"
    )]
    LockedMemory {
        /// What needed the memory.
        what: &'static str,
        /// The limit, as `ulimit -l` prints it.
        limit_kib: u64,
    },
    /// A queue was asked to be deeper than the device allows.
    #[error("the RDMA device allows {limit} {what}, and {wanted} are needed")]
    DeviceLimit {
        /// What was counted.
        what: &'static str,
        /// The number asked for.
        wanted: u32,
        /// The most that the device allows.
        limit: u32,
    },
    /// The two ends of a connection cannot reach each other.
    #[error("the peer's RDMA port is on another kind of network: {0}")]
    Incompatible(&'static str),
    /// Any other failure of a verb.
    #[error("{call} failed: {source}")]
    Call {
        /// The verb.
        call: &'static str,
        /// What it reported.
        source: io::Error,
    },
}

/// The most bytes that this process may pin, or `None` with no limit.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

impl Error {
    pub(crate) fn call(call: &'static str, source: impl Into<io::Error>) -> Self {
        let source = source.into();
        Self::Call { call, source }
    }

    /// Blames the limit on locked memory for a call that pins `what`, where it may be the cause.
    pub(crate) fn while_pinning(self, what: &'static str) -> Self {
        let Self::Call { source, .. } = &self else {
            return self;
        };
        // The kernel says ENOMEM past the limit, and EPERM when the limit is zero.
        match (source.raw_os_error(), locked_memory_limit()) {
            (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
                let limit_kib = limit / 1024;
                Self::LockedMemory { what, limit_kib }
            }
            _ => self,
        }
    }
}

/// Checks a verb that returns zero or an error number, which some drivers negate.
#[inline]
pub(crate) fn check(call: &'static str, status: c_int) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::call(call, io::Error::last_os_error())),
        _ => Err(Error::call(
            call,
            io::Error::from_raw_os_error(status.abs()),
        )),
    }
}

pub(crate) fn within(what: &'static str, wanted: u32, limit: u32) -> Result<(), Error> {
    if wanted > limit {
        return Err(Error::DeviceLimit {
            what,
            wanted,
            limit,
        });
    }
    Ok(())
}
