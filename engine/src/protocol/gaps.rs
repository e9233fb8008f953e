//! Telling a receiver that messages were lost with a link, before it gets any later one.
//!
//! Each side counts a peer's messages over all their links, and a new link starts with the sender's
//! count. If the receiver's differs, the receives that wait for that peer fail. If there are none,
//! a marker that every tag matches takes the place of what was lost.

use super::Core;
use super::arrivals::{Arrival, Body};
use super::frame::{Envelope, Frame};
use super::inspect::note;
use super::ops::{Op, State};
use super::peers::PeerState;
use crate::operation::flag;
use crate::{Cause, Error, Kind, OpId};

/// The messages between this endpoint and one incarnation of a peer, on links that have ended.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    /// With those that were lost before they could leave.
    pub sent: u64,
    /// Without those whose bytes never came, unless a receive failed for that.
    arrived: u64,
}

impl PeerState {
    /// Its link is ending. After a goodbye both sides start afresh.
    pub(super) fn close_history(&mut self) {
        let (history, link) = (&mut self.history, &self.link);
        history.sent += link.sent.total();
        history.arrived = history.arrived.wrapping_add(link.arrived.total());
        if link.goodbye_heard {
            *history = History::default();
        }
    }

    /// A message that was counted will never be received.
    pub(super) fn uncount_arrival(&mut self) {
        self.history.arrived = self.history.arrived.wrapping_sub(1);
    }

    /// An operation fails before it has left. That is no gap if it only shows its user that a
    /// first link cannot be had yet. An `mpi` program has no way to send it again.
    pub(super) fn count_unsent(&mut self, op: &Op, error: Error, mpi: bool) {
        let refused = matches!(error, Error::NotConnected | Error::PeerDown(Cause::Denied));
        let has_started = self.traffic.links > 0 || mpi && !self.is_named();
        let lost = op.request.has(flag::INJECT) || has_started && !refused;
        self.history.sent += u64::from(op.request.kind == Kind::Send && lost);
    }
}

impl Core {
    /// A link has broken. The queued messages whose data was still to come keep their places if a
    /// whole one is behind them, and fail the receives that take them. The next link reports the rest.
    pub(super) fn mark_losses(&mut self, index: u32) {
        let is_lost = |it: &Arrival| match it.body {
            Body::Offer { .. } => true,
            Body::Arriving { keeper, .. } => !self.ops.is(keeper, State::Releasing),
            _ => false,
        };
        let theirs = || self.arrivals.iter().filter(|(_, it)| it.source == index);
        let whole = theirs().filter(|(_, it)| !is_lost(it));
        let last_whole = whole.map(|(_, it)| it.place).max().unwrap_or(0);
        let lost = theirs().filter(|(_, it)| is_lost(it) && !it.claimed && it.place < last_whole);
        for slot in Vec::from_iter(lost.map(|(slot, _)| slot)) {
            if let Body::Arriving { keeper, .. } = self.arrivals[slot].body {
                self.heirs.remove(&keeper);
            }
            note!(self, Lost(self.arrivals[slot].envelope.tag));
            self.disown(slot, Error::MessagesLost);
        }
    }

    /// Starts a link with the count of what went before it, unless that is nothing.
    pub(super) fn resume(&mut self, index: u32) {
        let sent = self.peers[index].history.sent;
        if sent > 0 {
            self.peers.reply(index, Frame::Resume { sent });
        }
    }

    pub(super) fn on_resume(&mut self, index: u32, sent: u64) {
        let peer = &mut self.peers[index];
        if !std::mem::replace(&mut peer.link.resumed, true)
            && std::mem::replace(&mut peer.history.arrived, sent) != sent
        {
            let place = peer.traffic.messages_received + 1;
            self.report_gap(index, place);
        }
    }

    /// Messages from a peer are missing before the one at `place`.
    pub(super) fn report_gap(&mut self, index: u32, place: u64) {
        let waits = |op: &Op| {
            op.state == State::Posted && op.request.peer.is_none_or(|peer| peer.index == index)
        };
        let waiting = self.ops.all_pending().filter(|(_, op)| waits(op));
        let waiting: Vec<OpId> = waiting.map(|(id, _)| id).collect();
        note!(self, Gap(self.peers[index].handle, waiting.len()));
        self.queue_fresh();
        for id in &waiting {
            self.fail_for_gap(id.slot(), index, place);
        }
        if !waiting.is_empty() || self.closing || self.find_gap(0, index, place).is_some() {
            return;
        }
        for untagged in [false, true] {
            let envelope = Envelope {
                untagged,
                tag: 0,
                data: None,
            };
            let slot = self.hold_again(Arrival::put_back(index, envelope, 0, place, Body::Gap));
            self.arrivals.queues[usize::from(untagged)].mark_gap(slot);
        }
    }

    fn find_gap(&self, space: usize, index: u32, place: u64) -> Option<u32> {
        let is_it = |it: &Arrival| (it.source, it.place) == (index, place);
        (self.arrivals.queues[space].gaps()).find(|&slot| is_it(&self.arrivals[slot]))
    }

    /// If a search has found a marker, takes it from both spaces and gives its source and place.
    #[inline(always)]
    pub(super) fn take_gap(&mut self, slot: u32) -> Option<(u32, u64)> {
        matches!(self.arrivals[slot].body, Body::Gap).then(|| self.remove_gap(slot))
    }

    #[cold]
    fn remove_gap(&mut self, slot: u32) -> (u32, u64) {
        let Arrival { source, place, .. } = self.arrivals[slot];
        for space in 0..self.arrivals.queues.len() {
            if let Some(slot) = self.find_gap(space, source, place) {
                self.take_arrival(slot);
            }
        }
        (source, place)
    }

    pub(super) fn fail_for_gap(&mut self, slot: u32, index: u32, place: u64) {
        let op = &mut self.ops[slot];
        (op.request.peer, op.place) = (Some(self.peers[index].handle), place);
        self.unpost(slot, Error::MessagesLost);
    }
}
