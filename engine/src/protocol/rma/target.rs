//! Serving a peer's puts, gets and atomics.

use std::sync::Arc;

use crate::memory::RegionTable;
use crate::operation::flag;
use crate::protocol::context::Context;
use crate::protocol::frame::{self, Access, Frame, Outcome, Place, Violation};
use crate::protocol::operations::{Operations, State};
use crate::protocol::rendezvous;
use crate::protocol::session::{Credit, SessionId};
use crate::wire::{Direction, LaneId, Wire};
use crate::{AtomicOp, Element, Error, Kind, Memory, OpId, Operation, Rights};

pub struct Target {
    regions: Arc<RegionTable>,
    /// The transfers that hold one of those regions. Some may have ended.
    in_regions: Vec<OpId>,
}

impl Target {
    pub fn new(regions: Arc<RegionTable>) -> Target {
        Target {
            regions,
            in_regions: Vec::new(),
        }
    }

    /// Whether it must be asked for revoked transfers each turn, since no frame tells of those.
    pub fn is_serving(&self) -> bool {
        !self.in_regions.is_empty()
    }

    /// The transfers that keep a deregistration waiting.
    pub fn take_revoked(&mut self, ops: &Operations) -> Vec<OpId> {
        self.in_regions.retain(|&id| ops.pending(id).is_some());
        let is_revoked = |id: &mut OpId| ops[*id].request().memory.is_revoked();
        self.in_regions.extract_if(.., is_revoked).collect()
    }

    /// The short path: applies the whole puts and atomics at the start of `bytes` that one region
    /// allows, entering it only once. Returns what follows them, if there were any.
    #[inline(never)]
    pub fn apply_at_once<'a>(
        &self,
        cx: &mut Context,
        source: SessionId,
        mut bytes: &'a [u8],
    ) -> Option<&'a [u8]> {
        let key = frame::plain_write(bytes)?.0.place.key;
        let mut region = self.regions.enter_whole(key, Rights::WRITE)?;
        let (mut applied, mut wants_ack) = (0, false);
        while let Some((write, payload, rest)) = frame::plain_write(bytes)
            && write.place.key == key
            && write.place.offset.saturating_add(payload.len() as u64) <= region.len() as u64
        {
            let offset = write.place.offset as usize;
            match write.arithmetic {
                None => region.write(offset, payload),
                Some((AtomicOp::Read, _)) => break,
                Some(how) if region.apply(offset, how, payload, None).is_err() => break,
                Some(_) => {}
            }
            (applied, wants_ack, bytes) = (applied + 1, wants_ack | write.ack, rest);
        }
        cx.was_accessed = true;
        cx.sessions[source].replies.count_applied(applied);
        if wants_ack {
            cx.sessions.ack_soon(source);
        }
        (applied > 0).then_some(bytes)
    }

    pub fn on_put(
        &self,
        cx: &mut Context,
        source: SessionId,
        (place, data, ack): (Place, Option<u64>, bool),
        payload: &[u8],
    ) -> Result<(), Violation> {
        cx.was_accessed = true;
        let target =
            (self.regions).enter(place.key, place.offset, payload.len() as u64, Rights::WRITE);
        charge_notification(cx, source, data, target.is_ok())?;
        let result = target.map(|mut target| {
            target.write(0, payload);
            if data.is_some() {
                let id = remote_put(cx, source, place, data, target);
                cx.complete(id);
            }
        });
        cx.sessions.applied(source, result, ack);
        Ok(())
    }

    /// Checks a request that takes more than one step. A closing endpoint starts no more of them.
    fn enter(&self, cx: &mut Context, access: Access, rights: Rights) -> Result<Memory, Error> {
        cx.was_accessed = true;
        match cx.is_closing() {
            true => Err(Error::PeerClosed),
            false => {
                (self.regions).enter(access.place.key, access.place.offset, access.len, rights)
            }
        }
    }

    pub fn on_put_rts(
        &mut self,
        cx: &mut Context,
        source: SessionId,
        access: Access,
        data: Option<u64>,
    ) -> Result<(), Violation> {
        let target = self.enter(cx, access, Rights::WRITE);
        charge_notification(cx, source, data, target.is_ok())?;
        cx.sessions.applied(source, Ok(()), false);
        match target {
            Ok(target) => {
                let id = remote_put(cx, source, access.place, data, target);
                rendezvous::respond(cx, id, access.id, State::Receiving, true);
                self.serve(cx, id, access.direct);
            }
            Err(error) => cx.sessions.answer(source, access.id, Outcome::of(error)),
        }
        Ok(())
    }

    pub fn on_get(&mut self, cx: &mut Context, source: SessionId, access: Access) {
        match self.enter(cx, access, Rights::READ) {
            Ok(bytes) => {
                let id = reply(cx, source, access.id, bytes, flag::BORROWED);
                self.serve(cx, id, access.direct);
            }
            Err(error) => cx.sessions.answer(source, access.id, Outcome::of(error)),
        }
    }

    fn serve(&mut self, cx: &mut Context, id: OpId, direct: bool) {
        self.in_regions.push(id);
        cx.park();
        let session = cx.ops[id].session();
        if direct {
            cx.sessions[session].transfers.queue_export(id);
            cx.sessions.mark_dirty(session);
        } else {
            use_data_frames(cx, id);
        }
    }

    /// Sends an rkey for each request that waits for one, or else has its data streamed.
    pub fn export(cx: &mut Context, wire: &mut impl Wire, session: SessionId, lane: LaneId) {
        while let Some(id) = cx.sessions[session].transfers.next_export() {
            let (direction, transfer) =
                match cx.ops.pending(id).map(|op| (op.state(), op.transfer())) {
                    Some((State::Receiving, Some(transfer))) => (Direction::Write, transfer),
                    Some((State::Waiting, Some(transfer))) => (Direction::Read, transfer),
                    _ => continue,
                };
            match rendezvous::export(cx, wire, lane, id, direction) {
                Some(rkey) => cx.sessions.reply(
                    session,
                    Frame::Rkey {
                        id: transfer.id,
                        rkey,
                    },
                ),
                None => use_data_frames(cx, id),
            }
        }
    }

    pub fn on_atomic(
        &self,
        cx: &mut Context,
        source: SessionId,
        (place, arithmetic): (Place, (AtomicOp, Element)),
        (fetch, ack): (Option<u64>, bool),
        operands: &[u8],
    ) {
        cx.was_accessed = true;
        let rights = match (arithmetic.0, fetch) {
            (AtomicOp::Read, _) => Rights::READ,
            (_, Some(_)) => Rights::READ_WRITE,
            (_, None) => Rights::WRITE,
        };
        let len = arithmetic.0.target_len(arithmetic.1, operands.len());
        let mut old = fetch.map(|_| cx.spare.take(len.unwrap_or(0)));
        let result = len.ok_or(Error::BadOperands).and_then(|len| {
            let mut target = (self.regions).enter(place.key, place.offset, len as u64, rights)?;
            target.apply(0, arithmetic, operands, old.as_deref_mut())
        });
        cx.sessions.applied(source, result, ack);
        match (fetch.zip(old), result) {
            (Some((transfer, old)), Ok(())) => {
                let id = reply(cx, source, transfer, old.into(), flag::COPIED);
                rendezvous::stream(cx, id);
            }
            (Some((transfer, old)), Err(error)) => {
                cx.spare.give(old);
                cx.sessions.answer(source, transfer, Outcome::of(error));
            }
            (None, _) => {}
        }
    }

    pub fn on_map_request(&self, cx: &mut Context, source: SessionId, key: u64) {
        let name = self.regions.name_of(key);
        cx.sessions.reply(source, Frame::MapReply { key, name });
    }
}

