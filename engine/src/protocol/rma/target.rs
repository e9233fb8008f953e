//! Serving a peer's puts, gets and atomics.

use crate::operation::flag;
use crate::protocol::Core;
use crate::protocol::frame::{Frame, Outcome, Place, Violation};
use crate::protocol::ops::{State, mark};
use crate::wire::{Direction, LaneId, Wire};
use crate::{AtomicOp, Element, Error, Kind, Memory, OpId, Operation, Rights};

impl Core {
    /// Counts one of the peer's numbered frames.
    pub(in crate::protocol) fn applied(
        &mut self,
        index: u32,
        result: Result<(), Error>,
        ack: bool,
    ) {
        let link = &mut self.peers[index].link;
        link.applied += 1;
        if let Err(error) = result {
            let number = link.applied;
            self.peers.reply(
                index,
                Frame::Refuse {
                    number,
                    outcome: Outcome::of(error),
                },
            );
        }
        if ack {
            self.status_due(index);
        }
    }

    /// Checks a request that takes more than one step. A closing endpoint starts no more of them.
    fn enter_for_long(&self, place: Place, len: u64, rights: Rights) -> Result<Memory, Error> {
        if self.closing {
            Err(Error::PeerClosed)
        } else {
            self.regions.enter(place.key, place.offset, len, rights)
        }
    }

    /// The operation that stands for a peer's put here. With side data, its user hears of it.
    fn remote_put(&mut self, index: u32, place: Place, data: Option<u64>, memory: Memory) -> OpId {
        let mut put = Operation::new(
            Kind::RemotePut,
            Some(self.peers[index].handle),
            place.key,
            memory,
        );
        (put.mask, put.data) = (place.offset, data.unwrap_or(0));
        self.ops.insert(
            put.flagged(flag::BORROWED | if data.is_some() { flag::DATA } else { 0 }),
            State::Queued,
        )
    }

    pub(in crate::protocol) fn on_put(
        &mut self,
        index: u32,
        place: Place,
        data: Option<u64>,
        ack: bool,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let target =
            self.regions
                .enter(place.key, place.offset, payload.len() as u64, Rights::WRITE);
        if data.is_some() {
            self.charge_notification(index, target.is_ok())?;
        }
        let result = target.map(|mut target| {
            target.write(0, payload);
            if data.is_some() {
                let id = self.remote_put(index, place, data, target);
                self.complete(id.slot());
            }
        });
        self.applied(index, result, ack);
        Ok(())
    }

    /// Accounts for the header credit of a put with side data, which is `kept` unless it is refused.
    fn charge_notification(&mut self, index: u32, kept: bool) -> Result<(), Violation> {
        if kept {
            return self.hold_credit(index, 0);
        }
        self.owe_credit(index, 0);
        Ok(())
    }

    pub(in crate::protocol) fn on_put_offer(
        &mut self,
        index: u32,
        place: Place,
        id: u64,
        len: u64,
        data: Option<u64>,
    ) -> Result<(), Violation> {
        let target = self.enter_for_long(place, len, Rights::WRITE);
        if data.is_some() {
            self.charge_notification(index, target.is_ok())?;
        }
        self.applied(index, Ok(()), false);
        match target {
            Ok(target) => {
                let op = self.remote_put(index, place, data, target);
                self.serve_request(index, op, id, State::Receiving, mark::CONFIRM);
                self.peers[index].link.to_lend.push_back(op);
            }
            Err(error) => self.answer(index, id, Outcome::of(error)),
        }
        Ok(())
    }

    pub(in crate::protocol) fn on_get(
        &mut self,
        index: u32,
        place: Place,
        id: u64,
        len: u64,
        direct: bool,
    ) {
        match self.enter_for_long(place, len, Rights::READ) {
            Ok(source) => {
                let op = self.reply_with(index, id, source, flag::BORROWED);
                if direct {
                    self.peers[index].link.to_lend.push_back(op)
                } else {
                    self.push(op.slot())
                }
            }
            Err(error) => self.answer(index, id, Outcome::of(error)),
        }
    }

