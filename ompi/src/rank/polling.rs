//! Polling, and turning the engine's completions into the statuses of transfers.

use std::mem::MaybeUninit;

use spinwire::{Completion, Error, Fate, Kind};

use super::{Outcome, Rank};
use crate::tag::{self, ANY};
use crate::transfer::{CANCELLED, Stage, Status, TRUNCATED, Token, Transfer, WATCHED};

impl Rank {
    /// Polls, and lists what has ended. Returns how many, and whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self, looks: u32, ended: &mut [MaybeUninit<Token>]) -> (usize, bool) {
        let moved = self.engine.skip_poll() || self.engine.spin(looks);
        let mut count = 0;
        while let Some(place) = ended.get_mut(count) {
            let Some((context, message)) = self.engine.take_received() else {
                if self.engine.has_completion() {
                    count += self.reap(&mut ended[count..]);
                }
                break;
            };
            // SAFETY: a receive has a transfer's token.
            let receive = unsafe { Token(context).transfer() };
            (receive.status, receive.stage) = (message.into(), Stage::Over);
            place.write(Token(context));
            count += usize::from(receive.flags & WATCHED == 0);
        }
        if let Some(event) = self.engine.next_event() {
            self.heed(event);
        }
        (count, moved)
    }

    /// Lists the transfers of any completions, and returns how many.
    #[inline(never)]
    fn reap(&mut self, ended: &mut [MaybeUninit<Token>]) -> usize {
        let mut count = 0;
        while let Some(place) = ended.get_mut(count)
            && let Some(done) = self.engine.next_completion()
        {
            let token = Token(done.context);
            // SAFETY: this is the report of its operation.
            if let Some(tally) = unsafe { token.tally() } {
                done.result
                    .unwrap_or_else(|error| self.fail_access(tally, error));
                place.write(token);
                count += 1;
                continue;
            }
            // SAFETY: any other operation that is reported has a transfer's token. A discard cannot fail.
            let transfer = unsafe { token.transfer() };
            if self.settle(transfer, &done) == Outcome::Ended && transfer.flags & WATCHED == 0 {
                place.write(token);
                count += 1;
            }
        }
        count
    }

    #[inline(always)]
    fn settle(&mut self, transfer: &mut Transfer, done: &Completion) -> Outcome {
        match (done.kind, done.result) {
            (Kind::Receive, Ok(()) | Err(Error::Truncated)) => {
                let failure = if done.result.is_ok() { 0 } else { TRUNCATED };
                transfer.status = Status::new(done.len, tag::read(done.tag, done.data), failure);
            }
            (Kind::Send, Ok(())) => transfer.message = done.message,
            (kind, result) => {
                let source = done.peer.map(|_| tag::read(done.tag, done.data).0);
                return self.settle_unusual(transfer, kind, result, source);
            }
        }
        transfer.stage = Stage::Over;
        Outcome::Ended
    }

    #[cold]
    fn settle_unusual(
        &mut self,
        transfer: &mut Transfer,
        kind: Kind,
        result: Result<(), Error>,
        source: Option<i32>,
    ) -> Outcome {
        match result {
            Ok(()) => transfer.status.failure = CANCELLED,
            Err(_) if kind == Kind::Recall => {}
            Err(Error::Cancelled(Fate::NeverStarted)) => {
                transfer.stage = Stage::Over;
                // A receive from any source has its failure before it is cancelled for that.
                if transfer.status.failure <= 0 || kind == Kind::Send {
                    transfer.status.failure = CANCELLED;
                }
            }
            Err(error) if kind == Kind::Receive && transfer.rank != ANY => {
                return self.miss(transfer, error);
            }
            Err(error) if kind == Kind::Receive => {
                return self.fail(transfer, source.unwrap_or(ANY), error);
            }
            Err(error) => return self.fail_send(transfer, error),
        }
        Outcome::Ended
    }
}
