//! A receive or a probe comes from the user.

use super::Tagged;
use super::arrive::deliver;
use super::messages::{Body, Message};
use crate::operation::flag;
use crate::protocol::context::{Context, UNUSUAL};
use crate::protocol::frame::Outcome;
use crate::protocol::matching::Pattern;
use crate::protocol::operations::{Match, State};
use crate::protocol::session::{SessionId, Standing};
use crate::types::Space;
use crate::{Claim, Error, Filter, Kind, Memory, OpId, Operation, Peer, Probed, Tag};

impl Tagged {
    /// Whether a receive may take the short path, and be posted as a fresh one.
    #[inline(always)]
    pub fn can_post_at_once(&mut self, cx: &Context, receive: &Operation) -> bool {
        !receive.has(UNUSUAL | flag::CLAIM | flag::UNTAGGED)
            && !cx.ops.unnamed().has_waiting()
            && self.would_only_wait(cx, receive.peer, receive.tag, receive.mask)
    }

    /// Whether a receive needs no dial, and would find no message.
    #[inline(always)]
    pub fn would_only_wait(
        &mut self,
        cx: &Context,
        from: Option<Peer>,
        tag: u64,
        ignore: u64,
    ) -> bool {
        let is_linked = match from {
            Some(peer) => (cx.sessions.get(peer)).is_some_and(|it| it.express().is_some()),
            None => !cx.is_closing(),
        };
        let pattern = || Pattern::new(from.map(|peer| peer.index), tag, ignore);
        is_linked
            && (self.messages.queue(Space::Tagged).is_empty()
                || self.messages.find(Space::Tagged, pattern()).is_none())
    }

    /// Whether a receive would find a message from this session.
    pub fn has_message_for(&mut self, receive: &Operation, source: SessionId) -> bool {
        let pattern = Pattern::new(Some(source), receive.tag, receive.mask);
        self.messages.find(receive.space(), pattern).is_some()
    }

    /// The general path of a receive or a discard.
    pub fn receive(&mut self, cx: &mut Context, receive: Operation) -> OpId {
        if receive.has(flag::CLAIM) {
            let slot = (self.messages.claimed(Claim(receive.tag))).expect("admission checked it");
            let id = cx.ops.insert(receive, State::Posted);
            self.deliver_unexpected(cx, id, slot);
            return id;
        }
        self.queue_fresh(cx);
        let id = cx.ops.insert(receive, State::Posted);
        cx.ops[id].begin_pieces();
        let receive = cx.ops[id].request();
        self.queue_of(receive).push(id.slot(), receive.pattern());
        self.match_posted(cx, id);
        id
    }

    /// Gives a posted receive the unexpected messages that it accepts.
    pub(super) fn match_posted(&mut self, cx: &mut Context, id: OpId) {
        while cx.ops.is(id, State::Posted)
            && let request = cx.ops[id].request()
            && let Some(slot) = self.messages.find(request.space(), request.pattern())
        {
            if self.messages[slot].is_gap() {
                let (source, sequence) = self.remove_gap(cx, slot);
                self.fail_for_gap(cx, id, source, sequence);
            } else if let Some(receive) = self.take_posted(cx, id, self.messages[slot].len) {
                self.deliver_unexpected(cx, receive, slot);
            }
        }
    }

    /// Gives a message to a receive that is in no queue.
    pub(super) fn deliver_unexpected(&mut self, cx: &mut Context, receive: OpId, slot: u32) {
        let message = self.describe(cx, slot);
        cx.ops[receive].meet(message);
        let Message {
            source, body, id, ..
        } = self.take(cx, slot);
        let error = match (body, id) {
            (Body::Here(copy), id) => {
                deliver(cx, receive, &copy);
                cx.spare.give(copy);
                id.inspect(|&id| cx.sessions.answer(source, id, Outcome::Done));
                None
            }
            (Body::Rendezvous { rkey, confirm }, Some(id)) => {
                self.fetch(cx, receive, (id, rkey, confirm), 0);
                None
            }
            (Body::Arriving { bounce, .. }, _) => {
                self.collect(cx, receive, bounce);
                None
            }
            (Body::Lost(error), _) => Some(error),
            (Body::Rendezvous { .. } | Body::Gap, _) => Some(Error::Withdrawn),
        };
        if let Some(error) = error {
            let is_discard = cx.ops[receive].kind() == Kind::Discard;
            cx.finish(receive, if is_discard { Ok(()) } else { Err(error) }, None);
        }
        self.read_ahead(cx, source);
    }

