//! What a class's guard covers: its endpoint, and the operations that have yet to complete.
//!
//! Whatever the engine refuses is a completion too, so Mercury has one way to hear of a dead peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use spinwire::{
    Address, Attended, Cause, Completion, Embedder, Error, Event, Filter, Memory, OpId, Operation,
    Peer, Tag, Transport,
};

use crate::abi::{Kind, Status};
use crate::addresses::{Addr, Addresses};
use crate::contexts::Contexts;
use crate::libna::Libna;
use crate::memory::Span;
use crate::op::{Op, Outcome, Posted};
use crate::status::Result;
use crate::tag;

/// How long callers keep polling after the last work. It covers a round trip on a fast network.
const SPIN: Duration = Duration::from_micros(50);
/// How many sends of a burst share a push over shared memory.
const SENDS_PER_PUSH: u32 = 8;
/// The context of an operation that NA does not know of.
const OWN: u64 = u64::MAX;

struct Pending {
    posted: Posted,
    /// A receive in the reserve has none.
    id: Option<OpId>,
    /// What it takes to post a receive again.
    receive: Option<(Filter, Span)>,
    /// Keeps a peer that has no link from being freed.
    addr: Option<Arc<Addr>>,
    is_cancelled: bool,
}

pub struct Traffic {
    pub attended: Attended,
    pub contexts: Contexts,
    addresses: Addresses,
    /// An operation's context in the engine is its key here.
    pending: Slab<Pending>,
    /// When a caller first wanted to sleep, if there has been no work since.
    idle_since: Option<Instant>,
    /// How many sends there have been since the last turn or push.
    sends: u32,
}

impl Embedder for Traffic {
    fn attended(&mut self) -> &mut Attended {
        &mut self.attended
    }

    fn progressed(&mut self) {
        self.reap();
    }
}

/// Starting and stopping operations.
impl Traffic {
    pub fn new(attended: Attended, libna: Libna) -> Traffic {
        Traffic {
            attended,
            contexts: Contexts::new(libna),
            addresses: Addresses::default(),
            pending: Slab::new(),
            idle_since: None,
            sends: 0,
        }
    }

    pub fn look_up(&mut self, address: Address) -> Result<Arc<Addr>> {
        self.addresses.tidy(&mut self.attended);
        let addr = self.addresses.of(self.attended.as_mut().peer(&address)?);
        addr.learn(address);
        Ok(addr)
    }

    #[inline]
    pub fn send(&mut self, posted: Posted, to: &Arc<Addr>, tag: Tag, message: Span) {
        if posted.kind() == Kind::SendUnexpected && to.needs_introduction() {
            self.introduce(to.peer);
        }
        if (self.attended.try_send(to.peer, tag, None, message.bytes())).is_some() {
            self.idle_since = None;
            self.overlap(to.peer);
            self.contexts.complete(posted, Status::Success.into());
        } else {
            self.start(posted, to, Operation::send(to.peer, tag, message.memory()));
        }
    }

    /// Lets a peer on this host start on a burst while the rest is being made. Mercury takes far longer
    /// over a call than that push does, which is not so if it needs a system call.
    #[inline]
    fn overlap(&mut self, peer: Peer) {
        self.sends += 1;
        if self.sends >= SENDS_PER_PUSH {
            self.sends = 0;
            if self.attended.transport_to(peer) == Some(Transport::Shm) {
                self.attended.push();
            }
        }
    }

    /// A link tells the peer who called, but a service also passes its callers' addresses on.
    #[cold]
    fn introduce(&mut self, peer: Peer) {
        let address = self.attended.address().to_bytes();
        let sent = (self.attended.domain().pool().copy_of(&address)).and_then(|copy| {
            let send = Operation::send(peer, tag::INTRODUCTION, copy);
            Ok(self.attended.submit(send.silent().context(OWN))?)
        });
        if sent.is_err() {
            self.addresses.note_loss(peer);
        }
    }

    #[inline(never)]
    pub fn start(&mut self, posted: Posted, to: &Arc<Addr>, operation: Operation) {
        let key = self.admit(posted, Some(to), None);
        self.submit(key, operation);
    }

