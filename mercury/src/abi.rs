//! The layouts that NA 6 shares with a plugin. No distribution packages its headers.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use crate::addresses::Addr;
use crate::memory::Handle;
use crate::op::Op;

/// The major version of NA that these layouts belong to.
pub const MAJOR_VERSION: c_uint = 6;

pub const OPT_FIREWALL_ADDR: c_ulong = 2;
pub const ADDR_FIREWALL: u64 = 1;
pub const MEM_READ_ONLY: c_ulong = 1;
pub const MEM_WRITE_ONLY: c_ulong = 2;
pub const MEM_TYPE_HOST: c_int = 0;

/// The values of `na_return_t` that the plugin gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Success = 0,
    Permission = 1,
    NoEntry = 2,
    Again = 4,
    NoMemory = 5,
    Access = 6,
    Fault = 7,
    Busy = 8,
    InvalidArgument = 11,
    ProtocolError = 12,
    Overflow = 13,
    MessageSize = 14,
    ProtocolNotSupported = 15,
    NotSupported = 16,
    AddressInUse = 17,
    AddressNotAvailable = 18,
    HostUnreachable = 19,
    Timeout = 20,
    Canceled = 21,
    IoError = 22,
    HostFirewall = 23,
}

/// `na_cb_type_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Kind {
    SendUnexpected = 0,
    ReceiveUnexpected = 1,
    SendExpected = 3,
    ReceiveExpected = 4,
    Put = 5,
    Get = 6,
}

/// The start of `na_class_t`.
#[repr(C)]
pub struct Class {
    pub table: *const Table,
    pub plugin: *mut c_void,
}

/// The start of `na_context_t`.
#[repr(C)]
pub struct Context {
    pub plugin: usize,
}

/// The start of `struct na_info`, with the `struct na_init_info` inside it.
#[repr(C)]
pub struct Info {
    pub protocol: *const c_char,
    pub host: *const c_char,
    pub ip_subnet: *const c_char,
    pub auth_key: *const c_char,
    pub max_unexpected_size: usize,
    pub max_expected_size: usize,
    pub progress_mode: u8,
    pub address_format: c_int,
    pub max_contexts: u8,
}

/// The start of `struct na_protocol_info`.
#[repr(C)]
pub struct ProtocolInfo {
    pub next: *mut ProtocolInfo,
}

pub type Callback = Option<unsafe extern "C" fn(*const c_void)>;

/// `struct na_cb_completion_data`. Its first five fields are the union that describes a message.
#[repr(C)]
pub struct Record {
    pub len: usize,
    pub source: *const Addr,
    pub tag: u32,
    pub piece: *mut c_void,
    pub is_last_piece: bool,
    pub argument: *mut c_void,
    pub kind: Kind,
    pub status: Status,
    pub callback: Callback,
    pub plugin_callback: Callback,
    pub plugin_argument: *mut c_void,
    pub next: *mut Record,
}

/// A function that the plugin leaves to NA's default.
type Absent = Option<unsafe extern "C" fn()>;

pub type Message = unsafe extern "C" fn(
    *mut Class,
    *mut Context,
    Callback,
    *mut c_void,
    *mut u8,
    usize,
    *mut c_void,
    *const Addr,
    u8,
    u32,
    *mut Op,
) -> Status;

pub type Access = unsafe extern "C" fn(
    *mut Class,
    *mut Context,
    Callback,
    *mut c_void,
    *mut Handle,
    u64,
    *mut Handle,
    u64,
    usize,
    *const Addr,
    u8,
    *mut Op,
) -> Status;

