//! The accepting side of the handshake, and the limits on strangers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::hello::{self, Greeting, Secret, Terms, credential, verdict};
use super::{Connector, Role, Step, say};
use crate::Cause;
use crate::protocol::context::{Context, Setup};
use crate::protocol::session::{SELF, SessionId};
use crate::wire::{LaneId, Trial, Wire};

/// How long a caller has for each of its two messages.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most callers that may be unproven at once. One more drops the oldest; an honest one redials.
/// They also get no more than half of the process's descriptors.
const MAX_CALLERS: usize = 1024;

fn secret_for(setup: &Setup, code: u8) -> Option<Secret> {
    match code {
        credential::TOKEN => Some(hello::secret_of(&setup.token)),
        credential::KEY => setup.key,
        credential::NONE => setup.open.then_some(Secret::default()),
        _ => None,
    }
}

impl Connector {
    pub fn accepted(&mut self, cx: &mut Context, lane: LaneId, from: SocketAddr) {
        self.begin_handshake(
            cx,
            lane,
            Role::Acceptor {
                from,
                deadline: None,
            },
            Vec::new(),
        );
        self.callers.push(lane.slot);
    }

    /// Drops the callers that are late or too many. Returns when the next one will be late.
    pub(super) fn time_callers(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        now: Instant,
    ) -> Option<Instant> {
        if self.callers.is_empty() {
            return None;
        }
        let most = MAX_CALLERS.min(wire.descriptor_limit() / 2);
        let (excess, mut due) = (self.callers.len().saturating_sub(most), None);
        for (position, slot) in self.callers.clone().into_iter().enumerate() {
            let role = self.handshakes.get_mut(&slot).map(|it| &mut it.role);
            let Some(Role::Acceptor { deadline, .. }) = role else {
                continue;
            };
            let deadline = *deadline.get_or_insert(now + PATIENCE);
            if position < excess || deadline <= now {
                self.fail_handshake(cx, wire, slot, Cause::Silent);
            } else {
                due = due.into_iter().chain([deadline]).min();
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
        self.strangers += 1;
        let count = self.strangers;
        // The first few, then ever more rarely, so that a scan cannot fill the log.
        if count <= 8 || count.is_power_of_two() {
            crate::log::warn!("dropped a connection from {from} ({count} so far): {why}");
        }
    }

    pub(super) fn acceptor_heard(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        from: SocketAddr,
        body: &[u8],
    ) -> Result<Step, Cause> {
        if self.handshakes[&slot].instance.is_some() {
            return self.judge(cx, wire, slot, from, body);
        }
        let instance = Greeting::decode(body)?.instance;
        let challenge = self.greeting(cx, &wire.abilities());
        let handshake = self.handshakes.get_mut(&slot).expect("it has just spoken");
        say(wire, handshake.lane, &challenge);
        handshake.role = Role::Acceptor {
            from,
            deadline: None,
        };
        (handshake.instance, handshake.greetings) = (Some(instance), [body, &challenge].concat());
        Ok(Step::Continue)
    }

    fn judge(
        &self,
        cx: &mut Context,
        wire: &mut impl Wire,
        slot: u32,
        from: SocketAddr,
        body: &[u8],
    ) -> Result<Step, Cause> {
        let handshake = &self.handshakes[&slot];
        let (lane, greetings) = (handshake.lane, &handshake.greetings[..]);
        let (terms, instance) = (
            Terms::decode(body)?,
            handshake.instance.expect("it has greeted"),
        );
        let secret = secret_for(&cx.setup, terms.code);
        let Some(secret) = secret.filter(|secret| hello::is_proven(secret, greetings, body)) else {
            let denial = self.terms(cx, verdict::DENIED, &[]);
            say(wire, lane, &denial.encode(&Secret::default(), &[]));
            return Err(Cause::Denied);
        };
        let verdict = |code, answer: &[u8]| self.terms(cx, code, answer).encode(&secret, greetings);
        let listens_at =
            (terms.code != credential::TOKEN).then(|| SocketAddr::new(from.ip(), terms.port));
        let known = self.recognise(cx, instance, listens_at);
        if known.is_some_and(|id| self.outranks(cx, id, instance, terms.dials)) {
            say(wire, lane, &verdict(verdict::CROSSED, &[]));
            return Ok(Step::Drop);
        }
        let Some((chosen, answer)) = wire.answer(lane, terms.transports) else {
            match wire.trial(lane) {
                Some(Trial::Time) => return Ok(Step::Wait(body.to_vec())),
                Some(Trial::Dialler(request)) => {
                    say(wire, lane, &verdict(verdict::TRIAL, &request));
                    return Ok(Step::Trial);
                }
                None => {}
            }
            if wire.is_out_of_descriptors() {
                say(wire, lane, &[]);
                return Err(Cause::NO_DESCRIPTORS);
            }
            say(wire, lane, &verdict(verdict::NO_TRANSPORT, &[]));
            return Err(Cause::NoTransport);
        };
        say(wire, lane, &verdict(verdict::ACCEPTED, &answer));
        let id = known.unwrap_or_else(|| cx.sessions.add());
        cx.sessions.bind(id, instance);
        listens_at.inspect(|&socket| cx.sessions.note_listener(id, socket));
        cx.sessions[id]
            .name
            .note_terms(terms.dials, terms.firewalled);
        Ok(Step::Linked(id, chosen))
    }

    /// The session of a caller: by its instance, or else that of a `HOST:PORT` handle with no lane.
    fn recognise(
        &self,
        cx: &Context,
        instance: u64,
        listens_at: Option<SocketAddr>,
    ) -> Option<SessionId> {
        let is_unclaimed = |&id: &SessionId| {
            let (session, name) = (&cx.sessions[id], &cx.sessions[id].name);
            name.is_host_and_port()
                && !name.is_alias()
                && session.lane().is_none()
                && !self.has_proved(id)
        };
        let by_socket = || cx.sessions.listening_at(listens_at?).filter(is_unclaimed);
        cx.sessions.with_instance(instance).or_else(by_socket)
    }

    /// Whether a caller's dial must give way. When both sides have sent their proofs, the dial of
    /// the lower instance wins; one that has not come that far is simply dropped.
    fn outranks(&self, cx: &Context, id: SessionId, instance: u64, dial: u64) -> bool {
        let is_crossed = self.has_proved(id) && self.instance < instance;
        // Only the old lane's own end can tell `close` whether the peer has what was sent.
        let is_parting = cx.is_closing() && cx.sessions[id].lane().is_some();
        id == SELF || is_crossed || is_parting || cx.sessions[id].name.is_void(instance, dial)
    }
}
