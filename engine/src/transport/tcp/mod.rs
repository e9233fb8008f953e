//! The TCP transport: its connections, and their life from dial or accept to close.
//!
//! Small frames are staged and leave together when the endpoint is polled. Large payloads go
//! straight from and into the user's memory. `turn.rs` is the data path.

mod cadence;
mod congestion;
mod connect;
mod driver;
mod epoll;
mod listener;
mod outbox;
#[cfg(test)]
mod outbox_tests;
mod path;
mod ring;
mod sockets;
mod turn;
mod uring;
mod zero_copy;

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use cadence::NextRead;
use congestion::Congestion;
use connect::Connecting;
use driver::{Driver, Interest, Notice, Token, Transfer};
use listener::{Call, Listener};
use memmap2::MmapMut;
use outbox::Outbox;
use socket2::Socket;
use sockets::{Health, Options};
use zero_copy::Pinned;

use crate::config::Settings;
use crate::memory::Piece;
use crate::wire::{
    self, Ending, Hold, LaneId, Limits, MAX_EAGER, MAX_PAYLOAD, Parting, Release, Role, Sink,
    SocketRequest, Turn,
};
use crate::{Cause, OpId, OpenError, Stats, Transport, ZeroCopy};

const LIMITS: Limits = Limits {
    frame: MAX_PAYLOAD,
    // Past this, the copies into and out of a stage cost more than a send of its own.
    copied: 48 << 10,
    // Past this, they cost a lone message more than the second receive that replaces them.
    short: 16 << 10,
    attached: MAX_EAGER,
    pipelined: MAX_PAYLOAD,
    direct: None,
    chunk: 1 << 20,
    // One packet on loopback. After a longer send, the next gets pages that are still in the
    // receiver's cache, which cost a 640 KiB message a fifth more.
    first_fragment: 60 << 10,
    attaches: true,
};

/// A receiver that is behind reads one frame with each call, and longer ones cost it less for each byte.
const LONGEST_CHUNK: usize = 4 << 20;

/// The local lane has slot zero and no socket, so the listener's watch can use it.
const LISTENER: Token = Token {
    slot: 0,
    generation: 0,
};
const ACCEPTS_PER_TURN: usize = 32;
/// How long a closed connection waits for the other side to close.
const LINGER: Duration = Duration::from_secs(2);
/// How much longer it may take, if the peer's kernel has yet to acknowledge its last bytes.
const LAST_BYTES: Duration = Duration::from_secs(60);
/// No connection stays silent for longer. The protocol spends the rest of `peer_timeout` on new ones.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// When the timers run next, while any connection needs them. The wait is random, so that endpoints
/// which start together do not redial together.
fn next_tick(now: Instant) -> Instant {
    now + Duration::from_micros(150_000 + u64::from(getrandom::u32().unwrap_or(0) % 200_000))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Connecting,
    Handshake,
    /// It carries a lane's frames, or only wake-ups if the lane uses another transport.
    Linked(Transport),
    /// It has been reported lost, and waits to be closed.
    Lost,
    /// The protocol has closed it. What arrives is dropped, and it waits until about this time.
    Lingering(Instant),
}

#[derive(Debug)]
struct Connection {
    socket: Socket,
    token: Token,
    phase: Phase,
    outbox: Outbox,
    /// Whether it is on the list of senders, or waits for room in the kernel.
    sending: bool,
    /// Whether it is on the list of readers, or is being read.
    reading: bool,
    /// Why sending failed. What had arrived is still read before the loss is reported.
    broken: Option<Cause>,
    /// Whether the other end closed it before anything else went wrong.
    has_ended: bool,
    /// How many turns in a row have found nothing to read.
    idle: u32,
    /// Whether it uses BBR. Its peer is taken to do the same.
    is_paced: bool,
    next_read: NextRead,
    /// Whether anything has ever arrived.
    heard: bool,
    /// Whether both ends are on this host.
    is_local: bool,
    /// What its path can hold, if nothing has been sent since the kernel was asked.
    capacity: Option<usize>,
    zero_copy: bool,
    /// The number that the kernel will give its next zero-copy send.
    next_serial: u32,
    /// Whether it has sent anything since it was last seen to be fully acknowledged.
    unchecked: bool,
}

