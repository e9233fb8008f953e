//! Atomics. The engine fetches in place, so operands are gathered into a pooled buffer.

use std::ffi::{c_int, c_void};

use spinwire::{AtomicOp, Element, MAX_ATOMIC_BYTES, Operation, RemoteAddress};

use super::State;
use super::post::{Call, Context, Descriptor, Descriptors, calls};
use super::rma::place;
use crate::boundary::{array, put, required, status};
use crate::error::{Errno, Result};
use crate::sys::*;

/// libfabric's three families of atomic call, as `fi_query_atomic` names them.
const PLAIN: u64 = 0;
const FETCH: u64 = FI_FETCH_ATOMIC;
const COMPARE: u64 = FI_COMPARE_ATOMIC;

#[derive(Clone, Copy)]
struct Arithmetic {
    family: u64,
    op: AtomicOp,
    element: Element,
}

impl Arithmetic {
    fn new(family: u64, datatype: fi_datatype, op: fi_op) -> Result<Arithmetic> {
        let element = match datatype {
            FI_INT8 => Element::I8,
            FI_UINT8 => Element::U8,
            FI_INT16 => Element::I16,
            FI_UINT16 => Element::U16,
            FI_INT32 => Element::I32,
            FI_UINT32 => Element::U32,
            FI_INT64 => Element::I64,
            FI_UINT64 => Element::U64,
            FI_FLOAT => Element::F32,
            FI_DOUBLE => Element::F64,
            _ => return Err(Errno::NOT_SUPPORTED),
        };
        let op = match (op, family) {
            (FI_CSWAP, COMPARE) => AtomicOp::CompareSwap,
            (_, COMPARE) => return Err(Errno::NOT_SUPPORTED),
            (FI_ATOMIC_READ, FETCH) => AtomicOp::Read,
            (FI_ATOMIC_WRITE, _) => AtomicOp::Swap,
            (FI_MIN, _) => AtomicOp::Min,
            (FI_MAX, _) => AtomicOp::Max,
            (FI_SUM, _) => AtomicOp::Sum,
            (FI_PROD, _) => AtomicOp::Product,
            (FI_LOR, _) => AtomicOp::LogicalOr,
            (FI_LAND, _) => AtomicOp::LogicalAnd,
            (FI_LXOR, _) => AtomicOp::LogicalXor,
            (FI_BOR, _) => AtomicOp::Or,
            (FI_BAND, _) => AtomicOp::And,
            (FI_BXOR, _) => AtomicOp::Xor,
            _ => return Err(Errno::NOT_SUPPORTED),
        };
        Errno::NOT_SUPPORTED.unless(op.supports(element))?;
        Ok(Arithmetic {
            family,
            op,
            element,
        })
    }

    /// A comparison takes a second array of operands.
    fn arrays(self) -> usize {
        if self.family == COMPARE { 2 } else { 1 }
    }

    fn most_elements(self) -> usize {
        MAX_ATOMIC_BYTES / self.arrays() / self.element.size()
    }
}

/// An atomic's local arrays. Those that its family does not have are empty.
#[derive(Default)]
struct Arrays<'a> {
    operands: &'a [fi_ioc],
    expected: &'a [fi_ioc],
    results: &'a [fi_ioc],
}

fn elements(parts: &[fi_ioc]) -> usize {
    parts
        .iter()
        .fold(0, |sum, part| sum.saturating_add(part.count))
}

fn one(start: *const c_void, count: usize) -> [fi_ioc; 1] {
    let addr = start.cast_mut();
    [fi_ioc { addr, count }]
}

impl State {
    /// # Safety
    /// Each array must hold its elements, and the results stay writable until the completion.
    unsafe fn atomic(
        &mut self,
        how: Arithmetic,
        arrays: Arrays,
        at: RemoteAddress,
        call: Call,
    ) -> Result {
        let reads_only = how.op == AtomicOp::Read;
        let count = elements(if reads_only {
            arrays.results
        } else {
            arrays.operands
        });
        let size = how.element.size();
        Errno::BAD_FLAGS.unless(call.data.is_none())?;
        Errno::MESSAGE_SIZE.unless(count <= how.most_elements())?;
        Errno::INVALID.unless(how.family == PLAIN || elements(arrays.results) >= count)?;
        Errno::INVALID.unless(how.family != COMPARE || elements(arrays.expected) == count)?;

        let mut operands = self.engine.buffer(count * size * how.arrays())?;
        let mut rest = &mut operands[..];
        for part in arrays
            .operands
            .iter()
            .chain(arrays.expected)
            .filter(|_| !reads_only)
        {
            // SAFETY: the contract is the same.
            let bytes = unsafe { array(part.addr.cast::<u8>(), part.count * size) }?;
            let room = rest.split_off_mut(..bytes.len()).ok_or(Errno::INVALID)?;
            room.copy_from_slice(bytes);
        }
        // What the pool's buffer held before must not travel.
        rest.fill(0);
        if how.family == PLAIN {
            let atomic = |peer| Operation::atomic(peer, how.op, how.element, operands, at);
            return self.transmit(FI_ATOMIC | FI_WRITE, call, count * size, atomic);
        }
        self.make_room();
        if let Some(request) = self.requests.get(self.requests.next()) {
            let range = |part: &fi_ioc| {
                (
                    part.addr.expose_provenance(),
                    part.count.saturating_mul(size),
                )
            };
            request.results.clear();
            request.results.extend(arrays.results.iter().map(range));
        }
        let fetch = |peer| Operation::fetch_atomic(peer, how.op, how.element, operands, at);
        self.transmit(FI_ATOMIC | FI_READ, call, count * size, fetch)
    }

