//! Emptying a sound lane before its link moves to another.
//!
//! Bytes that a closed lane loses leave again only when their sender polls, and one whose sends have
//! completed may never do so. So both sides pause, and the one that moves waits until its peer has
//! taken all of its stream. The receipt that shows this comes behind all that the peer had sent.

use super::context::Context;
use super::emit;
use super::frame::Frame;
use super::session::SessionId;
use crate::wire::{LaneId, Wire};

/// Returns false if it had begun already.
pub fn begin(cx: &mut Context, id: SessionId) -> bool {
    let session = &mut cx.sessions[id];
    if session.link.pause.is_own() {
        return false;
    }
    session.link.pause.own = Some(0);
    session.close_express();
    cx.sessions.mark_dirty(id);
    true
}

/// Asks for a receipt for all that this side has emitted. Returns false if the lane has no room.
pub fn ask(cx: &mut Context, wire: &mut impl Wire, id: SessionId, lane: LaneId) -> bool {
    let session = &mut cx.sessions[id];
    if session.link.pause.own == Some(session.replay.kept().end) {
        return true;
    } else if !emit::header(wire, lane, &mut session.replay, Frame::Pause) {
        return false;
    }
    session.link.pause.own = Some(session.replay.kept().end);
    cx.note_moved();
    true
}

/// Whether the lane can be closed with no loss.
pub fn is_done(cx: &Context, id: SessionId) -> bool {
    let session = &cx.sessions[id];
    let kept = session.replay.kept();
    session.link.pause.own == Some(kept.end) && kept.is_empty() && session.replies.is_empty()
}

/// The move has been made or given up.
pub fn end(cx: &mut Context, id: SessionId) {
    if cx.sessions[id].link.pause.own.take().is_some() {
        cx.sessions.reply(id, Frame::Proceed);
    }
}

pub fn on_pause(cx: &mut Context, id: SessionId) {
    let session = &mut cx.sessions[id];
    session.link.pause.is_peers = true;
    session.close_express();
    cx.sessions.ack_soon(id);
}

pub fn on_proceed(cx: &mut Context, id: SessionId) {
    cx.sessions[id].link.pause.is_peers = false;
    cx.sessions.mark_dirty(id);
}
