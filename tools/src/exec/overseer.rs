//! Looks at the job now and then, for `--stall` and `--report`.
//!
//! A scheduler signals all of a job's processes at once, and a rank that is killed says nothing more.
//! So the latest look is kept, to stand in for what can no longer be asked.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitStatus;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use humantime::format_duration;

use super::reporter::Reporter;
use super::{say, users};
use crate::jobs::{self, Found, Member};
use crate::signals;
use crate::why::{Explanation, Verdict, scene};

/// The pause between looks starts at the first, and grows with the job's age to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(10)];

/// Slurm 23.02 and later give the time limit here, in seconds since 1970.
const END_TIME: &str = "SLURM_JOB_END_TIME";
/// Slurm acts within this time of the limit. A job that runs on has been given a later one.
const OVERTIME: Duration = Duration::from_secs(60);

enum Order {
    /// The job is being ended from outside. The sender hears when that has been explained.
    Explain(mpsc::Sender<()>),
    /// How the launcher has ended, and when.
    Finish(ExitStatus, Instant),
}

pub struct Overseer {
    orders: mpsc::Sender<Order>,
    thread: thread::JoinHandle<()>,
}

impl Overseer {
    pub fn start(
        muster: u64,
        stall: Option<Duration>,
        mut reporter: Option<Reporter>,
    ) -> io::Result<Overseer> {
        let (orders, inbox) = mpsc::channel();
        let oversee = move || {
            let mut stall = stall.map(|limit| Stall::new(muster, limit));
            let began = Instant::now();
            loop {
                let soonest = stall.as_ref().map_or(Duration::MAX, |it| it.limit / 4);
                let pause = (began.elapsed() / 2)
                    .min(soonest)
                    .clamp(PAUSES[0], PAUSES[1]);
                match inbox.recv_timeout(pause) {
                    Err(RecvTimeoutError::Timeout) => {
                        stall.iter_mut().for_each(Stall::check);
                        reporter.iter_mut().for_each(Reporter::update);
                    }
                    Ok(Order::Explain(_done)) => stall.iter_mut().for_each(Stall::explain_the_end),
                    Ok(Order::Finish(status, ended)) => {
                        if !status.success() {
                            stall.iter_mut().for_each(Stall::explain_a_failure);
                        }
                        break reporter.iter().for_each(|it| it.finish(status, ended));
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
        };
        // The thread inherits the mask, and so takes none of the signals that are to be passed on.
        let before = signals::mask(libc::SIG_BLOCK, &signals::set_of(1..libc::SIGRTMIN()));
        let thread = thread::Builder::new().spawn(oversee);
        signals::mask(libc::SIG_SETMASK, &before);
        Ok(Overseer {
            orders,
            thread: thread?,
        })
    }

    /// Returns once the job's state is in its log, or after a few seconds.
    pub fn explain_the_end(&self) {
        let (sender, done) = mpsc::channel();
        let _ = self.orders.send(Order::Explain(sender));
        let _ = done.recv_timeout(Duration::from_secs(4));
    }

    pub fn finish(self, status: ExitStatus) {
        let _ = self.orders.send(Order::Finish(status, Instant::now()));
        let _ = self.thread.join();
    }
}

struct Stall {
    muster: u64,
    limit: Duration,
    /// When the scheduler will end the job. It may send SIGKILL alone.
    end: Option<SystemTime>,
    /// How far each endpoint had got, and when any last got further.
    progress: BTreeMap<u64, [u64; 4]>,
    moved: Instant,
    /// The latest explanations that were taken while the job was whole, and when.
    latest: (Vec<Explanation>, Instant),
    /// Whether this stall has been told of, and the job's end.
    is_told: bool,
    is_end_told: bool,
}

impl Stall {
    fn new(muster: u64, limit: Duration) -> Stall {
        Stall {
            muster,
            limit,
            end: users(END_TIME).and_then(|seconds| {
                SystemTime::UNIX_EPOCH
                    .checked_add(Duration::from_secs(seconds.to_str()?.parse().ok()?))
            }),
            progress: BTreeMap::new(),
            moved: Instant::now(),
            latest: (Vec::new(), Instant::now()),
            is_told: false,
            is_end_told: false,
        }
    }

    fn look(&mut self) -> Vec<Explanation> {
        let members = Found::of_muster(self.muster).watch();
        for endpoint in members.iter().flat_map(Member::endpoints) {
            // One that does not answer has not polled, and so has not moved.
            let now = endpoint
                .state
                .as_ref()
                .map(|it| (scene::progress(it), it.is_copying));
            if now.is_some_and(|(now, is_copying)| {
                self.progress.insert(endpoint.id, now) != Some(now) || is_copying
            }) {
                (self.moved, self.is_told) = (Instant::now(), false);
            }
        }
        jobs::group(members).iter().map(Explanation::of).collect()
    }

    /// Keeps these, unless processes have ended since the latest, as they do when a job is killed.
    /// Returns whether it did.
    fn keep(&mut self, jobs: Vec<Explanation>) -> bool {
        let silent = |jobs: &[Explanation]| jobs.iter().map(Explanation::silent).sum::<usize>();
        let is_whole = !jobs.is_empty() && silent(&jobs) <= silent(&self.latest.0);
        // A loss that has lasted is part of the job's state.
        let is_kept = is_whole
            || !jobs.is_empty()
                && (self.latest.0.is_empty() || self.latest.1.elapsed() > 2 * PAUSES[1]);
        if is_kept {
            self.latest = (jobs, Instant::now());
        }
        is_kept
    }

    fn check(&mut self) {
        let jobs = self.look();
        if !jobs.is_empty() && !self.is_told && self.moved.elapsed() >= self.limit {
            self.is_told = true;
            tell(
                &format!("nothing has moved for {}", format_duration(self.limit)),
                &jobs,
            );
        }
        self.keep(jobs);
        let now = SystemTime::now();
        let is_near = |end| (now - OVERTIME..=now + 2 * PAUSES[1]).contains(&end);
        if self.stands_still_untold() && self.end.is_some_and(is_near) {
            self.is_told = true;
            self.tell_the_latest("the job is near its time limit");
        }
    }

    fn stands_still_untold(&self) -> bool {
        let is_still = |job: &Explanation| job.verdict != Verdict::Progressing;
        !self.is_told && !self.is_end_told && self.latest.0.iter().any(is_still)
    }

    fn explain_the_end(&mut self) {
        if !std::mem::replace(&mut self.is_end_told, true) {
            let jobs = self.look();
            self.keep(jobs);
            self.tell_the_latest("the job is being ended");
        }
    }

    /// Under `salloc`, only the launcher hears of the time limit.
    fn explain_a_failure(&mut self) {
        if self.stands_still_untold() {
            self.tell_the_latest("the job has failed");
        }
    }

    fn tell_the_latest(&self, why: &str) {
        match (&self.latest.0[..], self.latest.1.elapsed().as_secs()) {
            ([], _) => say(&format!(
                "{why}, and none of its processes has been seen to use spinwire"
            )),
            (jobs, 0) => tell(why, jobs),
            (jobs, age) => tell(&format!("{why}; this is its state {age} s ago"), jobs),
        }
    }
}

/// In one write, since the ranks share the stream.
fn tell(why: &str, jobs: &[Explanation]) {
    let jobs = Vec::from_iter(jobs.iter().map(Explanation::to_string)).join("\n");
    let _ = io::stderr().write_all(format!("spinwire: {why}.\n{jobs}\n").as_bytes());
}
