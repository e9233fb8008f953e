//! The turn, in which the transports and the protocol each do what they can.

use std::time::Instant;

use crate::Endpoint;

/// # Polling
impl Endpoint {
    /// Runs one bounded turn: sends what is staged, reads and matches what has arrived, retries
    /// parked work, fires deadlines and moves collectives on. Returns whether anything moved.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        match self.collectives.is_open() {
            false => self.turn(),
            true => self.turn_with_collectives(),
        }
    }

    #[inline(always)]
    pub(super) fn turn(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        if self.protocol.has_work() | self.watch.is_full(self.turns)
            || (self.protocol.due().is_some() | self.wire.needs_clock())
                && self.clock.may_have_moved()
        {
            return self.full_turn();
        }
        self.quick_turns::<false>(1)
    }

    #[inline(never)]
    pub(super) fn spin_on_all(&mut self, turns: u32) -> bool {
        self.quick_turns::<false>(turns)
    }

    #[inline(never)]
    pub(super) fn spin_on_shm(&mut self, turns: u32) -> bool {
        self.quick_turns::<true>(turns)
    }

    #[inline(always)]
    fn quick_turns<const ONLY_SHM: bool>(&mut self, mut turns: u32) -> bool {
        let moved = loop {
            let moved = match ONLY_SHM {
                true => self.wire.turn_in_shm(&mut *self.protocol),
                false => self.wire.turn(&mut *self.protocol, false),
            };
            turns -= 1;
            if moved || turns == 0 || self.protocol.has_work() {
                break moved;
            }
        };
        if self.protocol.has_work() {
            self.advance() | moved
        } else {
            moved
        }
    }

    #[inline(never)]
    fn full_turn(&mut self) -> bool {
        match self.watch.is_wanted() {
            false => self.timed_turn(),
            true => self.watched_turn(),
        }
    }

    /// A turn that reads the clock.
    #[inline(never)]
    pub(super) fn timed_turn(&mut self) -> bool {
        let (now, ticked) = self.clock.read();
        let wire_due = self.wire.due().is_some_and(|due| due <= now);
        if wire_due {
            self.wire.fire_timers(now, &mut *self.protocol);
        }
        let thorough = std::mem::take(&mut self.thorough) | ticked | wire_due;
        let mut moved = self.wire.turn(&mut *self.protocol, thorough);
        if self.protocol.has_work() || self.protocol.due().is_some_and(|due| due <= now) {
            moved |= self.advance();
        }
        self.clock.expect(self.due());
        if moved {
            self.longest_turn = self.longest_turn.max(now.elapsed());
        }
        moved
    }

    /// Replies leave in the turn that prompted them.
    #[inline(never)]
    pub(super) fn advance(&mut self) -> bool {
        self.protocol.advance(&mut *self.wire) | self.send_staged()
    }

    /// A send that leaves whole ends here, before another turn can read its reply. Its caller then
    /// has the time to post a receive for that.
    #[inline(always)]
    pub(super) fn send_staged(&mut self) -> bool {
        self.wire.flush();
        self.protocol.flushed(&mut *self.wire)
    }

    /// Sends the frames of the operations that have ended, and the answers that their peers wait for.
    #[cold]
    #[inline(never)]
    pub(super) fn send_completed(&mut self) {
        if self.protocol.has_new_replies() {
            self.advance();
        } else {
            self.send_staged();
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.protocol.due().into_iter().chain(self.wire.due()).min()
    }

    /// Sends what is staged, and reads nothing. For a caller that will neither poll nor reap soon.
    pub fn push(&mut self) {
        self.send_staged();
    }
}
