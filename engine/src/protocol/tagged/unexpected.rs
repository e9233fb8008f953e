//! Keeping a message that has no receive, on its sender's credit, and dropping it.

use super::Tagged;
use super::messages::{Body, Message};
use super::retired::NOTICE;
use crate::protocol::context::Context;
use crate::protocol::frame::{Envelope, Outcome, Violation};
use crate::protocol::matching::Pattern;
use crate::protocol::operations::Match;
use crate::protocol::session::{Credit, Inbound, SessionId};
use crate::types::Space;
use crate::{Error, Filter, Probed};

/// How many dropped messages an endpoint remembers. A recall of another fails, as if it had matched.
const MOST_DROPPED: usize = 1 << 16;

/// A message has come by rendezvous. If that was for lack of credit, its sender may get more.
pub(super) fn note_rendezvous(cx: &mut Context, source: SessionId, len: usize) {
    let session = &mut cx.sessions[source];
    if len <= session.limits().longest_eager() && session.receive_credit.note_rendezvous(len) {
        cx.sessions.ack_soon(source);
    }
}

impl Message {
    #[inline(always)]
    pub(super) fn new(
        Match {
            source,
            envelope,
            len,
            sequence,
        }: Match,
        body: Body,
        id: Option<u64>,
    ) -> Message {
        Message {
            source: source.index,
            envelope,
            len,
            sequence,
            body,
            id,
            is_recallable: true,
        }
    }
}

impl Tagged {
    /// It is dropped if no receive will come: the endpoint is closing, or its group has failed and gone.
    #[inline(always)]
    pub(super) fn keep(&mut self, cx: &mut Context, message: Message) -> Result<(), Violation> {
        let (source, id, credit) = (message.source, message.id, message.credit());
        let is_collective = message.envelope.space == Space::Collective;
        if cx.is_closing() || is_collective && self.is_too_late(cx, message.envelope) {
            let outcome = match cx.is_closing() {
                true => Outcome::Closed,
                false => Outcome::Unmatched,
            };
            id.inspect(|&id| cx.sessions.answer(source, id, outcome));
            cx.sessions.pass_credit(source, credit);
            self.drop_body(cx, message.body);
            return Ok(());
        }
        if let Err(violation) = cx.sessions.hold_credit(source, credit.bytes as usize) {
            self.drop_body(cx, message.body);
            return Err(violation);
        }
        let slot = self.messages.push(message);
        id.inspect(|&id| {
            cx.sessions[source]
                .transfers
                .open(id, Inbound::Unexpected(slot), false)
        });
        self.note_rival(cx);
        Ok(())
    }

    /// Gives a message its place in the queue, though its credit has gone back to the sender.
    pub(super) fn keep_unpaid(&mut self, cx: &mut Context, message: Match, body: Body) -> u32 {
        let message = Message {
            is_recallable: false,
            ..Message::new(message, body, None)
        };
        cx.sessions[message.source]
            .receive_credit
            .hold_unpaid(message.credit());
        self.note_rival(cx);
        self.messages.insert(message)
    }

    /// Takes a message out of the queue, and frees its credit.
    #[inline(always)]
    pub(super) fn take(&mut self, cx: &mut Context, slot: u32) -> Message {
        let message = self.messages.remove(slot);
        self.watchlist
            .note_taken(&cx.ops, message.source, message.envelope);
        let is_ack_due = cx.sessions.free_credit(message.source, message.credit());
        if let Some(id) = message.id {
            cx.sessions[message.source].transfers.close(id, false);
        }
        cx.note_replies(is_ack_due | message.id.is_some());
        message
    }

    #[inline(always)]
    pub(super) fn drop_body(&mut self, cx: &mut Context, body: Body) {
        match body {
            Body::Here(copy) => cx.spare.give(copy),
            Body::Arriving { bounce, .. } => _ = self.heirs.remove(&bounce),
            Body::Rendezvous { .. } | Body::Lost(_) | Body::Gap => {}
        }
    }

    fn drop_message(&mut self, cx: &mut Context, slot: u32) {
        let message = self.take(cx, slot);
        self.drop_body(cx, message.body);
    }

    /// Drops all messages from one session, or from all.
    pub fn drop_messages(&mut self, cx: &mut Context, from: Option<SessionId>) {
        for slot in self
            .messages
            .select(|it| from.is_none_or(|from| it.source == from))
        {
            self.drop_message(cx, slot);
        }
    }

