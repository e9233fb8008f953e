//! Senders that have no credit. For programs written for an MPI with no limits, credit is elastic.
//!
//! A sender that has used up its credit waits, so a slow receiver slows it and neither grows. But
//! the receiver may be waiting for something that lies behind that backlog. So the sender says that
//! it is starved, and a receiver that keeps polling without taking a message lends it more credit.
//! Credit that is freed later pays the loan back first.
//!
//! A receiver that is not elastic keeps to its cap. Where it would have lent, it says that it is
//! full, and sends fail instead of waiting for ever.

use std::time::{Duration, Instant};

use super::Core;
use super::frame::Frame;
use super::inspect::note;
use super::link::{Credit, Link};
use super::ops::State;
use super::peers::PeerState;
use crate::Error;
use crate::Transport;
use crate::wire::Wire;

/// How long a receiver polls in vain before it lends, if what it waits for could come from that peer.
const SHORT_PATIENCE: Duration = Duration::from_millis(1);
/// Otherwise. It may wait for a third peer that waits for the starved one, which it cannot know.
const LONG_PATIENCE: Duration = Duration::from_millis(100);
/// How long sends are refused for lack of credit before a peer that is not elastic hears of it.
const PLEA_INTERVAL: Duration = Duration::from_secs(1);
/// Up to this length a message waits for credit rather than for its match, since programs count on
/// such sends to end before a receive is posted. Other MPIs promise less within a host.
const LONGEST_UNMATCHED: usize = 64 << 10;
const LONGEST_UNMATCHED_IN_A_HOST: usize = 8 << 10;

pub(super) fn longest_unmatched(transport: Transport) -> usize {
    match transport {
        Transport::Shm => LONGEST_UNMATCHED_IN_A_HOST,
        _ => LONGEST_UNMATCHED,
    }
}

/// A peer has said that it is starved.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Starvation {
    /// When a poll first saw it since a message was last taken, and when one last considered it.
    seen: Option<(Instant, Instant)>,
    /// Whether it has said so since a message was last taken.
    repeated: bool,
}

/// How far a sender has come in telling a peer that is not elastic that it is starved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Plea {
    #[default]
    None,
    DueAt(Instant),
    /// The next is timed from the answer, so that a peer that was away has time to receive.
    Unanswered,
    Refused,
}

impl Link {
    /// A `Status` has come.
    pub(super) fn add_credit(&mut self, credit: Credit) {
        self.credit = self.credit + credit;
        self.starved &= credit == Credit::default();
        if credit.headers > 0 || self.plea == Plea::Unanswered {
            self.plea = Plea::None;
        }
    }
}

impl PeerState {
    /// The credit that the next `Status` grants.
    pub(super) fn credit_to_grant(&self) -> Credit {
        self.link.owed - self.repayable() + self.link.overdraft
    }

    /// A peer that has sent past its credit may have taken the room that would repay its debt.
    fn repayable(&self) -> Credit {
        self.link.owed.min(self.debt).min(self.room)
    }

    /// That `Status` has left.
    pub(super) fn credit_granted(&mut self) {
        if self.credit_to_grant() != Credit::default() {
            self.link.starvation = None;
        }
        let repaid = self.repayable();
        self.link.owed = Credit::default();
        let lent = std::mem::take(&mut self.link.overdraft);
        self.debt = self.debt - repaid + lent;
        self.room = self.room - repaid + lent;
    }

    /// What will be left of its debt after the next `Status`.
    pub(super) fn net_debt(&self) -> Credit {
        self.debt - self.debt.min(self.link.owed)
    }

    /// Takes room that the peer has not paid for. Credit that is freed later repays it.
    pub(super) fn borrow_room(&mut self, room: Credit) {
        self.debt = self.debt + room;
    }

    /// One of its messages has been taken, so this side is not stuck.
    #[inline(always)]
    pub(super) fn note_message_taken(&mut self) {
        if let Some(starvation) = &mut self.link.starvation {
            *starvation = Starvation::default();
        }
    }
}

