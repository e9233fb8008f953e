//! The dialling side of the handshake.
//!
//! A peer's addresses are tried in turn without waiting for each to fail, and the first to show
//! the right instance is kept. Only connecting has a time limit: once the kernel there has
//! taken the hello, a peer that is merely busy may take as long as it likes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::Core;
use super::handshake::{Role, Step, say};
use super::hello::{self, Greeting, Secret, Terms, credential, verdict};
use crate::wire::{Parting, Wire};
use crate::{Address, Cause, Error, Peer};

/// The wait before the next address is tried, and before a crossed dial is tried again.
const STAGGER: Duration = Duration::from_millis(200);
/// How long a receive waits for its peer to call before it dials to see whether the peer lives.
/// With the default `connect_timeout`, it leaves a dead address found out within five seconds.
const RECEIVE_PATIENCE: Duration = Duration::from_millis(500);
/// How often a dial starts over after being hung up on, as a busy listener does to a slow caller.
const MAX_RESTARTS: u32 = 8;

#[derive(Debug)]
pub(super) struct Dial {
    /// The handle whose address it calls. That may have become a follower since.
    pub begun_by: Peer,
    address: Address,
    code: u8,
    secret: Secret,
    /// The instance that a token names.
    expected: Option<u64>,
    addresses: Vec<SocketAddr>,
    tried: usize,
    next_try: Instant,
    /// When connecting fails, counted from the last address tried.
    deadline: Option<Instant>,
    /// The slots of the connections under way.
    attempts: Vec<u32>,
    restarts: u32,
    cause: Option<Cause>,
    pub proof_sent: bool,
}

impl Dial {
    pub fn forget_attempt(&mut self, slot: u32) {
        self.attempts.retain(|&attempt| attempt != slot);
        self.proof_sent &= !self.attempts.is_empty();
    }

    /// Keeps the cause that tells most: one from a spinwire endpoint over one from the network.
    fn note(&mut self, cause: Cause) {
        let rank = |cause| match cause {
            Cause::System(_) => 0,
            Cause::Unreachable | Cause::Silent => 1,
            Cause::Refused | Cause::Reset => 2,
            Cause::NotSpinwire | Cause::WrongEndpoint => 3,
            _ => 4,
        };
        self.cause = self
            .cause
            .into_iter()
            .chain([cause])
            .rev()
            .max_by_key(|&cause| rank(cause));
    }
}

impl Core {
    pub(super) fn dial_now(&mut self, wire: &mut impl Wire, index: u32) {
        if self.peers[index]
            .dial
            .as_ref()
            .is_none_or(|dial| dial.deadline.is_none())
        {
            let now = wire.now();
            self.plan_dial(index, now);
            self.try_addresses(wire, index, now);
        }
    }

    pub(super) fn dial_later(&mut self, wire: &mut impl Wire, index: u32) {
        if self.peers[index].dial.is_none() {
            self.plan_dial(index, wire.now() + RECEIVE_PATIENCE);
        }
    }

    fn plan_dial(&mut self, index: u32, next_try: Instant) {
        if let Some(address) = self.peers[index].address.clone() {
            self.plan_dial_to(index, address, next_try);
        }
    }

    /// A dial has failed. If the peer is also known by an address with its token, that is tried.
    fn plan_other_dial(&mut self, index: u32, now: Instant) -> bool {
        let peer = &self.peers[index];
        let other = peer.other_address.as_deref().or(peer.address.as_ref());
        let untried = |it: &&Address| peer.dial.as_ref().is_some_and(|dial| dial.address != **it);
        let other = other.filter(|it| it.token.is_some()).filter(untried);
        let Some(other) = other.filter(|_| self.may_dial_peer(peer.handle)) else {
            return false;
        };
        self.plan_dial_to(index, other.clone(), now);
        true
    }

    fn plan_dial_to(&mut self, index: u32, address: Address, next_try: Instant) {
        let (code, secret) = match (&address.token, self.setup.key) {
            (Some(token), _) => (credential::TOKEN, hello::secret_of(token)),
            (None, Some(key)) => (credential::KEY, key),
            (None, None) => (credential::NONE, Secret::default()),
        };
        let addresses = match address.host != 0 && address.host == self.setup.host {
            true => vec![
                (Ipv4Addr::LOCALHOST, address.port).into(),
                (Ipv6Addr::LOCALHOST, address.port).into(),
            ],
            false => address.sockets.clone(),
        };
        let dial = Dial {
            begun_by: self.peers[index].handle,
            code,
            secret,
            expected: address.token.as_ref().map(hello::instance_of),
            address,
            addresses,
            tried: 0,
            next_try,
            deadline: None,
            attempts: Vec::new(),
            restarts: 0,
            cause: None,
            proof_sent: false,
        };
        self.install_dial(index, Box::new(dial));
    }

