//! A message comes from a lane.

use super::Tagged;
use super::messages::{Body, Message};
use crate::memory::Spare;
use crate::protocol::context::Context;
use crate::protocol::frame::{self, Envelope, Outcome, Rts, Violation};
use crate::protocol::lane::Heading;
use crate::protocol::link::STALE_RKEY;
use crate::protocol::matching::Pattern;
use crate::protocol::operations::{Match, Operations, State};
use crate::protocol::rendezvous;
use crate::protocol::session::{Credit, Session, SessionId};
use crate::wire::MAX_EAGER;
use crate::{Buffer, OpId};

/// Where the payload that follows a message's header goes.
pub enum Fragment {
    /// To that receive, or nowhere.
    To(Option<OpId>),
    /// To a copy of so many bytes. The message counts only when that is full, or when a receive takes over.
    Gathered(usize),
}

/// Counts a message.
#[inline(always)]
fn count(cx: &mut Context, source: SessionId, envelope: Envelope, len: usize) -> Match {
    let session = &mut cx.sessions[source];
    let sequence = session.count_arrivals(Credit::one(len));
    Match {
        source: session.handle(),
        envelope,
        len,
        sequence,
    }
}

fn count_rts(cx: &mut Context, source: SessionId, rts: Rts) -> Match {
    super::unexpected::note_rendezvous(cx, source, rts.len as usize);
    count(cx, source, rts.envelope, rts.len as usize)
}

