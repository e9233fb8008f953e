//! The accepting side of the handshake, and the limits on strangers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::hello::{self, Greeting, Secret, Terms, credential, verdict};
use super::reconnect::{is_resumable, keeps_lane};
use super::{Connector, Resumption, Role, Step, charter, say};
use crate::Cause;
use crate::protocol::context::{Context, Setup};
use crate::protocol::link::Charter;
use crate::protocol::rails::{self, MOST_RAILS};
use crate::protocol::session::{SELF, SessionId, Standing};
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

/// Where a caller is known to listen: at the address that it calls from, unless NAT has changed that.
fn witness_of(setup: &Setup, from: SocketAddr, terms: &Terms) -> Option<SocketAddr> {
    let (address, mut witness) = (&terms.address, from);
    witness.set_port(address.port);
    let is_here = from.ip().is_loopback() && address.host != 0 && address.host == setup.host;
    (is_here || address.sockets.contains(&witness)).then_some(witness)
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
        let (link, is_move) = (terms.link, terms.code == credential::MOVE);
        let continues = is_move || terms.code == credential::LINK;
        let secret = match continues {
            true => self.secret_of_link(cx, instance, link),
            false => secret_for(&cx.setup, terms.code),
        };
        let Some(secret) = secret.filter(|secret| hello::is_proven(secret, greetings, body)) else {
            let is_forgotten = continues && secret.is_none();
            let code = if is_forgotten {
                verdict::NO_LINK
            } else {
                verdict::DENIED
            };
            say(
                wire,
                lane,
                &self.terms(cx, 0, code, &[]).encode(&Secret::default(), &[]),
            );
            return if is_forgotten {
                Ok(Step::Drop)
            } else {
                Err(Cause::Denied)
            };
        };
        let is_named = matches!(terms.code, credential::KEY | credential::NONE);
        let listens_at = is_named.then(|| SocketAddr::new(from.ip(), terms.address.port));
        let known = self.recognise(cx, instance, listens_at);
        let path = known.and_then(|id| {
            if continues {
                path_named(cx, id, &terms)
            } else {
                Some(id)
            }
        });
        let resumed = path.filter(|&id| {
            carries_on(cx, id, &terms, &secret) && (continues || is_unused(cx, id, &terms))
        });
        let refusal = match known {
            Some(id) if continues && resumed.is_none() => {
                Some(match cx.sessions[id].standing() {
                    // Its own dial has yet to hear that it made that link.
                    _ if self.secret_of_dial(id, link).is_some() => verdict::CROSSED,
                    Standing::Closed => verdict::PARTED,
                    _ => verdict::NO_LINK,
                })
            }
            Some(id)
                if self.outranks(
                    cx,
                    wire,
                    resumed.unwrap_or(id),
                    (instance, &terms),
                    resumed.is_some(),
                ) =>
            {
                Some(verdict::CROSSED)
            }
            _ => None,
        };
        if let Some(code) = refusal {
            say(
                wire,
                lane,
                &self.terms(cx, link, code, &[]).encode(&secret, greetings),
            );
            return Ok(Step::Drop);
        }
        let choice = match resumed {
            Some(id) if keeps_lane(cx, id) => Some((lane, Vec::new())),
            Some(_) if resumed != known => {
                Some((lane, Vec::new())).inspect(|_| wire.keep_tcp(lane))
            }
            _ => wire.answer(lane, terms.transports, resumed.is_some()),
        };
        let Some((chosen, answer)) = choice else {
            match wire.trial(lane) {
                Some(Trial::Time) => return Ok(Step::Wait(body.to_vec())),
                Some(Trial::Dialler(request)) => {
                    let trial = self.terms(cx, link, verdict::TRIAL, &request);
                    say(wire, lane, &trial.encode(&secret, greetings));
                    return Ok(Step::Trial);
                }
                None => {}
            }
            if wire.is_out_of_descriptors() {
                say(wire, lane, &[]);
                return Err(Cause::NO_DESCRIPTORS);
            }
            let refusal = self.terms(cx, link, verdict::NO_TRANSPORT, &[]);
            say(wire, lane, &refusal.encode(&secret, greetings));
            return Err(Cause::NoTransport);
        };
        let acceptance = match resumed {
            Some(id) => self.terms_for(cx, id, verdict::ACCEPTED, &answer),
            None => self.terms(cx, link, verdict::ACCEPTED, &answer),
        };
        say(wire, lane, &acceptance.encode(&secret, greetings));
        let id = known.unwrap_or_else(|| cx.sessions.add());
        cx.sessions.bind(id, instance);
        listens_at.inspect(|&socket| cx.sessions.note_listener(id, socket));
        let (session, witness) = (&mut cx.sessions[id], witness_of(&cx.setup, from, &terms));
        (session.name).note_terms(terms.dials, terms.address.firewalled);
        session.introduce(&terms.label);
        if let Some(id) = resumed {
            let charter = &mut cx.sessions[id].link.charter;
            charter.witness = witness.or(charter.witness);
            let count = continues.then_some(terms.received);
            return Ok(Step::Resumed(id, chosen, Resumption { count, is_move }));
        }
        let charter = Charter {
            witness,
            ..charter(&terms, (terms.code, secret), &[])
        };
        Ok(Step::Linked(id, chosen, charter))
    }

    /// The secret of a link with this instance, which may have ended, or be about to begin.
    fn secret_of_link(&self, cx: &Context, instance: u64, link: u64) -> Option<Secret> {
        let id = cx.sessions.with_instance(instance)?;
        let charter = &cx.sessions[id].link.charter;
        let made = charter.number_of_rail(link).map(|_| charter.secret);
        made.or_else(|| self.secret_of_dial(id, link))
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
    fn outranks(
        &self,
        cx: &Context,
        wire: &mut impl Wire,
        id: SessionId,
        (instance, terms): (u64, &Terms),
        resumes: bool,
    ) -> bool {
        let session = &cx.sessions[id];
        let (has_proved, is_unwanted) = match resumes {
            // A count that receipts have passed is from a call that was given up.
            true => (
                self.awaits_verdict(id, wire.now()),
                !session.replay.can_rewind_to(terms.received),
            ),
            // Only the old link's own end can tell `close` whether the peer has what was sent.
            false => (
                self.has_proved(id),
                cx.is_closing() && session.lane().is_some(),
            ),
        };
        let is_crossed = has_proved && self.instance < instance;
        let name = &cx.sessions[cx.sessions.trunk_of(id)].name;
        id == SELF || is_crossed || is_unwanted || name.is_void(instance, terms.dials)
    }
}

/// The session's trunk or the rail that a caller names. One that the link's dialler opens is made here.
fn path_named(cx: &mut Context, id: SessionId, terms: &Terms) -> Option<SessionId> {
    let known = rails::paths(cx, id).find(|&it| cx.sessions[it].link.charter.id == terms.link);
    let link = &cx.sessions[id].link;
    let number = link.charter.number_of_rail(terms.link)?;
    let is_new = number > link.last_rail && link.rails.len() < MOST_RAILS && terms.received == 0;
    let is_welcome = is_resumable(cx, id) && !keeps_lane(cx, id) && !link.charter.is_dialler;
    known.or_else(|| (is_new && is_welcome).then(|| rails::add(cx, id, number)))
}

/// Whether a caller names a link that can go on.
fn carries_on(cx: &Context, id: SessionId, terms: &Terms, secret: &Secret) -> bool {
    let charter = &cx.sessions[id].link.charter;
    is_resumable(cx, id) && (charter.id, &charter.secret) == (terms.link, secret)
}

/// Whether a first dial whose verdict was lost can have the link that it made. It has dropped one in
/// shared memory.
fn is_unused(cx: &Context, id: SessionId, terms: &Terms) -> bool {
    !keeps_lane(cx, id) && terms.received == 0
}
