//! The dialling side of the handshake.
//!
//! A peer's addresses are tried in turn without waiting for each to fail, and the first to show
//! the right instance is kept. Only connecting has a time limit: once the kernel there has
//! taken the hello, a peer that is merely busy may take as long as it likes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::hello::{self, Greeting, Secret, Terms, credential, verdict};
use super::reconnect::WARNING;
use super::{Connector, Handshake, Report, Role, Step, charter, say};
use crate::protocol::context::{Context, Setup};
use crate::protocol::link::Charter;
use crate::protocol::session::{Session, SessionId, Standing};
use crate::wire::{Parting, Wire};
use crate::{Address, Cause, Peer};

/// The wait before the next address is tried, and before a crossed dial is tried again.
const STAGGER: Duration = Duration::from_millis(200);
/// How long the other addresses wait for loopback. Only a host id that two hosts share leads to them.
const LOOPBACK_FIRST: Duration = Duration::from_secs(1);
/// How long a receive waits for its peer to call before it dials to see whether the peer lives.
/// With the default `connect_timeout`, it leaves a dead address found out within five seconds.
const RECEIVE_PATIENCE: Duration = Duration::from_millis(500);
/// How often a dial starts over after being hung up on, as a busy listener does to a slow caller.
const MAX_RESTARTS: u32 = 8;

/// It goes by the handle that was given, even if that is an alias.
pub fn may_dial(cx: &Context, given: Peer) -> bool {
    let allows = |it: &Session| {
        it.name.may_be_dialled() && (cx.setup.policy.redials || it.standing() == Standing::Good)
    };
    cx.sessions.get(given).is_some_and(allows) && !cx.setup.no_connect
}

#[derive(Debug)]
pub(super) struct Dial {
    /// The handle whose address it calls. That may have become an alias since.
    begun_by: Peer,
    address: Address,
    credential: (u8, Secret),
    /// The id of the link that it makes. Every attempt has the same, in case a verdict was lost.
    link: u64,
    /// The instance that a token names.
    expected: Option<u64>,
    sockets: Vec<SocketAddr>,
    tried: usize,
    next_try: Instant,
    /// When connecting fails, counted from the last socket tried.
    deadline: Option<Instant>,
    began: Instant,
    /// When to say that it has had no answer.
    warning: Option<Instant>,
    /// The connections under way: their slots, and where they lead.
    attempts: Vec<(u32, SocketAddr)>,
    restarts: u32,
    cause: Option<Cause>,
    has_proved: bool,
}

impl Dial {
    fn new(setup: &Setup, begun_by: Peer, address: Address, link: u64, next_try: Instant) -> Dial {
        let mut sockets = address.sockets.clone();
        if address.host != 0 && address.host == setup.host {
            let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
            sockets.retain(|it| !loopback.contains(&it.ip()));
            sockets.splice(..0, loopback.map(|ip| SocketAddr::new(ip, address.port)));
        }
        Dial {
            begun_by,
            credential: match (&address.token, setup.key) {
                (Some(token), _) => (credential::TOKEN, hello::secret_of(token)),
                (None, Some(key)) => (credential::KEY, key),
                (None, None) => (credential::NONE, Secret::default()),
            },
            link,
            began: next_try,
            warning: Some(next_try + WARNING),
            expected: address.token.as_ref().map(hello::instance_of),
            address,
            sockets,
            tried: 0,
            next_try,
            deadline: None,
            attempts: Vec::new(),
            restarts: 0,
            cause: None,
            has_proved: false,
        }
    }

    /// The next socket to try, if its time has come.
    fn next_socket(&mut self, now: Instant, timeout: Duration) -> Option<SocketAddr> {
        // Once a socket has failed outright, the next need not wait its turn.
        let is_due = self.next_try <= now || self.tried > 0 && self.attempts.is_empty();
        let socket = *self
            .sockets
            .get(self.tried)
            .filter(|_| is_due && !self.has_proved)?;
        // Trying several must not take longer than trying one.
        let left = timeout.saturating_sub(STAGGER * self.tried as u32);
        self.deadline = Some(now + left.max(timeout / 2));
        self.tried += 1;
        let leaves_host = |next: &SocketAddr| socket.ip().is_loopback() && !next.ip().is_loopback();
        self.next_try = match self.sockets.get(self.tried).is_some_and(leaves_host) {
            true => now + LOOPBACK_FIRST,
            false => now + STAGGER,
        };
        Some(socket)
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
        self.cause = (self.cause.filter(|&old| rank(old) >= rank(cause))).or(Some(cause));
    }
}

