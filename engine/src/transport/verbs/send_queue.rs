//! One queue pair, and the account of what is posted on it.
//!
//! Work requests are numbered from one, and the number is their id. They finish in order, so one
//! completion settles all that came before it.

use std::collections::VecDeque;

use spinwire_rdma::{Error, QueuePair, RemoteAddress, Segment, SendChain};

use super::buffers::{Buffers, SendBuffer};
use crate::VerbsStats;

/// Work requests in a send queue. The last place is kept for a marker.
pub(super) const DEPTH: u32 = 64;
/// Reads and writes leave this many places to frames.
const FOR_FRAMES: u64 = 15;
/// A chain is signalled once this many requests wait for a completion.
const SIGNAL_REQUESTS: u64 = 32;

/// What all of a port's lanes post with.
pub(super) struct Doorbell {
    pub chain: SendChain,
    pub buffers: Buffers,
    pub stats: VerbsStats,
    /// The buffers of the chain's inline sends, which are free once it is posted.
    inlined: Vec<SendBuffer>,
    /// How many requests of all lanes are not known to have finished, and how many the completion
    /// queue allows. A queue pair that fails reports each one, signalled or not.
    pub unfinished: u64,
    pub most_unfinished: u64,
}

impl Doorbell {
    pub fn new(buffers: Buffers, most_unfinished: u64) -> Doorbell {
        Doorbell {
            chain: SendChain::default(),
            buffers,
            stats: VerbsStats::default(),
            inlined: Vec::new(),
            unfinished: 0,
            most_unfinished,
        }
    }

    /// Whether no more requests may be left with no completion to come.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.unfinished > self.most_unfinished / 2
    }
}

pub(super) struct SendQueue {
    pub pair: QueuePair,
    /// The numbers of the last request posted, signalled and finished.
    pub posted: u64,
    signalled: u64,
    pub finished: u64,
    /// The last that has been reported, as a success or not.
    reported: u64,
    /// The buffers that the device may yet read, each with its request's number.
    lent: VecDeque<(u64, SendBuffer)>,
}

impl SendQueue {
    pub fn new(pair: QueuePair) -> SendQueue {
        SendQueue {
            pair,
            posted: 0,
            signalled: 0,
            finished: 0,
            reported: 0,
            lent: VecDeque::new(),
        }
    }

    /// How many more sends may be added.
    #[inline]
    pub fn room(&self, bell: &Doorbell) -> u64 {
        let own = u64::from(DEPTH - 1).saturating_sub(self.posted - self.finished);
        own.min(bell.most_unfinished.saturating_sub(bell.unfinished))
    }

    /// How many more reads and writes may be added. Unsignalled sends never use it all up.
    pub fn room_for_bulk(&self, bell: &Doorbell) -> u64 {
        self.room(bell).saturating_sub(FOR_FRAMES)
    }

    #[inline]
    pub fn buffers(&self) -> usize {
        self.lent.len()
    }

    /// Numbers the request that is added to the chain next.
    #[inline]
    pub fn next(&mut self, bell: &mut Doorbell) -> u64 {
        bell.unfinished += 1;
        self.posted += 1;
        self.posted
    }

    /// Asks for a completion for the request that was added last.
    #[inline]
    pub fn signal(&mut self, bell: &mut Doorbell) {
        if self.signalled < self.posted
            && let Some(request) = bell.chain.last()
        {
            request.signalled();
            self.signalled = self.posted;
            bell.stats.signalled += 1;
        }
    }

    /// Adds a send of the first `len` bytes of a buffer.
    #[inline]
    pub fn add_send(&mut self, bell: &mut Doorbell, from: SendBuffer, len: usize, immediate: u32) {
        let (number, segment) = (self.next(bell), bell.buffers.segment(&from, len));
        bell.stats.bytes_copied += len as u64;
        let request = bell.chain.send(number, segment, immediate);
        if len <= self.pair.inline_limit() {
            request.inline();
            bell.inlined.push(from);
        } else {
            self.lent.push_back((number, from));
        }
    }

    /// Posts the chain. Returns whether it had anything.
    #[inline]
    pub fn ring(&mut self, bell: &mut Doorbell) -> Result<bool, Error> {
        if bell.chain.is_empty() {
            return Ok(false);
        }
        // A lane that goes quiet must not keep a shared buffer.
        let keeps_buffer = self.lent.back().is_some_and(|it| it.0 > self.signalled);
        if keeps_buffer || self.posted - self.signalled >= SIGNAL_REQUESTS || bell.is_crowded() {
            self.signal(bell);
        }
        bell.stats.work_requests += bell.chain.len() as u64;
        bell.stats.doorbells += 1;
        // SAFETY: each buffer, word, registration and operation's memory is kept until `finish` has
        // passed its request's number, or the queue pair has been dropped.
        let posted = unsafe { self.pair.post(&mut bell.chain) };
        while let Some(buffer) = bell.inlined.pop() {
            bell.buffers.give(buffer);
        }
        posted.map(|()| true)
    }

    /// Makes sure that a completion will come for all that is posted, with a marker if need be.
    pub fn ask_for_report(&mut self, bell: &mut Doorbell) -> Result<(), Error> {
        if self.signalled.max(self.reported) < self.posted {
            let number = self.next(bell);
            (bell.chain).write(number, Segment::EMPTY, RemoteAddress::default());
            self.signal(bell);
        }
        self.ring(bell).map(drop)
    }

    /// Every request up to `number` has succeeded.
    #[inline]
    pub fn finish(&mut self, bell: &mut Doorbell, number: u64) {
        // An earlier queue pair with the same number may have left a completion behind.
        if number > self.finished && number <= self.posted {
            bell.unfinished -= number - self.finished;
            (self.finished, self.reported) = (number, number);
            while let Some((_, buffer)) = self.lent.pop_front_if(|it| it.0 <= number) {
                bell.buffers.give(buffer);
            }
        }
    }

    /// A request has been reported that no longer counts as a success.
    pub fn note_flushed(&mut self, number: u64) {
        self.reported = self.reported.max(number);
    }

    pub fn is_all_reported(&self) -> bool {
        self.reported >= self.posted
    }

    /// Stops the device, and gives back what the queue has of the port's.
    pub fn destroy(self, bell: &mut Doorbell) {
        drop(self.pair);
        bell.unfinished -= self.posted - self.finished;
        (self.lent.into_iter()).for_each(|(_, buffer)| bell.buffers.give(buffer));
    }
}
