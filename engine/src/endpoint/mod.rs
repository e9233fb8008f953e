//! The endpoint: peers, operations, and the turn that moves them.
//!
//! The short paths are inlined into their callers only without debug assertions. A debug build would
//! otherwise spend a third of its time on their copies.

mod awaiting;
mod clock;
mod closing;
mod collectives;
mod dropping;
mod embedding;
mod inspecting;
mod submit;
mod turn;
mod waiting;

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, process};

use clock::Clock;
pub use collectives::{CollectiveId, Group, Request};
pub use embedding::PutBack;
pub use waiting::Waker;

use crate::collective::Collectives;
use crate::inspect::Watch;
use crate::protocol::{Credit, Protocol, Setup, route_table};
use crate::transport::{Sleeper, Transports, loopback_id};
use crate::{
    Address, Buffer, Config, Counter, CounterId, Domain, Error, OpenError, Peer, PeerStats, Policy,
    RouteRule, Stats, Transport,
};

/// More than the kernels at both ends hold, so only a peer that sends no receipts brings a link to it.
const REPLAY_BYTES: usize = 64 << 20;

/// One end of any number of links, driven by whoever calls [`poll`](Endpoint::poll).
///
/// It belongs to one thread at a time, and may move between threads. Nothing happens between
/// calls. Small sends are staged, so that a burst leaves together: at the next poll, or when the
/// first of their completions is reaped. So a send that is known to have completed has left.
///
/// ```
/// use spinwire::{Config, Endpoint, Kind, Tag};
///
/// let mut endpoint = Endpoint::open(Config::default().listen("127.0.0.1:0".parse()?))?;
/// let myself = endpoint.peer(&endpoint.address().clone())?;
/// endpoint.receive(myself, Tag(7), endpoint.buffer(64)?)?;
/// endpoint.send(myself, Tag(7), endpoint.domain().pool().copy_of(b"hello")?)?;
/// let received = loop {
///     match endpoint.next_completion() {
///         Some(done) if done.kind == Kind::Receive => break done,
///         Some(done) => done.result?,
///         None => _ = endpoint.poll(),
///     }
/// };
/// assert_eq!(received.bytes(), b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Endpoint {
    /// Dropping the endpoint takes these two out, since they may have to outlive it.
    protocol: ManuallyDrop<Protocol>,
    wire: ManuallyDrop<Transports>,
    collectives: Collectives,
    /// How many polls have moved a collective.
    collective_steps: u64,
    watch: Watch,
    clock: Clock,
    turns: u32,
    /// Whether the next turn makes every check, as after a sleep.
    thorough: bool,
    longest_turn: Duration,
    address: Address,
    domain: Domain,
    sleeper: Option<Sleeper>,
    cancel_grace: Duration,
    counters_file: Option<PathBuf>,
    closed: Option<Result<(), Error>>,
    /// A forked child has a copy of the endpoint, and must not speak on its parent's links.
    process: u32,
}

impl Endpoint {
    /// Opens an endpoint in a domain of its own.
    pub fn open(config: Config) -> Result<Endpoint, OpenError> {
        Endpoint::open_in(&Domain::new(), config)
    }

    /// Opens an endpoint that serves the regions of `domain`.
    pub fn open_in(domain: &Domain, config: Config) -> Result<Endpoint, OpenError> {
        crate::log::init_if_asked();
        let settings = &config.resolve()?;
        let (mut token, mut seed) = ([0; 16], [0; 32]);
        getrandom::fill(&mut token)
            .and(getrandom::fill(&mut seed))
            .map_err(OpenError::system("get random bytes"))?;
        let mut wire = Transports::open(settings, &domain.regions)?;
        let (port, sockets) = wire.listening(settings)?;
        let host = loopback_id();
        let mut address = Address::new(Some(token), port, sockets);
        address.firewalled = settings.firewalled;
        let as_bound = settings.advertise.is_empty()
            && settings.advertise_port.is_none()
            && settings.interfaces.is_empty();
        if as_bound && settings.bind.is_none_or(|ip| ip.is_unspecified()) {
            address.host = host;
        }
        let setup = Setup {
            token,
            seed,
            key: settings.key,
            open: settings.open,
            address: Address {
                token: None,
                ..address.clone()
            },
            host,
            label: crate::types::Label::own(),
            no_connect: settings.no_connect,
            firewalled: settings.firewalled,
            queue_depth: settings.queue_depth,
            unexpected: Credit {
                headers: settings.unexpected_headers.into(),
                // Sums of credit must not overflow.
                bytes: (settings.unexpected_bytes as u64).min(1 << 56),
            },
            unexpected_total: settings.total_unexpected(),
            transfer_window: settings.transfer_window,
            connect_timeout: settings.connect_timeout,
            peer_timeout: settings.peer_timeout,
            replay_bytes: REPLAY_BYTES,
            cancel_grace: settings.cancel_grace,
            policy: Policy::default(),
        };
        Ok(Endpoint {
            protocol: ManuallyDrop::new(Protocol::new(setup, domain.regions.clone(), &mut wire)),
            wire: ManuallyDrop::new(wire),
            collectives: Collectives::default(),
            collective_steps: 0,
            watch: inspecting::watch(&address, settings),
            clock: Clock::new(),
            turns: 0,
            thorough: false,
            longest_turn: Duration::ZERO,
            address,
            domain: domain.clone(),
            sleeper: None,
            cancel_grace: settings.cancel_grace,
            counters_file: settings.counters_file.clone(),
            closed: None,
            process: process::id(),
        })
    }

