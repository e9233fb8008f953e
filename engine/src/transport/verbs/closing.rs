//! Ending lanes. Memory that a lane holds comes back only when its queue pair has been moved to
//! the error state, drained and destroyed.

use std::time::{Duration, Instant};

use super::lane::{Lane, Phase};
use super::nic::{COMPLETIONS_PER_POLL, Nic};
use super::transfer::Held;
use crate::wire::{Parting, SocketRequest};

/// How long a closed lane may take to send its last frames.
const LINGER: Duration = Duration::from_secs(2);
/// How long a drain may take, and the last frames of an endpoint that is closing. Some drivers
/// never report the last receive; destroying the queue pair stops the device all the same.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

impl Nic {
    /// The protocol leaves a quarter of the cancel grace for a reset to take effect.
    fn short_wait(&self) -> Duration {
        LONGEST_WAIT.min(self.cancel_grace / 8)
    }

    /// Returns whether the lane lingers. Its socket must then stay open until it has
    /// parted, or the peer would take the socket's end for a death before the goodbye had arrived.
    pub(super) fn close_lane(&mut self, slot: u32, how: Parting) -> bool {
        self.losses.retain(|&(lost, _)| lost != slot);
        self.rail_notes.retain(|&(of, _)| of != slot);
        let (short_wait, lane) = (self.short_wait(), self.lanes.open(slot));
        let Some(lane) = lane.filter(|it| how == Parting::Graceful && !it.is_rail) else {
            self.reset(slot);
            return false;
        };
        lane.held.values().for_each(Held::revoke);
        let now = Instant::now();
        let holds_memory = lane.held.len() + lane.borrowings.accesses() > 0;
        lane.phase = Phase::Lingering(now + if holds_memory { short_wait } else { LINGER });
        self.lingering.push(slot);
        self.closing_due = Some(now);
        true
    }

    pub(super) fn stop_lingering(&mut self, slot: u32) {
        self.lingering.retain(|&other| other != slot);
        self.parted.push(slot);
        self.reset(slot);
    }

    pub(super) fn reset(&mut self, slot: u32) {
        let Some(mut lane) = self.lanes.remove(slot) else {
            return;
        };
        if lane.listed {
            self.senders.retain(|&other| other != slot);
        }
        lane.held.values().for_each(Held::revoke);
        let until = Instant::now() + self.short_wait();
        lane.begin_drain(&mut self.bell, until);
        self.lanes.draining.insert(lane.queue.pair.number(), lane);
        self.closing_due = Some(self.closing_due.map_or(until, |due| due.min(until)));
    }

    fn destroy(&mut self, lane: Lane) {
        self.inbox.close_window();
        self.stirred.extend(lane.is_rail.then_some(lane.slot));
        lane.destroy(&mut self.bell, &mut self.keys);
    }

    /// Has the sockets closed that were kept open for a queue pair's last frames.
    #[inline]
    pub(super) fn free_sockets(&mut self, sockets: &mut Vec<SocketRequest>) {
        if !self.parted.is_empty() {
            sockets.extend(self.parted.drain(..).map(SocketRequest::Close));
        }
    }

    /// Destroys every queue pair at once. The protocol still hears of those that it had lost.
    pub(super) fn destroy_all(&mut self) {
        self.parted.append(&mut self.lingering);
        self.senders.clear();
        for slot in self.lanes.slots() {
            let lane = self.lanes.remove(slot).expect("it was just listed");
            self.destroy(lane);
        }
        for lane in std::mem::take(&mut self.lanes.draining).into_values() {
            self.destroy(lane);
        }
        self.closing_due = None;
    }

    /// Moves closing lanes on, and returns whether any did. Destroying a queue pair discards its
    /// completions, receive buffers included, so that waits for the queue to have been `emptied`.
    #[cold]
    pub(super) fn tend_closing(&mut self, emptied: bool) -> bool {
        let now = Instant::now();
        let is_late = |lane: &Lane| deadline(lane).is_some_and(|until| until <= now);
        let (mut moved, mut due) = (false, None::<Instant>);
        let mut note = |lane: &Lane| due = due.into_iter().chain(deadline(lane)).min();
        for slot in std::mem::take(&mut self.lingering) {
            let lane = self.lanes.get(slot).expect("a removed link is on no list");
            if is_late(lane) || lane.has_delivered(&mut self.bell).unwrap_or(true) {
                self.parted.push(slot);
                self.reset(slot);
                moved = true;
            } else {
                note(lane);
                self.lingering.push(slot);
            }
        }
        let is_over = |_: &u32, lane: &mut Lane| emptied && lane.is_drained() || is_late(lane);
        for (_, lane) in Vec::from_iter(self.lanes.draining.extract_if(is_over)) {
            self.destroy(lane);
            moved = true;
        }
        self.lanes.draining.values().for_each(note);
        self.closing_due = due;
        moved
    }

    /// Gives the last frames a moment to leave, and then ends every lane. It waits for no drain, which
    /// would only save receive buffers.
    pub(super) fn close_all(&mut self) {
        let until = Instant::now() + self.short_wait();
        while !self.lingering.is_empty() && Instant::now() < until {
            self.post_staged();
            self.heed_events();
            let reaped = self.reap(|_, _| {});
            if !self.tend_closing(reaped < usize::from(COMPLETIONS_PER_POLL)) && reaped == 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        self.destroy_all();
    }
}

fn deadline(lane: &Lane) -> Option<Instant> {
    match lane.phase {
        Phase::Lingering(until) | Phase::Draining(until) => Some(until),
        Phase::Trying | Phase::Open | Phase::Lost => None,
    }
}
