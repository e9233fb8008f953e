//! Yielding the CPU from idle polls, but only where another thread has a use for it.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How many idle polls in a row come before a yield.
const LEAST_PATIENCE: u32 = 2;
const MOST_PATIENCE: u32 = 32;
/// How much longer a thread with a CPU to itself polls. It outlasts an interrupt at the peer, and
/// is well short of `CROWDED_OUT`, or two pollers would each take the other for a computation.
const EXTRA_SPIN: Duration = Duration::from_micros(100);
/// A yield that lasts this long met a thread that computes, and would keep every slice given it.
const CROWDED_OUT: Duration = Duration::from_micros(700);

thread_local! {
    // For the thread, not the queue: MPI polls a silent queue beside its busy one.
    static IDLE_POLLS: Cell<u32> = const { Cell::new(0) };
    static SPIN_ENDS: Cell<Option<Instant>> = const { Cell::new(None) };
    static PATIENCE: Cell<u32> = const { Cell::new(MOST_PATIENCE) };
    static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) };
}

/// Call it after each poll, with no guard held.
#[inline(always)]
pub fn note(moved: bool) {
    let polls = if moved { 0 } else { IDLE_POLLS.get() + 1 };
    IDLE_POLLS.set(polls);
    // Patience is a power of two.
    if !moved && polls & (PATIENCE.get() - 1) == 0 {
        give_way(polls);
    }
}

#[cold]
fn give_way(polls: u32) {
    let start = Instant::now();
    if polls == MOST_PATIENCE {
        SPIN_ENDS.set(Some(start + EXTRA_SPIN));
    }
    if polls >= MOST_PATIENCE && Some(start) < SPIN_ENDS.get() {
        return;
    }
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
