//! State that a whole process shares, and that a forked child does not inherit.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A value behind a lock, for a `static`. A forked child starts with a new one, because the thread that held
/// its parent's lock, or that the value stands for, is not there.
pub(crate) struct Global<T: 'static>(AtomicPtr<(u32, Mutex<T>)>);

impl<T: Default + Send> Global<T> {
    pub const fn new() -> Global<T> {
        Global(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&self) -> MutexGuard<'static, T> {
        let process = std::process::id();
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or comes from the box below, which is never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|it| it.0 == process) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let new = Box::into_raw(Box::new((process, Mutex::default())));
            // A thread that loses this race leaks its box, once.
            _ = (self.0).compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
    }
}

#[test]
fn a_forked_child_has_its_own_value_though_the_parent_holds_the_lock() {
    static COUNT: Global<i32> = Global::new();
    let mut held = COUNT.lock();
    *held = 7;
    let mut status = -1;
    // SAFETY: the child only allocates, which glibc allows, and then exits with no clean-up.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(20);
                libc::_exit(*COUNT.lock())
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    drop(held);
    assert_eq!((status, *COUNT.lock()), (0, 7));
}
