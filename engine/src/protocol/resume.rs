//! Moving a [link](super::link) from one lane to the next.

use super::context::Context;
use super::frame::{Frame, Violation};
use super::link::Barren;
use super::operations::State;
use super::rendezvous;
use super::session::SessionId;
use crate::Transport;
use crate::wire::{Hold, LaneId, Progress, Wire};

/// How much is sent again in one turn.
const BYTES_PER_TURN: usize = 1 << 20;

/// Parts a link from its lane, which the caller must close. From then on its counts stand still.
pub fn suspend(cx: &mut Context, id: SessionId) -> Option<LaneId> {
    let session = &mut cx.sessions[id];
    let lane = session.live_lane().filter(|lane| lane.can_lose_bytes())?;
    session.interrupt();
    session.transfers.abandon_imports();
    let link = &mut session.link;
    link.parked = Some(cx.lanes.park(lane));
    (link.stale_messages, link.awaited_mark) = (u64::MAX, None);
    // A lane takes no memory before those that came before it have let go.
    if link.held.is_empty() {
        let held = (cx.ops.all_pending()).filter(|(_, op)| op.holder() == Some(lane));
        link.held = Vec::from_iter(held.filter(|it| it.1.session() == id).map(|it| it.0));
    }
    cx.sessions.mark_dirty(id);
    Some(lane)
}

/// Gives a suspended link a lane. The peer has the first `count` bytes of this side's stream.
pub fn resume(cx: &mut Context, wire: &mut impl Wire, id: SessionId, lane: LaneId, count: u64) {
    let session = &mut cx.sessions[id];
    let parked = session.link.parked.take().expect("it was suspended");
    // Each lane has at least a `NewLane` to carry each way.
    let [taken, given] = std::mem::replace(&mut session.link.began_at, [parked.received(), count]);
    session.link.barren = (taken == parked.received() || given == count)
        .then(|| Barren::after(session.link.barren, wire.now()));
    session.move_to(lane, wire.limits(lane));
    session.last_transport = Some(lane.transport);
    session.replay.rewind_to(count, &mut cx.replay_copies);
    session.link.gauge = Default::default();
    cx.lanes.unpark(lane, parked);
    cx.sessions.mark_dirty(id);
}

/// Tells the peer where the frames end that were made for earlier lanes, and waits to hear the same.
pub fn exchange_marks(cx: &mut Context, id: SessionId, mark: u64) {
    cx.sessions[id].link.awaited_mark = Some(mark);
    cx.sessions.reply(id, Frame::NewLane { mark });
}

pub fn on_new_lane(cx: &mut Context, id: SessionId, mark: u64) {
    let session = &mut cx.sessions[id];
    if session
        .link
        .awaited_mark
        .take_if(|it| *it == mark)
        .is_some()
    {
        session.link.stale_messages = session.sequence.arrived();
    }
}

pub fn on_receipt(cx: &mut Context, id: SessionId, count: u64) -> Result<(), Violation> {
    let session = &mut cx.sessions[id];
    session.replay.confirm(count, &mut cx.replay_copies)?;
    (session.replay).shrink(session.link.charter.receipt_interval as usize);
    if session.link.has_paths || session.link.pause.is_own() {
        cx.sessions.mark_dirty(id);
    }
    Ok(())
}

/// Takes memory back from an interrupted link's old lanes, and sends again on its new one. Returns
/// whether it has more of that to do.
#[cold]
pub fn catch_up(cx: &mut Context, wire: &mut impl Wire, id: SessionId) -> bool {
    reclaim(cx, wire, id);
    let session = &mut cx.sessions[id];
    let Some(lane) = session.live_lane() else {
        return !session.link.held.is_empty();
    };
    debug_assert_ne!(lane.transport, Transport::Shm);
    let (piece, mut sent) = (session.limits().frame, 0);
    while let len @ 1.. = session.replay.behind().min(piece)
        && sent < BYTES_PER_TURN
        && wire.emit(lane, len, |out, _| session.replay.resend(out, &cx.ops))
    {
        sent += len;
    }
    let is_behind = session.replay.behind() > 0 || !session.link.held.is_empty();
    session.link.is_interrupted = is_behind;
    if sent > 0 || !is_behind {
        cx.note_moved();
    }
    is_behind
}

/// A direct transfer that an old lane had begun starts again, as a stream.
fn reclaim(cx: &mut Context, wire: &mut impl Wire, session: SessionId) {
    let mut held = std::mem::take(&mut cx.sessions[session].link.held);
    held.retain(|&id| {
        let Some((op, lane)) = (cx.ops.pending(id)).and_then(|op| Some((op, op.holder()?))) else {
            return false;
        };
        if wire.release(lane, id, op.release()) != Hold::Nobody {
            return true;
        }
        cx.ops[id].note_let_go();
        cx.note_moved();
        // The target knows nothing of a one-sided access, which the next lane will send it.
        if cx.ops.is(id, State::Importing) && !cx.sessions[session].mappings.flights.give_up(id) {
            rendezvous::import_ended(cx, wire, id, Progress::Failed);
        }
        false
    });
    cx.sessions[session].link.held = held;
}
