//! Application threads' way to a pinned poller.
//!
//! All ports of a poller push requests into its one multi-producer ring, through its `gate`. The
//! poller's `service` submits them, and notes each in its `ledger`. A completion goes by `mail` to the
//! port's own ring, or to a `future`. What the endpoint has no room for is `parked`, in order.
//! Messages in completions that go `unseen` return to the endpoint.

mod events;
mod future;
mod gate;
mod ledger;
mod mail;
mod parked;
mod service;
mod set;
mod unseen;

use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use atomic_waker::AtomicWaker;
use crossbeam_utils::sync::Parker;
use spinwire_rings::{Consumer, spsc};

use events::{Events, Listeners};
pub use future::Pending;
use future::Replies;
pub(super) use gate::Gate;
use gate::{Request, Sender, Ticket};
use mail::Mailbox;
pub(super) use service::Service;

use super::blocking::waker_of;
use crate::{
    Address, Completion, Counter, CounterId, Error, Event, Idle, Idler, Kind, OpId, Operation,
    Peer, PeerStats, Pool, Rejected, Stats,
};

const COMPLETION_SLOTS: usize = 1024;
const EVENT_SLOTS: usize = 64;

/// Submits operations to one poller of an [`Engine`](crate::Engine), and reaps their completions,
/// with no lock or allocation for each.
///
/// The ports of one poller share its endpoint: its address, its peers and its incoming messages.
/// Each gets its own operations' completions and every event. The oldest open port also gets the
/// [`Kind::RemotePut`] completions.
///
/// Dropping a port cancels its receives, and lets its other operations run to their end. Messages
/// that it has not reaped go back to their places, for other ports to receive.
///
/// ```
/// use spinwire::{Config, Engine, Operation, Tag};
/// use std::time::Duration;
///
/// let engine = Engine::start(Config::default())?;
/// let mut port = engine.port(0);
/// let myself = port.peer(port.address())?;
/// port.submit(Operation::send(myself, Tag(1), port.pool().copy_of(b"hello")?).silent())?;
/// port.submit(Operation::receive(myself, Tag(1), port.pool().take(64)?))?;
/// assert!(port.wait(Duration::from_secs(60)));
/// assert_eq!(port.next_completion().unwrap().bytes(), b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Port {
    id: u64,
    sender: Sender,
    shared: Arc<Shared>,
    completions: Consumer<Completion>,
    events: Mutex<Events>,
    next_number: AtomicU64,
    /// Operations submitted, less those reaped and those known to have ended silently.
    outstanding: usize,
    /// Never locked: it is reached through `&mut self`, and the mutex only makes a port `Sync`.
    parker: Mutex<Parker>,
    unparker: Waker,
}

/// What a port shares with its poller and its futures.
#[derive(Default)]
struct Shared {
    /// Woken when the port's rings gain something.
    waker: AtomicWaker,
    /// The tasks that wait for an event.
    listeners: Listeners,
    /// Silent successes that the port has yet to take off its count.
    ended_silently: AtomicU64,
    replies: Replies,
}

impl Port {
    pub(super) fn open(gate: Arc<Gate>) -> Port {
        let (completion_side, completions) = spsc::ring(COMPLETION_SLOTS);
        let (event_side, events) = spsc::ring(EVENT_SLOTS);
        let (id, shared, parker) = (gate.new_port_id(), Arc::<Shared>::default(), Parker::new());
        let mut sender = Sender::new(gate);
        let mailbox = Mailbox::new(id, shared.clone(), completion_side, event_side);
        sender.send(Request::Attach(Box::new(mailbox)));
        Port {
            id,
            sender,
            shared,
            completions,
            events: Mutex::new(Events::new(events)),
            // Its brand, with room to count up from.
            next_number: AtomicU64::new(RandomState::new().hash_one(id) >> 1),
            outstanding: 0,
            unparker: waker_of(&parker),
            parker: Mutex::new(parker),
        }
    }

    /// Hands an operation to the poller, and returns the id that its completion will have.
    ///
    /// It is refused only with [`Error::QueueFull`], when `queue_depth` of this port's operations
    /// are unreaped, or with [`Error::Closed`]. Whatever else the endpoint would refuse at once
    /// comes as a completion. Operations that must wait for room keep their order.
    #[inline]
    pub fn submit(&mut self, mut operation: Operation) -> Result<OpId, Rejected> {
        let gate = self.sender.gate();
        if self.outstanding >= gate.depth {
            let ended = self.shared.ended_silently.swap(0, Ordering::Relaxed);
            self.outstanding = self.outstanding.saturating_sub(ended as usize);
        }
        if self.outstanding >= gate.depth || gate.is_closed() {
            let error = if gate.is_closed() {
                Error::Closed
            } else {
                Error::QueueFull
            };
            return Err(Rejected { error, operation });
        }
        gate.copy_if_injected(&mut operation);
        let next = self.next_number.get_mut();
        let ticket = Ticket {
            port: self.id,
            number: std::mem::replace(next, *next + 1),
        };
        self.outstanding += 1;
        self.sender.send(Request::Submit {
            operation,
            ticket,
            reply: None,
        });
        Ok(OpId(ticket.number))
    }

    /// Hands an operation to the poller at once, and returns a future of its completion.
    ///
    /// It works on any executor, and a port in an `Arc` serves many tasks. Dropping the future
    /// cancels the operation. The future gets a completion even if the operation is silent.
    pub fn start(&self, mut operation: Operation) -> Pending {
        self.sender.gate().copy_if_injected(&mut operation);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let ticket = Ticket {
            port: self.id,
            number,
        };
        Pending::start(operation, ticket, self.sender.clone(), self.shared.clone())
    }

