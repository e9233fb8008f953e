//! The command line.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use spinwire::Transport;

use crate::case::{Case, MAX_WINDOW, Test};
use crate::leader::Length;
use crate::sizes::{self, Sizes};

const SIZES: [usize; 7] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20];
const WINDOW: usize = 64;
const MOST_PEERS: usize = 1024;

/// The options of `spinwire bench`.
#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// What to measure [default: latency, rate and bandwidth]
    #[arg(ignore_case = true)]
    pub(crate) test: Option<Test>,
    /// Use only this transport: tcp, shm or verbs
    #[arg(long)]
    pub(crate) transport: Option<Transport>,
    /// Message sizes: one, a list or a doubling range, such as 8,1KiB..1MiB [default: a table of sizes]
    #[arg(long, value_name = "BYTES", value_parser = sizes::parse)]
    size: Option<Sizes>,
    /// The messages in one round of a rate or a bandwidth [default: 64]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_WINDOW))]
    window: Option<usize>,
    /// How long to measure each figure, such as 250ms [default: 1s, or 200ms in a table]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    time: Option<Duration>,
    /// Time this many rounds for each figure, however long they take
    #[arg(long, value_name = "N", value_parser = up_to(1 << 40), conflicts_with = "time")]
    iterations: Option<usize>,
    /// A configuration file; its first two pollers are the two ends
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
    /// Print comma-separated values under a header
    #[arg(long, conflicts_with = "json")]
    pub(crate) csv: bool,
    /// Also draw the figures against the size, into this SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = svg)]
    pub(crate) plot: Option<PathBuf>,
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
    /// The transfers, and the cancel races, that footprint runs [default: 1000000], the peers of crowd and flood [default: 256], or the most idle links
    #[arg(long, value_name = "N", value_parser = up_to(1_000_000_000))]
    pub(crate) count: Option<usize>,
    /// Be the second end of the process that started this one
    #[arg(long, hide = true)]
    pub(crate) child: bool,
    /// Whether a launcher has started the two ends, as its ranks.
    #[arg(skip)]
    pub(crate) in_job: bool,
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        self.refuse_idle_flags()?;
        if let Some(test) = self.test.filter(|test| test.is_survey()) {
            ensure!(
                !self.in_job,
                "{test} runs on one host: start it with no launcher"
            );
            ensure!(
                self.size.is_none() || self.sizes().len() == 1,
                "{test} takes one --size"
            );
            ensure!(
                self.connect.is_none(),
                "{test} runs on one host: leave out --connect"
            );
            ensure!(
                self.pollers == 1,
                "{test} runs one pair: leave out --pollers"
            );
            ensure!(
                test == Test::Footprint
                    || self.count.is_none_or(|it| (2..=MOST_PEERS).contains(&it)),
                "{test} takes a --count from 2 to {MOST_PEERS}"
            );
            ensure!(
                test != Test::Crowd || self.transport.is_none_or(|it| it == Transport::Shm),
                "{test} measures shared memory: leave out --transport"
            );
        }
        Ok(())
    }

    /// A flag that changes nothing would let its user think that something else was measured.
    fn refuse_idle_flags(&self) -> Result<()> {
        let any = |fits: fn(Test) -> bool| self.tests().iter().copied().any(fits);
        let is_timed = any(|test| test != Test::Matching);
        let has_peers = any(|test| matches!(test, Test::Crowd | Test::Flood));
        let flags = [
            ("TEST", self.test.is_some(), true),
            ("--size", self.size.is_some(), is_timed),
            // Scripts give every test the usual window, which changes nothing for any of them.
            (
                "--window",
                self.window.is_some_and(|it| it != WINDOW),
                any(Test::has_window),
            ),
            ("--time", self.time.is_some(), is_timed && !has_peers),
            (
                "--iterations",
                self.iterations.is_some(),
                !any(Test::is_survey),
            ),
            ("--plot", self.plot.is_some(), !any(Test::is_survey)),
            (
                "--verify",
                self.verify,
                any(|test| !matches!(test, Test::Matching | Test::Barrier)),
            ),
            ("--registered", self.registered, any(Test::is_one_sided)),
            (
                "--count",
                self.count.is_some(),
                has_peers || any(|test| matches!(test, Test::Footprint | Test::Links)),
            ),
            ("--json", self.json, true),
            ("--csv", self.csv, true),
        ];
        for (flag, _, has_effect) in flags.into_iter().filter(|(_, is_given, _)| *is_given) {
            ensure!(
                self.listen.is_none(),
                "{flag} has no effect with --listen: give it to the end that runs --connect"
            );
            let tests = Vec::from_iter(self.tests().iter().map(Test::to_string)).join(", ");
            ensure!(has_effect, "{flag} has no effect on {tests}: leave it out");
        }
        Ok(())
    }

    /// Whether the ends find each other by `HOST:PORT`.
    pub(crate) fn meets_by_port(&self) -> bool {
        self.listen.or(self.connect).is_some()
    }

    /// Whether the user or a launcher starts the other end.
    pub(crate) fn spans_hosts(&self) -> bool {
        self.meets_by_port() || self.in_job
    }

    fn tests(&self) -> &[Test] {
        match &self.test {
            Some(test) => std::slice::from_ref(test),
            None => &[Test::Latency, Test::Rate, Test::Bandwidth],
        }
    }

    /// The cases of each row of the table.
    pub(crate) fn cases(&self) -> Result<Vec<Vec<Case>>> {
        if self.test.is_some_and(Test::is_survey) {
            return Ok(Vec::new());
        }
        let (tests, window) = (self.tests(), self.window.unwrap_or(WINDOW));
        let ends_here = if self.connect.is_some() { 1 } else { 2 };
        let case = |test: Test, size| {
            let window = if test.has_window() { window } else { 1 };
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
            (Some(Sizes(sizes)), _) => sizes,
            (None, Some(Test::AtomicLatency)) => &[8],
            (None, Some(Test::Barrier)) => &[0],
            (None, _) => &SIZES,
        }
    }

    /// The one size of a survey, if it was given.
    pub(crate) fn size(&self) -> Option<usize> {
        self.size.as_ref().map(|sizes| sizes.0[0])
    }

    pub(crate) fn length_per_case(&self) -> Length {
        match self.iterations {
            Some(rounds) => Length::Rounds(rounds as u64),
            None => Length::Time(self.time_per_case()),
        }
    }

    pub(crate) fn time_per_case(&self) -> Duration {
        let default = if self.sizes().len() == 1 { 1000 } else { 200 };
        self.time.unwrap_or(Duration::from_millis(default))
    }

    /// The transport that each pass takes unless the user has chosen one; `None` is the engine's
    /// own choice. On one host that is never TCP, so an overview has a pass for TCP as well.
    pub(crate) fn passes(&self) -> &'static [Option<Transport>] {
        match (self.test, self.transport, self.spans_hosts()) {
            (None | Some(Test::Links), None, false) => &[Some(Transport::Tcp), None],
            _ => &[None],
        }
    }
}

fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn svg(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = text.to_ascii_lowercase().ends_with(".svg");
    (is_svg.then(|| text.into())).ok_or("give a file whose name ends in .svg")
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
