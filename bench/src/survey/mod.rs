//! Measurements of scale and memory. Each gives a list of named figures.

mod busy;
pub mod crowd;
mod flood;
pub mod footprint;
pub mod links;
pub mod matching;

use std::time::Duration;

use anyhow::{Context, Result};

use crate::Options;
use crate::case::{Case, Test};
use crate::report::{Figure, Report};
use crate::session::Session;

const MIB: f64 = (1 << 20) as f64;
/// How many make a crowd or a flood.
const PEERS: usize = 256;

pub fn run(test: Test, options: &Options, session: &Session, report: &mut Report) -> Result<()> {
    let (size, window) = match test {
        Test::Footprint => (
            options.size().unwrap_or(footprint::LARGE),
            footprint::WINDOW,
        ),
        Test::Matching => (matching::SIZE, 1),
        Test::Crowd => (options.size().unwrap_or(crowd::LARGE), 2),
        Test::Flood => (options.size().unwrap_or(flood::SIZE), 1),
        _ => (options.size().unwrap_or(8), 2),
    };
    let case = Case {
        test,
        size,
        window,
        verify: options.verify,
        registered: false,
    };
    let peers = options.count.unwrap_or(PEERS);
    let has_peers = matches!(test, Test::Crowd | Test::Flood);
    case.check(if has_peers { 2 * peers } else { 2 })?;
    let options = options.clone();
    let count = options.count.unwrap_or(1_000_000);
    let (time, transport) = (options.time_per_case(), session.transport);
    let (crowd, _processes) = match test {
        Test::Links => links::Crowd::gather(&options, transport)?,
        _ => Default::default(),
    };
    let progress = report.progress(test.to_string());
    // A survey goes for long with no request.
    let figures = session.crew.each(Duration::MAX, move |link| {
        let figures = match test {
            Test::Footprint => footprint::survey(link, case, count, time, &progress),
            Test::Matching => matching::survey(link, &progress),
            Test::Crowd => crowd::survey(&options, case, &progress),
            Test::Flood => flood::survey(link, case, peers, &progress),
            _ => links::survey(link, case, &crowd, time, &progress),
        };
        figures.and_then(|figures| link.confirm(transport).map(|()| figures))
    })?;
    figures
        .iter()
        .flatten()
        .try_for_each(|figure| report.figure(session, case, figure))
}

/// The counts at which to measure: a tenth, if that is at `least` so many, and then the whole.
fn tenth_and_whole(count: usize, least: usize) -> impl Iterator<Item = usize> {
    [count.div_ceil(10), count]
        .into_iter()
        .filter(move |&it| it >= least)
}

fn figure(
    name: impl Into<String>,
    label: impl Into<String>,
    value: f64,
    unit: &'static str,
) -> Figure {
    Figure {
        name: name.into(),
        label: label.into(),
        value,
        unit,
    }
}

/// The memory that this process has resident, shared pages included.
pub fn resident_bytes() -> Result<f64> {
    // Unlike statm, this file is exact: it walks the page tables.
    let text = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
    Ok(kib
        .context("/proc/self/smaps_rollup has no Rss")?
        .trim()
        .parse::<f64>()?
        * 1024.0)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
