//! Runs the launcher so that signals and the exit status pass as if nothing stood in between.

use std::io;
use std::mem;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::ptr;

use libc::{SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int};
use rustix::process::{DumpableBehavior, Signal, getpid, getsid};

const PASSED_ON: [c_int; 9] = [
    SIGHUP,
    SIGINT,
    SIGQUIT,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
    SIGALRM,
    SIGCONT,
    libc::SIGXCPU,
];

pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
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
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: all zeroes is a valid `siginfo_t`, and both pointers are to live values.
        let (signal, origin) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigwaitinfo(&awaited, &mut info), info.si_code)
        };
        if PASSED_ON.contains(&signal) && !reached_the_group(signal, origin) {
            // SAFETY: no memory is involved, and the child's id is its own until it is reaped.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
    }
}

/// A terminal signals the launcher too, and a second Ctrl-C makes mpirun quit without cleaning up.
/// A hang-up, though, goes to the session's leader alone.
fn reached_the_group(signal: c_int, origin: c_int) -> bool {
    let from_a_key = matches!(signal, SIGINT | SIGQUIT);
    origin == libc::SI_KERNEL && (from_a_key || signal == SIGHUP && getsid(None) != Ok(getpid()))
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

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: on Linux all zeroes is the empty set, and `sigaddset` checks the number.
    unsafe {
        let mut set = mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes this thread's blocked signals, and returns those from before.
fn mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of([]);
    // SAFETY: both pointers are to live sets.
    unsafe { libc::pthread_sigmask(how, ptr::from_ref(set), &mut before) };
    before
}
