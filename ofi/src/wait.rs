//! Blocking on a queue or a counter, in one of our calls or on its descriptor.
//!
//! A sleeper hands its endpoints to their progress threads, which ring its bell when there is news.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::thread::futex;

use crate::boundary::{locked, put};
use crate::endpoint::Members;
use crate::error::{Errno, Result};
use crate::sys::*;

/// How long a blocking call polls before it sleeps: about what a sleep would cost.
const SPIN: Duration = Duration::from_micros(60);
/// The kernel restarts a sleep that has no limit after a handler with `SA_RESTART`, so each has one.
const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 3600);

/// What the callers that block on one queue or counter sleep on: its bell.
pub struct WaitObject {
    kind: fi_wait_obj,
    /// How often it has rung. Sleepers wait on this word.
    rings: AtomicU32,
    sleepers: AtomicU32,
    /// Made when the application first asks for it.
    descriptor: Mutex<Option<spinwire::Bell>>,
}

impl WaitObject {
    pub fn new(kind: fi_wait_obj) -> Result<Arc<WaitObject>> {
        let kind = match kind {
            FI_WAIT_UNSPEC => FI_WAIT_FD,
            FI_WAIT_NONE | FI_WAIT_FD | FI_WAIT_YIELD => kind,
            _ => return Err(Errno::NOT_IMPLEMENTED),
        };
        Ok(Arc::new(WaitObject {
            kind,
            rings: AtomicU32::new(0),
            sleepers: AtomicU32::new(0),
            descriptor: Mutex::default(),
        }))
    }

    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            let _ = futex::wake(&self.rings, futex::Flags::PRIVATE, i32::MAX as u32);
        }
        if let Some(descriptor) = &*locked(&self.descriptor) {
            descriptor.ring();
        }
    }

    /// `FI_GETWAIT` and `FI_GETWAITOBJ`.
    ///
    /// # Safety
    /// `out` must be null or point at an `int`.
    pub unsafe fn control(&self, command: u32, out: *mut c_void) -> Result {
        let value = match command {
            FI_GETWAITOBJ => self.kind as c_int,
            FI_GETWAIT => self.descriptor()?,
            _ => return Err(Errno::NOT_IMPLEMENTED),
        };
        // SAFETY: the contract is the same.
        unsafe { put(out.cast(), value) }
    }

    fn descriptor(&self) -> Result<c_int> {
        Errno::NO_DATA.unless(self.kind == FI_WAIT_FD)?;
        let made = &mut *locked(&self.descriptor);
        let descriptor = match made {
            Some(descriptor) => descriptor,
            none => none.insert(spinwire::Bell::new()?),
        };
        Ok(descriptor.as_fd().as_raw_fd())
    }

    /// `fi_trywait`: unless `has_news`, the next news will make the descriptor readable.
    pub fn try_wait(
        self: &Arc<Self>,
        members: &Members,
        has_news: impl FnOnce() -> bool,
    ) -> Result {
        Errno::INVALID.unless(self.kind == FI_WAIT_FD)?;
        self.descriptor()?;
        if let Some(descriptor) = &*locked(&self.descriptor) {
            descriptor.silence();
        }
        members.each(|state| state.ring_on_news(self));
        Errno::AGAIN.unless(!has_news())?;
        members.hand_over();
        Ok(())
    }

    /// Repeats `attempt` until it gives something, or for `timeout` ms if that is not negative.
    /// A signal handler that runs while it sleeps ends it too.
    pub fn wait<T>(
        self: &Arc<Self>,
        members: &Members,
        timeout: c_int,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let limit = u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis);
        let first = attempt();
        if first.is_some() || limit.is_zero() {
            return first.ok_or(Errno::TIMED_OUT);
        }
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            let sleeps = waited > SPIN && self.kind != FI_WAIT_YIELD;
            let rings = sleeps.then(|| {
                let rings = self.rings.load(SeqCst);
                members.each(|state| state.ring_on_news(self));
                rings
            });
            let outcome = attempt();
            if outcome.is_some() || waited >= limit {
                return outcome.ok_or(Errno::TIMED_OUT);
            }
            if let Some(rings) = rings {
                members.hand_over();
                self.sleep(rings, limit - waited)?;
            }
        }
    }

    /// Sleeps unless the bell has rung since its count was `rings`.
    fn sleep(&self, rings: u32, timeout: Duration) -> Result {
        let timeout = Timespec::try_from(timeout.min(LONGEST_SLEEP)).ok();
        self.sleepers.fetch_add(1, SeqCst);
        let woken = futex::wait(&self.rings, futex::Flags::PRIVATE, rings, timeout.as_ref());
        self.sleepers.fetch_sub(1, SeqCst);
        Errno::INTERRUPTED.unless(woken != Err(rustix::io::Errno::INTR))
    }
}
