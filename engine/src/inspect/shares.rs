//! Sharing out a program's waiting among its peers, by sampling whom it waits for.
//!
//! Samples are spaced by the time waited, so a wait is as likely to be met as it is long.

use std::time::{Duration, Instant};

/// The waiting between two samples is so many times what the last one took, within these limits.
const THRIFT: u32 = 50;
const STRIDES: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(20)];

#[derive(Debug, Default)]
pub struct Shares {
    until: Option<Instant>,
    /// How much of the waiting has been shared out or passed over.
    counted: Duration,
    stride: Duration,
    /// By the peer's index.
    waited: Vec<Duration>,
}

impl Shares {
    /// The program has `waited` so long by `now`.
    pub fn run_until(&mut self, now: Instant, end: Instant, waited: Duration) {
        if Some(now) > self.until {
            self.counted = waited;
        }
        self.until = self.until.max(Some(end));
    }

    /// If a sample is due, the waiting since the last counts for each of the `awaited`.
    pub fn sample(&mut self, now: Instant, waited: Duration, awaited: impl FnOnce() -> Vec<u32>) {
        let share = waited - self.counted;
        if Some(now) > self.until || share <= self.stride {
            return;
        }
        let (began, mut peers) = (Instant::now(), awaited());
        peers.sort_unstable();
        peers.dedup();
        for index in peers.into_iter().map(|it| it as usize) {
            (self.waited).resize(self.waited.len().max(index + 1), Duration::ZERO);
            self.waited[index] += share;
        }
        self.counted = waited;
        self.stride = (THRIFT * began.elapsed()).clamp(STRIDES[0], STRIDES[1]);
    }

    pub fn of(&self, peer: u32) -> Duration {
        self.waited.get(peer as usize).copied().unwrap_or_default()
    }
}
