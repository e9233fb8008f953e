//! Freeing a receive from any peer, when its sender stalls in mid-message and others wait.
//!
//! The stalled message is put back, and the receive takes another peer's. That must not break the
//! order of either peer, so it is done only if no other receive has meanwhile taken a message of
//! theirs that this one accepts.

use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::Core;
use super::arrivals::Body;
use super::frame::Envelope;
use super::inspect::note;
use super::matching::Pattern;
use super::ops::{Op, State, mark};
use crate::OpId;
use crate::operation::flag;
use crate::wire::Wire;

/// How long a sender may be silent in mid-message.
const PATIENCE: Duration = Duration::from_millis(100);
/// Only the newest are watched. Older ones have mostly been passed, and one is enough to serve.
const MOST_WATCHED: usize = 16;
const ZEROS: [u8; 4096] = [0; 4096];

/// A receive from any peer that waits for the bytes of its message.
#[derive(Debug)]
pub(super) struct Watched {
    op: OpId,
    /// The peers of which another receive has taken a message that this one accepts.
    passed: HashSet<u32>,
}

impl Op {
    fn would_accept(&self, envelope: Envelope) -> bool {
        let request = &self.request;
        request.has(flag::UNTAGGED) == envelope.untagged
            && Pattern::new(None, request.tag, request.mask).accepts(0, envelope.tag)
    }
}

impl Core {
    /// A receive has matched, and must wait. Under MPI a match is final, since a probe can show it.
    pub(super) fn watch(&mut self, slot: u32) {
        let op = self.ops.id(slot);
        if !self.ops[slot].marked(mark::ANY_SOURCE) || self.setup.elastic {
            return;
        }
        if !self.watched.iter().any(|it| it.op == op) {
            let (ops, passed) = (&self.ops, HashSet::default());
            self.watched.retain(|it| ops.pending(it.op).is_some());
            if self.watched.len() == MOST_WATCHED {
                self.watched.remove(0);
            }
            self.watched.push(Watched { op, passed });
        }
        self.parked |= self.arrivals.len() > 0;
    }

    /// A message has been taken or claimed.
    #[inline(always)]
    pub(super) fn note_taken(&mut self, source: u32, envelope: Envelope) {
        if !self.watched.is_empty() {
            self.note_passed(source, envelope);
        }
    }

    #[cold]
    fn note_passed(&mut self, source: u32, envelope: Envelope) {
        self.watched.retain_mut(|watched| {
            let op = self.ops.pending(watched.op);
            if op.is_some_and(|op| op.is_matched() && op.would_accept(envelope)) {
                watched.passed.insert(source);
            }
            op.is_some()
        });
    }

    /// Returns when to look again, if nothing else prompts that.
    pub(super) fn give_way(&mut self, wire: &mut impl Wire) -> Option<Instant> {
        self.watched.retain(|it| self.ops.pending(it.op).is_some());
        if self.watched.is_empty() || self.arrivals.len() == 0 {
            return None;
        }
        let (now, mut due) = (wire.now(), None);
        // A switch changes the list.
        let ids: [_; MOST_WATCHED] = std::array::from_fn(|at| self.watched.get(at).map(|it| it.op));
        for id in ids.into_iter().rev().flatten() {
            let is_free = |op: &&Op| op.is_matched() && !op.marked(mark::HELD);
            while let Some(index) = self.ops.pending(id).filter(is_free).map(Op::peer) {
                let link = &mut self.peers[index].link;
                let unchanged = |it: &(u64, _)| it.0 == link.data_heard && link.moving.is_empty();
                let (_, stalls_at) =
                    (link.silence.filter(unchanged)).unwrap_or((0, now + PATIENCE));
                link.silence = Some((link.data_heard, stalls_at));
                if now < stalls_at {
                    due = due.into_iter().chain([stalls_at]).min();
                    break;
                }
                let Some(rival) = self.find_rival(id, now) else {
                    break;
                };
                self.switch(id, rival);
            }
        }
        due
    }

    /// The oldest message that the receive may take in place of its own, and that is not stalled.
    fn find_rival(&self, id: OpId, now: Instant) -> Option<u32> {
        let op = &self.ops[id.slot()];
        let passed = &self.watched.iter().find(|it| it.op == id)?.passed;
        if passed.contains(&op.peer()) {
            return None;
        }
        let mut barred = HashSet::from_iter([op.peer()]);
        self.arrivals.queues[op.request.space()]
            .slots()
            .find(|&slot| {
                let message = &self.arrivals[slot];
                let (source, link) = (message.source, &self.peers[message.source].link);
                let is_ready = match message.body {
                    Body::Gap => false,
                    _ if !op.would_accept(message.envelope) => return false,
                    Body::Eager(_) | Body::Kept(_) | Body::Lost(_) => true,
                    Body::Offer { .. } | Body::Arriving { .. } => (link.silence)
                        .is_none_or(|(heard, at)| heard != link.data_heard || now < at),
                };
                !passed.contains(&source) && barred.insert(source) && is_ready
            })
    }

    fn switch(&mut self, id: OpId, rival: u32) {
        self.put_back(id);
        let op = &mut self.ops[id.slot()];
        note!(
            self,
            GaveWay(op.request.context, self.arrivals[rival].envelope.tag)
        );
        // One client's bytes must not lie beyond the end of another's message.
        let filled = if op.state == State::Collecting {
            0
        } else {
            op.progress.cursor
        };
        for at in (0..filled).step_by(ZEROS.len()) {
            (op.request.memory).write(at, &ZEROS[..ZEROS.len().min(filled - at)]);
        }
        (op.state, op.marks, op.error) = (State::Posted, 0, None);
        (op.request.peer, op.len) = (None, op.request.memory.len());
        op.request.flags &= !flag::DATA;
        self.deliver_arrival(id.slot(), rival);
        self.rematch();
        self.steps += 1;
    }
}
