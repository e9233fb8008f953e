//! The measurements behind `spinwire bench`. They use spinwire as any program would.
//!
//! A measurement has two ends. The *leader* chooses what to run, holds the clock and reports. The
//! *follower* does as it is asked. `session` starts both, `workload` is what is timed, and `survey`
//! has the measurements of scale and memory.

mod case;
mod child;
mod collective;
mod crew;
mod end;
mod follower;
mod leader;
mod link;
mod options;
mod pattern;
mod report;
mod session;
mod setup;
mod survey;
mod workload;

use anyhow::Result;

use case::Case;
pub use options::Options;
use report::{Measurement, Report};
use session::Session;

/// Runs what `options` ask for, and prints the results.
///
/// To start the other end, this runs the current program again as `PROGRAM bench OPTIONS`.
pub fn run(options: Options) -> Result<()> {
    if options.child || options.listen.is_some() {
        return follower::run(&options);
    }
    options.check()?;
    let rows = options.cases()?;
    let mut report = Report::new(options.json);
    let mut done = None;
    for preferred in options.passes() {
        let session = Session::start(&options, *preferred)?;
        if done.replace(session.transport) != Some(session.transport) {
            report.heading(&session)?;
        } else {
            return session.finish(Ok(()));
        }
        let outcome = match options.test {
            Some(test) if test.is_survey() => survey::run(test, &options, &session, &mut report),
            _ => measure_table(&rows, &options, &session, &mut report),
        };
        session.finish(outcome)?;
    }
    Ok(())
}

fn measure_table(
    rows: &[Vec<Case>],
    options: &Options,
    session: &Session,
    report: &mut Report,
) -> Result<()> {
    let (time, transport) = (options.time_per_case(), session.transport);
    for row in rows {
        let mut measurements = Vec::new();
        for &case in row {
            let progress = report.progress(case.to_string());
            let timings = session.crew.each(move |link| {
                let timing = leader::measure(link, case, time, &progress)?;
                link.confirm(transport)?;
                Ok(timing)
            })?;
            measurements.push(Measurement::new(case, timings)?);
        }
        report.table_row(session, &measurements)?;
    }
    Ok(())
}
