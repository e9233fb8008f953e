//! Deciding which sends leave at once, for callers that never say when a burst is over.
//!
//! The sends between two polls are a run. Holding them back until the poll lets them share a system
//! call or a cache line. That is a loss if the caller computes first, so a run whose sends waited too
//! long teaches the pacer to push the next at the same length. If that is not enough, every send
//! leaves at once for a while.

use std::time::{Duration, Instant};

/// A run this long is polled, so that a flood keeps moving.
const LONGEST_RUN: u32 = 256;
/// A longer run than this is a burst, and the next run is expected to be one too. After a shorter one, as
/// many sends leave at once: the second of two would leave alone anyway.
const SHORT_RUN: u32 = 2;
/// How long held sends may wait, and how much more for each of them and each of their bytes.
const PATIENCE: Duration = Duration::from_micros(20);
pub(super) const NANOS_PER_SEND: u64 = 500;
/// After this many late runs in a row, so many sends leave at once.
const STRIKES: u32 = 3;
const AT_ONCE: u32 = 1024;

/// What to do after a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Hold,
    Push,
    Poll,
}

#[derive(Debug)]
pub(super) struct Pacer {
    /// How many sends there have been since the last poll.
    run: u32,
    /// The send of a run that pushes it, or zero.
    last_expected: u32,
    /// How many more sends leave at once.
    at_once: u32,
    /// When the first of the sends that are held was made, and how long making the others takes.
    held_since: Option<Instant>,
    nanos_allowed: u64,
    strikes: u32,
}

impl Pacer {
    pub fn new() -> Pacer {
        Pacer {
            run: 0,
            last_expected: 0,
            at_once: 1,
            held_since: None,
            nanos_allowed: 0,
            strikes: 0,
        }
    }

    #[inline(always)]
    pub fn has_run(&self) -> bool {
        self.run > 0
    }

    /// Counts a send of `len` bytes. `held_at` gives the time, if the transport has held it back.
    #[inline(always)]
    pub fn sent(&mut self, len: usize, held_at: impl FnOnce() -> Option<Instant>) -> Pace {
        self.run += 1;
        self.nanos_allowed += NANOS_PER_SEND + len as u64;
        if self.run >= LONGEST_RUN {
            Pace::Poll
        } else if self.at_once > 0 {
            self.at_once -= 1;
            Pace::Push
        } else if self.run == self.last_expected {
            Pace::Push
        } else {
            if self.held_since.is_none() {
                (self.held_since, self.nanos_allowed) = (held_at(), 0);
            }
            Pace::Hold
        }
    }

    /// What was held is leaving. Returns whether there was any, and if so whether it is late.
    #[inline(always)]
    pub fn pushed(&mut self, now: impl FnOnce() -> Instant) -> Option<bool> {
        let due = self.held_since.take()? + PATIENCE + Duration::from_nanos(self.nanos_allowed);
        let late = now() > due;
        self.strikes = if late { self.strikes + 1 } else { 0 };
        if self.strikes >= STRIKES {
            (self.strikes, self.at_once) = (STRIKES - 1, AT_ONCE);
        }
        Some(late)
    }

    /// The run is over, and what was held is leaving.
    #[inline(always)]
    pub fn ended(&mut self, now: impl FnOnce() -> Instant) {
        match self.pushed(now) {
            Some(true) => self.last_expected = self.run,
            Some(false) if self.run > self.last_expected => self.last_expected = 0,
            _ => {}
        }
        if let run @ ..=SHORT_RUN = std::mem::take(&mut self.run) {
            self.at_once = self.at_once.max(run);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays runs in which each number is a send and then that many microseconds of computing.
    /// Returns which sends of the last run left at once.
    fn play(pacer: &mut Pacer, runs: usize, pauses: &[u64]) -> Vec<usize> {
        let (mut now, mut pushed) = (Instant::now(), Vec::new());
        for _ in 0..runs {
            pushed.clear();
            for (send, &pause) in (1..).zip(pauses) {
                if pacer.sent(8, || Some(now)) != Pace::Hold {
                    pacer.pushed(|| now);
                    pushed.push(send);
                }
                now += Duration::from_micros(pause);
            }
            pacer.ended(|| now);
        }
        pushed
    }

    #[test]
    fn a_lone_send_leaves_at_once_and_a_burst_together() {
        let mut pacer = Pacer::new();
        assert_eq!(play(&mut pacer, 5, &[100]), [1]);
        assert!(play(&mut pacer, 2, &[0; 64]).is_empty());
        assert_eq!(play(&mut pacer, 2, &[0]), [1]);
    }

    #[test]
    fn both_sends_of_a_ring_exchange_leave_at_once() {
        assert_eq!(play(&mut Pacer::new(), 3, &[0, 0]), [1, 2]);
    }

    #[test]
    fn a_burst_before_a_computation_leaves_with_its_last_send() {
        let mut pacer = Pacer::new();
        assert_eq!(play(&mut pacer, 2, &[0, 0, 0, 0, 0, 300]), [6]);
        assert_eq!(play(&mut pacer, 5000, &[0, 0, 0, 0, 0, 300]), [6]);
        assert!(play(&mut pacer, 2, &[0; 64]).is_empty());
    }

    #[test]
    fn sends_between_computations_leave_at_once_until_they_stop() {
        let mut pacer = Pacer::new();
        assert_eq!(play(&mut pacer, 4, &[0, 90, 0, 90]), [1, 2, 3, 4]);
        assert!(play(&mut pacer, 20, &[0; 64]).is_empty());
    }
}
