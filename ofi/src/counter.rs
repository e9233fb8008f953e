//! Counters of completed operations.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::boundary::{Class, Object, required, status, table};
use crate::domain::Domain;
use crate::endpoint::Members;
use crate::error::{Errno, Result};
use crate::settings;
use crate::sys::*;
use crate::wait::WaitObject;

const SUCCESSES: usize = 0;
const FAILURES: usize = 1;

/// A counter's two values, which its endpoints add to as they reap.
#[derive(Default)]
pub struct Counts([AtomicU64; 2]);

impl Counts {
    pub fn count(&self, succeeded: bool) {
        self.0[if succeeded { SUCCESSES } else { FAILURES }].fetch_add(1, AcqRel);
    }
}

pub struct Counter {
    pub counts: Arc<Counts>,
    pub endpoints: Members,
    /// The values that the application last saw.
    seen: [AtomicU64; 2],
    pub bell: Arc<WaitObject>,
    _domain: Arc<Object<Domain>>,
}

impl Class for Counter {
    type Handle = fid_cntr;
    const CLASS: u32 = FI_CLASS_CNTR;

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: the contract is the same.
        unsafe { self.bell.control(command, argument) }
    }
}

impl Counter {
    fn values(&self) -> [u64; 2] {
        [SUCCESSES, FAILURES].map(|which| self.counts.0[which].load(Acquire))
    }

    fn progress(&self) -> [u64; 2] {
        let mut moved = false;
        self.endpoints.each(|state| moved |= state.progress());
        settings::note_poll(moved);
        self.values()
    }

    pub fn try_wait(&self) -> Result {
        self.bell.try_wait(&self.endpoints, || {
            let now = self.progress();
            [SUCCESSES, FAILURES].map(|which| self.seen[which].swap(now[which], Relaxed)) != now
        })
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<SUCCESSES>),
    readerr: Some(read::<FAILURES>),
    add: Some(add::<SUCCESSES>),
    adderr: Some(add::<FAILURES>),
    set: Some(set::<SUCCESSES>),
    seterr: Some(set::<FAILURES>),
    wait: Some(wait),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let attributes = required(attributes)?;
        Errno::NOT_IMPLEMENTED.unless(attributes.events == FI_CNTR_EVENTS_COMP)?;
        Errno::INVALID.unless(attributes.flags == 0)?;
        let counter = Counter {
            counts: Arc::default(),
            endpoints: Members::default(),
            seen: Default::default(),
            bell: WaitObject::new(attributes.wait_obj)?,
            _domain: Object::share(domain)?,
        };
        let ops = table(&OPS);
        Object::publish(counter, context, out, |fid| fid_cntr { fid, ops })
    })
}

unsafe extern "C" fn read<const WHICH: usize>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the caller's promise.
    let counter = unsafe { Object::<Counter>::of(counter) };
    let values = catch_unwind(AssertUnwindSafe(|| counter.progress()));
    let value = values.unwrap_or_else(|_| counter.values())[WHICH];
    counter.seen[WHICH].store(value, Relaxed);
    value
}

unsafe extern "C" fn add<const WHICH: usize>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's promise.
    let counter = unsafe { Object::<Counter>::of(counter) };
    status(|| {
        counter.counts.0[WHICH].fetch_add(value, AcqRel);
        counter.bell.ring();
        Ok(())
    })
}

unsafe extern "C" fn set<const WHICH: usize>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the caller's promise.
    let counter = unsafe { Object::<Counter>::of(counter) };
    status(|| {
        // What has already ended belongs to the old value.
        counter.endpoints.each(|state| _ = state.reap());
        counter.counts.0[WHICH].store(value, Release);
        counter.bell.ring();
        Ok(())
    })
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: the caller's promise.
    let counter = unsafe { Object::<Counter>::of(counter) };
    status(|| {
        let failures = counter.values()[FAILURES];
        let outcome = counter.bell.wait(&counter.endpoints, timeout, || {
            let now = counter.progress();
            let reached = now[SUCCESSES] >= threshold;
            (reached || now[FAILURES] != failures).then_some(Errno::AVAIL.unless(reached))
        });
        outcome?
    })
}
