//! Printing results, as tables or as JSON, and the progress bar.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use spinwire::Transport;

use crate::case::{Case, size_text};
use crate::leader::{Timing, nanoseconds};
use crate::session::Session;

/// A bar on the terminal, if there is one, until the last clone is dropped.
#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn set(&self, fraction: f64) {
        self.0.set_position((fraction.min(1.0) * 1000.0) as u64);
    }
}

/// One case's figures, over all pairs.
pub struct Measurement {
    case: Case,
    median: f64,
    /// The 99th and 99.9th percentiles of a latency.
    tails: Option<[f64; 2]>,
    samples: u64,
    verbs: [(&'static str, f64); 4],
}

impl Measurement {
    /// Rates add up over pairs; latencies are pooled.
    pub fn new(case: Case, mut timings: Vec<Timing>) -> Result<Measurement> {
        let figure = |samples: &_, quantile| case.figure(nanoseconds(samples, quantile));
        let total = timings
            .iter()
            .map(|timing| figure(&timing.grouped, 0.5))
            .sum();
        let mut all = timings.pop().context("no pair was measured")?;
        for timing in timings {
            all.grouped.add(timing.grouped)?;
            all.single.add(timing.single)?;
        }
        let is_latency = case.test.is_latency();
        Ok(Measurement {
            case,
            median: if is_latency {
                figure(&all.grouped, 0.5)
            } else {
                total
            },
            tails: is_latency.then(|| [0.99, 0.999].map(|quantile| figure(&all.single, quantile))),
            samples: all.grouped.len(),
            verbs: all.verbs,
        })
    }

    fn columns(&self) -> Vec<(String, f64)> {
        let (test, unit) = (self.case.test, self.case.test.unit());
        let mut columns = vec![(format!("{test} {unit}"), self.median)];
        let names = ["p99", "p99.9"].map(|name| format!("{name} {unit}"));
        columns.extend(names.into_iter().zip(self.tails.into_iter().flatten()));
        columns
    }

    fn json(&self, session: &Session) -> Value {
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
        });
        if let Some([p99, p999]) = self.tails {
            (object["p99"], object["p99.9"]) = (p99.into(), p999.into());
        }
        if session.transport == Transport::Verbs {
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
        describe(session, object)
    }
}

/// One result of a survey.
pub struct Figure {
    /// The key for programs.
    pub name: String,
    /// The same, for people.
    pub label: String,
    pub value: f64,
    pub unit: &'static str,
}

pub struct Report {
    json: bool,
    has_columns: bool,
    has_heading: bool,
}

impl Report {
    pub fn new(json: bool) -> Report {
        Report {
            json,
            has_columns: false,
            has_heading: false,
        }
    }

    pub fn progress(&self, label: String) -> Progress {
        let style = ProgressStyle::with_template("{msg:28} {bar:32} {percent:>3}%");
        let bar = ProgressBar::new(1000).with_finish(ProgressFinish::AndClear);
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Progress(bar.with_style(style).with_message(label))
    }

    pub fn heading(&mut self, session: &Session) -> Result<()> {
        if self.json {
            return Ok(());
        }
        let cpus = session
            .cpus
            .iter()
            .map(|[lead, follow]| format!("{lead} and {follow}"));
        let cpus = cpus.collect::<Vec<_>>().join(", ");
        let gap = if self.has_heading { "\n" } else { "" };
        (self.has_heading, self.has_columns) = (true, false);
        match session.transport {
            Transport::Tcp => print(format!(
                "{gap}tcp with {}, between CPUs {cpus}",
                session.driver
            )),
            other => print(format!("{gap}{other}, between CPUs {cpus}")),
        }
    }

    pub fn table_row(&mut self, session: &Session, row: &[Measurement]) -> Result<()> {
        if self.json {
            return row.iter().try_for_each(|it| print(it.json(session)));
        }
        let mut names = format!("{:>9}", "size");
        let mut values = format!("{:>9}", size_text(row[0].case.size));
        for (name, value) in row.iter().flat_map(Measurement::columns) {
            let width = name.len().max(9) + 3;
            names += &format!("{name:>width$}");
            values += &format!("{value:>width$.3}");
        }
        if !std::mem::replace(&mut self.has_columns, true) {
            print(names)?;
        }
        print(values)
    }

    pub fn figure(&self, session: &Session, case: Case, figure: &Figure) -> Result<()> {
        let Figure {
            name,
            label,
            value,
            unit,
        } = figure;
        if !self.json {
            return print(format!("  {label:<58}{value:>12.3} {unit}").trim_end());
        }
        let object = json!({
            "test": case.test, "size": case.size, "figure": name, "median": value, "unit": unit,
        });
        print(describe(session, object))
    }
}

/// Adds what the figures were measured on.
fn describe(session: &Session, mut object: Value) -> Value {
    object["transport"] = session.transport.to_string().into();
    object["cpus"] = json!(session.cpus);
    if session.transport == Transport::Tcp {
        object["driver"] = session.driver.to_string().into();
    }
    object
}

fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}
