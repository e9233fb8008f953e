//! Collectives, as an embedder's callers use them.

use super::Attended;
use super::pacer::NANOS_PER_SEND;
use crate::{Collective, CollectiveError, CollectiveId, Group};

/// A root makes about so many sends that can be held, at most. With more ranks it uses a tree.
const MOST_SENDS: usize = 16;

type Outcome = Option<Result<(), CollectiveError>>;

impl Attended {
    /// As [`Endpoint::start_collective`](crate::Endpoint::start_collective). The sends of one with a
    /// root are paced like any others. It polls now and then.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn start_collective(
        &mut self,
        group: Group,
        collective: &mut Collective<'_>,
        patient: bool,
    ) -> (CollectiveId, bool) {
        let (has_root, len) = (collective.has_root(), collective.own_len());
        if !has_root {
            self.push();
        }
        // SAFETY: the caller's promise.
        let (id, has_succeeded) =
            unsafe { self.endpoint.start_collective(group, collective, patient) };
        if id.should_poll() {
            self.poll();
        } else if has_root && self.endpoint.holds_frames() {
            // Its own work must not pass for the caller's.
            self.sent((group.size() - 1).min(MOST_SENDS) * (len + NANOS_PER_SEND as usize));
        }
        // A caller that waits will poll.
        if has_succeeded || !patient {
            self.note_unsent();
        }
        (id, has_succeeded)
    }

    /// As [`Endpoint::collective_outcome`](crate::Endpoint::collective_outcome).
    pub fn collective_outcome(&mut self, id: CollectiveId) -> Outcome {
        let outcome = self.endpoint.collective_outcome(id);
        outcome.inspect(|_| self.note_unsent())
    }
}
