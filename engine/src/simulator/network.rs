//! Connections between simulated hosts: the kernel's part of the world.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use super::Tally;
use super::bytes::{overlap, read};
use super::direct::Export;
use super::links::{SILENCE, Stream};
use super::one_sided::Flight;
use super::scenario::{Random, Scenario};
use crate::memory::Piece;
use crate::protocol::inspect::Meaning;
use crate::wire::{LaneId, Trial};
use crate::{Cause, OpId, Rights, Transport};

/// The last byte of an IP address is a site, or one of these.
pub const BLACK_HOLE: usize = 100;
pub const NOBODY: usize = 101;

pub fn socket_of(site: usize) -> SocketAddr {
    socket_on(0, site)
}

/// Every site is on two networks, though its address may list only the first.
pub fn socket_on(network: u8, site: usize) -> SocketAddr {
    ([192, 0, 2 + network, site as u8], 7000).into()
}

/// One end of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndId {
    pub connection: usize,
    pub side: usize,
}

pub struct Segment {
    pub bytes: Vec<u8>,
    /// Memory that stands for `bytes` until it is copied.
    pub attached: Option<(OpId, Piece)>,
    pub zero_copy: bool,
    pub transport: Transport,
    pub meaning: Option<Meaning>,
    /// When it can be read; `None` while it is only staged.
    pub arrives: Option<Instant>,
}

impl Segment {
    pub fn len(&self) -> usize {
        self.attached
            .map_or(self.bytes.len(), |(_, piece)| piece.len)
    }

