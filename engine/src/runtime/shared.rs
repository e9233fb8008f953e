//! An endpoint for callers that share it between threads, or leave it unpolled for long.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{process, thread};

use rustix::event::{PollFd, PollFlags, poll};

use crate::api::DROP_PATIENCE;
use crate::{Endpoint, OpenError, Waker};

/// How often the helper looks whether the application has left. Each look can take the CPU from a
/// rank that is bound to one, so it is rare next to a message and short next to a timeout.
const LOOK_PERIOD: Duration = Duration::from_millis(4);

/// An [`Endpoint`] behind a lock, with a helper thread that polls it while nobody else does.
///
/// MPI hands over a small message and may then compute for minutes. Within a few milliseconds the
/// helper takes over: it sends what is staged, answers handshakes and moves transfers, and sleeps
/// in between. It never reaps. While the application keeps calling, the lock is uncontended.
///
/// ```
/// use spinwire::{Config, Endpoint, SharedEndpoint};
///
/// let shared = SharedEndpoint::new(Endpoint::open(Config::default())?)?;
/// let mut endpoint = shared.lock();
/// endpoint.poll();
/// assert!(endpoint.next_completion().is_none());
/// # Ok::<(), spinwire::OpenError>(())
/// ```
pub struct SharedEndpoint {
    inner: Arc<Inner>,
    helper: Option<thread::JoinHandle<()>>,
    /// A forked child has no helper, and perhaps a copy of a held lock.
    process: u32,
}

struct Inner {
    state: Mutex<State>,
    /// Signalled when the threads in `wait` should look again.
    news: Condvar,
    waker: Waker,
}

struct State {
    endpoint: Endpoint,
    /// Whether the application has taken the lock since the helper last looked.
    used: bool,
    /// Whether the helper is on the endpoint's descriptor, which any call on the endpoint disarms.
    helper_asleep: bool,
    waiters: usize,
    stopping: bool,
}

impl SharedEndpoint {
    /// Wraps `endpoint`, and starts the helper.
    pub fn new(mut endpoint: Endpoint) -> Result<SharedEndpoint, OpenError> {
        let failed = || OpenError::system("start the progress thread");
        let descriptor = endpoint
            .descriptor()?
            .try_clone_to_owned()
            .map_err(failed())?;
        let waker = endpoint.waker()?;
        let state = State {
            endpoint,
            used: false,
            helper_asleep: false,
            waiters: 0,
            stopping: false,
        };
        let inner = Arc::new(Inner {
            state: Mutex::new(state),
            news: Condvar::new(),
            waker,
        });
        let for_helper = inner.clone();
        let helper = thread::Builder::new().name("spinwire-helper".into());
        let helper = helper
            .spawn(move || for_helper.help(&descriptor))
            .map_err(failed())?;
        Ok(SharedEndpoint {
            inner,
            helper: Some(helper),
            process: process::id(),
        })
    }

    /// Takes the endpoint for this thread.
    #[inline]
    pub fn lock(&self) -> EndpointGuard<'_> {
        let mut state = self.inner.lock();
        state.used = true;
        EndpointGuard {
            state,
            inner: &self.inner,
        }
    }

    /// Sleeps, without the lock, until there is a completion to reap or `timeout` has passed.
    /// Returns whether there is one. The helper polls meanwhile.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut state = self.inner.lock();
        state.waiters += 1;
        self.helper
            .iter()
            .for_each(|helper| helper.thread().unpark());
        let is_empty = |state: &mut State| !state.endpoint.has_completion();
        let woken = self.inner.news.wait_timeout_while(state, timeout, is_empty);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
        state.endpoint.has_completion()
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        let Some(helper) = self.helper.take() else {
            return;
        };
        if self.process != process::id() {
            return std::mem::forget(helper);
        }
        // io_uring ends a request with the thread that submitted it, so the helper goes last.
        let mut state = self.inner.lock();
        let _ = state.endpoint.close(Instant::now() + DROP_PATIENCE);
        state.stopping = true;
        drop(state);
        self.inner.waker.wake();
        helper.thread().unpark();
        drop(helper.join());
    }
}

impl Inner {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn help(&self, descriptor: &OwnedFd) {
        loop {
            let mut state = match self.state.try_lock() {
                Ok(state) => state,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => {
                    // A thread in `wait` holds the lock for a moment after it has called the helper.
                    thread::park_timeout(LOOK_PERIOD);
                    continue;
                }
            };
            if state.stopping {
                return;
            }
            let moved = state.endpoint.poll();
            let stays_in_charge = !std::mem::take(&mut state.used) || state.waiters > 0;
            state.helper_asleep = stays_in_charge && !moved && state.endpoint.arm();
            self.tell_waiters(&state);
            let asleep = state.helper_asleep;
            drop(state);
            if asleep {
                // A signal ends the wait early, like any other wake-up.
                let _ = poll(&mut [PollFd::new(descriptor, PollFlags::IN)], None);
            } else if !stays_in_charge {
                thread::park_timeout(LOOK_PERIOD);
            }
        }
    }

    #[inline]
    fn tell_waiters(&self, state: &State) {
        if state.waiters > 0 && state.endpoint.has_completion() {
            self.news.notify_all();
        }
    }
}

/// The endpoint of a [`SharedEndpoint`], for as long as this is held.
pub struct EndpointGuard<'a> {
    state: MutexGuard<'a, State>,
    inner: &'a Inner,
}

impl Deref for EndpointGuard<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.state.endpoint
    }
}

impl DerefMut for EndpointGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.state.endpoint
    }
}

impl Drop for EndpointGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if std::mem::take(&mut self.state.helper_asleep) {
            self.inner.waker.wake();
        }
        self.inner.tell_waiters(&self.state);
    }
}
