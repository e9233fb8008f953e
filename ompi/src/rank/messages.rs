//! Starting sends and receives, and probing.

use std::mem::ManuallyDrop;

use spinwire::{Error, Filter, Kind, Level, Memory, MessageId, Operation};

use super::{Outcome, Rank};
use crate::tag::ANY;
use crate::transfer::{BLOCKING, CLAIMED, Envelope, SYNCHRONOUS, Stage, Status, Token, Transfer};

impl Rank {
    #[inline(always)]
    pub fn try_send(&mut self, comm: u16, to: i32, tag: i32, bytes: &[u8]) -> Option<MessageId> {
        let (peer, context) = self.routes.known(comm, to)?;
        let (tag, data) = context.envelope(tag);
        self.engine.try_send(peer, tag, data, bytes)
    }

    /// # Safety
    /// The transfer and its memory or cursor stay valid until it has ended.
    pub unsafe fn send(&mut self, send: &mut Transfer) -> Outcome {
        (send.message, send.status.failure) = (None, 0);
        let (peer, context) = match self.routes.to(&mut self.engine, send.comm, send.rank) {
            Ok(route) => route,
            Err(error) => return self.fail_send(send, error),
        };
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::from_raw(send.start, send.len) };
        let (tag, data) = context.envelope(send.tag);
        let mut operation = Operation::send(peer, tag, memory).linger();
        if let Some(data) = data {
            operation = operation.data(data);
        }
        if send.flags & SYNCHRONOUS != 0 {
            operation = operation.level(Level::Applied);
        }
        // SAFETY: the caller's promise.
        unsafe { self.submit(send, operation) }
    }

    /// # Safety
    /// As for [`Rank::send`].
    #[inline(always)]
    pub unsafe fn receive(&mut self, receive: &mut Transfer) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            match self.engine.has_unexpected() {
                true => self.take_or_post(receive),
                false => self.post_at_once(receive),
            }
        }
    }

    /// Probes, or with memory receives, straight from shared memory if it can.
    #[inline(always)]
    pub fn try_in_place(
        &mut self,
        envelope: Envelope,
        into: Option<&mut Memory>,
        blocks: bool,
    ) -> Option<Status> {
        let filter = self.known_filter(envelope)?;
        let message = (self.engine).try_in_place(filter, into, blocks && !self.crowded)?;
        Some(message.into())
    }

    #[inline(always)]
    unsafe fn post_at_once(&mut self, receive: &mut Transfer) -> Outcome {
        if let Some(filter) = self.plain_filter(receive) {
            // SAFETY: the caller's promise.
            let memory = unsafe { Memory::from_raw(receive.start, receive.len) };
            match (self.engine).try_post(filter, memory, Token::of(receive).0) {
                Ok(()) => {
                    receive.stage = Stage::Posted;
                    return Outcome::Pending;
                }
                // Raw memory has nothing to drop.
                Err(memory) => std::mem::forget(memory),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.receive_unusual(receive) }
    }

    #[inline(never)]
    unsafe fn take_or_post(&mut self, receive: &mut Transfer) -> Outcome {
        if let Some(filter) = self.plain_filter(receive) {
            // SAFETY: the caller's promise.
            let mut raw =
                ManuallyDrop::new(unsafe { Memory::from_raw(receive.start, receive.len) });
            if let Some(message) = self.engine.try_receive(filter, &mut raw) {
                (receive.status, receive.stage) = (message.into(), Stage::Over);
                if receive.flags & BLOCKING != 0 {
                    self.engine.push();
                }
                return Outcome::Ended;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_at_once(receive) }
    }

    #[inline(never)]
    unsafe fn receive_unusual(&mut self, receive: &mut Transfer) -> Outcome {
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::from_raw(receive.start, receive.len) };
        let operation = match (receive.flags & CLAIMED != 0, receive.stage) {
            (true, Stage::Claimed(claim)) => Operation::receive_claimed(claim, memory),
            _ => {
                let filter = match self.filter(receive) {
                    Ok(filter) => filter,
                    Err(error) => return self.fail(receive, receive.rank, error),
                };
                if self.routes.has_losses()
                    && self.engine.probe(filter).is_err()
                    && self.fails_for_any_source(receive)
                {
                    return Outcome::Ended;
                }
                Operation::receive(filter.from, filter.tag, memory).ignore(filter.ignore)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.submit(receive, operation) }
    }

    /// The filter, if it is known and there is no cursor or claim.
    #[inline(always)]
    fn plain_filter(&self, receive: &Transfer) -> Option<Filter> {
        let plain = receive.cursor.is_none() & (receive.flags & CLAIMED == 0);
        if plain {
            self.known_filter(receive.envelope())
        } else {
            None
        }
    }

    /// The filter, if it needs no lookup and no rank is down.
    #[inline(always)]
    fn known_filter(&self, Envelope { comm, rank, tag }: Envelope) -> Option<Filter> {
        if rank == ANY {
            let context = self.routes.context(comm).ok();
            return Some(
                context
                    .filter(|_| !self.routes.has_losses())?
                    .filter(None, tag),
            );
        }
        let (peer, context) = self.routes.known(comm, rank)?;
        Some(context.filter(Some(peer), tag))
    }

    #[inline(always)]
    fn filter(&mut self, receive: &Transfer) -> Result<Filter, Error> {
        if receive.rank == ANY {
            return Ok(self.routes.context(receive.comm)?.filter(None, receive.tag));
        }
        let (peer, context) = (self.routes).to(&mut self.engine, receive.comm, receive.rank)?;
        Ok(context.filter(Some(peer), receive.tag))
    }

    #[inline(never)]
    unsafe fn submit(&mut self, transfer: &mut Transfer, mut operation: Operation) -> Outcome {
        if let Some(cursor) = transfer.cursor {
            // SAFETY: the caller's promise.
            let packer = unsafe { self.routes.host().packer(cursor) };
            operation = operation.packed(transfer.len, packer);
        }
        let receives = operation.kind() == Kind::Receive;
        match self.engine.submit(operation.context(Token::of(transfer).0)) {
            Ok(id) => {
                transfer.stage = Stage::Submitted(id);
                Outcome::Pending
            }
            Err(rejected) if receives => self.miss(transfer, rejected.error),
            Err(rejected) => self.fail_send(transfer, rejected.error),
        }
    }

    /// Looks for a message, and with [`CLAIMED`] takes it for the transfer. It is pending if there is
    /// none, though nothing is posted.
    #[inline(always)]
    pub fn probe(&mut self, probe: &mut Transfer) -> Outcome {
        if let Some(filter) = self.plain_filter(probe)
            && self.engine.has_unexpected()
            && let Ok(message) = self.engine.probe(filter)
        {
            probe.status = message.into();
            self.engine.push();
            return Outcome::Ended;
        }
        self.probe_in_full(probe)
    }

    #[inline(never)]
    fn probe_in_full(&mut self, probe: &mut Transfer) -> Outcome {
        let found = self
            .filter(probe)
            .and_then(|filter| match probe.flags & CLAIMED {
                0 => self.engine.probe(filter),
                _ => self.engine.claim(filter).map(|(message, claim)| {
                    probe.stage = Stage::Claimed(claim);
                    message
                }),
            });
        match found {
            Ok(message) => {
                probe.status = message.into();
                self.engine.push();
                Outcome::Ended
            }
            Err(Error::NoMessage) if self.fails_for_any_source(probe) => Outcome::Ended,
            Err(Error::NoMessage) => Outcome::Pending,
            Err(error) => self.miss(probe, error),
        }
    }
}
