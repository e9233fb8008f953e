//! Making lanes: dials, callers, and the handshake between them.

mod accept;
mod dial;
pub mod hello;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use dial::Dial;
pub use dial::may_dial;
use hello::{Greeting, Nonce, Terms};

use super::context::Context;
use super::session::SessionId;
use crate::Cause;
use crate::wire::{LaneId, Parting, Wire};

/// What the rest of the protocol must deal with, before it asks for more.
#[derive(Debug)]
pub enum Report {
    /// A session has a new lane, on which the `early` bytes have come already.
    Linked {
        session: SessionId,
        lane: LaneId,
        early: Vec<u8>,
    },
    /// A `HOST:PORT` handle has turned out to name the endpoint of another session.
    Alias {
        alias: SessionId,
        session: SessionId,
    },
    DialFailed(SessionId, Cause),
    /// A lane that was past its handshake has failed or ended.
    Lost(LaneId, Cause),
}

#[derive(Debug)]
struct Handshake {
    lane: LaneId,
    role: Role,
    inbox: Vec<u8>,
    /// The bodies of the hello and the challenge, as far as they have passed.
    greetings: Vec<u8>,
    /// The other side's claim, once it has greeted.
    instance: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Dialler {
        session: SessionId,
        connected: bool,
    },
    /// The deadline is set when a turn first sees the time.
    Acceptor {
        from: SocketAddr,
        deadline: Option<Instant>,
    },
}

/// What became of a handshake after one message.
enum Step {
    Continue,
    /// The caller has proved itself, and a path is on trial.
    Trial,
    /// The wire needs time, and the message must then be heard again.
    Wait(Vec<u8>),
    Linked(SessionId, LaneId),
    /// It is not needed, which is no fault.
    Drop,
}

#[derive(Debug, Default)]
pub struct Connector {
    /// This endpoint's own.
    instance: u64,
    /// By slot.
    handshakes: BTreeMap<u32, Handshake>,
    dials: BTreeMap<SessionId, Dial>,
    /// The slots of callers that have proved nothing yet, oldest first.
    callers: Vec<u32>,
    /// The slots of handshakes with new input.
    heard: Vec<u32>,
    losses: Vec<(LaneId, Cause)>,
    reports: VecDeque<Report>,
    /// Whether the timers need to be looked at again.
    has_changed: bool,
    due: Option<Instant>,
    nonces: u64,
    /// How many proofs this endpoint has sent.
    proofs: u64,
    strangers: u64,
}

impl Connector {
    pub fn new(instance: u64) -> Connector {
        Connector {
            instance,
            ..Connector::default()
        }
    }

    pub fn instance(&self) -> u64 {
        self.instance
    }

    /// How many callers were dropped before they proved anything.
    pub fn strangers(&self) -> u64 {
        self.strangers
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_changed || !self.heard.is_empty() || !self.losses.is_empty()
    }

    #[inline]
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    fn note_change(&mut self, cx: &mut Context) {
        self.has_changed = true;
        cx.park();
    }

    pub fn connected(&mut self, lane: LaneId) {
        let role = self.handshakes.get_mut(&lane.slot).map(|it| &mut it.role);
        if let Some(Role::Dialler { connected, .. }) = role {
            *connected = true;
        }
    }

    #[cold]
    pub fn received(&mut self, cx: &mut Context, lane: LaneId, bytes: &[u8]) {
        if let Some(handshake) = self.handshakes.get_mut(&lane.slot) {
            handshake.inbox.extend_from_slice(bytes);
            self.heard.push(lane.slot);
            cx.park();
        }
    }

    /// It waits behind the handshake's input, which may yet make it a session's lane.
    pub fn lost(&mut self, cx: &mut Context, lane: LaneId, cause: Cause) {
        self.losses.push((lane, cause));
        cx.park();
    }

    /// Does its work until there is something to report.
    pub fn poll(&mut self, cx: &mut Context, wire: &mut impl Wire) -> Option<Report> {
        loop {
            if let Some(report) = self.reports.pop_front() {
                return Some(report);
            } else if let Some(slot) = self.heard.pop() {
                self.continue_handshake(cx, wire, slot);
            } else if let Some((lane, cause)) = self.losses.pop() {
                match self.handshakes.contains_key(&lane.slot) {
                    true => self.fail_handshake(cx, wire, lane.slot, cause),
                    false => return Some(Report::Lost(lane, cause)),
                }
            } else {
                let now = (self.has_changed || self.due.is_some()).then(|| wire.now())?;
                if !mem::take(&mut self.has_changed) && self.due.is_some_and(|due| now < due) {
                    return None;
                }
                cx.note_moved();
                let callers = self.time_callers(cx, wire, now);
                self.due = callers
                    .into_iter()
                    .chain(self.run_dials(cx, wire, now))
                    .min();
                // What the timers have just begun or ended can wait for the next turn.
                return self.reports.pop_front();
            }
        }
    }

