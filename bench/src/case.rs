//! What to measure.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub const MAX_WINDOW: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// Tagged ping-pong: half a round trip
    Latency,
    /// A window of tagged sends, each matched to its own receive, then one reply
    Rate,
    /// The same as rate, in bytes
    Bandwidth,
    /// Bandwidth with both ends sending a window at once: the sum of the two directions
    BiBandwidth,
    /// A window of puts, then a flush
    PutRate,
    /// One put, until it is known to be visible at the target
    PutLatency,
    /// One get
    GetLatency,
    /// One 64-bit fetch-and-add
    AtomicLatency,
    /// A sum of two ranks' vectors of doubles, for both
    Allreduce,
    /// An all-to-all of two ranks, with blocks of the size
    Alltoall,
    /// A barrier of two ranks
    Barrier,
    /// Up to 100,000 posted receives, matched in reverse order
    Matching,
    /// The cost of idle links: 1,000 over TCP, 64 over shared memory, 10,000 over verbs
    Links,
    /// Memory and CPU when idle, and memory over large transfers and cancel races
    Footprint,
    /// The shared memory of 256 processes that all talk to each other, and of a tenth as many
    Crowd,
    /// What a receiver holds when 256 peers flood it, and when a tenth as many do
    Flood,
}

impl Test {
    pub fn is_latency(self) -> bool {
        use Test::{AtomicLatency, GetLatency, Latency, PutLatency};
        matches!(self, Latency | PutLatency | GetLatency | AtomicLatency) || self.is_collective()
    }

    pub fn is_collective(self) -> bool {
        matches!(self, Test::Allreduce | Test::Alltoall | Test::Barrier)
    }

    pub fn has_window(self) -> bool {
        !self.is_latency() && !self.is_survey()
    }

    pub fn is_survey(self) -> bool {
        use Test::{Crowd, Flood, Footprint, Links, Matching};
        matches!(self, Matching | Links | Footprint | Crowd | Flood)
    }

    pub fn is_one_sided(self) -> bool {
        use Test::{AtomicLatency, GetLatency, PutLatency, PutRate};
        matches!(self, PutRate | PutLatency | GetLatency | AtomicLatency)
    }

    pub fn unit(self) -> &'static str {
        match self {
            Test::Bandwidth | Test::BiBandwidth => "GB/s",
            Test::Rate | Test::PutRate => "M/s",
            _ => "us",
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One test at one size. The leader sends it to the follower.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    pub test: Test,
    pub size: usize,
    /// The messages in one round.
    pub window: usize,
    pub verify: bool,
    /// The target of one-sided operations is a registered buffer, not an allocated region.
    pub registered: bool,
}

impl Case {
    pub fn ping_pong(size: usize, verify: bool) -> Case {
        Case {
            test: Test::Latency,
            size,
            window: 1,
            verify,
            registered: false,
        }
    }

    /// Rounds that are short next to a clock reading share one.
    pub fn rounds_per_sample(&self) -> u64 {
        match self.test {
            _ if self.size * self.window >= 1 << 20 => 1,
            Test::Bandwidth | Test::BiBandwidth => 1,
            Test::Rate | Test::PutRate => 4,
            _ => 16,
        }
    }

    /// Refuses a case for which `copies` sets of buffers would not fit in this machine.
    pub fn check(&self, copies: usize) -> Result<()> {
        let Case {
            test, size, window, ..
        } = *self;
        ensure!(
            (1..=MAX_WINDOW).contains(&window),
            "--window must be from 1 to {MAX_WINDOW}"
        );
        ensure!(
            test != Test::AtomicLatency || size == 8,
            "{test} takes only --size 8"
        );
        ensure!(test != Test::Barrier || size == 0, "{test} takes no --size");
        ensure!(
            !test.is_collective() || size.is_multiple_of(8),
            "{test} takes a --size that is a multiple of 8"
        );
        let system = rustix::system::sysinfo();
        let most = system.totalram as usize * system.mem_unit as usize / 4 * 3;
        // These have a buffer for each direction, and an all-to-all for each rank too.
        let buffers = match test {
            Test::Latency | Test::Allreduce => 2,
            Test::Alltoall => 4,
            Test::BiBandwidth => 2 * window,
            _ => window,
        };
        ensure!(
            size.saturating_mul(buffers * copies) <= most,
            "{self} needs more than {} MiB of memory here: lower --size or --window",
            most >> 20
        );
        Ok(())
    }

    /// What its figures are, for a table or a plot.
    pub fn meaning(&self) -> String {
        let window = self.window;
        match self.test {
            Test::Latency => "microseconds for half a round trip".into(),
            Test::Rate => format!("millions of messages a second, {window} at a time"),
            Test::PutRate => format!("millions of puts a second, {window} to a flush"),
            Test::Bandwidth => format!("10^9 bytes a second one way, {window} messages at a time"),
            Test::BiBandwidth => {
                format!("10^9 bytes a second both ways together, {window} messages at a time")
            }
            _ => "microseconds for one, from its start to its completion".into(),
        }
    }

    /// The figure, in the test's unit, for a round that took so many nanoseconds.
    pub fn figure(&self, nanoseconds: f64) -> f64 {
        match self.test {
            Test::Latency => nanoseconds / 2e3,
            Test::Rate | Test::PutRate => 1e3 * self.window as f64 / nanoseconds,
            Test::Bandwidth => (self.window * self.size) as f64 / nanoseconds,
            Test::BiBandwidth => (2 * self.window * self.size) as f64 / nanoseconds,
            _ => nanoseconds / 1e3,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.test, size_text(self.size))
    }
}

/// A size in the largest unit that gives it exactly.
pub fn size_text(bytes: usize) -> String {
    let power = if bytes == 0 {
        0
    } else {
        (bytes.trailing_zeros() / 10).min(3)
    };
    format!(
        "{} {}",
        bytes >> (10 * power),
        ["B", "KiB", "MiB", "GiB"][power as usize]
    )
}
