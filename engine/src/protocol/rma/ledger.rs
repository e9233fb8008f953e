//! Knowing which writes the target has applied: acknowledgements, flushes and fences.

use crate::memory::Mapping;
use crate::protocol::Core;
use crate::protocol::frame::{Frame, Outcome, Violation};
use crate::protocol::link::Credit;
use crate::protocol::ops::{Op, State, mark};
use crate::protocol::transmit::emit;
use crate::wire::{LaneId, Wire};
use crate::{Error, Kind, Level, OpId};

impl Core {
    /// Numbers an operation whose one frame has just left. With `ack`, it waits for the count.
    pub(in crate::protocol) fn number(&mut self, index: u32, id: OpId, ack: bool) {
        let (ledger, op) = (&mut self.peers[index].link.ledger, &mut self.ops[id.slot()]);
        ledger.sent += 1;
        if op.request.is_write() {
            ledger.last_write = ledger.sent;
        }
        if ack {
            ledger.asked = ledger.sent;
            ledger.waiting.push_back((ledger.sent, id));
            op.state = State::Unacknowledged;
        } else {
            self.complete(id.slot());
        }
    }

    /// Makes sure that every write so far is visible, or that its acknowledgement will come.
    fn ask_for_count(&mut self, wire: &mut impl Wire, index: u32, link: LaneId) -> bool {
        Mapping::settle();
        let ledger = &mut self.peers[index].link.ledger;
        if ledger.asked.max(ledger.acknowledged) < ledger.last_write {
            if !emit(wire, link, Frame::Sync) {
                return false;
            }
            ledger.asked = ledger.sent;
            self.steps += 1;
        }
        true
    }

    pub(in crate::protocol) fn start_flush(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
        id: OpId,
    ) -> bool {
        if !self.ask_for_count(wire, index, link) {
            return false;
        }
        let (peer, op) = (&mut self.peers[index], &mut self.ops[id.slot()]);
        (op.state, op.error) = (State::Unacknowledged, peer.unreported.take());
        peer.link
            .ledger
            .flushes
            .push_back((peer.link.ledger.last_write, id));
        self.end_flushes(index);
        true
    }

    /// A fence stays at the head of the backlog until everything before it is done.
    pub(in crate::protocol) fn start_fence(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
        id: OpId,
    ) -> bool {
        self.ask_for_count(wire, index, link);
        let ledger = &self.peers[index].link.ledger;
        let is_send = |op: &Op| {
            op.request.kind == Kind::Send && op.peer() == index && op.state != State::Queued
        };
        let passed = ledger.requests() == 0
            && ledger.settled(ledger.last_write)
            && !(self.ops[id.slot()].request.level == Level::Applied
                && self.ops.all_pending().any(|(_, op)| is_send(op)));
        if passed {
            self.complete(id.slot());
        }
        passed
    }

    pub(in crate::protocol) fn end_flushes(&mut self, index: u32) {
        while let ledger = &mut self.peers[index].link.ledger
            && let Some(&(number, id)) = ledger.flushes.front()
            && ledger.settled(number)
        {
            ledger.flushes.pop_front();
            if self.ops.is(id, State::Unacknowledged) {
                self.steps += 1;
                self.complete(id.slot());
            }
        }
    }

    pub(in crate::protocol) fn on_status(
        &mut self,
        index: u32,
        applied: u64,
        credit: Credit,
        elastic: bool,
    ) -> Result<(), Violation> {
        self.on_resume(index, 0);
        let peer = &mut self.peers[index];
        let link = &mut peer.link;
        if !(link.ledger.acknowledged..=link.ledger.sent).contains(&applied) {
            return Err(Violation(
                "an acknowledgement of frames that were never sent",
            ));
        }
        peer.traffic.acks_received += u64::from(applied > link.ledger.acknowledged);
        link.ledger.acknowledged = applied;
        link.add_credit(credit);
        (link.granted, link.elastic) = (true, elastic);
        while let Some((_, id)) = self.peers[index]
            .link
            .ledger
            .waiting
            .pop_front_if(|entry| entry.0 <= applied)
        {
            if self.ops.is(id, State::Unacknowledged) {
                self.acknowledged(id.slot());
            }
        }
        self.retry_goodbye(index);
        self.end_flushes(index);
        Ok(())
    }

    fn acknowledged(&mut self, slot: u32) {
        let op = &mut self.ops[slot];
        if op.marked(mark::HELD) {
            // The wire must still let go, but losing the link can no longer fail the send.
            op.marks &= !mark::UNSENT;
            self.finish(slot, Ok(()), None);
        } else {
            self.complete(slot);
        }
    }

    pub(in crate::protocol) fn on_refuse(&mut self, index: u32, number: u64, outcome: Outcome) {
        let Err(error) = outcome.result() else { return };
        let waiting = &self.peers[index].link.ledger.waiting;
        if let Ok(at) = waiting.binary_search_by_key(&number, |entry| entry.0)
            && self.ops.is(waiting[at].1, State::Unacknowledged)
        {
            self.ops[waiting[at].1.slot()].error = Some(error);
        }
        self.report_to_flush(index, number, error);
    }

    /// Gives the error of write `number` to the first flush that covers it, present or future.
    fn report_to_flush(&mut self, index: u32, number: u64, error: Error) {
        self.report_to_flush_from(index, 0, number, error);
    }

    /// Passes on the refusal that a stopped flush held. An earlier flush does not cover its write.
    pub(in crate::protocol) fn report_to_flush_after(
        &mut self,
        index: u32,
        flush: OpId,
        refusal: Error,
    ) {
        let flushes = self.peers[index].link.ledger.flushes.iter();
        let earlier = flushes.take_while(|entry| entry.1 != flush).count();
        self.report_to_flush_from(index, earlier + 1, 0, refusal);
    }

    fn report_to_flush_from(&mut self, index: u32, first: usize, number: u64, error: Error) {
        let peer = &mut self.peers[index];
        let mut flushes = peer.link.ledger.flushes.iter().skip(first);
        match flushes
            .find(|&&(covers, id)| covers >= number && self.ops.is(id, State::Unacknowledged))
        {
            Some(&(_, id)) => self.ops[id.slot()].error.get_or_insert(error),
            None => peer.unreported.get_or_insert(error),
        };
    }

    /// The target has ended a transfer, which may be a large put.
    pub(in crate::protocol) fn large_put_ended(&mut self, index: u32, id: OpId, outcome: Outcome) {
        let puts = &mut self.peers[index].link.ledger.large_puts;
        let Some((number, _)) = puts
            .iter()
            .position(|put| put.1 == id)
            .and_then(|at| puts.remove(at))
        else {
            return;
        };
        // A withdrawal is the echo of a cancel on this side, which its own completion reports.
        if let Some(error) = outcome
            .result()
            .err()
            .filter(|&error| error != Error::Withdrawn)
        {
            self.report_to_flush(index, number, error);
        }
        // Serving the peer ends the flushes, after the put's own completion.
        self.peers.mark_dirty(index);
    }
}
