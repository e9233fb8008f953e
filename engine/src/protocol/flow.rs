//! Answering peers that have run out of credit.
//!
//! A sender with no credit waits, so a slow receiver slows it and neither grows. But the receiver may
//! be waiting for something that lies behind that backlog. So the sender asks for credit.
//!
//! An *elastic* receiver that keeps polling without taking a message then raises its cap, as programs
//! written for MPI expect. A *strict* one keeps to its cap, and says so, and sends then fail instead of
//! waiting for ever.

use std::time::{Duration, Instant};

use super::context::Context;
use super::frame::Frame;
use super::inspect::note;
use super::route;
use super::session::{Request, SessionId};
use crate::{Peer, Transport};

/// How long a receiver polls in vain before it raises a cap, if it may be waiting for that peer.
const SHORT_PATIENCE: Duration = Duration::from_millis(1);
/// Otherwise. It may wait for a third peer that waits for the starved one, which it cannot know.
const LONG_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct FlowControl {
    /// The peers that may have asked for credit.
    starving: Vec<SessionId>,
    /// The source that the last probe to miss asked for.
    last_miss: Option<Option<Peer>>,
}

impl FlowControl {
    /// Whether [`FlowControl::relieve`] has a peer to consider.
    #[inline(always)]
    pub fn has_starving(&self) -> bool {
        !self.starving.is_empty()
    }

    pub fn note_miss(&mut self, from: Option<Peer>) {
        self.last_miss = Some(from);
    }

    pub fn on_request(&mut self, cx: &mut Context, id: SessionId) {
        let session = &mut cx.sessions[id];
        let starvation = session.receive_credit.note_request();
        if cx.setup.policy.elastic {
            if !self.starving.contains(&id) {
                self.starving.push(id);
            }
            if cx.is_closing() {
                self.extend(cx, id);
            }
        } else {
            let is_repeated = std::mem::replace(&mut starvation.repeated, true);
            // A large put that is being served may hold credit, and frees it unaided.
            let is_stuck = !session.receive_credit.has_room(0) && session.transfers.serving() == 0;
            if is_repeated && is_stuck && self.may_wait_for(cx, id) {
                note!(cx, Full(cx.sessions[id].handle()));
                cx.sessions.reply(id, Frame::NoCredit);
            }
            self.last_miss = None;
        }
        cx.sessions.ack_soon(id);
    }

    /// Raises the caps of the starved peers that this side may be waiting for. Call it after each
    /// poll that the endpoint's user makes, and after no other.
    pub fn relieve(&mut self, cx: &mut Context, now: Instant) {
        let mut starving = std::mem::take(&mut self.starving);
        starving.retain(|&id| {
            let Some(starvation) = cx.sessions[id].receive_credit.starvation() else {
                return false;
            };
            let (since, considered) = starvation.seen.get_or_insert((now, now));
            if now >= *considered + SHORT_PATIENCE {
                *considered = now;
                if now >= *since + LONG_PATIENCE || self.may_wait_for(cx, id) {
                    self.extend(cx, id);
                }
            }
            true
        });
        self.starving = starving;
    }

    /// The endpoint is closing, and its peers may need credit in order to finish.
    pub fn relieve_all(&mut self, cx: &mut Context) {
        for id in std::mem::take(&mut self.starving) {
            self.extend(cx, id);
        }
    }

    fn may_wait_for(&self, cx: &Context, id: SessionId) -> bool {
        let credit = &cx.sessions[id].send_credit;
        credit.is_elastic() && credit.request() == Request::Sent
            || cx.ops.any_waits_for(id)
            || (self.last_miss).is_some_and(|from| from.is_none_or(|peer| peer.index == id))
    }

    fn extend(&mut self, cx: &mut Context, id: SessionId) {
        (cx.sessions[id].receive_credit).extend(2 * route::longest_unmatched(Transport::Tcp));
        cx.sessions.ack_soon(id);
        self.last_miss = None;
    }
}
