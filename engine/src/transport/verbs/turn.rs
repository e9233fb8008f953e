//! The data path: staging and posting frames, and dealing with completions and events.

use spinwire_rdma::{Completion, Error, Event, WorkError};

use super::inbox::RECEIVE;
use super::lane::Phase;
use super::{COMPLETIONS_PER_POLL, Verbs};
use crate::wire::LaneId;
use crate::wire::Sink;
use crate::{Cause, Transport};

fn lane_id(slot: u32) -> LaneId {
    LaneId::new(slot, Transport::Verbs)
}

impl Verbs {
    /// Room for one frame, if the ring has any. A completion or a credit will make more.
    #[inline(never)]
    pub(super) fn stage(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        if self.lanes.open(slot)?.is_worth_posting() {
            self.post_staged();
        }
        let lane = self.lanes.open(slot)?;
        if !std::mem::replace(&mut lane.listed, true) {
            self.senders.push(slot);
        }
        lane.outbox.reserve(len)
    }

    /// Posts what is staged, with one doorbell for each lane. Returns whether anything left.
    #[inline]
    pub(super) fn post_staged(&mut self) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&slot) = self.senders.get(at) {
            let lane = self.lanes.get(slot).expect("a removed link is on no list");
            let sent = match lane.phase {
                Phase::Open | Phase::Lingering(_) => {
                    lane.send(&mut self.bell, &mut self.queues.inbox)
                }
                _ => Ok(false),
            };
            lane.listed = sent.is_ok() && lane.phase != Phase::Lost && lane.has_unsent();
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
    #[inline(never)]
    pub(super) fn turn(&mut self, sink: &mut impl Sink, thorough: bool) -> bool {
        let mut moved = self.post_staged();
        if thorough || self.due.is_some() {
            self.heed_events();
        }
        let reaped = self.reap(|slot, bytes| sink.received(lane_id(slot), bytes));
        if reaped > 0 {
            self.post_staged();
            moved = true;
        }
        if self.due.is_some() {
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

    /// Passes on all that has arrived, since a lane is about to be reported lost.
    pub(super) fn deliver_all(&mut self, sink: &mut impl Sink) {
        // Nothing is posted meanwhile, not even credits, so the completions run out.
        let mut deliver = |slot, bytes: &[u8]| sink.received(lane_id(slot), bytes);
        while self.reap(&mut deliver) > 0 {}
    }

    /// Has later traffic make the descriptor readable. False if there is something to do already.
    pub(super) fn arm_queue(&mut self) -> bool {
        if !self.lanes.is_empty() && !self.unread && !self.stale {
            let armed = self.queues.completions.arm();
            match armed.and_then(|()| self.queues.completions.poll(&mut self.reaped)) {
                Ok(found) => self.unread = found > 0,
                Err(error) => self.break_down(&error),
            }
        } else {
            self.queues.completions.clear_wake_ups();
        }
        !self.unread && self.losses.is_empty() && self.parted.is_empty()
    }

    /// Deals with one batch of completions, and returns their number.
    #[inline]
    pub(super) fn reap(&mut self, mut deliver: impl FnMut(u32, &[u8])) -> usize {
        if !std::mem::take(&mut self.unread)
            && let Err(error) = self.queues.completions.poll(&mut self.reaped)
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
        match self.lanes.numbered(done.queue_pair()) {
            Some(lane) if matches!(lane.phase, Phase::Draining(_)) => lane.flushed(done.id()),
            Some(lane) if done.result().is_ok() => lane.finish(done.id()),
            _ => {}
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
        self.queues
            .inbox
            .consume(done.id(), done.received(), |bytes| {
                let Some(lane) = lane else { return };
                lane.unproven = None;
                lane.credits.arrived(done.immediate().unwrap_or(0));
                if lane.credits.are_due() && !std::mem::replace(&mut lane.listed, true) {
                    self.senders.push(lane.slot);
                }
                if !bytes.is_empty() && matches!(lane.phase, Phase::Open | Phase::Lost) {
                    deliver(lane.slot, bytes);
                }
            })
    }

    #[cold]
    fn work_failed(&mut self, number: u32, error: WorkError) {
        let silent = error == WorkError::RETRIES_EXHAUSTED;
        let unproven = self.lanes.numbered(number).and_then(|lane| lane.unproven);
        if silent && unproven.is_some_and(|machine| self.unreachable.insert(machine)) {
            crate::log::warn!(
                "RDMA port {} does not reach a host that TCP does: check rdma_device and rdma_gid",
                self.queues.device()
            );
        }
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
                crate::log::info!("an RDMA link has failed: {why}");
                lane.phase = Phase::Lost;
                self.losses.push((slot, cause));
            }
            Phase::Offered => lane.phase = Phase::Lost,
            Phase::Lingering(_) => self.stop_lingering(slot),
            Phase::Lost | Phase::Draining(_) => {}
        }
    }

    /// The port or the shared queues have failed, and every lane with them.
    #[cold]
    fn break_down(&mut self, why: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.stale, true) {
            crate::log::warn!("RDMA port {} has failed: {why}", self.queues.device());
        }
        for slot in self.lanes.slots() {
            self.lose(slot, Cause::PortDown, why);
        }
    }

    pub(super) fn heed_events(&mut self) {
        while let Some(event) = self.queues.events.take() {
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
