//! Moving the bulk of a large message, put or get.
//!
//! Either one side lends its memory and the other moves the bytes directly, or the source pushes
//! data frames. The second always works, so it is also the fall-back for the first. Each side sends
//! at most one `End`, and answers an `End` that reports failure with its own.

use super::Core;
use super::frame::{Frame, Outcome, Transfer, Violation};
use super::link::Inbound;
use super::ops::{State, mark};
use super::recall::RECALLED;
use super::transmit::{emit_in_parts, emit_with};
use crate::memory::Piece;
use crate::wire::{Direction, LaneId, Progress, Rkey, Role, Wire};
use crate::{Error, Fate, Kind, Level, OpId};

/// The most data frames that one link gets in a turn.
const CHUNKS_PER_TURN: usize = 32;
/// A stream gives way to the next after this many bytes, so that a small reply never waits long.
const QUANTUM: usize = 1 << 20;

impl Core {
    /// Makes an operation the origin of a transfer.
    pub(super) fn begin_transfer(&mut self, id: OpId, state: State) {
        let op = &mut self.ops[id.slot()];
        (op.state, op.progress.transfer, op.progress.cursor) = (state, id.0, 0);
        op.marks |= mark::ON_LINK;
    }

    /// Makes an operation this side's part in a transfer that the peer began.
    pub(super) fn join_transfer(&mut self, slot: u32, transfer: u64, state: State, marks: u16) {
        let id = self.ops.id(slot);
        let op = &mut self.ops[slot];
        (op.state, op.progress.transfer, op.progress.cursor) = (state, transfer, 0);
        op.marks |= mark::ON_LINK | mark::RESPONDER | marks;
        self.peers[op.peer()]
            .link
            .inbound
            .insert(transfer, Inbound::Op(id));
    }

    /// The operation that a frame from this peer is about, unless it has ended.
    fn party_to(&self, index: u32, transfer: Transfer) -> Option<OpId> {
        if !transfer.to_origin {
            return match self.peers[index].link.inbound.get(&transfer.id)? {
                Inbound::Op(id) => Some(*id),
                Inbound::Arrival(_) => None,
            };
        }
        let op = self.ops.pending(OpId(transfer.id))?;
        let is_origin = op.marks & (mark::ON_LINK | mark::RESPONDER) == mark::ON_LINK;
        (is_origin && op.peer() == index).then_some(OpId(transfer.id))
    }

    pub(super) fn lend(
        &mut self,
        wire: &mut impl Wire,
        link: LaneId,
        id: OpId,
        direction: Direction,
    ) -> Option<Rkey> {
        let op = &mut self.ops[id.slot()];
        if op.request.memory.is_packed() {
            return None;
        }
        let loan = wire.export(link, id, &op.request.memory, direction)?;
        op.marks |= mark::HELD;
        op.progress.link = link;
        Some(loan)
    }

    pub(super) fn borrow(&mut self, slot: u32, loan: Rkey) {
        let id = self.ops.id(slot);
        let op = &mut self.ops[slot];
        op.state = State::Transferring;
        op.marks |= mark::BORROWER;
        self.peers[op.peer()].link.loans.push_back((id, loan));
        self.peers.mark_dirty(op.peer());
    }

    /// Makes an operation the sink of data frames, and asks for what follows its first `head` bytes.
    pub(super) fn ask(&mut self, slot: u32, head: usize) {
        let op = &mut self.ops[slot];
        op.state = State::Receiving;
        self.peers[op.peer()].link.expects_data = true;
        self.peers.reply(
            op.peer(),
            Frame::Ask {
                transfer: op.transfer(),
                from: head as u64,
                len: op.len as u64,
            },
        );
    }

    /// Makes an operation the source of data frames.
    pub(super) fn push(&mut self, slot: u32) {
        let id = self.ops.id(slot);
        let op = &mut self.ops[slot];
        op.state = State::Sending;
        self.peers[op.peer()].link.streams.push_back(id);
        self.peers.mark_dirty(op.peer());
    }

