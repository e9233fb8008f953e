//! A poller's loop, when it works for ports.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire_rings::{Bell, Consumer, mpsc};

use super::gate::{Closing, Gate, Panic, Request, Ticket};
use super::ledger::{Ledger, Stage};
use super::parked::Parked;
use crate::operation::flag;
use crate::process::AbortOnUnwind;
use crate::{
    Endpoint, Error, Fate, Idle, Idler, OpId, OpenError, Operation, Placement, PutBack, Rejected,
};

const REQUEST_SLOTS: usize = 1024;
/// The requests taken in one turn, so that the links are served in between.
const REQUESTS_PER_TURN: usize = 256;
/// Nothing wakes the poller for a parked deadline, or for room in a port's ring, so while it has
/// such work it looks this often.
const RECHECK: Duration = Duration::from_millis(1);
/// The same for events, which a port may never take.
const EVENT_RECHECK: Duration = Duration::from_millis(100);
/// How often a closed poller answers ports that have outlived their engine.
const LINGER: Duration = Duration::from_millis(10);

pub(crate) struct Service {
    requests: Consumer<Request>,
    bell: Arc<Bell>,
    panic: Panic,
    idler: Idler,
    /// A port's own operations fill no more backlog than this.
    depth: usize,
    work: Work,
}

/// The operations that ports have handed over.
#[derive(Default)]
struct Work {
    ledger: Ledger,
    parked: Parked,
    /// When the parked operations must next be sifted, for a deadline or a cancel.
    sift_at: Option<Instant>,
    closing: Option<Closing>,
}

impl Service {
    pub fn new(
        endpoint: &mut Endpoint,
        placement: Placement,
        depth: usize,
    ) -> Result<(Arc<Gate>, Service), OpenError> {
        let (producer, requests) = mpsc::ring(REQUEST_SLOTS);
        let gate = Gate::new(endpoint, placement, depth, producer)?;
        let service = Service {
            requests,
            bell: gate.bell.clone(),
            panic: gate.panic.clone(),
            idler: Idler::new(placement.idle),
            depth,
            work: Work::default(),
        };
        Ok((Arc::new(gate), service))
    }

    /// A user's `Packer` or waker may panic. The endpoint then ends, and the ports are still answered.
    pub fn run(mut self, mut endpoint: Endpoint) {
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(&mut endpoint)));
        // Operations end in `linger`, and by then nothing may touch their memory.
        let must_end = AbortOnUnwind;
        if served.is_err() {
            endpoint.abort();
        }
        // If it is still open, this delivers the rest.
        drop(endpoint);
        std::mem::forget(must_end);
        let mut outcome = served.map_err(|panic| drop(self.panic.push(panic))).ok();
        while catch_unwind(AssertUnwindSafe(|| self.linger(&mut outcome))).is_err() {}
    }

    /// Returns the outcome of the close.
    fn serve(&mut self, endpoint: &mut Endpoint) -> Result<(), Error> {
        let (deadline, dropped) = loop {
            self.turn(endpoint, None);
            if let Some(closing) = &self.work.closing {
                break (closing.deadline, closing.dropped);
            }
        };
        let now = Instant::now();
        let halfway = now + deadline.saturating_duration_since(now) / 2;
        // Pollers that share a CPU need each other's answers to finish, so none spins now.
        self.idler = Idler::new(Idle::Sleep);
        while self.work.ledger.has_outgoing() && Instant::now() < halfway {
            self.turn(endpoint, Some(RECHECK));
        }
        let outcome = match dropped && !endpoint.deliver_until(deadline) {
            true => Ok(()),
            false => endpoint.close(deadline),
        };
        self.work.reap(endpoint);
        outcome
    }

    #[inline]
    fn turn(&mut self, endpoint: &mut Endpoint, longest_sleep: Option<Duration>) {
        let work = &mut self.work;
        let mut busy = !work.parked.is_empty() && work.revisit_parked(endpoint);
        for request in self.requests.pop_batch(REQUESTS_PER_TURN) {
            work.handle(request, Some(endpoint));
            busy = true;
        }
        busy |= endpoint.poll();
        // Peers' puts with side data could fill a backlog without end. Left in the endpoint, they
        // hold the peers back.
        if !work.ledger.mail.is_full(self.depth) {
            busy |= work.reap(endpoint);
        }
        busy |= work.ledger.mail.flush();
        if self.idler.should_sleep(busy) {
            let is_waiting = !work.parked.is_empty() || work.ledger.mail.longest_backlog() > 0;
            let timeout = (is_waiting.then_some(RECHECK).or(longest_sleep)).or(work
                .ledger
                .mail
                .has_mail()
                .then_some(EVENT_RECHECK));
            self.bell
                .sleep_unless(|| self.requests.is_ready(), || endpoint.sleep(timeout));
        }
    }

    /// Ends what is left with `Closed`, and so answers until the last port and future are gone.
    fn linger(&mut self, outcome: &mut Option<Result<(), Error>>) {
        self.work.close();
        if let Some((closing, outcome)) = self.work.closing.take().zip(outcome.take()) {
            // The engine is gone only if its thread has panicked.
            let _ = closing.closed.send(outcome);
        }
        while !self.requests.is_finished() {
            self.requests
                .pop_batch(REQUEST_SLOTS)
                .for_each(|request| self.work.handle(request, None));
            if !self.work.ledger.mail.flush() {
                std::thread::park_timeout(LINGER);
            }
        }
    }
}

