//! Telling a receiver that messages were lost with a lane, before it gets any later one.
//!
//! A new lane starts with the sender's count of messages. If the receiver's differs, the receives
//! that wait for that peer fail. If there are none, a marker takes the place of what was lost.

use super::Tagged;
use super::messages::{Body, Message};
use crate::protocol::context::Context;
use crate::protocol::frame::Envelope;
use crate::protocol::inspect::note;
use crate::protocol::operations::{Match, State};
use crate::protocol::session::SessionId;
use crate::types::Space;
use crate::{Error, OpId};

impl Tagged {
    /// A lane has broken. The queued messages whose bytes were still to come keep their places if a
    /// whole one is behind them, and fail the receives that take them. The next lane reports the rest.
    pub fn mark_losses(&mut self, cx: &mut Context, source: SessionId) {
        let is_lost = |it: &Message| match it.body {
            Body::Rendezvous { .. } => true,
            Body::Arriving { bounce, .. } => !cx.ops.is(bounce, State::Releasing),
            _ => false,
        };
        let whole = self
            .messages
            .select(|it| it.source == source && !is_lost(it));
        let last_whole = whole
            .into_iter()
            .map(|slot| self.messages[slot].sequence)
            .max();
        let is_passed = |it: &Message| Some(it.sequence) < last_whole;
        for slot in (self.messages).select(|it| it.source == source && is_lost(it) && is_passed(it))
        {
            if !self.messages.is_claimed(slot) {
                note!(cx, Lost(self.messages[slot].envelope.tag));
                self.disown(cx, slot, Error::MessagesLost);
            }
        }
    }

    /// The peer has said how many messages it sent before this lane.
    pub fn on_resume(&mut self, cx: &mut Context, source: SessionId, sent: u64) {
        let sequence = &mut cx.sessions[source].sequence;
        if sequence.check(sent) {
            let next = sequence.arrived() + 1;
            self.report_gap(cx, source, next);
        }
    }

    /// Messages from a peer are missing before the one at `sequence`.
    pub(super) fn report_gap(&mut self, cx: &mut Context, source: SessionId, sequence: u64) {
        let waiting = cx
            .ops
            .select(|op| op.waits_for(source) && op.request().space() != Space::Collective);
        let handle = cx.sessions[source].handle();
        note!(cx, Gap(handle, waiting.len()));
        self.queue_fresh(cx);
        for &id in &waiting {
            self.fail_for_gap(cx, id, source, sequence);
        }
        if waiting.is_empty()
            && !cx.is_closing()
            && self.find_gap(Space::Tagged, source, sequence).is_none()
        {
            for space in Space::USERS {
                let envelope = Envelope {
                    space,
                    tag: 0,
                    data: None,
                };
                self.keep_unpaid(
                    cx,
                    Match {
                        source: handle,
                        envelope,
                        len: 0,
                        sequence,
                    },
                    Body::Gap,
                );
            }
        }
    }

    fn find_gap(&self, space: Space, source: SessionId, sequence: u64) -> Option<u32> {
        let is_it = |it: &Message| (it.source, it.sequence) == (source, sequence);
        (self.messages.queue(space).gaps()).find(|&slot| is_it(&self.messages[slot]))
    }

    /// Takes a marker from both spaces, and gives its source and its place.
    #[cold]
    pub(super) fn remove_gap(&mut self, cx: &mut Context, slot: u32) -> (SessionId, u64) {
        let Message {
            source, sequence, ..
        } = self.messages[slot];
        for space in Space::USERS {
            if let Some(slot) = self.find_gap(space, source, sequence) {
                self.take(cx, slot);
            }
        }
        (source, sequence)
    }

    pub(super) fn fail_for_gap(
        &mut self,
        cx: &mut Context,
        id: OpId,
        source: SessionId,
        sequence: u64,
    ) {
        cx.ops[id].meet_gap(cx.sessions[source].handle(), sequence);
        self.unpost(cx, id, Error::MessagesLost);
    }
}
