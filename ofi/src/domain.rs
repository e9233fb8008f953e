//! The domain: the regions that its endpoints serve, and its address format.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::boundary::{Class, Object, refuse3, refuse4, refuse5, required, status, table};
use crate::endpoint::{self, Members};
use crate::eq::EventQueue;
use crate::error::{Errno, Result};
use crate::fabric::Fabric;
use crate::name::Format;
use crate::sys::*;
use crate::{av, counter, cq, mr};

pub struct Domain {
    pub engine: spinwire::Domain,
    pub format: Format,
    pub endpoints: Members,
    _fabric: Arc<Object<Fabric>>,
}

impl Class for Domain {
    type Handle = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        match command {
            // SAFETY: the contract is the same.
            FI_MAP_RAW_MR => unsafe { mr::map_raw(argument.cast()) },
            FI_UNMAP_KEY => Ok(()),
            _ => Err(Errno::NOT_IMPLEMENTED),
        }
    }

    /// An event queue may be bound, but registration is never asynchronous.
    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result {
        // SAFETY: the contract is the same.
        unsafe { Object::<EventQueue>::share(other) }?;
        Errno::NOT_IMPLEMENTED.unless(flags == 0)
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: Some(refuse4),
    cntr_open: Some(counter::open),
    poll_open: Some(refuse3),
    stx_ctx: Some(refuse4),
    srx_ctx: Some(refuse4),
    query_atomic: Some(endpoint::query_atomic),
    query_collective: Some(refuse4),
    endpoint2: Some(refuse5),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let domain = Domain {
            engine: spinwire::Domain::new(),
            format: Format::from_code(required(info)?.addr_format).ok_or(Errno::INVALID)?,
            endpoints: Members::default(),
            _fabric: Object::share(fabric)?,
        };
        Object::publish(domain, context, out, |fid| fid_domain {
            fid,
            ops: table(&OPS),
            mr: table(&mr::OPS),
        })
    })
}
