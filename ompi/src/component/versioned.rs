//! The components whose layouts depend on Open MPI's version.
//!
//! Open MPI reads only a component's base before it opens it. So each is exported as a base with room
//! after it, which its `open` fills from the build's `SPINWIRE_COMPONENT`.

use std::ffi::c_int;
use std::ptr;

use super::{Base, NOT_AVAILABLE, base, loaded};

const ROOM: usize = 32;

#[repr(C)]
struct Component {
    base: Base,
    functions: [usize; ROOM],
}

/// `spinwire_component_t`.
#[repr(C)]
struct Offer {
    start: *const Component,
    len: usize,
}

macro_rules! export {
    ($framework:literal) => {
        const _: () = {
            #[unsafe(export_name = concat!("mca_", $framework, "_spinwire_component"))]
            static mut COMPONENT: Component = Component {
                base: base($framework, 0, open),
                functions: [0; ROOM],
            };

            extern "C" fn open() -> c_int {
                // SAFETY: Open MPI opens a framework on one thread, before any other use of it.
                unsafe { fill(&raw mut COMPONENT, concat!("spinwire_", $framework, "_1")) }
            }
        };
    };
}

export!("coll");
export!("osc");

/// Declines if no build fits, or if the build offers no such component.
///
/// # Safety
/// Nothing else uses `component` meanwhile.
unsafe fn fill(component: *mut Component, symbol: &str) -> c_int {
    // SAFETY: a symbol of such a name is an offer.
    let offer = loaded().and_then(|it| unsafe { it.0.get::<&Offer>(symbol.as_bytes()) }.ok());
    let fits = |it: &&Offer| (size_of::<Base>()..=size_of::<Component>()).contains(&it.len);
    let Some(&Offer { start, len }) = offer.map(|it| *it).filter(fits) else {
        return NOT_AVAILABLE;
    };
    // SAFETY: both start with a base, and have at least `len` bytes.
    unsafe {
        (*component).base.framework_version = (*start).base.framework_version;
        ptr::copy_nonoverlapping(
            (&raw const (*start).functions).cast::<u8>(),
            (&raw mut (*component).functions).cast(),
            len - size_of::<Base>(),
        );
    }
    0
}
