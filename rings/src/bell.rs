//! Lets a ring's consumer sleep without missing a push.

use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::{AtomicBool, fence};

/// Tells producers when a consumer needs waking. How it sleeps is up to the caller, but a wake that
/// comes just before the sleep must end it, as with an eventfd or `Thread::unpark`.
#[derive(Default)]
pub struct Bell {
    armed: AtomicBool,
}

impl Bell {
    /// For the consumer: calls `sleep`, unless `is_ready` finds work once producers have been told.
    pub fn sleep_unless(&self, is_ready: impl FnOnce() -> bool, sleep: impl FnOnce()) {
        self.armed.store(true, Relaxed);
        // With the fence in `ring`: either the producer sees the flag, or we see its push.
        fence(SeqCst);
        if !is_ready() {
            sleep();
        }
        self.armed.store(false, Relaxed);
    }

    /// For a producer, after its push: calls `wake` if the consumer may be asleep.
    #[inline]
    pub fn ring(&self, wake: impl FnOnce()) {
        fence(SeqCst);
        if self.armed.load(Relaxed) && self.armed.swap(false, Relaxed) {
            wake();
        }
    }
}