    #[inline]
    pub fn receive(
        &mut self,
        posted: Posted,
        from: Option<&Arc<Addr>>,
        filter: Filter,
        into: Span,
    ) {
        let context = posted.context;
        let key = self.admit(posted, from, Some((filter, into)));
        match from {
            Some(_) => self.submit_receive(key),
            None => self.contexts.reserve(context).hold(key),
        }
    }

    #[inline(always)]
    fn admit(
        &mut self,
        mut posted: Posted,
        addr: Option<&Arc<Addr>>,
        receive: Option<(Filter, Span)>,
    ) -> usize {
        // A thread that polls sees the answer sooner than one that the progress thread must wake.
        self.idle_since = None;
        self.contexts.wake(posted.context);
        posted.set_key(self.pending.vacant_key());
        self.pending.insert(Pending {
            posted,
            id: None,
            receive,
            addr: addr.cloned(),
            is_cancelled: false,
        })
    }

    fn submit_receive(&mut self, key: usize) {
        if let Some((filter, into)) = self.pending[key].receive {
            let receive = Operation::receive(filter.from, filter.tag, into.memory());
            self.submit(key, receive.ignore(filter.ignore));
        }
    }

    #[inline(always)]
    fn submit(&mut self, key: usize, operation: Operation) {
        match self.attended.submit(operation.context(key as u64)) {
            Ok(id) => self.pending[key].id = Some(id),
            Err(rejected) => self.fail(key, rejected.error),
        }
    }

    /// Mercury also cancels ids that have finished or were never posted, which does nothing.
    pub fn cancel(&mut self, op: *mut Op, key: usize) {
        let Some(pending) = self.pending.get_mut(key).filter(|it| it.posted.has_id(op)) else {
            return;
        };
        pending.is_cancelled = true;
        self.idle_since = None;
        self.contexts.wake(pending.posted.context);
        if let Some(id) = pending.id {
            self.attended.as_mut().cancel(id);
        } else if self.contexts.reserve(pending.posted.context).withdraw(key) {
            let posted = self.pending.remove(key).posted;
            self.contexts.complete(posted, Status::Canceled.into());
        }
    }

    pub fn destroy_context(&mut self, context: usize) -> Result {
        if (self.pending.iter()).any(|(_, it)| it.posted.context == context) {
            return Err(Status::Busy);
        }
        self.contexts.destroy(context);
        Ok(())
    }
}

/// Progress.
impl Traffic {
    /// Returns how many completions the context has gained since its last poll.
    #[inline]
    pub fn poll(&mut self, context: usize) -> u32 {
        self.turn();
        self.contexts.take_news(context)
    }

    #[inline]
    pub fn turn(&mut self) -> bool {
        self.sends = 0;
        self.attended.push();
        while let Some(key) = self.contexts.offer(false) {
            self.submit_receive(key);
        }
        let moved = self.attended.poll();
        if moved {
            self.idle_since = None;
        }
        self.reap();
        moved
    }

    /// Whether the caller may sleep on the context's descriptor, once it has handed over.
    pub fn prepare_to_sleep(&mut self, context: usize) -> bool {
        self.idle_since.get_or_insert_with(Instant::now).elapsed() >= SPIN
            && !self.turn()
            && self.contexts.put_to_sleep(context)
    }

    #[inline]
    fn reap(&mut self) {
        loop {
            while let Some(done) = self.attended.next_completion() {
                self.complete(&done);
            }
            // Only now, when every receive that has to be posted again has had its chance.
            if !(self.attended.has_unexpected() && (self.clear_stray() || self.call_up_reserve())) {
                break;
            }
        }
        while let Some(event) = self.attended.next_event() {
            self.hear(event);
        }
        self.addresses.tidy(&mut self.attended);
        if !self.contexts.has_sleepers() {
            self.attended.nobody_waits();
        }
    }

