//! Blocking signals, and taking them in one's own time.

use std::{mem, ptr};

use libc::c_int;

pub fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: on Linux all zeroes is the empty set, and `sigaddset` checks the number.
    unsafe {
        let mut set = mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes this thread's blocked signals, and returns those from before.
pub fn mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of([]);
    // SAFETY: both pointers are to live sets.
    unsafe { libc::pthread_sigmask(how, ptr::from_ref(set), &mut before) };
    before
}

/// Takes the next of these blocked signals.
pub fn wait(set: &libc::sigset_t) -> c_int {
    loop {
        // SAFETY: the set is live, and no details are asked for.
        if let signal @ 1.. = unsafe { libc::sigwaitinfo(set, ptr::null_mut()) } {
            return signal;
        }
    }
}

/// Takes a blocked signal if it is pending.
pub fn take(signal: c_int) -> bool {
    // SAFETY: all zeroes is a time of zero, both values are live, and no details are asked for.
    unsafe { libc::sigtimedwait(&set_of([signal]), ptr::null_mut(), &mem::zeroed()) == signal }
}
