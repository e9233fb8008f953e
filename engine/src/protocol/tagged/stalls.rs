//! Freeing a receive from any peer, when its sender stalls in mid-message and others wait.
//!
//! The stalled message is put back, and the receive takes another peer's. That must not break the
//! order of either peer, so it is done only if no other receive has meanwhile taken a message of
//! theirs that this one accepts.

use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::Tagged;
use super::messages::Body;
use crate::OpId;
use crate::protocol::context::Context;
use crate::protocol::frame::Envelope;
use crate::protocol::inspect::note;
use crate::protocol::matching::Pattern;
use crate::protocol::operations::{Op, Operations};
use crate::protocol::session::SessionId;
use crate::wire::Wire;

/// How long a sender may be silent in mid-message.
const PATIENCE: Duration = Duration::from_millis(100);
/// Only the newest are watched. Older ones have mostly been passed, and one is enough to serve.
const MOST_WATCHED: usize = 16;

/// The receives from any peer that wait for the bytes of their messages, oldest first. Each has the
/// peers of which another receive has since taken a message that it accepts. Some may have ended.
#[derive(Debug, Default)]
pub(super) struct Watchlist(Vec<(OpId, HashSet<SessionId>)>);

fn would_accept(receive: &Op, envelope: Envelope) -> bool {
    let request = receive.request();
    request.space() == envelope.space
        && Pattern::new(None, request.tag, request.mask).accepts(0, envelope.tag)
}

impl Watchlist {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, ops: &Operations, id: OpId) {
        if self.passed_by(id).is_none() {
            self.prune(ops);
            if self.0.len() == MOST_WATCHED {
                self.0.remove(0);
            }
            self.0.push((id, HashSet::default()));
        }
    }

    fn prune(&mut self, ops: &Operations) {
        self.0.retain(|it| ops.pending(it.0).is_some());
    }

    fn passed_by(&self, id: OpId) -> Option<&HashSet<SessionId>> {
        Some(&self.0.iter().find(|it| it.0 == id)?.1)
    }

    /// A message has been taken or claimed.
    #[inline(always)]
    pub fn note_taken(&mut self, ops: &Operations, source: SessionId, envelope: Envelope) {
        if !self.is_empty() {
            self.note_passed(ops, source, envelope);
        }
    }

    #[cold]
    fn note_passed(&mut self, ops: &Operations, source: SessionId, envelope: Envelope) {
        self.prune(ops);
        for (id, passed) in &mut self.0 {
            if ops[*id].is_matched() && would_accept(&ops[*id], envelope) {
                passed.insert(source);
            }
        }
    }
}

impl Tagged {
    /// A receive has matched, and must wait. Under MPI a match is final, since a probe can show it.
    pub(super) fn watch(&mut self, cx: &mut Context, id: OpId) {
        if cx.ops[id].took_any_source() && !cx.setup.policy.elastic {
            self.watchlist.add(&cx.ops, id);
            if self.messages.len() > 0 {
                cx.park();
            }
        }
    }

    /// There is a message that a receive may give way to.
    #[inline(always)]
    pub(super) fn note_rival(&self, cx: &mut Context) {
        if !self.watchlist.is_empty() {
            cx.park();
        }
    }

    /// Returns when to look again, if nothing else prompts that.
    pub fn give_way(&mut self, cx: &mut Context, wire: &mut impl Wire) -> Option<Instant> {
        self.watchlist.prune(&cx.ops);
        if self.watchlist.is_empty() || self.messages.len() == 0 {
            return None;
        }
        let (now, mut due) = (wire.now(), None);
        // A switch changes the list.
        let ids: [_; MOST_WATCHED] =
            std::array::from_fn(|at| self.watchlist.0.get(at).map(|it| it.0));
        for id in ids.into_iter().rev().flatten() {
            let is_free = |op: &&Op| op.is_matched() && op.holder().is_none();
            while let Some(source) = cx.ops.pending(id).filter(is_free).map(Op::session) {
                let stalls_at = cx.sessions[source].transfers.stalls_at(now + PATIENCE);
                if now < stalls_at {
                    due = due.into_iter().chain([stalls_at]).min();
                    break;
                }
                let Some(rival) = self.find_rival(cx, id, now) else {
                    break;
                };
                self.put_back(cx, id);
                note!(
                    cx,
                    GaveWay(
                        cx.ops[id].request().context,
                        self.messages[rival].envelope.tag
                    )
                );
                cx.ops[id].unmatch();
                self.deliver_unexpected(cx, id, rival);
                self.rematch(cx);
                cx.note_moved();
            }
        }
        due
    }

    /// The oldest message that the receive may take in place of its own, and that is not stalled.
    fn find_rival(&self, cx: &Context, id: OpId, now: Instant) -> Option<u32> {
        let op = &cx.ops[id];
        let passed = self
            .watchlist
            .passed_by(id)
            .filter(|it| !it.contains(&op.session()))?;
        let mut barred = HashSet::from_iter([op.session()]);
        self.messages
            .queue(op.request().space())
            .slots()
            .find(|&slot| {
                let message = &self.messages[slot];
                let is_ready = match message.body {
                    Body::Gap => false,
                    _ if !would_accept(op, message.envelope) => return false,
                    Body::Here(_) | Body::Lost(_) => true,
                    Body::Rendezvous { .. } | Body::Arriving { .. } => {
                        !cx.sessions[message.source].transfers.has_stalled(now)
                    }
                };
                !passed.contains(&message.source) && barred.insert(message.source) && is_ready
            })
    }
}
