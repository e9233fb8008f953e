//! A progress thread that has a CPU of its own, and so can watch the callers instead of napping.
//!
//! Taking the guard from a caller costs that caller some microseconds. So the poller is quick to take
//! over only when a transfer is under way, and small messages stay with the thread that made them.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::Embedder;
use super::lock::{self, Lock};
use super::progress::{self, Signals};
use crate::{Idle, Idler};

/// The time between looks, each of which takes a cache line from the caller.
const GLANCE: Duration = Duration::from_micros(10);
/// How long callers must have been away while a transfer is under way, and while none is.
const SOON: Duration = Duration::from_micros(20);
const LATE: Duration = Duration::from_micros(800);

/// How many threads are in `fork`, and how many pollers may hold a guard.
static FORKS: AtomicU32 = AtomicU32::new(0);
static DRIVING: AtomicU32 = AtomicU32::new(0);

/// Waits for any fork to end.
fn begin_driving() {
    DRIVING.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) > 0 {
        DRIVING.fetch_sub(1, SeqCst);
        std::thread::sleep(GLANCE);
        DRIVING.fetch_add(1, SeqCst);
    }
}

fn stand_aside_for_forks() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while DRIVING.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        [&FORKS, &DRIVING].iter().for_each(|it| it.store(0, SeqCst));
    }
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handlers touch only those two counts.
        _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) }
    });
}

pub(super) fn run<T: Embedder>(lock: &Lock<T>, signals: &Signals, idle: Idle) {
    lock::enable_favour();
    stand_aside_for_forks();
    let mut idler = Idler::new(idle);
    let counts = || [&signals.polls, &signals.direct].map(|it| it.load(Relaxed));
    let (mut seen, mut polled, mut called) = (counts(), Instant::now(), Instant::now());
    while !signals.is_stopping() {
        let until = Instant::now() + GLANCE;
        while Instant::now() < until {
            idler.should_sleep(false);
            std::hint::spin_loop();
        }
        let before = std::mem::replace(&mut seen, counts());
        if seen != before {
            called = until;
        }
        if seen[0] != before[0] {
            polled = until;
        }
        let is_urgent = signals.urgent.load(Relaxed) || signals.awaited.load(Relaxed);
        if signals.take_summons() || is_urgent && until - called >= SOON || until - polled >= LATE {
            let rest = |moved| {
                idler.should_sleep(moved);
                // A forked child must not find the guard taken, as it would nearly always be.
                if FORKS.load(SeqCst) > 0 {
                    DRIVING.fetch_sub(1, SeqCst);
                    begin_driving();
                }
            };
            begin_driving();
            progress::drive(lock, signals, |_| true, rest);
            DRIVING.fetch_sub(1, SeqCst);
            // A caller has come back, or was inside a call all along.
            (polled, called) = (Instant::now(), Instant::now());
        }
    }
}
