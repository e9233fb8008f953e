//! Making lanes: dials, callers, and the handshake between them.

mod accept;
mod comeback;
mod dial;
pub mod hello;
mod paths;
mod reconnect;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use dial::Dial;
pub use dial::may_dial;
use hello::{Greeting, Nonce, Terms};
use reconnect::Outage;

use super::context::Context;
use super::link::Charter;
use super::session::SessionId;
use super::{drain, resume};
use crate::wire::{LaneId, Parting, Wire};
use crate::{Address, Cause};

/// The fewest and the most bytes between two receipts.
const RECEIPT_INTERVALS: [u64; 2] = [8 << 10, 1 << 20];
/// Shared among the open lanes, this gives a new link's interval. So what idle links keep grows slowly
/// with their number.
const UNRECEIPTED: u64 = 16 << 20;

/// What the rest of the protocol must deal with, before it asks for more.
#[derive(Debug)]
pub enum Report {
    /// A session has a new lane, on which the `early` bytes have come already.
    Linked {
        session: SessionId,
        lane: LaneId,
        /// Only a new link has one.
        charter: Option<Charter>,
        early: Vec<u8>,
    },
    /// A `HOST:PORT` handle has turned out to name the endpoint of another session.
    Alias {
        alias: SessionId,
        session: SessionId,
    },
    /// A dial has failed, or a link will get no other lane.
    Unreachable(SessionId, Cause),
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

impl Handshake {
    fn is_connected(&self) -> bool {
        match self.role {
            Role::Dialler { connected, .. } | Role::Redialler { connected, .. } => connected,
            Role::Acceptor { .. } => true,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Dialler {
        session: SessionId,
        connected: bool,
    },
    /// It wants a new lane for a link.
    Redialler {
        session: SessionId,
        connected: bool,
    },
    /// The deadline is set when a turn first sees the time.
    Acceptor {
        from: SocketAddr,
        deadline: Option<Instant>,
    },
}

#[derive(Clone, Copy)]
struct Resumption {
    /// How many bytes of the link the peer has, unless it is only now getting that link.
    count: Option<u64>,
    /// Whether the old lane was sound.
    is_move: bool,
}

/// What became of a handshake after one message.
enum Step {
    Continue,
    Linked(SessionId, LaneId, Charter),
    Resumed(SessionId, LaneId, Resumption),
    /// The caller has proved itself, and a path is on trial.
    Trial,
    /// The wire or the old lane needs time, and the message must then be heard again.
    Wait(Vec<u8>),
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
    outages: BTreeMap<SessionId, Outage>,
    /// The slots of callers that have proved nothing yet, oldest first.
    callers: Vec<u32>,
    /// The slots of handshakes with new input.
    heard: Vec<u32>,
    losses: Vec<(LaneId, Cause)>,
    stalls: Vec<LaneId>,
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

    pub fn note_change(&mut self, cx: &mut Context) {
        self.has_changed = true;
        cx.park();
    }

    pub fn connected(&mut self, lane: LaneId) {
        let role = self.handshakes.get_mut(&lane.slot).map(|it| &mut it.role);
        if let Some(Role::Dialler { connected, .. } | Role::Redialler { connected, .. }) = role {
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

    pub fn stalled(&mut self, cx: &mut Context, lane: LaneId) {
        self.stalls.push(lane);
        self.note_change(cx);
    }

    /// Does its work until there is something to report.
    pub fn poll(&mut self, cx: &mut Context, wire: &mut impl Wire) -> Option<Report> {
        loop {
            if let Some(report) = self.reports.pop_front() {
                return Some(report);
            } else if let Some(slot) = self.heard.pop() {
                self.continue_handshake(cx, wire, slot);
            } else if let Some((lane, cause)) = self.losses.pop() {
                cx.note_moved();
                if self.handshakes.contains_key(&lane.slot) {
                    self.fail_handshake(cx, wire, lane.slot, cause);
                } else if let Some(state) = cx.lanes.get(lane) {
                    let id = state.session();
                    let cause = if state.is_broken() {
                        Cause::Malformed
                    } else {
                        cause
                    };
                    if !self.lane_lost(cx, wire, (id, lane), cause) {
                        return Some(Report::Unreachable(id, cause));
                    }
                }
            } else if let Some(lane) = self.stalls.pop() {
                self.lane_stalled(cx, wire, lane);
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
                    .chain(self.run_outages(cx, wire, now))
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

    /// Begins the handshake of a connection that this side has just dialled.
    fn say_hello(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        lane: LaneId,
        role: Role,
    ) {
        cx.sessions[id].counts.dials += 1;
        let hello = self.greeting(cx, &[]);
        say(wire, lane, &hello);
        self.begin_handshake(cx, lane, role, hello);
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
            (Ok(Some(body)), Role::Redialler { session, .. }) => {
                self.redialler_heard(cx, wire, slot, session, &body)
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
            Ok(Step::Linked(session, chosen, charter)) => {
                self.finish_handshake(cx, (session, chosen), Some(charter));
                self.abandon_dial(cx, wire, session);
            }
            Ok(Step::Resumed(session, chosen, how)) => {
                let mark = self.finish_handshake(cx, (session, chosen), None);
                self.resume(cx, wire, (session, chosen), how);
                if how.count.is_none() {
                    cx.sessions[session].link.stale_messages = 0;
                } else if !reconnect::keeps_lane(cx, session) {
                    resume::exchange_marks(cx, session, mark);
                }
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

    /// Returns the lane's mark.
    fn finish_handshake(
        &mut self,
        cx: &mut Context,
        (session, lane): (SessionId, LaneId),
        charter: Option<Charter>,
    ) -> u64 {
        let handshake = self
            .take_handshake(cx, lane.slot)
            .expect("it has just spoken");
        // Beside another transport, the socket carries only wake-ups.
        let keeps_lane = charter.is_none() && reconnect::keeps_lane(cx, session);
        let carries_frames = lane == handshake.lane && !keeps_lane;
        self.reports.push_back(Report::Linked {
            session,
            lane,
            charter,
            early: if carries_frames {
                handshake.inbox
            } else {
                Vec::new()
            },
        });
        hello::mark_of(&handshake.greetings)
    }

    fn fail_handshake(&mut self, cx: &mut Context, wire: &mut impl Wire, slot: u32, cause: Cause) {
        let Some(&Handshake { lane, role, .. }) = self.handshakes.get(&slot) else {
            return;
        };
        if let Role::Redialler { session, .. } = role {
            self.call_failed(cx, wire, (session, slot), cause);
        }
        self.close(cx, wire, lane, Parting::Graceful);
        match role {
            Role::Dialler { session, connected } => self.attempt_failed(session, connected, cause),
            Role::Redialler { .. } => {}
            Role::Acceptor { from, .. } => self.stranger_dropped(from, cause),
        }
    }

    fn take_handshake(&mut self, cx: &mut Context, slot: u32) -> Option<Handshake> {
        let handshake = self.handshakes.remove(&slot)?;
        match handshake.role {
            Role::Acceptor { .. } => self.callers.retain(|&caller| caller != slot),
            Role::Dialler { session, .. } => self.forget_attempt(session, slot),
            Role::Redialler { session, .. } => {
                self.forget_call(session, slot);
                drain::end(cx, session);
            }
        }
        self.note_change(cx);
        Some(handshake)
    }

    /// Closes any lane. No loss of it is reported afterwards, since its slot may be used again.
    pub fn close(&mut self, cx: &mut Context, wire: &mut impl Wire, lane: LaneId, how: Parting) {
        self.take_handshake(cx, lane.slot);
        self.forget_news_of(lane);
        wire.close(lane, how);
    }

    fn forget_news_of(&mut self, lane: LaneId) {
        self.losses.retain(|(lost, _)| lost.slot != lane.slot);
        self.stalls.retain(|stalled| stalled.slot != lane.slot);
    }

    pub fn close_handshakes(&mut self, cx: &mut Context, wire: &mut impl Wire) {
        while let Some(lane) = self.handshakes.values().next().map(|it| it.lane) {
            self.close(cx, wire, lane, Parting::Reset);
        }
    }

    fn nonce(&mut self, cx: &Context) -> Nonce {
        self.nonces += 1;
        let hash = blake3::keyed_hash(&cx.setup.seed, &self.nonces.to_le_bytes());
        std::array::from_fn(|at| hash.as_bytes()[at])
    }

    fn greeting(&mut self, cx: &Context, abilities: &[u8]) -> Vec<u8> {
        Greeting {
            instance: self.instance,
            nonce: self.nonce(cx),
            abilities,
        }
        .encode()
    }

    /// For a link that has carried nothing.
    fn terms<'a>(&self, cx: &Context, link: u64, code: u8, transports: &'a [u8]) -> Terms<'a> {
        let [least, most] = RECEIPT_INTERVALS;
        let share = (UNRECEIPTED / cx.lanes.len().max(1) as u64).clamp(least, most);
        Terms {
            code,
            address: Address {
                firewalled: cx.setup.firewalled,
                ..cx.setup.address.clone()
            },
            dials: self.proofs,
            link,
            received: 0,
            // Payloads count for a quarter, and a receipt must come before the link has to wait for it.
            receipt_interval: share.min(cx.setup.replay_bytes as u64 / 4),
            label: match code {
                // These may go to a stranger.
                hello::verdict::DENIED | hello::verdict::NO_LINK => Default::default(),
                _ => cx.setup.label.clone(),
            },
            transports,
        }
    }

    /// For a session's link, whose old lane must be read no further.
    fn terms_for<'a>(
        &self,
        cx: &Context,
        id: SessionId,
        code: u8,
        transports: &'a [u8],
    ) -> Terms<'a> {
        Terms {
            received: cx.reader(id).map_or(0, |it| it.received()),
            ..self.terms(cx, cx.sessions[id].link.charter.id, code, transports)
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn greetings_in(&self, slot: u32) -> &[u8] {
        self.handshakes.get(&slot).map_or(&[], |it| &it.greetings)
    }

    #[cfg(test)]
    pub fn has_outages(&self) -> bool {
        !self.outages.is_empty()
    }

    #[cfg(any(test, fuzzing))]
    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}

/// What a handshake gives a new link, by the peer's `terms` and the places that are `known` for it.
fn charter(terms: &Terms, (code, secret): (u8, hello::Secret), known: &[SocketAddr]) -> Charter {
    // A stranger must not choose where this endpoint dials.
    let is_news = |it: &&SocketAddr| code != hello::credential::NONE && !known.contains(it);
    let sockets = known
        .iter()
        .chain(terms.address.sockets.iter().filter(is_news));
    Charter {
        id: terms.link,
        secret,
        // Receipts must not prompt each other.
        receipt_interval: terms.receipt_interval.clamp(128, RECEIPT_INTERVALS[1]),
        sockets: sockets.copied().collect(),
        ..Charter::default()
    }
}

/// Sends one handshake message. A connection this young always has room for it.
fn say(wire: &mut impl Wire, lane: LaneId, body: &[u8]) {
    let message = hello::wrap(body);
    wire.emit(lane, message.len(), |out, _| out.copy_from_slice(&message));
}