    #[inline]
    fn complete(&mut self, done: &Completion) {
        let key = done.context as usize;
        match done.result {
            _ if done.context == OWN || done.kind == spinwire::Kind::RemotePut => {
                (done.peer.into_iter()).for_each(|peer| self.addresses.note_loss(peer));
            }
            Ok(()) => self.succeed(key, done.peer, done.tag, done.len),
            Err(error) => match self.pending[key].receive {
                Some((filter, _)) if outlives(filter, error) => {
                    if error == Error::Truncated {
                        tracing::error!(
                            "dropped a request of {} bytes: give both ends the same max_unexpected_size",
                            done.message_len
                        );
                    }
                    match self.pending[key].is_cancelled {
                        true => self.end(key, Status::Canceled.into()),
                        false => self.submit_receive(key),
                    }
                }
                _ => self.fail(key, error),
            },
        }
    }

    #[inline]
    fn succeed(&mut self, key: usize, peer: Option<Peer>, tag: Tag, len: usize) {
        let is_unexpected = self.pending[key].posted.kind() == Kind::ReceiveUnexpected;
        let source = peer.filter(|_| is_unexpected);
        let outcome = Outcome {
            status: Status::Success,
            len,
            tag: tag.0 as u32,
            source: source.map(|peer| self.addresses.of(peer)),
        };
        self.end(key, outcome);
    }

    #[cold]
    fn fail(&mut self, key: usize, error: Error) {
        let addr = self.pending[key].addr.as_ref();
        let is_firewalled = addr.is_some_and(|it| it.address().is_ok_and(Address::is_firewalled));
        let status = match error {
            Error::NotConnected if is_firewalled => Status::HostFirewall,
            _ => error.into(),
        };
        self.end(key, status.into());
    }

    #[inline]
    fn end(&mut self, key: usize, outcome: Outcome) {
        let posted = self.pending.remove(key).posted;
        if posted.kind() == Kind::ReceiveUnexpected {
            self.contexts.reserve(posted.context).note_used();
        }
        self.contexts.complete(posted, outcome);
    }

    /// Posts one more receive for the requests that wait. False if there is none.
    fn call_up_reserve(&mut self) -> bool {
        let key = self.contexts.offer(true);
        key.map(|key| self.submit_receive(key)).is_some()
    }

    /// Takes one introduction, or drops one reply to a call that was cancelled. False if there is none.
    fn clear_stray(&mut self) -> bool {
        let introductions = Filter {
            from: None,
            tag: tag::INTRODUCTION,
            ignore: 0,
        };
        let mut bytes = [0; Address::LEN];
        // SAFETY: the array outlives the call, which keeps nothing.
        let mut into = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        if let Some(message) = self.attended.try_receive(introductions, &mut into) {
            if let Ok(address) = Address::from_bytes(&bytes[..message.len]) {
                self.addresses.of(message.peer).learn(address);
            }
            return true;
        }
        if !self.attended.has_room() {
            return false;
        }
        match self.attended.claim(tag::STRAYS) {
            Ok((_, claim)) => {
                let discard = Operation::discard(claim).silent().context(OWN);
                self.attended.submit(discard).is_ok()
            }
            Err(error) => error == Error::MessagesLost,
        }
    }

    #[cold]
    fn hear(&mut self, event: Event) {
        if let Event::PeerDown { peer, .. } | Event::PeerClosed { peer, .. } = event {
            self.addresses.note_loss(peer);
        }
        // The engine reports a link that it has lost. These would otherwise look like a dead peer.
        if let Event::PeerDown {
            cause:
                cause @ (Cause::Denied | Cause::NoTransport | Cause::NotSpinwire | Cause::Version(_)),
            ..
        } = event
        {
            tracing::error!("cannot link to a peer: {cause}");
        }
    }
}

/// Whether a receive stays posted after this error. Mercury never replaces an unexpected receive that
/// fails, so one client's trouble would make a server deaf. And messages are lost with an earlier link,
/// whose own receives have failed already.
fn outlives(filter: Filter, error: Error) -> bool {
    match error {
        Error::MessagesLost => true,
        Error::Cancelled(_) | Error::Closed => false,
        _ => filter.from.is_none(),
    }
}
