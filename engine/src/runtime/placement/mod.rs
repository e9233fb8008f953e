//! Decides which CPU each poller runs on.
//!
//! `request` turns each configured entry into CPUs, with one module for each notation, and
//! `assign` chooses for the entries that leave a choice. `beside` does so for an MPI rank, whose
//! own thread computes. None of them talks to the other ranks: every rank works out the same
//! answer from the same file.

pub(super) mod affinity;
mod assign;
mod beside;
mod cpu_list;
mod device;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
#[cfg(feature = "hwloc")]
mod hwloc;
mod location;
mod machine;
mod numactl;
mod rank;
mod rankfile;
mod request;
mod slurm;
mod syntax;
#[cfg(any(test, not(feature = "hwloc")))]
mod sysfs;
#[cfg(test)]
mod tests;

use std::io;

pub use machine::{Cpu, Machine};
pub use rank::Rank;

use crate::ConfigError;
use crate::config::{Config, Format, Idle, Origin};

/// Where one poller runs, and how it idles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The CPU, by its OS number.
    pub cpu: usize,
    /// The CPU's physical core, by its logical number.
    pub core: usize,
    /// The CPU's NUMA node, by its OS number.
    pub numa_node: usize,
    /// What the poller does when it has no work.
    pub idle: Idle,
}

impl Placement {
    /// Pins the calling thread to this CPU.
    ///
    /// Pin before opening an endpoint: Linux takes each page from the NUMA node of the thread
    /// that first writes to it.
    pub fn pin(&self) -> io::Result<()> {
        let cpu = self.cpu;
        affinity::set([cpu]).map_err(|_| {
            io::Error::other(format!(
                "cannot pin to CPU {cpu}: it is offline, or outside this process's cpuset"
            ))
        })
    }
}

impl Config {
    /// Where this process's pollers run on this machine, in the order configured: at least one.
    ///
    /// The answer lies inside the calling thread's affinity mask, so ask before pinning.
    ///
    /// ```
    /// let pollers = spinwire::Config::default().placements()?;
    /// pollers[0].pin()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn placements(&self) -> Result<Vec<Placement>, ConfigError> {
        Machine::detect()?.place(self, Rank::from_env())
    }

    /// Where the pollers of this MPI rank run, beside the thread in which it computes.
    ///
    /// The answer is empty if no entry applies to this rank, and the machine is then not looked
    /// at. A poller may be anywhere in the cgroup's cpuset. The calling thread's affinity mask is
    /// taken as the launcher's binding, so ask from the rank's own thread.
    ///
    /// ```
    /// for poller in spinwire::Config::default().rank_pollers()? {
    ///     std::thread::spawn(move || poller.pin());
    /// }
    /// # Ok::<(), spinwire::ConfigError>(())
    /// ```
    pub fn rank_pollers(&self) -> Result<Vec<Placement>, ConfigError> {
        let (settings, rank) = (self.resolve()?, Rank::from_env());
        if !settings.pollers.iter().any(|it| it.applies_to(rank.local)) {
            return Ok(Vec::new());
        }
        beside::place(&Machine::detect()?, &settings.pollers, settings.idle, rank)
    }

    /// Refuses what would be wrong on every machine: in the file, in a `SPINWIRE_*` variable, or in
    /// a rankfile that either names.
    ///
    /// It does not look at this machine's CPUs or devices, so it suits a host that launches a job.
    pub fn check_syntax(&self) -> Result<(), ConfigError> {
        let entries = self.entries()?;
        syntax::check_limits(&entries)?;
        entries.iter().try_for_each(syntax::check)
    }

    /// If the configuration file is itself a rankfile, the ranks that it puts on `rank`'s host.
    pub fn listed_ranks(&self, rank: usize) -> Result<Option<Vec<Rank>>, ConfigError> {
        let entries = self.entries()?;
        let itself = entries.iter().find(|entry| match &entry.origin {
            Origin::File { path, .. } => {
                entry.format == Format::Rankfile && entry.origin.locate(&entry.text) == *path
            }
            _ => false,
        });
        let Some((path, text)) = itself.map(rankfile::read).transpose()? else {
            return Ok(None);
        };
        let ranks = rankfile::neighbours(&path, &text, rank)?;
        let listed = ranks.iter().enumerate();
        Ok(Some(Vec::from_iter(listed.map(|(local, global)| {
            Rank::new(*global, local).among(ranks.len())
        }))))
    }
}

impl Machine {
    /// Where the pollers of the process with this rank would run.
    pub fn place(&self, config: &Config, rank: Rank) -> Result<Vec<Placement>, ConfigError> {
        let settings = config.resolve()?;
        assign::place(self, &settings.pollers, settings.idle, rank)
    }

    /// What [`Config::rank_pollers`] would give to this rank, if it were bound to the allowed CPUs.
    pub fn rank_pollers(&self, config: &Config, rank: Rank) -> Result<Vec<Placement>, ConfigError> {
        let settings = config.resolve()?;
        beside::place(self, &settings.pollers, settings.idle, rank)
    }
}
