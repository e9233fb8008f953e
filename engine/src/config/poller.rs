//! A request for pollers, as the user wrote it. The placement module gives it meaning.

use std::path::Path;

use super::{Idle, Origin, excerpt};

/// The notations for where pollers run. They are named, never guessed, because the same
/// punctuation means different things in each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Format {
    #[default]
    Auto,
    Cpus,
    Mask,
    Hwloc,
    Near,
    Rankfile,
    Slurm,
}

impl Format {
    /// The key that introduces this format in a file.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::Auto => "pollers",
            Self::Cpus => "cpus",
            Self::Mask => "mask",
            Self::Hwloc => "hwloc",
            Self::Near => "near",
            Self::Rankfile => "rankfile",
            Self::Slurm => "slurm",
        }
    }

    pub(super) fn from_key(key: &str) -> Option<Self> {
        use Format::{Cpus, Hwloc, Mask, Near, Rankfile, Slurm};
        [Cpus, Mask, Hwloc, Near, Rankfile, Slurm]
            .into_iter()
            .find(|format| format.key() == key)
    }
}

/// The kind of a Slurm binding, such as `mapcpu`, and its list in lower case.
///
/// Slurm takes the kind with or without its underscore, and before `:` or `=`. What precedes it,
/// such as `--cpu-bind=verbose,`, does not affect placement.
pub(crate) fn slurm_list(text: &str) -> Option<(&'static str, String)> {
    let text = text
        .to_ascii_lowercase()
        .replacen("map_", "map", 1)
        .replacen("mask_", "mask", 1);
    ["mapcpu", "maskcpu", "mapldom", "maskldom"]
        .into_iter()
        .find_map(|kind| {
            let list = text
                .split_once(kind)?
                .1
                .trim_start()
                .strip_prefix([':', '='])?;
            Some((kind, list.to_owned()))
        })
}

/// Where one or more pollers run: a `[[poller]]` entry of the file.
///
/// ```
/// use spinwire::{Config, Idle, Poller};
///
/// let config = Config::default()
///     .poller(Poller::cpus("1,4-6").idle(Idle::Spin))
///     .poller(Poller::near("eth0").count(2));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Poller {
    pub(crate) format: Format,
    pub(crate) text: String,
    pub(crate) count: Option<usize>,
    pub(crate) local_rank: Option<usize>,
    pub(crate) idle: Option<Idle>,
    pub(crate) origin: Origin,
}

impl Poller {
    fn new(format: Format, text: impl Into<String>) -> Self {
        Self {
            format,
            text: text.into(),
            ..Self::default()
        }
    }

    /// One poller on a physical core of its own, apart from the other ranks on the host.
    pub fn auto() -> Self {
        Self::default()
    }

    /// One poller on the CPU with this OS number.
    pub fn cpu(cpu: usize) -> Self {
        Self::cpus(cpu.to_string())
    }

    /// One poller on each CPU of a list of OS numbers, as `taskset -c` takes it: `1,4-6,8-14:2`.
    /// Spaces may stand for commas, and numactl's `all`, `!0-13` and `+0-2` are taken too.
    pub fn cpus(list: impl Into<String>) -> Self {
        Self::new(Format::Cpus, list)
    }

    /// One poller on each CPU of a hexadecimal mask: `0xf0` is CPUs 4 to 7.
    pub fn mask(mask: impl Into<String>) -> Self {
        Self::new(Format::Mask, mask)
    }

    /// One poller on each core of an hwloc location, such as `package:1.core:2-3`.
    /// Needs the `hwloc` feature.
    pub fn hwloc(location: impl Into<String>) -> Self {
        Self::new(Format::Hwloc, location)
    }

    /// One poller on a free core close to a network interface or RDMA device.
    pub fn near(device: impl Into<String>) -> Self {
        Self::new(Format::Near, device)
    }

    /// One poller on each core that an Open MPI rankfile gives to this rank.
    /// Needs the `hwloc` feature.
    pub fn rankfile(path: impl AsRef<Path>) -> Self {
        Self::new(Format::Rankfile, path.as_ref().to_string_lossy())
    }

    /// One poller on each core that a Slurm `map_cpu:` or `mask_cpu:` string gives to this rank.
    /// With `map_ldom:` or `mask_ldom:`, one poller in the NUMA nodes that it gives.
    pub fn slurm(binding: impl Into<String>) -> Self {
        Self::new(Format::Slurm, binding)
    }

    /// Starts this many pollers on cores chosen from the place, which local ranks can share.
    pub fn count(mut self, pollers: usize) -> Self {
        self.count = Some(pollers);
        self
    }

    /// Applies this entry only to the process with this rank among those on its host.
    pub fn local_rank(mut self, rank: usize) -> Self {
        self.local_rank = Some(rank);
        self
    }

    /// What these pollers do when they have no work.
    pub fn idle(mut self, policy: Idle) -> Self {
        self.idle = Some(policy);
        self
    }

    pub(crate) fn applies_to(&self, local_rank: usize) -> bool {
        self.local_rank.is_none_or(|only| only == local_rank)
    }

    /// Reads the one-line form: a count, `FORMAT:PLACE`, or a Slurm string.
    pub(super) fn from_text(text: &str) -> Result<Self, String> {
        if let Ok(count) = text.parse() {
            return Ok(Self::auto().count(count));
        }
        let (key, place) = text.split_once([':', '=']).unwrap_or((text, ""));
        match key.trim().to_ascii_lowercase().as_str() {
            "auto" if place.is_empty() => Ok(Self::auto()),
            key => match Format::from_key(key) {
                Some(format) => Ok(Self::new(format, place)),
                None if slurm_list(text).is_some() => Ok(Self::slurm(text)),
                None => Err(format!(
                    "{} is not a count, and does not start with cpus:, mask:, hwloc:, near:, \
                     rankfile:, map_cpu:, mask_cpu:, map_ldom: or mask_ldom:",
                    excerpt(text)
                )),
            },
        }
    }
}
