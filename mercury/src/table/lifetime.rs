//! Making and ending classes, contexts and operation ids.

use std::ffi::{c_char, c_ulong};
use std::ptr::null_mut;
use std::sync::Arc;

use super::{NAME, class, status, text};
use crate::abi::{self, Context, Info, OPT_FIREWALL_ADDR, ProtocolInfo, Status};
use crate::class::Class;
use crate::libna::Libna;
use crate::op::Op;
use crate::settings::{PROTOCOLS, Wishes, protocol};

pub unsafe extern "C" fn list_protocols(info: *const Info, list: *mut *mut ProtocolInfo) -> Status {
    // SAFETY: NA's promise. Each entry is checked before it is written.
    status(|| unsafe {
        *list = null_mut();
        // An error here would hide every other plugin's protocols too.
        let Ok(libna) = Libna::find() else {
            return Ok(());
        };
        let wanted = info.as_ref().map_or(String::new(), |it| text(it.protocol));
        for (name, _) in PROTOCOLS.iter().rev() {
            if wanted.is_empty() || wanted.as_bytes() == name.to_bytes() {
                let entry =
                    (libna.protocol_info_alloc)(NAME.as_ptr(), name.as_ptr(), c"any".as_ptr());
                entry.as_mut().ok_or(Status::NoMemory)?.next = *list;
                *list = entry;
            }
        }
        Ok(())
    })
}

pub unsafe extern "C" fn has_protocol(name: *const c_char) -> bool {
    // SAFETY: NA's promise.
    protocol(&unsafe { text(name) }).is_some()
}

/// A class that takes no requests listens too, since a third party may reach its memory.
pub unsafe extern "C" fn initialize(na: *mut abi::Class, info: *const Info, _: bool) -> Status {
    status(|| {
        let libna = Libna::find()?;
        // SAFETY: NA's promise, and its version has these layouts.
        unsafe {
            let wishes = Wishes {
                protocol: text((*info).protocol),
                place: text((*info).host),
                key: text((*info).auth_key),
                max_unexpected_size: (*info).max_unexpected_size,
                max_expected_size: (*info).max_expected_size,
                max_contexts: (*info).max_contexts,
            };
            (*na).plugin = Arc::into_raw(Class::open(libna, wishes)?).cast_mut().cast();
        }
        Ok(())
    })
}

pub unsafe extern "C" fn finalize(na: *mut abi::Class) -> Status {
    status(|| {
        // SAFETY: `initialize` made it, and NA does not use it again.
        drop(unsafe { Arc::<Class>::from_raw((*na).plugin.cast()) });
        Ok(())
    })
}

pub unsafe extern "C" fn has_feature(na: *mut abi::Class, features: c_ulong) -> bool {
    // SAFETY: NA's promise.
    let address = unsafe { class(na) }.myself.address();
    features == OPT_FIREWALL_ADDR && address.is_ok_and(|it| it.is_firewalled())
}

pub unsafe extern "C" fn create_context(
    na: *mut abi::Class,
    _: *mut Context,
    key: *mut usize,
    id: u8,
) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe {
        *key = class(na).traffic.lock().contexts.create(id)?;
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_context(na: *mut abi::Class, key: usize) -> Status {
    // SAFETY: NA's promise.
    status(|| unsafe { class(na) }.traffic.lock().destroy_context(key))
}

pub extern "C" fn create_op(_: *mut abi::Class, _: c_ulong) -> *mut Op {
    Box::into_raw(Op::new())
}

pub unsafe extern "C" fn destroy_op(_: *mut abi::Class, op: *mut Op) {
    // SAFETY: `create_op` made it, and by NA's promise it has completed.
    drop(unsafe { Box::from_raw(op) });
}
