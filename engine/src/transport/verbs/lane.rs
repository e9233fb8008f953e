//! One lane: its queue pair, and all that waits to be posted on it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use spinwire_rdma::{Error, QueuePair, Segment};

use super::borrowing::Borrowings;
use super::credits::Credits;
use super::inbox::Inbox;
use super::keys::Keys;
use super::notes::{self, Note};
use super::outbox::Outbox;
use super::send_queue::{Doorbell, SendQueue};
use super::transfer::{Held, Pipeline};
use crate::OpId;
use crate::memory::loans::Loan;

const BURST_PACKETS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// It is connected, and its handshake has yet to adopt it.
    Trying,
    Open,
    /// It has failed, and waits for the protocol to close it.
    Lost,
    /// The protocol has closed it. It sends its last frames, until this time at the latest.
    Lingering(Instant),
    /// It is in the error state, and is destroyed once drained, or at this time.
    Draining(Instant),
}

pub(super) struct Lane {
    /// First, so that the device has stopped before any memory below is let go.
    pub queue: SendQueue,
    pub slot: u32,
    pub phase: Phase,
    /// Whether it only helps the lane that has the same slot on another port.
    pub is_rail: bool,
    pub outbox: Outbox,
    pub notes: VecDeque<Note>,
    pub credits: Credits,
    /// Whether it is on the list of lanes with something to send.
    pub listed: bool,
    pub held: HashMap<OpId, Held>,
    /// For how long the peer's memory is sure to be kept after its flag was seen up.
    pub term: Duration,
    /// The peer's regions that this side reaches by itself, and this side's that the peer does.
    pub borrowings: Borrowings,
    pub loans: HashMap<u64, Loan>,
    /// How often all that was staged has been posted.
    drains: u64,
    /// Whether the device has said that it takes no more shared receives for this lane.
    pub receives_ended: bool,
}

impl Lane {
    pub fn new(slot: u32, is_rail: bool, pair: QueuePair, credits: Credits) -> Lane {
        Lane {
            queue: SendQueue::new(pair),
            slot,
            phase: Phase::Trying,
            is_rail,
            outbox: Outbox::default(),
            notes: VecDeque::new(),
            credits,
            listed: false,
            held: HashMap::default(),
            term: Duration::ZERO,
            borrowings: Borrowings::default(),
            loans: HashMap::default(),
            drains: 0,
            receives_ended: false,
        }
    }

    /// Whether it should be tried in each turn. Anything else that waits, waits for a completion.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
            || self.credits.are_due()
            || self.phase == Phase::Open && (self.can_send_notes() || self.borrowings.can_post())
    }

    #[inline]
    fn can_send_notes(&self) -> bool {
        !self.notes.is_empty() && self.credits.allow_notes()
    }

    #[inline]
    pub fn enlist(&mut self, senders: &mut Vec<u32>) {
        if !std::mem::replace(&mut self.listed, true) {
            senders.push(self.slot);
        }
    }

    /// If frames wait for credit, a number that changes once they have been posted.
    pub fn unsent(&self) -> Option<u64> {
        (!self.outbox.is_empty()).then_some(self.drains)
    }

    /// Whether a burst has grown so long that the device should start on it before the next poll.
    #[inline]
    pub fn is_worth_posting(&self) -> bool {
        self.outbox.packets() > BURST_PACKETS && self.credits.allow_frames()
    }

    /// Posts the accesses, notes and packets that it can, or else any credits that are due.
    #[inline]
    pub fn send(
        &mut self,
        bell: &mut Doorbell,
        inbox: &mut Inbox,
        (keys, pipeline): (&mut Keys, &Pipeline),
    ) -> Result<bool, Error> {
        inbox.adjust_window(&mut self.credits);
        if self.phase == Phase::Open && (self.can_send_notes() || self.borrowings.can_post()) {
            self.borrowings.post(&mut self.queue, bell, keys, pipeline);
            self.add_notes(bell);
        }
        while self.credits.allow_frames()
            && self.queue.room(bell) > 0
            && let Some((buffer, len)) = self.outbox.take()
        {
            self.queue.add_send(bell, buffer, len, self.credits.spend());
        }
        self.drains += u64::from(self.outbox.is_empty());
        if self.credits.are_due() && self.queue.room(bell) > 0 {
            let number = self.queue.next(bell);
            (bell
                .chain
                .send(number, Segment::EMPTY, self.credits.spend()))
            .inline();
        }
        self.queue.ring(bell)
    }

    fn add_notes(&mut self, bell: &mut Doorbell) {
        if self.can_send_notes()
            && self.queue.room(bell) > 0
            && let Some(buffer) = bell.buffers.take(0)
        {
            let len = notes::pack(&mut self.notes, bell.buffers.bytes(&buffer));
            (self.queue).add_send(bell, buffer, len, notes::FLAG | self.credits.spend());
        }
    }

    /// Whether every frame has reached the peer. If only a completion is lacking, it asks for one.
    pub fn has_delivered(&mut self, bell: &mut Doorbell) -> Result<bool, Error> {
        if self.outbox.is_empty() {
            self.queue.ask_for_report(bell)?;
        }
        Ok(self.outbox.is_empty() && self.queue.finished == self.queue.posted)
    }

    /// Moves the queue pair to the error state, which flushes all that is posted.
    pub fn begin_drain(&mut self, bell: &mut Doorbell, until: Instant) {
        self.phase = Phase::Draining(until);
        // A device that refuses either is beyond draining, and the deadline ends the wait.
        let _ = (self.queue.pair.fail()).and_then(|()| self.queue.ask_for_report(bell));
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_all_reported() && self.receives_ended
    }

    /// Stops the device, and then gives back all that the lane has.
    pub fn destroy(mut self, bell: &mut Doorbell, keys: &mut Keys) {
        self.queue.destroy(bell);
        while let Some((buffer, _)) = self.outbox.take() {
            bell.buffers.give(buffer);
        }
        self.borrowings.destroy(bell, keys);
        self.held.into_values().for_each(|held| held.end(keys));
        self.loans
            .into_values()
            .for_each(|loan| keys.end_loan(loan));
    }
}
