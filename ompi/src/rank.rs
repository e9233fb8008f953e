//! One rank's endpoint, and MPI's calls in the engine's terms.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use spinwire::{
    Attended, Completion, Embedder, Error, Event, Fate, Filter, Kind, Level, Memory, MessageId,
    Operation,
};

use crate::host::{Communicator, Host, Name};
use crate::neighbours::Card;
use crate::routes::Routes;
use crate::tag::{self, ANY, Context};
use crate::transfer::{
    BLOCKING, CANCELLED, CLAIMED, SYNCHRONOUS, Stage, Status, TRUNCATED, Token, Transfer, WATCHED,
};

/// Up to this many ranks of a host are linked from the start. Each takes a descriptor.
const MOST_LINKED_AHEAD: usize = 256;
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
    neighbours: Vec<Card>,
    /// The text of each failure. Its number is its place, from 1.
    failures: Vec<String>,
}

impl Embedder for Rank {
    fn attended(&mut self) -> &mut Attended {
        &mut self.engine
    }
}

impl Rank {
    pub fn new(mut engine: Attended, host: Host) -> Rank {
        engine.make_elastic();
        engine.never_redial();
        Rank {
            engine,
            routes: Routes::new(host),
            neighbours: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// Links to the other ranks of this host, so that no message waits for that. Of each pair only one
    /// dials. Returns whether the ranks are more than their CPUs.
    pub fn meet_neighbours(&mut self, own: Name, names: &[Name]) -> bool {
        let mut dialled = Vec::new();
        for &name in names.iter().filter(|&&name| name != own) {
            let Some(card) = self.routes.host().card(name) else {
                continue;
            };
            self.neighbours.push(card);
            if let Ok(peer) = self.routes.meet(&mut self.engine, name, &card)
                && name.job == own.job
                && own < name
                && names.len() <= MOST_LINKED_AHEAD
                && self.engine.as_mut().connect(peer).is_ok()
            {
                dialled.push(peer);
            }
        }
        let crowded = Card::own(self.engine.address()).is_crowded_by(&self.neighbours);
        self.engine.set_crowded(crowded);
        while let Some(&peer) = dialled.last() {
            let linked = (self.engine.peer_stats(peer)).is_ok_and(|it| it.transport.is_some());
            // It is refused once the dial has failed.
            if linked || self.engine.as_mut().connect(peer).is_err() {
                dialled.pop();
            } else if !self.engine.poll() {
                self.engine.as_mut().sleep(None);
            }
        }
        crowded
    }

    pub fn add_communicator(
        &mut self,
        comm: u16,
        context: Context,
        which: Communicator,
        size: i32,
    ) -> bool {
        self.routes.add(comm, context, which, size)
    }

    /// Drops the messages that nobody received, which the next to get its index must not see.
    pub fn remove_communicator(&mut self, comm: u16) {
        let Some(context) = self.routes.remove(comm) else {
            return;
        };
        while let Ok((_, claim)) = self.engine.claim(context.everything()) {
            let _ = self.engine.submit(Operation::discard(claim).silent());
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
            Err(error) => return self.fail(send, send.rank, error),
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
        let plain = receive.cursor.is_none() && receive.flags & CLAIMED == 0;
        let Some(filter) = self.known_filter(receive).filter(|_| plain) else {
            // SAFETY: the caller's promise.
            return unsafe { self.receive_unusual(receive) };
        };
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::from_raw(receive.start, receive.len) };
        match (self.engine).try_post(filter, memory, Token::of(receive).0) {
            Ok(id) => {
                receive.stage = Stage::Submitted(id);
                Outcome::Pending
            }
            // SAFETY: the caller's promise.
            Err(_) => unsafe { self.receive_arrived(receive, filter) },
        }
    }

    #[inline(never)]
    unsafe fn receive_arrived(&mut self, receive: &mut Transfer, filter: Filter) -> Outcome {
        // SAFETY: the caller's promise.
        let mut memory = unsafe { Memory::from_raw(receive.start, receive.len) };
        let Some(message) = self.engine.try_receive(filter, &mut memory) else {
            // SAFETY: the caller's promise.
            return unsafe { self.receive_unusual(receive) };
        };
        (receive.status, receive.stage) = (message.into(), Stage::Over);
        if receive.flags & BLOCKING != 0 {
            self.engine.push();
        }
        Outcome::Ended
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

    /// The filter, if it needs no lookup and no rank is down.
    #[inline(always)]
    fn known_filter(&self, receive: &Transfer) -> Option<Filter> {
        if receive.rank == ANY {
            let context = self.routes.context(receive.comm).ok();
            return Some(
                context
                    .filter(|_| !self.routes.has_losses())?
                    .filter(None, receive.tag),
            );
        }
        let (peer, context) = self.routes.known(receive.comm, receive.rank)?;
        Some(context.filter(Some(peer), receive.tag))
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
            Err(rejected) => self.fail(transfer, transfer.rank, rejected.error),
        }
    }

    /// Looks for a message, and with [`CLAIMED`] takes it for the transfer. It is pending if there is
    /// none, though nothing is posted.
    #[inline(always)]
    pub fn probe(&mut self, probe: &mut Transfer) -> Outcome {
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

    /// No message will come for a receive or a probe.
    #[cold]
    fn miss(&mut self, receive: &mut Transfer, error: Error) -> Outcome {
        if error == Error::PeerClosed && receive.flags & BLOCKING == 0 {
            receive.stage = Stage::Orphaned;
            return Outcome::Pending;
        }
        self.fail(receive, receive.rank, error)
    }

    /// What a receive from any source waits for may have been lost with a rank, so it fails.
    #[inline(always)]
    fn fails_for_any_source(&mut self, receive: &mut Transfer) -> bool {
        let lost = (self.routes.has_losses() && receive.rank == ANY)
            .then(|| self.routes.lost_in(&mut self.engine, receive.comm));
        (lost.flatten())
            .map(|(rank, cause)| self.fail(receive, rank, Error::PeerDown(cause)))
            .is_some()
    }

    #[cold]
    fn fail(&mut self, transfer: &mut Transfer, rank: i32, error: Error) -> Outcome {
        let who = match self.routes.name_of(transfer.comm, rank) {
            Some(name) if name.rank != rank as u32 => {
                format!("rank {rank} (rank {} of its job)", name.rank)
            }
            _ => format!("rank {rank}"),
        };
        let text = match error {
            Error::PeerDown(cause) => format!("{who} is down: {cause}"),
            Error::PeerClosed => format!("{who} has finalized MPI"),
            error => format!("a message to or from {who} failed: {error}"),
        };
        let place = self.failures.iter().position(|known| *known == text);
        let place = place.unwrap_or_else(|| {
            self.failures.push(text);
            self.failures.len() - 1
        });
        transfer.stage = Stage::Over;
        transfer.status = Status {
            len: 0,
            source: rank,
            tag: transfer.tag,
            failure: place as c_int + 1,
        };
        Outcome::Ended
    }

    pub fn failure(&self, number: c_int) -> &str {
        let place = usize::try_from(number - 1).ok();
        place
            .and_then(|it| self.failures.get(it))
            .map_or("", |it| it)
    }

    /// Cancels a receive that has not matched. It is pending unless only this call can end it.
    pub fn cancel_receive(&mut self, receive: &mut Transfer) -> Outcome {
        match receive.stage {
            Stage::Submitted(id) => _ = self.engine.as_mut().cancel_unstarted(id),
            Stage::Orphaned => {
                (receive.stage, receive.status.failure) = (Stage::Over, CANCELLED);
                return Outcome::Ended;
            }
            Stage::Over | Stage::Claimed(_) => {}
        }
        Outcome::Pending
    }

    /// Cancels a send that has not matched. It is pending if that takes a recall.
    pub fn cancel_send(&mut self, send: &mut Transfer) -> Outcome {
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

    /// Polls, and lists what has ended. Returns how many, and whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self, looks: u32, ended: &mut [MaybeUninit<Token>]) -> (usize, bool) {
        let moved = self.engine.skip_poll() || self.engine.spin(looks);
        let mut count = 0;
        while let Some(place) = ended.get_mut(count)
            && let Some(done) = self.engine.next_completion()
        {
            let token = Token(done.context);
            // SAFETY: every operation that is reported has a transfer's token. A discard cannot fail.
            let transfer = unsafe { token.transfer() };
            if self.settle(transfer, &done) == Outcome::Ended && transfer.flags & WATCHED == 0 {
                place.write(token);
                count += 1;
            }
        }
        if let Some(event) = self.engine.next_event() {
            self.heed(event);
        }
        (count, moved)
    }

    #[inline(always)]
    fn settle(&mut self, transfer: &mut Transfer, done: &Completion) -> Outcome {
        match (done.kind, done.result) {
            (Kind::Receive, Ok(()) | Err(Error::Truncated)) => {
                let (source, tag) = tag::read(done.tag, done.data);
                transfer.status = Status {
                    len: done.len,
                    source,
                    tag,
                    failure: if done.result.is_ok() { 0 } else { TRUNCATED },
                };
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
            Err(error) => return self.fail(transfer, transfer.rank, error),
        }
        Outcome::Ended
    }

    #[cold]
    fn heed(&mut self, event: Event) {
        let Event::PeerDown { peer, cause, .. } = event else {
            return;
        };
        self.routes.note_loss(peer, cause);
        for (id, context) in Vec::from_iter(self.engine.posted_receives()) {
            // SAFETY: a posted receive has a transfer's token.
            let receive = unsafe { Token(context).transfer() };
            if self.fails_for_any_source(receive) {
                receive.stage = Stage::Submitted(id);
                self.engine.as_mut().cancel_unstarted(id);
            }
        }
        let who = self.routes.name_of_peer(peer);
        let who = who.map_or("a rank".into(), |name| format!("rank {}", name.rank));
        crate::say(&format!("{who} is down: {cause}"));
    }

    pub fn close(&mut self) {
        if let Err(error) = self.engine.as_mut().close(Instant::now() + FOREVER) {
            tracing::info!("closed without every rank's goodbye: {error}");
        }
    }
}
