//! Transfers: moving the bulk of a large message, put or get.
//!
//! Either one side gives the other an rkey, and that one moves the bytes by CMA or RDMA; or the sink
//! sends a CTS, and the source streams data frames. The second always works, so it is also the
//! fall-back for the first. Each side sends at most one FIN, and answers one that reports failure
//! with its own.

use super::context::Context;
use super::frame::{Frame, Outcome, Transfer, Violation};
use super::link::STALE_RKEY;
use super::operations::State;
use super::session::{Inbound, SessionId};
use super::{emit, rails};
use crate::operation::flag;
use crate::wire::{Direction, Import, LaneId, Progress, Rkey, Wire};
use crate::{Error, Fate, Kind, Level, OpId, Route};

/// The most data frames that one session gets in a turn.
const CHUNKS_PER_TURN: usize = 32;
/// A stream gives way to the next after this many bytes, so that a small reply never waits long.
const QUANTUM: usize = 1 << 20;
/// With so many streams behind it, one that has left can wait for the receipt that comes unasked.
const DEEP_QUEUE: usize = 8;

/// Makes an operation this side's part in a transfer that the peer began.
pub fn respond(cx: &mut Context, id: OpId, transfer: u64, state: State, confirms: bool) {
    let op = &mut cx.ops[id];
    op.respond(transfer, state, confirms);
    (cx.sessions[op.session()].transfers).open(transfer, Inbound::Op(id), op.is_request());
}

pub fn export(
    cx: &mut Context,
    wire: &mut impl Wire,
    lane: LaneId,
    id: OpId,
    direction: Direction,
) -> Option<Rkey> {
    let rkey = wire.export(lane, id, &cx.ops[id].request().memory, direction)?;
    cx.ops[id].export_to(lane);
    Some(rkey)
}

/// Has an operation move its bytes directly, once its session's window has room.
pub fn import(cx: &mut Context, id: OpId, rkey: Rkey) {
    let session = cx.ops[id].session();
    cx.ops[id].begin_import();
    cx.sessions[session].transfers.queue_import(id, rkey);
    cx.sessions.mark_dirty(session);
}

/// Makes an operation the sink of data frames, and asks for what follows its first `from` bytes.
pub fn send_cts(cx: &mut Context, id: OpId, from: usize) {
    let op = &mut cx.ops[id];
    op.enter(State::Receiving);
    let transfer = op.transfer().expect("it has joined one");
    let (session, from, len) = (op.session(), from as u64, op.len() as u64);
    let any_order = !op.request().memory.is_packed();
    expect_payload(cx, session, id);
    cx.sessions.reply(
        session,
        Frame::Cts {
            transfer,
            from,
            len,
            any_order,
        },
    );
}

pub fn expect_payload(cx: &mut Context, session: SessionId, sink: OpId) {
    cx.sessions[session].transfers.note_sink(sink);
    if let Some(lane) = cx.reader_mut(session) {
        lane.expect_payload(true);
    }
}

/// Makes an operation the source of data frames.
pub fn stream(cx: &mut Context, id: OpId) {
    let session = cx.ops[id].session();
    cx.ops[id].enter(State::Sending);
    let state = &mut cx.sessions[session];
    if !state.transfers.is_streaming() {
        (state.transfers.sharing).begin(state.counts.routes[Route::EagerCopy]);
    }
    state.transfers.queue_stream(id);
    cx.sessions.mark_dirty(session);
}

/// The operation that a frame from this peer is about, unless it has ended.
fn party_to(cx: &Context, session: SessionId, transfer: Transfer) -> Option<OpId> {
    if !transfer.to_origin {
        return match cx.sessions[session].transfers.inbound(transfer.id)? {
            Inbound::Op(id) => Some(id),
            Inbound::Unexpected(_) => None,
        };
    }
    let op = cx.ops.pending(OpId(transfer.id))?;
    (!op.transfer()?.to_origin && op.session() == session).then_some(OpId(transfer.id))
}

/// The peer has chosen data frames. That is a fall-back if this side had asked for an rkey.
fn note_streaming(cx: &mut Context, id: OpId) {
    let op = &mut cx.ops[id];
    cx.sessions[op.session()].counts.direct_fallbacks += u64::from(op.forgo_rkey());
}

