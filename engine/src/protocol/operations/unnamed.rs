//! Receives that have no id, and so need no slot in the table of operations.
//!
//! An MPI program posts and reaps a receive for nearly every message, and hardly ever cancels one. So
//! those lie in one array, in less than a cache line each, until something unusual needs them in the table.

use crate::memory::RawSink;
use crate::protocol::frame::Envelope;
use crate::{Filter, Operation, Peer, Probed, Tag};

/// How many receives a message looks at. A stencil's 26 neighbours answer in any order.
const REACH: usize = 32;

const ANY_SOURCE: u32 = u32::MAX;

/// On a match, `peer`, `tag`, `word` and the memory's length are overwritten with the message's.
#[derive(Clone, Copy, Debug)]
struct Receive {
    peer: Option<Peer>,
    source: u32,
    tag: u64,
    /// The bits that the filter ignores, and then the message's side data.
    word: u64,
    has_data: bool,
    memory: RawSink,
    context: u64,
}

impl Receive {
    #[inline(always)]
    fn is_for(&self, source: u32) -> bool {
        self.source == source || self.source == ANY_SOURCE
    }

    #[inline(always)]
    fn accepts(&self, source: Peer, tag: u64) -> bool {
        (self.tag ^ tag) & !self.word == 0 && self.is_for(source.index)
    }

    fn operation(&self) -> Operation {
        let receive = Operation::receive(self.peer, Tag(self.tag), self.memory.into_memory());
        receive.ignore(self.word).context(self.context)
    }
}

#[derive(Debug, Default)]
pub struct Unnamed {
    /// Those that have been reaped, then those that have matched, then the rest in the order posted.
    receives: Vec<Receive>,
    reaped: usize,
    matched: usize,
}

impl Unnamed {
    #[inline(always)]
    pub fn post(&mut self, filter: Filter, memory: RawSink, context: u64) {
        if self.receives.len() == self.receives.capacity() {
            self.make_room();
        }
        self.receives.push(Receive {
            peer: filter.from,
            source: filter.from.map_or(ANY_SOURCE, |peer| peer.index),
            tag: filter.tag.0,
            word: filter.ignore,
            has_data: false,
            memory,
            context,
        });
    }

    /// Leaves half the array free, so that moving the rest costs constant time for each.
    #[cold]
    fn make_room(&mut self) {
        self.receives.drain(..self.reaped);
        (self.matched, self.reaped) = (self.matched - self.reaped, 0);
        self.receives.reserve(self.receives.len().max(2 * REACH));
    }

    #[inline(always)]
    pub fn has_waiting(&self) -> bool {
        self.matched < self.receives.len()
    }

    pub fn waits_for(&self, source: u32) -> bool {
        self.receives[self.matched..]
            .iter()
            .any(|it| it.is_for(source))
    }

    /// Those that have not matched, oldest first.
    pub fn waiting(&self) -> impl Iterator<Item = Operation> {
        self.receives[self.matched..].iter().map(Receive::operation)
    }

    /// Takes them out.
    pub fn drain_waiting(&mut self) -> impl Iterator<Item = Operation> {
        self.receives.drain(self.matched..).map(|it| it.operation())
    }

    /// Gives a message to the oldest receive that accepts it, if that is within reach and has room.
    /// Returns whether it did.
    #[inline(always)]
    pub fn deliver(&mut self, source: Peer, envelope: Envelope, payload: &[u8]) -> bool {
        let Some(waiting @ [_, ..]) = self.receives.get_mut(self.matched..) else {
            return false;
        };
        if !waiting[0].accepts(source, envelope.tag)
            && !bring_forward(waiting, source, envelope.tag, payload.len())
        {
            return false;
        }
        let receive = &mut waiting[0];
        if payload.len() > receive.memory.len() {
            return false;
        }
        (receive.peer, receive.tag) = (Some(source), envelope.tag);
        if let Some(data) = envelope.data {
            (receive.word, receive.has_data) = (data, true);
        }
        self.matched += 1;
        receive.memory.fill(payload)
    }

    #[inline(always)]
    pub fn has_matched(&self) -> bool {
        self.reaped < self.matched
    }

    /// The context and the message of the first to have matched.
    #[inline(always)]
    pub fn reap(&mut self) -> Option<(u64, Probed)> {
        if !self.has_matched() {
            return None;
        }
        let receive = self.receives.get(self.reaped)?;
        let message = Probed {
            peer: receive.peer?,
            tag: Tag(receive.tag),
            data: receive.has_data.then_some(receive.word),
            len: receive.memory.len(),
        };
        self.reaped += 1;
        Some((receive.context, message))
    }
}

/// Moves the receive that takes the message to the front. Returns whether there is one.
#[inline(never)]
fn bring_forward(waiting: &mut [Receive], source: Peer, tag: u64, len: usize) -> bool {
    let place = (waiting.iter().take(REACH)).position(|it| it.accepts(source, tag));
    // One that is too short stays behind those that were posted before it.
    let Some(place) = place.filter(|&place| len <= waiting[place].memory.len()) else {
        return false;
    };
    let receive = waiting[place];
    waiting.copy_within(..place, 1);
    waiting[0] = receive;
    true
}
