//! Receiving straight from a transport's buffer, with no operation and no copy of the message.
//!
//! While no operation is under way and no message is queued, nothing has a claim on the next message
//! of a link. So it can stay where it is until a caller asks for it.

use super::Core;
use super::frame;
use super::handshake::Owner;
use super::link::{Credit, Parsing};
use super::matching::Pattern;
use crate::wire::LaneId;
use crate::{Filter, Memory, Probed, Tag};

impl Core {
    /// The filter's pattern, if the messages that it could match are all still in the transports.
    #[inline(always)]
    pub fn direct_pattern(&self, filter: Filter) -> Option<Pattern> {
        if (self.ops.live() > 0) | self.has_unexpected() | self.has_work() | self.closing {
            return None;
        }
        let source = filter.from.map(|peer| self.peers.resolve(peer));
        let source = source.transpose().ok()?;
        Some(Pattern::new(source, filter.tag.0, filter.ignore))
    }

    /// Describes the message at the start of a link's `bytes`, if it is whole, asks for no reply and
    /// matches. With memory that it fits, it also takes it. Returns how many bytes that used.
    #[inline(always)]
    pub fn receive_directly(
        &mut self,
        link: LaneId,
        bytes: &[u8],
        pattern: Pattern,
        into: Option<&mut Memory>,
    ) -> Option<(Probed, usize)> {
        let &Owner::Peer(index) = self.owners.get(link.slot as usize)? else {
            return None;
        };
        let peer = &mut self.peers[index];
        let (envelope, payload, rest) = frame::plain_message(bytes)?;
        if !matches!(peer.link.parsing, Parsing::Boundary) || !pattern.accepts(index, envelope.tag)
        {
            return None;
        }
        let message = Probed {
            peer: peer.handle,
            tag: Tag(envelope.tag),
            data: envelope.data,
            len: payload.len(),
        };
        let Some(into) = into else {
            return Some((message, 0));
        };
        if !into.receive(payload) {
            return None;
        }
        peer.count_arrivals(Credit::one(payload.len()));
        if peer.owe_credit(Credit::one(payload.len())) {
            self.status_due(index);
            self.new_replies = true;
        }
        Some((message, bytes.len() - rest.len()))
    }
}
