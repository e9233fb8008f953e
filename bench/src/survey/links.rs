//! What idle links cost the endpoint that holds them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinwire::{Address, Driver, Idle, Idler, Operation, Peer, Tag, Transport};

use super::{figure, median, resident_bytes};
use crate::Options;
use crate::case::Case;
use crate::child::Child;
use crate::end::End;
use crate::leader::{Length, Timer, nanoseconds};
use crate::link::{Link, Request};
use crate::report::{Figure, Progress};

const GREETING: Tag = Tag(2);
/// How often the hot link is timed alone and in the crowd, in turn, so that both meet the same
/// changes in the machine's speed.
const TURNS: u32 = 9;

/// An endpoint on verbs has seven descriptors, so a crowd of them is spread over processes.
const PER_PROCESS: usize = 500;

/// The idle peers.
#[derive(Clone, Default)]
pub struct Crowd {
    /// The numbers at which to measure.
    sizes: Vec<usize>,
    /// The followers that open them. With none, the timed one does.
    hosts: Vec<Address>,
}

impl Crowd {
    /// The processes end when they are dropped.
    pub fn gather(options: &Options, transport: Transport) -> Result<(Crowd, Vec<Child>)> {
        let most = options.count.unwrap_or(match transport {
            Transport::Tcp => 1000,
            Transport::Verbs => 10_000,
            _ => 64,
        });
        let tenth = Some(most / 10).filter(|&tenth| tenth >= 10);
        let sizes = Vec::from_iter(tenth.into_iter().chain([most]));
        let processes = most.div_ceil(PER_PROCESS) * usize::from(transport == Transport::Verbs);
        let (mut hosts, mut children) = (Vec::new(), Vec::new());
        for _ in 0..processes {
            let mut child = Child::spawn_sleeper(options)?;
            hosts.push(child.address()?);
            children.push(child);
        }
        Ok((Crowd { sizes, hosts }, children))
    }
}

/// `alone` stays its endpoint's only link, while a second endpoint gains the idle ones.
pub fn survey(
    alone: &mut Link,
    case: Case,
    crowd: &Crowd,
    time: Duration,
    progress: &Progress,
) -> Result<Vec<Figure>> {
    let transport = alone.transport()?;
    let counts = &crowd.sizes;
    let lead = |address| Link::lead(alone.end.sibling()?, address, Default::default());
    let mut hosts = crowd.hosts.iter().map(lead).collect::<Result<Vec<_>>>()?;
    let spare: String = alone.ask(Request::OpenSpare)?;
    let hub = &mut Link::lead(alone.end.sibling()?, &spare.parse()?, Default::default())?;
    let mut timer = Timer::prepare(alone, Case::ping_pong(case.size, case.verify))?;
    compare(&mut timer, alone, hub, time / 10)?;

    let (mut figures, mut linked, mut seconds, mut bytes) = (Vec::new(), 0, 0.0, 0.0);
    for (step, &count) in counts.iter().enumerate() {
        let (before, start) = (resident_bytes()?, Instant::now());
        while linked < count {
            let (host, room) = match hosts.get_mut(linked / PER_PROCESS) {
                Some(host) => {
                    let watched = hub.end.endpoint.peer(&crowd.hosts[linked / PER_PROCESS])?;
                    ((host, watched), PER_PROCESS - linked % PER_PROCESS)
                }
                None => ((&mut *alone, hub.peer), count),
            };
            let more = room.min(count - linked);
            welcome_crowd(host, hub, more, transport)?;
            linked += more;
        }
        seconds += start.elapsed().as_secs_f64();
        bytes += resident_bytes()? - before;
        let [lone, crowded, ratio] = compare(&mut timer, alone, hub, time)?;
        let each = bytes / count as f64 / 1024.0;
        let label = format!("{count} idle links: opening their peers and linking them");
        figures.extend([
            figure(format!("time-{count}"), label, seconds * 1e3, "ms"),
            figure(
                format!("memory-{count}"),
                "  memory for each link",
                each,
                "KiB",
            ),
            figure(
                format!("alone-{count}"),
                "  latency of a link that is alone",
                lone,
                "us",
            ),
            figure(
                format!("latency-{count}"),
                "  latency of a link among them",
                crowded,
                "us",
            ),
            figure(
                format!("slowdown-{count}"),
                "  the median ratio of the two",
                ratio,
                "x",
            ),
        ]);
        if transport == Transport::Verbs {
            let pinned = hub.end.endpoint.stats().verbs.buffer_bytes as f64 / 1024.0;
            let label = "  pinned buffers for all of them";
            figures.push(figure(format!("buffers-{count}"), label, pinned, "KiB"));
        }
        progress.set((step + 1) as f64 / counts.len() as f64);
    }
    let live = hub.end.endpoint.next_event().is_none();
    ensure!(live, "an idle link went down during the measurement");
    hub.confirm(transport)?;
    if transport == Transport::Tcp {
        figures.extend(super::busy::survey(&alone.end, time)?);
    }
    Ok(figures)
}