    pub(super) fn on_ask(
        &mut self,
        index: u32,
        transfer: Transfer,
        from: u64,
        len: u64,
    ) -> Result<(), Violation> {
        let Some(id) = self.party_to(index, transfer) else {
            return Ok(());
        };
        let op = &mut self.ops[id.slot()];
        let head_is_all = from == len && len > 0;
        match op.state {
            State::Waiting => {}
            // The cancel came too late, and the peer will have nothing more to say.
            State::Withdrawing if head_is_all && !op.marked(mark::CONFIRM) => op.error = None,
            _ => return Ok(()),
        }
        let injected = op.request.has(crate::operation::flag::INJECT) && op.request.memory.is_raw();
        let headless = from > 0 && op.request.kind != Kind::Send;
        if from > len || len > op.len as u64 || op.progress.cursor > 0 || injected || headless {
            return Err(Violation("a request for bytes that were not offered"));
        }
        (op.progress.cursor, op.len) = (from as usize, len as usize);
        if head_is_all {
            self.all_pushed(id.slot());
        } else {
            self.push(id.slot());
        }
        Ok(())
    }

    pub(super) fn on_lend(&mut self, index: u32, id: u64, loan: Rkey) {
        let Some(id) = self.party_to(
            index,
            Transfer {
                id,
                to_origin: true,
            },
        ) else {
            return;
        };
        let op = &self.ops[id.slot()];
        let expected = matches!(
            (op.request.kind, op.state),
            (Kind::Put, State::Waiting) | (Kind::Get, State::Receiving)
        );
        if expected && op.progress.cursor == 0 && !op.marked(mark::BORROWER) {
            self.borrow(id.slot(), loan);
        }
    }

    pub(super) fn on_data(
        &mut self,
        index: u32,
        transfer: Transfer,
        offset: u64,
        len: usize,
    ) -> Result<(), Violation> {
        let sink = self
            .party_to(index, transfer)
            .filter(|&id| self.ops.is(id, State::Receiving));
        if let Some(op) = sink.map(|id| &self.ops[id.slot()])
            && (offset != op.progress.cursor as u64 || len > op.len - op.progress.cursor)
        {
            return Err(Violation("data out of order or past the end"));
        }
        self.advance_payload(index, sink.unwrap_or(OpId::OVER), len, 0);
        Ok(())
    }

    pub(super) fn data_arrived(&mut self, slot: u32, len: usize) {
        let op = &mut self.ops[slot];
        op.progress.cursor += len;
        self.peers[op.peer()].link.data_heard += 1;
        if op.progress.cursor == op.len {
            // A peer that pushes data has stopped using any loan, and one that lent still waits.
            op.marks |= mark::END_HEARD;
            let tell = op.marked(mark::CONFIRM).then_some(Outcome::Done);
            self.finish(slot, Ok(()), tell);
        }
    }

