//! Waiting for certain operations, and leaving the completions of the others.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::operation::Set;
use crate::protocol::Aside;
use crate::{Completion, Endpoint, Error, OpId};

/// How long a wait polls with nothing moving before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

struct Wait {
    /// The operations that have yet to end, each with its place in the set.
    left: HashMap<OpId, usize>,
    set: Set,
    others: Aside,
}

impl Wait {
    fn reap(&mut self, endpoint: &mut Endpoint) {
        while !self.left.is_empty() {
            if endpoint.protocol.is_next_unflushed() {
                endpoint.send_completed();
            }
            let Some(op) = endpoint.protocol.next_done() else {
                return;
            };
            match self.left.remove(&op) {
                Some(index) => {
                    let done = endpoint.protocol.next_completion();
                    self.set.end(index, done.expect("it was just seen"));
                }
                None => endpoint.protocol.set_aside(&mut self.others),
            }
        }
    }

    fn stop(&mut self, endpoint: &mut Endpoint) {
        let mut ended = Vec::from_iter(self.left.keys().copied());
        ended.retain(|&op| !endpoint.cancel(op));
        self.reap(endpoint);
        for _ in ended.iter().filter_map(|op| self.left.remove(op)) {
            self.set.miss(Error::StaleHandle);
        }
    }
}

/// # Waiting
impl Endpoint {
    /// As [`wait_all`](Endpoint::wait_all), for one operation.
    pub fn wait_for(&mut self, op: OpId, timeout: Duration) -> Result<Completion, Error> {
        let done = self.wait_all([op], timeout)?.pop();
        done.ok_or(Error::StaleHandle)
    }

    /// Polls, and soon sleeps, until these operations have ended. Returns their completions in the same
    /// order. Other completions stay, in order, for [`next_completion`](Endpoint::next_completion) or
    /// a later wait.
    ///
    /// When one fails, or at the timeout, it cancels the rest and waits for that. It then returns the
    /// first error, or [`Error::TimedOut`], and drops the buffers. An operation that has been reaped, or
    /// is silent, gives [`Error::StaleHandle`] at the timeout.
    pub fn wait_all(
        &mut self,
        ops: impl IntoIterator<Item = OpId>,
        timeout: Duration,
    ) -> Result<Vec<Completion>, Error> {
        let mut left = HashMap::default();
        for op in ops {
            let index = left.len();
            left.entry(op).or_insert(index);
        }
        let mut wait = Wait {
            set: Set::new(left.len()),
            left,
            others: Aside::EMPTY,
        };
        let began = Instant::now();
        let mut moved_at = Duration::ZERO;
        loop {
            let moved = self.poll();
            wait.reap(self);
            let waited = began.elapsed();
            if wait.set.should_stop(|| waited >= timeout) {
                wait.stop(self);
            }
            if wait.set.is_over() {
                self.protocol.put_back(wait.others);
                return wait.set.finish();
            } else if moved {
                moved_at = waited;
            } else if waited - moved_at >= SPIN {
                self.sleep((!wait.set.is_stopped()).then(|| timeout - waited));
            }
        }
    }
}
