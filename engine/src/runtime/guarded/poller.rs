//! A progress thread that has a CPU of its own, and so can watch the callers instead of napping.
//!
//! Taking the guard from a caller costs that caller some microseconds. So the poller is quick to take
//! over only when a transfer is under way, and small messages stay with the thread that made them.

use std::sync::atomic::Ordering::Relaxed;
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

pub(super) fn run<T: Embedder>(lock: &Lock<T>, signals: &Signals, idle: Idle) {
    lock::enable_favour();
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
            let poll = |endpoint: &mut crate::Endpoint| endpoint.poll();
            progress::drive(lock, signals, poll, |moved| _ = idler.should_sleep(moved));
            // A caller has come back, or was inside a call all along.
            (polled, called) = (Instant::now(), Instant::now());
        }
    }
}