    #[inline(always)]
    pub(super) fn describe(&self, cx: &Context, slot: u32) -> Match {
        let Message {
            source,
            envelope,
            len,
            sequence,
            ..
        } = self.messages[slot];
        Match {
            source: cx.sessions[source].handle(),
            envelope,
            len,
            sequence,
        }
    }

    /// Completes at once. Returns its id, and whether it found nothing.
    pub fn peek(&mut self, cx: &mut Context, peek: Operation) -> (OpId, bool) {
        let found = self.messages.find(peek.space(), peek.pattern());
        let standing = peek.peer.map(|peer| cx.sessions[peer.index].standing());
        let (claims, id) = (peek.has(flag::CLAIM), cx.ops.insert(peek, State::Posted));
        match (found, standing) {
            (Some(slot), _) if self.messages[slot].is_gap() => {
                let (source, sequence) = self.remove_gap(cx, slot);
                cx.ops[id].meet_gap(cx.sessions[source].handle(), sequence);
                cx.ops[id].note_error(Error::MessagesLost);
            }
            (Some(slot), _) => {
                let message = self.describe(cx, slot);
                cx.ops[id].meet(message);
                if claims {
                    cx.ops[id].request_mut().mask = self.claim(cx, slot).0;
                }
            }
            (None, Some(Standing::Down(cause))) => cx.ops[id].note_error(Error::PeerDown(cause)),
            (None, _) => cx.ops[id].note_error(Error::NoMessage),
        }
        cx.complete(id);
        (id, found.is_none())
    }

    /// The slot of the message that a receive would take.
    #[inline(always)]
    pub(super) fn find(&mut self, cx: &Context, filter: Filter) -> Result<Option<u32>, Error> {
        let source = filter.from.map(|peer| cx.sessions.resolve(peer));
        let pattern = Pattern::new(source.transpose()?, filter.tag.0, filter.ignore);
        Ok(self.messages.find(Space::Tagged, pattern))
    }

    /// Describes the message that a receive would take, and gives its slot.
    #[inline(always)]
    pub fn probe(
        &mut self,
        cx: &mut Context,
        filter: Filter,
    ) -> Result<Option<(Probed, u32)>, Error> {
        match self.find(cx, filter)? {
            Some(slot) if self.messages[slot].is_gap() => {
                self.remove_gap(cx, slot);
                Err(Error::MessagesLost)
            }
            found => Ok(found.map(|slot| (self.describe(cx, slot).probed(), slot))),
        }
    }

    pub fn claim(&mut self, cx: &Context, slot: u32) -> Claim {
        let Message {
            source, envelope, ..
        } = self.messages[slot];
        self.watchlist.note_taken(&cx.ops, source, envelope);
        self.messages.claim(slot)
    }

    /// Takes the message that a receive would, if all of it is here, fits, and needs no answer.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        cx: &mut Context,
        filter: Filter,
        into: &mut Memory,
    ) -> Option<Probed> {
        let slot = self.find(cx, filter).ok()??;
        self.take_whole(cx, slot, into)
    }

    /// Likewise among the messages of collectives.
    #[inline(always)]
    pub fn try_receive_collective(
        &mut self,
        cx: &mut Context,
        filter: Filter,
        into: &mut Memory,
    ) -> Option<Probed> {
        let source = cx.sessions.resolve(filter.from?).ok()?;
        let pattern = Pattern::new(Some(source), filter.tag.0, 0);
        let slot = self.messages.find(Space::Collective, pattern)?;
        self.take_whole(cx, slot, into)
    }

    #[inline(always)]
    fn take_whole(&mut self, cx: &mut Context, slot: u32, into: &mut Memory) -> Option<Probed> {
        let probed = self.describe(cx, slot).probed();
        match &self.messages[slot] {
            Message {
                body: Body::Here(copy),
                id: None,
                len,
                ..
            } if copy.len() == *len && into.receive(copy) => {}
            _ => return None,
        }
        let message = self.take(cx, slot);
        self.drop_body(cx, message.body);
        Some(probed)
    }
}

impl Match {
    #[inline(always)]
    pub(super) fn probed(self) -> Probed {
        Probed {
            peer: self.source,
            tag: Tag(self.envelope.tag),
            data: self.envelope.data,
            len: self.len,
        }
    }
}
