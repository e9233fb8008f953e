//! Doing what the leader asks.

use std::io::Write;
use std::sync::mpsc;
use std::{process, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use spinwire::Job;

use crate::Options;
use crate::case::Test;
use crate::link::{Link, Request};
use crate::setup::{configure, open_pinned, placements, ports};
use crate::survey::{self, crowd, footprint, links, matching};
use crate::workload::Workload;

/// Runs the following end, for `--listen`, as rank 1 of a job or as a child.
pub fn run(options: &Options, job: &mut Option<Job>) -> Result<()> {
    if !options.child {
        return serve_all(options, job);
    }
    // If the parent has died already, printing the addresses fails and ends this process.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let outcome = match options.test {
        Some(Test::Crowd) => crowd::be_a_rank(options),
        _ => serve_all(options, job),
    };
    if let Err(error) = outcome {
        // The parent reports it, so that one failure makes one message.
        drop(writeln!(std::io::stdout(), "{error:#}"));
        process::exit(1);
    }
    Ok(())
}

fn serve_all(options: &Options, job: &mut Option<Job>) -> Result<()> {
    let config = configure(options)?;
    let (pairs, is_child) = (options.pollers, options.child);
    let mut sockets = options
        .listen
        .map(|first| ports(first, pairs))
        .transpose()?;
    let (finished, outcomes) = mpsc::channel();
    for placement in placements(&config, options, 1)? {
        let config = match sockets.as_mut().and_then(Iterator::next) {
            Some(socket) => config.clone().listen(socket),
            None => config.clone(),
        };
        let (finished, (opened, address)) = (finished.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || match open_pinned(config, placement) {
            Err(error) => drop(opened.send(Err(error))),
            Ok(end) => {
                drop(opened.send(Ok(end.endpoint.address().clone())));
                let served = Link::follow(end).and_then(|link| serve(link, pairs, is_child));
                drop(finished.send(served));
            }
        })?;
        let address = address.recv()??;
        if is_child {
            writeln!(std::io::stdout(), "{address}")?;
        } else if let Some(job) = job {
            job.exchange(&address)?;
        }
    }
    if let Some(socket) = options.listen {
        eprintln!("Listening on {socket}. Run spinwire bench --connect at the other end.");
    }
    drop(finished);
    (0..pairs).try_for_each(|_| outcomes.recv().context("a measuring thread has panicked")?)
}

/// Serves one leader until it has finished. Only a process's own child takes part in surveys.
fn serve(mut link: Link, pairs: usize, is_child: bool) -> Result<()> {
    let (mut workload, mut spare, mut crowd) = (None, None, Vec::new());
    let mut request = link.hear()?;
    loop {
        match request {
            Request::Prepare(case) => {
                case.check(pairs)?;
                drop(workload.take());
                let region = &workload
                    .insert(Workload::for_follower(&mut link, case)?)
                    .region;
                link.tell(region.as_ref().map(|region| region.remote().to_bytes()))?;
            }
            Request::Rounds(rounds) => {
                link.tell(())?;
                workload
                    .as_mut()
                    .context("no case is prepared")?
                    .follow(&mut link, rounds)?;
            }
            Request::Finish => {
                link.tell(())?;
                link.end.close();
                return Ok(());
            }
            Request::Hello => bail!("the other end said hello twice"),
            _ if !is_child => bail!("the other end asked for a test that runs on one host only"),
            Request::Countdown(count) => matching::count_down(&mut link, count)?,
            Request::Crowd(count, address) => {
                crowd.extend(links::link_crowd(&link.end, count, &address.parse()?)?);
                link.tell(())?;
            }
            Request::OpenSpare => {
                ensure!(spare.is_none(), "there is a spare endpoint already");
                let end = link.end.sibling()?;
                link.tell(end.endpoint.address().to_string())?;
                spare = Some(Link::follow(end)?);
            }
            Request::Switch => {
                link.tell(())?;
                std::mem::swap(
                    &mut link,
                    spare.as_mut().context("there is no spare endpoint")?,
                );
            }
            Request::Race(size) => {
                request = footprint::race_receives(&mut link, size)?;
                continue;
            }
            Request::Resident => link.tell(survey::resident_bytes()?)?,
        }
        request = link.hear()?;
    }
}
