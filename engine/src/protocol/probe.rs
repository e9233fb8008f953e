//! Looking at the unexpected messages, and taking one, with no operation.

use super::Core;
use super::arrivals::{Arrival, Body};
use super::matching::Pattern;
use super::peers::Standing;
use crate::wire::Wire;
use crate::{Claim, Error, Filter, Memory, Probed, Tag};

impl Core {
    /// The slot of the message that a receive would take.
    #[inline(always)]
    pub(super) fn find_arrival(&mut self, filter: Filter) -> Result<Option<u32>, Error> {
        let source = filter.from.map(|peer| self.peers.resolve(peer));
        let pattern = Pattern::new(source.transpose()?, filter.tag.0, filter.ignore);
        Ok(self.arrivals.queues[0].find(pattern))
    }

    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        !self.arrivals.queues[0].is_empty()
    }

    #[inline(always)]
    fn probed(&self, slot: u32) -> Probed {
        let arrival = &self.arrivals[slot];
        Probed {
            peer: self.peers[arrival.source].handle,
            tag: Tag(arrival.envelope.tag),
            data: arrival.envelope.data,
            len: arrival.len,
        }
    }

    #[inline(always)]
    pub fn probe(&mut self, wire: &mut impl Wire, filter: Filter) -> Result<Probed, Error> {
        match self.find_arrival(filter)? {
            Some(slot) if self.take_gap(slot).is_some() => Err(Error::MessagesLost),
            Some(slot) => Ok(self.probed(slot)),
            None => Err(self.missed(wire, filter)),
        }
    }

    pub fn claim(
        &mut self,
        wire: &mut impl Wire,
        filter: Filter,
    ) -> Result<(Probed, Claim), Error> {
        match self.find_arrival(filter)? {
            Some(slot) if self.take_gap(slot).is_some() => Err(Error::MessagesLost),
            Some(slot) => {
                self.note_taken(self.arrivals[slot].source, self.arrivals[slot].envelope);
                Ok((self.probed(slot), Claim(self.arrivals.claim(slot))))
            }
            None => Err(self.missed(wire, filter)),
        }
    }

    /// Says why nothing was found. Only a link can tell that a peer is dead, so it plans a dial.
    #[inline(never)]
    fn missed(&mut self, wire: &mut impl Wire, filter: Filter) -> Error {
        self.last_miss = Some(filter.from);
        let Some((given, Ok(index))) = filter.from.map(|peer| (peer, self.peers.resolve(peer)))
        else {
            return Error::NoMessage;
        };
        let peer = &self.peers[index];
        let standing = peer.standing;
        if peer.link.id.is_none() && standing == Standing::Good && self.may_dial_peer(given) {
            self.dial_later(wire, index);
        }
        standing.error().unwrap_or(Error::NoMessage)
    }

    /// Takes the message that a receive would, if all of it is here and fits.
    #[inline(always)]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        let slot = self.find_arrival(filter).ok()??;
        let probed = self.probed(slot);
        match &self.arrivals[slot] {
            Arrival {
                body: Body::Eager(payload),
                id: None,
                ..
            } if into.receive(payload) => {}
            _ => return None,
        }
        let arrival = self.take_arrival(slot);
        self.drop_body(arrival.body);
        Some(probed)
    }
}
