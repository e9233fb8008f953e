//! An endpoint for embedders that cannot promise to poll, or to stay on one thread.

mod helper;
mod lock;

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use helper::{Signals, Snooze};
pub use lock::Guard;
use lock::Lock;

use crate::{Completion, Endpoint, Kind, OpId, OpenError, Operation, Rejected};

/// A run of submissions this long is polled, so that a flood keeps moving.
const LONGEST_RUN: u32 = 256;
/// A longer run than this is a burst, and the next run is expected to be one too.
const SHORT_RUN: u32 = 2;
/// How many submissions leave at once after the caller was seen to submit and walk away.
const AFTER_DESERTION: u32 = 8;
/// Past this size a message is likely to need further polls at both ends.
const LARGE: usize = 16 << 10;
/// While nothing is staged, one poll in this many reads the clock to see if the helper will wake.
const POLLS_PER_SNOOZE: u32 = 256;

/// What a [`Guarded`] holds: an [`Attended`] endpoint, and whatever else its guard should cover.
pub trait Embedder: Send + 'static {
    /// The endpoint.
    fn attended(&mut self) -> &mut Attended;

    /// Runs on the helper thread after each of its polls, from [`Guarded::hand_over`] until
    /// [`Attended::nobody_waits`]. It can reap completions and wake whoever waits for them.
    #[doc(hidden)]
    fn helped(&mut self) {}
}

impl Embedder for Attended {
    fn attended(&mut self) -> &mut Attended {
        self
    }
}

/// An endpoint that any thread may use, and that keeps moving when none does.
///
/// A helper thread takes over an endpoint that is left unpolled: within about a millisecond if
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
    helper: Mutex<Option<JoinHandle<()>>>,
    /// A forked child has no helper to wait for.
    process: u32,
}

impl<T: Embedder> Guarded<T> {
    /// Starts the helper thread. `embed` builds what the guard covers around the endpoint.
    pub fn new(
        mut endpoint: Endpoint,
        embed: impl FnOnce(Attended) -> T,
    ) -> Result<Guarded<T>, OpenError> {
        const ACTION: &str = "start the helper thread";
        // These callers give no sign that a burst is over, so its tail would wait for their next poll.
        endpoint.wire.stop_packing();
        let descriptor = endpoint.descriptor()?.try_clone_to_owned();
        let descriptor = descriptor.map_err(OpenError::system(ACTION))?;
        let signals = Arc::new(Signals::new().map_err(OpenError::system(ACTION))?);
        let lock = Arc::new(Lock::new(embed(Attended {
            endpoint,
            signals: signals.clone(),
            snooze: Snooze::new(),
            run: 0,
            at_once: 1,
            skipped: false,
        })));
        let shared = (lock.clone(), signals.clone());
        let helper = helper::without_signals(|| {
            thread::Builder::new()
                .name("spinwire-helper".into())
                .spawn(move || helper::run(&shared.0, &shared.1, &descriptor))
        });
        Ok(Guarded {
            lock,
            signals,
            helper: Mutex::new(Some(helper.map_err(OpenError::system(ACTION))?)),
            process: std::process::id(),
        })
    }
}

impl<T> Guarded<T> {
    /// Takes the guard. For the thread that mostly uses it, that is a few plain instructions.
    /// A thread that already holds it must not take it again.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        match self.lock.lock_as_favourite() {
            Some(guard) => guard,
            None => self.lock_slowly(),
        }
    }

    #[cold]
    #[inline(never)]
    fn lock_slowly(&self) -> Guard<'_, T> {
        // Before, so that a busy helper lets go; after, in case it has only just begun.
        self.signals.relieve();
        let guard = self.lock.lock();
        self.signals.relieve();
        guard
    }

    /// Takes the guard unless some thread, this one or the helper included, holds it.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock.try_lock().inspect(|_| self.signals.relieve())
    }

    /// Has the helper take over now, because the caller is about to sleep until
    /// [`Embedder::helped`] wakes it. Call it without the guard.
    #[doc(hidden)]
    pub fn hand_over(&self) {
        self.signals.summon();
    }

    /// Ends the helper thread, as dropping does. The endpoint then moves only when it is polled.
    #[doc(hidden)]
    pub fn dismiss_helper(&self) {
        let helper = self.helper.lock().ok().and_then(|mut helper| helper.take());
        if self.process != std::process::id() {
            return std::mem::forget(helper);
        }
        self.signals.stop();
        if helper.is_some_and(|helper| helper.join().is_err()) {
            tracing::error!("the helper thread panicked");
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
        self.dismiss_helper();
    }
}

