//! One rank's endpoint, and MPI's calls in the engine's terms.

mod cancel;
mod failures;
mod groups;
mod meeting;
mod windows;

use std::collections::HashMap;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire::{
    Attended, Completion, Embedder, Error, Fate, Filter, Kind, Level, Memory, MessageId, Operation,
    Peer,
};

use crate::front::Mpi;
use crate::host::{Communicator, Host};
use crate::neighbours::Card;
use crate::routes::Routes;
use crate::tag::{self, ANY, Context};
use crate::transfer::{
    BLOCKING, CANCELLED, CLAIMED, Envelope, SYNCHRONOUS, Stage, Status, TRUNCATED, Token, Transfer,
    WATCHED,
};

/// Closing waits for every peer that lives.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// `spinwire_outcome_t`: whether a poll will report the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Outcome {
    Ended,
    Pending,
}

pub struct Rank {
    pub engine: Attended,
    routes: Routes,
    front: Arc<Mpi>,
    card: Card,
    neighbours: Vec<(Peer, Card)>,
    crowded: bool,
    groups_made: HashMap<u64, u64>,
    /// The text of each failure. Its number is its place, from 1.
    failures: Vec<String>,
}

impl Embedder for Rank {
    fn attended(&mut self) -> &mut Attended {
        &mut self.engine
    }
}

impl Rank {
    pub fn new(mut engine: Attended, host: Host, card: Card) -> Rank {
        // Messages on a new link would follow a gap, and the error for a lost one names the rank.
        engine.as_mut().set_policy(|policy| {
            (policy.elastic, policy.redials, policy.logs_losses) = (true, false, false);
        });
        let front = Arc::new(Mpi::new(host));
        engine.as_mut().set_front(front.clone());
        Rank {
            engine,
            front,
            routes: Routes::new(host),
            card,
            neighbours: Vec::new(),
            crowded: false,
            groups_made: HashMap::new(),
            failures: Vec::new(),
        }
    }

    pub fn add_communicator(
        &mut self,
        comm: u16,
        context: Context,
        which: Communicator,
        own_rank: u32,
        size: i32,
    ) -> bool {
        let is_added = self.routes.add(comm, context, which, size);
        if is_added {
            (self.front).add(comm, which, context.id(), own_rank, size as u32);
        }
        is_added
    }

    /// Drops the messages that nobody received, which the next to get its index must not see.
    pub fn remove_communicator(&mut self, comm: u16) {
        self.front.remove(comm);
        if let Some(context) = self.routes.remove(comm) {
            self.engine.as_mut().drop_unmatched(context.everything());
        }
    }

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

    pub fn close(&mut self) {
        // From here on, Open MPI frees communicators without telling.
        self.front.clear();
        if let Err(error) = self.engine.as_mut().close(Instant::now() + FOREVER) {
            tracing::info!("closed without every rank's goodbye: {error}");
        }
    }
}