/// `struct na_class_ops`.
#[repr(C)]
pub struct Table {
    pub class_name: *const c_char,
    pub get_protocol_info: unsafe extern "C" fn(*const Info, *mut *mut ProtocolInfo) -> Status,
    pub check_protocol: unsafe extern "C" fn(*const c_char) -> bool,
    pub initialize: unsafe extern "C" fn(*mut Class, *const Info, bool) -> Status,
    pub finalize: unsafe extern "C" fn(*mut Class) -> Status,
    pub cleanup: Absent,
    pub has_opt_feature: unsafe extern "C" fn(*mut Class, c_ulong) -> bool,
    pub context_create: unsafe extern "C" fn(*mut Class, *mut Context, *mut usize, u8) -> Status,
    pub context_destroy: unsafe extern "C" fn(*mut Class, usize) -> Status,
    pub op_create: unsafe extern "C" fn(*mut Class, c_ulong) -> *mut Op,
    pub op_destroy: unsafe extern "C" fn(*mut Class, *mut Op),
    pub addr_lookup: unsafe extern "C" fn(*mut Class, *const c_char, *mut *const Addr) -> Status,
    pub addr_free: unsafe extern "C" fn(*mut Class, *const Addr),
    pub addr_set_remove: Absent,
    pub addr_self: unsafe extern "C" fn(*mut Class, *mut *const Addr) -> Status,
    pub addr_dup: unsafe extern "C" fn(*mut Class, *const Addr, *mut *const Addr) -> Status,
    pub addr_cmp: unsafe extern "C" fn(*mut Class, *const Addr, *const Addr) -> bool,
    pub addr_is_self: unsafe extern "C" fn(*mut Class, *const Addr) -> bool,
    pub addr_to_string:
        unsafe extern "C" fn(*mut Class, *mut u8, *mut usize, *const Addr) -> Status,
    pub addr_get_serialize_size: unsafe extern "C" fn(*mut Class, *const Addr) -> usize,
    pub addr_serialize: unsafe extern "C" fn(*mut Class, *mut u8, usize, *const Addr) -> Status,
    pub addr_deserialize:
        unsafe extern "C" fn(*mut Class, *mut *const Addr, *const u8, usize, u64) -> Status,
    pub msg_get_max_unexpected_size: unsafe extern "C" fn(*mut Class) -> usize,
    pub msg_get_max_expected_size: unsafe extern "C" fn(*mut Class) -> usize,
    pub msg_get_unexpected_header_size: Absent,
    pub msg_get_expected_header_size: Absent,
    pub msg_get_max_tag: unsafe extern "C" fn(*mut Class) -> u32,
    pub msg_buf_alloc:
        unsafe extern "C" fn(*mut Class, usize, c_ulong, *mut *mut c_void) -> *mut c_void,
    pub msg_buf_free: unsafe extern "C" fn(*mut Class, *mut c_void, *mut c_void),
    pub msg_init_unexpected: Absent,
    pub msg_send_unexpected: Message,
    pub msg_recv_unexpected: unsafe extern "C" fn(
        *mut Class,
        *mut Context,
        Callback,
        *mut c_void,
        *mut u8,
        usize,
        *mut c_void,
        *mut Op,
    ) -> Status,
    pub msg_multi_recv_unexpected: Absent,
    pub msg_init_expected: Absent,
    pub msg_send_expected: Message,
    pub msg_recv_expected: Message,
    pub mem_handle_create:
        unsafe extern "C" fn(*mut Class, *mut u8, usize, c_ulong, *mut *mut Handle) -> Status,
    pub mem_handle_create_segments: Absent,
    pub mem_handle_free: unsafe extern "C" fn(*mut Class, *mut Handle),
    pub mem_handle_get_max_segments: Absent,
    pub mem_register: unsafe extern "C" fn(*mut Class, *mut Handle, c_int, u64) -> Status,
    pub mem_deregister: unsafe extern "C" fn(*mut Class, *mut Handle) -> Status,
    pub mem_handle_get_serialize_size: unsafe extern "C" fn(*mut Class, *mut Handle) -> usize,
    pub mem_handle_serialize:
        unsafe extern "C" fn(*mut Class, *mut u8, usize, *mut Handle) -> Status,
    pub mem_handle_deserialize:
        unsafe extern "C" fn(*mut Class, *mut *mut Handle, *const u8, usize) -> Status,
    pub put: Access,
    pub get: Access,
    pub poll_get_fd: unsafe extern "C" fn(*mut Class, *mut Context) -> c_int,
    pub poll_try_wait: unsafe extern "C" fn(*mut Class, *mut Context) -> bool,
    pub poll: unsafe extern "C" fn(*mut Class, *mut Context, *mut c_uint) -> Status,
    pub poll_wait: unsafe extern "C" fn(*mut Class, *mut Context, c_uint, *mut c_uint) -> Status,
    pub cancel: unsafe extern "C" fn(*mut Class, *mut Context, *mut Op) -> Status,
}

// SAFETY: its one pointer is to constant text.
unsafe impl Sync for Table {}
