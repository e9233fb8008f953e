//! Closing an endpoint.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use crate::{Endpoint, Error, Fate};

/// # Closing
impl Endpoint {
    /// Delivers the sends that have completed, exchanges goodbyes while still reading, and then
    /// ends everything else with [`Error::Closed`]. Completions can be reaped afterwards.
    ///
    /// Success means that every peer has confirmed. At `deadline` it stops waiting for them, and
    /// takes at most the cancel grace more to get memory back. What it cannot get back is leaked,
    /// and has no completion. Raw memory cannot be leaked, so for that it waits until a peer that
    /// is stopped in the middle of a copy goes on or dies.
    ///
    /// In a forked child it does nothing, since the links are the parent's.
    pub fn close(&mut self, deadline: Instant) -> Result<(), Error> {
        if let Some(result) = self.closed {
            return result;
        }
        if self.process != std::process::id() {
            return Ok(());
        }
        self.protocol.begin_close(&mut *self.wire);
        let delivered = self.poll_until(deadline, |endpoint| {
            endpoint.protocol.has_parted() && !endpoint.wire.is_delivering()
        });
        self.end(delivered)
    }

    /// As [`close`](Endpoint::close), but it first resets every link, and sends nothing more.
    /// After a poll has panicked, this gets the memory back without repeating that poll.
    pub fn abort(&mut self) {
        if self.closed.is_none() && self.process == std::process::id() {
            self.protocol.begin_close(&mut *self.wire);
            // A frame that is staged may be only half written.
            self.protocol.reset_links(&mut *self.wire);
            let _ = self.end(false);
        }
    }

    fn end(&mut self, delivered: bool) -> Result<(), Error> {
        let mut result = self.protocol.finish_close(&mut *self.wire);
        if !delivered {
            result = result.and(Err(Error::TimedOut(Fate::MayHaveTakenEffect)));
        }
        self.wire.flush();
        self.wire.shut_down();
        while !self.poll_until(Instant::now() + self.cancel_grace, |endpoint| {
            endpoint.protocol.is_drained()
        }) && !self.protocol.can_leak_held_memory()
        {}
        self.protocol.leak_held_memory();
        self.closed = Some(result);
        self.report_counters();
        self.end_watch();
        result
    }

    fn report_counters(&self) {
        let stats = self.stats();
        crate::log::info!("closed: {stats}");
        let Some(path) = &self.counters_file else {
            return;
        };
        // In one write, so that the lines of several ranks do not mix.
        let line = format!("pid={} {stats}\n", self.process);
        let file = File::options().append(true).create(true).open(path);
        if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
            crate::log::error!(
                "cannot write {} ({error}): change counters_file",
                path.display()
            );
        }
    }

    /// As [`close`](Endpoint::close), but first waits for as long as a live peer has yet to take
    /// sends that count as complete. Only then does the `patience` for goodbyes start.
    pub fn close_when_delivered(&mut self, patience: Duration) -> Result<(), Error> {
        while !self.deliver_until(Instant::now() + patience) {}
        self.close(Instant::now() + patience)
    }

    /// Starts closing. Returns whether, by `deadline`, no live peer has yet to take a send that
    /// counts as complete.
    pub fn deliver_until(&mut self, deadline: Instant) -> bool {
        if self.closed.is_some() || self.process != std::process::id() {
            return true;
        }
        self.protocol.begin_close(&mut *self.wire);
        self.poll_until(deadline, |it| {
            !it.protocol.owes_data() && !it.wire.is_delivering()
        })
    }

    /// Whether [`close`](Endpoint::close) has returned.
    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Whether sends that count as complete still have data here, which [`close`](Endpoint::close)
    /// can deliver only as fast as their peers take it.
    pub fn owes_data(&self) -> bool {
        self.protocol.owes_data() || self.wire.has_staged()
    }

    /// Returns whether it was done in time.
    fn poll_until(&mut self, deadline: Instant, done: impl Fn(&Endpoint) -> bool) -> bool {
        loop {
            let moved = self.poll();
            let left = deadline.saturating_duration_since(Instant::now());
            let finished = done(self);
            if finished || left.is_zero() {
                return finished;
            }
            if !moved && self.arm() && !done(self) {
                self.sleeper
                    .iter()
                    .for_each(|sleeper| sleeper.wait(Some(left)));
            }
        }
    }
}
