//! What a client and a server have in common: an endpoint that their waiting tasks poll.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;

use super::waits::{Outcome, Ticket, Waits};
use crate::{
    Address, Attended, Completion, Config, Domain, Embedder, Endpoint, Error, Filter, Guarded,
    Memory, OpenError, Operation, Peer, Probed, Tag,
};

/// How long a task polls with nothing moving before it sleeps. It covers a burst's round trip.
const SPIN: Duration = Duration::from_micros(200);
const LOOKS_PER_POLL: u32 = 4;

/// An operation's context is a ticket, or one of these. A watch's has its peer's index added.
const WATCH: u64 = 1 << 63;
pub const UNHEEDED: u64 = u64::MAX;

/// A client's or a server's part in a turn.
pub trait Role: Sized + Send + 'static {
    /// What it keeps with each wait.
    type Detail: Send;

    /// Takes the messages that have arrived.
    fn take_messages(&mut self, core: &mut Core<Self>);
    fn complete(&mut self, core: &mut Core<Self>, done: Completion);
    /// A peer that was watched has lost its link, or could not be given one.
    fn lose(&mut self, core: &mut Core<Self>, peer: Peer, error: Error);
    /// The task of an unfinished wait has dropped its future.
    fn give_up(&mut self, core: &mut Core<Self>, ticket: Ticket);
}

pub struct Core<R: Role> {
    pub attended: Attended,
    pub waits: Waits<R::Detail>,
    watched: HashMap<usize, Peer>,
    /// When the driver first found nothing, if it has found nothing since.
    idle_since: Option<Instant>,
}

/// Turns single copies off by default. A peer that is stopped in one would hold up a pull past its
/// deadline, or a deregistration.
pub fn cancellable(config: Config) -> Config {
    config.or(Config::default().single_copy(false))
}

/// A receive that no message meets. It ends only at a deadline, or with its peer's link.
pub fn sentinel(from: Option<Peer>) -> Operation {
    Operation::receive(from, Tag(u64::MAX), Memory::empty()).untagged()
}

impl<R: Role> Core<R> {
    pub fn is_watched(&self, peer: Peer) -> bool {
        self.watched.get(&peer.index()) == Some(&peer)
    }

    /// Has [`Role::lose`] called when the link to `peer` ends. An event would not tell of a reset.
    pub fn watch(&mut self, peer: Peer) -> Result<(), Error> {
        let watch = sentinel(Some(peer)).context(WATCH | peer.index() as u64);
        self.attended.submit(watch)?;
        self.watched.insert(peer.index(), peer);
        Ok(())
    }

    /// The oldest message, if there is a slot to take it with. A loss is passed over, since the end of
    /// its link has been reported.
    pub fn probe(&mut self, filter: Filter) -> Option<Probed> {
        while self.attended.has_unexpected() && self.attended.has_room() {
            match self.attended.probe(filter) {
                Err(Error::MessagesLost) => {}
                found => return found.ok(),
            }
        }
        None
    }

    /// Takes the message that was just probed. If it is not all here, the wait gets a completion.
    pub fn take(&mut self, message: Probed, ticket: Ticket) -> Result<Option<Bytes>, Error> {
        let mut bytes = vec![0; message.len];
        // SAFETY: the vector outlives the call, which keeps nothing.
        let mut into = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        if self
            .attended
            .try_receive(only(message), &mut into)
            .is_some()
        {
            return Ok(Some(bytes.into()));
        }
        let (_, claim) = self.attended.claim(only(message))?;
        self.submit(ticket, Operation::receive_claimed(claim, bytes))?;
        Ok(None)
    }

    /// Drops the message that was just probed.
    pub fn discard(&mut self, message: Probed) {
        if let Ok((_, claim)) = self.attended.claim(only(message)) {
            let discard = Operation::discard(claim).silent().context(UNHEEDED);
            drop(self.attended.submit(discard));
        }
    }

    pub fn submit(&mut self, ticket: Ticket, operation: Operation) -> Result<(), Error> {
        let op = self.attended.submit(operation.context(ticket.0))?;
        if let Some(wait) = self.waits.unfinished(ticket) {
            wait.op = Some(op);
        }
        Ok(())
    }

    /// Cancels what was submitted for an unfinished wait.
    pub fn stop(&mut self, ticket: Ticket) {
        if let Some(op) = self.waits.unfinished(ticket).and_then(|it| it.op) {
            self.attended.as_mut().cancel(op);
        }
    }
}

