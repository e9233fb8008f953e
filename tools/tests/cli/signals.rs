//! Each signal reaches the launcher once, however it was sent.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::exec::Prefix;

/// `spinwire exec` around a launcher that prints each signal that it gets.
struct Job {
    watchdog: Child,
    lines: Lines<BufReader<ChildStdout>>,
    spinwire: Pid,
    launcher: Pid,
    _prefix: Prefix,
}

impl Job {
    fn start() -> Job {
        let script = r#"for name in TERM USR1 USR2 TSTP CONT; do trap "echo $name" $name; done
            trap exit HUP; echo $PPID; echo $$; for _ in $(seq 3000); do sleep 0.01; done"#;
        let prefix = Prefix::new();
        let mut command = prefix.shell(script);
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut watchdog = command.spawn().unwrap();
        let mut lines = BufReader::new(watchdog.stdout.take().unwrap()).lines();
        let mut pid = || Pid::from_raw(lines.next().unwrap().unwrap().parse().unwrap()).unwrap();
        let (spinwire, launcher) = (pid(), pid());
        Job {
            watchdog,
            lines,
            spinwire,
            launcher,
            _prefix: prefix,
        }
    }

    fn expect(&mut self, name: &str) {
        assert_eq!(self.lines.next().unwrap().unwrap(), name);
    }

    fn pass(&mut self, signal: Signal, name: &str) {
        kill_process(self.spinwire, signal).unwrap();
        self.expect(name);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = kill_process(self.launcher, Signal::HUP);
        let _ = kill_process(self.spinwire, Signal::CONT);
        let _ = self.watchdog.wait();
    }
}

#[test]
fn a_signal_to_every_process_is_not_doubled() {
    let mut job = Job::start();
    // Once it passes signals on, spinwire has started all its children.
    job.pass(Signal::USR2, "USR2");
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        // As Slurm does it, one by one. The launcher has its signal before a second can merge with it.
        let children = format!("/proc/{0}/task/{0}/children", job.spinwire.as_raw_pid());
        for child in fs::read_to_string(children).unwrap().split_whitespace() {
            kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), signal).unwrap();
        }
        job.expect(name);
        kill_process(job.spinwire, signal).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(200));
        job.pass(Signal::USR2, "USR2");
        job.pass(signal, name);
    }
}

#[test]
fn a_job_is_suspended_and_resumed() {
    let mut job = Job::start();
    job.pass(Signal::TSTP, "TSTP");
    let status = format!("/proc/{}/status", job.spinwire.as_raw_pid());
    while !fs::read_to_string(&status).unwrap().contains("T (stopped)") {
        std::thread::yield_now();
    }
    job.pass(Signal::CONT, "CONT");
    job.pass(Signal::USR1, "USR1");
}
