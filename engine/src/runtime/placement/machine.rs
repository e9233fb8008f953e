//! The CPUs of a host, and which of them this process may use.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::affinity;
use super::cpu_list::{self, CpuSet};
use crate::ConfigError;

/// One hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cpu {
    /// The OS number, as `taskset` takes it.
    pub id: usize,
    /// The logical number of its physical core. Siblings have the same one.
    pub core: usize,
    /// The logical number of its package.
    pub package: usize,
    /// The OS number of its NUMA node.
    pub numa_node: usize,
    /// Whether it is inside the inherited affinity mask.
    pub allowed: bool,
}

/// A host's topology: from hwloc with the `hwloc` feature, otherwise from sysfs.
#[derive(Clone, Debug)]
pub struct Machine {
    /// In logical order, so that siblings are neighbours.
    pub(super) cpus: Vec<Cpu>,
    /// Also holds the CPUs that hwloc leaves out because a cgroup forbids them.
    pub(super) present: CpuSet,
    /// The CPUs of each object of each hwloc type, in logical order. Empty without hwloc.
    pub(super) objects: BTreeMap<&'static str, Vec<CpuSet>>,
    /// Where sysfs is mounted.
    pub(super) sysfs: PathBuf,
    /// The CPUs that the cgroup allows. The kernel is asked only when an MPI rank needs them.
    pub(super) cpuset: OnceLock<CpuSet>,
    /// The inherited mask, once `allowed` has been widened to the cpuset.
    pub(super) bound: Option<CpuSet>,
}

pub(super) fn unreadable(source: &str, error: impl Display) -> ConfigError {
    ConfigError(format!(
        "cannot read this machine's topology: {source}: {error}"
    ))
}

fn affinity() -> std::io::Result<CpuSet> {
    affinity::get(0).map(CpuSet::from_iter)
}

/// The kernel cuts a request for every CPU down to the cpuset, in any version of cgroups. A thread
/// of its own asks, so that the caller stays where it is.
fn widest_affinity() -> Option<CpuSet> {
    let ask = || affinity::set(0..cpu_list::MAX_CPUS).and_then(|()| affinity());
    std::thread::Builder::new()
        .spawn(ask)
        .ok()?
        .join()
        .ok()?
        .ok()
}

impl Machine {
    /// Looks at this host, and at the calling thread's affinity mask.
    pub fn detect() -> Result<Self, ConfigError> {
        let allowed = affinity().map_err(|error| unreadable("sched_getaffinity", error))?;
        #[cfg(feature = "hwloc")]
        return super::hwloc::detect(&allowed);
        #[cfg(not(feature = "hwloc"))]
        Ok(super::sysfs::read("/sys".as_ref(), &allowed))
    }

    /// Every CPU, ordered by package, then core.
    pub fn cpus(&self) -> &[Cpu] {
        &self.cpus
    }

    /// The CPUs that this process may use, as a list such as `0-3,8`.
    pub fn allowed_list(&self) -> String {
        cpu_list::show(&self.allowed().map(|cpu| cpu.id).collect())
    }

    /// Writes OS numbers as a list such as `0-3,8`.
    pub fn list(cpus: &[usize]) -> String {
        cpu_list::show(&cpus.iter().copied().collect())
    }

    /// This host as a process sees it whose affinity mask is `cpus`, by their OS numbers.
    #[must_use]
    pub fn bound_to(&self, cpus: &[usize]) -> Self {
        let cpus = CpuSet::from_iter(cpus.iter().copied());
        let mut machine = self.clone();
        for cpu in &mut machine.cpus {
            cpu.allowed = cpus.contains(&cpu.id);
        }
        machine
    }

    /// The CPUs that the cgroup lets this process use, whatever its affinity mask, in order.
    pub fn cpuset(&self) -> Vec<usize> {
        let cpuset = self
            .cpuset
            .get_or_init(|| widest_affinity().unwrap_or_else(|| self.binding()));
        cpuset.iter().copied().collect()
    }

    /// This host with the whole cpuset allowed, as it is to the pollers of an MPI rank.
    pub(super) fn widened(&self) -> Self {
        Self {
            bound: Some(self.binding()),
            ..self.bound_to(&self.cpuset())
        }
    }

    /// The inherited affinity mask.
    pub(super) fn binding(&self) -> CpuSet {
        self.bound
            .clone()
            .unwrap_or_else(|| self.allowed().map(|cpu| cpu.id).collect())
    }

    pub(super) fn allowed(&self) -> impl Iterator<Item = &Cpu> {
        self.cpus.iter().filter(|cpu| cpu.allowed)
    }

    pub(super) fn check_present(&self, id: usize) -> Result<(), String> {
        if !self.present.contains(&id) {
            let allowed = self.allowed_list();
            return Err(format!(
                "this machine has no CPU {id}; the allowed CPUs are {allowed}"
            ));
        }
        Ok(())
    }

    pub(super) fn usable(&self, id: usize) -> Result<Cpu, String> {
        self.allowed()
            .find(|cpu| cpu.id == id)
            .copied()
            .ok_or_else(|| {
                let remedy = match self.bound {
                    Some(_) => "choose one of them, or ask the scheduler for more CPUs",
                    None => "if a launcher bound the process, widen or turn off its binding",
                };
                format!(
                    "CPU {id} is outside this process's cpuset; the allowed CPUs are {} ({remedy})",
                    self.allowed_list()
                )
            })
    }

    /// One CPU for each core that `set` touches, an allowed one where there is one.
    pub(super) fn one_per_core(&self, set: &CpuSet) -> Vec<usize> {
        let inside = Vec::from_iter(self.cpus.iter().filter(|cpu| set.contains(&cpu.id)));
        let cores = inside.chunk_by(|a, b| a.core == b.core);
        let chosen = cores.map(|core| core.iter().find(|cpu| cpu.allowed).unwrap_or(&core[0]).id);
        let unlisted = set
            .iter()
            .filter(|id| !inside.iter().any(|cpu| cpu.id == **id));
        chosen.chain(unlisted.copied()).collect()
    }

    /// The objects of one hwloc type that lie in `parent`, in logical order.
    pub(super) fn objects_in(&self, kind: &str, parent: &CpuSet) -> Result<Vec<&CpuSet>, String> {
        if self.objects.is_empty() {
            return Err(
                "logical numbers need a spinwire built with the hwloc feature; \
                        without it, give OS numbers with cpus or mask"
                    .into(),
            );
        }
        let objects = self.objects.get(kind).into_iter().flatten();
        Ok(objects.filter(|cpus| !cpus.is_disjoint(parent)).collect())
    }
}