    fn begin_handshake(&mut self, cx: &mut Context, lane: LaneId, role: Role, greetings: Vec<u8>) {
        let handshake = Handshake {
            lane,
            role,
            inbox: Vec::new(),
            greetings,
            instance: None,
        };
        let old = self.handshakes.insert(lane.slot, handshake);
        debug_assert!(old.is_none());
        self.note_change(cx);
    }

    /// Deals with one message, if all of it has come.
    fn continue_handshake(&mut self, cx: &mut Context, wire: &mut impl Wire, slot: u32) {
        cx.note_moved();
        let Some(handshake) = self.handshakes.get_mut(&slot) else {
            return;
        };
        let (lane, role) = (handshake.lane, handshake.role);
        let step = match (hello::unwrap(&mut handshake.inbox), role) {
            (Ok(None), _) => return,
            (Ok(Some(body)), Role::Dialler { session, .. }) => {
                self.dialler_heard(cx, wire, slot, session, &body)
            }
            (Ok(Some(body)), Role::Acceptor { from, .. }) => {
                self.acceptor_heard(cx, wire, slot, from, &body)
            }
            (Err(cause), _) => Err(cause),
        };
        self.note_change(cx);
        match step {
            Ok(Step::Continue) => self.heard.push(slot),
            Ok(Step::Trial) => {
                self.callers.retain(|&caller| caller != slot);
                self.heard.push(slot);
            }
            Ok(Step::Wait(body)) => {
                let inbox = &mut self.handshakes.get_mut(&slot).expect("it waits").inbox;
                inbox.splice(..0, hello::wrap(&body));
            }
            Ok(Step::Drop) => self.close(cx, wire, lane, Parting::Graceful),
            Ok(Step::Linked(session, chosen)) => {
                // After a move to another transport, the socket carries only wake-ups.
                let inbox = self.take_handshake(cx, slot).map(|it| it.inbox);
                let early = inbox.filter(|_| chosen == lane).unwrap_or_default();
                self.abandon_dial(cx, wire, session);
                self.reports.push_back(Report::Linked {
                    session,
                    lane: chosen,
                    early,
                });
            }
            Err(cause) => {
                if let (Cause::Version(_), Role::Acceptor { .. }) = (cause, role) {
                    // An empty message still shows the caller which version this is.
                    say(wire, lane, &[]);
                }
                self.fail_handshake(cx, wire, slot, cause);
            }
        }
    }

    fn fail_handshake(&mut self, cx: &mut Context, wire: &mut impl Wire, slot: u32, cause: Cause) {
        let Some(&Handshake { lane, role, .. }) = self.handshakes.get(&slot) else {
            return;
        };
        self.close(cx, wire, lane, Parting::Graceful);
        match role {
            Role::Dialler { session, connected } => self.attempt_failed(session, connected, cause),
            Role::Acceptor { from, .. } => self.stranger_dropped(from, cause),
        }
    }

    fn take_handshake(&mut self, cx: &mut Context, slot: u32) -> Option<Handshake> {
        let handshake = self.handshakes.remove(&slot)?;
        match handshake.role {
            Role::Acceptor { .. } => self.callers.retain(|&caller| caller != slot),
            Role::Dialler { session, .. } => self.forget_attempt(session, slot),
        }
        self.note_change(cx);
        Some(handshake)
    }

    /// Closes any lane. No loss of it is reported afterwards, since its slot may be used again.
    pub fn close(&mut self, cx: &mut Context, wire: &mut impl Wire, lane: LaneId, how: Parting) {
        self.take_handshake(cx, lane.slot);
        self.losses.retain(|(lost, _)| lost.slot != lane.slot);
        wire.close(lane, how);
    }

    pub fn close_handshakes(&mut self, cx: &mut Context, wire: &mut impl Wire) {
        while let Some(lane) = self.handshakes.values().next().map(|it| it.lane) {
            self.close(cx, wire, lane, Parting::Reset);
        }
    }

    fn greeting(&mut self, cx: &Context, abilities: &[u8]) -> Vec<u8> {
        self.nonces += 1;
        let hash = blake3::keyed_hash(&cx.setup.seed, &self.nonces.to_le_bytes());
        let nonce: Nonce = std::array::from_fn(|at| hash.as_bytes()[at]);
        Greeting {
            instance: self.instance,
            nonce,
            abilities,
        }
        .encode()
    }

    fn terms<'a>(&self, cx: &Context, code: u8, transports: &'a [u8]) -> Terms<'a> {
        let (firewalled, port) = (cx.setup.firewalled, cx.setup.port);
        Terms {
            code,
            firewalled,
            port,
            dials: self.proofs,
            transports,
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn greetings_in(&self, slot: u32) -> &[u8] {
        self.handshakes.get(&slot).map_or(&[], |it| &it.greetings)
    }

    #[cfg(any(test, fuzzing))]
    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}

/// Sends one handshake message. A connection this young always has room for it.
fn say(wire: &mut impl Wire, lane: LaneId, body: &[u8]) {
    let message = hello::wrap(body);
    wire.emit(lane, message.len(), |out, _| out.copy_from_slice(&message));
}
