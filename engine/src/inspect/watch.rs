//! An endpoint's part in a look: it answers in a poll, and costs the other polls nothing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::lookout::{Lookout, Reach};
use super::meter::{self, Meter};
use super::shares::Shares;
use super::{Ask, EndpointSnapshot, State, Terms, call, locked, names};
use crate::bell::Bell;

/// One turn in this many is a full one, even if nothing asks for it.
const TURNS_PER_FULL_TURN: u32 = 1 << 12;
/// How often a watched program's call is noted, and for how long such a note counts.
const TRACE_PERIOD: Duration = Duration::from_millis(50);
const TRACE_LIFE: Duration = Duration::from_millis(400);
/// For how long an answer that came too late for one look will do for the next.
const ANSWER_LIFE: Duration = Duration::from_millis(1500);
const LONGEST_WATCH: Duration = Duration::from_secs(3600);
const FOREVER: Duration = Duration::from_secs(1 << 30);
const MOST_THREADS: usize = 64;

/// Puts an endpoint's [`State`] into the terms of the interface that its program uses.
pub trait Front: Send + Sync {
    /// That interface.
    fn terms(&self) -> Terms;

    /// The context of the operation that a blocking call waits for. It is called within a poll.
    fn awaited(&self) -> Option<u64> {
        None
    }

    /// Adds what only the front end knows. It is called on the lookout's thread, beside the program.
    fn translate(&self, state: &mut State);
}

/// How many sends there have been, by the number of bits in their length.
#[derive(Debug)]
pub(crate) struct Sizes([u64; 64]);

impl Sizes {
    pub const NONE: Sizes = Sizes([0; 64]);

    #[inline(always)]
    pub fn add(&mut self, len: usize) {
        self.0[(len << 1 | 1).ilog2() as usize] += 1;
    }

    #[cold]
    #[inline(never)]
    pub fn take_back(&mut self, len: usize) {
        self.0[(len << 1 | 1).ilog2() as usize] -= 1;
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn to_vec(&self) -> Vec<u64> {
        let len = self.0.iter().rposition(|&it| it > 0).map_or(0, |at| at + 1);
        self.0[..len].to_vec()
    }
}

#[derive(Default)]
struct Letters {
    /// With the time when the first that is unanswered came.
    ask: Option<(Ask, Instant)>,
    /// With the program's stack, and the time.
    answer: Option<(State, Vec<usize>, Instant)>,
    threads: Vec<u32>,
    bell: Option<Arc<Bell>>,
    front: Option<Arc<dyn Front>>,
}

/// What an endpoint and the lookout share.
#[derive(Default)]
pub(super) struct Mailbox {
    pub id: u64,
    /// A turn is full if its number has none of these bits. So zero calls for one at once, and the
    /// test for that is one which each poll made anyway.
    mask: AtomicU32,
    is_asked: AtomicBool,
    letters: Mutex<Letters>,
    answered: Condvar,
}

impl Mailbox {
    pub fn ask(&self, mut ask: Ask) {
        let terms = locked(&self.letters).front.as_ref().map(|it| it.terms());
        ask.calls &= terms.is_some_and(|it| it == Terms::Mpi || call::has_mpi());
        if ask.calls {
            // The first trace loads the unwinder, which is no work for a poll.
            call::trace();
        }
        let mut letters = locked(&self.letters);
        letters.ask = Some((ask, letters.ask.map_or_else(Instant::now, |it| it.1)));
        self.is_asked.store(true, SeqCst);
        self.mask.store(0, SeqCst);
        letters.bell.as_ref().inspect(|bell| bell.ring());
    }

    fn awaited(&self) -> Option<u64> {
        locked(&self.letters).front.as_ref()?.awaited()
    }

    /// Waits until the answer has come, or its question is as old as `patience`.
    pub fn collect(&self, patience: Duration) -> EndpointSnapshot {
        let letters = locked(&self.letters);
        let asked_for = letters.ask.map_or(patience, |it| it.1.elapsed());
        let left = patience.saturating_sub(asked_for);
        let waited = (self.answered).wait_timeout_while(letters, left, |it| it.ask.is_some());
        let mut letters = waited.unwrap_or_else(PoisonError::into_inner).0;
        let answer = (letters.answer.take()).filter(|it| it.2.elapsed() < ANSWER_LIFE);
        let (front, threads) = (letters.front.clone(), letters.threads.clone());
        drop(letters);
        let state = answer.map(|(mut state, stack, _)| {
            state.call = call::find(&stack);
            names::add_ranks(&mut state);
            front.as_ref().inspect(|it| it.translate(&mut state));
            state
        });
        EndpointSnapshot {
            id: self.id,
            terms: front.map_or(Terms::Library, |it| it.terms()),
            threads,
            state,
        }
    }
}

/// By default, that of an endpoint at which nobody can look.
#[derive(Default)]
pub(crate) struct Watch {
    mailbox: Arc<Mailbox>,
    lookout: Option<Arc<Lookout>>,
    meter: Meter,
    shares: Shares,
    /// Until when calls are noted, and the latest note.
    traces_until: Option<Instant>,
    trace: Option<(Vec<usize>, Instant)>,
    thread: u32,
}

impl Watch {
    /// With no `reach`, it has no lookout.
    pub fn new(id: u64, reach: Option<Reach>) -> Watch {
        let mut watch = Watch::default();
        watch.mailbox = Arc::new(Mailbox {
            id,
            ..Mailbox::default()
        });
        watch.note_thread(meter::this_thread());
        watch.lookout = reach.and_then(|reach| Lookout::enrol(&watch.mailbox, &reach));
        if watch.owes_farewell() {
            let now = Instant::now();
            watch.meter.run_until(now, now + FOREVER);
        }
        watch
    }

