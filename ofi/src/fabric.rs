//! The fabric: the root of all other objects.

use std::ffi::{c_int, c_void};

use crate::boundary::{Class, Object, array, refuse3, refuse4, refuse5, required, status, table};
use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::eq::EventQueue;
use crate::error::Errno;
use crate::sys::*;
use crate::{domain, eq};

pub struct Fabric;

impl Class for Fabric {
    type Handle = fid_fabric;
    const CLASS: u32 = FI_CLASS_FABRIC;
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(refuse4),
    eq_open: Some(eq::open),
    wait_open: Some(refuse3),
    trywait: Some(trywait),
    domain2: Some(refuse5),
};

pub unsafe extern "C" fn open(
    _: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let handle = |fid| fid_fabric {
        fid,
        ops: table(&OPS),
        api_version: 0,
    };
    // SAFETY: the caller's promise.
    status(|| unsafe { Object::publish(Fabric, context, out, handle) })
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, handles: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: the caller's promise, by which the objects are this fabric's.
    status(|| unsafe {
        for &handle in array(handles, count.max(0) as usize)? {
            match required(handle)?.fclass as u32 {
                FI_CLASS_CQ => Object::<CompletionQueue>::of(handle).try_wait()?,
                FI_CLASS_CNTR => Object::<Counter>::of(handle).try_wait()?,
                FI_CLASS_EQ => Object::<EventQueue>::of(handle).try_wait()?,
                _ => return Err(Errno::INVALID),
            }
        }
        Ok(())
    })
}
