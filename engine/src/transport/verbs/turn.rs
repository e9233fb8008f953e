//! The data path: staging and posting frames, and dealing with completions and events.

use spinwire_rdma::{Completion, Error, Event, WorkError};

use super::inbox::RECEIVE;
use super::link::Phase;
use super::{COMPLETIONS_PER_POLL, Verbs};
use crate::protocol::Core;
use crate::protocol::wire::LinkId;
use crate::{Cause, Transport};

fn link_id(slot: u32) -> LinkId {
    LinkId {
        slot,
        transport: Transport::Verbs,
    }
}

impl Verbs {
    #[inline(always)]
    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    #[inline]
    pub fn has_staged(&self) -> bool {
        self.senders.len() + self.lingering.len() + self.parted.len() > 0
    }

    /// Room for one frame, if the ring has any. A completion or a credit will make more.
    #[inline(never)]
    pub fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        if self.links.open(slot)?.is_worth_posting() {
            self.flush();
        }
        let link = self.links.open(slot)?;
        if !std::mem::replace(&mut link.listed, true) {
            self.senders.push(slot);
        }
        link.outbox.reserve(len)
    }

    /// Posts what is staged, with one doorbell for each link. Returns whether anything left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&slot) = self.senders.get(at) {
            let link = self.links.get(slot).expect("a removed link is on no list");
            let sent = match link.phase {
                Phase::Open | Phase::Lingering(_) => {
                    link.send(&mut self.bell, &mut self.queues.inbox)
                }
                _ => Ok(false),
            };
            link.listed = sent.is_ok() && link.phase != Phase::Lost && link.has_unsent();
            if link.listed {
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
    pub fn turn(&mut self, core: &mut Core, thorough: bool) -> bool {
        let mut moved = self.flush();
        if thorough || self.due.is_some() {
            self.heed_events();
        }
        let reaped = self.reap(|slot, bytes| core.received(link_id(slot), bytes));
        if reaped > 0 {
            self.flush();
            moved = true;
        }
        if self.due.is_some() {
            moved |= self.tend_closing(reaped < usize::from(COMPLETIONS_PER_POLL));
        }
        if !self.losses.is_empty() {
            self.drain(core);
            self.losses
                .drain(..)
                .for_each(|(slot, cause)| core.lost(link_id(slot), cause));
            moved = true;
        }
        moved
    }

    /// Passes on all that has arrived, since a link is about to be reported lost.
    pub fn drain(&mut self, core: &mut Core) {
        // Nothing is posted meanwhile, not even credits, so the completions run out.
        let mut deliver = |slot, bytes: &[u8]| core.received(link_id(slot), bytes);
        while self.reap(&mut deliver) > 0 {}
    }

    /// Has later traffic make the descriptor readable. False if there is something to do already.
    pub fn arm(&mut self) -> bool {
        if self.has_links() && !self.unread && !self.stale {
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
        match self.links.numbered(done.queue_pair()) {
            Some(link) if matches!(link.phase, Phase::Draining(_)) => link.flushed(done.id()),
            Some(link) if done.result().is_ok() => link.finish(done.id()),
            _ => {}
        }
    }

    #[inline]
    fn receive_ended(
        &mut self,
        done: &Completion,
        deliver: &mut impl FnMut(u32, &[u8]),
    ) -> Result<(), Error> {
        let link = self.links.numbered(done.queue_pair());
        let link =
            link.filter(|link| done.result().is_ok() && !matches!(link.phase, Phase::Draining(_)));
        self.queues
            .inbox
            .consume(done.id(), done.received(), |bytes| {
                let Some(link) = link else { return };
                link.unproven = None;
                link.credits.arrived(done.immediate().unwrap_or(0));
                if link.credits.are_due() && !std::mem::replace(&mut link.listed, true) {
                    self.senders.push(link.slot);
                }
                if !bytes.is_empty() && matches!(link.phase, Phase::Open | Phase::Lost) {
                    deliver(link.slot, bytes);
                }
            })
    }

    #[cold]
    fn work_failed(&mut self, number: u32, error: WorkError) {
        let silent = error == WorkError::RETRIES_EXHAUSTED;
        let unproven = self.links.numbered(number).and_then(|link| link.unproven);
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
        let link = self
            .links
            .numbered(number)
            .filter(|link| !matches!(link.phase, Phase::Draining(_)));
        if let Some(slot) = link.map(|link| link.slot) {
            self.lose(slot, cause, why);
        }
    }

    /// The driver would not take a post.
    #[cold]
    pub(super) fn refused(&mut self, slot: u32, error: &Error) {
        self.lose(slot, Cause::System(libc::EIO), error);
    }

    fn lose(&mut self, slot: u32, cause: Cause, why: &dyn std::fmt::Display) {
        let Some(link) = self.links.get(slot) else {
            return;
        };
        match link.phase {
            Phase::Open => {
                crate::log::info!("an RDMA link has failed: {why}");
                link.phase = Phase::Lost;
                self.losses.push((slot, cause));
            }
            Phase::Offered => link.phase = Phase::Lost,
            Phase::Lingering(_) => self.stop_lingering(slot),
            Phase::Lost | Phase::Draining(_) => {}
        }
    }

    /// The port or the shared queues have failed, and every link with them.
    #[cold]
    fn break_down(&mut self, why: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.stale, true) {
            crate::log::warn!("RDMA port {} has failed: {why}", self.queues.device());
        }
        for slot in self.links.slots() {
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
                    if let Some(link) = self.links.numbered(number) {
                        link.receives_ended = true;
                    }
                }
            }
        }
    }
}
