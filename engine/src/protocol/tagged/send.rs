//! Starting a send, and taking its message back.

use crate::operation::flag;
use crate::protocol::context::Context;
use crate::protocol::frame::{Frame, Rts};
use crate::protocol::operations::State;
use crate::protocol::route::{self, Request, Routes};
use crate::protocol::session::{Session, SessionId};
use crate::protocol::{emit, rendezvous};
use crate::wire::{Direction, LaneId, Limits, Wire};
use crate::{Error, Kind, Level, OpId, Operation, Route};

/// The short path: a small message that needs no answer, on a lane that is free. It needs no slot.
#[inline(always)]
pub fn send_at_once(session: &mut Session, wire: &mut impl Wire, send: &mut Operation) -> bool {
    let Some(lane) = session.short_lane() else {
        return false;
    };
    let (envelope, len) = (send.envelope(), send.memory.len());
    let frame = Frame::Eager {
        envelope,
        id: None,
        ack: false,
    };
    let sent = send.level == Level::Reusable
        && Limits::admits(session.limits().short, len)
        && session.send_credit.covers(len)
        && emit::copied(wire, lane, &mut session.replay, frame, &send.memory, 0, len);
    if sent {
        // A send has no mask, and keeps its message's id there.
        send.mask = session.count_sent(Route::EagerCopy, len);
    }
    sent
}

/// The general path. False if the send must wait, and nothing of it has left.
pub fn start_send(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let op = &cx.ops[id];
    let (session, len) = (&cx.sessions[op.session()], op.len());
    let mut limits = *session.limits();
    if len > limits.short {
        wire.adapt(lane, len, &mut limits);
    }
    let request = Request {
        operation: op.request(),
        transport: lane.transport,
        credit: session.send_credit.left().bytes,
        is_streaming: session.transfers.is_streaming(),
    };
    // Twice the length, since that is what the longer eager routes need.
    let waits_for_credit = session.send_credit.is_elastic()
        && len <= route::longest_unmatched(lane.transport)
        && 2 * len as u64 > request.credit;
    let mut waits_for_room = false;
    for route in Routes::of(request, &limits) {
        match route {
            Route::RendezvousDirect | Route::RendezvousStream if waits_for_room => break,
            Route::RendezvousDirect | Route::RendezvousStream if waits_for_credit => {
                cx.sessions.stall(cx.ops[id].session());
                break;
            }
            Route::RendezvousDirect | Route::RendezvousStream => {
                send_rts(cx, wire, lane, id, route, limits.first_fragment);
                return true;
            }
            _ if send_eagerly(cx, wire, lane, id, route) => return true,
            // A lane that is busy with one payload may still have room for a copy of the next.
            _ => waits_for_room = true,
        }
    }
    false
}

/// False if the lane has no room.
fn send_eagerly(
    cx: &mut Context,
    wire: &mut impl Wire,
    lane: LaneId,
    id: OpId,
    route: Route,
) -> bool {
    let op = &mut cx.ops[id];
    let (memory, len, level) = (&op.request().memory, op.len(), op.request().level);
    let (envelope, ack) = (op.request().envelope(), level == Level::Received);
    let long = Frame::EagerLong { envelope, ack };
    let replay = &mut cx.sessions[op.session()].replay;
    let sent = match route {
        Route::EagerAttached => {
            emit::attached(wire, lane, replay, long, (id, op), (0, len)).is_some()
        }
        Route::EagerPipelined => emit::pipelined(wire, lane, replay, long, memory, len),
        _ => {
            let id = (level == Level::Applied).then_some(id.0);
            emit::copied(
                wire,
                lane,
                replay,
                Frame::Eager { envelope, id, ack },
                memory,
                0,
                len,
            )
        }
    };
    if !sent {
        return false;
    }
    let session = &mut cx.sessions[op.session()];
    op.note_message_id(session.count_sent(route, len));
    match level {
        Level::Reusable => cx.finish(id, Ok(()), None),
        Level::Received => {
            session.acks.number(false);
            session.acks.await_ack(id);
            op.enter(State::Unacknowledged);
        }
        Level::Applied => op.originate(id, State::Waiting),
    }
    true
}

