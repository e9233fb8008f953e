//! Keeping a stream at the path's speed once its sender has run out of bytes.
//!
//! Small messages then come as offers, and each would cost its receive a round trip. So a receiver
//! that is taking messages has keepers fetch the next ones, on room that it borrows.

use super::Core;
use super::arrivals::Body;
use super::inspect::note;
use super::link::{Credit, Inbound, Link};
use super::ops::State;
use super::put_back::Heir;
use super::receive::Offer;

impl Link {
    /// Notes an offer that no receive waits for, if it would have come whole but for credit.
    pub(super) fn note_offer(&mut self, offer: Offer) {
        let is_small = (1..=self.limits.longest_eager()).contains(&offer.len);
        // A confirmation must wait for the match.
        if is_small && offer.loan.is_none() && !offer.confirm {
            if self.offered.len() > 2 * self.inbound.len() + 16 {
                self.offered.retain(|id| self.inbound.contains_key(id));
            }
            self.offered.push_back(offer.id);
        }
    }
}

impl Core {
    /// One of a peer's unexpected messages has been received.
    #[inline]
    pub(super) fn read_ahead(&mut self, index: u32) {
        while let Some(&id) = self.peers[index].link.offered.front() {
            if let Some(&Inbound::Arrival(slot)) = self.peers[index].link.inbound.get(&id)
                && let Body::Offer {
                    loan: None,
                    confirm: false,
                } = self.arrivals[slot].body
                && !self.arrivals[slot].claimed
                && !self.fetch_ahead(slot, id)
            {
                return;
            }
            self.peers[index].link.offered.pop_front();
        }
    }

    /// False if it must wait for room.
    fn fetch_ahead(&mut self, slot: u32, id: u64) -> bool {
        let (index, len) = (self.arrivals[slot].source, self.arrivals[slot].len);
        let (cap, bytes) = (self.peers.cap.bytes, len as u64);
        if len == 0 || bytes > cap {
            return true;
        }
        // The user's own operations must still find room.
        if self.peers[index].net_debt().bytes + bytes > cap
            || 2 * self.ops.live() >= self.setup.queue_depth
        {
            return false;
        }
        note!(self, ReadAhead(self.arrivals[slot].envelope.tag));
        self.peers[index].borrow_room(Credit { headers: 0, bytes });
        let keeper = self.new_keeper(index, len);
        self.join_transfer(keeper.slot(), id, State::Receiving, 0);
        self.ask(keeper.slot(), 0);
        self.heirs.insert(keeper, Heir::Arrival(slot));
        let arrival = &mut self.arrivals[slot];
        (arrival.id, arrival.body) = (None, Body::Arriving { keeper, len });
        true
    }
}