impl Connection {
    /// Whether it has frames that the peer's kernel has yet to acknowledge. Once the
    /// socket is gone, any byte from the peer would reset it and lose them.
    fn is_delivering(&self, timeout: Duration) -> bool {
        matches!(
            self.phase,
            Phase::Lingering(_) | Phase::Linked(Transport::Tcp)
        ) && matches!(
            sockets::health(&self.socket, timeout),
            Health::Sending | Health::Stalled
        )
    }
}

pub(super) struct Tcp {
    driver: Driver,
    listener: Listener,
    connecting: Vec<Connecting>,
    connect_timeout: Duration,
    options: Options,
    zero_copy: ZeroCopy,
    connections: Vec<Option<Connection>>,
    free: Vec<Token>,
    /// The connections that are read each turn. All others have a watch.
    reading: VecDeque<u32>,
    sending: VecDeque<u32>,
    /// How many connections have something to send, whether or not the kernel has room.
    senders: usize,
    /// Whether any lane has ever been agreed on TCP itself.
    has_carried_lane: bool,
    /// Whether this turn collects the driver's notices.
    collect: bool,
    /// Whether the latest notices were for more connections than are read every turn.
    is_crowded: bool,
    /// For how many turns a collection has been due.
    put_off: u32,
    /// Whether this turn has left them to the next.
    passed: bool,
    notices: Vec<Notice>,
    transfers: Vec<Transfer>,
    /// It starts on a page, which makes the kernel's copies into it fastest.
    scratch: MmapMut,
    spare_stages: Vec<Vec<u8>>,
    pinned: Vec<Pinned>,
    /// The sockets of removed connections whose sends the kernel still holds.
    retired: Vec<(Token, Socket)>,
    zero_copy_sends: u64,
    losses: Vec<(LaneId, Cause)>,
    due: Option<Instant>,
}

impl Tcp {
    pub fn open(settings: &Settings) -> Result<Tcp, OpenError> {
        let options = Options {
            silence: settings.peer_timeout.min(LONGEST_SILENCE),
            congestion: Congestion::new(settings.congestion.clone()),
        };
        let mut driver = Driver::open(settings.driver)?;
        let listener = Listener::open(settings, &options)?;
        driver.watch(LISTENER, listener.descriptor(), Interest::Read);
        Ok(Tcp {
            zero_copy: settings.zero_copy,
            driver,
            listener,
            connecting: Vec::new(),
            connect_timeout: settings.connect_timeout,
            options,
            connections: vec![None],
            free: Vec::new(),
            reading: VecDeque::new(),
            sending: VecDeque::new(),
            senders: 0,
            has_carried_lane: false,
            collect: false,
            is_crowded: false,
            put_off: 0,
            passed: false,
            notices: Vec::new(),
            transfers: Vec::with_capacity(driver::BATCH),
            scratch: MmapMut::map_anon(turn::SCRATCH).map_err(OpenError::system("map memory"))?,
            spare_stages: Vec::new(),
            pinned: Vec::new(),
            retired: Vec::new(),
            zero_copy_sends: 0,
            losses: Vec::new(),
            due: None,
        })
    }

    pub fn local_address(&self) -> SocketAddr {
        self.listener.address
    }

    pub fn is_out_of_descriptors(&self) -> bool {
        self.listener.is_out_of_descriptors()
    }

    #[inline(always)]
    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    pub fn next_loss(&mut self) -> Option<(LaneId, Cause)> {
        self.losses.pop()
    }