    /// # Safety
    /// As for [`State::atomic`], and `message` must be null or as fi_atomic(3) describes.
    unsafe fn atomic_message(
        &mut self,
        family: u64,
        message: *const fi_msg_atomic,
        arrays: Arrays,
        flags: u64,
    ) -> Result {
        // SAFETY: the contract is the same.
        unsafe {
            let it = required(message)?;
            let [remote] = array(it.rma_iov, it.rma_iov_count)? else {
                return Err(Errno::INVALID);
            };
            let operands = operands_of(it.op, it.msg_iov, it.iov_count)?;
            self.atomic(
                Arithmetic::new(family, it.datatype, it.op)?,
                Arrays { operands, ..arrays },
                place(remote.addr, remote.key),
                Call::given(it.addr, it.context, it.data, flags),
            )
        }
    }
}

pub(super) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(fetch),
    readwritev: Some(fetchv),
    readwritemsg: Some(fetchmsg),
    compwrite: Some(compare),
    compwritev: Some(comparev),
    compwritemsg: Some(comparemsg),
    writevalid: Some(valid::<PLAIN>),
    readwritevalid: Some(valid::<FETCH>),
    compwritevalid: Some(valid::<COMPARE>),
};

calls! { state;
    fn write(
        operands: *const c_void, count: usize, _: Descriptor, to: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let arrays = Arrays { operands: &one(operands, count), ..Arrays::default() };
        let how = Arithmetic::new(PLAIN, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn writev(
        operands: *const fi_ioc, _: Descriptors, count: usize, to: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let arrays = Arrays { operands: array(operands, count)?, ..Arrays::default() };
        let how = Arithmetic::new(PLAIN, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn writemsg(message: *const fi_msg_atomic, flags: u64) {
        state.atomic_message(PLAIN, message, Arrays::default(), flags)
    }
    fn inject(
        operands: *const c_void, count: usize, to: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, op: fi_op,
    ) {
        let arrays = Arrays { operands: &one(operands, count), ..Arrays::default() };
        let how = Arithmetic::new(PLAIN, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::inject(to))
    }
    fn fetch(
        operands: *const c_void, count: usize, _: Descriptor, results: *mut c_void, _: Descriptor,
        to: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let (operands, results) = (&one(operands, count), &one(results, count));
        let arrays = Arrays { operands, results, expected: &[] };
        let how = Arithmetic::new(FETCH, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn fetchv(
        operands: *const fi_ioc, _: Descriptors, count: usize,
        results: *mut fi_ioc, _: Descriptors, result_count: usize,
        to: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let operands = operands_of(op, operands, count)?;
        let arrays = Arrays { operands, results: array(results, result_count)?, expected: &[] };
        let how = Arithmetic::new(FETCH, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn fetchmsg(
        message: *const fi_msg_atomic, results: *mut fi_ioc, _: Descriptors, result_count: usize,
        flags: u64,
    ) {
        let arrays = Arrays { results: array(results, result_count)?, ..Arrays::default() };
        state.atomic_message(FETCH, message, arrays, flags)
    }
    fn compare(
        operands: *const c_void, count: usize, _: Descriptor, expected: *const c_void, _: Descriptor,
        results: *mut c_void, _: Descriptor,
        to: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let (operands, expected) = (&one(operands, count), &one(expected, count));
        let arrays = Arrays { operands, expected, results: &one(results, count) };
        let how = Arithmetic::new(COMPARE, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn comparev(
        operands: *const fi_ioc, _: Descriptors, count: usize,
        expected: *const fi_ioc, _: Descriptors, expected_count: usize,
        results: *mut fi_ioc, _: Descriptors, result_count: usize,
        to: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) {
        let (operands, expected) = (array(operands, count)?, array(expected, expected_count)?);
        let arrays = Arrays { operands, expected, results: array(results, result_count)? };
        let how = Arithmetic::new(COMPARE, datatype, op)?;
        state.atomic(how, arrays, place(offset, key), Call::plain(to, context))
    }
    fn comparemsg(
        message: *const fi_msg_atomic, expected: *const fi_ioc, _: Descriptors, expected_count: usize,
        results: *mut fi_ioc, _: Descriptors, result_count: usize, flags: u64,
    ) {
        let (expected, results) = (array(expected, expected_count)?, array(results, result_count)?);
        state.atomic_message(COMPARE, message, Arrays { operands: &[], expected, results }, flags)
    }
}

/// An atomic read has no operands, and its list may be null whatever its count.
///
/// # Safety
/// As for [`array`].
unsafe fn operands_of<'a>(op: fi_op, parts: *const fi_ioc, count: usize) -> Result<&'a [fi_ioc]> {
    // SAFETY: the contract is the same.
    unsafe { array(parts, if op == FI_ATOMIC_READ { 0 } else { count }) }
}

unsafe extern "C" fn valid<const FAMILY: u64>(
    _: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        put(
            count,
            Arithmetic::new(FAMILY, datatype, op)?.most_elements(),
        )
    })
}

pub unsafe extern "C" fn query_atomic(
    _: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    out: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    status(|| {
        Errno::NOT_SUPPORTED.unless(flags & FI_TAGGED == 0)?;
        Errno::BAD_FLAGS.unless(matches!(flags, PLAIN | FETCH | COMPARE))?;
        let how = Arithmetic::new(flags, datatype, op)?;
        let (count, size) = (how.most_elements(), how.element.size());
        // SAFETY: the caller's promise.
        unsafe { put(out, fi_atomic_attr { count, size }) }
    })
}