fn only(message: Probed) -> Filter {
    Filter {
        from: Some(message.peer),
        tag: message.tag,
        ignore: 0,
    }
}

pub struct State<R: Role> {
    pub core: Core<R>,
    pub role: R,
}

impl<R: Role> State<R> {
    /// Messages come first, so that a reply is not failed by the goodbye behind it.
    pub fn reap(&mut self) {
        let State { core, role } = self;
        loop {
            role.take_messages(core);
            if !core.attended.has_completion() {
                break;
            }
            while let Some(done) = core.attended.next_completion() {
                let index = (done.context ^ WATCH) as usize;
                match (core.watched.remove(&index), done.result) {
                    (None, _) => role.complete(core, done),
                    (Some(peer), Ok(()) | Err(Error::MessagesLost)) => {
                        if let Err(error) = core.watch(peer) {
                            role.lose(core, peer, error);
                        }
                    }
                    (Some(peer), Err(error)) => role.lose(core, peer, error),
                }
            }
        }
        while core.attended.next_event().is_some() {}
    }

    /// Polls if that is this wait's duty. Returns whether the progress thread must take it over.
    fn drive(&mut self, ticket: Ticket, context: &mut Context<'_>) -> bool {
        let core = &mut self.core;
        match core.waits.driver() {
            // It lets the other tasks run first, so that all their sends leave together.
            None => {
                core.waits.set_driver(Some(ticket));
                core.idle_since = None;
            }
            Some(driver) if driver == ticket => {
                if core.attended.spin(LOOKS_PER_POLL) {
                    core.idle_since = None;
                } else if core.idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                    core.waits.set_driver(None);
                    core.waits.sleep(ticket, context.waker());
                    self.reap();
                    return true;
                }
                self.reap();
            }
            Some(_) => {
                core.waits.sleep(ticket, context.waker());
                return false;
            }
        }
        if self.core.waits.unfinished(ticket).is_some() {
            context.waker().wake_by_ref();
        }
        false
    }
}

impl<R: Role> Embedder for State<R> {
    fn attended(&mut self) -> &mut Attended {
        &mut self.core.attended
    }

    fn progressed(&mut self) {
        // If there is a driver, its task has stopped polling it.
        self.core.waits.set_driver(None);
        self.reap();
    }
}

pub struct Hub<R: Role> {
    pub state: Guarded<State<R>>,
    pub address: Address,
    pub domain: Domain,
}

impl<R: Role> Hub<R> {
    pub fn new(endpoint: Endpoint, role: R) -> Result<Arc<Hub<R>>, OpenError> {
        let (address, domain) = (endpoint.address().clone(), endpoint.domain().clone());
        let state = Guarded::new(endpoint, |attended| State {
            core: Core {
                attended,
                waits: Waits::new(),
                watched: HashMap::default(),
                idle_since: None,
            },
            role,
        })?;
        // This is never undone, since a task may set the driver's future aside without a word.
        state.hand_over();
        Ok(Arc::new(Hub {
            state,
            address,
            domain,
        }))
    }

    /// Once the wait has finished, gives what `conclude` makes of it.
    pub fn poll<T>(
        &self,
        ticket: Ticket,
        context: &mut Context<'_>,
        conclude: impl FnOnce(&mut Waits<R::Detail>) -> T,
    ) -> Poll<T> {
        let mut state = self.state.lock();
        let hands_over =
            state.core.waits.unfinished(ticket).is_some() && state.drive(ticket, context);
        let polled = match state.core.waits.unfinished(ticket) {
            Some(_) => Poll::Pending,
            None => Poll::Ready(conclude(&mut state.core.waits)),
        };
        drop(state);
        if hands_over {
            self.state.hand_over();
        }
        polled
    }
}

/// The future of an open wait, which it closes.
pub struct Waiting<R: Role> {
    pub hub: Arc<Hub<R>>,
    pub ticket: Option<Ticket>,
}

impl<R: Role> Future for Waiting<R> {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        let ticket = self.ticket.expect("a finished call was polled again");
        let closed = self.hub.poll(ticket, context, |waits| waits.close(ticket));
        closed.map(|outcome| {
            self.ticket = None;
            outcome.expect("it has finished")
        })
    }
}

impl<R: Role> Drop for Waiting<R> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let State { core, role } = &mut *self.hub.state.lock();
            if core.waits.unfinished(ticket).is_some() {
                role.give_up(core, ticket);
            }
            core.waits.close(ticket);
        }
    }
}