    fn add(&mut self, socket: Socket, phase: Phase) -> LaneId {
        let token = self.free.pop().unwrap_or_else(|| {
            self.connections.push(None);
            Token {
                slot: self.connections.len() as u32 - 1,
                generation: 0,
            }
        });
        let connecting = phase == Phase::Connecting;
        if connecting {
            self.senders += 1;
            self.driver.watch(token, socket.as_fd(), Interest::Write);
        } else {
            self.reading.push_back(token.slot);
        }
        let outbox = Outbox::default();
        self.connections[token.slot as usize] = Some(Connection {
            socket,
            token,
            phase,
            outbox,
            sending: connecting,
            reading: !connecting,
            broken: None,
            has_ended: false,
            idle: 0,
            is_paced: false,
            next_read: NextRead::Usual,
            heard: false,
            is_local: false,
            capacity: None,
            zero_copy: false,
            next_serial: 0,
            unchecked: false,
        });
        LaneId::new(token.slot, Transport::Tcp)
    }

    fn accept(&mut self, sink: &mut impl Sink) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listener.next_call() {
                Call::Caller(socket, from) => {
                    sink.accepted(self.add(socket, Phase::Handshake), from)
                }
                Call::Dropped => {}
                Call::Nobody => break,
                // The timer tries again.
                Call::Starved => return self.start_timer(),
            }
        }
        self.driver
            .watch(LISTENER, self.listener.descriptor(), Interest::Read);
    }

    /// The handshake has chosen a transport for this connection's lane.
    pub fn establish(&mut self, LaneId { slot, transport }: LaneId) {
        if let Some(connection) = self.connections[slot as usize]
            .as_mut()
            .filter(|connection| connection.phase == Phase::Handshake)
        {
            connection.phase = Phase::Linked(transport);
            if transport != Transport::Tcp {
                return;
            }
            connection.is_local = path::is_local(&connection.socket);
            if !connection.is_local {
                self.options.congestion.leave_host(&connection.socket);
            }
            connection.is_paced = congestion::is_paced(&connection.socket);
            // Within a host the kernel always copies, so zero copy would only add the cost of its reports.
            let gains = !connection.is_local && self.zero_copy == ZeroCopy::Auto;
            connection.zero_copy = (gains || self.zero_copy == ZeroCopy::Always)
                && zero_copy::enable(&connection.socket);
            self.has_carried_lane = true;
        }
    }

    pub fn ending(&self, slot: u32) -> Ending {
        match &self.connections[slot as usize] {
            Some(it) if it.has_ended => Ending::Orderly,
            Some(it) if it.broken == Some(Cause::Silent) => Ending::Silent(self.options.silence),
            _ => Ending::Abrupt,
        }
    }

    /// Has the socket of the handshake in slot `from` serve a lane on another transport.
    pub fn replace_socket(&mut self, lane: LaneId, from: u32) {
        // The verdict leaves first. A connection this young has room for it.
        self.send_staged();
        let slots = [lane.slot as usize, from as usize];
        let Ok([Some(kept), Some(new)]) = self.connections.get_disjoint_mut(slots) else {
            return;
        };
        self.driver.forget(kept.token, kept.socket.as_fd());
        self.driver.forget(new.token, new.socket.as_fd());
        std::mem::swap(&mut kept.socket, &mut new.socket);
        kept.token.generation = kept.token.generation.wrapping_add(1);
        (kept.phase, kept.outbox) = (Phase::Linked(lane.transport), Outbox::default());
        (kept.broken, kept.has_ended, kept.reading) = (None, false, true);
        self.senders -= usize::from(std::mem::take(&mut kept.sending));
        self.sending.retain(|&other| other != lane.slot);
        self.reading.retain(|&other| other != lane.slot);
        self.reading.push_back(lane.slot);
        self.losses.retain(|(lost, _)| lost.slot != lane.slot);
        self.close_socket(from, Parting::Reset);
        // A wake-up may have been lost with the old socket.
        self.serve(&mut vec![SocketRequest::Wake(lane.slot)]);
    }

    fn lose(&mut self, slot: u32, cause: Cause) {
        let Some(connection) = &mut self.connections[slot as usize] else {
            return;
        };
        let transport = match connection.phase {
            Phase::Lost => return,
            Phase::Lingering(_) => return self.remove(slot, Parting::Graceful),
            Phase::Linked(transport) => transport,
            Phase::Connecting | Phase::Handshake => Transport::Tcp,
        };
        connection.phase = Phase::Lost;
        self.losses.push((
            LaneId { slot, transport },
            *connection.broken.get_or_insert(cause),
        ));
    }

    fn close_socket(&mut self, slot: u32, how: Parting) {
        self.losses.retain(|(lane, _)| lane.slot != slot);
        let Some(connection) = &mut self.connections[slot as usize] else {
            return;
        };
        if how == Parting::Reset
            || connection.broken.is_some()
            || connection.phase == Phase::Connecting
        {
            return self.remove(slot, Parting::Reset);
        }
        // A caller that never got a lane keeps no descriptor. Its last message leaves at once.
        if connection.phase == Phase::Handshake {
            if connection.sending {
                self.send_staged();
            }
            return self.remove(slot, Parting::Graceful);
        }
        // Closing with unread input would reset the connection and lose its last bytes.
        connection.phase = Phase::Lingering(Instant::now() + LINGER);
        connection.outbox.detach(|_| true);
        if connection.outbox.is_empty() {
            let _ = connection.socket.shutdown(Shutdown::Write);
        }
        self.start_timer();
    }

    fn remove(&mut self, slot: u32, how: Parting) {
        self.unpin(slot);
        let Some(Connection {
            socket,
            token,
            sending,
            ..
        }) = self.connections[slot as usize].take()
        else {
            return;
        };
        self.senders -= usize::from(sending);
        self.driver.forget(token, socket.as_fd());
        let is_pinned = self.pinned.iter().any(|pinned| pinned.token == token);
        if how == Parting::Reset || is_pinned {
            sockets::reset(&socket);
        } else {
            // A forked child's copy of the descriptor must not keep the connection open.
            let _ = socket.shutdown(Shutdown::Write);
        }
        if is_pinned {
            self.retired.push((token, socket));
            self.start_timer();
        }
        self.reading.retain(|&other| other != slot);
        self.sending.retain(|&other| other != slot);
        self.free.push(Token {
            slot,
            generation: token.generation.wrapping_add(1),
        });
    }

    pub fn is_delivering(&self) -> bool {
        (self.connections.iter().flatten())
            .any(|connection| connection.is_delivering(self.options.silence))
    }

    /// Does what the other transports have asked of their lanes' sockets.
    #[cold]
    fn serve(&mut self, requests: &mut Vec<SocketRequest>) {
        for request in requests.drain(..) {
            match request {
                SocketRequest::Wake(slot) => _ = self.stage(slot, 1).map(|byte| byte.fill(0)),
                SocketRequest::Close(slot) => self.close_socket(slot, Parting::Graceful),
            }
        }
    }

    fn start_timer(&mut self) {
        self.due.get_or_insert_with(|| next_tick(Instant::now()));
    }

    pub fn fire_timers(&mut self, now: Instant, sink: &mut impl Sink) {
        let mut again = self.redial(now) | self.unpin_retired();
        for slot in 0..self.connections.len() as u32 {
            let Some(connection) = &mut self.connections[slot as usize] else {
                continue;
            };
            match connection.phase {
                Phase::Lingering(until) => {
                    let delivers = || connection.is_delivering(self.options.silence);
                    if now < until || now < until + LAST_BYTES && delivers() {
                        again = true;
                    } else {
                        self.remove(slot, Parting::Graceful);
                    }
                }
                _ if connection.unchecked => {
                    match sockets::health(&connection.socket, self.options.silence) {
                        Health::Quiet => connection.unchecked = false,
                        Health::Sending => again = true,
                        Health::Stalled => {
                            again = true;
                            if let Phase::Handshake | Phase::Linked(Transport::Tcp) =
                                connection.phase
                            {
                                sink.stalled(LaneId::new(slot, Transport::Tcp));
                            }
                        }
                        Health::Silent => self.lose(slot, Cause::Silent),
                    }
                }
                _ => {}
            }
        }
        if self.listener.take_pause() {
            self.notices.push(Notice(LISTENER, Interest::Read));
        }
        self.due = again.then(|| next_tick(now));
    }
}

