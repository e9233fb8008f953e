//! The thread that drives an endpoint while its callers are away.
//!
//! While they poll, it only naps and looks at a count. Once the count stands still it takes the
//! guard, polls, and sleeps on the endpoint's descriptor until a caller comes back.
//!
//! Each look takes the caller's core for tens of microseconds. So a caller that polls busily keeps
//! putting off an alarm, and this thread sleeps until the alarm goes off. A caller that computes between
//! its exchanges brings the alarm forward only for as long as it has work staged.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_gettime,
    timerfd_settime,
};

use super::Embedder;
use super::lock::{self, Lock};
use crate::Endpoint;
use crate::bell::Bell;

/// The nap while callers have lately left work staged.
const TICK: Duration = Duration::from_micros(800);
/// The nap while they have not. It bounds the wait of a peer that needs this side to move.
const DOZE: Duration = Duration::from_millis(4);
/// The alarm while they have not. It takes a `TICK` more to see that they have gone.
const LATE_ALARM: Duration = Duration::from_millis(8);
/// How long a caller has to poll once the progress thread has seen staged work.
const GRACE: Duration = Duration::from_micros(200);
/// The time slice that the progress thread asks for. A short one lets it preempt a computing thread.
const SLICE: Duration = Duration::from_micros(100);

/// Where threads wait their turn for a CPU, all those times are so much longer. A caller that has
/// not polled is then more likely to be waiting than to be away.
const CROWDED: u32 = 16;

/// A caller earns a reprieve for each time that it is away so long. That makes the alarm late as soon as
/// nothing is staged, which costs two system calls, and spares the ticks while the caller computes.
const REPRIEVE: Duration = Duration::from_micros(150);
const MOST_REPRIEVES: u32 = 16;

/// Staging raises [`Signals::pace`] to this. It falls by one with each tick.
const NEEDED: u8 = 9;
/// A pace past `NEEDED` has no reprieve. It is for when a peer may bring work though nothing is staged:
/// after a region has been accessed, or the progress thread has found work.
const USEFUL: u8 = 2 * NEEDED;
const DOZING: u8 = 0;

/// What callers and the progress thread tell each other without the guard.
#[derive(Debug)]
pub(super) struct Signals {
    /// Rises with each poll by a caller.
    pub polls: AtomicU32,
    /// Rises with each look straight into shared memory, which is no poll.
    pub direct: AtomicU32,
    /// Whether work is staged that needs a poll, and whether that is more than small sends.
    pub staged: AtomicBool,
    pub urgent: AtomicBool,
    /// Whether a caller sleeps until the progress thread has news.
    pub awaited: AtomicBool,
    pub crowded: AtomicBool,
    pace: AtomicU8,
    driving: AtomicBool,
    summoned: AtomicBool,
    stopping: AtomicBool,
    bell: Bell,
    /// Only the holder of the guard sets it.
    alarm: OwnedFd,
}

impl Signals {
    pub fn new() -> std::io::Result<Signals> {
        Ok(Signals {
            polls: AtomicU32::new(0),
            direct: AtomicU32::new(0),
            staged: AtomicBool::new(false),
            urgent: AtomicBool::new(false),
            awaited: AtomicBool::new(false),
            crowded: AtomicBool::new(false),
            pace: AtomicU8::new(DOZING),
            driving: AtomicBool::new(false),
            summoned: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            bell: Bell::new()?,
            alarm: timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?,
        })
    }

    /// A poll has just been made.
    #[inline(always)]
    pub fn set_staged(&self, staged: bool) {
        self.staged.store(staged, Relaxed);
        self.urgent.store(staged, Relaxed);
    }

    /// Counts a tick. Returns whether nothing has been staged for long enough to doze.
    fn slow_down(&self) -> bool {
        let least = DOZING + u8::from(self.staged.load(Relaxed));
        let slower = |pace: u8| pace.saturating_sub(1).max(least);
        slower(self.pace.update(AcqRel, Acquire, slower)) == DOZING
    }

    /// Starts to doze at once, unless work is staged or ticks have lately been useful. Returns whether it has.
    fn doze(&self) -> bool {
        let doze = |pace| (DOZING + 1..=NEEDED).contains(&pace).then_some(DOZING);
        !self.staged.load(Relaxed) && self.pace.try_update(AcqRel, Acquire, doze).is_ok()
    }

    fn stretch(&self, time: Duration) -> Duration {
        match self.crowded.load(Relaxed) && !self.awaited.load(Relaxed) {
            true => time * CROWDED,
            false => time,
        }
    }

    fn is_dozing(&self) -> bool {
        self.pace.load(Acquire) == DOZING
    }

    /// Whether the alarm is set, and will do in place of a nap.
    fn alarm_suffices(&self) -> bool {
        let longest = self.stretch(if self.is_dozing() { LATE_ALARM } else { TICK });
        let left = timerfd_gettime(&self.alarm).map(|set| Duration::try_from(set.it_value));
        !self.awaited.load(Relaxed)
            && matches!(left, Ok(Ok(left)) if !left.is_zero() && left <= longest)
    }

