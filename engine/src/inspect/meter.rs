//! Telling a program's waiting from its work, by what lies between its polls.
//!
//! A poll that finds nothing is waiting, and so is the gap after it, unless the program sent,
//! computed or blocked there. Losing the CPU to another thread is none of those.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::Time;

/// A gap up to this long is part of a loop of polls.
const SHORT: Duration = Duration::from_micros(20);
/// The CPU time that losing the CPU and getting it back may take.
const SWITCH: Duration = Duration::from_micros(100);
/// A sleep up to this long is a nap between polls.
const NAP: Duration = Duration::from_millis(5);
/// How often the thread's own clocks are read while gaps are short. It takes system calls.
const STALE: Duration = Duration::from_millis(1);

thread_local! {
    static STANDS_IN: Cell<bool> = const { Cell::new(false) };
    static THREAD: u32 = this_thread();
}

/// Says whether this thread's polls are made while the program is away, and so are not its waiting.
pub(crate) fn stand_in(stands_in: bool) {
    STANDS_IN.set(stands_in);
}

pub fn stands_in() -> bool {
    STANDS_IN.get()
}

pub fn this_thread() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    at: Instant,
    thread: u32,
    cpu: Duration,
    sleeps: libc::c_long,
}

impl Usage {
    fn read(at: Instant) -> Usage {
        // SAFETY: zeros are a valid value, and the call writes only that.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        Usage {
            at,
            thread: THREAD.with(|it| *it),
            cpu: Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default(),
            sleeps: usage.ru_nvcsw,
        }
    }
}

#[derive(Debug, Default)]
pub struct Meter {
    time: Time,
    /// While it runs: how far `time.watched` has got, and when it stops.
    run: Option<(Instant, Instant)>,
    /// When the program's latest poll began or ended, and whether that has found nothing.
    polled: Option<Instant>,
    is_idle: bool,
    sends: u64,
    usage: Option<Usage>,
    /// The program has prepared to sleep on the endpoint since.
    is_armed: bool,
}

impl Meter {
    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    pub fn run_until(&mut self, now: Instant, end: Instant) {
        let run = self.run.get_or_insert((now, end));
        run.1 = run.1.max(end);
    }

    /// Stops it if its time is up.
    pub fn tick(&mut self, now: Instant) {
        if let Some((from, end)) = self.run {
            self.time.watched += now - from;
            self.run = (now < end).then_some((now, end));
            self.is_idle &= now < end;
        }
    }

    pub fn waited(&self) -> Duration {
        self.time.waited
    }

    pub fn read(&self, now: Instant) -> Time {
        Time {
            away: self.polled.map(|it| now - it),
            ..self.time
        }
    }

    /// The program begins a poll, having made so many `sends` in all. Returns its thread, now and then.
    pub fn begin_poll(&mut self, now: Instant, sends: u64) -> Option<u32> {
        let has_sent = std::mem::replace(&mut self.sends, sends) != sends;
        let idle_since =
            (self.polled.replace(now)).filter(|_| self.is_idle && (self.is_armed || !has_sent));
        let gap = idle_since.map_or(Duration::ZERO, |it| now - it);
        let is_armed = std::mem::take(&mut self.is_armed);
        if gap <= SHORT && self.usage.is_some_and(|it| now - it.at < STALE) {
            self.time.waited += gap;
            return None;
        }
        let usage = Usage::read(now);
        let before = (self.usage.replace(usage)).filter(|it| it.thread == usage.thread);
        let (used, has_slept) = match before.zip(idle_since) {
            Some((before, since)) => (
                (usage.cpu - before.cpu).saturating_sub(since - before.at),
                usage.sleeps != before.sleeps,
            ),
            None => (Duration::ZERO, true),
        };
        let has_switched = gap.saturating_sub(used) > SHORT;
        if gap > SHORT && used > if has_switched { SWITCH } else { SHORT } {
            self.time.computed += used;
        } else if is_armed || gap <= NAP || !has_slept {
            self.time.waited += gap;
        }
        Some(usage.thread)
    }

    /// The program is about to sleep on the endpoint, which is waiting whatever its last poll found.
    pub fn arm(&mut self) {
        if self.is_running() && !std::mem::replace(&mut self.is_idle, true) {
            self.polled = Some(Instant::now());
        }
        self.is_armed = true;
    }

    pub fn end_poll(&mut self, now: Instant, moved: bool) {
        let began = self.polled.replace(now).filter(|_| !moved);
        self.time.waited += began.map_or(Duration::ZERO, |it| now - it);
        self.is_idle = !moved;
    }
}
