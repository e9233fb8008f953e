//! The functions of `c/coll.h`, which says what each does and what its caller promises.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;

use spinwire::CollectiveKind::{self, *};
use spinwire::Reduction::{self, *};
use spinwire::{Collective, CollectiveId, Group};

use super::{Engine, array};
use crate::access::ELEMENTS;

#[rustfmt::skip]
const KINDS: [CollectiveKind; 9] =
    [Barrier, Broadcast, Reduce, Allreduce, Gather, Scatter, Allgather, ReduceScatter, AllToAll];
#[rustfmt::skip]
const REDUCTIONS: [Reduction; 10] = [Sum, Product, Min, Max, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor];

/// `SPINWIRE_OPEN`.
const OPEN: c_int = -1;

const _: () = assert!(size_of::<CollectiveId>() == 24 && align_of::<CollectiveId>() <= 8);

/// `spinwire_blocks_t`.
#[repr(C)]
struct Blocks {
    start: *mut u8,
    counts: *const c_int,
    places: *const c_int,
    unit: usize,
}

impl Blocks {
    /// Its lowest address, since places may be negative, and each block's bytes from there.
    ///
    /// # Safety
    /// Each list is null, or has `ranks` numbers.
    #[inline(always)]
    unsafe fn ranges(
        &self,
        ranks: usize,
    ) -> (*mut u8, impl ExactSizeIterator<Item = Range<usize>>) {
        // SAFETY: the caller's promise.
        let list = |it: *const c_int| unsafe { array(it, if it.is_null() { 0 } else { ranks }) };
        let (counts, places, unit) = (list(self.counts), list(self.places), self.unit);
        let lowest = places.iter().copied().min().unwrap_or(0) as isize;
        let mut end = 0;
        let ranges = counts.iter().enumerate().map(move |(rank, &count)| {
            let start =
                (places.get(rank)).map_or(end, |&it| (it as isize - lowest) as usize * unit);
            end = start + count as usize * unit;
            start..end
        });
        (self.start.wrapping_offset(lowest * unit as isize), ranges)
    }
}

/// `spinwire_collective_t`.
#[repr(C)]
struct Call {
    input: Blocks,
    output: Blocks,
    len: usize,
    root: c_int,
    kind: u8,
    reduction: u8,
    element: u8,
    varies: bool,
}

/// # Safety
/// As for [`Collective::set_reduction`].
#[inline(always)]
unsafe fn set_reduction(collective: &mut Collective, reduction: u8, element: u8) {
    let reduction = REDUCTIONS[usize::from(reduction)];
    // SAFETY: the caller's promise.
    unsafe { collective.set_reduction(reduction, ELEMENTS[usize::from(element)]) }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_new_group(
    engine: &Engine,
    comm: u16,
    lane: u32,
    failure: &mut MaybeUninit<c_int>,
) -> Option<Box<Group>> {
    let group = engine.lock().new_group(comm, lane);
    group.map_err(|it| failure.write(it)).ok().map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_hasten_setup(engine: &Engine, group: &Group) {
    engine.lock().engine.as_mut().hasten_setup(*group);
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_free_group(engine: Option<&Engine>, group: Box<Group>) {
    engine.inspect(|it| group.free(it.lock().engine.as_mut()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_start_collective(
    engine: &Engine,
    group: &Group,
    call: &Call,
    patient: bool,
    id: &mut MaybeUninit<CollectiveId>,
) -> c_int {
    let (kind, root) = (KINDS[usize::from(call.kind)], call.root as usize);
    let ranks = group.size();
    // SAFETY: the caller's promise.
    unsafe {
        let (input, output) = (call.input.ranges(ranks), call.output.ranges(ranks));
        let collective = &mut Collective::from_raw(kind, root, input.0, output.0, call.len);
        if call.varies {
            collective.set_blocks(input.1, output.1);
        }
        if matches!(kind, Reduce | Allreduce | ReduceScatter) {
            set_reduction(collective, call.reduction, call.element);
        }
        start(engine, group, collective, patient, id)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_start_allreduce(
    engine: &Engine,
    group: &Group,
    input: *const u8,
    output: *mut u8,
    len: usize,
    reduction: u8,
    element: u8,
    patient: bool,
    id: &mut MaybeUninit<CollectiveId>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if len == 0 {
            return start(engine, group, &mut Collective::barrier(), patient, id);
        }
        let collective = &mut Collective::from_raw(Allreduce, 0, input, output, len);
        set_reduction(collective, reduction, element);
        start(engine, group, collective, patient, id)
    }
}

/// # Safety
/// The collective's memory stays valid until it has an outcome.
#[inline(always)]
unsafe fn start(
    engine: &Engine,
    group: &Group,
    collective: &mut Collective,
    patient: bool,
    id: &mut MaybeUninit<CollectiveId>,
) -> c_int {
    let mut rank = engine.lock();
    // SAFETY: the caller's promise.
    let (started, has_succeeded) =
        unsafe { (rank.engine).start_collective(*group, collective, patient) };
    id.write(started);
    if has_succeeded { 0 } else { OPEN }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_collective_outcome(engine: &Engine, id: &CollectiveId) -> c_int {
    let mut rank = engine.lock();
    match rank.engine.collective_outcome(*id) {
        None => OPEN,
        Some(Ok(())) => 0,
        Some(Err(error)) => rank.number_error(error),
    }
}
