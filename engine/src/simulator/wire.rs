//! One host's view of the network, which is as awkward as [`Wire`] allows.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::links::SILENCE;
use super::network::{BLACK_HOLE, EndId, Network, Phase, Request, Segment};
use crate::memory::{Mapping, Piece, SegmentName, Stores};
use crate::protocol::Protocol;
use crate::protocol::inspect::Meaning;
use crate::wire::{
    Access, Direction, Ending, Hold, Import, LaneId, Limits, Parting, Progress, Release, Rkey,
    Role, Trial, Wire,
};
use crate::{Cause, Memory, OpId, Transport};

const TRANSPORTS: [Transport; 3] = [Transport::Tcp, Transport::Shm, Transport::Verbs];

pub struct Port<'a> {
    pub network: &'a mut Network,
    pub host: usize,
}

impl Port<'_> {
    fn end(&self, link: LaneId) -> EndId {
        self.network.hosts[self.host].slots[link.slot as usize].expect("a closed link was used")
    }

    fn has_room(&mut self, end: EndId) -> bool {
        let network = &mut *self.network;
        if network.random.percent(network.scenario.refusals) {
            network.hosts[self.host].woken = true;
            return false;
        }
        let outbound = network.end(end).outbound.iter();
        let staged: usize = outbound
            .filter(|it| it.arrives.is_none())
            .map(Segment::len)
            .sum();
        let room = staged < network.scenario.capacity;
        if !room {
            network.count("full wires");
        }
        room
    }

    fn stage(&mut self, link: LaneId, mut bytes: Vec<u8>, attached: Option<(OpId, Piece)>) {
        let end = self.end(link);
        if self.network.end(end).position < self.network.stream(end).len {
            return self.stage_again(link, &bytes);
        }
        let meaning = Meaning::of(&bytes);
        // These match as soon as their header has come.
        let payload = match meaning {
            Some(Meaning::Message { whole: false, .. } | Meaning::LongBegins(_)) => {
                bytes.split_off(8 + 8 * usize::from(bytes[3]))
            }
            _ => Vec::new(),
        };
        self.add_segment(link, bytes, meaning, None);
        if attached.is_some() || !payload.is_empty() {
            let ending = match meaning {
                Some(Meaning::LongBegins(tag)) => Some(Meaning::LongEnds(tag)),
                Some(Meaning::Message { tag, id, .. }) => Some(Meaning::FragmentEnds(tag, id)),
                _ => None,
            };
            self.add_segment(link, payload, ending, attached);
        }
    }

    fn stage_again(&mut self, link: LaneId, mut bytes: &[u8]) {
        let end = self.end(link);
        while !bytes.is_empty() {
            let (at, stream) = (self.network.end(end).position, self.network.stream(end));
            let until = at + bytes.len() as u64;
            assert!(
                until <= stream.len,
                "once: more is sent again than was sent"
            );
            let next = (stream.meanings.iter().copied()).find(|it| at < it.0 && it.0 <= until);
            let until = next.map_or(until, |it| it.0);
            let part = bytes.split_off(..(until - at) as usize).unwrap_or_default();
            self.network.end(end).position = until;
            self.push(link, part.into(), next.map(|it| it.1), None);
            self.network.count("segments sent again");
        }
    }

    fn say(&mut self, link: LaneId, message: Vec<u8>) {
        let end = self.end(link);
        self.network.end(end).unsaid -= 1;
        if let Some((id, received)) = Protocol::link_in(&message) {
            self.network.connections[end.connection].id = id;
            self.network.end(self.network.far(end)).position = received;
        }
        self.push(link, message, None, None);
    }

    fn add_segment(
        &mut self,
        link: LaneId,
        bytes: Vec<u8>,
        meaning: Option<Meaning>,
        attached: Option<(OpId, Piece)>,
    ) {
        let (end, network) = (self.end(link), &mut *self.network);
        if let Some(Meaning::Message { tag, .. } | Meaning::LongBegins(tag)) = meaning {
            let connection = network.link_of(end);
            network.requests.push(Request::Emit { connection, tag });
        }
        if let Some(Meaning::Goodbye) = meaning {
            network.requests.push(Request::Goodbye(end));
        }
        let stream = network.stream(end);
        stream.len += attached.map_or(bytes.len(), |it| it.1.len) as u64;
        let len = stream.len;
        stream
            .meanings
            .extend(meaning.map(|meaning| (len, meaning)));
        network.end(end).position = len;
        self.push(link, bytes, meaning, attached);
    }

    fn push(
        &mut self,
        link: LaneId,
        bytes: Vec<u8>,
        meaning: Option<Meaning>,
        attached: Option<(OpId, Piece)>,
    ) {
        let (end, network) = (self.end(link), &mut *self.network);
        network.hosts[self.host].emitted += 1;
        let segment = Segment {
            bytes,
            attached,
            zero_copy: network.random.percent(network.scenario.zero_copy),
            transport: link.transport,
            meaning,
            arrives: None,
        };
        network.end(end).outbound.push_back(segment);
    }

    /// What the trial of a path needs next, if anything. Each step is as likely to be the last.
    fn go_on_trying(&mut self, link: LaneId, offer: &[u8]) -> Option<Trial> {
        let (end, network) = (self.end(link), &mut *self.network);
        let is_verbs = TRANSPORTS[usize::from(offer[0])] == Transport::Verbs;
        let longest = network.scenario.verbs.trial.filter(|_| is_verbs)?;
        if network.end(end).trial_due.is_some() {
            return Some(Trial::Time);
        }
        let due = network.now + network.random.up_to(longest);
        match network.random.below(4) {
            0 => network.end(end).trial_due = Some(due),
            1 if end.side == 1 => {
                network.end(end).unsaid += 1;
                network.count("trials");
                return Some(Trial::Dialler(offer.into()));
            }
            _ => return None,
        }
        Some(Trial::Time)
    }

    fn upgrade(&mut self, link: LaneId, code: u8) -> LaneId {
        let end = self.end(link);
        let end = self.network.end(end);
        (end.is_linked, end.link.transport) = (true, TRANSPORTS[usize::from(code)]);
        if end.link.transport == Transport::Shm {
            // Its rings work even if its socket has been lost meanwhile.
            end.phase = Phase::Open;
        }
        end.link
    }

    fn release_attached(&mut self, op: OpId, hurry: bool) -> Hold {
        let (network, mut hold) = (&mut *self.network, Hold::Nobody);
        let mut lingering = None;
        for (connection, both) in network.connections.iter_mut().enumerate() {
            let last = both.ends.len() - 1;
            let far_host = [both.ends[last].host, both.ends[0].host];
            for (end, far_host) in both.ends.iter_mut().zip(far_host) {
                let ours = |it: &&mut Segment| it.attached.is_some_and(|(held, _)| held == op);
                for segment in end.outbound.iter_mut().filter(ours) {
                    if end.host != self.host {
                        break;
                    } else if hurry && segment.arrives.is_none() {
                        segment.detach();
                    } else {
                        hold = Hold::Device;
                        if hurry && end.phase == Phase::Closed {
                            lingering = Some((connection, network.hosts[far_host].site));
                        }
                    }
                }
            }
        }
        if let Some((connection, site)) = lingering {
            network.requests.push(Request::Fault { site });
            network.reset(connection);
        }
        hold
    }
}