impl wire::Transport for Tcp {
    fn close(&mut self, slot: u32, how: Parting) -> bool {
        self.close_socket(slot, how);
        false
    }

    fn shut_down(&mut self, sockets: &mut Vec<SocketRequest>) {
        self.serve(sockets);
        self.driver.forget(LISTENER, self.listener.descriptor());
        self.listener.shut_down();
        (0..self.connections.len() as u32).for_each(|slot| self.remove(slot, Parting::Graceful));
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    /// A first fragment that fills the path is still leaving when its CTS comes. And a frame may be as
    /// long as the socket's queue, which what follows has to wait for anyway.
    fn adapt(&mut self, slot: u32, len: usize, limits: &mut Limits) {
        if len > limits.first_fragment
            && let Some(connection) = &mut self.connections[slot as usize]
            && !connection.is_local
        {
            let ask = || path::capacity(&connection.socket).unwrap_or(0);
            let capacity = *connection.capacity.get_or_insert_with(ask);
            limits.first_fragment = limits.first_fragment.max(capacity);
            limits.chunk = limits.chunk.max((2 * capacity).min(LONGEST_CHUNK));
        }
    }

    #[inline(always)]
    fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        self.stage(slot, len)
    }

    fn attach(&mut self, slot: u32, header: &[u8], op: OpId, payload: Piece, role: Role) -> bool {
        self.stage_payload(slot, header, op, payload, role)
    }

