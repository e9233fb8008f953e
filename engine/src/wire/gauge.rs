//! How fast a path takes bulk, by the time from sending it until its receipts.

use std::time::Instant;

/// How many probes' worth of bytes it takes for a measurement to fade.
const MEMORY: f64 = 8.0;
/// A path that is this many times slower than the fastest is not worth waiting for.
pub const TOO_SLOW: f64 = 32.0;
/// A path with under half the best rate is taken to be slower still by this much. Its share gains little,
/// and must not be the last to arrive.
const CAUTION: f64 = 1.5;

#[derive(Debug, Default)]
pub struct Gauge {
    /// While bulk lacks a receipt: the position that has been reached, and when.
    mark: Option<(u64, Instant)>,
    /// Where that bulk ends.
    end: u64,
    /// Sums in which the older samples count for less.
    bytes: f64,
    seconds: f64,
    has_begun: bool,
    is_settled: bool,
    /// How many bytes of a probe have yet to leave.
    pub probe: usize,
}

impl Gauge {
    /// The measured path that will soonest be free, and what part of the fastest one's rate it has.
    pub fn soonest<'a, T, I>(paths: impl Fn() -> I) -> Option<(T, f64)>
    where
        I: Iterator<Item = (T, &'a Gauge)>,
    {
        let best = paths().filter_map(|it| it.1.rate()).fold(0.0, f64::max);
        let waits = paths().filter_map(|(path, gauge)| {
            let share = Some(gauge.rate()? / best).filter(|it| it * TOO_SLOW > 1.0)?;
            let share = if share < 0.5 { share / CAUTION } else { share };
            Some(((path, share), (gauge.backlog() + 1) as f64 / share))
        });
        waits.min_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0)
    }

    /// In bytes a second, once enough has been seen.
    pub fn rate(&self) -> Option<f64> {
        self.is_settled.then(|| self.bytes / self.seconds.max(1e-9))
    }

    /// How much bulk lacks a receipt.
    pub fn backlog(&self) -> u64 {
        self.mark.map_or(0, |(at, _)| self.end - at)
    }

    pub fn note_sent(&mut self, from: u64, to: u64, now: Instant) {
        self.mark.get_or_insert((from, now));
        self.end = to;
    }

    /// The peer has the stream up to `receipt`. Half of `probe` bytes are enough for a first rate.
    pub fn note_receipt(&mut self, receipt: u64, now: Instant, probe: usize) {
        let Some((at, then)) = self.mark.filter(|it| it.0 < receipt) else {
            return;
        };
        self.mark = (receipt < self.end).then_some((receipt, now));
        // The first receipt may have waited behind bytes that were not timed.
        if std::mem::replace(&mut self.has_begun, true) || self.mark.is_none() {
            let bytes = (receipt.min(self.end) - at) as f64;
            let kept = 1.0 / (1.0 + bytes / (MEMORY * probe as f64));
            self.bytes = self.bytes * kept + bytes;
            self.seconds = self.seconds * kept + (now - then).as_secs_f64();
            self.is_settled |= 2.0 * self.bytes >= probe as f64;
        }
    }
}

#[test]
fn idle_time_and_the_first_receipt_do_not_count() {
    let (mut gauge, start) = (Gauge::default(), Instant::now());
    let at = |seconds| start + std::time::Duration::from_secs(seconds);
    gauge.note_sent(50, 250, at(0));
    gauge.note_receipt(150, at(9), 200);
    assert_eq!((gauge.rate(), gauge.backlog()), (None, 100));
    gauge.note_receipt(260, at(10), 200);
    gauge.note_sent(300, 500, at(90));
    gauge.note_receipt(500, at(92), 200);
    assert_eq!(
        (gauge.rate().map(f64::round), gauge.backlog()),
        (Some(100.0), 0)
    );
}
