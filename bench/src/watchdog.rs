//! Noticing that the other end has stopped, which to the engine is not a failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::case::Case;

/// How long the other end may take to answer. The leader asks it something about every 50 ms.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// In bytes a second. No memory or network that is worth measuring is slower.
const SLOWEST: usize = 10_000_000;
const TICK: Duration = Duration::from_secs(1);

/// No answer comes in the middle of a round, however large.
pub fn patience_for(case: Case) -> Duration {
    PATIENCE + Duration::from_secs((2 * case.size * case.window / SLOWEST) as u64)
}

/// Counts the answers that measuring threads have heard, for the thread that waits for those.
#[derive(Clone, Default)]
pub struct Watchdog(Arc<AtomicU64>);

impl Watchdog {
    pub fn feed(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    /// Waits for a measuring thread's result, unless nothing is heard for as long as `patience`.
    pub fn wait<T>(&self, results: &Receiver<Result<T>>, patience: Duration) -> Result<T> {
        // It counts ticks, so that a run goes on after its terminal has suspended it.
        let (mut heard, mut silence) = (self.0.load(Relaxed), Duration::ZERO);
        loop {
            match results.recv_timeout(TICK) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => bail!("a measuring thread has panicked"),
                Err(RecvTimeoutError::Timeout) => silence += TICK,
            }
            let count = self.0.load(Relaxed);
            if count != heard {
                (heard, silence) = (count, Duration::ZERO);
            }
            ensure!(
                silence < patience,
                "the other end has not answered for {} s: see whether it is stopped, or cut off",
                silence.as_secs()
            );
        }
    }
}