impl Connector {
    pub fn is_dialling(&self, id: SessionId) -> bool {
        self.dials.contains_key(&id)
    }

    pub fn has_dials(&self) -> bool {
        !self.dials.is_empty()
    }

    /// Whether a dial has sent its proof, so that the peer may already take it for a lane.
    pub fn has_proved(&self, id: SessionId) -> bool {
        self.dials.get(&id).is_some_and(|dial| dial.has_proved)
    }

    /// The secret with which a session is dialling for the link of this id.
    pub(super) fn secret_of_dial(&self, id: SessionId, link: u64) -> Option<Secret> {
        Some(
            self.dials
                .get(&id)
                .filter(|it| it.link == link)?
                .credential
                .1,
        )
    }

    /// The handle whose address a session's dial calls.
    pub fn dialled_handle(&self, id: SessionId) -> Option<Peer> {
        Some(self.dials.get(&id)?.begun_by)
    }

    pub fn dial_now(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        if self
            .dials
            .get(&id)
            .is_none_or(|dial| dial.deadline.is_none())
        {
            let now = wire.now();
            self.plan_dial(cx, id, cx.sessions[id].name.address().cloned(), now);
            self.try_sockets(cx, wire, id, now);
        }
    }

    pub fn dial_later(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        if !self.is_dialling(id) {
            let address = cx.sessions[id].name.address().cloned();
            self.plan_dial(cx, id, address, wire.now() + RECEIVE_PATIENCE);
        }
    }

    fn plan_dial(&mut self, cx: &mut Context, id: SessionId, to: Option<Address>, at: Instant) {
        if let Some(address) = to {
            let link = hello::mark_of(&self.nonce(cx)) | 1;
            let dial = Dial::new(&cx.setup, cx.sessions[id].handle(), address, link, at);
            self.dials.insert(id, dial);
            self.note_change(cx);
        }
    }

    pub fn abandon_dial(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        self.close_attempts(cx, wire, id, |_, _| true);
        if self.dials.remove(&id).is_some() {
            self.note_change(cx);
        }
    }

    /// Closes the attempts for which `chosen(slot, connected)`.
    fn close_attempts(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        chosen: impl Fn(u32, bool) -> bool,
    ) {
        for (slot, _) in self
            .dials
            .get(&id)
            .map(|it| it.attempts.clone())
            .unwrap_or_default()
        {
            if let Handshake {
                lane,
                role: Role::Dialler { connected, .. },
                ..
            } = self.handshakes[&slot]
                && chosen(slot, connected)
            {
                self.close(cx, wire, lane, Parting::Reset);
            }
        }
    }

    pub(super) fn forget_attempt(&mut self, id: SessionId, slot: u32) {
        if let Some(dial) = self.dials.get_mut(&id) {
            dial.attempts.retain(|attempt| attempt.0 != slot);
            dial.has_proved &= !dial.attempts.is_empty();
        }
    }

    pub(super) fn attempt_failed(&mut self, id: SessionId, connected: bool, cause: Cause) {
        let Some(dial) = self.dials.get_mut(&id) else {
            return;
        };
        dial.note(cause);
        let was_hung_up_on = connected && cause == Cause::Reset && dial.attempts.is_empty();
        if was_hung_up_on && dial.restarts < MAX_RESTARTS {
            (dial.restarts, dial.tried, dial.cause) = (dial.restarts + 1, 0, None);
        }
    }

    /// Tries the sockets that are due, and fails the dials that have none left. Returns when there
    /// will be more to do.
    pub(super) fn run_dials(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        now: Instant,
    ) -> Option<Instant> {
        let dialling = Vec::from_iter(self.dials.keys().copied());
        (dialling.into_iter())
            .filter_map(|id| self.run_dial(cx, wire, id, now))
            .min()
    }

