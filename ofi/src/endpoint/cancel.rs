//! `fi_cancel`.

use spinwire::{Error, Fate, OpId};

use super::State;
use crate::sys::*;

impl State {
    /// Cancels one operation that has `context`. If all have ended, their entries say how.
    ///
    /// MPI requires that a receive either takes its message or leaves it for the next. MPICH also
    /// takes a receive from any source to be cancelled, and frees its request, unless the very next
    /// read of the queue says otherwise. A later entry would complete whatever reuses that request.
    pub(super) fn cancel(&mut self, context: usize) {
        // The pieces of a buffer for many messages share its context, and keep their order.
        if self.stop(context) & FI_MULTI_RECV == 0 {
            self.bring_forward(context);
        }
    }

    /// Waits for a receive that has been told to stop. One that has matched ends with its message,
    /// or when its data stalls.
    fn await_end(&mut self, slot: usize, op: OpId) {
        self.reap();
        while self
            .requests
            .get(slot)
            .is_some_and(|it| it.flags != 0 && it.op == Some(op))
        {
            if !self.progress() {
                std::thread::yield_now();
            }
        }
    }

    /// Returns the flags of the request that it stopped, if any.
    fn stop(&mut self, context: usize) -> u64 {
        let mut passed = 0;
        loop {
            let Some(slot) = self.requests.with_context(context).nth(passed) else {
                return 0;
            };
            let Some(request) = self.requests.get(slot) else {
                return 0;
            };
            let (kind, op) = (request.flags, request.op);
            match op {
                Some(op) if self.engine.as_mut().cancel_unless_arriving(op) => {
                    if kind & (FI_RECV | FI_MULTI_RECV) == FI_RECV {
                        self.await_end(slot, op);
                    }
                }
                Some(_) => {
                    // It may have ended with its source's goodbye, which only reaping shows.
                    passed = if self.reap() { 0 } else { passed + 1 };
                    continue;
                }
                None => {
                    self.requests.remove(slot);
                    self.fail(context, kind, Error::Cancelled(Fate::NeverStarted), None);
                }
            }
            self.requests.search_from(slot);
            return kind;
        }
    }
}
