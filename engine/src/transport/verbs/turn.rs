//! The data path: staging and posting frames, and dealing with completions and events.

use spinwire_rdma::{Completion, Error, Event, WorkError};

use super::inbox::RECEIVE;
use super::lane::Phase;
use super::nic::{COMPLETIONS_PER_POLL, Nic};
use super::notes;
use crate::wire::{LaneId, Sink};
use crate::{Cause, Transport};

fn lane_id(slot: u32) -> LaneId {
    LaneId::new(slot, Transport::Verbs)
}

impl Nic {
    #[inline(always)]
    pub(super) fn is_unused(&self) -> bool {
        self.lanes.is_empty() && self.losses.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_staged(&self) -> bool {
        self.senders.len() + self.lingering.len() + self.parted.len() > 0
    }

    /// Room for one frame, if the lane can have a buffer. A completion or a credit will bring one.
    #[inline(never)]
    pub(super) fn stage(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        let lane = self.lanes.open(slot)?;
        // Posting frees the buffers of short packets, which go inline.
        if !lane.outbox.has_room_for(len)
            && (lane.is_worth_posting() || self.bell.buffers.is_empty())
        {
            self.post_staged();
        }
        let lane = self.lanes.open(slot)?;
        lane.enlist(&mut self.senders);
        (lane.outbox).reserve(&mut self.bell.buffers, len, lane.queue.buffers())
    }

    /// Posts what is staged, with one doorbell for each lane. Returns whether anything left.
    #[inline]
    pub(super) fn post_staged(&mut self) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&slot) = self.senders.get(at) {
            let lane = self.lanes.get(slot).expect("a removed link is on no list");
            let sent = match lane.phase {
                Phase::Open | Phase::Lingering(_) => lane.send(
                    &mut self.bell,
                    &mut self.inbox,
                    (&mut self.keys, &self.pipeline),
                ),
                _ => Ok(false),
            };
            lane.listed = sent.is_ok()
                && !matches!(lane.phase, Phase::Lost | Phase::Trying)
                && lane.has_unsent();
            if lane.listed {
                at += 1;
            } else {
                self.senders.swap_remove(at);
            }
            match sent {
                Ok(sent) => moved |= sent,
                Err(error) => self.refused(slot, &error),
            }
        }
        moved
    }

    /// Returns whether anything moved. Events cost a system call, so most turns leave them out.
    #[inline]
    pub(super) fn turn(&mut self, sink: &mut impl Sink, thorough: bool) -> bool {
        self.bell.buffers.begin_turn();
        if thorough || self.lender.recalls.has_any() {
            self.recall_loans();
        }
        let mut moved = self.post_staged();
        if thorough {
            self.tidy();
        }
        if thorough || self.closing_due.is_some() {
            self.heed_events();
        }
        let reaped = self.reap(|slot, bytes| sink.received(lane_id(slot), bytes));
        if reaped > 0 {
            self.post_staged();
            moved = true;
        }
        if self.closing_due.is_some() {
            moved |= self.tend_closing(reaped < usize::from(COMPLETIONS_PER_POLL));
        }
        if !self.losses.is_empty() {
            self.deliver_all(sink);
            self.losses
                .drain(..)
                .for_each(|(slot, cause)| sink.lost(lane_id(slot), cause));
            moved = true;
        }
        moved
    }

    /// Takes back what idle lanes and unmapped memory still have of the port's.
    #[cold]
    fn tidy(&mut self) {
        self.keys.cache.forget_unmapped();
        if !self.bell.is_crowded() {
            return;
        }
        if self.bell.unfinished >= self.bell.most_unfinished {
            self.deepen();
        }
        for slot in self.lanes.slots() {
            let lane = self.lanes.open(slot);
            if let Some(Err(error)) = lane.map(|it| it.queue.ask_for_report(&mut self.bell)) {
                self.refused(slot, &error);
            }
        }
    }

    /// Passes on all that has arrived, since a lane is about to be reported lost.
    pub(super) fn deliver_all(&mut self, sink: &mut impl Sink) {
        // Nothing is posted meanwhile, not even credits, so the completions run out.
        let mut deliver = |slot, bytes: &[u8]| sink.received(lane_id(slot), bytes);
        while self.reap(&mut deliver) > 0 {}
    }

    /// Has later traffic make the descriptor readable. False if there is something to do already.
    pub(super) fn arm(&mut self) -> bool {
        if !self.lanes.is_empty() && !self.unread && !self.has_failed {
            let armed = self.completions.arm();
            match armed.and_then(|()| self.completions.poll(&mut self.reaped)) {
                Ok(found) => self.unread = found > 0,
                Err(error) => self.break_down(&error),
            }
        } else {
            self.completions.clear_wake_ups();
        }
        let has_news = self.losses.len() + self.parted.len() + self.stirred.len() > 0;
        !(self.unread
            || has_news
            || !self.rail_notes.is_empty()
            || self.lender.recalls.has_any()
            || self.bell.buffers.is_rationed())
    }

    /// Deals with one batch of completions, and returns their number.
    #[inline]
    pub(super) fn reap(&mut self, mut deliver: impl FnMut(u32, &[u8])) -> usize {
        if !std::mem::take(&mut self.unread)
            && let Err(error) = self.completions.poll(&mut self.reaped)
        {
            self.break_down(&error);
        }
        for at in 0..self.reaped.len() {
            let done = self.reaped[at];
            if done.id() & RECEIVE == 0 {
                self.request_ended(&done);
            } else if let Err(error) = self.receive_ended(&done, &mut deliver) {
                self.break_down(&error);
            }
            if let Err(error) = done.result() {
                self.work_failed(done.queue_pair(), error);
            }
        }
        self.reaped.len()
    }

    #[inline]
    fn request_ended(&mut self, done: &Completion) {
        let Some(lane) = self.lanes.numbered(done.queue_pair()) else {
            return;
        };
        if done.result().is_err() || matches!(lane.phase, Phase::Draining(_)) {
            return lane.queue.note_flushed(done.id());
        }
        lane.queue.finish(&mut self.bell, done.id());
        if lane.phase == Phase::Trying {
            self.stirred.push(lane.slot);
        } else if lane.borrowings.has_rounds() {
            let (finished, notes) = (lane.queue.finished, &mut lane.notes);
            (lane.borrowings).end_rounds(finished, &mut self.bell, &mut self.keys, notes);
            lane.enlist(&mut self.senders);
        }
    }

    #[inline]
    fn receive_ended(
        &mut self,
        done: &Completion,
        deliver: &mut impl FnMut(u32, &[u8]),
    ) -> Result<(), Error> {
        let lane = self.lanes.numbered(done.queue_pair());
        let lane =
            lane.filter(|lane| done.result().is_ok() && !matches!(lane.phase, Phase::Draining(_)));
        let slot = lane.as_ref().map_or(0, |lane| lane.slot);
        let reposted = self.inbox.consume(done.id(), done.received(), |bytes| {
            let Some(lane) = lane else { return };
            let immediate = done.immediate().unwrap_or(0);
            lane.credits.arrived(immediate & !notes::FLAG);
            if lane.credits.are_due() || !lane.notes.is_empty() {
                lane.enlist(&mut self.senders);
            }
            if immediate & notes::FLAG != 0 {
                self.notes.extend(notes::unpack(bytes));
            } else if !bytes.is_empty() && matches!(lane.phase, Phase::Open | Phase::Lost) {
                deliver(slot, bytes);
            }
        });
        if !self.notes.is_empty() {
            (std::mem::take(&mut self.notes).into_iter()).for_each(|note| self.on_note(slot, note));
        }
        reposted
    }

    #[cold]
    fn work_failed(&mut self, number: u32, error: WorkError) {
        let silent = error == WorkError::RETRIES_EXHAUSTED;
        self.pair_failed(
            number,
            if silent { Cause::Silent } else { Cause::Reset },
            &error,
        );
    }

    fn pair_failed(&mut self, number: u32, cause: Cause, why: &dyn std::fmt::Display) {
        let lane = self
            .lanes
            .numbered(number)
            .filter(|lane| !matches!(lane.phase, Phase::Draining(_)));
        if let Some(slot) = lane.map(|lane| lane.slot) {
            self.lose(slot, cause, why);
        }
    }

    /// The driver would not take a post.
    #[cold]
    pub(super) fn refused(&mut self, slot: u32, error: &Error) {
        self.lose(slot, Cause::System(libc::EIO), error);
    }

    fn lose(&mut self, slot: u32, cause: Cause, why: &dyn std::fmt::Display) {
        let Some(lane) = self.lanes.get(slot) else {
            return;
        };
        match lane.phase {
            Phase::Open => {
                crate::log::info!("an RDMA queue pair has failed: {why}");
                lane.phase = Phase::Lost;
                match lane.is_rail {
                    true => self.stirred.push(slot),
                    false => self.losses.push((slot, cause)),
                }
            }
            Phase::Trying => {
                lane.phase = Phase::Lost;
                self.stirred.push(slot);
            }
            Phase::Lingering(_) => self.stop_lingering(slot),
            Phase::Lost | Phase::Draining(_) => {}
        }
    }

    /// The port or the shared queues have failed, and every lane with them.
    #[cold]
    fn break_down(&mut self, why: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.has_failed, true) {
            crate::log::warn!("RDMA port {} has failed: {why}", self.device());
        }
        for slot in self.lanes.slots() {
            self.lose(slot, Cause::PortDown, why);
        }
    }

    pub(super) fn heed_events(&mut self) {
        while let Some(event) = self.events.take() {
            match event {
                Event::PortDown => self.break_down(&"its link is down"),
                Event::Fatal => self.break_down(&"the device reported a fatal error"),
                Event::QueuePairFailed(number) => {
                    self.pair_failed(number, Cause::Reset, &"its queue pair met an error");
                }
                Event::LastReceiveTaken(number) => {
                    if let Some(lane) = self.lanes.numbered(number) {
                        lane.receives_ended = true;
                    }
                }
            }
        }
    }
}
