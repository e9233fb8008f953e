//! Freeing what is kept for peers that have gone, without losing what they sent.

use super::frame::Frame;
use super::transmit::emit;
use super::{Core, SELF};
use crate::wire::{Parting, Wire};
use crate::{Error, Peer};

/// How many departed peers are remembered. Until then one that comes back keeps its handle, and a
/// message from one can still be given back.
const REMEMBERED: usize = 1024;

impl Core {
    /// Ends everything to do with `peer`. If it has gone, its messages can still be received.
    pub fn forget(&mut self, wire: &mut impl Wire, peer: Peer) -> Result<(), Error> {
        match self.peers.resolve(peer) {
            Ok(_) if peer.index != SELF => {}
            // One that it once had may have been freed unasked.
            Err(error) if !self.peers.once_had(peer) => return Err(error),
            _ => return Ok(()),
        }
        let link = self.peers[peer.index].link.id;
        if let Some(link) = link {
            emit(wire, link, Frame::Goodbye);
        }
        self.end_link(wire, peer.index, Parting::Graceful, Error::StaleHandle);
        let has_gone = link.is_none() && self.peers[peer.index].traffic.links > 0;
        self.peers.retire(peer.index);
        if has_gone {
            self.note_departure(peer.index);
        } else {
            self.drop_arrivals(|arrival| arrival.source == peer.index, None);
            self.peers.free(peer.index);
        }
        Ok(())
    }

    /// A peer has lost its link, or has been forgotten. It may push out the ones that went first.
    pub(super) fn note_departure(&mut self, index: u32) {
        if self.is_unwanted(index) {
            self.departures += 1;
            self.peers[index].departure = self.departures;
            self.departed.push_back((index, self.departures));
        }
        // Two for each, so that the list shrinks again once messages have been taken.
        for _ in 0..2 {
            let is_long = self.departed.len() > REMEMBERED;
            let Some((index, departure)) = self.departed.pop_front_if(|_| is_long) else {
                return;
            };
            if self.peers[index].departure != departure || !self.is_unwanted(index) {
                continue;
            }
            if self.peers[index].held(self.peers.cap).headers > 0
                || self.ops.all_pending().any(|(_, op)| op.peer() == index)
            {
                self.departed.push_back((index, departure));
            } else {
                self.peers.retire(index);
                self.peers.free(index);
            }
        }
    }

    /// Whether it has no link, and has been forgotten or only ever called this endpoint unasked.
    fn is_unwanted(&self, index: u32) -> bool {
        let peer = &self.peers[index];
        let unasked = peer.address.is_none() && self.setup.redials && index != SELF;
        peer.link.id.is_none() && peer.dial.is_none() && (unasked || !peer.live)
    }
}