pub fn on_cts(
    cx: &mut Context,
    session: SessionId,
    transfer: Transfer,
    (from, len): (u64, u64),
    any_order: bool,
) -> Result<(), Violation> {
    let Some(id) = party_to(cx, session, transfer) else {
        return Ok(());
    };
    let deferred = cx.sessions[session].transfers.deferred.take(id);
    let (op, from) = (&mut cx.ops[id], from.max(len.min(deferred as u64)));
    let has_all = from == len && len > 0;
    match op.state() {
        State::Waiting => {}
        // The cancel came too late, and the peer will have nothing more to say.
        State::Withdrawing if has_all && op.request().level == Level::Reusable => {
            op.set_error(None)
        }
        _ => return Ok(()),
    }
    let is_gone = op.request().has(flag::INJECT) && op.request().memory.is_raw();
    let had_no_fragment = from > 0 && op.kind() != Kind::Send;
    if from > len || len > op.len() as u64 || op.cursor() > 0 || is_gone || had_no_fragment {
        return Err(Violation("a request for bytes that were not offered"));
    }
    op.shorten(len as usize);
    op.advance(from as usize);
    if any_order {
        op.allow_any_order();
    }
    note_streaming(cx, id);
    if has_all {
        all_sent(cx, id)
    } else {
        stream(cx, id)
    }
    Ok(())
}

pub fn on_rkey(cx: &mut Context, session: SessionId, id: u64, rkey: Rkey) {
    let transfer = Transfer {
        id,
        to_origin: true,
    };
    if let Some(id) = party_to(cx, session, transfer)
        && matches!(cx.ops[id].state(), State::Waiting | State::Receiving)
        && cx.ops[id].forgo_rkey()
    {
        let is_good = cx.sessions[session].link.trusts_rkeys();
        import(cx, id, if is_good { rkey } else { STALE_RKEY });
    }
}

/// Returns the operation that takes the frame's payload.
pub fn on_data(
    cx: &mut Context,
    session: SessionId,
    transfer: Transfer,
    (offset, len): (u64, usize),
    is_stripe: bool,
) -> Result<Option<OpId>, Violation> {
    let sink = party_to(cx, session, transfer).filter(|&id| cx.ops.is(id, State::Receiving));
    let Some(id) = sink else {
        let inbound = cx.sessions[session].transfers.inbound(transfer.id);
        if !transfer.to_origin && matches!(inbound, Some(Inbound::Unexpected(_))) {
            (cx.sessions).reply(session, Frame::Dropped { id: transfer.id });
        }
        return Ok(None);
    };
    let op = &mut cx.ops[id];
    // A trunk that has moved to verbs sends no stripes, and may pass those that a rail still has.
    let has_rails = cx.sessions[session].link.last_rail > 0;
    if (is_stripe || has_rails) && !op.request().memory.is_packed() {
        op.allow_any_order();
    }
    let is_in_place = offset == op.cursor() as u64 || op.takes_any_order();
    // A deferred first fragment may have left before its sender knew that the receive is too small.
    let end = if offset == 0 {
        op.whole_len()
    } else {
        op.len()
    };
    if !is_in_place || offset.saturating_add(len as u64) > end as u64 {
        return Err(Violation("data out of order or past the end"));
    }
    note_streaming(cx, id);
    Ok(sink)
}

/// `len` more bytes of a payload have come. They are in place already if `bytes` is empty.
pub fn on_payload(cx: &mut Context, id: OpId, offset: usize, len: usize, bytes: &[u8]) {
    if !cx.ops.is(id, State::Receiving) {
        return;
    }
    let op = &mut cx.ops[id];
    if !bytes.is_empty() {
        op.fill(offset, bytes);
    }
    cx.sessions[op.session()].transfers.note_data();
    // A receive that is too small ends first, and the rest is skipped.
    if op.advance(len.min(op.len() - op.cursor())) {
        // A peer that streams has stopped using any rkey.
        op.note_returned();
        let (session, fin) = (op.session(), op.confirms().then_some(Outcome::Done));
        // The FIN would free nothing without the receipt.
        if fin.is_some() && (cx.sessions[session].lane()).is_some_and(LaneId::can_lose_bytes) {
            cx.sessions.ack_soon(session);
        }
        cx.finish(id, Ok(()), fin);
    }
}

/// About how many bytes are still to come, for this sink and for the latest of its session.
pub fn awaited(cx: &Context, sink: OpId) -> usize {
    let others = cx.sessions[cx.ops[sink].session()].transfers.latest_sinks();
    let sinks = others.filter(|&id| id != sink).chain([sink]);
    (sinks.filter(|&id| cx.ops.is(id, State::Receiving)))
        .map(|id| cx.ops[id].len() - cx.ops[id].cursor())
        .sum()
}

