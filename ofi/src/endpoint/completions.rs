//! Turning the engine's completions into entries and counts.

use spinwire::{Completion, Error, Kind, Operation, Peer};

use super::State;
use super::requests::{ENTRY_FLAGS, NO_REQUEST};
use super::state::{COUNTED, RX, TX};
use crate::cq::{Entry, Output};
use crate::sys::*;

/// A request with none of these bits, and no counter, needs only a plain entry.
const UNUSUAL: u64 = FI_PEEK | FI_MULTI_RECV | FI_ATOMIC;

#[derive(Clone, Copy)]
pub struct Failure {
    pub error: Error,
    pub peer: Option<Peer>,
    /// How many bytes of a truncated message did not fit.
    pub dropped: usize,
}

/// An entry that waits for its reader.
pub(super) struct Held {
    entry: Entry,
    source: Option<Peer>,
    failure: Option<Failure>,
}

#[inline(always)]
fn entry(done: &Completion, context: usize, kind: u64, buffer: usize) -> Entry {
    let has_data = done.data.is_some() && kind & FI_RECV != 0;
    Entry {
        context,
        flags: kind & ENTRY_FLAGS | if has_data { FI_REMOTE_CQ_DATA } else { 0 },
        len: done.len,
        buffer,
        data: done.data.unwrap_or(0),
        tag: done.tag.0,
    }
}

#[inline(always)]
fn side(flags: u64) -> usize {
    if flags & (FI_RECV | FI_REMOTE_WRITE | FI_MULTI_RECV) != 0 {
        RX
    } else {
        TX
    }
}

impl State {
    /// Polls, and gives a reader the entries of one outlet. Returns whether anything moved.
    #[inline(always)]
    pub fn read(&mut self, outlet: usize, output: &mut Output) -> bool {
        let before = output.filled;
        // A reader that takes a few entries at a time should not pay for a poll with each. Nor
        // should a poll read the reply to a send before the reader knows that it has ended.
        let mut polls = !self.engine.skip_poll();
        let mut moved = false;
        loop {
            if polls {
                moved = self.engine.poll();
            }
            self.fill(outlet, output);
            if polls || output.filled > before {
                break;
            }
            polls = true;
        }
        if output.filled > before {
            self.announce();
        }
        moved
    }

    #[inline(always)]
    fn fill(&mut self, outlet: usize, output: &mut Output) {
        let mut flows = self.held[outlet & 1].is_empty() || self.release(outlet, output);
        while flows && output.has_room() {
            let Some(done) = self.engine.next_completion() else {
                return;
            };
            let (slot, counted) = (done.context as usize, self.counted);
            match self.requests.get(slot) {
                Some(request)
                    if request.flags & (UNUSUAL | counted | FI_COMPLETION) == FI_COMPLETION
                        && done.result.is_ok()
                        && done.kind != Kind::RemotePut
                        && self.outlets[side(request.flags)] == Some(outlet) =>
                {
                    let entry = entry(&done, request.context, request.flags, request.buffer);
                    self.requests.remove(slot);
                    let source = done.peer.filter(|_| entry.flags & FI_RECV != 0);
                    output.push(entry, || self.source(source));
                }
                _ => {
                    self.settle(done);
                    flows = self.release(outlet, output);
                }
            }
        }
        if !output.has_room() && output.filled == 0 {
            self.reap();
            self.release(outlet, output);
        }
    }

    /// Gives a reader held entries. Returns whether none is left.
    #[inline(never)]
    fn release(&mut self, outlet: usize, output: &mut Output) -> bool {
        while let Some(held) = self.held[outlet].front() {
            output.blocked |= held.failure.is_some();
            if held.failure.is_some() || !output.has_room() {
                return false;
            }
            output.push(held.entry, || self.source(held.source));
            self.held[outlet].pop_front();
        }
        true
    }

    /// Has the next read give the entry of the receive that has `context`, if it took a message.
    pub(super) fn bring_forward(&mut self, context: usize) {
        let Some(outlet) = self.outlets[RX] else {
            return;
        };
        let held = &mut self.held[outlet];
        let took_one = |it: &Held| {
            it.entry.flags & (FI_RECV | FI_MULTI_RECV) == FI_RECV
                && it.failure.is_none_or(|it| it.error == Error::Truncated)
        };
        let newest = held.iter().rposition(|it| it.entry.context == context);
        if let Some(entry) = newest
            .filter(|&at| took_one(&held[at]))
            .and_then(|at| held.remove(at))
        {
            held.push_front(entry);
        }
    }

    pub fn has_entries(&self, outlet: usize) -> bool {
        !self.held[outlet].is_empty()
    }

