//! Sessions: what this endpoint and each peer have promised each other.
//!
//! A session exists before it has a lane, and outlives it. It holds order, credit, acknowledgements
//! and the backlog. The lane holds only its place in a stream of bytes.

mod acks;
mod backlog;
mod credit;
mod deferred;
pub mod flights;
mod mappings;
mod name;
mod replies;
mod sequence;
mod sharing;
mod table;
#[cfg(test)]
mod tests;
mod transfers;

use acks::Acks;
pub use acks::REQUEST_WINDOW;
use backlog::Backlog;
pub use credit::{Credit, Request, Room};
use credit::{ReceiveCredit, SendCredit};
use mappings::Mappings;
use name::Name;
use replies::Replies;
use sequence::Sequence;
pub use table::Sessions;
pub use transfers::Inbound;
use transfers::Transfers;

use super::link::{Link, Replay};
use crate::wire::{LaneId, Limits};
use crate::{Cause, Error, Peer, Route, Traffic};

/// The index of a [`Peer`].
pub type SessionId = u32;
/// The session of the endpoint with itself.
pub const SELF: SessionId = 0;

/// The slot of a link's lane while it has none.
const NO_SLOT: u32 = u32::MAX;

/// How a session's last lane or dial ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Good,
    Down(Cause),
    Closed,
}

impl Standing {
    /// What waiting for such a peer ends with.
    pub fn error(self) -> Option<Error> {
        match self {
            Standing::Good => None,
            Standing::Down(cause) => Some(Error::PeerDown(cause)),
            Standing::Closed => Some(Error::PeerClosed),
        }
    }
}

/// Its public fields are its parts, which each keep their own rules.
#[derive(Debug)]
pub struct Session {
    handle: Peer,
    lane: Option<LaneId>,
    /// The lane, while a new operation may go straight onto it: no backlog, and no goodbye.
    express: Option<LaneId>,
    /// The same, unless that operation should take a receipt along, which the short paths cannot.
    short: Option<LaneId>,
    limits: Limits,
    standing: Standing,
    has_said_goodbye: bool,
    has_heard_goodbye: bool,
    /// Whether it is on the list of sessions with work to do.
    is_dirty: bool,

    pub name: Name,
    pub link: Link,
    pub replay: Replay,
    pub sequence: Sequence,
    pub send_credit: SendCredit,
    pub receive_credit: ReceiveCredit,
    pub acks: Acks,
    pub backlog: Backlog,
    pub replies: Replies,
    pub transfers: Transfers,
    pub mappings: Mappings,
    /// The counters, but for the sums that [`Session::traffic`] works out.
    pub counts: Traffic,
    /// That of its present or latest lane.
    pub last_transport: Option<crate::Transport>,
}

impl Session {
    fn new(handle: Peer, room: &std::sync::Arc<Room>) -> Session {
        Session {
            handle,
            lane: None,
            express: None,
            short: None,
            limits: Limits::default(),
            standing: Standing::Good,
            has_said_goodbye: false,
            has_heard_goodbye: false,
            is_dirty: false,
            name: Name::default(),
            link: Link::default(),
            replay: Replay::default(),
            sequence: Sequence::default(),
            send_credit: SendCredit::default(),
            receive_credit: ReceiveCredit::new(room),
            acks: Acks::default(),
            backlog: Backlog::default(),
            replies: Replies::default(),
            transfers: Transfers::default(),
            mappings: Mappings::default(),
            counts: Traffic::default(),
            last_transport: None,
        }
    }

    #[inline(always)]
    pub fn handle(&self) -> Peer {
        self.handle
    }

    /// Its link's latest lane, if it has a link. While that reconnects, only the transport means anything.
    pub fn lane(&self) -> Option<LaneId> {
        self.lane
    }

    /// The lane that the wire has open for it.
    pub fn live_lane(&self) -> Option<LaneId> {
        self.lane.filter(|lane| lane.slot != NO_SLOT)
    }

    /// The lane that takes its frames.
    pub fn flowing_lane(&self) -> Option<LaneId> {
        self.lane.filter(|_| !self.link.is_interrupted)
    }

    /// Its link has lost its lane, and waits for another.
    pub fn interrupt(&mut self) {
        self.lane = self.lane.map(|lane| LaneId::new(NO_SLOT, lane.transport));
        self.link.is_interrupted = true;
        self.close_express();
    }

    pub fn move_to(&mut self, lane: LaneId, limits: Limits) {
        (self.lane, self.limits) = (Some(lane), limits);
    }

