//! Ending links. Memory that a link holds comes back only when its queue pair has been moved to
//! the error state, drained and destroyed.

use std::time::{Duration, Instant};

use super::link::{Link, Phase};
use super::{COMPLETIONS_PER_POLL, Verbs};
use crate::protocol::wire::Parting;

/// How long a closed link may take to send its last frames.
const LINGER: Duration = Duration::from_secs(2);
/// How long a drain may take, and the last frames of an endpoint that is closing. Some drivers
/// never report the last receive; destroying the queue pair stops the device all the same.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

impl Verbs {
    /// The protocol leaves a quarter of the cancel grace for a reset to take effect.
    fn short_wait(&self) -> Duration {
        LONGEST_WAIT.min(self.cancel_grace / 8)
    }

    /// Returns whether the link lingers. Its socket must then stay open until `next_parted` names
    /// it, or the peer would take the socket's end for a death before the goodbye had arrived.
    pub fn close(&mut self, slot: u32, how: Parting) -> bool {
        self.losses.retain(|&(lost, _)| lost != slot);
        let short_wait = self.short_wait();
        let Some(link) = self.links.open(slot).filter(|_| how == Parting::Graceful) else {
            self.reset(slot);
            return false;
        };
        link.held.values().for_each(|held| held.revoke(&self.keys));
        let now = Instant::now();
        link.phase = Phase::Lingering(
            now + if link.held.is_empty() {
                LINGER
            } else {
                short_wait
            },
        );
        self.lingering.push(slot);
        self.due = Some(now);
        true
    }

    /// A link's socket has ended. Returns whether the protocol had closed that link already.
    pub fn socket_ended(&mut self, slot: u32) -> bool {
        if self.lingering.contains(&slot) {
            self.stop_lingering(slot);
        }
        self.parted.contains(&slot)
    }

    pub fn next_parted(&mut self) -> Option<u32> {
        self.parted.pop()
    }

    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.due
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
        let Some(mut link) = self.links.remove(slot) else {
            return;
        };
        self.senders.retain(|&other| other != slot);
        if link.phase == Phase::Offered {
            return self.destroy(link);
        }
        link.held.values().for_each(|held| held.revoke(&self.keys));
        let until = Instant::now() + self.short_wait();
        link.begin_drain(&mut self.bell, until);
        self.links.draining.push(link);
        self.due = Some(self.due.map_or(until, |due| due.min(until)));
    }

    fn destroy(&mut self, mut link: Link) {
        self.queues.inbox.close_window(&link.credits);
        let held = std::mem::take(&mut link.held);
        drop(link);
        held.into_values().for_each(|held| held.end(&mut self.keys));
    }

    /// Destroys every queue pair at once. The protocol still hears of those that it had lost.
    pub(super) fn destroy_all(&mut self) {
        self.stop_all_lingering();
        for slot in self.links.slots() {
            self.reset(slot);
        }
        for link in std::mem::take(&mut self.links.draining) {
            self.destroy(link);
        }
        self.due = None;
    }

    /// Moves closing links on, and returns whether any did. Destroying a queue pair discards its
    /// completions, receive buffers included, so that waits for the queue to have been `emptied`.
    #[cold]
    pub(super) fn tend_closing(&mut self, emptied: bool) -> bool {
        let now = Instant::now();
        let is_late = |link: &Link| deadline(link).is_some_and(|until| until <= now);
        let mut moved = false;
        for slot in self.lingering.clone() {
            let Some(link) = self.links.get(slot) else {
                continue;
            };
            if is_late(link) || link.has_delivered(&mut self.bell).unwrap_or(true) {
                self.stop_lingering(slot);
                moved = true;
            }
        }
        let is_over = |link: &mut Link| emptied && link.is_drained() || is_late(link);
        for link in Vec::from_iter(self.links.draining.extract_if(.., is_over)) {
            self.destroy(link);
            moved = true;
        }
        self.due = self.links.iter().filter_map(deadline).min();
        moved
    }

    /// Gives the last frames a moment to leave, and then ends every link.
    pub fn shut_down(&mut self) {
        self.settle(|verbs| verbs.lingering.is_empty());
        self.stop_all_lingering();
        self.settle(|verbs| verbs.links.draining.is_empty());
        self.destroy_all();
    }

    /// Drives the closing links alone, until `done` or for a short wait.
    fn settle(&mut self, done: impl Fn(&Verbs) -> bool) {
        let until = Instant::now() + self.short_wait();
        while !done(self) && Instant::now() < until {
            self.flush();
            self.heed_events();
            let reaped = self.reap(|_, _| {});
            if !self.tend_closing(reaped < usize::from(COMPLETIONS_PER_POLL)) && reaped == 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

fn deadline(link: &Link) -> Option<Instant> {
    match link.phase {
        Phase::Lingering(until) | Phase::Draining(until) => Some(until),
        Phase::Offered | Phase::Open | Phase::Lost => None,
    }
}
