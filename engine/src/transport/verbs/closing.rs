//! Ending lanes. Memory that a lane holds comes back only when its queue pair has been moved to
//! the error state, drained and destroyed.

use std::time::{Duration, Instant};

use super::lane::{Lane, Phase};
use super::{COMPLETIONS_PER_POLL, Verbs};
use crate::wire::Parting;

/// How long a closed lane may take to send its last frames.
const LINGER: Duration = Duration::from_secs(2);
/// How long a drain may take, and the last frames of an endpoint that is closing. Some drivers
/// never report the last receive; destroying the queue pair stops the device all the same.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

impl Verbs {
    /// The protocol leaves a quarter of the cancel grace for a reset to take effect.
    fn short_wait(&self) -> Duration {
        LONGEST_WAIT.min(self.cancel_grace / 8)
    }

    /// Returns whether the lane lingers. Its socket must then stay open until it has
    /// parted, or the peer would take the socket's end for a death before the goodbye had arrived.
    pub(super) fn close_lane(&mut self, slot: u32, how: Parting) -> bool {
        self.losses.retain(|&(lost, _)| lost != slot);
        let short_wait = self.short_wait();
        let Some(lane) = self.lanes.open(slot).filter(|_| how == Parting::Graceful) else {
            self.reset(slot);
            return false;
        };
        lane.held.values().for_each(|held| held.revoke(&self.keys));
        let now = Instant::now();
        lane.phase = Phase::Lingering(
            now + if lane.held.is_empty() {
                LINGER
            } else {
                short_wait
            },
        );
        self.lingering.push(slot);
        self.due = Some(now);
        true
    }

    pub(super) fn stop_lingering(&mut self, slot: u32) {
        self.lingering.retain(|&other| other != slot);
        self.parted.push(slot);
        self.reset(slot);
    }

    fn stop_all_lingering(&mut self) {
        while let Some(&slot) = self.lingering.first() {
            self.stop_lingering(slot);
        }
    }

    pub(super) fn reset(&mut self, slot: u32) {
        let Some(mut lane) = self.lanes.remove(slot) else {
            return;
        };
        self.senders.retain(|&other| other != slot);
        if lane.phase == Phase::Offered {
            return self.destroy(lane);
        }
        lane.held.values().for_each(|held| held.revoke(&self.keys));
        let until = Instant::now() + self.short_wait();
        lane.begin_drain(&mut self.bell, until);
        self.lanes.draining.push(lane);
        self.due = Some(self.due.map_or(until, |due| due.min(until)));
    }

    fn destroy(&mut self, mut lane: Lane) {
        self.queues.inbox.close_window(&lane.credits);
        let held = std::mem::take(&mut lane.held);
        drop(lane);
        held.into_values().for_each(|held| held.end(&mut self.keys));
    }

    /// Destroys every queue pair at once. The protocol still hears of those that it had lost.
    pub(super) fn destroy_all(&mut self) {
        self.stop_all_lingering();
        for slot in self.lanes.slots() {
            self.reset(slot);
        }
        for lane in std::mem::take(&mut self.lanes.draining) {
            self.destroy(lane);
        }
        self.due = None;
    }

    /// Moves closing lanes on, and returns whether any did. Destroying a queue pair discards its
    /// completions, receive buffers included, so that waits for the queue to have been `emptied`.
    #[cold]
    pub(super) fn tend_closing(&mut self, emptied: bool) -> bool {
        let now = Instant::now();
        let is_late = |lane: &Lane| deadline(lane).is_some_and(|until| until <= now);
        let mut moved = false;
        for slot in self.lingering.clone() {
            let Some(lane) = self.lanes.get(slot) else {
                continue;
            };
            if is_late(lane) || lane.has_delivered(&mut self.bell).unwrap_or(true) {
                self.stop_lingering(slot);
                moved = true;
            }
        }
        let is_over = |lane: &mut Lane| emptied && lane.is_drained() || is_late(lane);
        for lane in Vec::from_iter(self.lanes.draining.extract_if(.., is_over)) {
            self.destroy(lane);
            moved = true;
        }
        self.due = self.lanes.iter().filter_map(deadline).min();
        moved
    }

    /// Gives the last frames a moment to leave, and then ends every lane.
    pub(super) fn close_all(&mut self) {
        self.settle(|verbs| verbs.lingering.is_empty());
        self.stop_all_lingering();
        self.settle(|verbs| verbs.lanes.draining.is_empty());
        self.destroy_all();
    }

    /// Drives the closing lanes alone, until `done` or for a short wait.
    fn settle(&mut self, done: impl Fn(&Verbs) -> bool) {
        let until = Instant::now() + self.short_wait();
        while !done(self) && Instant::now() < until {
            self.post_staged();
            self.heed_events();
            let reaped = self.reap(|_, _| {});
            if !self.tend_closing(reaped < usize::from(COMPLETIONS_PER_POLL)) && reaped == 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

fn deadline(lane: &Lane) -> Option<Instant> {
    match lane.phase {
        Phase::Lingering(until) | Phase::Draining(until) => Some(until),
        Phase::Offered | Phase::Open | Phase::Lost => None,
    }
}
