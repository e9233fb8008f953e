//! `MPI_Cancel`, which succeeds if and only if nothing has matched.

use spinwire::Operation;

use super::{Outcome, Rank};
use crate::transfer::{CANCELLED, Stage, Token, Transfer};

impl Rank {
    /// Cancels a receive that has not matched. It is pending unless only this call can end it.
    pub fn cancel_receive(&mut self, receive: &mut Transfer) -> Outcome {
        if let Stage::Posted = receive.stage {
            self.learn_ids_back_to(receive);
        }
        match receive.stage {
            Stage::Submitted(id) => _ = self.engine.as_mut().cancel_unstarted(id),
            Stage::Orphaned => {
                (receive.stage, receive.status.failure) = (Stage::Over, CANCELLED);
                return Outcome::Ended;
            }
            Stage::Over | Stage::Posted | Stage::Claimed(_) => {}
        }
        Outcome::Pending
    }

    /// The newer receives learn theirs on the way, so that cancelling many does not search for each.
    fn learn_ids_back_to(&mut self, receive: &mut Transfer) {
        let wanted = Token::of(receive).0;
        for (id, context) in self.engine.as_mut().posted_receives() {
            if context == wanted {
                return receive.stage = Stage::Submitted(id);
            }
            // SAFETY: a posted receive has a transfer's token, and this is not the borrowed one.
            unsafe { Token(context).transfer() }.stage = Stage::Submitted(id);
        }
    }

    /// Cancels a send that has not matched. It is pending if that takes a recall.
    pub fn cancel_send(&mut self, send: &mut Transfer) -> Outcome {
        if let Stage::Orphaned = send.stage {
            send.status.failure = CANCELLED;
            return Outcome::Ended;
        }
        if let Stage::Submitted(id) = send.stage {
            if self.engine.as_mut().cancel_unstarted(id) {
                send.status.failure = CANCELLED;
                return Outcome::Ended;
            }
            send.message = self.engine.message_id(id);
        }
        let Some(((peer, context), message)) =
            self.routes.known(send.comm, send.rank).zip(send.message)
        else {
            return Outcome::Ended;
        };
        let recall = Operation::recall(peer, context.envelope(send.tag).0, message);
        // With its link gone, nobody can say that the message was not received.
        match (self.engine).submit(recall.context(Token::of(send).for_recall().0)) {
            Ok(_) => Outcome::Pending,
            Err(_) => Outcome::Ended,
        }
    }
}
