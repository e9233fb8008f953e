//! The statistics of one case.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use spinwire::Transport;

use crate::case::Case;
use crate::leader::{Timing, nanoseconds};

/// One case's figures, over all pairs.
pub struct Measurement {
    pub case: Case,
    pub median: f64,
    min: f64,
    max: f64,
    /// The 99th and 99.9th percentiles of a latency.
    tails: Option<[f64; 2]>,
    samples: u64,
    rounds: u64,
    verbs: [(&'static str, f64); 5],
}

impl Measurement {
    /// Rates add up over pairs; latencies are pooled.
    pub fn new(case: Case, mut timings: Vec<Timing>) -> Result<Measurement> {
        let figure = |samples: &_, quantile| case.figure(nanoseconds(samples, quantile));
        // The slowest round has the lowest rate.
        let totals =
            [0.5, 1.0, 0.0].map(|at| timings.iter().map(|it| figure(&it.grouped, at)).sum());
        let rounds = timings.iter().map(|timing| timing.rounds).sum();
        let mut all = timings.pop().context("no pair was measured")?;
        for timing in timings {
            all.grouped.add(timing.grouped)?;
            all.single.add(timing.single)?;
        }
        let is_latency = case.test.is_latency();
        let [median, min, max] = if is_latency {
            let both = |at| [&all.grouped, &all.single].map(|samples| figure(samples, at));
            let ([low, lower], [high, higher]) = (both(0.0), both(1.0));
            [figure(&all.grouped, 0.5), low.min(lower), high.max(higher)]
        } else {
            totals
        };
        Ok(Measurement {
            case,
            median,
            min,
            max,
            rounds,
            tails: is_latency.then(|| [0.99, 0.999].map(|quantile| figure(&all.single, quantile))),
            samples: all.grouped.len(),
            verbs: all.verbs,
        })
    }

    /// Its statistics, by name.
    pub fn columns(&self, has_extremes: bool) -> Vec<(&'static str, f64)> {
        let mut columns = vec![("median", self.median)];
        if has_extremes {
            columns.extend([("min", self.min), ("max", self.max)]);
        }
        columns.extend(
            ["p99", "p99.9"]
                .into_iter()
                .zip(self.tails.into_iter().flatten()),
        );
        columns
    }

    pub fn json(&self, transport: Transport) -> Value {
        let Case {
            test,
            size,
            window,
            verify,
            registered,
        } = self.case;
        let mut object = json!({
            "test": test, "size": size, "median": self.median, "unit": test.unit(),
            "window": window, "samples": self.samples, "verified": verify,
            "min": self.min, "max": self.max, "iterations": self.rounds,
        });
        if let Some([p99, p999]) = self.tails {
            (object["p99"], object["p99.9"]) = (p99.into(), p999.into());
        }
        if transport == Transport::Verbs {
            object["per_message"] = Value::from_iter(self.verbs);
        }
        if test.is_one_sided() {
            object["region"] = if registered {
                "registered"
            } else {
                "allocated"
            }
            .into();
        }
        object
    }
}
