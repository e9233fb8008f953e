//! One queue pair, and the account of what is posted on it.
//!
//! Work requests are numbered from one, and the number is their id. They finish in order, so one
//! completion settles all that came before it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use spinwire_rdma::{Error, QueuePair, Registration, RemoteAddress, Segment, SendChain};

use super::credits::Credits;
use super::inbox::Inbox;
use super::outbox::{Outbox, RING};
use super::rdma::Held;
use crate::{OpId, VerbsStats};

/// Work requests in a send queue. The last place is kept for the marker that drains it.
pub(super) const DEPTH: u32 = 128;
/// Reads and writes leave the rest of the queue to frames.
const MOST_FRAGMENTS: usize = 64;
const BURST_PACKETS: usize = 8;
/// A send is signalled once this many requests, or this much of the ring, wait for a completion.
const SIGNAL_REQUESTS: u64 = 32;
const SIGNAL_BYTES: u64 = RING / 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Offered in a handshake, and not yet connected.
    Offered,
    Open,
    /// It has failed, and waits for the protocol to close it.
    Lost,
    /// The protocol has closed it. It sends its last frames, until this time at the latest.
    Lingering(Instant),
    /// It is in the error state, and is destroyed once drained, or at this time.
    Draining(Instant),
}

/// A posted read or write, which keeps its key valid.
pub(super) struct Fragment {
    pub number: u64,
    pub op: OpId,
    pub _key: Arc<Registration>,
}

/// The chain that all lanes build their requests in, and the count of what it has carried.
#[derive(Default)]
pub(super) struct Doorbell {
    pub chain: SendChain,
    pub stats: VerbsStats,
}

pub(super) struct Lane {
    /// First, so that the device has stopped before any memory below is let go.
    pub pair: QueuePair,
    pub slot: u32,
    pub phase: Phase,
    pub outbox: Outbox,
    pub credits: Credits,
    /// Whether it is on the list of lanes with something to send.
    pub listed: bool,
    /// The dialled machine, until something has been heard from it over this queue pair.
    pub unproven: Option<u64>,
    pub held: HashMap<OpId, Held>,
    pub fragments: VecDeque<Fragment>,
    /// The numbers of the last request posted, signalled and finished.
    pub posted: u64,
    signalled: u64,
    pub finished: u64,
    /// How much of the ring has been posted, and how much of it a signalled send covers.
    ring_posted: u64,
    ring_signalled: u64,
    /// How often all that was staged has been posted.
    drains: u64,
    /// Each signalled send's number, with the position that its completion frees.
    marks: VecDeque<(u64, u64)>,
    /// The number of the request that follows all others, once the lane is closing.
    marker: Option<u64>,
    /// Whether the device has said that it takes no more shared receives for this lane.
    pub receives_ended: bool,
}

