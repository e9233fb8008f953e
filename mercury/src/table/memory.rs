//! The calls on memory handles, and the puts and gets between them.

use std::ffi::{c_int, c_ulong, c_void};

use spinwire::{Operation, RemoteRegion, Rights};

use super::{class, copy_out, lent, status};
use crate::abi::{
    Callback, Class, Context, Kind, MEM_READ_ONLY, MEM_TYPE_HOST, MEM_WRITE_ONLY, Status,
};
use crate::addresses::Addr;
use crate::memory::{Handle, Span};
use crate::op::{Op, Posted};
use crate::status::explain;

pub unsafe extern "C" fn create(
    _: *mut Class,
    start: *mut u8,
    len: usize,
    flags: c_ulong,
    made: *mut *mut Handle,
) -> Status {
    let rights = match flags & (MEM_READ_ONLY | MEM_WRITE_ONLY) {
        0 => return Status::InvalidArgument,
        MEM_READ_ONLY => Rights::READ,
        MEM_WRITE_ONLY => Rights::WRITE,
        _ => Rights::READ_WRITE,
    };
    // SAFETY: NA's promise.
    unsafe {
        *made = Box::into_raw(Box::new(Handle::Local {
            span: Span::new(start, len),
            rights,
            region: None,
        }));
    }
    Status::Success
}

pub unsafe extern "C" fn free(na: *mut Class, handle: *mut Handle) {
    // SAFETY: NA gives up a handle that came from `Box::into_raw`.
    unsafe {
        deregister(na, handle);
        drop(Box::from_raw(handle));
    }
}

pub unsafe extern "C" fn register(
    na: *mut Class,
    handle: *mut Handle,
    memory_type: c_int,
    _: u64,
) -> Status {
    if memory_type != MEM_TYPE_HOST {
        let reason = "a device's memory cannot be registered: copy the data to the host";
        return explain(Status::NotSupported, reason);
    }
    // SAFETY: NA's promise.
    status(|| unsafe { (*handle).register(&class(na).domain) })
}

pub unsafe extern "C" fn deregister(na: *mut Class, handle: *mut Handle) -> Status {
    status(|| {
        // SAFETY: NA's promise.
        unsafe { class(na).deregister(&mut *handle) };
        Ok(())
    })
}

pub extern "C" fn serialized_size(_: *mut Class, _: *mut Handle) -> usize {
    RemoteRegion::LEN
}

pub unsafe extern "C" fn serialize(
    _: *mut Class,
    into: *mut u8,
    room: usize,
    handle: *mut Handle,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe { copy_out(&(*handle).remote()?.to_bytes(), into, room) })
}

pub unsafe extern "C" fn deserialize(
    _: *mut Class,
    made: *mut *mut Handle,
    bytes: *const u8,
    len: usize,
) -> Status {
    // SAFETY: NA's promise. It refuses a null buffer itself.
    status(|| unsafe {
        let bytes = std::slice::from_raw_parts(bytes, len).first_chunk();
        let region = RemoteRegion::from_bytes(*bytes.ok_or(Status::Overflow)?);
        *made = Box::into_raw(Box::new(Handle::Remote(region)));
        Ok(())
    })
}

/// A put completes at the engine's default level, once the target has applied it.
pub unsafe extern "C" fn access<const PUTS: bool>(
    na: *mut Class,
    context: *mut Context,
    callback: Callback,
    argument: *mut c_void,
    local: *mut Handle,
    local_offset: u64,
    remote: *mut Handle,
    remote_offset: u64,
    len: usize,
    target: *const Addr,
    _: u8,
    op: *mut Op,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        let (target, memory) = (lent(target), (*local).part(local_offset, len)?.memory());
        let place = (*remote).at(remote_offset)?;
        let (kind, operation) = match PUTS {
            true => (Kind::Put, Operation::put(target.peer, memory, place)),
            false => (Kind::Get, Operation::get(target.peer, memory, place)),
        };
        let posted = Posted::new(kind, context, callback, argument, op);
        (class(na).traffic).with(|it| it.start(posted, &target, operation));
        Ok(())
    })
}