pub fn on_fin(
    cx: &mut Context,
    session: SessionId,
    transfer: Transfer,
    outcome: Outcome,
) -> Result<(), Violation> {
    let Some(id) = party_to(cx, session, transfer) else {
        return Ok(());
    };
    let op = &mut cx.ops[id];
    op.note_returned();
    let is_written_directly = op.kind() == Kind::RemotePut && op.has_exported();
    match (op.state(), outcome.result()) {
        (State::Releasing, _) => cx.park(),
        (State::Withdrawing, result) => {
            op.set_error(match outcome {
                Outcome::Unmatched => op.error().map(|it| it.with_fate(Fate::NeverStarted)),
                _ => result.err().and(op.error()),
            });
            cx.finish(id, Ok(()), None);
        }
        // In these three the peer has already let go, so it needs no answer.
        (State::Waiting, Ok(())) => {
            op.note_delivered();
            cx.finish(id, Ok(()), None)
        }
        (State::Waiting, result @ Err(Error::Matched)) => cx.finish(id, result, None),
        (State::Waiting, _) if outcome == Outcome::Unmatched => {
            cx.finish(id, Err(Error::Cancelled(Fate::NeverStarted)), None)
        }
        (State::Receiving, Ok(())) if is_written_directly => {
            cx.finish(id, Ok(()), Some(Outcome::Done))
        }
        (_, Ok(())) => return Err(Violation("success for a transfer that is unfinished")),
        (_, Err(error)) => cx.finish(id, Err(error), Some(Outcome::Withdrawn)),
    }
    Ok(())
}

/// Emits a turn's worth of data frames.
pub fn send_data(cx: &mut Context, wire: &mut impl Wire, session: SessionId, lane: LaneId) {
    let state = &mut cx.sessions[session];
    if !state.transfers.is_busy() {
        return;
    }
    let mut step = (state.transfers.sharing).step(state.counts.routes[Route::EagerCopy]);
    for _ in 0..CHUNKS_PER_TURN {
        // Ended ones use none of the turn, or a peer could add them faster than they go.
        let is_sending = |id| cx.ops.is(id, State::Sending);
        let Some(id) = cx.sessions[session].transfers.stream(is_sending) else {
            return send_deferred(cx, wire, session, lane, step);
        };
        let (offset, mut limits) = (cx.ops[id].cursor(), *cx.sessions[session].limits());
        if limits.attaches {
            wire.adapt(lane, cx.ops[id].len() - offset, &mut limits);
        }
        let transfer = cx.ops[id].transfer().expect("it has joined one");
        let frame = Frame::Data {
            transfer,
            offset: offset as u64,
            is_stripe: false,
        };
        let len = match rails::is_striped(&cx.sessions[session], &cx.ops[id]) {
            true => rails::emit_stripe(cx, wire, id),
            false => emit_fragment(cx, wire, lane, id, frame, limits.chunk.min(step)),
        };
        let Some(len) = len else { return };
        cx.note_moved();
        let is_over = cx.ops[id].advance(len);
        if is_over || (offset + len) / QUANTUM != offset / QUANTUM {
            cx.sessions[session].transfers.rotate_streams(is_over);
        }
        if is_over {
            all_sent(cx, id);
        }
        cx.sessions[session].transfers.sharing.note_streamed(len);
        step = step.saturating_sub(len);
        if step == 0 {
            return;
        }
    }
}

/// Fills a lane that no stream needs, with fragments of up to `step` bytes.
fn send_deferred(
    cx: &mut Context,
    wire: &mut impl Wire,
    session: SessionId,
    lane: LaneId,
    step: usize,
) {
    while let deferred = &mut cx.sessions[session].transfers.deferred
        && let Some((id, most)) = deferred.next(|id| cx.ops.is(id, State::Waiting))
    {
        let frame = Frame::Data {
            transfer: cx.ops[id].transfer().expect("it has joined one"),
            offset: 0,
            is_stripe: false,
        };
        let Some(len) = emit_fragment(cx, wire, lane, id, frame, most.min(step)) else {
            return;
        };
        cx.note_moved();
        let transfers = &mut cx.sessions[session].transfers;
        transfers.deferred.note_sent(len);
        transfers.sharing.note_streamed(len);
        // One receipt covers them all, and each costs the receiver a send.
        if len == cx.ops[id].len() && !transfers.deferred.has_unsent() {
            note_last_bytes(cx, id);
        }
    }
}

