//! `fi_getinfo`: what the provider offers.

mod hints;

use std::ffi::{c_char, c_int, c_void};

use hints::Hints;
use spinwire::Address;

use crate::boundary::{put, status, text};
use crate::error::{Errno, Result};
use crate::name::Format;
use crate::sys::*;
use crate::{NAME, log};

/// The most that every transport sends as one frame. Past it, MPICH asks for an acknowledgement.
pub const INJECT_SIZE: usize = 8192;
pub const IOV_LIMIT: usize = 32;
pub const MAX_MESSAGE: usize = 1 << 62;
/// What is reported unless the hints ask for more. The queues grow as needed.
pub const QUEUE_SIZE: usize = 4096;
const MAX_QUEUE: usize = 1 << 30;
/// Only descriptors and memory limit how many objects there can be.
const OBJECTS: usize = 1024;
const PROTOCOL: u32 = 1 << 31 | 0x5357;

/// Marks the queries of `ofi_rxm` and its like, which look for a provider to lay themselves over.
const FROM_UTILITY_PROVIDER: u64 = 1 << 59;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
const ACCESSES: u64 = FI_RMA | FI_ATOMIC;
const ACCESS_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = MESSAGES | ACCESSES | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
const RX_CAPS: u64 = MESSAGES
    | ACCESSES
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_SOURCE;
const CAPS: u64 = TX_CAPS | RX_CAPS | DOMAIN_CAPS;

pub const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS | NO_CONNECT;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | NO_CONNECT;

/// The orders that the engine keeps at no cost. Any other is kept with a fence.
pub const FREE_ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
const ORDERS: u64 = FREE_ORDERS
    | FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_RAS
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_WAS
    | FI_ORDER_SAR
    | FI_ORDER_SAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW;

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        Errno::NO_DATA.unless(flags & FROM_UTILITY_PROVIDER == 0)?;
        spinwire::log_to_stderr();
        let hints = Hints::read(hints);
        let (node, service) = (text(node), text(service));
        let places = hints
            .check(api)
            .and_then(|()| hints.places(node.as_deref(), service.as_deref(), flags));
        let places = places.map_err(|reason| {
            log::refusal(&reason);
            Errno::NO_DATA
        })?;
        put(out, describe(&hints, &places)?)
    })
}

/// Where an endpoint is to listen, and whom it is to call.
struct Places {
    format: Format,
    source: Address,
    destination: Option<Address>,
}

/// The capabilities asked for, what they imply, and those that cost nothing.
fn capabilities(asked: u64) -> u64 {
    let mut caps = asked | DOMAIN_CAPS | FI_FENCE;
    if asked & (MESSAGES | ACCESSES) == 0 {
        caps |= MESSAGES | ACCESSES;
    }
    if asked == 0 {
        return CAPS;
    }
    for (kinds, sides) in [(MESSAGES, MESSAGE_SIDES), (ACCESSES, ACCESS_SIDES)] {
        if caps & kinds != 0 && caps & sides == 0 {
            caps |= sides;
        }
    }
    caps
}

fn given_or<T: Default + PartialEq>(given: T, default: T) -> T {
    if given == T::default() {
        default
    } else {
        given
    }
}

fn describe(hints: &Hints, places: &Places) -> Result<*mut fi_info> {
    // SAFETY: the running library allocates every attribute, zeroed and at its own size. It frees
    // them, and the names and addresses put in them, with the C library's `free`.
    unsafe {
        let info = fi_dupinfo(std::ptr::null()).as_mut();
        let info = info.ok_or(Errno::NO_MEMORY)?;
        info.caps = capabilities(hints.info.caps | hints.tx.caps | hints.rx.caps);
        info.addr_format = places.format.code();
        (info.src_addr, info.src_addrlen) = allocate(places.format, &places.source);
        if let Some(destination) = &places.destination {
            (info.dest_addr, info.dest_addrlen) = allocate(places.format, destination);
        }
        describe_queues(hints, info.caps, &mut *info.tx_attr, &mut *info.rx_attr);
        describe_endpoint(&hints.endpoint, &mut *info.ep_attr);
        describe_domain(&hints.domain, &mut *info.domain_attr);
        (*info.domain_attr).name = libc::strdup(NAME.as_ptr());
        (*info.fabric_attr).name = libc::strdup(NAME.as_ptr());
        Ok(info)
    }
}

