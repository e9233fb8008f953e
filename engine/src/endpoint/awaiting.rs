//! Waiting for certain operations, and leaving the completions of the others.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::operation::Set;
use crate::{Completion, Endpoint, Error, Kind, OpId};

/// How long a wait polls with nothing moving before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

struct Wait {
    /// The operations that have yet to end, each with its place in the set.
    left: HashMap<OpId, usize>,
    set: Set,
    others: Vec<Completion>,
}

impl Wait {
    fn reap(&mut self, endpoint: &mut Endpoint) {
        while !self.left.is_empty()
            && let Some(done) = endpoint.next_completion()
        {
            let is_end = !matches!(done.kind, Kind::Piece | Kind::RemotePut);
            match is_end.then(|| self.left.remove(&done.op)).flatten() {
                Some(index) => self.set.end(index, done),
                None => self.others.push(done),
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
    /// As [`wait_all`](Endpoint::wait_all), for operations that were submitted since the last wait. A
    /// completion that was set aside has given up its slot, so its id may have come round again.
    pub fn wait_all_new(
        &mut self,
        ops: Vec<OpId>,
        timeout: Duration,
    ) -> Result<Vec<Completion>, Error> {
        let earlier = std::mem::take(&mut self.set_aside);
        let result = self.wait_all(ops, timeout);
        let later = std::mem::replace(&mut self.set_aside, earlier);
        self.set_aside.extend(later);
        result
    }

    /// As [`wait_all`](Endpoint::wait_all), for one operation.
    pub fn wait_for(&mut self, op: OpId, timeout: Duration) -> Result<Completion, Error> {
        let done = self.wait_all([op], timeout)?.pop();
        done.ok_or(Error::StaleHandle)
    }

    /// Polls, and soon sleeps, until these operations have ended. Returns their completions in the same
    /// order. Other completions stay, in order, for [`next_completion`](Endpoint::next_completion) or
    /// a later wait. The embedding calls do not see them.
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
            others: Vec::new(),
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
                (wait.others.into_iter().rev()).for_each(|done| self.set_aside.push_front(done));
                return wait.set.finish();
            } else if moved {
                moved_at = waited;
            } else if waited - moved_at >= SPIN {
                self.sleep((!wait.set.is_stopped()).then(|| timeout - waited));
            }
        }
    }
}
