//! Ranks that have died or finalized, and the errors that name them.

use std::ffi::c_int;

use spinwire::{Cause, Error, Event};

use super::{Outcome, Rank};
use crate::tag::ANY;
use crate::transfer::{BLOCKING, Stage, Status, Token, Transfer};

impl Rank {
    /// No message will come for a receive or a probe.
    #[cold]
    pub(super) fn miss(&mut self, receive: &mut Transfer, error: Error) -> Outcome {
        if self.is_goodbye(error) && receive.flags & BLOCKING == 0 {
            receive.stage = Stage::Orphaned;
            return Outcome::Pending;
        }
        self.fail(receive, receive.rank, error)
    }

    #[cold]
    pub(super) fn fail_send(&mut self, send: &mut Transfer, error: Error) -> Outcome {
        self.fail(send, send.rank, error);
        if self.is_goodbye(error) {
            send.stage = Stage::Orphaned;
        }
        Outcome::Ended
    }

    /// Whether the rank may just have finalized. Sessions end with no barrier, so one that had no
    /// link here shows only by refusing a dial.
    fn is_goodbye(&self, error: Error) -> bool {
        error == Error::PeerClosed
            || error == Error::PeerDown(Cause::Refused) && self.routes.has_had_sessions()
    }

    /// What a receive from any source waits for may have been lost with a rank, so it fails.
    #[inline(always)]
    pub(super) fn fails_for_any_source(&mut self, receive: &mut Transfer) -> bool {
        let lost = (self.routes.has_losses() && receive.rank == ANY)
            .then(|| self.routes.lost_in(&mut self.engine, receive.comm));
        (lost.flatten())
            .map(|(rank, cause)| self.fail(receive, rank, Error::PeerDown(cause)))
            .is_some()
    }

    /// The number of the failure of a rank of the communicator that is down, or zero.
    pub fn loss_in(&mut self, comm: u16) -> c_int {
        let lost = (self.routes.has_losses()).then(|| self.routes.lost_in(&mut self.engine, comm));
        (lost.flatten()).map_or(0, |(rank, cause)| {
            self.number_failure(comm, rank, Error::PeerDown(cause))
        })
    }

    #[cold]
    pub(super) fn fail(&mut self, transfer: &mut Transfer, rank: i32, error: Error) -> Outcome {
        let failure = self.number_failure(transfer.comm, rank, error);
        transfer.stage = Stage::Over;
        transfer.status = Status::new(0, (rank, transfer.tag), failure);
        Outcome::Ended
    }

    pub(super) fn number_failure(&mut self, comm: u16, rank: i32, error: Error) -> c_int {
        let who = match self.routes.name_of(comm, rank) {
            Some(name) if name.rank != rank as u32 => {
                format!("rank {rank} (its job's {})", self.routes.whose(name))
            }
            Some(name) => self.routes.whose(name),
            None => format!("rank {rank}"),
        };
        let text = match error {
            Error::PeerDown(cause) => format!("{who} is down: {cause}"),
            Error::PeerClosed => format!("{who} has finalized MPI"),
            error => format!("a message to or from {who} failed: {error}"),
        };
        self.number_text(text)
    }

    pub(super) fn number_text(&mut self, text: String) -> c_int {
        let place = self.failures.iter().position(|known| *known == text);
        let place = place.unwrap_or_else(|| {
            self.failures.push(text);
            self.failures.len() - 1
        });
        place as c_int + 1
    }

    pub fn failure(&self, number: c_int) -> &str {
        let place = usize::try_from(number - 1).ok();
        place
            .and_then(|it| self.failures.get(it))
            .map_or("", |it| it)
    }

    #[cold]
    pub(super) fn heed(&mut self, event: Event) {
        let Event::PeerDown { peer, cause, .. } = event else {
            return;
        };
        if self.is_goodbye(Error::PeerDown(cause)) {
            return;
        }
        self.routes.note_loss(peer, cause);
        for (id, context) in Vec::from_iter(self.engine.as_mut().posted_receives()) {
            // SAFETY: a posted receive has a transfer's token.
            let receive = unsafe { Token(context).transfer() };
            if self.fails_for_any_source(receive) {
                receive.stage = Stage::Submitted(id);
                self.engine.as_mut().cancel_unstarted(id);
            }
        }
        if self.routes.name_of_peer(peer).is_none() {
            // It has only ever called. This looks up the ranks of MPI_COMM_WORLD.
            self.routes.lost_in(&mut self.engine, 0);
        }
        let who = self.routes.name_of_peer(peer);
        let who = who.map_or("a rank".into(), |name| self.routes.whose(name));
        tracing::error!("{who} is down: {cause}");
    }
}
