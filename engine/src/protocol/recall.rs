//! Taking back a message that has left, if nothing has matched it.
//!
//! Both sides of a link count its messages, so a message has a number that never travels with it.
//! A recall names that number, and the receiver answers whether it has dropped the message.

use std::num::NonZeroU64;

use super::Core;
use super::frame::{Envelope, Frame, Outcome};
use super::matching::Pattern;
use super::ops::State;
use crate::wire::Wire;
use crate::{Error, Fate, Filter, Kind, MessageId, OpId, Operation};

/// How many dropped messages an endpoint remembers. A recall of another fails, as if it had matched.
const MOST_DROPPED: usize = 1 << 16;

/// Numbers the messages of one direction of a link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Numbering {
    /// The number before the link's first. Each link has its own, so that no two share a number.
    base: u64,
    last: u64,
}

impl Numbering {
    /// Each endpoint counts its links from a random `serial`. The factor spreads them evenly over 63 bits.
    pub fn for_link(serial: u64) -> Numbering {
        let base = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1;
        Numbering { base, last: base }
    }

    #[inline(always)]
    pub fn last(&self) -> u64 {
        self.last
    }

    pub fn total(&self) -> u64 {
        self.last - self.base
    }

    /// Returns the number of the last of them.
    #[inline(always)]
    pub fn count(&mut self, messages: u64) -> u64 {
        self.last += messages;
        self.last
    }

    /// The place of a message among the link's, from 1, which is how a frame names it.
    fn place_of(&self, number: u64) -> Option<u64> {
        (self.base + 1..=self.last)
            .contains(&number)
            .then(|| number - self.base)
    }

    fn number_at(&self, place: u64) -> u64 {
        self.base.saturating_add(place)
    }
}

impl Operation {
    /// For a send that has started, the name of its message.
    #[inline(always)]
    pub(super) fn message_id(&self) -> Option<MessageId> {
        let number = NonZeroU64::new(self.mask).filter(|_| self.kind == Kind::Send);
        number.map(MessageId)
    }
}

impl Core {
    /// Cancels a receive that has not matched, or a send of which nothing has left.
    pub fn cancel_unstarted(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let unstarted = self.ops.is(id, State::Queued) || self.ops.is(id, State::Posted);
        unstarted && self.cancel(wire, id)
    }

    pub fn message_id(&self, id: OpId) -> Option<MessageId> {
        self.ops.unreaped(id)?.request.message_id()
    }

    /// Checks that the message left on the peer's present link, and that the peer still listens.
    pub(super) fn admit_recall(&self, index: u32, recall: &Operation) -> Result<(), Error> {
        let peer = &self.peers[index];
        match peer.link.sent.place_of(recall.mask) {
            Some(_) if peer.link.goodbye_heard => Err(Error::PeerClosed),
            Some(_) => Ok(()),
            // With no earlier link to have left on, it is a message of another peer or endpoint.
            None if peer.traffic.links <= 1 && peer.link.id.is_some() => Err(Error::StaleHandle),
            None => Err(peer.standing.error().unwrap_or(Error::LinkReset)),
        }
    }

    /// It needs no credit, so it passes the backlog. Its message has already left that.
    pub(super) fn recall(&mut self, recall: Operation) -> OpId {
        let (envelope, number) = (recall.envelope(), recall.mask);
        let id = self.ops.insert(recall, State::Queued);
        self.begin_transfer(id, State::Waiting);
        let index = self.ops[id.slot()].peer();
        let place = self.peers[index].link.sent.place_of(number);
        let frame = Frame::Recall {
            envelope,
            id: id.0,
            place: place.expect("admission checked the number"),
        };
        self.peers.reply(index, frame);
        id
    }

    pub(super) fn on_recall(&mut self, index: u32, envelope: Envelope, id: u64, place: u64) {
        let number = self.peers[index].link.arrived.number_at(place);
        let outcome = match self.find_unmatched(index, envelope, number) {
            Some(slot) => {
                self.drop_as_unmatched(slot);
                Outcome::Done
            }
            None if self.dropped.remove(&number) => Outcome::Done,
            // Closing drops messages, so one that is gone need not have matched.
            None if self.closing => Outcome::Closed,
            None => Outcome::Matched,
        };
        self.answer(index, id, outcome);
    }

    fn drop_as_unmatched(&mut self, slot: u32) {
        let arrival = self.take_arrival(slot);
        if let Some(send) = arrival.id {
            self.answer(arrival.source, send, Outcome::Unmatched);
        }
        self.drop_body(arrival.body);
    }

    pub fn drop_unmatched(&mut self, filter: Filter) {
        let mut gaps = Vec::new();
        while let Ok(Some(slot)) = self.find_arrival(filter) {
            if let Some(gap) = self.take_gap(slot) {
                gaps.push(gap);
                continue;
            }
            if self.dropped.len() == MOST_DROPPED {
                self.dropped.pop_first();
            }
            self.dropped.insert(self.arrivals[slot].number);
            self.drop_as_unmatched(slot);
        }
        // What was lost may have had a tag that is still wanted.
        for (source, place) in gaps.into_iter().filter(|_| filter.ignore != !0) {
            self.report_gap(source, place);
        }
    }

    /// It looks at the oldest message with that tag, and then back from the newest. So recalling
    /// many messages in the order sent, or in its reverse, takes constant time for each.
    fn find_unmatched(&mut self, source: u32, envelope: Envelope, number: u64) -> Option<u32> {
        let space = usize::from(envelope.untagged);
        let pattern = Pattern::new(Some(source), envelope.tag, 0);
        let oldest = self.arrivals.queues[space].find(pattern)?;
        let newest_first = self.arrivals.queues[space].newest_first(pattern);
        let mut candidates = [oldest].into_iter().chain(newest_first);
        candidates.find(|&slot| self.arrivals[slot].number == number)
    }
}

/// What a send ends with, when a recall has taken its message back.
pub(super) const RECALLED: Error = Error::Cancelled(Fate::NeverStarted);

#[test]
fn a_number_means_nothing_on_another_link() {
    let (mut old, mut new) = (Numbering::for_link(1), Numbering::for_link(2));
    let (first, third) = (old.count(1), old.count(2));
    new.count(1 << 40);
    assert_eq!(
        [first, third].map(|it| old.place_of(it)),
        [Some(1), Some(3)]
    );
    assert_eq!(old.number_at(3), third);
    assert_eq!(old.place_of(third + 1), None);
    assert_eq!(new.place_of(first), None);
    assert_eq!(Numbering::default().place_of(first), None);
}
