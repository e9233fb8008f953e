//! Reads and writes of a peer's regions.

use std::ffi::c_void;

use spinwire::{Operation, RemoteAddress, RemoteRegion};

use super::State;
use super::post::{Call, Context, Descriptor, Descriptors, Local, calls};
use crate::boundary::{array, required};
use crate::error::{Errno, Result};
use crate::sys::*;

#[inline(always)]
pub(super) fn place(offset: u64, key: u64) -> RemoteAddress {
    RemoteRegion::from_key(key).at(offset)
}

impl State {
    fn get(&mut self, local: Local, from: RemoteAddress, call: Call) -> Result {
        let get = |peer| Operation::get(peer, local.memory(), from);
        self.transmit(FI_RMA | FI_READ, call, 0, get)
    }

    #[inline(always)]
    fn put(&mut self, local: Local, to: RemoteAddress, call: Call) -> Result {
        self.transmit(
            FI_RMA | FI_WRITE,
            call,
            local.len,
            #[inline(always)]
            |peer| Operation::put(peer, local.memory(), to),
        )
    }
}

/// # Safety
/// `message` must be null or as fi_rma(3) describes.
#[inline(always)]
unsafe fn unpack<'a>(
    message: *const fi_msg_rma,
    flags: u64,
) -> Result<(Local<'a>, RemoteAddress, Call)> {
    // SAFETY: the contract is the same.
    unsafe {
        let it = required(message)?;
        let local = Local::many(it.msg_iov, it.iov_count)?;
        let [remote] = array(it.rma_iov, it.rma_iov_count)? else {
            return Err(Errno::INVALID);
        };
        Errno::INVALID.unless(remote.len >= local.len)?;
        let call = Call::given(it.addr, it.context, it.data, flags);
        Ok((local, place(remote.addr, remote.key), call))
    }
}

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

calls! { state;
    fn read(
        start: *mut c_void, len: usize, _: Descriptor, from: fi_addr_t, offset: u64, key: u64,
        context: Context,
    ) {
        state.get(Local::one(start, len), place(offset, key), Call::plain(from, context))
    }
    fn readv(
        parts: *const iovec, _: Descriptors, count: usize, from: fi_addr_t, offset: u64, key: u64,
        context: Context,
    ) {
        state.get(Local::many(parts, count)?, place(offset, key), Call::plain(from, context))
    }
    fn readmsg(message: *const fi_msg_rma, flags: u64) {
        let (local, from, call) = unpack(message, flags)?;
        state.get(local, from, call)
    }
    fn write(
        start: *const c_void, len: usize, _: Descriptor, to: fi_addr_t, offset: u64, key: u64,
        context: Context,
    ) {
        state.put(Local::one(start, len), place(offset, key), Call::plain(to, context))
    }
    fn writev(
        parts: *const iovec, _: Descriptors, count: usize, to: fi_addr_t, offset: u64, key: u64,
        context: Context,
    ) {
        state.put(Local::many(parts, count)?, place(offset, key), Call::plain(to, context))
    }
    fn writemsg(message: *const fi_msg_rma, flags: u64) {
        let (local, to, call) = unpack(message, flags)?;
        state.put(local, to, call)
    }
    fn inject(start: *const c_void, len: usize, to: fi_addr_t, offset: u64, key: u64) {
        state.put(Local::one(start, len), place(offset, key), Call::inject(to))
    }
    fn writedata(
        start: *const c_void, len: usize, _: Descriptor, data: u64, to: fi_addr_t, offset: u64,
        key: u64, context: Context,
    ) {
        state.put(Local::one(start, len), place(offset, key), Call::plain(to, context).data(data))
    }
    fn injectdata(
        start: *const c_void, len: usize, data: u64, to: fi_addr_t, offset: u64, key: u64,
    ) {
        state.put(Local::one(start, len), place(offset, key), Call::inject(to).data(data))
    }
}
