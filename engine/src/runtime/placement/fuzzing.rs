//! What must hold for any text given as a CPU list or a rankfile.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::cpu_list::{self, CpuSet, MAX_CPUS};
use super::{Cpu, Machine, location, numactl, rankfile, slurm};

/// Two packages of four cores, each with two threads.
static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let groups = |size| Vec::from_iter((0..16).step_by(size).map(|at| (at..at + size).collect()));
    Machine {
        cpus: Vec::from_iter((0..16).map(|id| Cpu {
            id,
            core: id / 2,
            package: id / 8,
            numa_node: 0,
            allowed: true,
        })),
        present: (0..16).collect(),
        objects: BTreeMap::from([
            ("package", groups(8)),
            ("core", groups(2)),
            ("pu", groups(1)),
        ]),
        sysfs: "/nonexistent".into(),
        cpuset: CpuSet::new().into(),
        bound: None,
    }
});

/// A list, mask, Slurm map or location that is accepted names real CPU numbers, and at least one.
pub fn cpu_list(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut sets = Vec::from_iter(cpu_list::parse(&text).map(CpuSet::from_iter));
    let relative = numactl::List::parse(&text).and_then(|list| list.on(&MACHINE));
    sets.extend(relative.map(CpuSet::from_iter));
    sets.extend(cpu_list::parse_mask(&text));
    sets.extend(location::resolve(&MACHINE, &text));
    let mut tasks = slurm::parse(&text).unwrap_or_default();
    tasks.dedup_by(|task, before| std::rc::Rc::ptr_eq(task, before));
    sets.extend(tasks.iter().map(|task| CpuSet::clone(task)));
    for set in sets {
        assert!(set.last().is_some_and(|&cpu| cpu < MAX_CPUS));
        assert_eq!(
            cpu_list::parse(&cpu_list::show(&set)),
            Ok(Vec::from_iter(set))
        );
    }
}

/// A rankfile that is accepted gives each rank of the host CPUs that exist and are its own.
pub fn rankfile(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let Ok(ranks) = rankfile::resolve(&MACHINE, "ranks".as_ref(), &text, 0) else {
        return;
    };
    assert!(ranks.contains_key(&0));
    let mut free = MACHINE.present.clone();
    for cpus in ranks.values() {
        assert!(!cpus.is_empty() && cpus.iter().all(|cpu| free.remove(cpu)));
    }
}