    /// A caller is back. Whatever it does undoes the progress thread's preparations for sleep.
    pub fn relieve(&self) {
        if self.driving.load(Relaxed) && self.driving.swap(false, AcqRel) {
            self.bell.ring();
        }
    }

    pub fn summon(&self) {
        self.awaited.store(true, Relaxed);
        self.summoned.store(true, Release);
        self.bell.ring();
    }

    pub fn stop(&self) {
        self.stopping.store(true, Release);
        self.bell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Acquire)
    }

    pub fn take_summons(&self) -> bool {
        self.summoned.load(Relaxed) && self.summoned.swap(false, AcqRel)
    }

    /// Returns whether the bell rang.
    fn sleep(&self, other: &OwnedFd, timeout: Option<Duration>) -> bool {
        // The ring of the order to stop may have been silenced together with another.
        if self.is_stopping() {
            return true;
        }
        let mut sources = [self.bell.as_fd(), other.as_fd()]
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = poll(&mut sources, timeout.as_ref());
        !sources[0].revents().is_empty() && self.bell.silence()
    }
}

/// The callers' side of the alarm.
#[derive(Debug)]
pub(super) struct Snooze {
    /// When the alarm should next be put off.
    pub again_at: Instant,
    late: bool,
    /// When a caller was last here, and how many more times it may be made late as soon as staged work ends.
    seen: Instant,
    reprieves: u32,
    /// For how many more ticks a large operation holds the pace, since its peer may bring work.
    large: u8,
}

impl Snooze {
    pub fn new() -> Snooze {
        Snooze {
            again_at: Instant::now(),
            late: false,
            seen: Instant::now(),
            reprieves: 0,
            large: 0,
        }
    }

    /// Work has been staged, so the alarm must not be late.
    #[inline(always)]
    pub fn note_staged(&mut self, signals: &Signals) {
        signals.staged.store(true, Relaxed);
        if signals.pace.load(Relaxed) < NEEDED {
            self.quicken(signals);
        }
    }

    #[cold]
    fn quicken(&mut self, signals: &Signals) {
        if signals.pace.fetch_max(NEEDED, AcqRel) == DOZING {
            self.set(signals, false, Instant::now());
        }
    }

    #[inline(always)]
    pub fn note_large(&mut self) {
        self.large = NEEDED;
    }

    /// An operation has been reaped. If it was the last, no large one is open.
    #[inline(always)]
    pub fn note_reaped(&mut self, signals: &Signals, endpoint: &mut Endpoint) {
        if self.large > 0 && !endpoint.has_operations() {
            self.large = 0;
            if endpoint.needs_polling() {
                // Its peer may wait for a last frame that found no room.
                self.note_staged(signals);
            } else if self.reprieves > 0 {
                // Any other caller is about to reply, and a system call would delay that.
                self.press(signals, endpoint);
            }
        }
    }

    #[inline(always)]
    pub fn has_large(&self) -> bool {
        self.large > 0
    }

    /// As `press`, but a reprieve alone is no reason for a system call.
    #[inline(never)]
    pub fn press_if_near(&mut self, signals: &Signals, endpoint: &mut Endpoint) {
        if self.note_presence() >= self.again_at {
            self.press(signals, endpoint);
        }
    }

    /// The caller is here, and earns reprieves if it has been away. Returns the time.
    fn note_presence(&mut self) -> Instant {
        let now = Instant::now();
        let absence = now - std::mem::replace(&mut self.seen, now);
        if absence >= REPRIEVE {
            let earned = absence.div_duration_f32(REPRIEVE) as u32;
            self.reprieves = self.reprieves.saturating_add(earned).min(MOST_REPRIEVES);
        }
        now
    }

    /// Puts the alarm off if it is near, or if the caller is likely to compute with nothing staged.
    #[inline(never)]
    pub fn press(&mut self, signals: &Signals, endpoint: &mut Endpoint) {
        // The next access may come while the caller computes.
        if endpoint.take_accessed() {
            signals.pace.store(USEFUL, Relaxed);
        }
        let now = self.note_presence();
        if self.reprieves > 0 && self.large == 0 && signals.doze() {
            self.reprieves -= 1;
            self.set(signals, true, now);
        } else if now >= self.again_at || self.late != signals.is_dozing() {
            let late = match self.large {
                0 => signals.slow_down(),
                _ => signals.is_dozing(),
            };
            self.large = self.large.saturating_sub(1);
            self.set(signals, late, now);
        }
    }