impl Lane {
    pub fn new(slot: u32, pair: QueuePair, outbox: Outbox, credits: Credits) -> Lane {
        Lane {
            pair,
            slot,
            phase: Phase::Offered,
            outbox,
            credits,
            listed: false,
            unproven: None,
            held: HashMap::default(),
            fragments: VecDeque::new(),
            posted: 0,
            signalled: 0,
            finished: 0,
            ring_posted: 0,
            ring_signalled: 0,
            drains: 0,
            marks: VecDeque::new(),
            marker: None,
            receives_ended: false,
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.posted - self.finished < u64::from(DEPTH) - 1
    }

    /// Whether a read or write may be posted, with one more request behind it.
    pub fn takes_fragment(&self) -> bool {
        self.fragments.len() < MOST_FRAGMENTS && self.posted - self.finished < u64::from(DEPTH) - 2
    }

    /// Numbers a request that the caller will signal.
    pub fn next_signalled(&mut self, bell: &mut Doorbell) -> u64 {
        self.posted += 1;
        self.signalled = self.posted;
        bell.stats.signalled += 1;
        self.posted
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty() || self.credits.are_due()
    }

    /// If frames wait for credit, a number that changes once they have been posted.
    pub fn unsent(&self) -> Option<u64> {
        (!self.outbox.is_empty()).then_some(self.drains)
    }

    /// Whether a burst has grown so long that the device should start on it before the next poll.
    #[inline]
    pub fn is_worth_posting(&self) -> bool {
        self.outbox.full_packets() >= BURST_PACKETS && self.credits.allow_frames()
    }

    /// Posts the packets that there is credit for, or else any credits that are due.
    #[inline]
    pub fn send(&mut self, bell: &mut Doorbell, inbox: &mut Inbox) -> Result<bool, Error> {
        inbox.adjust_window(&mut self.credits);
        while !self.outbox.is_empty() && self.credits.allow_frames() && self.has_room() {
            let packet = self.outbox.take();
            self.ring_posted = packet.end;
            self.add_send(
                bell,
                self.outbox.segment(&packet),
                packet.end - packet.start,
            );
        }
        self.drains += u64::from(self.outbox.is_empty());
        if self.credits.are_due() && self.has_room() {
            self.add_send(bell, Segment::EMPTY, 0);
        }
        self.ring(bell)
    }

    #[inline]
    fn add_send(&mut self, bell: &mut Doorbell, packet: Segment, len: u64) {
        let signal = self.posted + 1 - self.signalled >= SIGNAL_REQUESTS
            || self.ring_posted - self.ring_signalled >= SIGNAL_BYTES;
        if signal {
            let number = self.next_signalled(bell);
            self.ring_signalled = self.ring_posted;
            self.marks.push_back((number, self.ring_posted));
        } else {
            self.posted += 1;
        }
        bell.stats.bytes_copied += len;
        let request = bell.chain.send(self.posted, packet, self.credits.spend());
        if len <= self.pair.inline_limit() as u64 {
            request.inline();
        }
        if signal {
            request.signalled();
        }
    }

    /// Posts the chain. Returns whether it had anything.
    #[inline]
    pub fn ring(&mut self, bell: &mut Doorbell) -> Result<bool, Error> {
        if bell.chain.is_empty() {
            return Ok(false);
        }
        bell.stats.work_requests += bell.chain.len() as u64;
        bell.stats.doorbells += 1;
        // SAFETY: the ring, the fragments' keys and the transfers' memory and words are all kept
        // until `finish` has passed their request's number, or the queue pair has been dropped.
        unsafe { self.pair.post(&mut bell.chain) }.map(|()| true)
    }

    /// Every request up to `number` has succeeded.
    #[inline]
    pub fn finish(&mut self, number: u64) {
        self.finished = number;
        while let Some((_, position)) = self.marks.pop_front_if(|(mark, _)| *mark <= number) {
            self.outbox.free(position);
        }
        while self
            .fragments
            .pop_front_if(|fragment| fragment.number <= number)
            .is_some()
        {}
    }

    /// Whether every frame has reached the peer. If only a completion is lacking, it asks for one.
    pub fn has_delivered(&mut self, bell: &mut Doorbell) -> Result<bool, Error> {
        if !self.outbox.is_empty() {
            return Ok(false);
        }
        if self.marker.is_none() && self.has_room() {
            self.post_marker(bell)?;
        }
        Ok(self.marker.is_some_and(|marker| self.finished >= marker))
    }

    /// Moves the queue pair to the error state, which flushes all that is posted.
    pub fn begin_drain(&mut self, bell: &mut Doorbell, until: Instant) {
        self.phase = Phase::Draining(until);
        // A device that refuses either is beyond draining, and the deadline ends the wait.
        let _ = self.pair.fail().and_then(|()| self.post_marker(bell));
    }

    fn post_marker(&mut self, bell: &mut Doorbell) -> Result<(), Error> {
        let number = self.next_signalled(bell);
        self.marker = Some(number);
        bell.chain
            .write(number, Segment::EMPTY, RemoteAddress::default())
            .signalled();
        self.ring(bell).map(drop)
    }

    /// A request of a draining lane has been reported, as a success or not.
    pub fn flushed(&mut self, number: u64) {
        self.marker.take_if(|marker| *marker == number);
    }

    pub fn is_drained(&self) -> bool {
        self.marker.is_none() && self.receives_ended
    }
}
