//! Looking at messages, and taking one, with no operation.

use super::connect::may_dial;
use super::matching::Pattern;
use super::session::{Credit, Standing};
use super::{Protocol, frame};
use crate::types::Space;
use crate::wire::{LaneId, Wire};
use crate::{Claim, Error, Filter, Memory, Probed, Tag};

impl Protocol {
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        !self.tagged.messages().queue(Space::Tagged).is_empty()
    }

    #[inline(always)]
    pub fn probe(&mut self, wire: &mut impl Wire, filter: Filter) -> Result<Probed, Error> {
        match self.tagged.probe(&mut self.cx, filter)? {
            Some((probed, _)) => Ok(probed),
            None => Err(self.missed(wire, filter)),
        }
    }

    pub fn claim(
        &mut self,
        wire: &mut impl Wire,
        filter: Filter,
    ) -> Result<(Probed, Claim), Error> {
        match self.tagged.probe(&mut self.cx, filter)? {
            Some((probed, slot)) => Ok((probed, self.tagged.claim(&self.cx, slot))),
            None => Err(self.missed(wire, filter)),
        }
    }

    /// Says why nothing was found. Only a lane can tell that a peer is dead, so it plans a dial.
    #[inline(never)]
    pub(super) fn missed(&mut self, wire: &mut impl Wire, filter: Filter) -> Error {
        self.flow.note_miss(filter.from);
        self.last_probe = Some(filter);
        let Some((given, Ok(id))) = filter.from.map(|it| (it, self.cx.sessions.resolve(it))) else {
            return Error::NoMessage;
        };
        let (lane, standing) = (self.cx.sessions[id].lane(), self.cx.sessions[id].standing());
        if lane.is_none() && standing == Standing::Good && may_dial(&self.cx, given) {
            self.connector.dial_later(&mut self.cx, wire, id);
        }
        standing.error().unwrap_or(Error::NoMessage)
    }

    #[inline(always)]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        self.tagged.try_receive(&mut self.cx, filter, into)
    }

    pub fn drop_unmatched(&mut self, filter: Filter) {
        self.tagged.drop_unmatched(&mut self.cx, filter);
    }

    /// The filter's pattern, if nothing has a claim on the next message of any lane: no operation
    /// is under way, and no message is queued. That message can then stay where it is until a
    /// caller asks for it.
    #[inline(always)]
    pub fn pattern_if_idle(&self, filter: Filter) -> Option<Pattern> {
        if self.has_operations() | self.has_unexpected() | self.has_work() | self.cx.is_closing() {
            return None;
        }
        let source = filter.from.map(|peer| self.cx.sessions.resolve(peer));
        Some(Pattern::new(
            source.transpose().ok()?,
            filter.tag.0,
            filter.ignore,
        ))
    }

    /// Describes the message at the start of a lane's `bytes`, if it is whole, asks for no reply and
    /// matches. With memory that it fits, it also takes it. Returns how many bytes that used.
    #[inline(always)]
    pub fn receive_in_place(
        &mut self,
        lane: LaneId,
        bytes: &[u8],
        pattern: Pattern,
        into: Option<&mut Memory>,
    ) -> Option<(Probed, usize)> {
        let source = self
            .cx
            .lanes
            .get(lane)
            .filter(|it| it.is_at_boundary())?
            .session();
        let session = &mut self.cx.sessions[source];
        let (envelope, payload, rest) = frame::plain_message(bytes)?;
        let (peer, len) = (session.handle(), payload.len());
        let message = Probed {
            peer,
            tag: Tag(envelope.tag),
            data: envelope.data,
            len,
        };
        if !pattern.accepts(source, envelope.tag) {
            return None;
        }
        let Some(into) = into else {
            return Some((message, 0));
        };
        if !into.receive(payload) {
            return None;
        }
        session.count_arrivals(Credit::one(len));
        if self.cx.sessions.pass_credit(source, Credit::one(len)) {
            self.cx.note_replies(true);
        }
        Some((message, bytes.len() - rest.len()))
    }
}