    /// The operation that returns `source` to the peer.
    fn reply_with(&mut self, index: u32, id: u64, source: Memory, flags: u16) -> OpId {
        let reply = Operation::new(Kind::Get, Some(self.peers[index].handle), 0, source);
        let op = self
            .ops
            .insert(reply.flagged(flag::HIDDEN | flags), State::Queued);
        self.serve_request(index, op, id, State::Waiting, 0);
        op
    }

    fn serve_request(&mut self, index: u32, op: OpId, id: u64, state: State, marks: u16) {
        self.join_transfer(op.slot(), id, state, mark::REQUEST | marks);
        self.peers[index].link.serving += 1;
        self.peers.mark_dirty(index);
        if self.ops[op.slot()].request.has(flag::BORROWED) {
            self.in_regions.push(op);
            self.parked = true;
        }
    }

    /// Lends the region for each large request, or else has its data streamed.
    pub(in crate::protocol) fn answer_requests(
        &mut self,
        wire: &mut impl Wire,
        index: u32,
        link: LaneId,
    ) {
        while let Some(id) = self.peers[index].link.to_lend.pop_front() {
            let direction = match self.ops.pending(id).map(|op| op.state) {
                Some(State::Receiving) => Direction::Write,
                Some(State::Waiting) => Direction::Read,
                _ => continue,
            };
            let direct = self.peers[index]
                .link
                .limits
                .direct
                .is_some_and(|it| self.ops[id.slot()].len > it);
            match (
                direct
                    .then(|| self.lend(wire, link, id, direction))
                    .flatten(),
                direction,
            ) {
                (Some(loan), _) => self.peers.reply(
                    index,
                    Frame::Lend {
                        id: self.ops[id.slot()].progress.transfer,
                        loan,
                    },
                ),
                (None, Direction::Write) => self.ask(id.slot(), 0),
                (None, Direction::Read) => self.push(id.slot()),
            }
        }
    }

    pub(in crate::protocol) fn on_atomic(
        &mut self,
        index: u32,
        place: Place,
        arithmetic: (AtomicOp, Element),
        fetch: Option<u64>,
        ack: bool,
        operands: &[u8],
    ) {
        let rights = match (arithmetic.0, fetch) {
            (AtomicOp::Read, _) => Rights::READ,
            (_, Some(_)) => Rights::READ_WRITE,
            (_, None) => Rights::WRITE,
        };
        let len = arithmetic.0.target_len(arithmetic.1, operands.len());
        let mut old = fetch.map(|_| self.spare.take(len.unwrap_or(0)));
        let result = len.ok_or(Error::BadOperands).and_then(|len| {
            let mut target = self
                .regions
                .enter(place.key, place.offset, len as u64, rights)?;
            target.apply(arithmetic, operands, old.as_deref_mut())
        });
        self.applied(index, result, ack);
        let (Some(id), Some(old)) = (fetch, old) else {
            return;
        };
        match result {
            Ok(()) => {
                let op = self.reply_with(index, id, old.into(), flag::COPIED);
                self.push(op.slot());
            }
            Err(error) => {
                self.spare.give(old);
                self.answer(index, id, Outcome::of(error));
            }
        }
    }

    pub(in crate::protocol) fn on_resolve(&mut self, index: u32, key: u64) {
        self.peers.reply(
            index,
            Frame::Window {
                key,
                name: self.regions.name_of(key),
            },
        );
    }

    /// Stops the transfers that keep a deregistration waiting.
    pub(in crate::protocol) fn leave_closed_regions(&mut self, wire: &mut impl Wire) {
        let mut in_regions = std::mem::take(&mut self.in_regions);
        in_regions.retain(|&id| {
            let revoked = self
                .ops
                .pending(id)
                .map(|op| op.request.memory.is_revoked());
            if revoked == Some(true) {
                self.stop(wire, id, Error::RegionClosed);
            }
            revoked == Some(false)
        });
        self.in_regions = in_regions;
    }
}
