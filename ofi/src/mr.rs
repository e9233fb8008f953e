//! Memory regions. Peers address them by the application's key and an offset.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use spinwire::{Memory, Region, Rights};

use crate::boundary::{Class, Object, array, copy_out, locked, put, required, status};
use crate::domain::Domain;
use crate::error::{Errno, Result};
use crate::sys::*;

struct MemoryRegion {
    /// Local buffers need no registration, so a region that peers cannot reach has none.
    region: Mutex<Option<Region>>,
    key: u64,
    domain: Arc<Object<Domain>>,
}

impl Class for MemoryRegion {
    type Handle = fid_mr;
    const CLASS: u32 = FI_CLASS_MR;

    /// Returns only when no peer's transfer can touch the memory.
    fn close(&self) {
        let Some(closing) = locked(&self.region).take().map(Region::deregister) else {
            return;
        };
        while !closing.is_done() {
            self.domain.endpoints.each(|state| _ = state.engine.poll());
            std::thread::yield_now();
        }
    }

    /// A region serves every endpoint of its domain from the start, and counts no accesses.
    unsafe fn bind(&self, other: *mut fid, _: u64) -> Result {
        // SAFETY: the contract is the same.
        Errno::NOT_IMPLEMENTED.unless(unsafe { required(other) }?.fclass == FI_CLASS_EP as usize)
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE | FI_REFRESH => Ok(()),
            // SAFETY: the contract is the same.
            FI_GET_RAW_MR => unsafe {
                let raw = required(argument.cast::<fi_mr_raw_attr>())?;
                let key = self.key.to_le_bytes();
                Errno::TOO_SMALL.unless(copy_out(&key, raw.raw_key.cast(), raw.key_size)?)?;
                // Peers address a region by offset.
                put(raw.base_addr, 0)
            },
            _ => Err(Errno::NOT_IMPLEMENTED),
        }
    }
}

/// `fi_mr_map_raw`. A raw key is the key's own bytes, so there is nothing to unmap.
///
/// # Safety
/// `map` must be null or as the manual says.
pub unsafe fn map_raw(map: *const fi_mr_map_raw) -> Result {
    // SAFETY: the contract is the same.
    unsafe {
        let map = required(map)?;
        let key = array(map.raw_key, map.key_size)?.try_into();
        put(map.key, u64::from_le_bytes(key.or(Err(Errno::INVALID))?))
    }
}

pub static OPS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(reg),
    regv: Some(regv),
    regattr: Some(regattr),
};

fn rights(access: u64) -> Option<Rights> {
    match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
        (true, true) => Some(Rights::READ_WRITE),
        (true, false) => Some(Rights::READ),
        (false, true) => Some(Rights::WRITE),
        (false, false) => None,
    }
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise, by which the memory stays valid until the region is closed.
    status(|| unsafe {
        Errno::BAD_FLAGS.unless(flags & (FI_RMA_EVENT | FI_RMA_PMEM) == 0)?;
        Errno::INVALID.unless(offset == 0)?;
        // The manual allows any range, and leaves it to peers to touch only what is mapped.
        let len = len.min(usize::MAX - start.addr());
        let domain = Object::<Domain>::share(domain)?;
        let memory = Memory::from_raw(start.cast_mut().cast(), len);
        let region =
            rights(access).map(|rights| domain.engine.register_with_key(memory, rights, key));
        let region = Mutex::new(region.transpose().map_err(|refused| refused.error)?);
        Object::publish(
            MemoryRegion {
                region,
                key,
                domain,
            },
            context,
            out,
            |fid| fid_mr {
                fid,
                mem_desc: std::ptr::null_mut(),
                key,
            },
        )
    })
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    parts: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let (start, len) = match array(parts, count) {
            Ok([]) => (std::ptr::null_mut(), 0),
            Ok([only]) => (only.iov_base, only.iov_len),
            _ => return -libc::EINVAL,
        };
        reg(domain, start, len, access, offset, key, flags, out, context)
    }
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the caller's promise. Without FI_HMEM the manual says to ignore `iface`.
    unsafe {
        let Ok(given) = required(attributes) else {
            return -libc::EINVAL;
        };
        regv(
            domain,
            given.mr_iov(),
            given.iov_count,
            given.access,
            given.offset,
            given.requested_key,
            flags,
            out,
            given.context,
        )
    }
}
