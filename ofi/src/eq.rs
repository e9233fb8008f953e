//! Event queues. No call of this provider is asynchronous, so they hold only what is written to them.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use crate::boundary::{
    Class, Object, array, copy_out, counted, locked, put, required, status, table,
};
use crate::endpoint::Members;
use crate::error::{Errno, Result, strerror};
use crate::fabric::Fabric;
use crate::sys::*;
use crate::wait::WaitObject;

pub struct EventQueue {
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    bell: Arc<WaitObject>,
    _fabric: Arc<Object<Fabric>>,
}

impl Class for EventQueue {
    type Handle = fid_eq;
    const CLASS: u32 = FI_CLASS_EQ;

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: the contract is the same.
        unsafe { self.bell.control(command, argument) }
    }
}

impl EventQueue {
    pub fn try_wait(&self) -> Result {
        let has_news = || !locked(&self.events).is_empty();
        self.bell.try_wait(&Members::default(), has_news)
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let queue = EventQueue {
            events: Mutex::default(),
            bell: WaitObject::new(required(attributes)?.wait_obj)?,
            _fabric: Object::share(fabric)?,
        };
        let ops = table(&OPS);
        Object::publish(queue, context, out, |fid| fid_eq { fid, ops })
    })
}

unsafe extern "C" fn read(
    queue: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { sread(queue, event, out, len, 0, flags) }
}

unsafe extern "C" fn sread(
    queue: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    mut len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the caller's promise.
    counted(|| unsafe {
        let queue = Object::<EventQueue>::of(queue);
        let some = || Some(locked(&queue.events)).filter(|events| !events.is_empty());
        let events = queue.bell.wait(&Members::default(), timeout, some);
        let mut events = events.or(Err(Errno::AGAIN))?;
        let (kind, bytes) = &events[0];
        Errno::TOO_SMALL.unless(copy_out(bytes, out, &mut len)?)?;
        put(event, *kind)?;
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    })
}

extern "C" fn readerr(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    counted(|| Err(Errno::AGAIN))
}

unsafe extern "C" fn write(
    queue: *mut fid_eq,
    event: u32,
    bytes: *const c_void,
    len: usize,
    _: u64,
) -> isize {
    // SAFETY: the caller's promise.
    counted(|| unsafe {
        let queue = Object::<EventQueue>::of(queue);
        locked(&queue.events).push_back((event, array(bytes.cast(), len)?.to_vec()));
        queue.bell.ring();
        Ok(len)
    })
}
