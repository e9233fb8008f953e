//! The endpoint: peers, operations, and the turn that moves them.

mod clock;
mod closing;
mod dropping;
mod immediate;
mod waiting;

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};
use std::{fmt, process};

use clock::Clock;
pub use waiting::Waker;

use crate::operation::flag;
use crate::protocol::{Core, Credit, Setup};
use crate::transport::{Sleeper, Transports, loopback_id};
use crate::{
    Address, Buffer, Completion, Config, Counter, CounterId, Domain, Error, Event, Kind, Memory,
    MessageId, OpId, OpenError, Operation, Peer, PeerStats, Rejected, RemoteAddress, Stats, Tag,
};

/// One turn in this many is timed even if it has no parked work.
const TIMED_TURNS: u32 = 1 << 12;

/// One end of any number of links, driven by whoever calls [`poll`](Endpoint::poll).
///
/// It belongs to one thread at a time, and may move between threads. Nothing happens between
/// calls. Small sends are staged, so that a burst leaves together: at the next poll, or when the
/// first of their completions is reaped. So a send that is known to have completed has left, unless
/// its link was full.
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
    pub(crate) core: ManuallyDrop<Core>,
    pub(crate) wire: ManuallyDrop<Transports>,
    clock: Clock,
    turns: u32,
    /// Whether the next turn makes every check, as after a sleep.
    thorough: bool,
    longest_turn: Duration,
    address: Address,
    domain: Domain,
    sleeper: Option<Sleeper>,
    cancel_grace: Duration,
    pub(crate) closed: Option<Result<(), Error>>,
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
        let mut wire = Transports::open(settings)?;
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
            port,
            host,
            no_connect: settings.no_connect,
            firewalled: settings.firewalled,
            queue_depth: settings.queue_depth,
            unexpected: Credit {
                headers: settings.unexpected_headers.into(),
                bytes: settings.unexpected_bytes as u64,
            },
            transfer_window: settings.transfer_window,
            connect_timeout: settings.connect_timeout,
            cancel_grace: settings.cancel_grace,
            elastic: false,
            redials: true,
        };
        Ok(Endpoint {
            core: ManuallyDrop::new(Core::new(setup, domain.regions.clone(), &mut wire)),
            wire: ManuallyDrop::new(wire),
            clock: Clock::new(),
            turns: 0,
            thorough: false,
            longest_turn: Duration::ZERO,
            address,
            domain: domain.clone(),
            sleeper: None,
            cancel_grace: settings.cancel_grace,
            closed: None,
            process: process::id(),
        })
    }

    /// The same endpoint, around the protocol and the transports that were taken out of this one.
    fn successor(&mut self, core: Core, wire: Transports) -> Endpoint {
        Endpoint {
            core: ManuallyDrop::new(core),
            wire: ManuallyDrop::new(wire),
            clock: Clock::new(),
            address: self.address.clone(),
            domain: self.domain.clone(),
            sleeper: self.sleeper.take(),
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
            Ok(self.core.peer(address))
        }
    }

    /// Starts making the link to `peer` now, so that its first message does not wait for that.
    /// [`peer_stats`](Endpoint::peer_stats) shows a transport once it is made, and a failure is an
    /// [`Event::PeerDown`].
    pub fn connect(&mut self, peer: Peer) -> Result<(), Error> {
        self.core.connect(&mut *self.wire, peer)
    }

    /// The handle that completions use for `peer`. It differs only while a `HOST:PORT` peer is
    /// linked, if that endpoint already had a handle from its token or from another name.
    pub fn canonical(&self, peer: Peer) -> Result<Peer, Error> {
        self.core.canonical(peer)
    }

    /// Forbids or allows dialling `peer`. A link that it makes itself carries everything.
    /// Sends that wait for a dial then fail. So do receives, if two handles were sharing that dial.
    pub fn set_no_connect(&mut self, peer: Peer, no_connect: bool) -> Result<(), Error> {
        self.core.set_no_connect(&mut *self.wire, peer, no_connect)
    }

    /// Frees what is kept for `peer`. Its operations end with [`Error::StaleHandle`]. If it has gone,
    /// its messages stay for receives from any peer. If it is linked, they go with the link.
    ///
    /// A server need not call this. A peer that called unasked is freed once it has gone, its
    /// messages have been received and 1,024 others have gone. Forgetting it again does nothing.
    pub fn forget(&mut self, peer: Peer) -> Result<(), Error> {
        self.core.forget(&mut *self.wire, peer)
    }

    /// Leaves lost links out of the log, for a program that ends with its own line about one.
    #[doc(hidden)] // For `spinwire bench`.
    pub fn leave_losses_unlogged(&mut self) {
        self.core.logs_losses = false;
    }

    /// Keeps receives from a `HOST:PORT` peer posted when it closes, for whoever listens there next.
    #[doc(hidden)] // For the provider.
    pub fn await_successors(&mut self) {
        self.core.awaits_successors = true;
    }

    /// Whether a peer waits for credit that only the polls of an [`Attended`](crate::Attended) lend.
    #[doc(hidden)] // For the provider.
    pub fn has_starving(&self) -> bool {
        self.core.has_starving()
    }

    /// Makes `counter` available to this endpoint's [operations](Operation::counter), for as long as
    /// the endpoint lives. Another endpoint refuses the id.
    pub fn attach_counter(&mut self, counter: &Counter) -> CounterId {
        self.core.attach_counter(counter)
    }

    /// Starts an operation. Once accepted it ends exactly once, in a [`Completion`].
    #[inline(always)]
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        // These are taken to be complete with no reaping. A silent write still has its flush to come.
        let is_awaited = operation.kind == Kind::Send || operation.has(flag::DATA);
        let ends_unseen = operation.has(flag::COUNTED) || operation.has(flag::SILENT) && is_awaited;
        let id = self.stage(operation)?;
        if ends_unseen {
            self.send_completed();
        }
        Ok(id)
    }

    /// As `submit`, for a caller that sees to it that what is staged leaves.
    #[inline(always)]
    pub(crate) fn stage(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        if operation.kind == Kind::Peek {
            // So that a loop of peeks alone makes progress.
            self.poll();
        }
        self.core.submit(&mut *self.wire, operation)
    }

    /// Submits a plain [`Operation::send`].
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: Tag, buffer: Buffer) -> Result<OpId, Rejected> {
        self.submit(Operation::send(peer, tag, buffer))
    }

    /// Sends a copy of `bytes`. It never waits for a match, and has a completion only if it fails.
    ///
    /// A small one leaves before this returns, which over TCP takes a system call. The messages of a
    /// burst share one if they are [sent](Endpoint::send), and then reaped.
    #[inline(always)]
    pub fn inject(&mut self, peer: Peer, tag: Tag, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: an injected send only reads its memory, and only until `submit` returns.
        let memory = unsafe { Memory::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.submit(Operation::send(peer, tag, memory).inject().silent())
            .map(drop)
            .map_err(Error::from)
    }

    /// Submits a plain [`Operation::receive`].
    #[inline(always)]
    pub fn receive(
        &mut self,
        from: impl Into<Option<Peer>>,
        tag: Tag,
        buffer: Buffer,
    ) -> Result<OpId, Rejected> {
        self.submit(Operation::receive(from, tag, buffer))
    }

    /// Submits a plain [`Operation::put`].
    #[inline(always)]
    pub fn put(&mut self, peer: Peer, buffer: Buffer, to: RemoteAddress) -> Result<OpId, Rejected> {
        self.submit(Operation::put(peer, buffer, to))
    }

    /// Submits a plain [`Operation::get`].
    #[inline(always)]
    pub fn get(
        &mut self,
        peer: Peer,
        buffer: Buffer,
        from: RemoteAddress,
    ) -> Result<OpId, Rejected> {
        self.submit(Operation::get(peer, buffer, from))
    }

    /// Submits a plain [`Operation::flush`].
    pub fn flush(&mut self, peer: Peer) -> Result<OpId, Rejected> {
        self.submit(Operation::flush(peer))
    }

    /// Asks an operation to stop. While the endpoint is polled it ends within the cancel grace,
    /// with no help from the peer. Returns false if it had already ended.
    ///
    /// A receive either delivers its message, or leaves it in its place for the next receive.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.core.cancel(&mut *self.wire, op)
    }

    /// Cancels a receive that has not matched, or an operation of which nothing has left, and leaves
    /// any other alone. Returns whether it did. The operation then ends with
    /// [`Fate::NeverStarted`](crate::Fate::NeverStarted).
    pub fn cancel_unstarted(&mut self, op: OpId) -> bool {
        self.core.cancel_unstarted(&mut *self.wire, op)
    }

    /// What [`Operation::recall`] names a send's message by, from when anything of it has left until
    /// its completion is reaped. The completion has it too.
    pub fn message_id(&self, send: OpId) -> Option<MessageId> {
        self.core.message_id(send)
    }

    /// As [`cancel`](Endpoint::cancel), but a receive that has matched is left to finish, so that
    /// no later receive overtakes it, as MPI requires. It is stopped only if its peer sends no data
    /// for most of the cancel grace.
    pub fn cancel_unless_arriving(&mut self, op: OpId) -> bool {
        self.core.cancel_unless_arriving(&mut *self.wire, op)
    }

    /// Runs one bounded turn: sends what is staged, reads and matches what has arrived, retries
    /// parked work and fires deadlines. Returns whether anything moved.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        if self.core.has_work() | self.thorough | self.turns.is_multiple_of(TIMED_TURNS)
            || (self.core.due().is_some() | self.wire.needs_clock()) && self.clock.may_have_moved()
        {
            return self.full_turn();
        }
        self.quick_turns(1)
    }

    /// Runs turns that fire no timer, until something moves or there is parked work.
    #[inline(never)]
    pub(crate) fn spin(&mut self, turns: u32) -> bool {
        self.quick_turns(turns)
    }

    #[inline(always)]
    fn quick_turns(&mut self, mut turns: u32) -> bool {
        let moved = loop {
            let moved = self.wire.turn(&mut *self.core, false);
            turns -= 1;
            if moved || turns == 0 || self.core.has_work() {
                break moved;
            }
        };
        if self.core.has_work() {
            self.advance() | moved
        } else {
            moved
        }
    }

    /// A turn that reads the clock.
    #[inline(never)]
    fn full_turn(&mut self) -> bool {
        let (now, ticked) = self.clock.read();
        let wire_due = self.wire.due().is_some_and(|due| due <= now);
        if wire_due {
            self.wire.fire_timers(now);
        }
        let thorough = std::mem::take(&mut self.thorough) | ticked | wire_due;
        let mut moved = self.wire.turn(&mut *self.core, thorough);
        if self.core.has_work() || self.core.due().is_some_and(|due| due <= now) {
            moved |= self.advance();
        }
        self.clock.expect(self.due());
        if moved {
            self.longest_turn = self.longest_turn.max(now.elapsed());
        }
        moved
    }

    /// Replies leave in the turn that prompted them.
    #[inline(never)]
    pub(crate) fn advance(&mut self) -> bool {
        self.core.advance(&mut *self.wire) | self.send_staged()
    }

    /// A send that leaves whole ends here, before another turn can read its reply. Its caller then
    /// has the time to post a receive for that.
    #[inline(always)]
    fn send_staged(&mut self) -> bool {
        self.wire.flush();
        self.core.flushed(&mut *self.wire)
    }

    /// Sends the frames of the operations that have ended, and the answers that their peers wait for.
    #[cold]
    #[inline(never)]
    fn send_completed(&mut self) {
        if self.core.has_new_replies() {
            self.advance();
        } else {
            self.send_staged();
        }
    }

    fn due(&self) -> Option<Instant> {
        self.core.due().into_iter().chain(self.wire.due()).min()
    }

    /// Sends what is staged, and reads nothing. For a caller that will neither poll nor reap soon.
    pub fn push(&mut self) {
        self.send_staged();
    }

    /// Whether something that was handed over still needs this side to poll: staged sends, a
    /// handshake, or a transfer. Receives that merely wait for a message do not count.
    pub(crate) fn has_unsent(&self) -> bool {
        self.core.has_work() || self.core.due().is_some() || self.wire.has_staged()
    }

    /// The oldest completion not yet reaped. It does not poll, but first sends what is staged if
    /// that operation's own frames may be.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        if self.core.is_next_unflushed() {
            self.send_completed();
        }
        self.core.next_completion()
    }

    /// The oldest news of a peer not yet taken. It does not poll.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.core.next_event()
    }

    /// The endpoint's counters.
    pub fn stats(&self) -> Stats {
        let mut stats = self.core.stats();
        self.wire.add_stats(&mut stats);
        stats.longest_turn = self.longest_turn;
        stats
    }

    /// The RDMA port that it has opened, if any, as `DEVICE:PORT:GID_INDEX`.
    #[doc(hidden)] // For `spinwire info`.
    pub fn rdma_port(&self) -> Option<String> {
        self.wire.rdma_port()
    }

    /// Every peer that has a handle, but for the endpoint itself.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.core.peers()
    }

    /// The id and the context of each receive that has yet to match.
    pub fn posted_receives(&self) -> impl Iterator<Item = (OpId, u64)> {
        self.core.posted_receives()
    }

    /// One peer's counters, and the transport that reaches it.
    pub fn peer_stats(&self, peer: Peer) -> Result<PeerStats, Error> {
        self.core.peer_stats(peer)
    }

    /// What the endpoint is waiting for, for a person to read: its peers, posted receives,
    /// unexpected messages and unfinished operations.
    pub fn dump(&self) -> String {
        fmt::from_fn(|f| self.core.dump(f)).to_string()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({:?})", self.address)
    }
}