    fn install_dial(&mut self, index: u32, dial: Box<Dial>) {
        if self.peers[index].dial.replace(dial).is_none() {
            self.connections.dialling.push(index);
        }
        self.connections_changed();
    }

    fn take_dial(&mut self, index: u32) -> Option<Box<Dial>> {
        let dial = self.peers[index].dial.take()?;
        self.connections.dialling.retain(|&peer| peer != index);
        self.connections_changed();
        Some(dial)
    }

    pub(super) fn abandon_dial(&mut self, wire: &mut impl Wire, index: u32) {
        if let Some(dial) = self.take_dial(index) {
            self.close_attempts(wire, &dial.attempts, |_, _| true);
        }
    }

    /// Gives up a dial with no link in its place, and ends what waited for it with `error`.
    pub(super) fn stop_dialling(&mut self, wire: &mut impl Wire, index: u32, error: Error) {
        self.abandon_dial(wire, index);
        self.fail_backlog(index, error);
        self.peers.disband(index);
    }

    /// Closes the attempts for which `chosen(slot, connected)`.
    fn close_attempts(
        &mut self,
        wire: &mut impl Wire,
        attempts: &[u32],
        chosen: impl Fn(u32, bool) -> bool,
    ) {
        for &slot in attempts {
            if let Some(handshake) = self.handshake_mut(slot)
                && let Role::Dialler { connected, .. } = handshake.role
                && chosen(slot, connected)
            {
                let link = handshake.link;
                self.close_connection(wire, link, Parting::Reset);
            }
        }
    }

    /// Tries the addresses that are due, and fails the dials that have none left.
    /// Returns when there will be more to do.
    pub(super) fn run_dials(&mut self, wire: &mut impl Wire, now: Instant) -> Option<Instant> {
        let dialling = self.connections.dialling.clone();
        dialling
            .into_iter()
            .filter_map(|index| self.run_dial(wire, index, now))
            .min()
    }

    fn run_dial(&mut self, wire: &mut impl Wire, index: u32, now: Instant) -> Option<Instant> {
        self.try_addresses(wire, index, now);
        let dial = self.peers[index].dial.as_mut()?;
        if dial.tried < dial.addresses.len() && !dial.proof_sent {
            return Some(dial.next_try);
        }
        let deadline = dial.deadline.filter(|&deadline| deadline > now);
        if deadline.is_none() && !dial.attempts.is_empty() {
            dial.note(Cause::Unreachable);
            let attempts = dial.attempts.clone();
            self.close_attempts(wire, &attempts, |_, connected| !connected);
        }
        let dial = self.peers[index].dial.as_ref()?;
        if dial.attempts.is_empty() {
            let cause = dial.cause.unwrap_or(Cause::Unreachable);
            if self.plan_other_dial(index, now) {
                return self.run_dial(wire, index, now);
            }
            self.peer_lost(wire, index, cause);
            return None;
        }
        deadline
    }

    fn try_addresses(&mut self, wire: &mut impl Wire, index: u32, now: Instant) {
        while let Some(dial) = &mut self.peers[index].dial
            && !dial.proof_sent
            // Once an address has failed outright, the next need not wait its turn.
            && (dial.next_try <= now || dial.tried > 0 && dial.attempts.is_empty())
            && let Some(&address) = dial.addresses.get(dial.tried)
        {
            // Trying several addresses must not take longer than trying one.
            let spent = STAGGER * dial.tried as u32;
            dial.deadline = Some(
                now + self
                    .setup
                    .connect_timeout
                    .saturating_sub(spent)
                    .max(self.setup.connect_timeout / 2),
            );
            (dial.tried, dial.next_try) = (dial.tried + 1, now + STAGGER);
            match wire.dial(address) {
                Ok(link) => {
                    dial.attempts.push(link.slot);
                    self.peers[index].traffic.dials += 1;
                    let hello = self.greeting(&[]);
                    say(wire, link, &hello);
                    self.begin_handshake(
                        link,
                        Role::Dialler {
                            peer: index,
                            connected: false,
                        },
                        hello,
                    );
                }
                Err(cause) => dial.note(cause),
            }
        }
    }

