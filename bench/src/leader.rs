//! Timing a workload.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use spinwire::RemoteRegion;

use crate::case::Case;
use crate::link::{Link, Request};
use crate::report::Progress;
use crate::workload::Workload;

/// The leader announces rounds in batches of about this length, and is not timed in between.
const BATCH: Duration = Duration::from_millis(50);
const LEAST_SAMPLES: u64 = 7;

/// How much of a workload to run.
#[derive(Clone, Copy)]
pub enum Length {
    Time(Duration),
    Rounds(u64),
}

impl Length {
    /// The lengths of the warm-up, of the main measurement and of the one for the tails.
    fn phases(self, has_tails: bool) -> [Length; 3] {
        match self {
            Length::Time(time) => {
                let tails = time * u32::from(has_tails) / 4;
                [time / 10, time - tails, tails].map(Length::Time)
            }
            Length::Rounds(rounds) => {
                let tails = rounds.div_ceil(4) * u64::from(has_tails);
                [(rounds / 10).max(2), rounds, tails].map(Length::Rounds)
            }
        }
    }
}

/// What one pair measured. The histograms are of picoseconds for one round.
pub struct Timing {
    /// Rounds that shared a clock reading, averaged.
    pub grouped: Histogram<u64>,
    /// Rounds timed one by one, since averaging hides the slow ones. Only latency tests have any.
    pub single: Histogram<u64>,
    /// How many rounds `grouped` covers.
    pub rounds: u64,
    /// What the leader asked of its RDMA device for each message, by name.
    pub verbs: [(&'static str, f64); 5],
}

fn verbs_counts(link: &Link) -> [(&'static str, u64); 5] {
    let verbs = link.end.endpoint.stats().verbs;
    [
        ("work_requests", verbs.work_requests),
        ("doorbells", verbs.doorbells),
        ("signalled", verbs.signalled),
        ("bytes_copied", verbs.bytes_copied),
        ("registrations", verbs.registrations),
    ]
}

pub fn measure(link: &mut Link, case: Case, length: Length, progress: &Progress) -> Result<Timing> {
    let mut timer = Timer::prepare(link, case)?;
    let has_tails = case.test.is_latency();
    let [warm_up, main, tails] = length.phases(has_tails);
    let start = Instant::now();
    let show = |rounds: u64| {
        progress.set(match length {
            Length::Time(time) => start.elapsed().div_duration_f64(time + time / 10),
            Length::Rounds(all) => rounds as f64 / (1.35 * all as f64),
        })
    };

    timer.sample(link, 1, warm_up, 2, &show)?;
    let (before, warm) = (verbs_counts(link), timer.rounds);
    let grouped = timer.sample(link, case.rounds_per_sample(), main, LEAST_SAMPLES, &show)?;
    let (after, rounds) = (verbs_counts(link), timer.rounds - warm);
    let messages = rounds * case.window as u64;
    let verbs = std::array::from_fn(|at| {
        (
            after[at].0,
            (after[at].1 - before[at].1) as f64 / messages as f64,
        )
    });
    let single = timer.sample(link, 1, tails, has_tails.into(), &show)?;
    Ok(Timing {
        grouped,
        single,
        rounds,
        verbs,
    })
}

pub struct Timer {
    workload: Workload,
    /// How long a round took in the last batch.
    round: Duration,
    /// How many it has timed.
    rounds: u64,
}

impl Timer {
    pub fn prepare(link: &mut Link, case: Case) -> Result<Timer> {
        link.tell(Request::Prepare(case))?;
        let mut workload = Workload::for_leader(link, case)?;
        if let Some(bytes) = link.hear()? {
            workload.remote = RemoteRegion::from_bytes(bytes);
        }
        Ok(Timer {
            workload,
            round: BATCH,
            rounds: 0,
        })
    }

    /// Times `group` rounds at a time, for this `length`. A time is exceeded until there are `least` samples.
    pub fn sample(
        &mut self,
        link: &mut Link,
        group: u64,
        length: Length,
        least: u64,
        between_batches: &dyn Fn(u64),
    ) -> Result<Histogram<u64>> {
        let mut samples = Histogram::new_with_max(u64::MAX / 2, 3)?;
        let (began, first) = (Instant::now(), self.rounds);
        let fitting = |time: Duration, round| time.min(BATCH).div_duration_f64(round) as u64;
        loop {
            let (rounds, group) = match length {
                Length::Time(time) => match time.saturating_sub(began.elapsed()) {
                    Duration::ZERO if samples.len() >= least => break,
                    left => (fitting(left, self.round), group),
                },
                Length::Rounds(all) => match all - (self.rounds - first) {
                    0 => break,
                    left => (fitting(BATCH, self.round).min(left), group.min(left)),
                },
            };
            let count = (rounds / group).max(1);
            link.ask::<()>(Request::Rounds(count * group))?;
            let batch = Instant::now();
            for _ in 0..count {
                let start = Instant::now();
                self.workload.lead(link, group)?;
                samples.saturating_record(start.elapsed().as_nanos() as u64 * 1000 / group);
            }
            self.round = batch
                .elapsed()
                .div_f64((count * group) as f64)
                .max(Duration::from_nanos(1));
            self.rounds += count * group;
            between_batches(self.rounds);
        }
        Ok(samples)
    }

    /// Runs rounds with no clock.
    pub fn run(&mut self, link: &mut Link, rounds: u64) -> Result<()> {
        link.ask::<()>(Request::Rounds(rounds))?;
        self.workload.lead(link, rounds)
    }
}

/// The time of one round at this quantile, in nanoseconds.
pub fn nanoseconds(samples: &Histogram<u64>, quantile: f64) -> f64 {
    samples.median_equivalent(samples.value_at_quantile(quantile)) as f64 / 1e3
}
