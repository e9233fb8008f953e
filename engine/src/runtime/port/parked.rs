//! Operations that a port has accepted and the endpoint has no room for yet.

use std::collections::VecDeque;

use crate::{Operation, Peer};

/// Which queue an operation keeps its place in. Receives have one apart from each peer's outgoing
/// operations, or two endpoints that each wait for the other's receives would wait forever.
type Order = Option<Peer>;

fn order(operation: &Operation) -> Order {
    operation.peer.filter(|_| !operation.kind.is_incoming())
}

#[derive(Default)]
pub(super) struct Parked {
    /// None of these queues is empty.
    queues: Vec<VecDeque<Operation>>,
    /// Kept so that parking does not allocate in steady state.
    spare: Vec<VecDeque<Operation>>,
}

impl Parked {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Tries `operation` unless earlier ones of its queue wait. `attempt` gives back what must wait.
    #[inline]
    pub fn admit(
        &mut self,
        operation: Operation,
        attempt: impl FnOnce(Operation) -> Option<Operation>,
    ) {
        if let Some(queue) = self
            .queues
            .iter_mut()
            .find(|queue| order(&queue[0]) == order(&operation))
        {
            queue.push_back(operation);
        } else if let Some(operation) = attempt(operation) {
            let mut queue = self.spare.pop().unwrap_or_default();
            queue.push_back(operation);
            self.queues.push(queue);
        }
    }

    /// Tries each queue until one of its operations must go on waiting. Says whether any got out.
    pub fn retry(&mut self, mut attempt: impl FnMut(Operation) -> Option<Operation>) -> bool {
        let mut moved = false;
        for queue in &mut self.queues {
            while let Some(operation) = queue.pop_front() {
                if let Some(operation) = attempt(operation) {
                    queue.push_front(operation);
                    break;
                }
                moved = true;
            }
        }
        self.retire_empty_queues();
        moved
    }

    /// Passes every operation to `sift`, in order, and keeps those that it gives back.
    pub fn sift(&mut self, mut sift: impl FnMut(Operation) -> Option<Operation>) {
        for queue in &mut self.queues {
            for _ in 0..queue.len() {
                let kept = queue.pop_front().and_then(&mut sift);
                queue.extend(kept);
            }
        }
        self.retire_empty_queues();
    }

    fn retire_empty_queues(&mut self) {
        self.spare
            .extend(self.queues.extract_if(.., |queue| queue.is_empty()));
    }
}