impl Wire for Port<'_> {
    fn now(&mut self) -> Instant {
        self.network.now
    }

    fn dial(&mut self, to: SocketAddr) -> Result<LaneId, Cause> {
        let IpAddr::V4(ip) = to.ip() else {
            return Err(Cause::Unreachable);
        };
        let (network, site) = (&mut *self.network, usize::from(ip.octets()[3]));
        network.requests.push(Request::Dial { site });
        let at = network.now + network.random.up_to(network.scenario.delay * 10);
        let listener = (network.hosts.iter()).position(|host| host.site == site && host.listens);
        let refused = Phase::Connecting(at, Err(Cause::Refused));
        let end = if network.walls.contains(&to) {
            network.connect(&[(self.host, refused)])
        } else if network.random.percent(network.scenario.failed_dials) {
            network.requests.push(Request::Fault { site });
            let phase = network
                .random
                .pick(&[Some(refused), Some(Phase::Unanswered), None]);
            network.connect(&[(self.host, phase.ok_or(Cause::System(libc::EMFILE))?)])
        } else if let Some(listener) = listener {
            let dials_us = |end: &EndId| {
                let both = &network.connections[end.connection].ends;
                end.side == 0 && both.get(1).is_some_and(|far| far.host == self.host)
            };
            if network.ends_of(listener).iter().any(dials_us) {
                network.count("crossed dials");
            }
            let connecting = Phase::Connecting(at, Ok(()));
            network.connect(&[(self.host, connecting), (listener, Phase::Unaccepted(at))])
        } else {
            let phase = if site == BLACK_HOLE {
                Phase::Unanswered
            } else {
                refused
            };
            network.connect(&[(self.host, phase)])
        };
        trace!(
            network,
            "{} dials site {site}: connection {}", self.host, end.connection
        );
        network.connections[end.connection].network = ip.octets()[2] - 2;
        Ok(network.give_slot(end))
    }

    fn close(&mut self, link: LaneId, how: Parting) {
        let (end, abruptly) = (self.end(link), how == Parting::Reset);
        trace!(
            self.network,
            "{} closes connection {}: {how:?}", self.host, end.connection
        );
        self.network.hosts[self.host].slots[link.slot as usize] = None;
        self.network.requests.push(Request::Close { end, abruptly });
        self.network.revoke_exports(end.connection);
        self.network.close(end, abruptly);
    }

    fn ending(&mut self, link: LaneId) -> Ending {
        let end = self.end(link);
        let is_relayed = self.network.connections[end.connection].is_relayed;
        let is_reset = self.network.is_reset(end) && !is_relayed;
        match self.network.connections[end.connection].silent_since {
            Some(_) => Ending::Silent(SILENCE),
            None if is_reset => Ending::Abrupt,
            None => Ending::Orderly,
        }
    }

    fn replace_socket(&mut self, link: LaneId, handshake: LaneId) {
        let (lane, socket) = (self.end(link), self.end(handshake));
        self.network.hosts[self.host].slots[handshake.slot as usize] = None;
        self.network.replace_socket(lane, socket);
    }

    fn abilities(&self) -> Vec<u8> {
        b"able".into()
    }

    fn offer(&mut self, _: LaneId, abilities: &[u8]) -> Vec<u8> {
        assert_eq!(abilities, b"able");
        let transport = self.network.random.pick(self.network.scenario.transports);
        Vec::from_iter((0..3).find(|&code| TRANSPORTS[usize::from(code)] == transport))
    }

    fn answer(&mut self, link: LaneId, offer: &[u8], resumes: bool) -> Option<(LaneId, Vec<u8>)> {
        let (end, trial) = (self.end(link), self.go_on_trying(link, offer));
        self.network.end(end).trial = trial;
        if self.network.end(end).trial.is_some() {
            return None;
        }
        let far = self.network.far(end);
        let caller = self.network.end(far).host;
        trace!(
            self.network,
            "{} admits {caller} on connection {}", self.host, far.connection
        );
        self.network.requests.push(Request::Admit { caller });
        self.network.admit(far, resumes);
        let is_shared = TRANSPORTS[usize::from(offer[0])] == Transport::Shm;
        let code = if resumes && is_shared { 0 } else { offer[0] };
        Some((self.upgrade(link, code), vec![code]))
    }

    fn trial(&self, link: LaneId) -> Option<Trial> {
        let EndId { connection, side } = self.end(link);
        self.network.connections[connection].ends[side]
            .trial
            .clone()
    }

    fn offer_again(&mut self, link: LaneId, request: &[u8]) -> Option<Vec<u8>> {
        let (end, is_ready) = (self.end(link), self.go_on_trying(link, request).is_none());
        self.network.end(end).unsaid += u8::from(is_ready);
        is_ready.then(|| request.into())
    }

    fn confirm(&mut self, link: LaneId, answer: &[u8]) -> Option<LaneId> {
        Some(self.upgrade(link, answer[0]))
    }

    fn keep_tcp(&mut self, link: LaneId) {
        let end = self.end(link);
        if end.side == 1 {
            let id = self.network.connections[end.connection].id;
            let resumes = self.network.latest_links.contains_key(&id);
            self.network.admit(end, resumes);
            self.network
                .count(if resumes { "resumed rails" } else { "rails" });
        }
        self.upgrade(link, 0);
    }

    fn limits(&self, link: LaneId) -> Limits {
        self.network.scenario.limits(link.transport)
    }

    /// Half of the lengths meet a long path.
    fn adapt(&mut self, _: LaneId, len: usize, limits: &mut Limits) {
        if limits.attaches && len.is_multiple_of(2) {
            limits.first_fragment = (8 * limits.first_fragment).min(limits.chunk);
            limits.chunk *= 2;
        }
    }

    fn map_region(&mut self, name: SegmentName) -> Option<Mapping> {
        let fails = self
            .network
            .random
            .percent(self.network.scenario.failed_exports);
        self.network
            .count(if fails { "failed mappings" } else { "mappings" });
        Mapping::open(name).filter(|_| !fails)
    }

    fn is_congested(&self) -> bool {
        self.network.has_staged(self.host)
    }

    fn unsent(&mut self, link: LaneId) -> Option<u64> {
        let end = self.end(link);
        let is_staged = |it: &Segment| it.arrives.is_none();
        self.network
            .end(end)
            .outbound
            .iter()
            .any(is_staged)
            .then_some(0)
    }

    fn emit(&mut self, link: LaneId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        let (host, end) = (self.host, self.end(link));
        let is_handshake = self.network.end(end).unsaid > 0;
        if !is_handshake && !self.has_room(end) {
            return false;
        }
        let mut bytes = vec![0; len];
        fill(&mut bytes, Stores::Cached);
        trace!(
            self.network,
            "{host} emits on connection {}: {:?}",
            end.connection,
            &bytes[..len.min(24)]
        );
        match is_handshake {
            true => self.say(link, bytes),
            false => self.stage(link, bytes, None),
        }
        true
    }

    fn attach(
        &mut self,
        link: LaneId,
        header: &[u8],
        op: OpId,
        payload: Piece,
        role: Role,
    ) -> bool {
        let end = self.end(link);
        // As on TCP, a first fragment waits behind no other payload.
        let is_waiting = |it: &Segment| it.arrives.is_none() && it.attached.is_some();
        let is_busy = self.network.end(end).outbound.iter().any(is_waiting);
        let room = !(is_busy && role == Role::FirstFragment) && self.has_room(end);
        if room {
            *self.network.tally.entry("attached bytes").or_default() += payload.len as u64;
            if role == Role::FirstFragment {
                let is_deferred = Meaning::of(header).is_none();
                self.network.count(match is_deferred {
                    true => "deferred fragments",
                    false => "first fragments",
                });
            }
            trace!(
                self.network,
                "{} attaches {} bytes of {op:?}", self.host, payload.len
            );
            self.stage(link, header.into(), Some((op, payload)));
            let segment = self.network.end(end).outbound.back_mut();
            segment.expect("it was just staged").zero_copy &= role != Role::Eager;
        }
        room
    }

    fn export(
        &mut self,
        link: LaneId,
        op: OpId,
        memory: &Memory,
        direction: Direction,
    ) -> Option<Rkey> {
        let end = self.end(link);
        self.network
            .export(end, op, memory.contiguous()?, direction)
    }

    fn import(&mut self, link: LaneId, it: Import<'_>) -> bool {
        let made_for = self.network.exports[it.rkey.0[0] as usize].connection;
        assert_eq!(
            made_for,
            self.end(link).connection,
            "released: a stale rkey was used"
        );
        let memory = it.memory.contiguous().map(|all| all.first(it.len));
        memory.is_some_and(|all| {
            self.network
                .import(self.host, it.op, it.rkey, all, it.direction)
        })
    }

    fn access(&mut self, link: LaneId, access: Access<'_>) -> bool {
        let end = self.end(link);
        self.network.access(end, access)
    }

    fn advance_import(&mut self, link: LaneId, op: OpId) -> Progress {
        let end = self.end(link);
        if let Some(progress) = self.network.advance_access(end, op) {
            return progress;
        }
        (self.network.requests).push(Request::Pulls(op, link.transport));
        self.network.advance_import(self.host, op)
    }

    fn release(&mut self, _: LaneId, op: OpId, why: Release) -> Hold {
        let hold = match self.release_attached(op, why.hurry) {
            Hold::Nobody if self.network.holds_access(self.host, op) => Hold::Device,
            Hold::Nobody => self.network.release_export(self.host, op, why),
            hold => hold,
        };
        match hold {
            Hold::Device => self.network.count("held by a device"),
            Hold::Peer => {
                self.network.count("held by a peer");
                self.network.requests.push(Request::PeerHolds(op));
            }
            Hold::Nobody => {}
        }
        hold
    }
}
