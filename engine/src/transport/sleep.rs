//! The one descriptor that every transport, timer and other thread can wake.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::bell::{AnyOf, Bell};

#[derive(Debug)]
pub(crate) struct Sleeper {
    set: AnyOf,
    timer: OwnedFd,
    timer_running: bool,
    pub bell: Arc<Bell>,
}

impl Sleeper {
    pub(super) fn new(sources: &[BorrowedFd<'_>]) -> io::Result<Sleeper> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let bell = Bell::new()?;
        let set = AnyOf::new([timer.as_fd(), bell.as_fd()])?;
        set.add(sources.iter().copied())?;
        Ok(Sleeper {
            set,
            timer,
            timer_running: false,
            bell: Arc::new(bell),
        })
    }

    /// Quietens the descriptor, and has it wake `after` a time. False if the bell had been rung.
    pub fn reset(&mut self, after: Option<Duration>) -> bool {
        if after.is_some() || self.timer_running {
            // Zero stops the timer. Setting it also clears an expiry that nobody has read.
            let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
            let value = Itimerspec {
                it_interval: Timespec::default(),
                it_value: timespec(after),
            };
            self.timer_running = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &value)
                .is_ok()
                && !after.is_zero();
        }
        !self.bell.silence()
    }

    /// A signal ends the wait early, which callers take as any other wake-up.
    pub fn wait(&self, timeout: Option<Duration>) {
        let _ = poll(
            &mut [PollFd::new(&self.set, PollFlags::IN)],
            timeout.map(timespec).as_ref(),
        );
    }
}

impl AsFd for Sleeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(u32::MAX.into()) as _,
        tv_nsec: duration.subsec_nanos().into(),
    }
}
