//! The calls on addresses.

use std::ffi::c_char;
use std::sync::Arc;

use spinwire::Address;

use super::{class, copy_out, lent, status, text};
use crate::abi::{ADDR_FIREWALL, Class, Status};
use crate::addresses::Addr;
use crate::status::Result;

/// Gives NA a reference.
///
/// # Safety
/// `place` must be valid to write.
unsafe fn give(place: *mut *const Addr, find: impl FnOnce() -> Result<Arc<Addr>>) -> Status {
    // SAFETY: the caller's promise.
    status(|| find().map(|addr| unsafe { *place = Arc::into_raw(addr) }))
}

pub unsafe extern "C" fn look_up(
    na: *mut Class,
    name: *const c_char,
    found: *mut *const Addr,
) -> Status {
    // SAFETY: NA's promise.
    unsafe { give(found, || class(na).look_up(&text(name))) }
}

pub unsafe extern "C" fn myself(na: *mut Class, found: *mut *const Addr) -> Status {
    // SAFETY: NA's promise.
    unsafe { give(found, || Ok(class(na).myself.clone())) }
}

pub unsafe extern "C" fn duplicate(
    _: *mut Class,
    addr: *const Addr,
    copy: *mut *const Addr,
) -> Status {
    // SAFETY: NA's promise.
    unsafe { give(copy, || Ok(Arc::clone(&lent(addr)))) }
}

pub unsafe extern "C" fn free(_: *mut Class, addr: *const Addr) {
    // SAFETY: NA gives up a reference that came from `Arc::into_raw`.
    drop(unsafe { Arc::from_raw(addr) });
}

pub unsafe extern "C" fn are_same(na: *mut Class, one: *const Addr, other: *const Addr) -> bool {
    // SAFETY: NA's promise.
    one == other || unsafe { class(na).are_same(&*one, &*other) }
}

pub unsafe extern "C" fn is_myself(na: *mut Class, addr: *const Addr) -> bool {
    // SAFETY: NA's promise.
    unsafe { are_same(na, Arc::as_ptr(&class(na).myself), addr) }
}

/// With no buffer it gives only the size, which counts the final zero.
pub unsafe extern "C" fn to_text(
    na: *mut Class,
    into: *mut u8,
    size: *mut usize,
    addr: *const Addr,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        let name = class(na).name(&*addr)? + "\0";
        match (into.is_null(), size.replace(name.len())) {
            (true, _) => Ok(()),
            (false, room) => copy_out(name.as_bytes(), into, room),
        }
    })
}

pub extern "C" fn serialized_size(_: *mut Class, _: *const Addr) -> usize {
    Address::LEN
}

pub unsafe extern "C" fn serialize(
    na: *mut Class,
    into: *mut u8,
    room: usize,
    addr: *const Addr,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe { copy_out(&class(na).address_of(&*addr)?.to_bytes(), into, room) })
}

pub unsafe extern "C" fn deserialize(
    na: *mut Class,
    found: *mut *const Addr,
    bytes: *const u8,
    len: usize,
    flags: u64,
) -> Status {
    // SAFETY: NA's promise. It refuses a null buffer itself.
    unsafe {
        let bytes = std::slice::from_raw_parts(bytes, len);
        give(found, || {
            class(na).deserialize(bytes, flags & ADDR_FIREWALL != 0)
        })
    }
}