    fn run_dial(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        now: Instant,
    ) -> Option<Instant> {
        self.try_sockets(cx, wire, id, now);
        let dial = self.dials.get_mut(&id)?;
        if dial.tried < dial.sockets.len() && !dial.has_proved {
            return Some(dial.next_try);
        }
        let deadline = dial.deadline.filter(|&deadline| deadline > now);
        if deadline.is_none() && !dial.attempts.is_empty() {
            dial.note(Cause::Unreachable);
            self.close_attempts(cx, wire, id, |_, connected| !connected);
        }
        let (dial, session) = (self.dials.get_mut(&id)?, &cx.sessions[id]);
        // An endpoint that gets no second dial does not take the network's word for it.
        let persists = !cx.setup.policy.redials
            && dial.cause == Some(Cause::Unreachable)
            && now + STAGGER < dial.began + cx.setup.connect_timeout;
        if !dial.attempts.is_empty() || persists {
            // A peer whose kernel has answered is only busy.
            let is_answered =
                (dial.attempts.iter()).any(|it| self.handshakes[&it.0].is_connected());
            if dial
                .warning
                .take_if(|at| *at <= now || is_answered)
                .is_some()
                && !is_answered
            {
                let (cause, limit) = (Cause::Unreachable, cx.setup.connect_timeout);
                crate::log::warn!(
                    "cannot reach {session}, and will try for up to {limit:?}: {cause}"
                );
            }
            if dial.attempts.is_empty() {
                (dial.tried, dial.next_try) = (0, now + STAGGER);
                return Some(dial.next_try);
            }
            return deadline.into_iter().chain(dial.warning).min();
        }
        let fallback = session.name.fallback(&dial.address);
        if fallback.is_some() && may_dial(cx, session.handle()) {
            self.plan_dial(cx, id, fallback.cloned(), now);
            return self.run_dial(cx, wire, id, now);
        }
        (self.reports).push_back(Report::Unreachable(
            id,
            dial.cause.unwrap_or(Cause::Unreachable),
        ));
        None
    }

    fn try_sockets(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId, now: Instant) {
        while let Some(dial) = self.dials.get_mut(&id)
            && let Some(socket) = dial.next_socket(now, cx.setup.connect_timeout)
        {
            match wire.dial(socket) {
                Ok(lane) => {
                    dial.attempts.push((lane.slot, socket));
                    let role = Role::Dialler {
                        session: id,
                        connected: false,
                    };
                    self.say_hello(cx, wire, id, lane, role);
                }
                Err(cause) => dial.note(cause),
            }
        }
    }

    pub(super) fn dialler_heard(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        mut id: SessionId,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let handshake = self.handshakes.get_mut(&slot).expect("it has just spoken");
        if body.is_empty() {
            return Err(Cause::Full);
        } else if handshake.instance.is_some() {
            return self.verdict_heard(cx, wire, slot, id, body);
        }
        let challenge = Greeting::decode(body)?;
        handshake.instance = Some(challenge.instance);
        handshake.greetings.extend(body);
        if self.dials[&id]
            .expected
            .is_some_and(|it| it != challenge.instance)
        {
            return Err(Cause::WrongEndpoint);
        }
        self.close_attempts(cx, wire, id, |other, _| other != slot);
        if let Some(known) = cx
            .sessions
            .with_instance(challenge.instance)
            .filter(|&it| it != id)
        {
            self.reports.push_back(Report::Alias {
                alias: id,
                session: known,
            });
            if !self.hand_over_dial(cx, wire, slot, id, known) {
                return Ok(Step::Continue);
            }
            id = known;
        }
        cx.sessions.bind(id, challenge.instance);
        self.proofs += 1;
        let Handshake {
            lane, greetings, ..
        } = &self.handshakes[&slot];
        let offer = wire.offer(*lane, challenge.abilities);
        if offer.is_empty() && wire.is_out_of_descriptors() {
            return Err(Cause::NO_DESCRIPTORS);
        }
        let dial = self.dials.get_mut(&id).expect("an attempt has its dial");
        // The other sockets were dropped, not ruled out.
        (dial.has_proved, dial.tried) = (true, dial.sockets.len());
        let ((code, secret), link) = (dial.credential, dial.link);
        say(
            wire,
            *lane,
            &self
                .terms(cx, link, code, &offer)
                .encode(&secret, greetings),
        );
        Ok(Step::Continue)
    }