impl Work {
    #[inline]
    fn handle(&mut self, request: Request, endpoint: Option<&mut Endpoint>) {
        match (request, endpoint) {
            (
                Request::Submit {
                    mut operation,
                    ticket,
                    reply,
                },
                endpoint,
            ) => {
                self.ledger.open(&mut operation, ticket, reply);
                match endpoint {
                    Some(endpoint) => self.submit(operation, endpoint),
                    None => self.ledger.fail(operation, Error::Closed),
                }
            }
            (Request::Cancel(ticket), Some(endpoint)) => self.cancel(ticket, endpoint),
            (Request::Attach(mailbox), _) => self.ledger.mail.attach(*mailbox),
            (Request::Abandon(ticket, reply), Some(endpoint)) => {
                if let Some(done) = reply.take() {
                    self.ledger.disown(ticket.port, done);
                }
                self.abandon(&[ticket], endpoint);
            }
            (Request::Detach(port, unreaped), endpoint) => {
                self.ledger.mail.detach(port, *unreaped);
                if let Some(endpoint) = endpoint {
                    self.abandon(&self.ledger.receives_of(port), endpoint);
                }
            }
            (Request::Call(call), Some(endpoint)) => call(endpoint),
            (Request::Close(closing), Some(_)) => self.closing = Some(closing),
            (
                Request::Cancel(_) | Request::Abandon(..) | Request::Call(_) | Request::Close(_),
                None,
            ) => {}
        }
    }

    #[inline]
    fn submit(&mut self, operation: Operation, endpoint: &mut Endpoint) {
        let deadline = operation.deadline;
        self.parked.admit(operation, |operation| {
            attempt(operation, endpoint, &mut self.ledger)
        });
        if let Some(deadline) = deadline.filter(|_| !self.parked.is_empty()) {
            self.sift_by(deadline);
        }
    }

    fn cancel(&mut self, ticket: Ticket, endpoint: &mut Endpoint) {
        match self.ledger.find(ticket) {
            Some(Stage::Submitted(op)) => drop(endpoint.cancel(*op)),
            _ => self.withdraw(ticket),
        }
    }

    /// Cancels an operation that is parked.
    fn withdraw(&mut self, ticket: Ticket) {
        if let Some(parked) = self.ledger.find(ticket) {
            *parked = Stage::Withdrawn;
            self.sift_by(Instant::now());
        }
    }