    /// The same endpoint, around the protocol and the transports that were taken out of this one.
    fn successor(&mut self, protocol: Protocol, wire: Transports) -> Endpoint {
        Endpoint {
            protocol: ManuallyDrop::new(protocol),
            wire: ManuallyDrop::new(wire),
            collectives: std::mem::take(&mut self.collectives),
            watch: std::mem::take(&mut self.watch),
            clock: Clock::new(),
            address: self.address.clone(),
            domain: self.domain.clone(),
            sleeper: self.sleeper.take(),
            counters_file: self.counters_file.take(),
            ..*self
        }
    }

    /// What a peer needs in order to reach this endpoint. Whoever holds it is admitted.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The domain whose regions it serves.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// A buffer from the domain's [pool](crate::Pool::take).
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.domain.pool().take(len)
    }

    /// The handle for an address. It dials nothing: a link is made on first use.
    pub fn peer(&mut self, address: &Address) -> Result<Peer, Error> {
        if self.closed.is_some() {
            Err(Error::Closed)
        } else {
            Ok(self.protocol.peer(address))
        }
    }

    /// Starts making the link to `peer` now, so that its first message does not wait for that.
    /// [`transport_to`](Endpoint::transport_to) gives a transport once it is made, and a failure is an
    /// [`Event::PeerDown`](crate::Event::PeerDown).
    pub fn connect(&mut self, peer: Peer) -> Result<(), Error> {
        self.protocol.connect(&mut *self.wire, peer)
    }

    /// The handle that completions use for `peer`. It differs only while a `HOST:PORT` peer is
    /// linked, if that endpoint already had a handle from its token or from another name.
    pub fn canonical(&self, peer: Peer) -> Result<Peer, Error> {
        self.protocol.canonical(peer)
    }

    /// Forbids or allows dialling `peer`. A link that it makes itself carries everything.
    /// Sends that wait for a dial then fail. So do receives, if two handles were sharing that dial.
    pub fn set_no_connect(&mut self, peer: Peer, no_connect: bool) -> Result<(), Error> {
        self.protocol
            .set_no_connect(&mut *self.wire, peer, no_connect)
    }

    /// Frees what is kept for `peer`. Its operations end with [`Error::StaleHandle`]. If it has gone,
    /// its messages stay for receives from any peer. If it is linked, they go with the link.
    ///
    /// A server need not call this. A peer that called unasked is freed once it has gone, its
    /// messages have been received and 1,024 others have gone. Forgetting it again does nothing.
    pub fn forget(&mut self, peer: Peer) -> Result<(), Error> {
        self.protocol.forget(&mut *self.wire, peer)
    }

    /// Makes `counter` available to this endpoint's [operations](crate::Operation::counter), for as
    /// long as the endpoint lives. Another endpoint refuses the id.
    pub fn attach_counter(&mut self, counter: &Counter) -> CounterId {
        self.protocol.attach_counter(counter)
    }

    /// The endpoint's counters.
    pub fn stats(&self) -> Stats {
        let mut stats = self.protocol.stats();
        self.wire.add_stats(&mut stats);
        stats.longest_turn = self.longest_turn;
        stats.collectives = self.collectives.counts();
        stats
    }

    /// The RDMA port that it has opened, if any, as `DEVICE:PORT:GID_INDEX`.
    pub fn rdma_port(&self) -> Option<String> {
        self.wire.rdma_port()
    }

    /// The route table, for each transport that it may use. An operation takes the first row of its
    /// kind that fits it, and [`Traffic::routes`](crate::Traffic::routes) counts which that was.
    pub fn routes(&self) -> Vec<RouteRule> {
        let tables = self
            .wire
            .usable()
            .map(|(transport, limits)| route_table(transport, limits));
        tables.flatten().collect()
    }

    /// Every peer that has a handle, but for the endpoint itself.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.protocol.peers()
    }

    /// One peer's counters, and the transport that reaches it.
    pub fn peer_stats(&self, peer: Peer) -> Result<PeerStats, Error> {
        self.protocol.peer_stats(peer)
    }

    /// The transport that reaches `peer`, while it has a link.
    pub fn transport_to(&self, peer: Peer) -> Option<Transport> {
        self.peer_stats(peer).ok()?.transport
    }

    /// What the endpoint is waiting for, for a person to read: its peers, posted receives,
    /// unexpected messages and unfinished operations.
    pub fn dump(&self) -> String {
        fmt::from_fn(|f| self.protocol.dump(f)).to_string()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({:?})", self.address)
    }
}
