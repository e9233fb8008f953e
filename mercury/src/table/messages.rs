//! The calls on messages.

use std::ffi::{c_ulong, c_void};

use super::{class, lent, status};
use crate::abi::{Callback, Class, Context, Kind, Status};
use crate::addresses::Addr;
use crate::memory::Span;
use crate::op::{Op, Posted};
use crate::tag;

pub unsafe extern "C" fn max_unexpected_size(na: *mut Class) -> usize {
    // SAFETY: NA's promise.
    unsafe { class(na) }.max_unexpected_size
}

pub unsafe extern "C" fn max_expected_size(na: *mut Class) -> usize {
    // SAFETY: NA's promise.
    unsafe { class(na) }.max_expected_size
}

pub extern "C" fn max_tag(_: *mut Class) -> u32 {
    u32::MAX
}

/// NA's own buffers each start a page, so the short messages in them all compete for one cache set.
pub extern "C" fn allocate(
    _: *mut Class,
    len: usize,
    _: c_ulong,
    _: *mut *mut c_void,
) -> *mut c_void {
    const CACHE_LINE: usize = 64;
    // SAFETY: the alignment is a power of two, and only what was allocated is cleared.
    unsafe {
        let buffer = libc::memalign(CACHE_LINE, len);
        if !buffer.is_null() {
            buffer.write_bytes(0, len);
        }
        buffer
    }
}

pub unsafe extern "C" fn free(_: *mut Class, buffer: *mut c_void, _: *mut c_void) {
    // SAFETY: `allocate` made it.
    unsafe { libc::free(buffer) }
}

pub unsafe extern "C" fn send<const EXPECTED: bool>(
    na: *mut Class,
    context: *mut Context,
    callback: Callback,
    argument: *mut c_void,
    start: *mut u8,
    len: usize,
    _: *mut c_void,
    to: *const Addr,
    to_context: u8,
    tag: u32,
    op: *mut Op,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        let class = class(na);
        let (kind, tag, longest) = if EXPECTED {
            (
                Kind::SendExpected,
                tag::expected(tag),
                class.max_expected_size,
            )
        } else {
            let tag = tag::unexpected(to_context, tag);
            (Kind::SendUnexpected, tag, class.max_unexpected_size)
        };
        if len > longest {
            return Err(Status::Overflow);
        }
        let posted = Posted::new(kind, context, callback, argument, op);
        (class.traffic).with(|it| it.send(posted, &lent(to), tag, Span::new(start, len)));
        Ok(())
    })
}

pub unsafe extern "C" fn receive_unexpected(
    na: *mut Class,
    context: *mut Context,
    callback: Callback,
    argument: *mut c_void,
    start: *mut u8,
    len: usize,
    _: *mut c_void,
    op: *mut Op,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        let class = class(na);
        let posted = Posted::new(Kind::ReceiveUnexpected, context, callback, argument, op);
        class.traffic.with(|it| {
            let id = (class.routes_by_context).then(|| it.contexts.id(posted.context));
            it.receive(posted, None, tag::any_unexpected(id), Span::new(start, len));
        });
        Ok(())
    })
}

pub unsafe extern "C" fn receive_expected(
    na: *mut Class,
    context: *mut Context,
    callback: Callback,
    argument: *mut c_void,
    start: *mut u8,
    len: usize,
    _: *mut c_void,
    from: *const Addr,
    _: u8,
    tag: u32,
    op: *mut Op,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        let (from, into) = (lent(from), Span::new(start, len));
        let posted = Posted::new(Kind::ReceiveExpected, context, callback, argument, op);
        let filter = tag::exactly(from.peer, tag::expected(tag));
        (class(na).traffic).with(|it| it.receive(posted, Some(&from), filter, into));
        Ok(())
    })
}
