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
mod measurement;
mod options;
mod pattern;
mod plot;
mod ranks;
mod report;
mod session;
mod setup;
mod sizes;
mod survey;
mod watchdog;
mod workload;

use anyhow::Result;
use spinwire::Job;

use case::Case;
use measurement::Measurement;
pub use options::Options;
use report::Report;
use session::Session;

/// Runs what `options` ask for, and prints the results.
///
/// Under a launcher, its two ranks are the ends. Otherwise, to start the other end, this runs the current program again as `PROGRAM bench OPTIONS`.
pub fn run(mut options: Options) -> Result<()> {
    let mut job = match options.child || options.meets_by_port() {
        true => None,
        false => ranks::join()?,
    };
    options.in_job = job.is_some();
    options.check()?;
    if options.child || options.listen.is_some() || job.as_ref().is_some_and(|it| it.rank() == 1) {
        follower::run(&options, &mut job)?;
    } else {
        lead(&options, &mut job)?;
    }
    Ok(job.map_or(Ok(()), Job::finish)?)
}

fn lead(options: &Options, job: &mut Option<Job>) -> Result<()> {
    let rows = options.cases()?;
    let mut report = Report::new(options)?;
    let mut done = None;
    for preferred in options.passes() {
        let session = Session::start(options, *preferred, job)?;
        if done.replace(session.transport) != Some(session.transport) {
            report.heading(&session)?;
        } else {
            session.finish(Ok(()))?;
            break;
        }
        let outcome = match options.test {
            Some(test) if test.is_survey() => survey::run(test, options, &session, &mut report),
            _ => measure_table(&rows, options, &session, &mut report),
        };
        session.finish(outcome)?;
    }
    report.finish()
}

fn measure_table(
    rows: &[Vec<Case>],
    options: &Options,
    session: &Session,
    report: &mut Report,
) -> Result<()> {
    let (length, transport) = (options.length_per_case(), session.transport);
    for row in rows {
        let mut measurements = Vec::new();
        for &case in row {
            let progress = report.progress(case.to_string());
            let timings = session
                .crew
                .each(watchdog::patience_for(case), move |link| {
                    let timing = leader::measure(link, case, length, &progress)?;
                    link.confirm(transport)?;
                    Ok(timing)
                })?;
            measurements.push(Measurement::new(case, timings)?);
        }
        report.table_row(session, &measurements)?;
    }
    Ok(())
}
