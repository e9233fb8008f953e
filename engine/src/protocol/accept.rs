//! The accepting side of the handshake, and the limits on strangers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::handshake::{Role, Step, say};
use super::hello::{self, Greeting, Secret, Terms, credential, verdict};
use super::{Core, SELF};
use crate::wire::{LaneId, Parting, Wire};
use crate::{Cause, Error};

/// How long a caller has for each of its two messages.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most callers that may be unproven at once. One more drops the oldest; an honest one redials.
/// They also get no more than half of the process's descriptors.
const MAX_CALLERS: usize = 1024;

impl Core {
    /// Somebody has connected to the listener.
    pub fn accepted(&mut self, link: LaneId, from: SocketAddr) {
        self.begin_handshake(
            link,
            Role::Acceptor {
                from,
                deadline: None,
            },
            Vec::new(),
        );
        self.connections.callers.push(link.slot);
    }

    /// Drops the callers that are late or too many. Returns when the next one will be late.
    pub(super) fn time_callers(&mut self, wire: &mut impl Wire, now: Instant) -> Option<Instant> {
        if self.connections.callers.is_empty() {
            return None;
        }
        let most = MAX_CALLERS.min(wire.descriptor_limit() / 2);
        let excess = self.connections.callers.len().saturating_sub(most);
        let mut due: Option<Instant> = None;
        for (position, slot) in self.connections.callers.clone().into_iter().enumerate() {
            let Some(Role::Acceptor { deadline, .. }) =
                self.handshake_mut(slot).map(|caller| &mut caller.role)
            else {
                continue;
            };
            let deadline = *deadline.get_or_insert(now + PATIENCE);
            if position < excess || deadline <= now {
                self.connection_lost(wire, slot, Cause::Silent);
            } else {
                due = Some(due.map_or(deadline, |due| due.min(deadline)));
            }
        }
        due
    }

    pub(super) fn stranger_dropped(&mut self, from: SocketAddr, cause: Cause) {
        let why = match cause {
            // A dialler that found another way to this endpoint just hangs up.
            Cause::Reset => return,
            Cause::NotSpinwire => "it does not speak spinwire".into(),
            Cause::Silent => "it did not finish its hello in time".into(),
            Cause::Malformed => "its hello is malformed".into(),
            Cause::Denied => "it has neither the token nor the key".into(),
            other => other.to_string(),
        };
        self.connections.strangers += 1;
        let count = self.connections.strangers;
        // The first few, then ever more rarely, so that a scan cannot fill the log.
        if count <= 8 || count.is_power_of_two() {
            crate::log::warn!("dropped a connection from {from} ({count} so far): {why}");
        }
    }

    pub(super) fn acceptor_heard(
        &mut self,
        wire: &mut impl Wire,
        slot: u32,
        from: SocketAddr,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let Some(handshake) = self.handshake_mut(slot) else {
            return Ok(Step::Drop);
        };
        let link = handshake.link;
        if let Some(instance) = handshake.instance {
            let greetings = std::mem::take(&mut handshake.greetings);
            return self.judge(wire, link, from, instance, &greetings, body);
        }
        let instance = Greeting::decode(body)?.instance;
        let challenge = self.greeting(&wire.abilities());
        say(wire, link, &challenge);
        if let Some(handshake) = self.handshake_mut(slot) {
            handshake.role = Role::Acceptor {
                from,
                deadline: None,
            };
            handshake.instance = Some(instance);
            handshake.greetings = [body, &challenge].concat();
        }
        Ok(Step::Continue)
    }

    fn secret_for(&self, code: u8) -> Option<Secret> {
        match code {
            credential::TOKEN => Some(hello::secret_of(&self.setup.token)),
            credential::KEY => self.setup.key,
            credential::NONE => self.setup.open.then_some(Secret::default()),
            _ => None,
        }
    }

    fn judge(
        &mut self,
        wire: &mut impl Wire,
        link: LaneId,
        from: SocketAddr,
        instance: u64,
        greetings: &[u8],
        body: &[u8],
    ) -> Result<Step, Cause> {
        let terms = Terms::decode(body)?;
        let Some(secret) = self
            .secret_for(terms.code)
            .filter(|secret| hello::is_proven(secret, greetings, body))
        else {
            say(
                wire,
                link,
                &self
                    .terms(verdict::DENIED, &[])
                    .encode(&Secret::default(), &[]),
            );
            return Err(Cause::Denied);
        };
        let listens_at = SocketAddr::new(from.ip(), terms.port);
        let name = (terms.code != credential::TOKEN).then_some(listens_at);
        let known = self.recognise(instance, name);
        if known.is_some_and(|index| self.outranks(index, instance, terms.dials)) {
            say(
                wire,
                link,
                &self.terms(verdict::CROSSED, &[]).encode(&secret, greetings),
            );
            return Ok(Step::Drop);
        }
        let Some((upgraded, answer)) = wire.answer(link, terms.transports) else {
            if wire.is_out_of_descriptors() {
                say(wire, link, &[]);
                return Err(Cause::NO_DESCRIPTORS);
            }
            say(
                wire,
                link,
                &self
                    .terms(verdict::NO_TRANSPORT, &[])
                    .encode(&secret, greetings),
            );
            return Err(Cause::NoTransport);
        };
        say(
            wire,
            link,
            &self
                .terms(verdict::ACCEPTED, &answer)
                .encode(&secret, greetings),
        );

        let index = known.unwrap_or_else(|| self.peers.add());
        if self.peers[index].link.id.is_some() {
            // The peer has lost the old link, and this side had not yet noticed.
            self.end_link(wire, index, Parting::Reset, Error::LinkReset);
        }
        self.peers.bind(index, Some(instance));
        if let Some(name) = name.filter(|name| {
            self.peers
                .by_name
                .get(name)
                .is_none_or(|&old| !self.peers[old].is_named())
        }) {
            self.peers.by_name.insert(name, index);
        }
        let peer = &mut self.peers[index];
        peer.void_dials = terms.dials;
        peer.firewalled |= terms.firewalled;
        Ok(Step::Linked(index, upgraded))
    }

    /// The peer that a caller is: by its instance, or else a `HOST:PORT` peer that has no link.
    fn recognise(&self, instance: u64, name: Option<SocketAddr>) -> Option<u32> {
        let by_name = || {
            let index = *self.peers.by_name.get(&name?)?;
            let peer = &self.peers[index];
            let unclaimed = peer.link.id.is_none()
                && peer.leader.is_none()
                && !peer.dial.as_ref().is_some_and(|dial| dial.proof_sent);
            (peer.is_named() && unclaimed).then_some(index)
        };
        self.peers
            .by_instance
            .get(&instance)
            .copied()
            .or_else(by_name)
    }

    /// Whether a caller's dial must give way. When both sides have sent their proofs, the dial of
    /// the lower instance wins; one that has not come that far is simply dropped.
    fn outranks(&self, index: u32, instance: u64, dial: u64) -> bool {
        let peer = &self.peers[index];
        let crossed =
            peer.dial.as_ref().is_some_and(|dial| dial.proof_sent) && self.instance < instance;
        // Only the old link's own end can tell `close` whether the peer has what was sent.
        let parting = self.closing && peer.link.id.is_some();
        let stale = peer.instance == Some(instance) && dial <= peer.void_dials;
        index == SELF || crossed || parting || stale
    }

    pub(super) fn terms<'a>(&self, code: u8, transports: &'a [u8]) -> Terms<'a> {
        Terms {
            code,
            firewalled: self.setup.firewalled,
            port: self.setup.port,
            dials: self.connections.dials,
            transports,
        }
    }
}