    fn verdict_heard(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        id: SessionId,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let (terms, handshake) = (Terms::decode(body)?, &self.handshakes[&slot]);
        let dial = self.dials.get_mut(&id).expect("an attempt has its dial");
        if !hello::is_proven(&dial.credential.1, &handshake.greetings, body) {
            return Err(Cause::Denied);
        }
        match terms.code {
            verdict::ACCEPTED => {
                cx.sessions[id]
                    .name
                    .note_terms(terms.dials, terms.address.firewalled);
                cx.sessions[id].introduce(&terms.label);
                let lane = wire.confirm(handshake.lane, terms.transports);
                let charter = Charter {
                    id: dial.link,
                    is_dialler: true,
                    witness: dial.attempts.iter().find(|it| it.0 == slot).map(|it| it.1),
                    ..charter(&terms, dial.credential, &dial.address.sockets)
                };
                Ok(Step::Linked(id, lane.ok_or(Cause::NoTransport)?, charter))
            }
            verdict::TRIAL => {
                let (lane, link, (code, secret)) = (handshake.lane, dial.link, dial.credential);
                let Some(offer) = wire.offer_again(lane, terms.transports) else {
                    return Ok(Step::Wait(body.to_vec()));
                };
                let proof = self.terms(cx, link, code, &offer);
                say(wire, lane, &proof.encode(&secret, &handshake.greetings));
                Ok(Step::Continue)
            }
            verdict::CROSSED => {
                (dial.tried, dial.next_try) = (0, wire.now() + STAGGER);
                Ok(Step::Drop)
            }
            verdict::NO_TRANSPORT => Err(Cause::NoTransport),
            _ => Err(Cause::Denied),
        }
    }

    /// Gives an alias's dial to the `known` session, if that needs one. Returns whether it did.
    fn hand_over_dial(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        alias: SessionId,
        known: SessionId,
    ) -> bool {
        let needs_dial = cx.sessions[known].lane().is_none() && !self.has_proved(known);
        if needs_dial && let Some(mut dial) = self.dials.remove(&alias) {
            // It now speaks for one instance, so a retry must not settle for a successor.
            dial.expected = cx.sessions[known].name.instance();
            self.abandon_dial(cx, wire, known);
            self.dials.insert(known, dial);
            let handshake = self.handshakes.get_mut(&slot).expect("it has just spoken");
            handshake.role = Role::Dialler {
                session: known,
                connected: true,
            };
        }
        self.abandon_dial(cx, wire, alias);
        needs_dial
    }
}

#[test]
fn sockets_are_tried_in_turn_and_the_most_telling_cause_is_kept() {
    let sockets = [1, 2, 3].map(|last| SocketAddr::from(([192, 0, 2, last], 9)));
    let (address, start) = (Address::new(None, 9, sockets), Instant::now());
    let mut dial = Dial::new(&Setup::example(0), Peer::EXAMPLE, address, 1, start);
    let timeout = Duration::from_secs(4);
    assert_eq!(dial.next_socket(start, timeout), Some(sockets[0]));
    dial.attempts.push((1, sockets[0]));
    assert_eq!(dial.next_socket(start, timeout), None);
    assert_eq!(dial.next_socket(start + STAGGER, timeout), Some(sockets[1]));
    assert_eq!(dial.deadline, Some(start + timeout));
    dial.attempts.clear();
    assert_eq!(dial.next_socket(start + STAGGER, timeout), Some(sockets[2]));
    for cause in [Cause::Unreachable, Cause::WrongEndpoint, Cause::Refused] {
        dial.note(cause);
    }
    assert_eq!(dial.cause, Some(Cause::WrongEndpoint));
}