    /// As [`start`](Self::start), but the future gives a failure as an error, for use with `?`.
    pub fn run(
        &self,
        operation: Operation,
    ) -> impl Future<Output = Result<Completion, Error>> + use<> {
        let pending = self.start(operation);
        async { pending.await.into_result() }
    }

    /// Asks for an operation of this port to be stopped. Its completion says how far it came.
    pub fn cancel(&mut self, op: OpId) {
        self.sender.send(Request::Cancel(Ticket {
            port: self.id,
            number: op.0,
        }));
    }

    /// The oldest completion, if there is one.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        let done = self.completions.pop()?;
        self.own_events().remind();
        let ended = usize::from(!matches!(done.kind, Kind::Piece | Kind::RemotePut));
        // The buffer of a dropped future was never counted.
        self.outstanding = self.outstanding.saturating_sub(ended);
        Some(done)
    }

    /// The oldest event, if there is one.
    pub fn next_event(&self) -> Option<Event> {
        self.shared_events().take()
    }

    /// Waits for the oldest event. If several tasks wait, each event goes to one of them. It gives
    /// `None` once the engine has closed.
    pub async fn event(&self) -> Option<Event> {
        let listener = self.shared.listeners.join();
        poll_fn(|context| {
            listener.register(context.waker());
            let mut events = self.shared_events();
            match events.take() {
                None if !events.have_ended() => Poll::Pending,
                event => Poll::Ready(event),
            }
        })
        .await
    }

    /// Resumes the poller's panic, if there has been one and nobody else has.
    pub(super) fn pass_panic_on(&self) {
        if let Some(panic) = self.sender.gate().panic.pop() {
            std::panic::resume_unwind(panic);
        }
    }

    fn shared_events(&self) -> MutexGuard<'_, Events> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn own_events(&mut self) -> &mut Events {
        (self.events.get_mut()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a completion or an event: it spins briefly, then sleeps. Returns false if there
    /// is none by the timeout, or none can come because the engine has closed.
    ///
    /// Events need not be taken: after a wait from which the port took nothing, only news ends the next.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let (mut idler, mut start) = (Idler::new(Idle::Sleep), None);
        while !self.has_news() {
            if !idler.should_sleep(false) {
                std::hint::spin_loop();
                continue;
            }
            let left = timeout.saturating_sub(start.get_or_insert_with(Instant::now).elapsed());
            self.shared.waker.register(&self.unparker);
            if self.has_news() {
                return true;
            }
            if left.is_zero() || self.is_over() {
                return self.has_news();
            }
            self.parker
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
                .park_timeout(left);
        }
        true
    }

    /// As [`wait`](Self::wait), for a task, and with no timeout.
    pub async fn ready(&mut self) -> bool {
        poll_fn(|context| {
            self.shared.waker.register(context.waker());
            if self.has_news() {
                Poll::Ready(true)
            } else if self.is_over() {
                Poll::Ready(self.has_news())
            } else {
                Poll::Pending
            }
        })
        .await
    }

    #[inline]
    fn has_news(&mut self) -> bool {
        self.completions.is_ready() || self.own_events().tell()
    }

    /// Whether nothing more can come: the poller lets go of the event ring when it has closed.
    fn is_over(&mut self) -> bool {
        self.outstanding -= self.shared.ended_silently.swap(0, Ordering::Relaxed) as usize;
        self.completions.is_finished() || (self.own_events().have_ended() && self.outstanding == 0)
    }

    /// The address of the poller's endpoint.
    pub fn address(&self) -> &Address {
        &self.sender.gate().address
    }

    /// The poller's pool, whose pages are on its NUMA node. Taking from a pool locks it, so reuse
    /// the buffers that completions return.
    pub fn pool(&self) -> &Pool {
        &self.sender.gate().pool
    }

    /// As [`Endpoint::peer`](crate::Endpoint::peer). This and the calls below wait for one turn
    /// of the poller.
    pub fn peer(&self, address: &Address) -> Result<Peer, Error> {
        let address = address.clone();
        self.sender.call(move |endpoint| endpoint.peer(&address))?
    }

    /// As [`Endpoint::set_no_connect`](crate::Endpoint::set_no_connect).
    pub fn set_no_connect(&self, peer: Peer, no_connect: bool) -> Result<(), Error> {
        self.sender
            .call(move |endpoint| endpoint.set_no_connect(peer, no_connect))?
    }

    /// As [`Endpoint::forget`](crate::Endpoint::forget), for every port of the poller.
    pub fn forget(&self, peer: Peer) -> Result<(), Error> {
        self.sender.call(move |endpoint| endpoint.forget(peer))?
    }

    /// As [`Endpoint::attach_counter`](crate::Endpoint::attach_counter).
    pub fn attach_counter(&self, counter: &Counter) -> Result<CounterId, Error> {
        let counter = counter.clone();
        self.sender
            .call(move |endpoint| endpoint.attach_counter(&counter))
    }

    /// The counters of the poller's endpoint.
    pub fn stats(&self) -> Result<Stats, Error> {
        self.sender.call(|endpoint| endpoint.stats())
    }

    /// One peer's counters.
    pub fn peer_stats(&self, peer: Peer) -> Result<PeerStats, Error> {
        self.sender
            .call(move |endpoint| endpoint.peer_stats(peer))?
    }

    /// As [`Endpoint::dump`](crate::Endpoint::dump). The contexts that it shows are the poller's own.
    pub fn dump(&self) -> Result<String, Error> {
        self.sender.call(|endpoint| endpoint.dump())
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({} to {:?})", self.id, self.address())
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let unreaped = std::mem::replace(&mut self.completions, spsc::ring(2).1);
        (self.sender).send(Request::Detach(self.id, Box::new(unreaped)));
    }
}