    pub fn detach(&mut self) {
        if let Some((_, piece)) = self.attached.take() {
            self.bytes = read(piece);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It hears at this time whether the dial worked.
    Connecting(Instant, Result<(), Cause>),
    Unanswered,
    Unaccepted(Instant),
    Open,
    /// It is the socket of a lane in shared memory that began on another connection.
    Socket,
    Lost,
    Closed,
}

pub struct End {
    pub host: usize,
    pub link: LaneId,
    pub phase: Phase,
    pub outbound: VecDeque<Segment>,
    /// How many of its handshake's two messages it has yet to send, and whether it has become a lane.
    pub unsaid: u8,
    pub is_linked: bool,
    /// Where it is in its link's stream.
    pub position: u64,
    /// In shared memory: the socket that has replaced its own, and whether it knows of that one's end.
    pub socket: Option<EndId>,
    pub has_been_told: bool,
    pub next_stall: Option<Instant>,
    /// What the trial of its path last needed, and when a wait in that is over.
    pub trial: Option<Trial>,
    pub trial_due: Option<Instant>,
}

/// The dialler's end is first. A host's lane to itself has only that one.
pub struct Connection {
    pub ends: Vec<End>,
    pub reset: bool,
    /// Only the socket beside its shared memory has been reset.
    pub is_cut: bool,
    /// A relay has turned its reset into an orderly close at both ends.
    pub is_relayed: bool,
    pub silent_since: Option<Instant>,
    /// Its link's id, and that link's first connection.
    pub id: u64,
    pub link: usize,
    pub network: u8,
}

/// One life of one endpoint.
pub struct Host {
    pub site: usize,
    pub listens: bool,
    pub dead: bool,
    pub slots: Vec<Option<EndId>>,
    /// Whether anything has happened that would end its sleep.
    pub woken: bool,
    /// How many frames it has emitted.
    pub emitted: u64,
}

/// What a protocol has asked of its wire, for the rules to judge.
pub enum Request {
    Dial {
        site: usize,
    },
    Admit {
        caller: usize,
    },
    Emit {
        connection: usize,
        tag: u64,
    },
    Goodbye(EndId),
    Close {
        end: EndId,
        abruptly: bool,
    },
    /// The wire itself has failed a dial or reset a connection.
    Fault {
        site: usize,
    },
    PeerHolds(OpId),
    /// A direct transfer has taken a step.
    Pulls(OpId, Transport),
}

pub enum Input {
    Connected,
    Stalled,
    /// A wait in a trial is over.
    Tried,
    Bytes(Vec<u8>, Vec<Meaning>),
    Lost(Cause),
}

pub struct Network {
    pub start: Instant,
    pub now: Instant,
    pub random: Random,
    pub scenario: Scenario,
    pub hosts: Vec<Host>,
    pub connections: Vec<Connection>,
    /// By link and sender.
    pub streams: BTreeMap<(usize, usize), Stream>,
    pub latest_links: BTreeMap<u64, usize>,
    /// How many bytes have been read between hosts, and after how many a connection is to be cut.
    pub bytes_read: usize,
    pub cut_at: Option<usize>,
    pub exports: Vec<Export>,
    /// The open regions that peers may borrow, by host and key.
    pub loans: BTreeMap<(usize, u64), (Piece, Rights)>,
    pub flights: Vec<Flight>,
    /// Where a firewall refuses every call to a live endpoint.
    pub walls: Vec<SocketAddr>,
    pub requests: Vec<Request>,
    pub tally: Tally,
    pub traced: bool,
}

impl Network {
    pub fn new(seed: u64, traced: bool) -> Network {
        let (mut random, start) = (Random(seed), Instant::now());
        Network {
            start,
            now: start,
            scenario: Scenario::new(&mut random),
            random,
            hosts: Vec::new(),
            connections: Vec::new(),
            streams: BTreeMap::new(),
            latest_links: BTreeMap::new(),
            bytes_read: 0,
            cut_at: None,
            exports: Vec::new(),
            loans: BTreeMap::new(),
            flights: Vec::new(),
            walls: Vec::new(),
            requests: Vec::new(),
            tally: Tally::new(),
            traced,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn add_host(&mut self, site: usize) -> usize {
        let host = self.hosts.len();
        self.hosts.push(Host {
            site,
            listens: true,
            dead: false,
            slots: Vec::new(),
            woken: true,
            emitted: 0,
        });
        let end = self.connect(&[(host, Phase::Open)]);
        self.give_slot(end);
        (self.end(end).link, self.end(end).unsaid) = (LaneId::LOCAL, 0);
        host
    }

    /// Returns the first end.
    pub fn connect(&mut self, ends: &[(usize, Phase)]) -> EndId {
        let end = |&(host, phase)| End {
            host,
            link: LaneId::LOCAL,
            phase,
            outbound: VecDeque::new(),
            unsaid: 2,
            is_linked: false,
            position: 0,
            socket: None,
            has_been_told: false,
            next_stall: None,
            trial: None,
            trial_due: None,
        };
        self.connections.push(Connection {
            ends: ends.iter().map(end).collect(),
            reset: false,
            is_cut: false,
            is_relayed: false,
            silent_since: None,
            id: 0,
            network: 0,
            link: self.connections.len(),
        });
        EndId {
            connection: self.connections.len() - 1,
            side: 0,
        }
    }

    /// Reuses the lowest free slot, so that a stale mention of one does harm.
    pub fn give_slot(&mut self, end: EndId) -> LaneId {
        let host = self.end(end).host;
        let slots = &mut self.hosts[host].slots;
        let slot = slots
            .iter()
            .position(Option::is_none)
            .unwrap_or(slots.len());
        slots.resize(slots.len().max(slot + 1), None);
        slots[slot] = Some(end);
        self.end(end).link = LaneId {
            slot: slot as u32,
            transport: Transport::Tcp,
        };
        self.end(end).link
    }

    pub fn end(&mut self, id: EndId) -> &mut End {
        &mut self.connections[id.connection].ends[id.side]
    }

    pub fn far(&self, id: EndId) -> EndId {
        let side = self.connections[id.connection].ends.len() - 1 - id.side;
        EndId { side, ..id }
    }

    pub fn ends_of(&self, host: usize) -> Vec<EndId> {
        let mut found = Vec::new();
        for (connection, both) in self.connections.iter().enumerate() {
            let ours = (both.ends.iter().zip(0..)).filter(|(end, _)| end.host == host);
            let live = ours.filter(|(end, _)| !matches!(end.phase, Phase::Closed | Phase::Socket));
            found.extend(live.map(|(_, side)| EndId { connection, side }));
        }
        found
    }

    fn wake(&mut self, end: EndId) {
        let host = self.end(end).host;
        self.hosts[host].woken = true;
    }

    /// Hands the kernel as much of what is staged as it has room for.
    pub fn flush(&mut self, id: EndId, mut room: usize) -> bool {
        let (arrives, far) = (
            self.now + self.random.up_to(self.scenario.delay),
            self.far(id),
        );
        let unheard = self.end(far).phase == Phase::Closed || self.connections[id.connection].reset;
        let end = self.end(id);
        if !matches!(end.phase, Phase::Open | Phase::Lost) {
            return false;
        }
        let mut moved = false;
        for segment in &mut end.outbound {
            if segment.arrives.is_none() && (room > 0 || unheard) {
                (segment.arrives, moved) = (Some(arrives), true);
                if !segment.zero_copy {
                    segment.detach();
                }
            }
            room = room.saturating_sub(segment.len());
        }
        if unheard && moved {
            end.outbound
                .retain(|segment| segment.arrives != Some(arrives));
        }
        if moved {
            self.wake(id);
        }
        moved
    }

    /// What the host would learn about this end now.
    pub fn input(&mut self, id: EndId) -> Option<Input> {
        let (now, far, reset) = (self.now, self.far(id), self.is_reset(id));
        let (phase, transport) = (self.end(id).phase, self.end(id).link.transport);
        let input = match phase {
            Phase::Connecting(at, result) if at <= now => {
                result.map_or_else(Input::Lost, |()| Input::Connected)
            }
            Phase::Open if self.end(id).trial_due.take_if(|at| *at <= now).is_some() => {
                Input::Tried
            }
            Phase::Open if self.connections[id.connection].silent_since.is_some() => {
                self.silent_input(id)?
            }
            Phase::Open => {
                let ended = self.has_ended(id) && !self.end(id).has_been_told;
                let is_held_back = self.holds_back(id);
                let is_next = |it: &Segment| it.transport == transport && !is_held_back(it);
                match self.end(far).outbound.front() {
                    Some(next) if is_next(next) && next.arrives.is_some() => {
                        self.read(far, transport)?
                    }
                    // The handshake has yet to turn to the transport that the rest is on.
                    Some(next) if !is_next(next) && !reset => return None,
                    _ => ended.then_some(Input::Lost(Cause::Reset))?,
                }
            }
            _ => return None,
        };
        let (lost, end) = (matches!(input, Input::Lost(_)), self.end(id));
        end.has_been_told |= lost;
        end.phase = if lost && transport != Transport::Shm {
            Phase::Lost
        } else {
            Phase::Open
        };
        self.wake(id);
        Some(input)
    }

    /// The model hears a frame as it is read, so none may wait behind the verdict of a new lane.
    fn holds_back(&mut self, reader: EndId) -> impl Fn(&Segment) -> bool + use<> {
        let is_early = self.link_of(reader) != reader.connection && !self.end(reader).is_linked;
        move |segment| is_early && segment.meaning.is_some()
    }

    fn read(&mut self, from: EndId, transport: Transport) -> Option<Input> {
        let most = match self.random.percent(self.scenario.short_reads) {
            true => 1 + self.random.below(60),
            false => usize::MAX,
        };
        let is_remote = self.far(from) != from;
        let cut_at = self.cut_at.filter(|_| is_remote);
        let most = cut_at.map_or(most, |at| most.min(at - self.bytes_read));
        let is_held_back = self.holds_back(self.far(from));
        let (now, mut bytes, mut meanings) = (self.now, Vec::new(), Vec::new());
        let outbound = &mut self.end(from).outbound;
        while let Some(next) = outbound.front_mut()
            && next.transport == transport
            && next.arrives.is_some_and(|at| at <= now)
            && bytes.len() < most
            && !is_held_back(next)
        {
            let len = next.len().min(most - bytes.len());
            match &mut next.attached {
                Some((_, piece)) => {
                    bytes.extend(read(piece.first(len)));
                    *piece = piece.skip(len);
                }
                None => bytes.extend(next.bytes.drain(..len)),
            }
            if next.len() == 0 {
                meanings.extend(next.meaning);
                outbound.pop_front();
            }
        }
        if bytes.is_empty() {
            return None;
        }
        self.bytes_read += usize::from(is_remote) * bytes.len();
        if self.cut_at.take_if(|at| *at == self.bytes_read).is_some() {
            self.end(from).outbound.clear();
            self.cut(from);
        }
        self.wake(from);
        Some(Input::Bytes(bytes, meanings))
    }

    /// Loses all but a random start of what is on its way. Shared memory keeps what was written.
    pub fn reset(&mut self, connection: usize) {
        self.connections[connection].reset = true;
        for end in &mut self.connections[connection].ends {
            let sent = end
                .outbound
                .iter()
                .filter(|it| it.arrives.is_some())
                .count();
            let shared = end.outbound.front().map(|it| it.transport) == Some(Transport::Shm);
            let kept = if shared {
                sent
            } else {
                self.random.below(sent + 1)
            };
            end.outbound.truncate(kept);
            end.outbound.iter_mut().for_each(Segment::detach);
            self.hosts[end.host].woken = true;
        }
    }

    pub fn close(&mut self, id: EndId, abruptly: bool) {
        if let Some(socket) = self.end(id).socket.take() {
            self.close(socket, abruptly);
        }
        if abruptly || !matches!(self.end(id).phase, Phase::Open | Phase::Socket) {
            self.reset(id.connection);
        } else {
            let staged = self
                .end(id)
                .outbound
                .iter_mut()
                .filter(|it| it.arrives.is_none());
            staged.for_each(Segment::detach);
            self.flush(id, usize::MAX);
        }
        self.end(id).phase = Phase::Closed;
        let far = self.far(id);
        self.end(far).outbound.clear();
        self.wake(far);
    }

    /// The process ends. What it had only staged is lost.
    pub fn kill(&mut self, host: usize) {
        (self.hosts[host].listens, self.hosts[host].dead) = (false, true);
        for end in self.connections.iter_mut().flat_map(|both| &mut both.ends) {
            if end.host == host {
                end.outbound.retain(|segment| segment.arrives.is_some());
                end.outbound.iter_mut().for_each(Segment::detach);
            }
        }
        for end in self.ends_of(host) {
            let abruptly = self.random.percent(50);
            self.close(end, abruptly);
        }
    }

    fn segments(&self) -> impl Iterator<Item = (&End, &Segment)> {
        let ends = self.connections.iter().flat_map(|both| &both.ends);
        ends.flat_map(|end| end.outbound.iter().map(move |segment| (end, segment)))
    }

    pub fn has_staged(&self, host: usize) -> bool {
        self.segments()
            .any(|(end, segment)| end.host == host && segment.arrives.is_none())
    }

    /// The memory that a kernel, a NIC or a peer may yet touch.
    pub fn held(&self) -> impl Iterator<Item = Piece> {
        let attached = self.segments().filter_map(|(_, it)| Some(it.attached?.1));
        let parties = self.exports.iter().flat_map(Export::parties);
        let parties = parties.chain(self.flights.iter().map(|it| it.origin));
        let living = parties.filter(|party| !self.hosts[party.host].dead);
        attached.chain(living.map(|party| party.memory))
    }

    pub fn holds(&self, memory: Piece) -> bool {
        self.held().any(|held| overlap(held, memory))
    }

    /// When something that is on its way next arrives.
    pub fn due(&self) -> Option<Instant> {
        let ends = self.connections.iter().flat_map(|both| &both.ends);
        let dials = ends.filter_map(|end| match end.phase {
            Phase::Connecting(at, _) | Phase::Unaccepted(at) => Some(at),
            _ => None,
        });
        let arrivals = self.segments().filter_map(|(_, segment)| segment.arrives);
        let silences = self.connections.iter().flat_map(|both| {
            let open = both.ends.iter().filter(|end| end.phase == Phase::Open);
            open.flat_map(|end| {
                [
                    end.next_stall,
                    end.trial_due,
                    both.silent_since.map(|since| since + SILENCE),
                ]
            })
        });
        dials
            .chain(arrivals)
            .chain(silences.flatten())
            .filter(|&at| at > self.now)
            .min()
    }
}
