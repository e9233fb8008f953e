//! Spreading large transfers over several paths.
//!
//! A *rail* is one more TCP stream to a peer, on another of its addresses. It is the link of a hidden
//! session, so it is kept, confirmed and reconnected as any link is. It carries only data frames, which
//! say where their bytes belong. All that has an order stays on the session's own link, the *trunk*.

use std::iter;

use super::context::Context;
use super::emit;
use super::frame::{Frame, Transfer};
use super::lane::Lane;
use super::link::{Charter, Replay};
use super::operations::Op;
use super::session::{Session, SessionId};
use crate::wire::{Gauge, LaneId, Limits, Wire};
use crate::{OpId, Transport};

/// An address has room for eight paths.
pub const MOST_RAILS: usize = 7;
/// How much a path is measured with, unless the lane's chunks are shorter.
const PROBE: usize = 1 << 20;
/// The fastest path takes this part of that at a time, and the others as much as they move meanwhile.
const STRIPES_PER_PROBE: usize = 4;

/// A session's trunk, and then its rails.
pub fn paths(cx: &Context, id: SessionId) -> impl Iterator<Item = SessionId> {
    iter::once(id).chain(cx.sessions[id].link.rails.iter().copied())
}

/// Gives a link a rail, which has no lane yet.
pub fn add(cx: &mut Context, trunk: SessionId, number: u16) -> SessionId {
    let id = cx.sessions.add_hidden();
    let link = &mut cx.sessions[trunk].link;
    link.rails.push(id);
    (link.last_rail, link.has_paths) = (number, true);
    let charter = Charter {
        id: link.charter.id_of_rail(number),
        witness: None,
        ..link.charter.clone()
    };
    let rail = &mut cx.sessions[id];
    rail.move_to(LaneId::new(0, Transport::Tcp), Limits::default());
    rail.interrupt();
    rail.replay = Replay::new(cx.setup.replay_bytes);
    (rail.link.charter, rail.link.trunk) = (charter, Some(trunk));
    (rail.link.parked, rail.link.has_paths) = (Some(Lane::new(id)), true);
    id
}

/// Whether an operation's data frames are timed, and may take any path.
pub fn is_striped(session: &Session, op: &Op) -> bool {
    let limits = session.limits();
    session.link.last_rail > 0
        && op.takes_any_order()
        && limits.attaches
        && op.len() > limits.attached.max(limits.copied)
        && !op.request().memory.is_packed()
}

pub fn rate_of(session: &Session) -> Option<f64> {
    session.flowing_lane().and(session.link.gauge.rate())
}

/// The path that will soonest be free, and what part of the fastest one's rate it has.
fn choose(cx: &Context, trunk: SessionId) -> (SessionId, f64) {
    let flowing = || paths(cx, trunk).filter(|&id| cx.sessions[id].flowing_lane().is_some());
    let soonest = Gauge::soonest(|| flowing().map(|id| (id, &cx.sessions[id].link.gauge)));
    // The trunk is measured by its first transfers.
    let soonest = rate_of(&cx.sessions[trunk]).and(soonest);
    soonest.unwrap_or((trunk, 1.0))
}

/// Emits an operation's next stripe, and returns its length.
pub fn emit_stripe(cx: &mut Context, wire: &mut impl Wire, id: OpId) -> Option<usize> {
    let trunk = cx.ops[id].session();
    let (path, share) = choose(cx, trunk);
    let (op, session) = (&mut cx.ops[id], &mut cx.sessions[path]);
    let stripe = (session
        .limits()
        .chunk
        .min(PROBE)
        .div_ceil(STRIPES_PER_PROBE) as f64
        * share)
        .ceil() as usize;
    let (offset, from) = (op.cursor(), session.replay.kept().end);
    let frame = Frame::Data {
        transfer: op.transfer().expect("it has joined one"),
        offset: offset as u64,
        is_stripe: true,
    };
    let (lane, part) = (
        session.flowing_lane()?,
        (offset, stripe.min(op.len() - offset)),
    );
    let len = match path == trunk {
        true => emit::attached(wire, lane, &mut session.replay, frame, (id, op), part)?,
        false => emit::on_rail(wire, lane, &mut session.replay, frame, (id, op), part)?,
    };
    let to = session.replay.kept().end;
    session.link.gauge.note_sent(from, to, wire.now());
    // The peer confirms each stripe unasked.
    (session.link.asked, session.link.owed) = (to, to);
    if path != trunk {
        cx.sessions[trunk].counts.rail_bytes += len as u64;
    }
    Some(len)
}

/// Reads a path's receipts, and sends it a probe if it has no rate. Returns whether more of that waits.
pub fn measure(cx: &mut Context, wire: &mut impl Wire, id: SessionId, lane: LaneId) -> bool {
    let session = &mut cx.sessions[id];
    let (limits, has_rivals) = (
        *session.limits(),
        session.link.trunk.is_some() || !session.link.rails.is_empty(),
    );
    if !has_rivals || !limits.attaches || session.has_said_goodbye() {
        return false;
    }
    let (now, is_free) = (wire.now(), !session.transfers.is_streaming());
    let (gauge, replay) = (&mut session.link.gauge, &mut session.replay);
    gauge.note_receipt(replay.kept().start, now, limits.chunk.min(PROBE));
    if gauge.rate().is_some() || !is_free {
        gauge.probe = 0;
    } else if gauge.probe == 0 && gauge.backlog() == 0 {
        gauge.probe = limits.chunk.min(PROBE);
    }
    // No transfer has this id, so the peer skips the bytes.
    let frame = Frame::Data {
        transfer: Transfer {
            id: OpId::OVER.0,
            to_origin: true,
        },
        offset: 0,
        is_stripe: true,
    };
    let (before, mut from) = (gauge.probe, replay.kept().end);
    while let len @ 1.. = gauge.probe.min(limits.frame)
        && emit::zeros(wire, lane, replay, frame, len)
    {
        gauge.probe -= len;
        gauge.note_sent(std::mem::replace(&mut from, replay.kept().end), from, now);
    }
    let left = gauge.probe;
    if left < before {
        cx.note_moved();
    }
    left > 0
}
