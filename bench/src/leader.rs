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

/// What one pair measured. The histograms are of picoseconds for one round.
pub struct Timing {
    /// Rounds that shared a clock reading, averaged.
    pub grouped: Histogram<u64>,
    /// Rounds timed one by one, since averaging hides the slow ones. Only latency tests have any.
    pub single: Histogram<u64>,
    /// What the leader asked of its RDMA device for each message, by name.
    pub verbs: [(&'static str, f64); 4],
}

fn verbs_counts(link: &Link) -> [(&'static str, u64); 4] {
    let verbs = link.end.endpoint.stats().verbs;
    [
        ("work_requests", verbs.work_requests),
        ("doorbells", verbs.doorbells),
        ("signalled", verbs.signalled),
        ("bytes_copied", verbs.bytes_copied),
    ]
}

pub fn measure(link: &mut Link, case: Case, time: Duration, progress: &Progress) -> Result<Timing> {
    let mut timer = Timer::prepare(link, case)?;
    let group = case.rounds_per_sample();
    let tails = if case.test.is_latency() {
        time / 4
    } else {
        Duration::ZERO
    };
    let start = Instant::now();
    let show = || progress.set(start.elapsed().div_duration_f64(time + time / 10));

    timer.sample(link, 1, time / 10, 2, &show)?;
    let before = verbs_counts(link);
    let grouped = timer.sample(link, group, time - tails, LEAST_SAMPLES, &show)?;
    let (after, messages) = (
        verbs_counts(link),
        grouped.len() * group * case.window as u64,
    );
    let verbs = std::array::from_fn(|at| {
        (
            after[at].0,
            (after[at].1 - before[at].1) as f64 / messages as f64,
        )
    });
    let single = timer.sample(link, 1, tails, u64::from(!tails.is_zero()), &show)?;
    Ok(Timing {
        grouped,
        single,
        verbs,
    })
}

pub struct Timer {
    workload: Workload,
    /// How long a round took in the last batch.
    round: Duration,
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
        })
    }

    /// Times `group` rounds at a time, until `time` has passed and there are `least` samples.
    pub fn sample(
        &mut self,
        link: &mut Link,
        group: u64,
        time: Duration,
        least: u64,
        between_batches: &dyn Fn(),
    ) -> Result<Histogram<u64>> {
        let mut samples = Histogram::new_with_max(u64::MAX / 2, 3)?;
        let end = Instant::now() + time;
        while Instant::now() < end || samples.len() < least {
            let length = end.saturating_duration_since(Instant::now()).min(BATCH);
            let count = (length.div_duration_f64(self.round) as u64 / group).max(1);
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
            between_batches();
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