    pub(super) fn on_end(
        &mut self,
        index: u32,
        transfer: Transfer,
        outcome: Outcome,
    ) -> Result<(), Violation> {
        if transfer.to_origin {
            self.large_put_ended(index, OpId(transfer.id), outcome);
        } else if let Some(&Inbound::Arrival(slot)) =
            self.peers[index].link.inbound.get(&transfer.id)
        {
            self.withdraw_arrival(index, transfer.id, slot);
        }
        let Some(id) = self.party_to(index, transfer) else {
            return Ok(());
        };
        let op = &mut self.ops[id.slot()];
        op.marks |= mark::END_HEARD;
        let lent_sink = op.request.kind == Kind::RemotePut && op.marked(mark::HELD);
        match (op.state, outcome.result()) {
            (State::Releasing, _) => self.parked = true,
            (State::Withdrawing, Ok(())) => {
                op.error = None;
                self.finish(id.slot(), Ok(()), None);
            }
            (State::Withdrawing, Err(_)) => {
                if outcome == Outcome::Unmatched {
                    op.error = op.error.map(|error| error.with_fate(Fate::NeverStarted));
                }
                self.finish(id.slot(), Ok(()), None);
            }
            (State::Waiting, Ok(())) => self.finish(id.slot(), Ok(()), None),
            // The peer has already let go, so it needs no answer.
            (State::Waiting, Err(error))
                if matches!(outcome, Outcome::Unmatched | Outcome::Matched) =>
            {
                let recalled = outcome == Outcome::Unmatched;
                self.finish(
                    id.slot(),
                    Err(if recalled { RECALLED } else { error }),
                    None,
                )
            }
            (State::Receiving, Ok(())) if lent_sink => {
                self.finish(id.slot(), Ok(()), Some(Outcome::Done))
            }
            (_, Ok(())) => return Err(Violation("success for a transfer that is unfinished")),
            (_, Err(error)) => self.finish(id.slot(), Err(error), Some(Outcome::Withdrawn)),
        }
        Ok(())
    }

    pub(super) fn stream(&mut self, wire: &mut impl Wire, index: u32, link: LaneId) {
        for _ in 0..CHUNKS_PER_TURN {
            // Ended ones use none of the turn, or a peer could add them faster than they go.
            let streams = &mut self.peers[index].link.streams;
            while (streams.pop_front_if(|id| !self.ops.is(*id, State::Sending))).is_some() {}
            let Some(&id) = streams.front() else { return };
            let before = self.ops[id.slot()].progress.cursor;
            if !self.emit_chunk(wire, index, link, id) {
                return;
            }
            self.steps += 1;
            let (op, streams) = (&self.ops[id.slot()], &mut self.peers[index].link.streams);
            if op.progress.cursor == op.len {
                streams.pop_front();
                self.all_pushed(id.slot());
            } else if op.progress.cursor / QUANTUM != before / QUANTUM {
                streams.rotate_left(1);
            }
        }
    }

    fn emit_chunk(&mut self, wire: &mut impl Wire, index: u32, link: LaneId, id: OpId) -> bool {
        let (op, chunk) = (&self.ops[id.slot()], self.peers[index].link.limits.chunk);
        let frame = Frame::Data {
            transfer: op.transfer(),
            offset: op.progress.cursor as u64,
        };
        let sent = self.emit_part(wire, link, id, frame, chunk);
        sent.inspect(|sent| self.ops[id.slot()].progress.cursor += sent)
            .is_some()
    }

    /// Emits `frame` with up to `most` of an operation's next bytes, and returns how many.
    pub(super) fn emit_part(
        &mut self,
        wire: &mut impl Wire,
        link: LaneId,
        id: OpId,
        frame: Frame,
        most: usize,
    ) -> Option<usize> {
        let op = &self.ops[id.slot()];
        let (offset, limits) = (op.progress.cursor, self.peers[op.peer()].link.limits);
        let (memory, most) = (&op.request.memory, most.min(op.len - offset));
        if limits.attaches && op.len > limits.copied && !memory.is_packed() {
            let payload = memory.piece(offset).first(most);
            (self.attach(wire, link, id, frame, payload)).then_some(payload.len)
        } else if let Frame::Offer { .. } = frame {
            emit_in_parts(wire, link, frame, memory, most).then_some(most)
        } else {
            let len = most.min(limits.frame);
            emit_with(wire, link, frame, memory, offset, len).then_some(len)
        }
    }

