//! What the simulator needs in order to follow a link from lane to lane.

use crate::Peer;
use crate::protocol::connect::hello::{Terms, unwrap};
use crate::protocol::{Protocol, rails};
use crate::wire::{LaneId, Wire};

impl Protocol {
    /// The id of its link with a peer.
    pub fn link_with(&self, peer: Peer) -> Option<u64> {
        let session = self.cx.sessions.get(peer)?;
        session.lane().map(|_| session.link.charter.id)
    }

    pub fn links(&self) -> Vec<u64> {
        Vec::from_iter(self.peers().filter_map(|peer| self.link_with(peer)))
    }

    /// How many payloads its links have copied and still keep.
    pub fn replay_copies(&self) -> usize {
        self.cx.replay_copies.in_use()
    }

    /// The most bytes that lack a receipt on any trunk or rail.
    pub fn most_unreceipted(&self) -> u64 {
        let paths = (self.cx.sessions.ids().into_iter()).flat_map(|id| rails::paths(&self.cx, id));
        let kept = paths.map(|id| self.cx.sessions[id].replay.kept());
        kept.map(|it| it.end - it.start).max().unwrap_or(0)
    }

    /// Starts to move a link to a new lane on the same path. False if it has no sound one.
    pub fn move_link(&mut self, wire: &mut impl Wire, peer: Peer) -> bool {
        let (session, id) = (&self.cx.sessions[peer.index], peer.index);
        let is_sound = session.flowing_lane().is_some_and(LaneId::can_lose_bytes);
        let to =
            (session.link.charter.witness).filter(|_| is_sound && !session.has_heard_goodbye());
        to.inspect(|&to| self.connector.move_link(&mut self.cx, wire, id, to))
            .is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.cx.sessions.iter().any(|it| it.link.pause.is_on())
    }

    pub fn is_mending(&self) -> bool {
        let is_interrupted = self.cx.sessions.iter().any(|it| it.link.is_interrupted);
        self.connector.has_outages() || is_interrupted || self.is_paused()
    }

    /// The link that a proof or a verdict names, and how many of its bytes the sender has taken.
    pub fn link_in(message: &[u8]) -> Option<(u64, u64)> {
        let body = unwrap(&mut message.to_vec()).ok()??;
        Terms::decode(&body).ok().map(|it| (it.link, it.received))
    }
}
