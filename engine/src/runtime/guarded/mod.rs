//! An endpoint for embedders that cannot promise to poll, or to stay on one thread.

mod attended;
mod backoff;
mod collectives;
mod lock;
mod pacer;
mod poller;
mod progress;

use std::fmt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

pub use attended::Attended;
pub use backoff::Backoff;
pub use lock::Guard;
use lock::Lock;
use progress::Signals;

use crate::process::spawn_unsignalled;
use crate::{Endpoint, Idle, OpenError, Placement};

/// What a [`Guarded`] holds: an [`Attended`] endpoint, and whatever else its guard should cover.
pub trait Embedder: Send + 'static {
    /// The endpoint.
    fn attended(&mut self) -> &mut Attended;

    /// Runs on the progress thread after each of its polls, from [`Guarded::hand_over`] until
    /// [`Attended::nobody_waits`]. It can reap completions and wake whoever waits for them.
    fn progressed(&mut self) {}
}

impl Embedder for Attended {
    fn attended(&mut self) -> &mut Attended {
        self
    }
}

/// An endpoint that any thread may use, and that keeps moving when none does.
///
/// A progress thread takes over an endpoint that is left unpolled: within about a millisecond if
/// sends are staged, and otherwise within ten. It uses no CPU while nothing arrives.
///
/// ```
/// use spinwire::{Config, Endpoint, Guarded, Operation, Tag};
///
/// let open = || Endpoint::open(Config::default().listen(([127, 0, 0, 1], 0).into()));
/// let (sender, mut receiver) = (Guarded::new(open()?, |attended| attended)?, open()?);
/// let peer = sender.lock().as_mut().peer(receiver.address())?;
/// let hello = receiver.domain().pool().copy_of(b"hello")?;
/// sender.lock().submit(Operation::send(peer, Tag(7), hello))?;
/// // The sender is never polled.
/// receiver.receive(None, Tag(7), receiver.buffer(64)?)?;
/// let received = loop {
///     receiver.poll();
///     if let Some(done) = receiver.next_completion() {
///         break done;
///     }
/// };
/// assert_eq!(received.bytes(), b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Guarded<T = Attended> {
    lock: Arc<Lock<T>>,
    signals: Arc<Signals>,
    progress: Mutex<Option<JoinHandle<()>>>,
    /// A forked child has no progress thread to wait for.
    process: u32,
}

impl<T: Embedder> Guarded<T> {
    /// Starts the progress thread. `embed` builds what the guard covers around the endpoint.
    pub fn new(
        endpoint: Endpoint,
        embed: impl FnOnce(Attended) -> T,
    ) -> Result<Guarded<T>, OpenError> {
        Guarded::with_poller(endpoint, None, embed)
    }

    /// As [`new`](Guarded::new), but with a placement the progress thread is a pinned poller. Unless
    /// its policy is to sleep, it then takes over a transfer within some tens of microseconds.
    pub fn with_poller(
        mut endpoint: Endpoint,
        poller: Option<Placement>,
        embed: impl FnOnce(Attended) -> T,
    ) -> Result<Guarded<T>, OpenError> {
        const ACTION: &str = "start the progress thread";
        let descriptor = endpoint.descriptor()?.try_clone_to_owned();
        let descriptor = descriptor.map_err(OpenError::system(ACTION))?;
        let signals = Arc::new(Signals::new().map_err(OpenError::system(ACTION))?);
        let lock = Arc::new(Lock::new(embed(Attended::new(endpoint, signals.clone()))));
        let shared = (lock.clone(), signals.clone());
        let (pinned, outcome) = mpsc::channel();
        let run = move || {
            let _ = pinned.send(poller.map_or(Ok(()), |it| it.pin()));
            match poller.map(|it| it.idle) {
                None | Some(Idle::Sleep) => progress::run(&shared.0, &shared.1, &descriptor),
                Some(idle) => poller::run(&shared.0, &shared.1, idle),
            }
        };
        let name = poller.map_or("spinwire-helper", |_| "spinwire-poller");
        let progress = spawn_unsignalled(name, run);
        let guarded = Guarded {
            lock,
            signals,
            progress: Mutex::new(Some(progress.map_err(OpenError::system(ACTION))?)),
            process: std::process::id(),
        };
        if let Some(Ok(Err(error))) = poller.map(|_| outcome.recv()) {
            return Err(OpenError::system("start a poller")(error));
        }
        Ok(guarded)
    }

    /// Sends what is held back, as the process exits without closing the endpoint.
    ///
    /// It says no goodbye: to its peers a process that did not close has died. Nor does it wait for
    /// the guard, which the exiting thread itself may hold. In a forked child it does nothing.
    pub fn push_at_exit(&self) {
        if self.process == std::process::id() {
            self.stop_progress_thread();
            if let Some(mut held) = self.try_lock() {
                held.attended().endpoint.push();
            }
        }
    }
}

impl<T> Guarded<T> {
    /// Takes the guard. For the thread that mostly uses it, that is a few plain instructions.
    /// A thread that already holds it must not take it again. Nor may a forked child, which lacks the
    /// thread that may have held it.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        match self.lock.lock_as_favourite() {
            Some(guard) => guard,
            None => self.lock_slowly(),
        }
    }

    /// Runs `action` under the guard. It compiles to less than [`lock`](Guarded::lock), which matters
    /// for calls as short as a small send.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        match self.lock.lock_as_favourite() {
            Some(mut guard) => action(&mut guard),
            None => self.with_slowly(action),
        }
    }

    #[cold]
    #[inline(never)]
    fn with_slowly<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut self.lock_slowly())
    }

    #[cold]
    #[inline(never)]
    fn lock_slowly(&self) -> Guard<'_, T> {
        // Before, so that a busy progress thread lets go; after, in case it has only just begun.
        self.signals.relieve();
        let guard = self.lock.lock();
        self.signals.relieve();
        guard
    }

    /// Takes the guard unless some thread, this one or the progress thread included, holds it.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock.try_lock().inspect(|_| self.signals.relieve())
    }

    /// Has the progress thread take over now, because the caller is about to sleep until
    /// [`Embedder::progressed`] wakes it. Call it without the guard.
    pub fn hand_over(&self) {
        self.signals.summon();
    }

    /// Ends the progress thread, as dropping does. The endpoint then moves only when it is polled.
    pub fn stop_progress_thread(&self) {
        let progress = self
            .progress
            .lock()
            .ok()
            .and_then(|mut progress| progress.take());
        if self.process != std::process::id() {
            return std::mem::forget(progress);
        }
        self.signals.stop();
        if progress.is_some_and(|progress| progress.join().is_err()) {
            crate::log::error!("the progress thread panicked");
        }
    }
}

impl<T> fmt::Debug for Guarded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guarded").finish_non_exhaustive()
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        self.stop_progress_thread();
    }
}
