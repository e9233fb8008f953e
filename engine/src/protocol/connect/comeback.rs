//! Taking a link back to an RDMA port that it has lost, by a move whose handshake chooses afresh.

use std::time::{Duration, Instant};

use super::Connector;
use super::reconnect::may_call;
use crate::Transport;
use crate::protocol::context::Context;
use crate::protocol::session::SessionId;
use crate::wire::{LaneId, Wire};

/// The time from one look to the next, which doubles.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];
/// A link stands still while ports are on trial, so it waits this many times as long before the next.
const THRIFT: u32 = 100;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// A link is about to get a new lane, perhaps by a move that this side `began` then.
pub(super) fn plan(cx: &mut Context, now: Instant, id: SessionId, began: Option<Instant>) {
    let was_on_verbs = (cx.sessions[id].lane()).is_some_and(|it| it.transport == Transport::Verbs);
    let link = &mut cx.sessions[id].link;
    let first = was_on_verbs.then_some((now, PAUSES[0]));
    let wait = began.map_or(Duration::ZERO, |at| LONGEST_WAIT.min((now - at) * THRIFT));
    link.comeback = (link.comeback.or(first)).map(|(_, pause)| (now + pause.max(wait), pause));
}

impl Connector {
    /// Only a link that carries something comes here.
    pub fn try_comeback(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        lane: LaneId,
    ) {
        let (link, now) = (&mut cx.sessions[id].link, wire.now());
        let Some((_, pause)) = link.comeback.filter(|it| it.0 <= now) else {
            return;
        };
        link.comeback = Some((now + pause, PAUSES[1].min(2 * pause)));
        if let Some(to) = link.charter.witness
            && link.charter.is_dialler
            && may_call(cx, id)
            && !cx.is_closing()
            && !cx.sessions[id].has_heard_goodbye()
            && wire.has_better_lane(lane)
        {
            self.move_link(cx, wire, id, to);
        }
    }
}