/// Emits `frame` with up to `most` of an operation's next bytes, and returns how many.
pub fn emit_fragment(
    cx: &mut Context,
    wire: &mut impl Wire,
    lane: LaneId,
    id: OpId,
    frame: Frame,
    most: usize,
) -> Option<usize> {
    let op = &mut cx.ops[id];
    let (offset, session) = (op.cursor(), &mut cx.sessions[op.session()]);
    let (limits, replay) = (*session.limits(), &mut session.replay);
    let (memory, most) = (&op.request().memory, most.min(op.len() - offset));
    if limits.attaches && op.len() > limits.copied && !memory.is_packed() {
        emit::attached(wire, lane, replay, frame, (id, op), (offset, most))
    } else if let Frame::Rts(_) = frame {
        emit::pipelined(wire, lane, replay, frame, memory, most).then_some(most)
    } else {
        let len = most.min(limits.frame);
        emit::copied(wire, lane, replay, frame, memory, offset, len).then_some(len)
    }
}

/// Sends the request for a receipt with an operation's last bytes. Its answer also frees the pages of a
/// zero-copy send, for which the peer's kernel would otherwise put off its acknowledgement for 40 ms.
fn note_last_bytes(cx: &mut Context, id: OpId) {
    if cx.ops[id].has_lent() && cx.sessions[cx.ops[id].session()].transfers.streams() < DEEP_QUEUE {
        cx.ask_for_receipt(id);
    }
}

fn all_sent(cx: &mut Context, id: OpId) {
    note_last_bytes(cx, id);
    let op = &mut cx.ops[id];
    if op.request().level > Level::Reusable {
        op.enter(State::Waiting);
    } else {
        // The peer asked for data frames, so it has stopped using any rkey.
        op.note_returned();
        cx.finish(id, Ok(()), None);
    }
}

/// Keeps a window of direct transfers going.
pub fn advance_imports(cx: &mut Context, wire: &mut impl Wire, session: SessionId, lane: LaneId) {
    let window = cx.setup.transfer_window;
    while let Some((id, rkey)) = cx.sessions[session].transfers.next_import(window) {
        cx.note_moved();
        if cx.ops.is(id, State::Importing) {
            start_import(cx, wire, lane, id, rkey);
        }
    }
    let mut at = 0;
    while let Some(id) = cx.sessions[session].transfers.import_at(at) {
        match (cx.ops.is(id, State::Importing)).then(|| wire.advance_import(lane, id)) {
            Some(Progress::Pending) => at += 1,
            progress => {
                // A lane that is reset revokes its exports too. If the peer has withdrawn, its FIN says so.
                let progress = match progress {
                    Some(Progress::Revoked) if lane.can_lose_bytes() => Some(Progress::Failed),
                    other => other,
                };
                cx.sessions[session].transfers.end_import(at);
                progress.inspect(|&progress| import_ended(cx, wire, id, progress));
            }
        }
    }
}

fn start_import(cx: &mut Context, wire: &mut impl Wire, lane: LaneId, id: OpId, rkey: Rkey) {
    let op = &mut cx.ops[id];
    let (memory, len) = (&op.request().memory, op.len());
    let direction = match op.kind() {
        Kind::Put => Direction::Write,
        _ => Direction::Read,
    };
    if !memory.is_packed()
        && rkey != STALE_RKEY
        && wire.import(
            lane,
            Import {
                op: id,
                rkey,
                direction,
                memory,
                len,
            },
        )
    {
        op.hold(lane);
        cx.sessions[op.session()].transfers.begin_import(id);
    } else {
        import_ended(cx, wire, id, Progress::Failed);
    }
}

pub fn import_ended(cx: &mut Context, wire: &mut impl Wire, id: OpId, progress: Progress) {
    cx.note_moved();
    let is_closing = cx.is_closing();
    let op = &mut cx.ops[id];
    let (kind, session) = (op.kind(), &mut cx.sessions[op.session()]);
    session.counts.direct_transfers += u64::from(progress == Progress::Done);
    session.counts.direct_fallbacks += u64::from(progress == Progress::Failed);
    match progress {
        Progress::Pending => unreachable!("it has ended"),
        Progress::Done if kind == Kind::Put && op.request().level > Level::Reusable => {
            op.advance(op.len());
            op.enter(State::Waiting);
            op.owe_fin(Some(Outcome::Done));
            cx.send_fin(id);
        }
        Progress::Done => {
            session.transfers.note_data();
            cx.finish(id, Ok(()), Some(Outcome::Done));
            cx.try_release(wire, id);
        }
        Progress::Revoked => {
            let error = match kind {
                // A peer that has heard a goodbye takes its memory back as it closes the lane.
                _ if is_closing => Error::Closed,
                Kind::Put | Kind::Get => Error::RegionClosed,
                _ => Error::Withdrawn,
            };
            cx.finish(id, Err(error), Some(Outcome::Withdrawn));
        }
        Progress::Failed if kind == Kind::Put => stream(cx, id),
        Progress::Failed => send_cts(cx, id, 0),
    }
}