    /// Its bytes will never come. If it is claimed it stays, to fail its receive with `error`.
    pub(super) fn give_up(&mut self, cx: &mut Context, slot: u32, error: Error) {
        match self.messages.is_claimed(slot) {
            true => self.disown(cx, slot, error),
            false => self.drop_message(cx, slot),
        }
    }

    /// The sender no longer waits for this message: bytes that it still had are lost.
    pub(super) fn disown(&mut self, cx: &mut Context, slot: u32, error: Error) {
        let message = &mut self.messages[slot];
        if let Some(id) = message.id.take() {
            cx.sessions[message.source].transfers.close(id, false);
        }
        if let Body::Rendezvous { .. } | Body::Arriving { .. } = message.body {
            (cx.sessions).free_credit(message.source, message.credit() - Credit::one(0));
            let body = std::mem::replace(&mut message.body, Body::Lost(error));
            self.drop_body(cx, body);
        }
    }

    /// Gives up the messages whose sender waits for them. Whole ones can still be received.
    pub fn disown_all(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        error: Error,
        fin: Option<Outcome>,
    ) {
        for (id, slot) in cx.sessions[source].transfers.unexpected() {
            if matches!(self.messages[slot].body, Body::Here(_)) || self.messages.is_claimed(slot) {
                self.disown(cx, slot, error);
            } else {
                cx.sessions[source].sequence.uncount_arrival();
                self.drop_message(cx, slot);
            }
            fin.inspect(|&outcome| cx.sessions.answer(source, id, outcome));
        }
    }

    /// A sender's FIN has come. If its message has not matched, that withdraws it.
    pub fn on_fin(&mut self, cx: &mut Context, source: SessionId, id: u64) {
        if let Some(Inbound::Unexpected(slot)) = cx.sessions[source].transfers.inbound(id) {
            let outcome = match self.messages.is_claimed(slot) {
                true => Outcome::Withdrawn,
                false => Outcome::Unmatched,
            };
            self.give_up(cx, slot, Error::Withdrawn);
            cx.sessions.answer(source, id, outcome);
        }
    }

    pub(super) fn drop_as_unmatched(&mut self, cx: &mut Context, slot: u32) {
        let Message { source, id, .. } = self.messages[slot];
        self.drop_message(cx, slot);
        id.inspect(|&id| cx.sessions.answer(source, id, Outcome::Unmatched));
    }

    fn is_too_late(&mut self, cx: &mut Context, Envelope { tag, data, .. }: Envelope) -> bool {
        if self.retired.is_first_notice(tag) {
            self.retired.remove(tag & !NOTICE);
            self.retire(cx, tag & !NOTICE, Some(data.unwrap_or(0)));
        }
        self.retired.has_failed(tag)
    }

    /// The group with this tag has been freed. With the notice of its failure, its messages are dropped.
    pub fn retire(&mut self, cx: &mut Context, tag: u64, notice: Option<u64>) {
        self.retired.add(tag, notice);
        if notice.is_some() {
            self.drop_leftovers(cx, tag);
        }
    }

    /// A new group has this tag. Returns the notice of a failure, if that has had its messages dropped.
    pub fn revive(&mut self, tag: u64) -> Option<u64> {
        self.retired.remove(tag)
    }

    /// Drops the messages and the notices that are here for the group with this tag.
    pub fn drop_leftovers(&mut self, cx: &mut Context, tag: u64) {
        for tag in [tag, tag | NOTICE] {
            while self.drop_collective(cx, tag).is_some() {}
        }
    }

    /// Drops the oldest message of collectives with this tag, and describes it.
    pub fn drop_collective(&mut self, cx: &mut Context, tag: u64) -> Option<Probed> {
        let slot = (self.messages).find(Space::Collective, Pattern::new(None, tag, 0))?;
        let message = self.describe(cx, slot).probed();
        self.drop_as_unmatched(cx, slot);
        Some(message)
    }

    pub fn drop_unmatched(&mut self, cx: &mut Context, filter: Filter) {
        let mut gaps = Vec::new();
        while let Ok(Some(slot)) = self.find(cx, filter) {
            let message = &self.messages[slot];
            if message.is_gap() {
                gaps.push(self.remove_gap(cx, slot));
                continue;
            }
            if message.is_recallable {
                (self.dropped).insert((message.sequence, cx.sessions[message.source].handle()));
            }
            if self.dropped.len() > MOST_DROPPED {
                self.dropped.pop_first();
            }
            self.drop_as_unmatched(cx, slot);
        }
        // What was lost may have had a tag that is still wanted.
        for (source, sequence) in gaps.into_iter().filter(|_| filter.ignore != !0) {
            self.report_gap(cx, source, sequence);
        }
    }
}
