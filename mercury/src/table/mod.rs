//! The table that Mercury finds by its name, and the crossing from C.
//!
//! Every `unsafe extern "C"` function here has the contract of the `NA_` call that leads to it. "NA's
//! promise" in a safety comment means that call's description in `na.h`.

mod addresses;
mod lifetime;
mod memory;
mod messages;
mod progress;

use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::abi::{self, Status, Table};
use crate::addresses::Addr;
use crate::class::Class;
use crate::status::Result;

const NAME: &CStr = c"spinwire";

#[unsafe(export_name = "na_spinwire_class_ops_g")]
static TABLE: Table = Table {
    class_name: NAME.as_ptr(),
    get_protocol_info: lifetime::list_protocols,
    check_protocol: lifetime::has_protocol,
    initialize: lifetime::initialize,
    finalize: lifetime::finalize,
    cleanup: None,
    has_opt_feature: lifetime::has_feature,
    context_create: lifetime::create_context,
    context_destroy: lifetime::destroy_context,
    op_create: lifetime::create_op,
    op_destroy: lifetime::destroy_op,
    addr_lookup: addresses::look_up,
    addr_free: addresses::free,
    addr_set_remove: None,
    addr_self: addresses::myself,
    addr_dup: addresses::duplicate,
    addr_cmp: addresses::are_same,
    addr_is_self: addresses::is_myself,
    addr_to_string: addresses::to_text,
    addr_get_serialize_size: addresses::serialized_size,
    addr_serialize: addresses::serialize,
    addr_deserialize: addresses::deserialize,
    msg_get_max_unexpected_size: messages::max_unexpected_size,
    msg_get_max_expected_size: messages::max_expected_size,
    msg_get_unexpected_header_size: None,
    msg_get_expected_header_size: None,
    msg_get_max_tag: messages::max_tag,
    msg_buf_alloc: messages::allocate,
    msg_buf_free: messages::free,
    msg_init_unexpected: None,
    msg_send_unexpected: messages::send::<false>,
    msg_recv_unexpected: messages::receive_unexpected,
    msg_multi_recv_unexpected: None,
    msg_init_expected: None,
    msg_send_expected: messages::send::<true>,
    msg_recv_expected: messages::receive_expected,
    mem_handle_create: memory::create,
    mem_handle_create_segments: None,
    mem_handle_free: memory::free,
    mem_handle_get_max_segments: None,
    mem_register: memory::register,
    mem_deregister: memory::deregister,
    mem_handle_get_serialize_size: memory::serialized_size,
    mem_handle_serialize: memory::serialize,
    mem_handle_deserialize: memory::deserialize,
    put: memory::access::<true>,
    get: memory::access::<false>,
    poll_get_fd: progress::descriptor,
    poll_try_wait: progress::try_wait,
    poll: progress::poll,
    poll_wait: progress::wait,
    cancel: progress::cancel,
};

/// Runs a call that returns a status. A panic becomes `NA_FAULT`.
#[inline(always)]
fn status(call: impl FnOnce() -> Result) -> Status {
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Status::Fault));
    result.err().unwrap_or(Status::Success)
}

/// # Safety
/// The class must have been initialized, and not be finalized while the result is used.
#[inline(always)]
unsafe fn class<'a>(na: *mut abi::Class) -> &'a Class {
    // SAFETY: `initialize` put it there.
    unsafe { &*(*na).plugin.cast() }
}

/// Borrows NA's reference to an address.
///
/// # Safety
/// That reference must outlive the result.
#[inline(always)]
unsafe fn lent(addr: *const Addr) -> ManuallyDrop<Arc<Addr>> {
    // SAFETY: NA gets addresses only from `Arc::into_raw`.
    ManuallyDrop::new(unsafe { Arc::from_raw(addr) })
}

/// Null is taken as empty.
///
/// # Safety
/// Otherwise it must end in a zero.
unsafe fn text(start: *const c_char) -> String {
    match start.is_null() {
        true => String::new(),
        // SAFETY: the caller's promise.
        false => unsafe { CStr::from_ptr(start) }.to_string_lossy().into(),
    }
}

/// # Safety
/// `into` must be valid to write for `room` bytes.
unsafe fn copy_out(bytes: &[u8], into: *mut u8, room: usize) -> Result {
    if bytes.len() > room {
        return Err(Status::Overflow);
    }
    // SAFETY: they fit.
    unsafe { into.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}
