//! Answering calls.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::format::{ANSWERED, REFUSED, TOO_LONG, UNANSWERED};
use super::hub::{Hub, State, Waiting, cancellable};
use super::serving::{Arrived, Serving};
use super::{CallError, MAX_BODY};
use crate::{
    Address, Config, Endpoint, Error, OpenError, Operation, Peer, RemoteAddress, Stats, Tag,
};

/// Takes calls from any number of clients. Clones are the same server.
///
/// It never dials, and frees what it kept for a client that has gone. It holds at most 4,096 requests
/// that have yet to be answered, and further callers wait. Its endpoint closes when the server and its
/// requests have all been dropped.
#[derive(Clone)]
pub struct Server(Arc<Hub<Serving>>);

impl Server {
    /// Opens an endpoint of its own.
    pub fn open(config: Config) -> Result<Server, OpenError> {
        Hub::new(
            Endpoint::open(cancellable(config).no_connect(true))?,
            Serving::default(),
        )
        .map(Server)
    }

    /// What a client needs in order to call it.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// Waits for the next request. Dropping the future loses none.
    pub async fn accept(&self) -> Request {
        loop {
            let hub = self.0.clone();
            match hub.state.with(|it| it.role.accept(&mut it.core)) {
                Ok(arrived) => {
                    let answer = (UNANSWERED, Bytes::new());
                    return Request {
                        hub,
                        arrived,
                        answer,
                    };
                }
                Err(ticket) => {
                    let ticket = Some(ticket);
                    drop(Waiting { hub, ticket }.await);
                }
            }
        }
    }

    /// The counters of its endpoint.
    pub fn stats(&self) -> Stats {
        self.0.state.lock().core.attended.stats()
    }
}

/// One call, until it is answered. If it is dropped, the caller gets [`CallError::Unanswered`].
pub struct Request {
    hub: Arc<Hub<Serving>>,
    arrived: Arrived,
    /// What dropping it sends.
    answer: (Tag, Bytes),
}

impl Request {
    /// The method that was called.
    pub fn method(&self) -> u32 {
        self.arrived.method
    }

    /// The bytes that it was called with.
    pub fn body(&self) -> &Bytes {
        &self.arrived.body
    }

    /// Who called. It is the same for all the calls of one client.
    pub fn caller(&self) -> Peer {
        self.arrived.caller.peer
    }

    /// The length of the memory that the caller [exposed](super::Call::expose), or zero. It is the
    /// caller's word, so check it before pulling that much.
    pub fn exposed_len(&self) -> usize {
        self.arrived.exposed.map_or(0, |it| it.len as usize)
    }

    /// Reads a range of the exposed memory. Dropping the future cancels that.
    pub async fn pull(&self, range: Range<usize>, timeout: Duration) -> Result<Bytes, CallError> {
        let from = self.place(range.start, range.len())?;
        let into = self.hub.domain.pool().take_uncleared(range.len())?;
        let get = Operation::get(self.caller(), into, from);
        self.transfer(get, timeout).await
    }

    /// Writes to the exposed memory, and ends once the bytes are there. Dropping the future cancels that.
    pub async fn push(
        &self,
        offset: usize,
        bytes: impl Into<Bytes>,
        timeout: Duration,
    ) -> Result<(), CallError> {
        let bytes = bytes.into();
        let to = self.place(offset, bytes.len())?;
        let put = Operation::put(self.caller(), bytes, to);
        self.transfer(put, timeout).await.map(drop)
    }

    fn place(&self, offset: usize, len: usize) -> Result<RemoteAddress, Error> {
        let fits = (offset.checked_add(len)).is_some_and(|end| end <= self.exposed_len());
        let exposed = self.arrived.exposed.filter(|_| fits);
        Ok(exposed.ok_or(Error::OutOfBounds)?.region.at(offset as u64))
    }

    fn transfer(&self, mut operation: Operation, timeout: Duration) -> Waiting<Serving> {
        if let Some(deadline) = Instant::now().checked_add(timeout) {
            operation = operation.deadline(deadline);
        }
        let State { core, .. } = &mut *self.hub.state.lock();
        let ticket = core.waits.open(());
        if let Err(error) = core.submit(ticket, operation) {
            core.waits.finish(ticket, Err(error.into()));
        }
        Waiting {
            hub: self.hub.clone(),
            ticket: Some(ticket),
        }
    }

    /// Whether the caller has dropped the call, run out of time or gone. An answer then goes nowhere.
    pub fn is_cancelled(&self) -> bool {
        let waits = &mut self.hub.state.lock().core.waits;
        waits.unfinished(self.arrived.caller.ticket).is_none()
    }

    /// Waits until it [is cancelled](Request::is_cancelled), so that long work can stop.
    pub async fn cancelled(&mut self) {
        poll_fn(|context| (self.hub).poll(self.arrived.caller.ticket, context, |_| ())).await;
    }

    /// Answers the call. It does not wait, and the bytes are not copied unless they are few.
    pub fn reply(self, body: impl Into<Bytes>) {
        self.answer(ANSWERED, body.into());
    }

    /// Fails the call with [`CallError::Refused`].
    pub fn refuse(self, reason: impl fmt::Display) {
        self.answer(REFUSED, reason.to_string().into());
    }

    fn answer(mut self, status: Tag, body: Bytes) {
        self.answer = match body.len() {
            ..=MAX_BODY => (status, body),
            _ => (TOO_LONG, Bytes::new()),
        };
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let (status, body) = std::mem::take(&mut self.answer);
        self.hub.state.with(|state| {
            let was_full = state.role.is_full();
            (state.role).answer(&mut state.core, self.arrived.caller, status, body);
            if was_full {
                state.reap();
            }
        });
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({:?})", self.0.address)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Request(method {} from {})",
            self.method(),
            self.caller()
        )
    }
}