    pub fn set_front(&mut self, front: Arc<dyn Front>) {
        locked(&self.mailbox.letters).front = Some(front);
    }

    /// Lets a look end the endpoint's sleep.
    pub fn set_bell(&self, bell: Arc<Bell>) {
        locked(&self.mailbox.letters).bell = Some(bell);
    }

    /// Whether the turn of this number must be a full one.
    #[inline(always)]
    pub fn is_full(&self, turn: u32) -> bool {
        turn & self.mailbox.mask.load(Relaxed) == 0
    }

    /// Whether a full turn must come between [`Watch::begin_poll`] and [`Watch::end_poll`].
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.mailbox.mask.load(Relaxed) == 0
    }

    /// The endpoint is about to sleep. Its next turn is a full one.
    pub fn note_sleep(&mut self) {
        self.mailbox.mask.store(0, Relaxed);
        if !meter::stands_in() {
            self.meter.arm();
        }
    }

    fn note_thread(&mut self, thread: u32) {
        if std::mem::replace(&mut self.thread, thread) != thread {
            let threads = &mut locked(&self.mailbox.letters).threads;
            threads.retain(|&it| it != thread);
            threads.drain(..threads.len().saturating_sub(MOST_THREADS));
            threads.push(thread);
        }
    }

    /// Returns any question, with the context of the operation that the program waits for. Given such a
    /// context, `awaited` lists the peers that it waits for.
    pub fn begin_poll(
        &mut self,
        sends: impl FnOnce() -> u64,
        awaited: impl FnOnce(Option<u64>) -> Vec<u32>,
    ) -> Option<(Ask, Option<u64>)> {
        let mailbox = &*self.mailbox;
        if !self.meter.is_running() {
            // Before the flag is read, or a question that came between the two would be missed.
            mailbox.mask.store(TURNS_PER_FULL_TURN - 1, SeqCst);
        }
        let is_asked = mailbox.is_asked.load(SeqCst) && mailbox.is_asked.swap(false, SeqCst);
        if !is_asked && !self.meter.is_running() {
            return None;
        }
        let now = Instant::now();
        let asked = (is_asked.then(|| locked(&mailbox.letters).ask))
            .flatten()
            .map(|it| (it.0, mailbox.awaited()));
        if let Some((ask, _)) = asked {
            let end = now + ask.watch.min(LONGEST_WATCH);
            self.meter.run_until(now, end);
            self.shares.run_until(now, end, self.meter.waited());
            mailbox.mask.store(0, Relaxed);
            self.traces_until = self.traces_until.max(ask.calls.then_some(end));
        }
        if !meter::stands_in() {
            if let Some(thread) = self.meter.begin_poll(now, sends()) {
                self.note_thread(thread);
            }
            // Before the turn, which may end the wait that the program has just slept through.
            (self.shares).sample(now, self.meter.waited(), || awaited(self.mailbox.awaited()));
            let is_due =
                is_asked || (self.trace.as_ref()).is_none_or(|it| now - it.1 > TRACE_PERIOD);
            if is_due && Some(now) <= self.traces_until {
                self.trace = Some((call::trace(), now));
            }
        }
        self.meter.tick(now);
        asked
    }

    pub fn end_poll(&mut self, moved: bool) {
        if self.meter.is_running() && !meter::stands_in() {
            self.meter.end_poll(Instant::now(), moved);
        }
    }

    pub fn answer(&mut self, mut state: State) {
        let now = Instant::now();
        state.time = self.meter.read(now);
        (state.peers.iter_mut()).for_each(|it| it.waited = self.shares.of(it.index));
        let trace = self.trace.clone().filter(|it| now - it.1 < TRACE_LIFE);
        let mut letters = locked(&self.mailbox.letters);
        letters.answer = Some((state, trace.map(|it| it.0).unwrap_or_default(), now));
        letters.ask = None;
        drop(letters);
        self.mailbox.answered.notify_all();
    }

    /// Whether a muster wants the endpoint's last state.
    pub fn owes_farewell(&self) -> bool {
        self.lookout.as_ref().is_some_and(|it| it.owes_farewells())
    }

    /// The endpoint has closed.
    pub fn end(&mut self, last: Option<State>) {
        let Some(lookout) = self.lookout.take() else {
            return;
        };
        if !lookout.is_of_this_process() {
            return std::mem::forget(lookout);
        }
        if let Some(state) = last {
            self.meter.tick(Instant::now());
            self.answer(state);
            lookout.say_farewell(self.mailbox.collect(Duration::ZERO));
        }
        lookout.strike_off(self.mailbox.id);
        locked(&self.mailbox.letters).ask = None;
        self.mailbox.answered.notify_all();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.end(None);
    }
}
