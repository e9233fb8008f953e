//! An endpoint's name and options, cancelling, and the tables of what it does not do.

use std::ffi::{c_int, c_void};

use super::state::{RX, TX};
use super::{Endpoint, listening_place};
use crate::boundary::*;
use crate::error::{Errno, Result};
use crate::info::{INJECT_SIZE, MAX_MESSAGE, RX_FLAGS, TX_FLAGS};
use crate::sys::*;

/// The default of `FI_OPT_MIN_MULTI_RECV`.
pub(super) const LEAST_ROOM: usize = 64;
const NO_SUCH_OPTION: Errno = Errno(libc::ENOPROTOOPT);
/// libfabric 2's options for the largest message and inject of each kind, atomics last.
const MAX_SIZES: std::ops::Range<u32> = 12..15;
const MAX_ATOMIC_SIZE: u32 = 15;
const INJECT_SIZES: std::ops::Range<u32> = 16..20;

pub(super) static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: Some(refuse5),
    rx_ctx: Some(refuse5),
    rx_size_left: Some(refuse1),
    tx_size_left: Some(refuse1),
};

pub(super) static CONNECTIONS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: Some(refuse3),
    connect: Some(refuse4),
    listen: Some(refuse1),
    accept: Some(refuse3),
    reject: Some(refuse4),
    shutdown: Some(refuse2),
    join: Some(refuse5),
};

pub(super) static COLLECTIVES: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(refuse3),
    barrier2: Some(refuse4),
    broadcast: Some(refuse9),
    alltoall: Some(refuse10),
    allgather: Some(refuse10),
    allreduce: Some(refuse11),
    reduce_scatter: Some(refuse11),
    scatter: Some(refuse11),
    gather: Some(refuse11),
    reduce: Some(refuse12),
    msg: Some(refuse6),
};

impl Endpoint {
    /// `FI_GETOPSFLAG` and `FI_SETOPSFLAG`.
    ///
    /// # Safety
    /// `flags` must be null or valid.
    pub(super) unsafe fn default_flags(&self, command: u32, flags: *mut u64) -> Result {
        // SAFETY: the contract is the same.
        let flags = unsafe { flags.as_mut() }.ok_or(Errno::INVALID)?;
        let (side, allowed) = match *flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => (TX, TX_FLAGS | FI_TRANSMIT),
            FI_RECV => (RX, RX_FLAGS | FI_RECV),
            _ => return Err(Errno::INVALID),
        };
        if command == FI_GETOPSFLAG {
            *flags = self.with_options(|options| options.defaults[side]);
        } else {
            Errno::BAD_FLAGS.unless(*flags & !allowed == 0)?;
            self.with_options(|options| options.defaults[side] = *flags & !(FI_TRANSMIT | FI_RECV));
        }
        Ok(())
    }
}

/// The value of a size option that cannot be changed.
fn fixed_size(name: u32) -> Result<usize> {
    match name {
        _ if MAX_SIZES.contains(&name) => Ok(MAX_MESSAGE),
        _ if INJECT_SIZES.contains(&name) => Ok(INJECT_SIZE),
        MAX_ATOMIC_SIZE => Ok(spinwire::MAX_ATOMIC_BYTES),
        _ => Err(NO_SUCH_OPTION),
    }
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: *mut c_void) -> isize {
    status(|| {
        // SAFETY: the caller's promise.
        unsafe { Endpoint::enabled(endpoint) }.map(|enabled| enabled.lock().cancel(context.addr()))
    }) as isize
}

unsafe extern "C" fn getopt(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let endpoint = Object::<Endpoint>::of(endpoint);
        NO_SUCH_OPTION.unless(level as u32 == FI_OPT_ENDPOINT)?;
        let bytes = match name as u32 {
            FI_OPT_MIN_MULTI_RECV => (endpoint
                .with_options(|options| options.least_room)
                .to_ne_bytes())
            .to_vec(),
            OPT_FIREWALL_ADDR => {
                // The header says `bool`, while libfabric's own provider and Mercury use `int`.
                let on = endpoint.address()?.is_firewalled();
                match *required(len)? {
                    1 => vec![u8::from(on)],
                    _ => c_int::from(on).to_ne_bytes().to_vec(),
                }
            }
            name => fixed_size(name)?.to_ne_bytes().to_vec(),
        };
        Errno::TOO_SMALL.unless(copy_out(&bytes, out, len)?)
    })
}

unsafe extern "C" fn setopt(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        NO_SUCH_OPTION.unless(level as u32 == FI_OPT_ENDPOINT)?;
        let bytes = array(value.cast::<u8>(), len)?.try_into();
        let size = bytes.map(usize::from_ne_bytes).map_err(|_| Errno::INVALID);
        match name as u32 {
            FI_OPT_MIN_MULTI_RECV => size.map(|size| {
                Object::<Endpoint>::of(endpoint).with_options(|options| options.least_room = size)
            }),
            // A promise to stay below a limit changes nothing.
            name => Errno::INVALID.unless(fixed_size(name)? >= size?),
        }
    })
}

unsafe extern "C" fn getname(endpoint: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let endpoint = Object::<Endpoint>::of(endpoint);
        let name = endpoint.domain.format.encode(&endpoint.address()?);
        let name = name.ok_or(Errno(libc::EADDRNOTAVAIL))?;
        Errno::TOO_SMALL.unless(copy_out(&name, out, len)?)
    })
}

unsafe extern "C" fn setname(endpoint: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let endpoint = Object::<Endpoint>::of(endpoint);
        let address = endpoint.domain.format.decode_sized(name, len);
        let mut setup = locked(&endpoint.setup);
        Errno::BAD_STATE.unless(endpoint.enabled.get().is_none())?;
        setup.source = listening_place(&address.ok_or(Errno::INVALID)?);
        setup.engine = None;
        setup.engine(&endpoint.domain).map(drop)
    })
}
