//! Starting puts, gets and atomics.

use super::one_sided;
use crate::memory::Mapping;
use crate::operation::flag;
use crate::protocol::context::Context;
use crate::protocol::frame::{Access, Frame, Place};
use crate::protocol::operations::State;
use crate::protocol::route::{Request, Routes};
use crate::protocol::session::{Credit, Session};
use crate::protocol::{emit, rendezvous};
use crate::wire::{LaneId, Limits, Wire};
use crate::{Kind, Level, OpId, Operation, Route, Transport};

#[inline(always)]
fn place_of(operation: &Operation) -> Place {
    Place {
        key: operation.tag,
        offset: operation.mask,
    }
}

/// The short path: a put or get to a mapped region, or a small put or atomic that needs no answer, on
/// a lane that is free. Returns the route that it took.
#[inline(always)]
pub fn access_at_once(
    session: &mut Session,
    wire: &mut impl Wire,
    access: &mut Operation,
) -> Option<Route> {
    let lane = session.short_lane().filter(|_| !access.has(flag::DATA))?;
    let (place, len, ack) = (place_of(access), access.memory.len(), false);
    let arithmetic @ (op, element) = access.arithmetic;
    let (route, frame) = match access.kind {
        Kind::Atomic => {
            op.target_len(element, len)?;
            (
                Route::Atomic,
                Frame::Atomic {
                    place,
                    arithmetic,
                    fetch: None,
                    ack,
                },
            )
        }
        _ if access.has(flag::MAPPABLE) && lane.transport == Transport::Shm => {
            return access_mapped(session, access).then_some(Route::Mapped);
        }
        Kind::Put if lane.transport != Transport::Verbs => (
            Route::PutEager,
            Frame::Put {
                place,
                data: None,
                ack,
            },
        ),
        _ => return None,
    };
    let sent = access.level == Level::Reusable
        && Limits::admits(session.limits().copied, len)
        && session.replies.queued() == 0
        && emit::copied(
            wire,
            lane,
            &mut session.replay,
            frame,
            &access.memory,
            0,
            len,
        );
    if sent {
        session.acks.number(true);
        session.count_access(route, len);
    }
    sent.then_some(route)
}

#[inline(always)]
fn access_mapped(session: &mut Session, access: &mut Operation) -> bool {
    let Some(mapping) = session.mappings.get(access.tag) else {
        return false;
    };
    let done = match access.kind {
        Kind::Put => mapping.put(access.mask, &access.memory),
        _ => mapping.get(access.mask, &mut access.memory),
    };
    if access.kind == Kind::Put && access.level > Level::Reusable {
        Mapping::settle();
    }
    if done {
        session.count_access(Route::Mapped, 0);
    }
    done
}

#[inline(always)]
pub(super) fn routes_of(cx: &Context, lane: LaneId, id: OpId) -> Routes {
    let request = Request {
        operation: cx.ops[id].request(),
        transport: lane.transport,
        credit: 0,
        is_streaming: false,
    };
    Routes::of(request, cx.sessions[cx.ops[id].session()].limits())
}

/// The general path. False if the operation must wait, and nothing of it has left.
pub fn start_access(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let (op, session) = (&cx.ops[id], cx.ops[id].session());
    let (len, notifies) = (op.len(), op.request().needs_header_credit());
    let mut routes = routes_of(cx, lane, id);
    let mut route = routes.next();
    if route == Some(Route::Mapped) {
        if try_mapping(cx, wire, lane, id) {
            return true;
        }
        route = routes.next();
    } else if route == Some(Route::OneSided) {
        if cx.ops[id].kind() == Kind::Get && !cx.sessions[session].acks.has_room_for_request() {
            return false;
        } else if one_sided::start(cx, wire, lane, id) {
            return true;
        }
        route = routes.next();
    }
    let route = route.expect("every operation has a route");
    let started = match (route, cx.ops[id].kind()) {
        (Route::PutEager, _) | (_, Kind::Atomic) => write_eagerly(cx, wire, lane, id),
        _ => send_request(cx, wire, lane, id, route),
    };
    if started {
        let session = &mut cx.sessions[session];
        session.count_access(route, len);
        session.send_credit.spend(Credit {
            headers: notifies.into(),
            bytes: 0,
        });
    }
    started
}

/// If the region is not mapped yet, asks how to map it for next time.
fn try_mapping(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let session = &mut cx.sessions[cx.ops[id].session()];
    let access = cx.ops[id].request_mut();
    let key = access.tag;
    if access_mapped(session, access) {
        cx.complete(id);
        return true;
    }
    if !session.mappings.has_asked(key)
        && emit::header(wire, lane, &mut session.replay, Frame::MapRequest { key })
    {
        session.mappings.note_asked(key);
        cx.note_moved();
    }
    false
}

/// A put or atomic that is one frame, and needs no reply but the count.
fn write_eagerly(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let op = &mut cx.ops[id];
    let request = op.request();
    let (place, ack) = (place_of(request), request.level > Level::Reusable);
    let frame = match request.kind {
        Kind::Put => Frame::Put {
            place,
            data: request.side_data(),
            ack,
        },
        _ => Frame::Atomic {
            place,
            arithmetic: request.arithmetic,
            fetch: None,
            ack,
        },
    };
    let replay = &mut cx.sessions[op.session()].replay;
    if !emit::copied(wire, lane, replay, frame, &request.memory, 0, op.len()) {
        return false;
    }
    let acks = &mut cx.sessions[op.session()].acks;
    acks.number(true);
    if ack {
        acks.await_ack(id);
        op.enter(State::Unacknowledged);
    } else {
        cx.complete(id);
    }
    true
}

/// A get, a fetching atomic or a large put, for which the target keeps state.
pub(super) fn send_request(
    cx: &mut Context,
    wire: &mut impl Wire,
    lane: LaneId,
    id: OpId,
    route: Route,
) -> bool {
    let session = cx.ops[id].session();
    if !cx.sessions[session].acks.has_room_for_request() {
        return false;
    }
    if cx.ops[id].holder().is_none() {
        cx.copy_if_injected(id);
    }
    let (state, op) = (&mut cx.sessions[session], &mut cx.ops[id]);
    let (request, len) = (op.request(), op.len());
    let (place, arithmetic) = (place_of(request), request.arithmetic);
    let direct = matches!(route, Route::PutDirect | Route::GetDirect);
    let access = Access {
        place,
        id: id.0,
        len: len as u64,
        direct,
    };
    let (frame, payload) = match request.kind {
        Kind::Put => (
            Frame::PutRts {
                access,
                data: request.side_data(),
            },
            0,
        ),
        Kind::Get => (Frame::Get(access), 0),
        _ => (
            Frame::Atomic {
                place,
                arithmetic,
                fetch: Some(id.0),
                ack: false,
            },
            len,
        ),
    };
    if !emit::copied(
        wire,
        lane,
        &mut state.replay,
        frame,
        &request.memory,
        0,
        payload,
    ) {
        return false;
    }
    // It may have been tried as a one-sided access.
    op.leave_transfer();
    if direct {
        op.await_rkey();
    }
    if op.kind() == Kind::Put {
        state.acks.open_large_put(id);
        op.originate(id, State::Waiting);
        return true;
    }
    if op.kind() == Kind::FetchAtomic {
        state.acks.number(true);
        op.shorten(arithmetic.0.target_len(arithmetic.1, len).unwrap_or(0));
    }
    state.acks.open_read();
    op.originate(id, State::Receiving);
    if len > state.limits().copied {
        rendezvous::expect_payload(cx, session, id);
    }
    true
}