/// The endpoint inside a [`Guarded`]. It tells the helper what its callers leave undone.
///
/// A lone send leaves at once. Over a network, the sends of a burst are staged and leave together.
#[derive(Debug)]
pub struct Attended {
    endpoint: Endpoint,
    signals: Arc<Signals>,
    snooze: Snooze,
    /// How many outbound operations have been submitted since the last poll.
    run: u32,
    /// How many of a run's first operations leave at once.
    at_once: u32,
    /// Whether the last run was ended by reaping alone.
    skipped: bool,
}

impl Attended {
    /// As [`Endpoint::submit`].
    #[inline(always)]
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        let inbound = matches!(
            operation.kind,
            Kind::Receive | Kind::ReceiveMany | Kind::Peek
        );
        let large = operation.memory.len() > LARGE;
        let id = self.endpoint.submit(operation)?;
        if !inbound {
            self.run += 1;
            if self.run <= self.at_once || self.run >= LONGEST_RUN {
                self.send_now();
            } else {
                self.signals.note_staged();
            }
        }
        if large {
            self.signals.note_staged();
        }
        Ok(id)
    }

    #[inline(never)]
    fn send_now(&mut self) {
        if self.run >= LONGEST_RUN {
            self.poll();
        } else {
            self.endpoint.push();
        }
        if self.endpoint.has_unsent() {
            self.signals.note_staged();
        }
    }

    /// As [`Endpoint::poll`].
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let moved = self.endpoint.poll();
        let signals = &*self.signals;
        let polls = signals.polls.load(Relaxed);
        signals.polls.store(polls.wrapping_add(1), Relaxed);
        self.skipped = false;
        if self.run > 0 {
            self.at_once = u32::from(self.run <= SHORT_RUN);
            self.run = 0;
        }
        if signals.staged.load(Relaxed) {
            signals.staged.store(self.endpoint.has_unsent(), Relaxed);
            self.snooze.press(signals);
        } else if polls.is_multiple_of(POLLS_PER_SNOOZE) && !moved {
            self.snooze.press(signals);
        }
        moved
    }

    /// Lets a caller reap with no poll, if completions are ready and no send waits for one.
    #[doc(hidden)]
    #[inline(always)]
    pub fn skip_poll(&mut self) -> bool {
        // A caller that only sends and reaps still has to poll every other time.
        let allowed = if self.skipped { 0 } else { self.at_once };
        let skips = self.endpoint.core.has_completion() && self.run <= allowed;
        if skips {
            self.skipped |= std::mem::take(&mut self.run) > 0;
        }
        skips
    }

    /// As [`Endpoint::next_completion`].
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.endpoint.next_completion()
    }

    /// Ends what [`Guarded::hand_over`] began: every sleeper has been woken.
    #[doc(hidden)]
    pub fn nobody_waits(&mut self) {
        self.signals.awaited.store(false, Relaxed);
    }

    /// The helper has had to take over.
    fn note_desertion(&mut self) {
        if std::mem::take(&mut self.run) > 0 {
            self.at_once = AFTER_DESERTION;
        }
        self.signals.staged.store(false, Relaxed);
    }
}

impl Deref for Attended {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

/// The rest of the endpoint's methods. Whatever they do is taken to need a poll.
impl AsMut<Endpoint> for Attended {
    fn as_mut(&mut self) -> &mut Endpoint {
        self.signals.note_staged();
        &mut self.endpoint
    }
}