    /// Stops operations that nobody waits for. What they had received is back in its place before
    /// the next request, which may be a receive for it.
    fn abandon(&mut self, tickets: &[Ticket], endpoint: &mut Endpoint) {
        let mut put_back = endpoint.put_back();
        for &ticket in tickets {
            self.ledger.abandon(ticket);
            match self.ledger.find(ticket) {
                Some(&mut Stage::Submitted(op)) if !put_back.abandon(op) => {
                    self.ledger.forget(ticket)
                }
                Some(Stage::Submitted(_)) | None => {}
                Some(_) => self.withdraw(ticket),
            }
        }
        self.take_completions(&mut put_back);
    }

    fn sift_by(&mut self, time: Instant) {
        self.sift_at = Some(self.sift_at.map_or(time, |at| at.min(time)));
    }

    #[cold]
    fn revisit_parked(&mut self, endpoint: &mut Endpoint) -> bool {
        if let Some(at) = self.sift_at {
            let now = Instant::now();
            if at <= now {
                self.sift_parked(now);
            }
        }
        self.parked
            .retry(|operation| attempt(operation, endpoint, &mut self.ledger))
    }

    /// Ends the parked operations that are cancelled or late.
    fn sift_parked(&mut self, now: Instant) {
        let mut next: Option<Instant> = None;
        self.parked.sift(|operation| {
            let error = if *self.ledger.stage(operation.context) == Stage::Withdrawn {
                Error::Cancelled(Fate::NeverStarted)
            } else if operation.deadline.is_some_and(|deadline| deadline <= now) {
                Error::TimedOut(Fate::NeverStarted)
            } else {
                next = next.into_iter().chain(operation.deadline).min();
                return Some(operation);
            };
            self.ledger.fail(operation, error);
            None
        });
        // Sifting visits them all, so deadlines that lie close together share a visit.
        self.sift_at = next.map(|next| next.max(now + RECHECK));
    }

    #[inline]
    fn take_completions(&mut self, put_back: &mut PutBack) -> bool {
        let mut any = false;
        while let Some(done) = put_back.take_completion() {
            self.ledger.complete(done);
            any = true;
        }
        self.ledger.mail.unseen.give_back(put_back) | any
    }

    #[inline]
    fn reap(&mut self, endpoint: &mut Endpoint) -> bool {
        let any = self.take_completions(&mut endpoint.put_back());
        while let Some(event) = endpoint.next_event() {
            self.ledger.mail.announce(event);
        }
        any
    }

    fn close(&mut self) {
        self.parked.sift(|operation| {
            self.ledger.fail(operation, Error::Closed);
            None
        });
        self.ledger.close();
        self.ledger.mail.flush();
    }
}

/// Submits an operation, and gives it back if it has to wait for room.
#[inline]
fn attempt(
    operation: Operation,
    endpoint: &mut Endpoint,
    ledger: &mut Ledger,
) -> Option<Operation> {
    let context = operation.context;
    if *ledger.stage(context) == Stage::Withdrawn {
        ledger.fail(operation, Error::Cancelled(Fate::NeverStarted));
        return None;
    }
    let submitted = match operation.has(flag::COPIED) {
        true => inject(operation, endpoint),
        false => endpoint.stage(operation),
    };
    match submitted {
        Ok(op) => *ledger.stage(context) = Stage::Submitted(op),
        Err(Rejected {
            error: Error::QueueFull,
            operation,
        }) => return Some(operation),
        Err(Rejected { error, operation }) => ledger.fail(operation, error),
    }
    None
}

/// Submits the port's copy of an inject as raw memory. A buffer would be kept until its match.
fn inject(mut operation: Operation, endpoint: &mut Endpoint) -> Result<OpId, Rejected> {
    let copy = operation.memory.take();
    operation.memory = copy.part(0, copy.len());
    operation.flags &= !flag::COPIED;
    endpoint.stage(operation).map_err(|mut rejected| {
        rejected.operation.memory = copy;
        rejected.operation.flags |= flag::COPIED;
        rejected
    })
}
