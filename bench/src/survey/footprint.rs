//! What an endpoint holds when idle, and whether its memory stays flat under load.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use spinwire::{Buffer, Error, Idle, Idler, InUse, OpId, Operation, Tag};

use super::{MIB, figure, resident_bytes};
use crate::case::{Case, Test, size_text};
use crate::end::End;
use crate::leader::Timer;
use crate::link::{Link, Request, control_message};
use crate::report::{Figure, Progress};

/// Just past the longest message that any transport sends whole.
pub const LARGE: usize = 520 << 10;
pub const WINDOW: usize = 16;
const RACE: Tag = Tag(3);
/// A load runs in this many steps. The first fills the pools, and growth is counted after it.
const STEPS: usize = 100;

pub fn survey(
    link: &mut Link,
    case: Case,
    count: usize,
    time: Duration,
    progress: &Progress,
) -> Result<Vec<Figure>> {
    let mut figures = idle(link, time)?;
    let rounds = count.div_ceil(STEPS * WINDOW) as u64;
    let (total, size) = (rounds * (STEPS * WINDOW) as u64, size_text(case.size));
    let rendezvous = |link: &Link| link.end.endpoint.stats().traffic.rendezvous_sent;

    let mut timer = Timer::prepare(
        link,
        Case {
            test: Test::Bandwidth,
            ..case
        },
    )?;
    let growth = growth_over(
        link,
        |done| progress.set(done / 2.0),
        |link| timer.run(link, rounds),
    )?;
    ensure!(
        rendezvous(link) >= total,
        "messages of {size} go eagerly here: raise --size"
    );
    figures.extend(growth_figures(
        "transfers",
        format!("{total} transfers of {size}"),
        growth,
    ));

    let (mut buffers, mut cancelled) = (link.end.buffers(WINDOW, case.size)?, 0);
    let growth = growth_over(
        link,
        |done| progress.set(0.5 + done / 2.0),
        |link| {
            link.ask::<()>(Request::Race(case.size))?;
            for round in 0..rounds {
                cancelled += race_sends(link, &mut buffers, round)?;
            }
            link.ask(Request::Resident).map(drop::<f64>)
        },
    )?;
    figures.extend(growth_figures(
        "races",
        format!("{total} cancel races"),
        growth,
    ));
    let share = 100.0 * cancelled as f64 / total as f64;
    figures.push(figure(
        "races-cancelled",
        "  sends that a cancel stopped",
        share,
        "%",
    ));

    let in_use = link.end.endpoint.stats().in_use;
    ensure!(
        in_use == InUse::default(),
        "the pools did not get everything back: {in_use:?}"
    );
    Ok(figures)
}

fn idle(link: &mut Link, time: Duration) -> Result<Vec<Figure>> {
    let before = resident_bytes()?;
    let mut second = link.end.sibling()?;
    second.endpoint.poll();
    let endpoint = resident_bytes()? - before;

    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, cpu_before) = (Instant::now(), cpu_time()?);
    let mut sleeper = Idler::new(Idle::Sleep);
    while start.elapsed() < time {
        sleeper.poll_until(&mut link.end.endpoint, start + time);
    }
    let share = (cpu_time()? - cpu_before).div_duration_f64(start.elapsed());
    Ok(vec![
        figure(
            "idle-endpoint",
            "memory of one more idle endpoint",
            endpoint / MIB,
            "MiB",
        ),
        figure(
            "idle-process",
            "memory of this whole process, with one link",
            before / MIB,
            "MiB",
        ),
        figure(
            "sleeping-cpu",
            "share of a core that a linked, sleeping endpoint uses",
            share * 100.0,
            "%",
        ),
    ])
}

/// How many bytes the sending and the receiving process grew by, after the first step.
fn growth_over(
    link: &mut Link,
    show: impl Fn(f64),
    mut step: impl FnMut(&mut Link) -> Result<()>,
) -> Result<[f64; 2]> {
    let resident = |link: &mut Link| anyhow::Ok([resident_bytes()?, link.ask(Request::Resident)?]);
    step(link)?;
    let before = resident(link)?;
    for done in 1..STEPS {
        show(done as f64 / STEPS as f64);
        step(link)?;
    }
    let after = resident(link)?;
    Ok([after[0] - before[0], after[1] - before[1]])
}

fn growth_figures(name: &str, load: String, [sender, receiver]: [f64; 2]) -> [Figure; 2] {
    [
        figure(
            format!("{name}-sender"),
            format!("{load}: the sender grew by"),
            sender / MIB,
            "MiB",
        ),
        figure(
            format!("{name}-receiver"),
            "  the receiver grew by",
            receiver / MIB,
            "MiB",
        ),
    ]
}

/// Submits an operation for each buffer, lets a varying number of polls pass, and cancels them all.
fn post_and_cancel(
    end: &mut End,
    buffers: &mut Vec<Buffer>,
    polls: u64,
    operation: impl Fn(Buffer) -> Operation,
) -> Result<()> {
    let submit = |buffer| end.endpoint.submit(operation(buffer)).map_err(Error::from);
    let posted = buffers
        .drain(..)
        .map(submit)
        .collect::<Result<Vec<OpId>, _>>()?;
    for _ in 0..polls {
        end.endpoint.poll();
    }
    for op in posted {
        end.endpoint.cancel(op);
    }
    Ok(())
}

/// Whether a racing operation was stopped, by its own cancel or by the peer's.
fn was_stopped(result: Result<(), Error>) -> Result<bool, Error> {
    match result {
        Err(Error::Cancelled(_) | Error::Withdrawn) => Ok(true),
        other => other.map(|()| false),
    }
}

fn race_sends(link: &mut Link, buffers: &mut Vec<Buffer>, round: u64) -> Result<u64> {
    let (peer, mut stopped) = (link.peer, 0);
    post_and_cancel(&mut link.end, buffers, 1 << (round % 8), |it| {
        Operation::send(peer, RACE, it)
    })?;
    for _ in 0..WINDOW {
        let done = link.end.next();
        stopped += u64::from(was_stopped(done.result)?);
        buffers.extend(done.buffer);
    }
    Ok(stopped)
}

/// The follower's part: posts and cancels receives until the leader's next request.
pub fn race_receives(link: &mut Link, size: usize) -> Result<Request> {
    let (peer, mut buffers) = (link.peer, link.end.buffers(WINDOW, size)?);
    link.tell(())?;
    link.end.expect_control(Some(peer))?;
    let (mut request, mut round) = (None, 0);
    loop {
        round += 1;
        let receive = |buffer| Operation::receive(peer, RACE, buffer);
        post_and_cancel(&mut link.end, &mut buffers, 1 << (round % 11), receive)?;
        while buffers.len() < WINDOW {
            let done = link.end.next();
            match control_message(&done)? {
                Some(next) => request = Some(next),
                None => {
                    was_stopped(done.result)?;
                    buffers.extend(done.buffer);
                }
            }
        }
        if let Some(request) = request {
            return Ok(request);
        }
    }
}