/// The median latency of each link, and the median of their ratios.
fn compare(
    timer: &mut Timer,
    alone: &mut Link,
    hub: &mut Link,
    time: Duration,
) -> Result<[f64; 3]> {
    let mut latency = |link: &mut Link| -> Result<f64> {
        let samples = timer.sample(link, 16, Length::Time(time / TURNS / 2), 3, &|_| ())?;
        link.ask::<()>(Request::Switch)?;
        Ok(nanoseconds(&samples, 0.5) / 2e3)
    };
    let mut columns = [const { Vec::new() }; 3];
    for _ in 0..TURNS {
        let (lone, crowded) = (latency(alone)?, latency(hub)?);
        for (column, value) in columns.iter_mut().zip([lone, crowded, crowded / lone]) {
            column.push(value);
        }
    }
    Ok(columns.map(median))
}

/// Has `count` new peers in the process of `host` exchange one message with the hub.
fn welcome_crowd(
    (host, watched): (&mut Link, Peer),
    hub: &mut Link,
    count: usize,
    transport: Transport,
) -> Result<()> {
    host.tell(Request::Crowd(
        count,
        hub.end.endpoint.address().to_string(),
    ))?;
    // A directed receive fails if the follower does, which one from any peer would not.
    let watch = Operation::receive(watched, GREETING, hub.end.pool.take(0)?);
    let watch = hub.end.endpoint.submit(watch)?;
    for _ in 0..count {
        hub.end
            .post(Operation::receive(None, GREETING, hub.end.pool.take(8)?))?;
        let greeting = hub.end.next_success()?;
        let (peer, buffer) = greeting
            .peer
            .zip(greeting.buffer)
            .context("a greeting has no sender")?;
        let actual = hub.end.endpoint.transport_to(peer);
        ensure!(
            actual == Some(transport),
            "an idle link does not run over {transport}"
        );
        hub.end.post(Operation::send(peer, GREETING, buffer))?;
        hub.end.next_success()?;
    }
    hub.end.endpoint.cancel(watch);
    hub.end.next();
    hub.end.endpoint.push();
    host.hear()
}

/// The follower's part: opens `count` endpoints, each of which greets `hub` and is answered.
pub fn link_crowd(model: &End, count: usize, hub: &Address) -> Result<Vec<End>> {
    // These are never polled again, and a thousand io_uring rings would only use up locked memory.
    let config = model.config.clone().driver(Driver::Epoll);
    let greet = |_| {
        let mut end = End::open(config.clone(), model.cpu, Idler::new(Idle::Yield))?;
        let peer = end.endpoint.peer(hub)?;
        end.post(Operation::send(peer, GREETING, model.pool.take(8)?))?;
        end.post(Operation::receive(peer, GREETING, model.pool.take(8)?))?;
        end.next_success()?;
        end.next_success()?;
        Ok(end)
    };
    (0..count).map(greet).collect()
}
