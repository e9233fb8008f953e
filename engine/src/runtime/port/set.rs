//! Waiting for one future of a port, or for several.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Pending;
use crate::operation::Set;
use crate::runtime::blocking::block_until;
use crate::{Completion, Error};

struct Wait {
    /// The operations that have yet to end, each with its place in the set.
    left: Vec<(usize, Pending)>,
    set: Set,
}

impl Wait {
    fn new(all: impl IntoIterator<Item = Pending>) -> Wait {
        let left = Vec::from_iter(all.into_iter().enumerate());
        Wait {
            set: Set::new(left.len()),
            left,
        }
    }

    fn poll(&mut self, context: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        (self.left).retain_mut(|(index, pending)| {
            let polled = Pin::new(pending).poll(context);
            polled.map(|done| self.set.end(*index, done)).is_pending()
        });
        let is_late = || deadline.is_some_and(|at| at <= Instant::now());
        if self.set.should_stop(is_late) {
            self.left.iter_mut().for_each(|it| it.1.cancel());
        }
        match self.set.is_over() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}

impl Pending {
    /// A future of all these operations, which gives their completions in the same order.
    ///
    /// When one fails it cancels the rest, and waits for that. It then gives the first error, and drops
    /// the buffers.
    pub fn all<I: IntoIterator<Item = Pending>>(
        all: I,
    ) -> impl Future<Output = Result<Vec<Completion>, Error>> + use<I> {
        let mut wait = Wait::new(all);
        async {
            poll_fn(|context| wait.poll(context, None)).await;
            wait.set.finish()
        }
    }

    /// As [`all`](Pending::all), for a thread. At the timeout it cancels those that are left, waits for
    /// that, and returns [`Error::TimedOut`].
    pub fn wait_all(
        all: impl IntoIterator<Item = Pending>,
        timeout: Duration,
    ) -> Result<Vec<Completion>, Error> {
        let (mut wait, deadline) = (Wait::new(all), Instant::now().checked_add(timeout));
        block_until(deadline, |context| wait.poll(context, deadline));
        wait.set.finish()
    }

    /// As [`wait_all`](Pending::wait_all), for this operation alone.
    pub fn wait(self, timeout: Duration) -> Result<Completion, Error> {
        let done = Pending::wait_all([self], timeout)?.pop();
        done.ok_or(Error::StaleHandle)
    }
}