impl Tagged {
    /// The short path: delivers the whole messages at the start of `bytes`, for as long as each is
    /// for the oldest fresh receive or, if no receive is fresh, for an unnamed one. Returns what follows.
    #[inline(always)]
    pub fn deliver_at_once<'a>(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        bytes: &'a [u8],
    ) -> &'a [u8] {
        let has_fresh = cx.ops.has_fresh();
        if !(has_fresh || cx.ops.unnamed().has_waiting()) || !self.watchlist.is_empty() {
            return bytes;
        }
        let (ops, session, older) = (&mut cx.ops, &cx.sessions[source], &mut self.posted[0]);
        let mut delivered = Credit::NONE;
        let (is_alone, is_for_older) = (older.is_empty(), |tag| older.has_match(source, tag));
        let rest = match (has_fresh, is_alone) {
            (true, true) => fill_fresh(ops, session, bytes, &mut delivered, |_| false),
            (true, false) => fill_fresh(ops, session, bytes, &mut delivered, is_for_older),
            (false, true) => fill_unnamed(ops, session, bytes, &mut delivered, |_| false),
            (false, false) => fill_unnamed(ops, session, bytes, &mut delivered, is_for_older),
        };
        cx.sessions[source].count_arrivals(delivered);
        cx.sessions.pass_credit(source, delivered);
        rest
    }

    /// Takes the whole messages at the start of `bytes` that ask for no answer: one, or all of them
    /// while no receive is posted. Returns what follows, if there were any.
    #[inline(never)]
    pub fn on_plain_messages<'a>(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        mut bytes: &'a [u8],
    ) -> Result<&'a [u8], Violation> {
        let has_posted = self.has_posted(cx);
        while let Some((envelope, payload, rest)) = frame::plain_message(bytes) {
            if has_posted {
                return self
                    .on_eager(cx, source, envelope, None, payload)
                    .map(|()| rest);
            }
            let message = count(cx, source, envelope, payload.len());
            let copy = cx.spare.copy_of(payload);
            self.keep_eager(cx, message, None, copy)?;
            bytes = rest;
        }
        Ok(bytes)
    }

    pub fn on_eager(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        id: Option<u64>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let message = count(cx, source, envelope, payload.len());
        let Some(receive) = self.find_receive(cx, source, envelope, payload.len()) else {
            let copy = cx.spare.copy_of(payload);
            return self.keep_eager(cx, message, id, copy);
        };
        cx.ops[receive].meet(message);
        deliver(cx, receive, payload);
        cx.sessions.pass_credit(source, Credit::one(payload.len()));
        id.inspect(|&id| cx.sessions.answer(source, id, Outcome::Done));
        Ok(())
    }

    /// The header of a long eager message has come. Returns the receive that takes its payload as
    /// that arrives. With none, it is [gathered](Fragment::Gathered).
    pub fn on_eager_long(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        len: usize,
    ) -> Result<Option<OpId>, Violation> {
        if !(1..=MAX_EAGER).contains(&len) || !cx.sessions[source].receive_credit.has_room(len) {
            return Err(Violation("a long message past its limits or its credit"));
        }
        let receive = self.find_receive(cx, source, envelope, len);
        receive.inspect(|&it| self.admit_long(cx, source, envelope, it, len));
        Ok(receive)
    }

    fn admit_long(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        receive: OpId,
        len: usize,
    ) {
        let message = count(cx, source, envelope, len);
        cx.ops[receive].meet(message);
        cx.ops[receive].enter(State::Receiving);
        cx.sessions.pass_credit(source, Credit::one(len));
        self.watch(cx, receive);
    }

    /// Matches a message whose payload of `len` bytes is being gathered, if a receive waits by now.
    /// Returns where that payload then goes.
    pub fn on_late_receive(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        heading: Heading,
        len: usize,
    ) -> Option<Option<OpId>> {
        let (envelope, message_len) = match heading {
            Heading::Eager(envelope) => (envelope, len),
            Heading::Rts(rts) => (rts.envelope, rts.len as usize),
        };
        let receive = self.find_receive(cx, source, envelope, message_len)?;
        #[cfg(test)]
        cx.met_late.push(heading);
        Some(match heading {
            Heading::Eager(_) => {
                self.admit_long(cx, source, envelope, receive, len);
                Some(receive)
            }
            Heading::Rts(rts) => self.match_rts(cx, source, rts, receive, len),
        })
    }

    pub fn on_gathered(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        copy: Buffer,
    ) -> Result<(), Violation> {
        let message = count(cx, source, envelope, copy.len());
        let Some(receive) = self.find_receive(cx, source, envelope, copy.len()) else {
            return self.keep_eager(cx, message, None, copy);
        };
        cx.ops[receive].meet(message);
        deliver(cx, receive, &copy);
        cx.sessions.pass_credit(source, Credit::one(copy.len()));
        cx.spare.give(copy);
        Ok(())
    }

    /// The `first` bytes of the message follow its header.
    pub fn on_rts(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        rts: Rts,
        first: usize,
    ) -> Result<Fragment, Violation> {
        let receive = self.find_receive(cx, source, rts.envelope, rts.len as usize);
        let session = &cx.sessions[source];
        // One that fills a long path is dear to send again, and its receive may be a moment away: a
        // reply comes just behind the receipt that ends the request's send. Its start covers that moment.
        let kept = (session.receive_credit).room_for(first.min(Spare::LONGEST_KEPT));
        if receive.is_none() && kept > session.limits().first_fragment {
            #[cfg(test)]
            cx.gathered.push(rts.envelope.tag);
            return Ok(Fragment::Gathered(kept));
        }
        (self.admit_rts(cx, source, rts, receive, first)).map(Fragment::To)
    }

    /// The copy of its fragment is full. Returns the receive, if there is one and it takes the `first` bytes.
    pub fn on_gathered_rts(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        rts: Rts,
        first: usize,
    ) -> Result<Option<OpId>, Violation> {
        #[cfg(test)]
        cx.filled.push((rts.envelope.tag, rts.id));
        let receive = self.find_receive(cx, source, rts.envelope, rts.len as usize);
        self.admit_rts(cx, source, rts, receive, first)
    }

    /// Returns the receive, if there is one and it takes the `first` bytes.
    fn admit_rts(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        rts: Rts,
        receive: Option<OpId>,
        first: usize,
    ) -> Result<Option<OpId>, Violation> {
        if let Some(receive) = receive {
            return Ok(self.match_rts(cx, source, rts, receive, first));
        }
        let (message, Rts { rkey, confirm, .. }) = (count_rts(cx, source, rts), rts);
        let session = &mut cx.sessions[source];
        // It would have been eager but for credit, which an elastic sender waits for instead.
        // A confirmation must wait for the match.
        let is_small = (1..=session.limits().longest_eager()).contains(&message.len);
        if is_small && rkey.is_none() && !confirm && !cx.setup.policy.elastic {
            session.transfers.note_small(rts.id);
        }
        let body = Body::Rendezvous { rkey, confirm };
        (self.keep(cx, Message::new(message, body, Some(rts.id)))).map(|()| None)
    }

    /// Returns the receive, if it takes the `first` bytes.
    fn match_rts(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        rts: Rts,
        receive: OpId,
        first: usize,
    ) -> Option<OpId> {
        let message = count_rts(cx, source, rts);
        cx.ops[receive].meet(message);
        cx.sessions.pass_credit(source, Credit::one(0));
        let takes_first = rts.rkey.is_none() && (1..=cx.ops[receive].len()).contains(&first);
        let taken = if takes_first { first } else { 0 };
        self.fetch(cx, receive, (rts.id, rts.rkey, rts.confirm), taken);
        Some(receive).filter(|_| takes_first)
    }

    /// Starts moving the bytes of a rendezvous message that has matched, but for the `first`.
    pub(super) fn fetch(
        &mut self,
        cx: &mut Context,
        receive: OpId,
        (id, rkey, confirm): (u64, Option<crate::wire::Rkey>, bool),
        first: usize,
    ) {
        // With nothing to ask for, one answer at the end does, and the receipt shares its packet.
        let has_all = first == cx.ops[receive].whole_len();
        rendezvous::respond(cx, receive, id, State::Receiving, confirm || has_all);
        self.watch(cx, receive);
        let message = cx.ops[receive].matched();
        let is_stale = message.sequence <= cx.sessions[message.source.index].link.stale_messages;
        match rkey {
            _ if cx.ops[receive].len() == 0 => cx.finish(receive, Ok(()), Some(Outcome::Done)),
            Some(_) if is_stale => rendezvous::import(cx, receive, STALE_RKEY),
            Some(rkey) => rendezvous::import(cx, receive, rkey),
            None if has_all => {}
            None => rendezvous::send_cts(cx, receive, first),
        }
    }

    #[inline(always)]
    fn keep_eager(
        &mut self,
        cx: &mut Context,
        message: Match,
        id: Option<u64>,
        copy: Buffer,
    ) -> Result<(), Violation> {
        self.keep(cx, Message::new(message, Body::Here(copy), id))
    }

    /// Takes back the message at `place` on the lane, unless it has matched.
    pub fn on_recall(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        envelope: Envelope,
        id: u64,
        place: u64,
    ) {
        let session = &cx.sessions[source];
        let sequence = session.sequence.arrival_at(place);
        let outcome = match self.find_recallable(source, envelope, sequence) {
            Some(slot) => {
                self.drop_as_unmatched(cx, slot);
                Outcome::Done
            }
            None if self.dropped.remove(&(sequence, session.handle())) => Outcome::Done,
            // Closing drops messages, so one that is gone need not have matched.
            None if cx.is_closing() => Outcome::Closed,
            None => Outcome::Matched,
        };
        cx.sessions.answer(source, id, outcome);
    }

    /// It looks at the oldest message with that tag, and then back from the newest. So recalling
    /// many messages in the order sent, or in its reverse, takes constant time for each.
    fn find_recallable(
        &mut self,
        source: SessionId,
        envelope: Envelope,
        sequence: u64,
    ) -> Option<u32> {
        let pattern = Pattern::new(Some(source), envelope.tag, 0);
        let oldest = self.messages.find(envelope.space, pattern)?;
        let newest_first = self.messages.queue(envelope.space).newest_first(pattern);
        let is_it = |it: &Message| it.sequence == sequence && it.is_recallable;
        let mut candidates = [oldest].into_iter().chain(newest_first);
        candidates.find(|&slot| is_it(&self.messages[slot]))
    }
}

