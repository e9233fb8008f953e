//! Finding out whether bulk reaches a peer sooner through the cache or past it.
//!
//! That depends on whether the two cores share a cache, which a virtual machine hides and a
//! scheduler changes. So a few records are written each way now and then, and timed.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use super::Stores;

/// How many bytes pass before a new verdict is tried again. By then a large ring has gone round once.
/// Until it has, a cached store can look cheap only because the last lap went past the cache.
const PROBATION: usize = 5 << 19;
/// How many pass between other trials, which makes their cost less than a hundredth.
const PAUSE: usize = 16 << 20;
/// How many records are timed each way. The middle one counts, so an interrupt does not.
const SAMPLES: usize = 3;
/// Past the cache the reader pays too, so the writer must gain by this factor. Between cores that
/// share no cache it gains 1.5 or more.
const GAIN: f32 = 1.4;

#[derive(Debug)]
pub(crate) struct Trial {
    verdict: Stores,
    /// The bytes that have yet to pass before a trial.
    pause: usize,
    /// Seconds for each byte: the cached records, then the uncached.
    costs: [[f32; SAMPLES]; 2],
    taken: usize,
    started: Option<Instant>,
}

impl Default for Trial {
    fn default() -> Trial {
        Trial {
            verdict: Stores::Uncached,
            pause: PROBATION,
            costs: Default::default(),
            taken: 0,
            started: None,
        }
    }
}

impl Trial {
    /// How to write the next record.
    #[inline]
    pub fn begin(&mut self) -> Stores {
        if self.pause == 0 {
            self.started = Some(now_that_stores_have_landed());
        }
        self.stores()
    }

    /// That record, of `len` bytes, has been written.
    #[inline]
    pub fn end(&mut self, len: usize) {
        match self.started.take() {
            Some(started) => self.count(len, now_that_stores_have_landed() - started),
            None => self.pause = self.pause.saturating_sub(len),
        }
    }

    fn stores(&self) -> Stores {
        match (self.pause, self.taken) {
            (0, ..SAMPLES) => Stores::Cached,
            (0, _) => Stores::Uncached,
            _ => self.verdict,
        }
    }

    #[cold]
    fn count(&mut self, len: usize, time: Duration) {
        self.costs.as_flattened_mut()[self.taken] = time.as_secs_f32() / len as f32;
        self.taken += 1;
        if self.taken == 2 * SAMPLES {
            let [cached, uncached] = self.costs.map(|mut costs| {
                costs.sort_by(f32::total_cmp);
                costs[SAMPLES / 2]
            });
            let verdict = match cached > GAIN * uncached {
                true => Stores::Uncached,
                false => Stores::Cached,
            };
            let pause = if verdict == self.verdict {
                PAUSE
            } else {
                PROBATION
            };
            (self.verdict, self.taken, self.pause) = (verdict, 0, pause);
        }
    }
}

#[cold]
fn now_that_stores_have_landed() -> Instant {
    fence(Ordering::SeqCst);
    Instant::now()
}

#[test]
fn the_verdict_follows_the_cores_and_ignores_an_interrupt() {
    let mut trial = Trial::default();
    let mut verdict_after = |cached: [u64; SAMPLES], uncached: [u64; SAMPLES]| {
        trial.end(PAUSE);
        for (stores, times) in [(Stores::Cached, cached), (Stores::Uncached, uncached)] {
            for nanoseconds in times {
                assert_eq!(trial.stores(), stores);
                trial.count(8192, Duration::from_nanos(nanoseconds));
            }
        }
        trial.begin()
    };
    assert_eq!(verdict_after([400, 9000, 450], [330; 3]), Stores::Cached);
    assert_eq!(verdict_after([1500; 3], [9000, 330, 350]), Stores::Uncached);
    assert_eq!(verdict_after([400; 3], [600; 3]), Stores::Cached);
}

#[test]
fn a_new_verdict_is_tried_again_after_one_lap() {
    let mut trial = Trial::default();
    let mut pause_after = |cached: u64| {
        for nanoseconds in [[cached; SAMPLES], [500; SAMPLES]].into_iter().flatten() {
            trial.count(8192, Duration::from_nanos(nanoseconds));
        }
        trial.pause
    };
    let pauses = [3000, 650, 3000, 3000, 400, 400].map(&mut pause_after);
    assert_eq!(
        pauses,
        [PAUSE, PROBATION, PROBATION, PAUSE, PROBATION, PAUSE]
    );
}
