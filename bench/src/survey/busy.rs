//! How fast one poller serves many busy TCP links, with each driver.
//!
//! Its peers are endpoints on the same thread. They send between the timed parts, so only the poller's
//! own work counts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinwire::{Driver, Idle, Idler, Kind, Operation, Peer, Tag, Transport};

use super::{figure, median};
use crate::end::End;
use crate::report::Figure;

const TAG: Tag = Tag(3);
const COUNTS: [usize; 3] = [4, 32, 256];

struct Star {
    hub: End,
    peers: Vec<(End, Peer)>,
}

impl Star {
    fn open(model: &End, driver: Driver) -> Result<End> {
        End::open(
            model.config.clone().driver(driver),
            model.cpu,
            Idler::new(Idle::Spin),
        )
    }

    fn grow_to(&mut self, count: usize) -> Result<()> {
        while self.peers.len() < count {
            let mut end = Star::open(&self.hub, Driver::Epoll)?;
            let hub = end.endpoint.peer(self.hub.endpoint.address())?;
            while end.endpoint.transport_to(hub).is_none() {
                end.endpoint.connect(hub)?;
                end.endpoint.poll();
                self.hub.endpoint.poll();
            }
            let transport = end.endpoint.transport_to(hub);
            ensure!(
                transport == Some(Transport::Tcp),
                "a busy link is not over TCP"
            );
            self.hub
                .post(Operation::receive(None, TAG, self.hub.pool.take(8)?))?;
            self.peers.push((end, hub));
        }
        Ok(())
    }

    /// Each peer sends a message, and the hub echoes it. Returns the hub's seconds and system calls.
    fn round(&mut self) -> Result<[f64; 2]> {
        for (end, hub) in &mut self.peers {
            end.post(Operation::receive(*hub, TAG, end.pool.take(8)?))?;
            end.endpoint.inject(*hub, TAG, b"a number")?;
        }
        let (hub, mut echoed) = (&mut self.hub, 0);
        let (calls, began) = (hub.endpoint.stats().system_calls, Instant::now());
        while echoed < self.peers.len() {
            let done = hub.next_success()?;
            let (peer, buffer) = done
                .peer
                .zip(done.buffer)
                .context("a message has no sender")?;
            echoed += usize::from(done.kind == Kind::Send);
            hub.post(match done.kind {
                Kind::Send => Operation::receive(None, TAG, buffer),
                _ => Operation::send(peer, TAG, buffer),
            })?;
        }
        let seconds = began.elapsed().as_secs_f64();
        let calls = hub.endpoint.stats().system_calls - calls;
        for (end, _) in &mut self.peers {
            ensure!(
                end.next_success()?.bytes() == b"a number",
                "an echo has other bytes"
            );
        }
        Ok([seconds, calls as f64].map(|it| it / echoed as f64))
    }
}

/// It has no figures for a driver that the kernel refuses.
pub fn survey(model: &End, time: Duration) -> Result<Vec<Figure>> {
    let star = |driver| {
        Some((
            driver,
            Star {
                hub: Star::open(model, driver).ok()?,
                peers: Vec::new(),
            },
        ))
    };
    let mut stars = Vec::from_iter(
        [Driver::IoUring, Driver::Epoll]
            .into_iter()
            .filter_map(star),
    );
    let mut figures = Vec::new();
    for count in COUNTS {
        stars
            .iter_mut()
            .try_for_each(|(_, star)| star.grow_to(count))?;
        let (mut rounds, began) = (vec![Vec::new(); stars.len()], Instant::now());
        while began.elapsed() < time / 4 || rounds.iter().any(|it| it.len() < 3) {
            for ((_, star), rounds) in stars.iter_mut().zip(&mut rounds) {
                rounds.push(star.round()?);
            }
        }
        for ((driver, _), rounds) in stars.iter().zip(rounds) {
            let [seconds, calls] =
                [0, 1].map(|at| median(rounds.iter().map(|it| it[at]).collect()));
            let label = format!("{count} busy links on {driver}: messages echoed");
            figures.push(figure(
                format!("echoes-{count}-{driver}"),
                label,
                1e-6 / seconds,
                "M/s",
            ));
            figures.push(figure(
                format!("calls-{count}-{driver}"),
                "  system calls for each",
                calls,
                "calls",
            ));
        }
    }
    // Closed one by one, each would wait for a goodbye from an endpoint that is not being polled.
    for (_, Star { hub, peers }) in stars {
        for mut end in peers.into_iter().map(|it| it.0).chain([hub]) {
            let _ = end.endpoint.close(Instant::now());
        }
    }
    Ok(figures)
}