/// Completes a receive that has met its message, with the bytes of that.
pub(super) fn deliver(cx: &mut Context, receive: OpId, bytes: &[u8]) {
    cx.ops[receive].take_copy(bytes);
    cx.complete(receive);
}

/// The loop of [`Tagged::deliver_at_once`]. Inlined into a turn, it would run out of registers.
#[inline(never)]
fn fill_fresh<'a>(
    ops: &mut Operations,
    session: &Session,
    mut bytes: &'a [u8],
    delivered: &mut Credit,
    mut is_for_an_older: impl FnMut(u64) -> bool,
) -> &'a [u8] {
    ops.complete_fresh(
        #[inline(always)]
        |op| {
            let Some((envelope, payload, rest)) = frame::plain_message(bytes) else {
                return false;
            };
            let (source, len) = (session.handle(), payload.len());
            if !op.request().pattern().accepts(source.index, envelope.tag)
                || len > op.request().memory.len()
                || is_for_an_older(envelope.tag)
            {
                return false;
            }
            (*delivered, bytes) = (*delivered + Credit::one(len), rest);
            let sequence = session.sequence.arrived() + delivered.headers;
            op.take_whole(
                Match {
                    source,
                    envelope,
                    len,
                    sequence,
                },
                payload,
            );
            true
        },
    );
    bytes
}

/// Likewise.
#[inline(never)]
fn fill_unnamed<'a>(
    ops: &mut Operations,
    session: &Session,
    mut bytes: &'a [u8],
    delivered: &mut Credit,
    mut is_for_an_older: impl FnMut(u64) -> bool,
) -> &'a [u8] {
    let source = session.handle();
    while let Some((envelope, payload, rest)) = frame::plain_message(bytes)
        && !is_for_an_older(envelope.tag)
        && ops.deliver_unnamed(source, envelope, payload)
    {
        (*delivered, bytes) = (*delivered + Credit::one(payload.len()), rest);
    }
    bytes
}