    /// Emits `frame` with a payload that stays in the operation's memory until it is sent.
    pub(super) fn attach(
        &mut self,
        wire: &mut impl Wire,
        link: LaneId,
        id: OpId,
        frame: Frame,
        payload: Piece,
    ) -> bool {
        let role = match frame {
            Frame::Offer { .. } => Role::FirstFragment,
            Frame::Long { .. } => Role::Eager,
            _ => Role::Requested,
        };
        let attached = wire.attach(link, &frame.padded(payload.len), id, payload, role);
        if attached {
            let op = &mut self.ops[id.slot()];
            op.marks |= mark::HELD | mark::UNSENT;
            op.progress.link = link;
        }
        attached
    }

    fn all_pushed(&mut self, slot: u32) {
        let op = &mut self.ops[slot];
        if op.request.level > Level::Reusable {
            op.state = State::Waiting;
        } else {
            // The peer asked for data frames, so it has stopped using any loan.
            op.marks |= mark::END_HEARD;
            self.finish(slot, Ok(()), None);
        }
    }

    /// Keeps a window of direct transfers going.
    pub(super) fn advance_transfers(&mut self, wire: &mut impl Wire, index: u32, link: LaneId) {
        while self.peers[index].link.moving.len() < self.setup.transfer_window
            && let Some((id, loan)) = self.peers[index].link.loans.pop_front()
        {
            self.steps += 1;
            if self.ops.is(id, State::Transferring) {
                self.start_transfer(wire, link, id, loan);
            }
        }
        let mut moving = std::mem::take(&mut self.peers[index].link.moving);
        moving.retain(|&id| {
            let progress = self
                .ops
                .is(id, State::Transferring)
                .then(|| wire.advance_import(link, id));
            progress.is_some_and(|progress| self.transfer_advanced(wire, id, progress))
        });
        self.peers[index].link.moving = moving;
    }

    fn start_transfer(&mut self, wire: &mut impl Wire, link: LaneId, id: OpId, loan: Rkey) {
        let op = &mut self.ops[id.slot()];
        let direction = if op.request.kind == Kind::Put {
            Direction::Write
        } else {
            Direction::Read
        };
        let memory = &op.request.memory;
        if !memory.is_packed()
            && op.progress.cursor == 0
            && wire.import(
                link,
                crate::wire::Import {
                    op: id,
                    rkey: loan,
                    direction,
                    memory,
                    len: op.len,
                },
            )
        {
            op.marks |= mark::HELD;
            op.progress.link = link;
            self.peers[op.peer()].link.moving.push(id);
        } else {
            self.transfer_advanced(wire, id, Progress::Failed);
        }
    }

    /// Returns whether the transfer goes on.
    fn transfer_advanced(&mut self, wire: &mut impl Wire, id: OpId, progress: Progress) -> bool {
        let slot = id.slot();
        let op = &mut self.ops[slot];
        let (kind, traffic) = (op.request.kind, &mut self.peers[op.peer()].traffic);
        match progress {
            Progress::Pending => return true,
            Progress::Done if kind == Kind::Put && op.request.level > Level::Reusable => {
                traffic.direct_transfers += 1;
                (op.state, op.progress.cursor, op.progress.farewell) =
                    (State::Waiting, op.len, Some(Outcome::Done));
                self.send_farewell(slot);
            }
            Progress::Done => {
                traffic.direct_transfers += 1;
                self.peers[op.peer()].link.data_heard += 1;
                self.finish(slot, Ok(()), Some(Outcome::Done));
                self.try_release(wire, id);
            }
            Progress::Revoked => {
                // A peer that has heard a goodbye takes its loans back as it closes the link.
                let error = if self.closing {
                    Error::Closed
                } else if matches!(kind, Kind::Put | Kind::Get) {
                    Error::RegionClosed
                } else {
                    Error::Withdrawn
                };
                self.finish(slot, Err(error), Some(Outcome::Withdrawn));
            }
            Progress::Failed => {
                traffic.direct_fallbacks += 1;
                if kind == Kind::Put {
                    self.push(slot)
                } else {
                    self.ask(slot, self.ops[slot].progress.cursor)
                }
            }
        }
        self.steps += 1;
        false
    }
}
