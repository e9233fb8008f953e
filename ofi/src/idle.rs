//! Yielding the CPU from idle polls, but only where another thread has a use for it.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How many idle polls in a row come before a yield. The most outlasts any ping-pong's wait.
const LEAST_PATIENCE: u16 = 2;
const MOST_PATIENCE: u16 = 512;
/// A yield that returns sooner than this found nothing else to run.
const ALONE: Duration = Duration::from_nanos(1200);
/// A yield that lasts this long met a thread that computes, and would keep every slice given it.
const CROWDED_OUT: Duration = Duration::from_micros(700);

thread_local! {
    // For the thread, not the queue: MPI polls a silent queue beside its busy one.
    static IDLE_POLLS: Cell<u16> = const { Cell::new(0) };
    static PATIENCE: Cell<u16> = const { Cell::new(MOST_PATIENCE) };
}

/// Call it after each poll, with no guard held.
#[inline(always)]
pub fn note(moved: bool) {
    let polls = IDLE_POLLS.with(|polls| {
        polls.set(if moved { 0 } else { polls.get() + 1 });
        polls.get()
    });
    if polls >= LEAST_PATIENCE && polls >= PATIENCE.get() {
        give_way();
    }
}

#[cold]
fn give_way() {
    let start = Instant::now();
    std::thread::yield_now();
    IDLE_POLLS.set(0);
    PATIENCE.set(match start.elapsed() {
        away if (ALONE..CROWDED_OUT).contains(&away) => (PATIENCE.get() / 4).max(LEAST_PATIENCE),
        _ => (PATIENCE.get() * 2).min(MOST_PATIENCE),
    });
}
