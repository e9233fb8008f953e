//! What the simulator needs in order to follow a link from lane to lane.

use crate::Peer;
use crate::protocol::Protocol;
use crate::protocol::connect::hello::{Terms, unwrap};

impl Protocol {
    /// The id of its link with a peer.
    pub fn link_with(&self, peer: Peer) -> Option<u64> {
        let session = self.cx.sessions.get(peer)?;
        session.lane().map(|_| session.link.charter.id)
    }

    pub fn links(&self) -> Vec<u64> {
        Vec::from_iter(self.peers().filter_map(|peer| self.link_with(peer)))
    }

    /// The link that a proof or a verdict names, and how many of its bytes the sender has taken.
    pub fn link_in(message: &[u8]) -> Option<(u64, u64)> {
        let body = unwrap(&mut message.to_vec()).ok()??;
        Terms::decode(&body).ok().map(|it| (it.link, it.received))
    }
}
