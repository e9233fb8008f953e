//! The topology as hwloc shows it, so that logical numbers are the ones that `lstopo` prints.

use std::collections::BTreeMap;

use hwlocality::Topology;
use hwlocality::object::types::ObjectType;

use super::cpu_list::CpuSet;
use super::machine::unreadable;
use super::{Cpu, Machine};
use crate::ConfigError;

const KINDS: [(&str, ObjectType); 10] = [
    ("machine", ObjectType::Machine),
    ("package", ObjectType::Package),
    ("die", ObjectType::Die),
    ("group", ObjectType::Group),
    ("numa", ObjectType::NUMANode),
    ("l3", ObjectType::L3Cache),
    ("l2", ObjectType::L2Cache),
    ("l1", ObjectType::L1Cache),
    ("core", ObjectType::Core),
    ("pu", ObjectType::PU),
];

pub(super) fn detect(allowed: &CpuSet) -> Result<Machine, ConfigError> {
    let topology = Topology::new().map_err(|error| unreadable("hwloc", error))?;
    // HWLOC_XMLFILE and HWLOC_SYNTHETIC describe another host, to which our mask means nothing.
    Ok(convert(
        &topology,
        topology.is_this_system().then_some(allowed),
    ))
}

pub(super) fn convert(topology: &Topology, allowed: Option<&CpuSet>) -> Machine {
    let objects = BTreeMap::from(KINDS.map(|(name, kind)| {
        let sets = topology
            .objects_with_type(kind)
            .filter_map(|object| object.cpuset());
        (name, Vec::from_iter(sets.map(|set| numbers(&set))))
    }));
    let holder = |kind, id| objects[kind].iter().position(|cpus| cpus.contains(&id));
    let node = |id| {
        let mut nodes = topology.objects_with_type(ObjectType::NUMANode);
        nodes.nth(holder("numa", id)?)?.os_index()
    };
    let cpus = objects["pu"]
        .iter()
        .flatten()
        .enumerate()
        .map(|(position, &id)| Cpu {
            id,
            core: holder("core", id).unwrap_or(position),
            package: holder("package", id).unwrap_or(0),
            numa_node: node(id).unwrap_or(0),
            allowed: allowed.is_none_or(|allowed| allowed.contains(&id)),
        });
    Machine {
        cpus: cpus.collect(),
        present: numbers(&topology.complete_cpuset()),
        // hwloc leaves out the CPUs that the cgroup forbids.
        cpuset: CpuSet::from_iter(objects["pu"].iter().flatten().copied()).into(),
        bound: None,
        objects,
        sysfs: "/sys".into(),
    }
}

fn numbers(set: &hwlocality::cpu::cpuset::CpuSet) -> CpuSet {
    set.iter_set().map(usize::from).collect()
}