impl Core {
    /// A send to this peer waits for credit.
    pub(super) fn starve(&mut self, index: u32) {
        let peer = &mut self.peers[index];
        if peer.link.elastic && !std::mem::replace(&mut peer.link.starved, true) {
            peer.traffic.credit_stalls += 1;
            self.peers.reply(index, Frame::Starved);
        }
    }

    /// An operation cannot be accepted for lack of credit. Returns what to tell its user.
    pub(super) fn plead(&mut self, wire: &mut impl Wire, index: u32) -> Error {
        self.starve(index);
        let peer = &mut self.peers[index];
        peer.traffic.credit_stalls += 1;
        match peer.link.plea {
            _ if peer.link.elastic || !peer.link.granted => {}
            Plea::None => peer.link.plea = Plea::DueAt(wire.now() + PLEA_INTERVAL),
            Plea::DueAt(due) if due <= wire.now() => {
                peer.link.plea = Plea::Unanswered;
                self.peers.reply(index, Frame::Starved);
            }
            Plea::DueAt(_) | Plea::Unanswered => {}
            Plea::Refused => return Error::PeerFull,
        }
        Error::QueueFull
    }

    fn answer_plea(&mut self, index: u32) {
        let peer = &mut self.peers[index];
        let starvation = peer.link.starvation.get_or_insert_default();
        let repeated = std::mem::replace(&mut starvation.repeated, true);
        // A large put that is being served may hold credit, and frees it unaided.
        let is_stuck = repeated && peer.room.headers == 0 && peer.link.serving == 0;
        if is_stuck && self.may_wait_for(index) {
            note!(self, Full(self.peers[index].handle));
            self.peers.reply(index, Frame::Full);
        }
        self.last_miss = None;
        self.status_due(index);
    }

    pub(super) fn on_full(&mut self, index: u32) {
        let link = &mut self.peers[index].link;
        if link.credit.headers == 0 {
            link.plea = Plea::Refused;
        }
    }

    pub(super) fn on_starved(&mut self, index: u32) {
        if !self.setup.elastic {
            return self.answer_plea(index);
        }
        self.peers[index].link.starvation.get_or_insert_default();
        if !self.starving.contains(&index) {
            self.starving.push(index);
        }
        if self.closing {
            self.overdraw(index);
        }
        self.status_due(index);
    }

    /// Whether [`Core::relieve`] has a peer to consider.
    #[inline(always)]
    pub fn has_starving(&self) -> bool {
        !self.starving.is_empty()
    }

    /// Lends to the starved peers that this side may be waiting for. Call it after each poll that
    /// the endpoint's user makes, and after no other.
    pub fn relieve(&mut self, now: Instant) {
        let mut starving = std::mem::take(&mut self.starving);
        starving.retain(|&index| {
            let Some(starvation) = &mut self.peers[index].link.starvation else {
                return false;
            };
            let (since, considered) = starvation.seen.get_or_insert((now, now));
            if now >= *considered + SHORT_PATIENCE {
                *considered = now;
                if now >= *since + LONG_PATIENCE || self.may_wait_for(index) {
                    self.overdraw(index);
                }
            }
            true
        });
        self.starving = starving;
    }

    fn may_wait_for(&mut self, index: u32) -> bool {
        let mut posted = (self.ops.all_pending()).filter(|(_, op)| op.state == State::Posted);
        let link = &self.peers[index].link;
        link.starved
            || posted.any(|(_, op)| op.request.peer.is_none_or(|peer| peer.index == index))
            || (self.last_miss).is_some_and(|missed| missed.is_none_or(|peer| peer.index == index))
    }

    pub(super) fn overdraw(&mut self, index: u32) {
        let least = Credit::one(2 * LONGEST_UNMATCHED);
        self.peers[index].link.overdraft = self.peers.cap + least - self.peers.cap.min(least);
        self.last_miss = None;
        self.status_due(index);
    }
}
