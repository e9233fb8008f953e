//! When an operation that has lent its payload to a link gets that memory back.
//!
//! A loan ends with the peer's receipt, or else with a copy. The receipt costs time and the copy costs
//! work, so an operation waits while the link has other work, and never for long.

use std::time::Duration;

use super::context::Context;
use super::frame::Frame;
use crate::OpId;
use crate::wire::{Release, Wire};

/// How long operations wait for any receipt, before copies free their memory.
const PATIENCE: Duration = Duration::from_millis(2);
/// They wait longer by what those copies would take, at the speed of a copy into new pages. So on a long
/// path a copy does not start just before the receipt comes, and then keep the endpoint from reading it.
const COPIED_PER_NANOSECOND: u64 = 1;
/// Eager messages are copied this part of what a link may keep at a time, which is 128 KiB. In
/// between, a receipt can spare the rest.
const COPIED_AT_ONCE: usize = 512;

impl Context {
    /// Has the peer send a receipt for what an operation has lent, unless one is on its way.
    pub fn ask_for_receipt(&mut self, id: OpId) {
        let to = self.ops[id].session();
        let session = &mut self.sessions[to];
        if session.replay.loan_of(id) > Some(session.link.asked) {
            session.link.asked = session.replay.kept().end;
            self.sessions.reply(to, Frame::AckRequest);
        }
    }

    /// Whether the link of an operation that is releasing has given its memory back, or does so now.
    pub(super) fn end_loans(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let (why, to) = (self.ops[id].release(), self.ops[id].session());
        if !self.end_loans_to_rails(wire, id, why) {
            return false;
        }
        if let Some(end) = self.sessions[to].replay.loan_of(id) {
            if !why.hurry && self.waits(wire, id, end) {
                return false;
            }
            let memory = &self.ops[id].request().memory;
            (self.sessions[to].replay).copy_loans(id, memory, &mut self.replay_copies);
        }
        true
    }

    /// An operation waits for its rails' receipts however long they take. Were it to end sooner, the
    /// trunk's end could overtake bytes that count as sent.
    fn end_loans_to_rails(&mut self, wire: &mut impl Wire, id: OpId, why: Release) -> bool {
        let (op, mut at) = (&self.ops[id], 0);
        while let Some(&rail) = self.sessions[op.session()].link.rails.get(at) {
            let rail = &mut self.sessions[rail];
            if rail.replay.loan_of(id).is_some() && !why.hurry {
                return false;
            }
            // The kernel copies what a rail sends, so it lets go at once. Even a false receipt is safe.
            if let Some(lane) = rail.live_lane() {
                wire.release(lane, id, Release { hurry: true, ..why });
            }
            (rail.replay).copy_loans(id, &op.request().memory, &mut self.replay_copies);
            at += 1;
        }
        true
    }

    /// Whether a loan to the trunk, which ends at that position, should not be copied yet.
    fn waits(&mut self, wire: &mut impl Wire, id: OpId, end: u64) -> bool {
        let op = &mut self.ops[id];
        let session = &self.sessions[op.session()];
        let Some(lane) = session.flowing_lane().filter(|_| op.holder().is_none()) else {
            // An eager send that has left must not wait for a peer to mend the link.
            return op.transfer().is_some() || op.holder().is_some() || op.is_unsent();
        };
        if op.transfer().is_some() {
            let is_last = !session.transfers.is_streaming();
            let waits = self.expects_receipt(wire, id);
            if waits && is_last {
                self.ask_for_receipt(id);
            }
            return waits;
        }
        // It has left, and waits only to save work.
        op.note_delivered();
        // Something else in the backlog may be a fence, which waits for this very send.
        let has_only_sends = !session.backlog.is_empty() && !session.backlog.has_unreserved();
        let (behind, len) = (session.replay.kept().end - end, op.len());
        if (has_only_sends || wire.unsent(lane).is_some()) && self.expects_receipt(wire, id) {
            return true;
        }
        let most = self.setup.replay_bytes / COPIED_AT_ONCE;
        if self.lenders.copied < most {
            self.lenders.copied += len;
            return false;
        } else if behind >= most as u64 {
            self.ask_for_receipt(id);
        }
        true
    }

    /// Whether receipts keep coming on an operation's link.
    fn expects_receipt(&mut self, wire: &mut impl Wire, id: OpId) -> bool {
        let session = &mut self.sessions[self.ops[id].session()];
        let now = *self.lenders.now.get_or_insert_with(|| wire.now());
        let kept = session.replay.kept();
        let copying = Duration::from_nanos((kept.end - kept.start) / COPIED_PER_NANOSECOND);
        let wait = session.link.wait.filter(|it| it.0 == kept.start);
        let (_, until) =
            *(session.link.wait).insert(wait.unwrap_or((kept.start, now + PATIENCE + copying)));
        if now < until {
            self.lenders.due = Some(self.lenders.due.map_or(until, |due| due.min(until)));
        }
        now < until
    }
}