fn use_data_frames(cx: &mut Context, id: OpId) {
    match cx.ops[id].kind() {
        Kind::RemotePut => rendezvous::send_cts(cx, id, 0),
        _ => rendezvous::stream(cx, id),
    }
}

/// A put with side data holds a header's credit until its completion is reaped, unless it is refused.
fn charge_notification(
    cx: &mut Context,
    source: SessionId,
    data: Option<u64>,
    is_kept: bool,
) -> Result<(), Violation> {
    match data {
        Some(_) if is_kept => return cx.sessions.hold_credit(source, 0),
        Some(_) => _ = cx.sessions.pass_credit(source, Credit::one(0)),
        None => {}
    }
    Ok(())
}

/// The operation that stands for a peer's put here. With side data, its user hears of it.
fn remote_put(
    cx: &mut Context,
    source: SessionId,
    place: Place,
    data: Option<u64>,
    memory: Memory,
) -> OpId {
    let peer = Some(cx.sessions[source].handle());
    let put = Operation {
        mask: place.offset,
        data: data.unwrap_or(0),
        flags: flag::BORROWED | data.map_or(0, |_| flag::DATA),
        ..Operation::new(Kind::RemotePut, peer, place.key, memory)
    };
    cx.ops.insert(put, State::Queued)
}

/// The operation that returns `bytes` to the peer. It is a hidden `Get` that responds to the peer's own.
fn reply(cx: &mut Context, source: SessionId, transfer: u64, bytes: Memory, flags: u16) -> OpId {
    let reply = Operation::new(Kind::Get, Some(cx.sessions[source].handle()), 0, bytes);
    let id = cx
        .ops
        .insert(reply.flagged(flag::HIDDEN | flags), State::Queued);
    rendezvous::respond(cx, id, transfer, State::Waiting, false);
    id
}
