//! What the threads of an embedder's callers do after polls that find nothing.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::getppid;

use crate::{Config, ConfigError, Idle, Rank};

/// How many idle polls in a row come before a yield.
const LEAST_PATIENCE: u32 = 2;
const MOST_PATIENCE: u32 = 32;
/// How much longer a thread with a CPU to itself polls. It outlasts an interrupt at the peer, and
/// is well short of `CROWDED_OUT`, or two pollers would each take the other for a computation.
const EXTRA_SPIN: Duration = Duration::from_micros(100);
/// A yield that lasts this long met a thread that computes, and would keep every slice given it.
const CROWDED_OUT: Duration = Duration::from_micros(700);
/// How long the policies that a user names spin first.
const SPIN: Duration = Duration::from_micros(50);
/// Polls that are further apart than this have work between them, which a nap would delay.
const BUSY_GAP: Duration = Duration::from_micros(5);
/// A nap is this share of the wait so far, and so adds no more than that to it.
const NAP_SHARE: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How many threads have had a run of idle polls.
static WAITERS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    // For the thread, not the queue: MPI polls a silent queue beside its busy one.
    static IDLE_POLLS: Cell<u32> = const { Cell::new(0) };
    static SPIN_ENDS: Cell<Option<Instant>> = const { Cell::new(None) };
    static PATIENCE: Cell<u32> = const { Cell::new(MOST_PATIENCE) };
    static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) };
    static HAS_WAITED: Cell<bool> = const { Cell::new(false) };
    /// When its wait began, and when it last looked at the clock.
    static WAIT: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) };
}

/// Applies the `idle` setting to threads that poll through an embedder, such as the ranks of a job.
///
/// Such a thread may be waiting for something that cannot wake it, so `sleep` means short naps. With
/// no setting, a rank that has a core to itself never gives it up, since unrelated load would keep
/// it. Any other thread yields where that has proved to help.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    policy: Option<Idle>,
    has_own_core: bool,
}

impl Backoff {
    /// Reads the setting, and asks the launcher how many ranks share this host.
    pub fn new(config: &Config) -> Result<Backoff, ConfigError> {
        // The rank's own mask may be one core, but its launcher has all of the job's.
        let cpus =
            crate::runtime::placement::affinity::get(getppid().map_or(0, |it| it.as_raw_pid()))
                .map_or(0, |cpus| cpus.len());
        Ok(Backoff {
            policy: config.named_idle()?,
            has_own_core: Rank::from_env().on_host.is_some_and(|ranks| ranks <= cpus),
        })
    }

    /// Call it after each poll, with no guard held.
    #[inline(always)]
    pub fn note(self, moved: bool) {
        let polls = if moved {
            0
        } else {
            IDLE_POLLS.get().wrapping_add(1)
        };
        IDLE_POLLS.set(polls);
        // Patience is a power of two.
        if !moved && polls & (PATIENCE.get() - 1) == 0 {
            self.give_way(polls);
        }
    }

    #[cold]
    fn give_way(self, polls: u32) {
        match self.policy {
            Some(Idle::Spin) => {}
            Some(policy) => rest(policy, polls),
            None => {
                if !HAS_WAITED.replace(true) {
                    WAITERS.fetch_add(1, Relaxed);
                }
                if !self.has_own_core || WAITERS.load(Relaxed) > 1 {
                    yield_if_it_helps(polls);
                }
            }
        }
    }
}

fn rest(policy: Idle, polls: u32) {
    let now = Instant::now();
    // A gap in which another thread had the CPU is no sign of work. MPICH yields between its polls.
    let is_waiting = |wait: &(Instant, Instant)| {
        polls > MOST_PATIENCE
            && (now - wait.1 < MOST_PATIENCE * BUSY_GAP || has_been_switched_out())
    };
    let began = WAIT.get().filter(is_waiting).map_or(now, |wait| wait.0);
    match policy {
        _ if now - began < SPIN => {}
        Idle::Sleep => std::thread::sleep(((now - began) / NAP_SHARE).min(LONGEST_NAP)),
        _ => std::thread::yield_now(),
    }
    WAIT.set(Some((began, Instant::now())));
}

fn yield_if_it_helps(polls: u32) {
    let start = Instant::now();
    if polls == MOST_PATIENCE {
        SPIN_ENDS.set(Some(start + EXTRA_SPIN));
    }
    if polls >= MOST_PATIENCE && Some(start) < SPIN_ENDS.get() {
        return;
    }
    std::thread::yield_now();
    IDLE_POLLS.set(0);
    // Time alone cannot tell: on a busy host, a yield to nobody takes as long as a switch.
    let shared = has_been_switched_out() && start.elapsed() < CROWDED_OUT;
    PATIENCE.set(match shared {
        true => (PATIENCE.get() / 2).max(LEAST_PATIENCE),
        false => (PATIENCE.get() * 4).min(MOST_PATIENCE),
    });
}

/// Whether another thread has had this one's CPU, since this was last asked.
fn has_been_switched_out() -> bool {
    // SAFETY: zeros are a valid value, and the call writes only that.
    let switches = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    };
    SWITCHES.replace(switches) != switches
}
