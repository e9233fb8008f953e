//! Yielding the CPU from idle polls, but only where another thread has a use for it.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How many idle polls in a row come before a yield. The most outlasts an interrupt at the peer.
const LEAST_PATIENCE: u16 = 2;
const MOST_PATIENCE: u16 = 2048;
/// A yield that lasts this long met a thread that computes, and would keep every slice given it.
const CROWDED_OUT: Duration = Duration::from_micros(700);

thread_local! {
    // For the thread, not the queue: MPI polls a silent queue beside its busy one.
    static IDLE_POLLS: Cell<u16> = const { Cell::new(0) };
    static PATIENCE: Cell<u16> = const { Cell::new(MOST_PATIENCE) };
    static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) };
}

/// Call it after each poll, with no guard held.
#[inline(always)]
pub fn note(moved: bool) {
    if moved {
        IDLE_POLLS.set(0);
    } else if IDLE_POLLS.replace(IDLE_POLLS.get() + 1) >= PATIENCE.get() {
        give_way();
    }
}

#[cold]
fn give_way() {
    let start = Instant::now();
    std::thread::yield_now();
    IDLE_POLLS.set(0);
    // Time alone cannot tell: on a busy host, a yield to nobody takes as long as a switch.
    let shared = has_been_switched_out() && start.elapsed() < CROWDED_OUT;
    PATIENCE.set(match shared {
        true => (PATIENCE.get() / 2).max(LEAST_PATIENCE),
        false => (PATIENCE.get() * 4).min(MOST_PATIENCE),
    });
}

/// Whether another thread has had this one's CPU, since this was last asked.
fn has_been_switched_out() -> bool {
    // SAFETY: zeros are a valid value, and the call writes only that.
    let switches = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    };
    SWITCHES.replace(switches) != switches
}