    pub fn take_failure(&mut self, outlet: usize) -> Option<(Entry, Failure)> {
        if self.held[outlet]
            .front()
            .is_none_or(|held| held.failure.is_none())
        {
            self.progress();
        }
        let at = self.held[outlet]
            .iter()
            .position(|held| held.failure.is_some())?;
        let held = self.held[outlet].remove(at)?;
        Some((held.entry, held.failure?))
    }

    /// Polls and reaps. Returns whether anything moved.
    pub fn progress(&mut self) -> bool {
        self.engine.poll() | self.reap()
    }

    /// Settles every completion that the engine has. Returns whether there were any.
    #[inline(never)]
    pub fn reap(&mut self) -> bool {
        let mut any = false;
        while let Some(done) = self.engine.next_completion() {
            self.settle(done);
            any = true;
        }
        any
    }

    /// Does all that a completion calls for, and holds its entry if it has one.
    #[inline(never)]
    fn settle(&mut self, done: Completion) {
        let failure = done.result.err().map(|error| Failure {
            error,
            peer: done.peer,
            dropped: match error {
                Error::Truncated => done.message_len - done.len,
                _ => 0,
            },
        });
        if done.kind == Kind::RemotePut {
            let mut entry = entry(&done, 0, FI_RMA, 0);
            (entry.flags, entry.tag) = (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 0);
            self.hold(entry, done.peer, None);
        } else if done.context & NO_REQUEST == 0 {
            self.settle_request(&done, failure);
        } else if done.context != NO_REQUEST && done.result != Err(Error::PeerClosed) {
            // An inject failed. One that a departing peer never received is not a failure.
            self.hold(entry(&done, 0, done.context, 0), None, failure);
        }
        self.announce();
    }

    fn settle_request(&mut self, done: &Completion, failure: Option<Failure>) {
        let slot = done.context as usize;
        let Some(request) = self.requests.get(slot) else {
            return;
        };
        let kind = request.flags;
        let mut entry = entry(done, request.context, kind, request.buffer);
        let unmatched =
            matches!(done.kind, Kind::Receive | Kind::ReceiveMany) && done.message_len == 0;
        if unmatched && done.result == Err(Error::PeerClosed) {
            // MPI may leave a receive pending after its source has finished, and cancel it later.
            request.op = None;
            return;
        }
        let mut reported = kind & FI_COMPLETION != 0;
        match done.kind {
            Kind::Piece => entry.buffer += done.offset,
            Kind::ReceiveMany => {
                let what = if failure.is_some() { entry.flags } else { 0 };
                (entry.flags, entry.len, reported) = (what | FI_MULTI_RECV, 0, true);
            }
            Kind::FetchAtomic if failure.is_none() => scatter(done.bytes(), &request.results),
            Kind::Peek | Kind::Discard => {
                (entry.len, reported) = (done.message_len, true);
                self.keep_claim(done, entry.context, kind);
            }
            _ => {}
        }
        if done.kind != Kind::Piece {
            self.requests.remove(slot);
        }
        if !matches!(done.kind, Kind::Peek | Kind::ReceiveMany) {
            self.count(kind, failure.is_none());
        }
        if reported || failure.is_some() {
            self.hold(entry, done.peer.filter(|_| kind & FI_RECV != 0), failure);
        }
    }

    fn keep_claim(&mut self, done: &Completion, context: usize, kind: u64) {
        let Some(claim) = done.claim else { return };
        if kind & FI_DISCARD == 0 {
            self.claims.insert(context, claim);
            return;
        }
        // The peek has just freed the room that this takes.
        let discard = Operation::discard(claim).silent().context(NO_REQUEST);
        let _ = self.engine.submit(discard);
    }

    pub(super) fn count(&self, kind: u64, succeeded: bool) {
        let counter = COUNTED.iter().position(|counted| kind & counted != 0);
        if let Some(counts) = counter.and_then(|counter| self.counters[counter].as_ref()) {
            counts.count(succeeded);
        }
    }

    pub(super) fn hold(&mut self, entry: Entry, source: Option<Peer>, failure: Option<Failure>) {
        if let Some(outlet) = self.outlets[side(entry.flags)] {
            self.held[outlet].push_back(Held {
                entry,
                source,
                failure,
            });
        }
    }
}

fn scatter(mut bytes: &[u8], places: &[(usize, usize)]) {
    for &(start, len) in places {
        let (part, rest) = bytes.split_at(len.min(bytes.len()));
        // SAFETY: the application gave this range for the results, until the atomic's completion.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<u8>(start).copy_from(part.as_ptr(), part.len())
        };
        bytes = rest;
    }
}