    fn set(&mut self, signals: &Signals, late: bool, now: Instant) {
        let wait = signals.stretch(if late { LATE_ALARM } else { TICK });
        (self.late, self.again_at) = (late, now + wait * 2 / 3);
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: 0,
                tv_nsec: wait.subsec_nanos().into(),
            },
        };
        if timerfd_settime(&signals.alarm, TimerfdTimerFlags::empty(), &setting).is_err() {
            // The progress thread then naps as it does for any other caller.
            signals.bell.ring();
        }
    }
}

pub(super) fn run<T: Embedder>(lock: &Lock<T>, signals: &Signals, descriptor: &OwnedFd) {
    ask_for_short_slices();
    lock::enable_favour();
    let (mut nap, mut is_refused) = (TICK, false);
    while !signals.is_stopping() {
        let polls = signals.polls.load(Relaxed);
        let timeout = (!signals.alarm_suffices()).then(|| signals.stretch(nap));
        let rang = signals.sleep(&signals.alarm, timeout);
        let snoozed = rustix::io::read(&signals.alarm, &mut [0; 8]).is_ok() || timeout.is_none();
        let deserted = !snoozed && !rang && signals.polls.load(Relaxed) == polls;
        let wanted = signals.summoned.swap(false, AcqRel) || deserted;
        let drove = wanted && take_over(lock, signals, descriptor);
        let (awaited, staged) = (signals.awaited.load(Relaxed), signals.staged.load(Relaxed));
        // A caller may keep the guard for long, as it does while it asks a launcher for addresses.
        let was_refused = std::mem::replace(&mut is_refused, wanted && !drove);
        nap = if is_refused && was_refused && !awaited {
            // So that what it stages next sets the alarm.
            signals.pace.store(DOZING, Release);
            DOZE.min(2 * nap)
        } else if awaited || is_refused || !drove && staged && (snoozed || nap != GRACE) {
            GRACE
        } else if snoozed || !signals.slow_down() {
            TICK
        } else {
            DOZE
        };
    }
}

/// As [`drive`], and sleeps on the endpoint's `descriptor` while it is idle.
fn take_over<T: Embedder>(lock: &Lock<T>, signals: &Signals, descriptor: &OwnedFd) -> bool {
    let rest = |is_busy: bool| _ = !is_busy && signals.sleep(descriptor, None);
    drive(lock, signals, Endpoint::arm, rest)
}

/// Drives the endpoint until a caller comes back. False if one was there all along. After a poll that
/// finds nothing, `may_rest` decides whether the endpoint is idle. `rest` hears if it is busy, once the
/// guard is free.
pub(super) fn drive<T: Embedder>(
    lock: &Lock<T>,
    signals: &Signals,
    may_rest: impl Fn(&mut Endpoint) -> bool,
    mut rest: impl FnMut(bool),
) -> bool {
    let Some(mut held) = lock.try_lock() else {
        return false;
    };
    signals.driving.store(true, Release);
    held.attended().note_desertion();
    loop {
        crate::inspect::stand_in(!signals.awaited.load(Relaxed));
        let moved = held.attended().endpoint.poll();
        if moved {
            signals.pace.store(USEFUL, Relaxed);
        }
        if signals.awaited.load(Relaxed) {
            held.progressed();
        }
        // Last, since what the embedder has just submitted may need a timer.
        let endpoint = &mut held.attended().endpoint;
        let is_busy = moved || !may_rest(endpoint);
        // What stays open keeps the ticks going, once the caller has been back.
        signals.staged.store(endpoint.needs_polling(), Relaxed);
        drop(held);
        rest(is_busy);
        let stays = signals.driving.load(Acquire) && !signals.is_stopping();
        match stays.then(|| lock.try_lock()).flatten() {
            Some(again) => held = again,
            None => break,
        }
    }
    signals.driving.store(false, Release);
    // The ring of the caller's return must not cut the next nap short, but a summons must.
    signals.bell.silence();
    if signals.summoned.load(Acquire) {
        signals.bell.ring();
    }
    true
}

/// Kernels before 6.12 ignore the request, and let a thread that slept preempt anyway.
fn ask_for_short_slices() {
    // SAFETY: zeroes are a valid value, and both calls stay within the size that they are given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

#[test]
fn a_thread_that_wakes_once_for_a_summons_and_a_stop_ends() {
    let config = crate::Config::default().bind(std::net::Ipv4Addr::LOCALHOST.into());
    let mut endpoint = Endpoint::open(config).unwrap();
    let descriptor = endpoint.descriptor().unwrap().try_clone_to_owned().unwrap();
    while endpoint.poll() || !endpoint.arm() {}
    let signals = std::sync::Arc::new(Signals::new().unwrap());
    let lock = Lock::new(super::Attended::new(endpoint, signals.clone()));
    signals.summon();
    signals.stop();
    // The end of its nap silences both rings.
    assert!(signals.bell.silence());
    let (running, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || running.send(take_over(&lock, &signals, &descriptor)));
    assert_eq!(ended.recv_timeout(Duration::from_secs(20)), Ok(true));
}
