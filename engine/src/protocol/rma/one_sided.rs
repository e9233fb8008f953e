//! Puts and gets that the wire carries out by itself, in a region that the target has lent it.
//!
//! The target hears nothing of them, so flushes and fences wait for them here. One that the wire gives
//! up, as when the region has been closed, is sent to the target like any other.

use super::{flush, origin};
use crate::protocol::context::Context;
use crate::protocol::operations::State;
use crate::protocol::session::SessionId;
use crate::protocol::session::flights::{Flight, Stage};
use crate::wire::{Access, Direction, LaneId, Progress, Wire};
use crate::{Kind, OpId, Route};

/// False if the wire cannot, and nothing of it has left. A get must have room in the window.
pub fn start(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    cx.copy_if_injected(id);
    let op = &mut cx.ops[id];
    let (request, is_put) = (op.request(), op.kind() == Kind::Put);
    let access = Access {
        op: id,
        key: request.tag,
        offset: request.mask,
        direction: if is_put {
            Direction::Write
        } else {
            Direction::Read
        },
        memory: &request.memory,
    };
    if !wire.access(lane, access) {
        return false;
    }
    // As a transfer, it can have its lane reset by a cancel that the device outlasts.
    op.originate(id, State::Receiving);
    op.enter(State::Importing);
    op.hold(lane);
    let session = &mut cx.sessions[op.session()];
    if !is_put {
        session.acks.open_read();
    }
    session.count_access(Route::OneSided, op.len());
    session.mappings.flights.add(id, is_put, Stage::Moving);
    cx.sessions.mark_dirty(op.session());
    true
}

/// Ends those that are over. The wire takes them in turn, so it looks only past the first few.
pub fn advance(cx: &mut Context, wire: &mut impl Wire, session: SessionId, lane: LaneId) {
    let (mut at, mut moving, mut is_behind_put) = (0, 0, false);
    while moving < cx.setup.transfer_window
        && let Some(&mut Flight { op, is_put, stage }) =
            cx.sessions[session].mappings.flights.at(at)
    {
        let next = match stage {
            Stage::Flush { .. } if is_behind_put => Some(stage),
            Stage::Flush { is_settled } => {
                if is_settled {
                    flush::end_flush(cx, op);
                }
                None
            }
            Stage::Requested => Some(stage),
            // One that has been stopped counts until the device has let go of it.
            _ if !cx.ops.is(op, State::Importing) => cx.ops.pending(op).map(|_| stage),
            Stage::Moving => match wire.advance_import(lane, op) {
                Progress::Pending => Some(stage),
                Progress::Done => {
                    finish(cx, wire, op);
                    None
                }
                Progress::Revoked | Progress::Failed => request(cx, wire, lane, op),
            },
            Stage::Returned => request(cx, wire, lane, op),
        };
        let flights = &mut cx.sessions[session].mappings.flights;
        match next.zip(flights.at(at)) {
            Some((next, flight)) => {
                flight.stage = next;
                moving += usize::from(matches!(next, Stage::Moving | Stage::Returned));
                (at, is_behind_put) = (at + 1, is_behind_put | is_put);
            }
            None => {
                flights.remove(at);
                cx.note_moved();
            }
        }
    }
}

fn finish(cx: &mut Context, wire: &mut impl Wire, id: OpId) {
    let session = &mut cx.sessions[cx.ops[id].session()];
    let is_large = cx.ops[id].len() > session.limits().copied;
    session.counts.direct_transfers += u64::from(is_large);
    cx.finish(id, Ok(()), None);
    cx.try_release(wire, id);
}

/// Sends it to the target, by a route that is always answered. Returns its next stage, if any.
fn request(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> Option<Stage> {
    let (session, is_put) = (cx.ops[id].session(), cx.ops[id].kind() == Kind::Put);
    let mut routes = origin::routes_of(cx, lane, id);
    let route = routes.find(|it| !matches!(it, Route::OneSided | Route::PutEager));
    let route = route.expect("every operation has a route");
    if !is_put {
        cx.sessions[session].acks.close_read();
    }
    // Replies go first, which keeps the peer's count of open requests within the window.
    if cx.sessions[session].replies.queued() == 0 && origin::send_request(cx, wire, lane, id, route)
    {
        cx.note_moved();
        return is_put.then_some(Stage::Requested);
    }
    if !is_put {
        cx.sessions[session].acks.open_read();
    }
    Some(Stage::Returned)
}
