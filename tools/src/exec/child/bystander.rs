//! Tells a signal for the whole job from one for this process alone.
//!
//! A terminal, `kill -- -PGID` and Slurm signal the launcher too, and a second SIGINT or SIGTERM
//! makes mpirun quit without cleaning up. Nothing in a signal says who else got it. So an idle
//! process stands beside the launcher, with the signals blocked, and those that reach it stay pending.

use std::fs;
use std::process::{Child, Command, Stdio};

use libc::c_int;

pub struct Bystander(Child);

impl Bystander {
    /// It inherits this thread's blocked signals, and ends with this process. It is another program,
    /// so that signalling spinwire by name does not reach it.
    pub fn start() -> Option<Bystander> {
        let mut command = Command::new("/bin/cat");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command.spawn().ok().map(Bystander)
    }

    /// Those of `signals` that it has been sent.
    pub fn finish(self, signals: &[c_int]) -> Vec<c_int> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()));
        let pending = status.ok().and_then(|status| {
            let mask = status
                .lines()
                .find_map(|line| line.strip_prefix("ShdPnd:"))?;
            u128::from_str_radix(mask.trim(), 16).ok()
        });
        let got = |signal: &c_int| pending.is_some_and(|mask| mask >> (signal - 1) & 1 != 0);
        signals.iter().copied().filter(got).collect()
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
