//! The command line.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use spinwire::Transport;

use crate::case::{Case, MAX_WINDOW, Test};

const SIZES: [usize; 7] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20];

/// The options of `spinwire bench`.
#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// What to measure [default: latency, rate and bandwidth]
    #[arg(ignore_case = true)]
    pub(crate) test: Option<Test>,
    /// Use only this transport: tcp, shm or verbs
    #[arg(long)]
    pub(crate) transport: Option<Transport>,
    /// The size of a message, such as 8 or 1MiB [default: a table of sizes]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub(crate) size: Option<usize>,
    /// The messages in one round of rate, bandwidth or put-rate
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(MAX_WINDOW))]
    window: usize,
    /// How long to measure each figure, such as 250ms [default: 1s, or 200ms in a table]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    time: Option<Duration>,
    /// A configuration file; its first two pollers are the two ends
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
    /// Serve one run of --connect, which chooses the test. Needs SPINWIRE_KEY
    #[arg(long, value_name = "HOST:PORT", value_parser = socket, conflicts_with = "connect")]
    pub(crate) listen: Option<SocketAddr>,
    /// Measure against an end that runs --listen. Needs the same SPINWIRE_KEY
    #[arg(long, value_name = "HOST:PORT", value_parser = socket)]
    pub(crate) connect: Option<SocketAddr>,
    /// Check every byte that arrives, which lowers the figures
    #[arg(long)]
    pub(crate) verify: bool,
    /// Run this many pairs at once and report their total; they listen on consecutive ports
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(512))]
    pub(crate) pollers: usize,
    /// Aim one-sided tests at a registered buffer, not at a region that the library allocated
    #[arg(long)]
    registered: bool,
    /// The transfers, and the cancel races, that footprint runs
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = up_to(1_000_000_000))]
    pub(crate) count: usize,
    /// Be the second end of the process that started this one
    #[arg(long, hide = true)]
    pub(crate) child: bool,
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(test) = self.test.filter(|test| test.is_survey()) {
            ensure!(
                self.connect.is_none(),
                "{test} runs on one host: leave out --connect"
            );
            ensure!(
                self.pollers == 1,
                "{test} runs one pair: leave out --pollers"
            );
        }
        Ok(())
    }

    /// Whether the user starts the other end.
    pub(crate) fn spans_hosts(&self) -> bool {
        self.listen.or(self.connect).is_some()
    }

    /// The cases of each row of the table.
    pub(crate) fn cases(&self) -> Result<Vec<Vec<Case>>> {
        let tests = match &self.test {
            Some(test) if test.is_survey() => return Ok(Vec::new()),
            Some(test) => std::slice::from_ref(test),
            None => &[Test::Latency, Test::Rate, Test::Bandwidth],
        };
        let ends_here = if self.connect.is_some() { 1 } else { 2 };
        let case = |test: Test, size| {
            let window = if test.is_latency() { 1 } else { self.window };
            let case = Case {
                test,
                size,
                window,
                verify: self.verify,
                registered: self.registered,
            };
            case.check(ends_here * self.pollers).map(|()| case)
        };
        let row = |size: &usize| tests.iter().map(|test| case(*test, *size)).collect();
        self.sizes().iter().map(row).collect()
    }

    fn sizes(&self) -> &[usize] {
        match (&self.size, self.test) {
            (Some(size), _) => std::slice::from_ref(size),
            (None, Some(Test::AtomicLatency)) => &[8],
            (None, Some(Test::Barrier)) => &[0],
            (None, _) => &SIZES,
        }
    }

    pub(crate) fn time_per_case(&self) -> Duration {
        let default = if self.sizes().len() == 1 { 1000 } else { 200 };
        self.time.unwrap_or(Duration::from_millis(default))
    }

    /// The transport that each pass takes unless the user has chosen one; `None` is the engine's
    /// own choice. On one host that is never TCP, so an overview has a pass for TCP as well.
    pub(crate) fn passes(&self) -> &'static [Option<Transport>] {
        match (self.test, self.transport, self.connect) {
            (None | Some(Test::Links), None, None) => &[Some(Transport::Tcp), None],
            _ => &[None],
        }
    }
}

fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or("give a size such as 8, 4KiB or 1MiB")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    time.filter(|time| (Duration::from_millis(1)..=Duration::from_hours(24)).contains(time))
        .ok_or("give a time with a unit, from 1ms to 24h")
}

fn socket(text: &str) -> Result<SocketAddr, String> {
    let found = text.trim().to_socket_addrs();
    let first = found
        .map_err(|error| format!("{error}; give HOST:PORT or [IPV6]:PORT"))?
        .next();
    first
        .filter(|socket| socket.port() != 0)
        .ok_or("give a host, and a port other than 0".into())
}