fn allocate(format: Format, address: &Address) -> (*mut c_void, usize) {
    let bytes = format.encode(address).unwrap_or_default();
    // SAFETY: the block has room for the bytes.
    unsafe {
        let block = libc::malloc(bytes.len());
        if block.is_null() {
            return (block, 0);
        }
        block.copy_from(bytes.as_ptr().cast(), bytes.len());
        (block, bytes.len())
    }
}

fn describe_queues(hints: &Hints, caps: u64, tx: &mut fi_tx_attr, rx: &mut fi_rx_attr) {
    let order = FREE_ORDERS | hints.tx.msg_order | hints.rx.msg_order;
    (tx.caps, rx.caps) = (caps & TX_CAPS, caps & RX_CAPS);
    (tx.op_flags, rx.op_flags) = (hints.tx.op_flags, hints.rx.op_flags);
    (tx.msg_order, rx.msg_order) = (order, order);
    (tx.size, rx.size) = (hints.tx.size.max(QUEUE_SIZE), hints.rx.size.max(QUEUE_SIZE));
    (tx.iov_limit, rx.iov_limit) = (IOV_LIMIT, IOV_LIMIT);
    tx.inject_size = INJECT_SIZE;
    tx.rma_iov_limit = 1;
    rx.total_buffered_recv = hints.rx.total_buffered_recv;
}

fn describe_endpoint(hints: &fi_ep_attr, endpoint: &mut fi_ep_attr) {
    endpoint.type_ = FI_EP_RDM;
    (endpoint.protocol, endpoint.protocol_version) = (PROTOCOL, 1);
    endpoint.max_msg_size = MAX_MESSAGE;
    endpoint.max_order_raw_size = MAX_MESSAGE;
    endpoint.max_order_war_size = MAX_MESSAGE;
    endpoint.max_order_waw_size = MAX_MESSAGE;
    // Alternating bits mean 64 fields of one bit each, so any mask works.
    endpoint.mem_tag_format = given_or(hints.mem_tag_format, 0xaaaa_aaaa_aaaa_aaaa);
    (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);
}

fn describe_domain(hints: &fi_domain_attr, domain: &mut fi_domain_attr) {
    domain.threading = given_or(hints.threading, FI_THREAD_SAFE);
    domain.control_progress = given_or(hints.control_progress, FI_PROGRESS_AUTO);
    // The progress thread makes progress automatic, but polling is much faster.
    domain.set_data_progress(given_or(hints.data_progress(), FI_PROGRESS_MANUAL));
    domain.resource_mgmt = given_or(hints.resource_mgmt, FI_RM_ENABLED);
    // Left unspecified, it says that every type works.
    domain.av_type = hints.av_type;
    if hints.mr_mode == MR_SCALABLE {
        domain.mr_mode = hints.mr_mode;
    }
    (domain.mr_key_size, domain.cq_data_size) = (8, 8);
    domain.cq_cnt = hints.cq_cnt.max(OBJECTS);
    domain.ep_cnt = hints.ep_cnt.max(OBJECTS);
    domain.cntr_cnt = hints.cntr_cnt.max(OBJECTS);
    domain.tx_ctx_cnt = hints.tx_ctx_cnt.max(OBJECTS);
    domain.rx_ctx_cnt = hints.rx_ctx_cnt.max(OBJECTS);
    domain.mr_cnt = hints.mr_cnt.max(64 * OBJECTS);
    (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
    domain.mr_iov_limit = 1;
    domain.caps = DOMAIN_CAPS;
}