    /// Its lane, unless an operation must wait behind a backlog, or the session is closing.
    #[inline(always)]
    pub fn express(&self) -> Option<LaneId> {
        self.express
    }

    /// Likewise, for the short paths.
    #[inline(always)]
    pub fn short_lane(&self) -> Option<LaneId> {
        self.short
    }

    #[inline(always)]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }

    /// Lets new operations skip the backlog, if nothing is ahead of them.
    pub fn open_express(&mut self) {
        let is_clear = self.backlog.is_empty() && self.replies.queued() == 0;
        if is_clear && !self.has_heard_goodbye && !self.link.pause.is_on() {
            (self.express, self.short) = (self.flowing_lane(), self.flowing_lane());
        }
    }

    pub fn close_express(&mut self) {
        (self.express, self.short) = (None, None);
    }

    pub fn close_short_paths(&mut self) {
        self.short = None;
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.has_said_goodbye
    }

    pub fn has_heard_goodbye(&self) -> bool {
        self.has_heard_goodbye
    }

    pub fn say_goodbye(&mut self) {
        self.has_said_goodbye = true;
    }

    pub fn hear_goodbye(&mut self) {
        self.has_heard_goodbye = true;
        self.close_express();
    }

    /// `serial` is different for every link of every endpoint.
    pub fn attach(&mut self, lane: LaneId, limits: Limits, serial: u64) {
        debug_assert!(self.lane.is_none() && !self.name.is_alias());
        (self.lane, self.limits) = (Some(lane), limits);
        self.sequence.begin_lane(serial);
        self.receive_credit.restart();
        self.last_transport = Some(lane.transport);
        self.counts.links += u64::from(lane != LaneId::LOCAL);
    }

    /// Its link or its dial has ended with `error`. Nothing is replayed on the next link.
    pub fn detach(&mut self, error: Error) {
        debug_assert!(self.backlog.is_empty());
        self.sequence.end_lane();
        if self.has_heard_goodbye {
            self.sequence.forget_history();
        }
        (self.acks).note_unreported(self.mappings.flights.has_puts().then_some(error));
        self.acks.restart(error);
        self.receive_credit.stop();
        (
            self.send_credit,
            self.replies,
            self.transfers,
            self.mappings,
        ) = Default::default();
        (self.has_said_goodbye, self.has_heard_goodbye) = (false, false);
        self.lane = None;
        self.close_express();
        self.link.end();
    }

    /// Counts a message that has left, and spends its credit. Returns its id.
    #[inline(always)]
    pub fn count_sent(&mut self, route: Route, len: usize) -> u64 {
        let is_eager = !matches!(route, Route::RendezvousDirect | Route::RendezvousStream);
        self.send_credit
            .spend(Credit::one(if is_eager { len } else { 0 }));
        self.counts.routes.add(route, 1);
        self.counts.bytes_sent += len as u64;
        self.sequence.count_sent()
    }

    #[inline(always)]
    pub fn count_access(&mut self, route: Route, len: usize) {
        self.counts.routes.add(route, 1);
        if route != Route::Mapped {
            self.counts.rma_bytes += len as u64;
        }
    }

    /// Returns the number of the last of them.
    #[inline(always)]
    pub fn count_arrivals(&mut self, messages: Credit) -> u64 {
        self.sequence.count_arrivals(messages.headers);
        // A peer can announce a message of any length.
        self.counts.bytes_received = self.counts.bytes_received.wrapping_add(messages.bytes);
        self.sequence.arrived()
    }

    pub fn traffic(&self) -> Traffic {
        use Route::*;
        let sum = |routes: &[Route]| routes.iter().map(|&it| self.counts.routes[it]).sum::<u64>();
        let rendezvous_sent = sum(&[RendezvousDirect, RendezvousStream]);
        let messages_sent = rendezvous_sent + sum(&[EagerCopy, EagerAttached, EagerPipelined]);
        Traffic {
            messages_sent,
            rendezvous_sent,
            messages_received: self.sequence.arrived(),
            rma_started: sum(Route::ALL) - messages_sent,
            rma_mapped: sum(&[Mapped]),
            ..self.counts
        }
    }
}

/// For the log and the dump.
impl std::fmt::Display for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let given = self.name.given_label();
        let name = given.map_or_else(|| self.handle.to_string(), |it| it.name_for(self.handle));
        match self.name.address() {
            Some(address) => write!(f, "{name} at {address:?}"),
            None => name.fmt(f),
        }
    }
}
