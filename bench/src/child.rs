//! The follower's process, when both ends run on this host, or one rank of a crowd.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use spinwire::Address;

use crate::Options;

/// The process prints its addresses, then its error if it has one.
pub struct Child {
    process: process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub fn spawn(options: &Options, arguments: &[&str]) -> Result<Child> {
        Child::start(Command::new(std::env::current_exe()?), options, arguments)
    }

    /// One that takes no CPU while it waits.
    pub fn spawn_sleeper(options: &Options) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env("SPINWIRE_IDLE", "sleep");
        Child::start(command, options, &[])
    }

    fn start(mut command: Command, options: &Options, arguments: &[&str]) -> Result<Child> {
        command.args([
            "bench",
            "--child",
            "--pollers",
            &options.pollers.to_string(),
        ]);
        if let Some(transport) = options.transport {
            command.args(["--transport", &transport.to_string()]);
        }
        if let Some(path) = &options.config {
            command.arg("--config").arg(std::path::absolute(path)?);
        }
        let command = command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().context("cannot start the other end")?;
        let output = BufReader::new(process.stdout.take().context("the pipe is missing")?);
        Ok(Child { process, output })
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        Ok(line.trim().to_owned())
    }

    pub fn address(&mut self) -> Result<Address> {
        match self.line()? {
            line if line.starts_with("spinwire:") => Ok(line.parse()?),
            line => Err(self.failure(line)),
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn tell(&mut self, line: impl Display) -> Result<()> {
        let input = self.process.stdin.as_mut().context("the pipe is missing")?;
        input
            .write_all(format!("{line}\n").as_bytes())
            .or_else(|_| self.done())
    }

    /// Waits for an empty line.
    pub fn done(&mut self) -> Result<()> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        match line.as_str() {
            "\n" => Ok(()),
            reason => Err(self.failure(reason.trim().to_owned())),
        }
    }

    fn failure(&mut self, reason: String) -> anyhow::Error {
        match self.process.wait() {
            Ok(status) if reason.is_empty() => anyhow!("the other end died: {status}"),
            _ => anyhow!(reason),
        }
    }

    /// Gives the process a moment to exit, and says why it did if that was a failure.
    pub fn outcome(mut self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(3);
        while Instant::now() < deadline {
            match self.process.try_wait()? {
                None => thread::sleep(Duration::from_millis(1)),
                Some(status) if status.success() => break,
                Some(_) => return Err(self.line().map(|reason| self.failure(reason))?),
            }
        }
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        drop(self.process.kill());
        drop(self.process.wait());
    }
}
