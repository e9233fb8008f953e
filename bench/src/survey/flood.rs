//! What one endpoint holds when many peers send to it, and it has posted no receive.
//!
//! One thread polls them all, so the figures do not depend on who is scheduled when.

use std::time::Instant;

use anyhow::{Result, ensure};
use spinwire::{Driver, Endpoint, Error, Operation, Tag};

use super::{MIB, figure, tenth_and_whole};
use crate::case::Case;
use crate::link::Link;
use crate::pattern;
use crate::report::{Figure, Progress};

pub const SIZE: usize = 8 << 10;
/// As much as a receiver holds for one peer by default, in no more messages than it holds.
const BYTES_EACH: usize = 4 << 20;
const MOST_MESSAGES_EACH: usize = 4096;

struct Flood {
    receiver: Endpoint,
    senders: Vec<Endpoint>,
    /// How many sends have yet to end.
    open: usize,
}

impl Flood {
    fn poll(&mut self) -> Result<()> {
        for sender in &mut self.senders {
            sender.poll();
            while let Some(done) = sender.next_completion() {
                done.result?;
                self.open -= 1;
            }
        }
        while self.receiver.poll() {}
        ensure!(self.receiver.next_event().is_none(), "a link has broken");
        Ok(())
    }

    /// Has every sender send a message, and polls until the receiver holds them.
    fn send(&mut self, case: Case, number: usize) -> Result<()> {
        for sender in &mut self.senders {
            let (to, mut message) = (
                sender.peer(self.receiver.address())?,
                sender.buffer(case.size)?,
            );
            if case.verify {
                pattern::fill(&mut message, number as u64);
            }
            let send = Operation::send(to, Tag(number as u64), message);
            sender.submit(send).map_err(Error::from)?;
            self.open += 1;
        }
        while self.receiver.stats().in_use.unexpected_messages < (number + 1) * self.senders.len() {
            self.poll()?;
        }
        Ok(())
    }

    fn receive(&mut self, case: Case, number: usize) -> Result<()> {
        for _ in 0..self.senders.len() {
            let into = self.receiver.buffer(case.size)?;
            let receive = Operation::receive(None, Tag(number as u64), into);
            self.receiver.submit(receive).map_err(Error::from)?;
        }
        let mut left = self.senders.len();
        while left > 0 {
            self.poll()?;
            while let Some(done) = self.receiver.next_completion() {
                done.result?;
                if case.verify {
                    pattern::check(done.bytes(), case.size, number as u64)?;
                }
                left -= 1;
            }
        }
        Ok(())
    }
}

pub fn survey(link: &Link, case: Case, most: usize, progress: &Progress) -> Result<Vec<Figure>> {
    let messages = (BYTES_EACH / case.size.max(1)).clamp(1, MOST_MESSAGES_EACH);
    let config = link.end.config.clone().transports([link.transport()?]);
    // They are polled in turn, and so need no io_uring.
    let open = || Endpoint::open(config.clone().driver(Driver::Epoll));
    let mut figures = Vec::new();
    for count in tenth_and_whole(most, 1) {
        let mut flood = Flood {
            receiver: open()?,
            senders: (0..count).map(|_| open()).collect::<Result<_, _>>()?,
            open: 0,
        };
        let mut held = 0;
        for number in 0..messages {
            progress.set(number as f64 / messages as f64);
            flood.send(case, number)?;
            held = held.max(flood.receiver.stats().in_use.unexpected_bytes);
        }
        let start = Instant::now();
        // The last come first, and so must pass all that is held.
        (0..messages)
            .rev()
            .try_for_each(|number| flood.receive(case, number))?;
        while flood.open > 0 {
            flood.poll()?;
        }
        let (all, seconds) = ((count * messages) as f64, start.elapsed().as_secs_f64());
        let sent = format!("{count} senders and no receive: sent in all");
        figures.extend([
            figure(
                format!("sent-{count}"),
                sent,
                all * case.size as f64 / MIB,
                "MiB",
            ),
            figure(
                format!("held-{count}"),
                "  the receiver holds",
                held as f64 / MIB,
                "MiB",
            ),
            figure(
                format!("time-{count}"),
                "  time to receive each, the last first",
                seconds / all * 1e6,
                "us",
            ),
        ]);
        // Nobody is left to answer a goodbye.
        for mut endpoint in flood.senders.into_iter().chain([flood.receiver]) {
            endpoint.set_policy(|policy| policy.logs_losses = false);
            let _ = endpoint.close(Instant::now());
        }
    }
    Ok(figures)
}
