//! Runs the launcher so that signals and the exit status pass as if nothing stood in between.

mod bystander;

use std::io;
use std::mem;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::thread;
use std::time::Duration;

use bystander::Bystander;
use libc::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, c_int,
};
use rustix::process::{DumpableBehavior, Pid, Signal, getpgid};

use crate::signals::{mask, set_of, take, wait};

/// How long a sender may take to get round the processes of a job.
const ROUND: Duration = Duration::from_millis(50);

const PASSED_ON: [c_int; 10] = [
    SIGHUP,
    SIGINT,
    SIGQUIT,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
    SIGALRM,
    SIGTSTP,
    SIGCONT,
    libc::SIGXCPU,
];

/// What a scheduler sends at a job's time limit.
const ENDING: [c_int; 2] = [SIGTERM, libc::SIGXCPU];

/// It calls `before_the_end` for a signal that ends the job, before it passes that on.
pub fn run(command: &mut Command, before_the_end: impl Fn()) -> io::Result<ExitStatus> {
    let awaited = set_of(PASSED_ON.into_iter().chain([SIGCHLD]));
    let inherited = mask(libc::SIG_BLOCK, &awaited);
    // Were SIGCHLD ignored, the kernel would discard the exit status.
    restore_default(SIGCHLD);
    let prepare = move || {
        mask(libc::SIG_SETMASK, &inherited);
        // SIGKILL cannot be passed on. On SIGTERM a launcher ends its ranks.
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::TERM,
        ))?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
    let mut bystander = Bystander::start();
    loop {
        if let Some(status) = child.try_wait()? {
            if ENDING.into_iter().any(take) {
                before_the_end();
            }
            return Ok(status);
        }
        let first = wait(&awaited);
        if !PASSED_ON.contains(&first) {
            continue;
        }
        thread::sleep(ROUND);
        let signals = with_pending(first);
        if signals.iter().any(|it| ENDING.contains(it)) {
            before_the_end();
        }
        // A launcher that has left the group is not reached with it.
        let beside = getpgid(Some(Pid::from_child(&child))) == getpgid(None);
        let last = mem::replace(&mut bystander, Bystander::start()).filter(|_| beside);
        let reached = last.map_or_else(Vec::new, |last| last.finish(&signals));
        for &signal in &signals {
            // Twice does no harm, and it must follow a stop that was passed on.
            if signal == SIGCONT || !reached.contains(&signal) {
                // SAFETY: no memory is involved, and the child's id is its own until it is reaped.
                unsafe { libc::kill(child.id() as libc::pid_t, signal) };
            }
        }
        if signals.contains(&SIGTSTP) {
            stop();
        }
    }
}

/// `first`, and then each other signal to pass on that is pending.
fn with_pending(first: c_int) -> Vec<c_int> {
    let mut signals = vec![first];
    let others = PASSED_ON
        .into_iter()
        .filter(|&signal| take(signal) && signal != first);
    signals.extend(others);
    // Of a stop and a continue, the later one counts.
    if signals.contains(&SIGTSTP)
        && signals.contains(&SIGCONT)
        && matches!(first, SIGTSTP | SIGCONT)
    {
        signals.remove(0);
    }
    signals
}

/// Stops as SIGTSTP would have made this process, so that a shell sees the job suspended.
fn stop() {
    // A stop would discard a continue that has come meanwhile.
    let signal = if take(SIGCONT) { SIGCONT } else { SIGTSTP };
    // SAFETY: no memory is involved.
    unsafe { libc::raise(signal) };
    let blocked = mask(libc::SIG_UNBLOCK, &set_of([SIGTSTP]));
    mask(libc::SIG_SETMASK, &blocked);
}

/// Exits with the same code, or dies of the same signal.
pub fn exit_like(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else {
        process::exit(status.code().unwrap_or(1));
    };
    // A core file of ours would replace the command's.
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    restore_default(signal);
    mask(libc::SIG_UNBLOCK, &set_of([signal]));
    // SAFETY: no memory is involved.
    unsafe { libc::raise(signal) };
    process::exit(128 + signal)
}

fn restore_default(signal: c_int) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}
