//! The topology as the kernel shows it, for builds without hwloc.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::cpu_list::{self, CpuSet};
use super::{Cpu, Machine};

/// Where a container hides sysfs, each allowed CPU counts as a core of one package and node.
pub(super) fn read(sysfs: &Path, allowed: &CpuSet) -> Machine {
    let system = sysfs.join("devices/system");
    let mut present = CpuSet::from_iter(list(system.join("cpu/online")));
    present.extend(allowed);

    let mut node_of = BTreeMap::new();
    for node in list(system.join("node/online")) {
        let cpus = list(system.join(format!("node/node{node}/cpulist")));
        node_of.extend(cpus.into_iter().map(|cpu| (cpu, node)));
    }

    // A package or a core is known by its lowest CPU: core_id repeats between packages.
    let mut rows = Vec::from_iter(present.iter().map(|&id| {
        let lowest = |name| {
            list(system.join(format!("cpu/cpu{id}/topology/{name}")))
                .first()
                .copied()
        };
        let package = lowest("core_siblings_list").unwrap_or(0);
        let core = lowest("thread_siblings_list").unwrap_or(id);
        (package, node_of.get(&id).copied().unwrap_or(0), core, id)
    }));
    rows.sort_unstable();

    let (mut packages, mut cores) = (BTreeMap::new(), BTreeMap::new());
    let cpus = rows.into_iter().map(|(package, numa_node, core, id)| Cpu {
        id,
        core: logical(&mut cores, core),
        package: logical(&mut packages, package),
        numa_node,
        allowed: allowed.contains(&id),
    });
    Machine {
        cpus: cpus.collect(),
        present,
        objects: BTreeMap::new(),
        sysfs: sysfs.to_owned(),
        cpuset: OnceLock::new(),
        bound: None,
    }
}

/// Numbers objects in the order in which they are first seen.
fn logical(seen: &mut BTreeMap<usize, usize>, object: usize) -> usize {
    let next = seen.len();
    *seen.entry(object).or_insert(next)
}

fn list(path: PathBuf) -> Vec<usize> {
    cpu_list::parse(&std::fs::read_to_string(path).unwrap_or_default()).unwrap_or_default()
}
