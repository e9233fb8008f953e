//! Closing an endpoint.

use std::time::{Duration, Instant};

use crate::{Endpoint, Error, Fate};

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
        self.core.begin_close(&mut *self.wire);
        let delivered = self.poll_until(deadline, |endpoint| {
            endpoint.core.has_parted() && !endpoint.wire.is_delivering()
        });
        let mut result = self.core.finish_close(&mut *self.wire);
        if !delivered {
            result = result.and(Err(Error::TimedOut(Fate::MayHaveTakenEffect)));
        }
        self.wire.flush();
        self.wire.shut_down();
        while !self.poll_until(Instant::now() + self.cancel_grace, |endpoint| {
            endpoint.core.is_drained()
        }) && !self.core.can_leak_held_memory()
        {}
        self.core.leak_held_memory();
        self.closed = Some(result);
        let stats = self.stats();
        let traffic = stats.traffic;
        crate::log::info!(
            "closed: sent {} messages ({} bytes, {} by rendezvous), received {} ({} bytes), \
             started {} RMA operations ({} bytes unmapped), {} links, {} credit stalls, longest turn {:?}",
            traffic.messages_sent,
            traffic.bytes_sent,
            traffic.rendezvous_sent,
            traffic.messages_received,
            traffic.bytes_received,
            traffic.rma_started,
            traffic.rma_bytes,
            traffic.links,
            traffic.credit_stalls,
            stats.longest_turn
        );
        result
    }

    /// As [`close`](Endpoint::close), but first waits for as long as a live peer has yet to take
    /// sends that count as complete. Only then does the `patience` for goodbyes start.
    #[doc(hidden)] // For the provider.
    pub fn close_when_delivered(&mut self, patience: Duration) -> Result<(), Error> {
        while !self.deliver_until(Instant::now() + patience) {}
        self.close(Instant::now() + patience)
    }

    /// Starts closing. Returns whether, by `deadline`, no live peer has yet to take a send that
    /// counts as complete.
    pub(crate) fn deliver_until(&mut self, deadline: Instant) -> bool {
        if self.closed.is_some() || self.process != std::process::id() {
            return true;
        }
        self.core.begin_close(&mut *self.wire);
        self.poll_until(deadline, |it| {
            !it.core.owes_data() && !it.wire.is_delivering()
        })
    }

    /// Whether sends that count as complete still have data here, which [`close`](Endpoint::close)
    /// can deliver only as fast as their peers take it.
    pub fn owes_data(&self) -> bool {
        self.core.owes_data() || self.wire.has_staged()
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
