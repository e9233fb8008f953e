//! Sleeping on an endpoint instead of spinning.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bell::Bell;
use crate::transport::Sleeper;
use crate::wire::Sink;
use crate::{Endpoint, OpenError};

/// How often a sleeper looks at what cannot wake it: a region's closing, a peer's copy, or a collective.
const WATCH_PERIOD: Duration = Duration::from_millis(1);

/// Wakes a sleeping [`Endpoint`] from any thread. If it is awake, its next sleep ends at once.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Bell>);

impl Waker {
    /// Wakes the endpoint. It makes a system call.
    pub fn wake(&self) {
        self.0.ring();
    }
}

/// # Sleeping
impl Endpoint {
    fn sleeper(&mut self) -> Result<&mut Sleeper, OpenError> {
        Ok(match &mut self.sleeper {
            Some(sleeper) => sleeper,
            none => {
                let sleeper = none.insert(self.wire.sleeper()?);
                self.watch.set_bell(sleeper.bell.clone());
                sleeper
            }
        })
    }

    /// The one descriptor to wait on, after [`prepare_to_sleep`](Endpoint::prepare_to_sleep).
    /// It becomes readable when the endpoint should be polled. Never read from it.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, OpenError> {
        Ok(Sleeper::as_fd(self.sleeper()?))
    }

    /// A way for other threads to end this endpoint's sleep.
    pub fn waker(&mut self) -> Result<Waker, OpenError> {
        Ok(Waker(self.sleeper()?.bell.clone()))
    }

    /// Has traffic, timers and wakers make the [descriptor](Endpoint::descriptor) readable, until
    /// the next call on this endpoint. False means that there is something to do: poll, reap and
    /// try again. Events do not count, since a user need not take them.
    pub fn prepare_to_sleep(&mut self) -> bool {
        !self.protocol.has_completion() && self.arm() && !self.protocol.has_completion()
    }

    /// As [`prepare_to_sleep`](Endpoint::prepare_to_sleep), whatever completions wait to be reaped.
    /// It is for a thread that polls on behalf of others.
    pub fn arm(&mut self) -> bool {
        self.thorough = true;
        self.watch.note_sleep();
        if self.collectives.is_open() && self.advance_collectives() {
            return false;
        }
        // Parked work is retried after arming, or room that appeared just before would wake nobody.
        if !self.wire.arm() || self.protocol.has_work() && self.protocol.advance(&mut *self.wire) {
            return false;
        }
        let timer = self
            .due()
            .map(|due| due.saturating_duration_since(Instant::now()));
        let must_watch = self.protocol.needs_watching() || self.collectives.is_open();
        let after = timer
            .into_iter()
            .chain(must_watch.then_some(WATCH_PERIOD))
            .min();
        self.sleeper().is_ok_and(|sleeper| sleeper.reset(after))
    }

    /// Sleeps until the endpoint should be polled, or for `timeout` at most. It may return early.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        if self.prepare_to_sleep() {
            self.sleeper
                .iter()
                .for_each(|sleeper| sleeper.wait(timeout));
        }
    }
}
