//! What waits for the target to apply writes: acknowledged operations, flushes and fences.

use crate::protocol::context::Context;
use crate::protocol::emit;
use crate::protocol::frame::{Frame, Outcome, Violation};
use crate::protocol::operations::{Op, State};
use crate::protocol::session::{Session, SessionId};
use crate::wire::{LaneId, Wire};
use crate::{Error, Kind, Level, OpId};

/// Makes sure that every write so far is visible, or that its `Ack` will come.
fn request_ack(cx: &mut Context, wire: &mut impl Wire, session: SessionId, lane: LaneId) -> bool {
    cx.sessions[session].mappings.settle();
    let Session { acks, replay, .. } = &mut cx.sessions[session];
    if acks.needs_request() {
        if !emit::header(wire, lane, replay, Frame::AckRequest) {
            return false;
        }
        acks.note_requested();
        cx.note_moved();
    }
    true
}

pub fn start_flush(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let session = cx.ops[id].session();
    let started = request_ack(cx, wire, session, lane);
    if started {
        let acks = &mut cx.sessions[session].acks;
        cx.ops[id].enter(State::Unacknowledged);
        cx.ops[id].set_error(acks.take_unreported());
        acks.add_flush(id);
        cx.sessions[session].mappings.flights.add_flush(id);
        end_flushes(cx, session);
    }
    started
}

/// A fence stays at the head of the backlog until everything before it is done.
pub fn start_fence(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId) -> bool {
    let session = cx.ops[id].session();
    request_ack(cx, wire, session, lane);
    let is_open_send =
        |op: &Op| op.kind() == Kind::Send && op.session() == session && op.state() != State::Queued;
    let has_passed = cx.sessions[session].acks.is_idle()
        && cx.sessions[session].mappings.flights.is_empty()
        && !(cx.ops[id].request().level == Level::Applied
            && cx.ops.all_pending().any(|(_, op)| is_open_send(op)));
    if has_passed {
        cx.complete(id);
    }
    has_passed
}

pub fn end_flushes(cx: &mut Context, session: SessionId) {
    while let Some(id) = cx.sessions[session].acks.pop_settled_flush() {
        if !cx.sessions[session].mappings.flights.keeps_flush(id) {
            end_flush(cx, id);
        }
    }
}

pub(super) fn end_flush(cx: &mut Context, id: OpId) {
    if cx.ops.is(id, State::Unacknowledged) {
        cx.note_moved();
        cx.complete(id);
    }
}

/// The peer has applied `count` numbered frames.
pub fn on_ack(cx: &mut Context, session: SessionId, count: u64) -> Result<(), Violation> {
    let state = &mut cx.sessions[session];
    state.counts.acks_received += u64::from(state.acks.acknowledge(count)?);
    while let Some(id) = cx.sessions[session].acks.pop_acknowledged() {
        if cx.ops.is(id, State::Unacknowledged) {
            cx.ops[id].note_delivered();
            cx.finish(id, Ok(()), None);
        }
    }
    end_flushes(cx, session);
    Ok(())
}

pub fn on_nack(cx: &mut Context, session: SessionId, number: u64, outcome: Outcome) {
    let Err(error) = outcome.result() else { return };
    let waiter = cx.sessions[session].acks.waiter(number);
    if let Some(id) = waiter.filter(|&id| cx.ops.is(id, State::Unacknowledged)) {
        cx.ops[id].set_error(Some(error));
    }
    report(cx, session, number, None, error);
}

/// The target has ended a transfer, which may be a large put.
pub fn on_fin(cx: &mut Context, session: SessionId, id: OpId, outcome: Outcome) {
    let Some(number) = cx.sessions[session].acks.close_large_put(id) else {
        return;
    };
    // A flush may have begun between a one-sided put and the request that replaced it.
    let flushes = cx.sessions[session].mappings.flights.end_put(id);
    let flush = (flushes.into_iter()).find(|&it| cx.ops.is(it, State::Unacknowledged));
    // A withdrawal is the echo of a cancel on this side, which its own completion reports.
    if let Some(error) = outcome.result().err().filter(|&it| it != Error::Withdrawn) {
        match flush {
            Some(flush) => cx.ops[flush].note_error(error),
            None => report(cx, session, number, None, error),
        }
    }
    // Serving the session ends the flushes, after the put's own completion.
    cx.sessions.mark_dirty(session);
}

/// A refusal that a stopped flush would have reported goes to the next one.
pub fn pass_on_refusal(cx: &mut Context, flush: OpId) {
    if let Some(refusal) = cx.ops[flush].error() {
        cx.ops[flush].set_error(None);
        report(cx, cx.ops[flush].session(), 0, Some(flush), refusal);
    }
}

/// Gives the error of write `number` to the first flush that covers it, present or future. With
/// `after`, only the flushes after that one count.
fn report(cx: &mut Context, session: SessionId, number: u64, after: Option<OpId>, error: Error) {
    let acks = &mut cx.sessions[session].acks;
    let flushes = acks.flushes_covering(number);
    let mut later = flushes.skip_while(|&it| after.is_some_and(|after| after != it));
    let next = later.find(|&it| Some(it) != after && cx.ops.is(it, State::Unacknowledged));
    drop(later);
    match next {
        Some(flush) => cx.ops[flush].note_error(error),
        None => acks.note_unreported(Some(error)),
    }
}
