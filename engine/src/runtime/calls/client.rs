//! Making calls.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::calling::{Callee, Calling};
use super::format::{self, Exposed};
use super::hub::{Hub, Waiting, cancellable};
use super::{CallError, MAX_BODY};
use crate::{Address, Config, Domain, Endpoint, Error, OpenError, Peer, Region, Stats};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls any number of servers, from any number of tasks. Clones are the same client.
#[derive(Clone)]
pub struct Client(Arc<Hub<Calling>>);

impl Client {
    /// Opens an endpoint of its own. Servers never dial it, so it may be behind a firewall.
    pub fn open(config: Config) -> Result<Client, OpenError> {
        let mut endpoint = Endpoint::open(cancellable(config))?;
        // A call waits for a busy server, as long as its deadline allows.
        endpoint.set_policy(|policy| policy.elastic = true);
        Hub::new(endpoint, Calling::default()).map(Client)
    }

    /// The handle for a server's address. The first call makes the link.
    pub fn peer(&self, address: &Address) -> Result<Peer, Error> {
        self.0.state.lock().core.attended.as_mut().peer(address)
    }

    /// A call of `method`, which starts when it is first polled and gives the reply's bytes.
    ///
    /// It fails after a minute, unless it is given another [timeout](Call::timeout) or
    /// [deadline](Call::deadline). It is never sent twice.
    pub fn call(&self, server: Peer, method: u32, request: impl Into<Bytes>) -> Call {
        Call {
            unsent: Some(request.into()),
            server,
            method,
            exposed: None,
            deadline: Instant::now().checked_add(DEFAULT_TIMEOUT),
            reply: Waiting {
                hub: self.0.clone(),
                ticket: None,
            },
        }
    }

    /// Where to register the memory that a call [exposes](Call::expose).
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// The counters of its endpoint.
    pub fn stats(&self) -> Stats {
        self.0.state.lock().core.attended.stats()
    }
}

/// The future of one call. Dropping it cancels the call: the server is told, and a late reply is
/// dropped. Its options count only before it is first polled.
#[must_use = "a call does nothing until it is polled"]
pub struct Call {
    unsent: Option<Bytes>,
    server: Peer,
    method: u32,
    exposed: Option<Exposed>,
    deadline: Option<Instant>,
    reply: Waiting<Calling>,
}

impl Call {
    /// Cancels the call at `deadline`, with [`CallError::TimedOut`].
    pub fn deadline(mut self, deadline: Instant) -> Call {
        self.deadline = Some(deadline);
        self
    }

    /// Sets the [deadline](Call::deadline) to this long from now.
    pub fn timeout(mut self, timeout: Duration) -> Call {
        self.deadline = Instant::now().checked_add(timeout);
        self
    }

    /// Lets the server reach a region of the client's [domain](Client::domain), as its rights allow and
    /// until it is dropped or deregistered.
    pub fn expose(mut self, region: &Region) -> Call {
        self.exposed = Some(Exposed {
            region: region.remote(),
            len: region.len() as u64,
        });
        self
    }
}

impl Future for Call {
    type Output = Result<Bytes, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(body) = self.unsent.take() {
            if body.len() > MAX_BODY {
                return Poll::Ready(Err(CallError::TooLong));
            }
            let (tag, message) = format::write_request(self.method, body, self.exposed);
            let callee = Callee {
                peer: self.server,
                deadline: self.deadline,
            };
            self.reply.ticket = Some(self.reply.hub.state.with(|state| {
                // A long burst of sends polls, and what that found is older than this call.
                state.reap();
                state.role.start(&mut state.core, callee, tag, message)
            }));
        }
        Pin::new(&mut self.reply).poll(context)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({:?})", self.0.address)
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call(method {} of {})", self.method, self.server)
    }
}
