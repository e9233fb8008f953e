//! What a thread does between polls that find nothing.

use std::time::{Duration, Instant};

use crate::{Completion, Endpoint, Idle};

/// How long the yield and sleep policies spin first. It covers a round trip on a fast network.
const SPIN: Duration = Duration::from_micros(50);
/// Most waits are over before the first clock reading.
const TURNS_PER_CLOCK_READ: u32 = 64;
/// How many short turns follow a poll that has found nothing in shared memory.
const GLANCES: u32 = 16;
/// Likewise for a caller that has nothing else to look at between polls.
const WAITING_GLANCES: u32 = 96;

#[inline(always)]
fn look(endpoint: &mut Endpoint, glances: u32) -> bool {
    endpoint.poll() || endpoint.has_only_shm() && endpoint.spin(glances)
}

/// Polls an endpoint under an [`Idle`] policy.
#[derive(Clone, Debug)]
pub struct Idler {
    policy: Idle,
    /// Turns since there was work. It stops counting once the spinning is over.
    turns: u32,
    spin_ends: Instant,
}

impl Idler {
    const RESTING: u32 = u32::MAX;

    /// An idler that starts out spinning.
    pub fn new(policy: Idle) -> Idler {
        Idler {
            policy,
            turns: 0,
            spin_ends: Instant::now(),
        }
    }

    /// Polls once. If nothing has happened for a while, it then yields, or sleeps until the
    /// endpoint has work or its [`Waker`](crate::Waker) is used.
    #[inline]
    pub fn poll(&mut self, endpoint: &mut Endpoint) {
        if self.should_sleep(look(endpoint, GLANCES)) {
            endpoint.sleep(None);
        }
    }

    /// Polls until an operation ends.
    #[inline(always)]
    pub fn wait(&mut self, endpoint: &mut Endpoint) -> Completion {
        loop {
            if let Some(done) = endpoint.next_completion() {
                return done;
            } else if self.should_sleep(look(endpoint, WAITING_GLANCES)) {
                endpoint.sleep(None);
            }
        }
    }

    /// As [`poll`](Self::poll), but never sleeps past `deadline`.
    #[inline]
    pub fn poll_until(&mut self, endpoint: &mut Endpoint, deadline: Instant) {
        if self.should_sleep(look(endpoint, GLANCES)) {
            endpoint.sleep(Some(deadline.saturating_duration_since(Instant::now())));
        }
    }

    /// Records a turn. Yields here if the policy asks for that, and leaves sleeping to the caller.
    #[inline]
    pub(crate) fn should_sleep(&mut self, found_work: bool) -> bool {
        if found_work {
            self.turns = 0;
            return false;
        }
        self.turns = self.turns.saturating_add(1);
        self.turns >= TURNS_PER_CLOCK_READ && self.rest()
    }

    #[cold]
    fn rest(&mut self) -> bool {
        match (self.policy, self.turns) {
            (Idle::Spin, _) => self.turns = 0,
            (Idle::Yield, Self::RESTING) => std::thread::yield_now(),
            (Idle::Sleep, Self::RESTING) => return true,
            (_, TURNS_PER_CLOCK_READ) => self.spin_ends = Instant::now() + SPIN,
            (_, turns) => {
                if turns.is_multiple_of(TURNS_PER_CLOCK_READ) && Instant::now() >= self.spin_ends {
                    self.turns = Self::RESTING;
                }
            }
        }
        false
    }
}
