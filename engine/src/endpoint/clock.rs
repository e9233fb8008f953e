//! Deciding cheaply whether a turn needs the exact time.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// The coarse clock moves once for each scheduler tick, which is never longer than this.
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// The coarse clock costs a few nanoseconds to read, and the exact one several times as much.
#[derive(Debug)]
pub(super) struct Clock {
    coarse: Timespec,
    exact: Instant,
    /// Whether a timer may come due before the coarse clock next moves.
    imminent: bool,
}

fn coarse() -> Timespec {
    clock_gettime(ClockId::MonotonicCoarse)
}

impl Clock {
    pub fn new() -> Clock {
        Clock {
            coarse: coarse(),
            exact: Instant::now(),
            imminent: false,
        }
    }

    #[inline]
    pub fn may_have_moved(&self) -> bool {
        self.imminent || coarse() != self.coarse
    }

    /// The time, and whether a tick has passed since it was last read.
    pub fn read(&mut self) -> (Instant, bool) {
        self.exact = Instant::now();
        let before = std::mem::replace(&mut self.coarse, coarse());
        (self.exact, self.coarse != before)
    }

    pub fn expect(&mut self, due: Option<Instant>) {
        self.imminent = due.is_some_and(|due| due <= self.exact + LONGEST_TICK);
    }
}
