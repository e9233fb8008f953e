//! A lock that costs its usual holder no atomic instruction.
//!
//! An atomic exchange waits for every earlier store, and a store into a shared ring is a cache
//! miss: an ordinary mutex would serialise a burst of small messages. So one favoured thread takes
//! this lock with a plain store and a plain load. Any other thread takes a mutex, withdraws the
//! favour, and pays for both sides' ordering with `membarrier`.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

/// How many turns in a row earn the favour, so that threads which alternate just share the mutex.
const STREAK: u32 = 256;

static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

/// Until this has succeeded, every lock is a plain mutex. It may block for some milliseconds.
pub(super) fn enable_favour() {
    if !HAS_BARRIER.load(Relaxed) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    {
        HAS_BARRIER.store(true, Release);
    }
}

/// Not zero, and different on every live thread.
#[inline(always)]
fn this_thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        let block: usize;
        // SAFETY: the ABI keeps the address of the thread's control block in its first word.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, readonly, preserves_flags));
        }
        block
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

#[derive(Default)]
struct Streak {
    thread: usize,
    turns: u32,
}

pub(super) struct Lock<T> {
    /// Set once: a thread that lost the favour could still be about to write `inside`.
    favourite: AtomicUsize,
    /// Whether the favourite may skip the mutex. It changes only under the mutex.
    favoured: AtomicBool,
    /// Whether the favourite holds the lock without the mutex. Only the favourite writes it.
    inside: AtomicBool,
    mutex: Mutex<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Sole access to what a [`Guarded`](crate::Guarded) holds, until it is dropped.
#[must_use]
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    mutex: Option<MutexGuard<'a, Streak>>,
    value: PhantomData<&'a mut T>,
}

impl<T: std::fmt::Debug> std::fmt::Debug for Guard<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        T::fmt(self, f)
    }
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Lock<T> {
        Lock {
            favourite: AtomicUsize::new(0),
            favoured: AtomicBool::new(false),
            inside: AtomicBool::new(false),
            mutex: Mutex::default(),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    fn guard<'a>(&'a self, mutex: Option<MutexGuard<'a, Streak>>) -> Guard<'a, T> {
        Guard {
            lock: self,
            mutex,
            value: PhantomData,
        }
    }

    /// Succeeds only for the favourite, while nobody else has wanted the lock.
    #[inline(always)]
    pub fn lock_as_favourite(&self) -> Option<Guard<'_, T>> {
        if self.favourite.load(Relaxed) != this_thread() || self.inside.load(Relaxed) {
            return None;
        }
        self.inside.store(true, Relaxed);
        // The barrier in `withdraw_favour` turns this into a full fence when it matters.
        compiler_fence(SeqCst);
        if self.favoured.load(Acquire) {
            return Some(self.guard(None));
        }
        self.inside.store(false, Release);
        None
    }

    pub fn lock(&self) -> Guard<'_, T> {
        let mut streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.withdraw_favour();
        while self.inside.load(Acquire) {
            std::thread::yield_now();
        }
        let thread = this_thread();
        streak.turns = if streak.thread == thread {
            streak.turns.saturating_add(1)
        } else {
            0
        };
        streak.thread = thread;
        if streak.turns >= STREAK && HAS_BARRIER.load(Acquire) && self.favourite.load(Relaxed) == 0
        {
            self.favourite.store(thread, Relaxed);
        }
        self.guard(Some(streak))
    }

    /// Never waits, and does not break the favourite's streak.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.inside.load(Relaxed) {
            return None;
        }
        let streak = match self.mutex.try_lock() {
            Ok(streak) => streak,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return None,
        };
        self.withdraw_favour();
        (!self.inside.load(Acquire)).then(|| self.guard(Some(streak)))
    }

    /// Afterwards, either `inside` shows the favourite or the favourite will take the mutex.
    fn withdraw_favour(&self) {
        if self.favoured.load(Relaxed) {
            self.favoured.store(false, SeqCst);
            if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
                self.favoured.store(true, SeqCst);
                panic!("membarrier stopped working: {error}");
            }
        }
    }

    #[inline(never)]
    fn release_mutex(&self, streak: MutexGuard<'_, Streak>) {
        let thread = this_thread();
        if streak.turns >= STREAK
            && streak.thread == thread
            && self.favourite.load(Relaxed) == thread
        {
            self.favoured.store(true, Relaxed);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.mutex.take() {
            None => self.lock.inside.store(false, Release),
            Some(streak) => self.lock.release_mutex(streak),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_favourite_and_an_intruder_exclude_each_other() {
        enable_favour();
        let (lock, done) = (Lock::new(0u64), AtomicBool::new(false));
        let add = |mut guard: Guard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
        let (mut turns, mut favoured) = (0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for round in 0..500 {
                    std::thread::sleep(std::time::Duration::from_micros(100));
                    let tried = (round % 2 == 0).then(|| lock.try_lock()).flatten();
                    add(tried.unwrap_or_else(|| lock.lock()));
                }
                done.store(true, Release);
            });
            while !done.load(Acquire) {
                let quick = lock.lock_as_favourite();
                favoured += u64::from(quick.is_some());
                add(quick.unwrap_or_else(|| lock.lock()));
                turns += 1;
            }
        });
        assert_eq!(*lock.lock(), turns + 500);
        assert!(favoured > 0, "the short way was never taken");
    }
}