    #[inline(always)]
    fn flush(&mut self, sockets: &mut Vec<SocketRequest>) {
        if !sockets.is_empty() {
            self.serve(sockets);
        }
        if !self.sending.is_empty() {
            self.send_staged();
        }
    }

    #[inline(always)]
    fn has_staged(&self) -> bool {
        self.senders > 0
    }

    fn unsent(&mut self, slot: u32) -> Option<u64> {
        self.connections[slot as usize].as_ref()?.outbox.unsent()
    }

    fn release(&mut self, slot: u32, op: OpId, why: Release) -> Hold {
        self.release_payload(slot, op, why.hurry)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, _: &mut Vec<SocketRequest>) {
        if self.wants_turn(*turn) {
            turn.moved |= self.turn(sink);
        }
    }

    /// Only a caller or a peer's death could then give it anything to do.
    #[inline(always)]
    fn is_unused(&self) -> bool {
        !self.has_carried_lane && self.reading.is_empty() && self.sending.is_empty()
    }

    #[inline(always)]
    fn skimps(&self) -> bool {
        self.driver.asks_by_turns()
    }

    #[inline(always)]
    fn due(&self) -> Option<Instant> {
        self.due
    }

    fn arm(&mut self, sockets: &mut Vec<SocketRequest>) -> bool {
        self.flush(sockets);
        self.watch_all()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.driver.descriptor())
    }

    fn add_stats(&self, stats: &mut Stats) {
        let connections = self.connections.iter().flatten();
        let attached = connections.map(|connection| connection.outbox.attached().len());
        stats.in_use.fragments += self.pinned.len() + attached.sum::<usize>();
        (stats.driver, stats.zero_copy_sends) = (self.driver.chosen(), self.zero_copy_sends);
        stats.system_calls = self.driver.system_calls();
    }
}
