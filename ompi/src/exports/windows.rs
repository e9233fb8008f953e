//! The functions of `c/spinwire.h` that are for windows.

use std::slice;

use spinwire::{Error, Memory, Region};

use super::{Engine, array};
use crate::access::{Access, Tally};
use crate::rank::Outcome;

fn boxed(region: Result<Region, Error>, key: &mut u64) -> Option<Box<Region>> {
    let region = region.inspect_err(|error| tracing::error!("cannot make a window: {error}"));
    region
        .inspect(|it| *key = it.remote().key())
        .ok()
        .map(Box::new)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_expose(
    engine: &Engine,
    start: *mut u8,
    len: usize,
    key: &mut u64,
) -> Option<Box<Region>> {
    // SAFETY: the caller's promise.
    let memory = unsafe { Memory::from_raw(start, len) };
    boxed(engine.lock().expose(Some(memory)), key)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_expose_dynamic(engine: &Engine, key: &mut u64) -> Option<Box<Region>> {
    boxed(engine.lock().expose(None), key)
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_withdraw(engine: &Engine, region: Option<Box<Region>>) {
    region
        .into_iter()
        .for_each(|it| engine.lock().withdraw(*it));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_attach(region: &Region, start: *mut u8, len: usize) -> bool {
    // SAFETY: the caller's promise. A word never crosses a page, so those at its ends are valid too.
    unsafe { region.attach(start, len) }
}

#[unsafe(no_mangle)]
extern "C" fn spinwire_detach(region: &Region, start: *const u8) -> bool {
    region.detach(start)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_try_write(engine: &Engine, tally: &Tally, access: &Access) -> bool {
    engine.with(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move |it| it.try_write(tally, access, unsafe { array(access.start, access.len) }),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_access(engine: &Engine, tally: &Tally, access: &Access) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { engine.lock().access(tally, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn spinwire_apply(access: &Access, target: *mut u8, len: usize) -> bool {
    let (op, element) = access.arithmetic();
    // SAFETY: the caller's promise.
    let (target, operands) = unsafe {
        (
            slice::from_raw_parts_mut(target, len),
            array(access.start, access.len),
        )
    };
    op.apply(element, target, operands).is_ok()
}
