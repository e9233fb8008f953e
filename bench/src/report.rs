//! Printing results, as tables, JSON or CSV, and the progress bar.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use spinwire::Transport;

use crate::Options;
use crate::case::{Case, size_text};
use crate::measurement::Measurement;
use crate::plot::Plot;
use crate::session::Session;

/// The JSON fields that CSV has, for a table and for a survey. None holds a comma or a quote.
const TABLE_FIELDS: &str = "test,transport,size,window,iterations,unit,median,min,max,p99,p99.9";
const SURVEY_FIELDS: &str = "test,transport,size,figure,unit,median";

/// A bar on the terminal, if there is one, until the last clone is dropped.
#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn set(&self, fraction: f64) {
        self.0.set_position((fraction.min(1.0) * 1000.0) as u64);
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Table,
    Json,
    Csv,
}

pub struct Report {
    format: Format,
    plot: Option<Plot>,
    has_columns: bool,
    has_heading: bool,
}

impl Report {
    pub fn new(options: &Options) -> Result<Report> {
        Ok(Report {
            format: match (options.json, options.csv) {
                (true, _) => Format::Json,
                (_, true) => Format::Csv,
                _ => Format::Table,
            },
            plot: options.plot.as_deref().map(Plot::new).transpose()?,
            has_columns: false,
            has_heading: false,
        })
    }

    pub fn progress(&self, label: String) -> Progress {
        let style = ProgressStyle::with_template("{msg:28} {bar:32} {percent:>3}%");
        let bar = ProgressBar::new(1000).with_finish(ProgressFinish::AndClear);
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Progress(bar.with_style(style).with_message(label))
    }

    pub fn heading(&mut self, session: &Session) -> Result<()> {
        if self.format != Format::Table {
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
        if let Some(plot) = &mut self.plot {
            row.iter().for_each(|it| plot.add(session.transport, it));
        }
        if self.format != Format::Table {
            let mut objects = row.iter().map(|it| it.json(session.transport));
            return objects.try_for_each(|object| self.record(session, object, TABLE_FIELDS));
        }
        let size = size_text(row[0].case.size);
        let mut lines = ["message", "size", &size].map(|cell| format!("{cell:>9}"));
        for measurement in row {
            let test = measurement.case.test;
            // With the extremes of several tests, a line would not fit a terminal.
            for (statistic, value) in measurement.columns(row.len() == 1) {
                let cells = [
                    test.to_string(),
                    format!("{statistic} {}", test.unit()),
                    format!("{value:.3}"),
                ];
                let width = cells[0].len().max(11) + 1;
                (lines.iter_mut().zip(cells))
                    .for_each(|(line, cell)| *line += &format!(" {cell:>width$}"));
            }
        }
        let [tests, statistics, values] = lines;
        if !std::mem::replace(&mut self.has_columns, true) {
            for Measurement { case, .. } in row {
                print(format!("{}: {}", case.test, case.meaning()))?;
            }
            print(format!("{tests}\n{statistics}"))?;
        }
        print(values)
    }

    /// Prints one result for programs.
    fn record(&mut self, session: &Session, object: Value, csv_fields: &str) -> Result<()> {
        let object = describe(session, object);
        if self.format == Format::Json {
            return print(object);
        }
        if !std::mem::replace(&mut self.has_columns, true) {
            print(csv_fields)?;
        }
        let cells = csv_fields.split(',').map(|field| match &object[field] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            number => number.to_string(),
        });
        print(Vec::from_iter(cells).join(","))
    }

    /// Draws the plot, if there is one.
    pub fn finish(self) -> Result<()> {
        self.plot.map_or(Ok(()), Plot::write)
    }

    pub fn figure(&mut self, session: &Session, case: Case, figure: &Figure) -> Result<()> {
        let Figure {
            name,
            label,
            value,
            unit,
        } = figure;
        if self.format == Format::Table {
            return print(format!("  {label:<58}{value:>12.3} {unit}").trim_end());
        }
        let object = json!({
            "test": case.test, "size": case.size, "figure": name, "median": value, "unit": unit,
        });
        self.record(session, object, SURVEY_FIELDS)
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