/// Sends a message's header. If the lane is full it waits among the replies, which everything later
/// waits behind, so that memory is never exported twice.
fn send_rts(
    cx: &mut Context,
    wire: &mut impl Wire,
    lane: LaneId,
    mut id: OpId,
    route: Route,
    longest_first: usize,
) {
    let session = cx.ops[id].session();
    cx.ops[id].note_message_id(cx.sessions[session].sequence.next_id());
    cx.copy_if_injected(id);
    let request = cx.ops[id].request();
    let is_awaited = !request.has(flag::SILENT) || request.has(flag::COUNTED);
    if request.has(flag::COPIED) && request.level == Level::Reusable && is_awaited {
        id = complete_ahead_of_copy(cx, id);
    }
    cx.ops[id].originate(id, State::Waiting);
    let rkey = (route == Route::RendezvousDirect)
        .then(|| rendezvous::export(cx, wire, lane, id, Direction::Read))
        .flatten();
    let (request, len) = (cx.ops[id].request(), cx.ops[id].len());
    let frame = Frame::Rts(Rts {
        envelope: request.envelope(),
        id: id.0,
        len: len as u64,
        rkey,
        confirm: request.level > Level::Reusable,
    });
    let state = &mut cx.sessions[session];
    state.count_sent(rkey.map_or(Route::RendezvousStream, |_| route), len);
    state.counts.direct_fallbacks += u64::from(route == Route::RendezvousDirect && rkey.is_none());
    let (least, credit) = (
        state.limits().first_fragment,
        state.send_credit.left().bytes,
    );
    // A small message is here only for lack of credit, and so is worth no first fragment.
    let has_fragment = rkey.is_none() && len > state.limits().copied;
    let leads = has_fragment && (1..=credit).contains(&(least as u64));
    let may_defer = has_fragment && longest_first > least && !request.memory.is_packed();
    // A packed one would have to be staged whole.
    let first = if request.memory.is_packed() {
        least
    } else {
        longest_first
    };
    let led = leads.then(|| rendezvous::emit_fragment(cx, wire, lane, id, frame, first));
    match led.flatten() {
        Some(_) => {}
        None if emit::header(wire, lane, &mut cx.sessions[session].replay, frame) => {
            if may_defer {
                let is_pending = |op| cx.ops.pending(op).is_some();
                let deferred = &mut cx.sessions[session].transfers.deferred;
                deferred.defer((id, len), (least, longest_first), is_pending);
                cx.sessions.mark_dirty(session);
            }
        }
        None => {
            cx.sessions[session].close_express();
            cx.sessions.reply(session, frame);
        }
    }
}

/// Completes an injected send, and returns the hidden one that carries on with the copy.
fn complete_ahead_of_copy(cx: &mut Context, id: OpId) -> OpId {
    let request = cx.ops[id].request_mut();
    let hidden = Operation {
        data: request.data,
        flags: request.flags & !flag::COUNTED | flag::HIDDEN,
        ..Operation::new(Kind::Send, request.peer, request.tag, request.memory.take())
    };
    request.flags &= !flag::COPIED;
    cx.complete(id);
    cx.ops.insert(hidden, State::Queued)
}

/// Checks that a recall's message left on the session's present lane, and that the peer still listens.
pub fn admit_recall(session: &Session, recall: &Operation) -> Result<(), Error> {
    match session.sequence.place_of(recall.mask) {
        Some(_) if session.has_heard_goodbye() => Err(Error::PeerClosed),
        Some(_) => Ok(()),
        // With no earlier lane to have left on, it is a message of another peer or endpoint.
        None if session.counts.links <= 1 && session.lane().is_some() => Err(Error::StaleHandle),
        None => Err(session.standing().error().unwrap_or(Error::LinkReset)),
    }
}

/// A recall needs no credit, so it passes the backlog. Its message has already left that.
pub fn start_recall(cx: &mut Context, session: SessionId, recall: Operation) -> OpId {
    let place = cx.sessions[session].sequence.place_of(recall.mask);
    let (envelope, place) = (recall.envelope(), place.expect("admission checked it"));
    let id = cx.ops.insert(recall, State::Queued);
    cx.ops[id].originate(id, State::Waiting);
    cx.sessions.reply(
        session,
        Frame::Recall {
            envelope,
            id: id.0,
            place,
        },
    );
    id
}
