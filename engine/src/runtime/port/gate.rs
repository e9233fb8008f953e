//! The way in to a poller.

use std::alloc::{Layout, handle_alloc_error};
use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use crossbeam_queue::ArrayQueue;
use spinwire_rings::mpsc::Producer;
use spinwire_rings::{Bell, Consumer, PushError};

use super::future::Reply;
use super::mail::Mailbox;
use crate::operation::flag;
use crate::{
    Address, Completion, Endpoint, Error, Idle, Idler, OpenError, Operation, Placement, Pool, Waker,
};

/// Names an operation from the moment a port accepts it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ticket {
    pub port: u64,
    pub number: u64,
}

/// One ring carries them all, so a cancel never overtakes its operation.
pub(super) enum Request {
    /// The completion goes to `reply`, or else to the port's ring.
    Submit {
        operation: Operation,
        ticket: Ticket,
        reply: Option<Arc<Reply>>,
    },
    Cancel(Ticket),
    Attach(Box<Mailbox>),
    /// A future has been dropped, maybe with its completion in the reply.
    Abandon(Ticket, Arc<Reply>),
    Detach(u64, Box<Consumer<Completion>>),
    Call(Box<dyn FnOnce(&mut Endpoint) + Send>),
    Close(Closing),
}

pub(super) struct Closing {
    pub deadline: Instant,
    /// Whether nobody would hear of a send that is lost at the deadline.
    pub dropped: bool,
    pub closed: mpsc::Sender<Result<(), Error>>,
}

/// Where a poller leaves its first panic.
pub(super) type Panic = Arc<ArrayQueue<Box<dyn Any + Send>>>;

/// What other threads know of a poller.
pub(crate) struct Gate {
    pub(super) address: Address,
    pub(super) placement: Placement,
    pub(super) pool: Pool,
    /// The most operations that one port may have unreaped.
    pub(super) depth: usize,
    pub(super) panic: Panic,
    pub(super) bell: Arc<Bell>,
    requests: Producer<Request>,
    waker: Waker,
    ports: AtomicU64,
    closed: AtomicBool,
}

impl Gate {
    pub(super) fn new(
        endpoint: &mut Endpoint,
        placement: Placement,
        depth: usize,
        requests: Producer<Request>,
    ) -> Result<Gate, OpenError> {
        Ok(Gate {
            address: endpoint.address().clone(),
            placement,
            pool: Pool::on_node(placement.numa_node),
            depth,
            panic: Arc::new(ArrayQueue::new(1)),
            bell: Arc::default(),
            requests,
            waker: endpoint.waker()?,
            ports: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        })
    }

    pub(super) fn new_port_id(&self) -> u64 {
        self.ports.fetch_add(1, Ordering::Relaxed)
    }

    /// Only an early refusal: the poller also answers whatever slips past it.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Copies an injected operation's raw memory, which will not last until the poller's turn.
    #[inline]
    pub(super) fn copy_if_injected(&self, operation: &mut Operation) {
        if operation.has(flag::INJECT) && operation.memory.is_raw() {
            let copy = self.pool.take_uncleared(operation.memory.len());
            // As for the endpoint's own copies, running out of memory ends the process.
            let mut copy = copy.unwrap_or_else(|_| handle_alloc_error(Layout::new::<u8>()));
            operation.memory.read(0, &mut copy);
            operation.memory = copy.into();
            operation.flags |= flag::COPIED;
        }
    }

    /// Starts the close. The channel gives its outcome.
    pub(crate) fn close(
        self: &Arc<Self>,
        deadline: Instant,
        dropped: bool,
    ) -> mpsc::Receiver<Result<(), Error>> {
        let (closed, receiver) = mpsc::channel();
        self.closed.store(true, Ordering::Relaxed);
        Sender::new(self.clone()).send(Request::Close(Closing {
            deadline,
            dropped,
            closed,
        }));
        receiver
    }
}

/// One thread's or future's end of the request ring.
#[derive(Clone)]
pub(super) struct Sender {
    requests: Producer<Request>,
    gate: Arc<Gate>,
}

impl Sender {
    pub fn new(gate: Arc<Gate>) -> Sender {
        Sender {
            requests: gate.requests.clone(),
            gate,
        }
    }

    #[inline]
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// Pushes a request. The poller takes them for as long as any can come, even after a panic.
    #[inline]
    pub fn send(&mut self, request: Request) {
        if let Err(PushError::Full(request)) = self.requests.push(request) {
            self.send_when_room(request);
        }
        if self.gate.placement.idle == Idle::Sleep {
            self.gate.bell.ring(|| self.gate.waker.wake());
        }
    }

    /// The poller takes requests in every turn, whatever the peers do, so this wait is short.
    #[cold]
    fn send_when_room(&mut self, mut request: Request) {
        let mut idler = Idler::new(Idle::Yield);
        while let Err(PushError::Full(again)) = self.requests.push(request) {
            request = again;
            idler.should_sleep(false);
        }
    }

    /// Runs `action` on the poller's thread, and waits for its result.
    pub fn call<R: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Endpoint) -> R + Send + 'static,
    ) -> Result<R, Error> {
        let (answer, result) = mpsc::sync_channel(1);
        let call = move |endpoint: &mut Endpoint| drop(answer.send(action(endpoint)));
        self.clone().send(Request::Call(Box::new(call)));
        result.recv().map_err(|_| Error::Closed)
    }
}