    pub(super) fn attempt_failed(&mut self, index: u32, connected: bool, cause: Cause) {
        let Some(dial) = &mut self.peers[index].dial else {
            return;
        };
        dial.note(cause);
        if connected
            && cause == Cause::Reset
            && dial.attempts.is_empty()
            && dial.restarts < MAX_RESTARTS
        {
            (dial.restarts, dial.tried, dial.cause) = (dial.restarts + 1, 0, None);
        }
    }

    pub(super) fn dialler_heard(
        &mut self,
        wire: &mut impl Wire,
        slot: u32,
        index: u32,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let Some(handshake) = self.handshake_mut(slot) else {
            return Ok(Step::Drop);
        };
        if body.is_empty() {
            return Err(Cause::Full);
        }
        if handshake.instance.is_some() {
            return self.verdict_heard(wire, slot, index, body);
        }
        let challenge = Greeting::decode(body)?;
        handshake.instance = Some(challenge.instance);
        handshake.greetings.extend(body);
        let (link, greetings) = (handshake.link, handshake.greetings.clone());
        let Some(dial) = &self.peers[index].dial else {
            return Ok(Step::Drop);
        };
        if dial
            .expected
            .is_some_and(|expected| expected != challenge.instance)
        {
            return Err(Cause::WrongEndpoint);
        }
        let attempts = dial.attempts.clone();
        self.close_attempts(wire, &attempts, |other, _| other != slot);
        let index = match self.peers.by_instance.get(&challenge.instance) {
            Some(&known) if known != index => {
                self.hand_over_dial(wire, slot, index, known);
                self.merge(index, known);
                known
            }
            _ => index,
        };
        if self.handshake_mut(slot).is_none() {
            return Ok(Step::Continue);
        }
        self.peers.bind(index, Some(challenge.instance));
        self.connections.dials += 1;
        let offer = wire.offer(link, challenge.abilities);
        if offer.is_empty() && wire.is_out_of_descriptors() {
            return Err(Cause::NO_DESCRIPTORS);
        }
        let Some(dial) = &mut self.peers[index].dial else {
            return Ok(Step::Drop);
        };
        // The other addresses were dropped, not ruled out.
        (dial.proof_sent, dial.tried) = (true, dial.addresses.len());
        let (code, secret) = (dial.code, dial.secret);
        say(
            wire,
            link,
            &self.terms(code, &offer).encode(&secret, &greetings),
        );
        Ok(Step::Continue)
    }

    fn verdict_heard(
        &mut self,
        wire: &mut impl Wire,
        slot: u32,
        index: u32,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let terms = Terms::decode(body)?;
        let Some(handshake) = self.handshake_mut(slot) else {
            return Ok(Step::Drop);
        };
        let (link, greetings) = (handshake.link, std::mem::take(&mut handshake.greetings));
        let peer = &mut self.peers[index];
        let Some(dial) = &mut peer.dial else {
            return Ok(Step::Drop);
        };
        if !hello::is_proven(&dial.secret, &greetings, body) {
            return Err(Cause::Denied);
        }
        match terms.code {
            verdict::ACCEPTED => {
                peer.void_dials = peer.void_dials.max(terms.dials);
                peer.firewalled |= terms.firewalled;
                Ok(Step::Linked(
                    index,
                    wire.confirm(link, terms.transports)
                        .ok_or(Cause::NoTransport)?,
                ))
            }
            verdict::CROSSED => {
                (dial.tried, dial.next_try) = (0, wire.now() + STAGGER);
                Ok(Step::Drop)
            }
            verdict::NO_TRANSPORT => Err(Cause::NoTransport),
            _ => Err(Cause::Denied),
        }
    }

    /// A `HOST:PORT` peer has turned out to be an endpoint that already has a handle, which gets
    /// the dial if it needs one.
    fn hand_over_dial(&mut self, wire: &mut impl Wire, slot: u32, named: u32, known: u32) {
        let needs_dial = self.peers[known].link.id.is_none()
            && self.peers[known]
                .dial
                .as_ref()
                .is_none_or(|dial| !dial.proof_sent);
        if needs_dial && let Some(mut dial) = self.take_dial(named) {
            // It now speaks for one incarnation, so a retry must not settle for a successor.
            dial.expected = self.peers[known].instance;
            self.abandon_dial(wire, known);
            self.install_dial(known, dial);
            if let Some(handshake) = self.handshake_mut(slot) {
                handshake.role = Role::Dialler {
                    peer: known,
                    connected: true,
                };
            }
        }
        self.abandon_dial(wire, named);
    }
}
