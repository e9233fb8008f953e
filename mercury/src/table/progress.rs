//! The calls that poll, sleep and cancel.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use super::{class, status};
use crate::abi::{Class, Context, Status};
use crate::op::Op;

pub unsafe extern "C" fn descriptor(na: *mut Class, context: *mut Context) -> c_int {
    // SAFETY: NA's promise.
    unsafe { (class(na).traffic.lock().contexts).descriptor((*context).plugin) }
}

pub unsafe extern "C" fn try_wait(na: *mut Class, context: *mut Context) -> bool {
    // SAFETY: NA's promise.
    let may_sleep = || unsafe { class(na).prepare_to_sleep((*context).plugin) };
    status(|| may_sleep().then_some(()).ok_or(Status::Again)) == Status::Success
}

pub unsafe extern "C" fn poll(na: *mut Class, context: *mut Context, count: *mut c_uint) -> Status {
    // SAFETY: NA's promise. The count may be null.
    status(|| unsafe {
        let news = class(na).traffic.with(|it| it.poll((*context).plugin));
        count.as_mut().into_iter().for_each(|count| *count = news);
        Ok(())
    })
}

pub unsafe extern "C" fn wait(
    na: *mut Class,
    context: *mut Context,
    millis: c_uint,
    count: *mut c_uint,
) -> Status {
    // SAFETY: NA's promise. The count may be null.
    status(|| unsafe {
        let news = class(na).wait((*context).plugin, Duration::from_millis(millis.into()))?;
        count.as_mut().into_iter().for_each(|count| *count = news);
        Ok(())
    })
}

pub unsafe extern "C" fn cancel(na: *mut Class, _: *mut Context, op: *mut Op) -> Status {
    status(|| {
        // SAFETY: NA's promise, and the guard is held.
        unsafe { class(na).traffic.with(|it| it.cancel(op, Op::key(op))) };
        Ok(())
    })
}
