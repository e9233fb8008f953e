//! Crossing from C: every call ends in a number, even if it panics or is not offered.
//!
//! Every `unsafe extern "C"` function of this crate has the contract of the libfabric call that it
//! implements. "The caller's promise" in a safety comment means that call's manual page.

mod object;
mod pointers;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use object::{Class, Object, table};
pub use pointers::{array, copy_out, copy_text, put, required, text};

use crate::error::{Errno, Result};

/// Runs a call that returns a count or a negated error. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub fn counted(call: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno::OTHER)) {
        Ok(count) => count as isize,
        Err(Errno(errno)) => -(errno as isize),
    }
}

/// Runs a call that returns zero or a negated error.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result) -> c_int {
    counted(
        #[inline(always)]
        || call().map(|()| 0),
    ) as c_int
}

/// A panic has already been reported to the caller whose call it ended.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Declares functions that fill a slot of an operations table, one for each number of arguments.
macro_rules! refusals {
    ($($name:ident($($argument:ident)*);)*) => {$(
        pub extern "C" fn $name<$($argument,)* R: From<i16>>($(_: $argument),*) -> R {
            R::from(-libc::ENOSYS as i16)
        }
    )*};
}

refusals! {
    refuse1(A);
    refuse2(A B);
    refuse3(A B C);
    refuse4(A B C D);
    refuse5(A B C D E);
    refuse6(A B C D E F);
    refuse9(A B C D E F G H I);
    refuse10(A B C D E F G H I J);
    refuse11(A B C D E F G H I J K);
    refuse12(A B C D E F G H I J K L);
}
