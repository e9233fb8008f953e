//! The lists that `srun --cpu-bind` takes: `map_cpu:`, `mask_cpu:`, `map_ldom:` and `mask_ldom:`.

use std::rc::Rc;

use super::Machine;
use super::cpu_list::{self, CpuSet, MAX_CPUS, index};
use crate::config::{excerpt, slurm_list};

/// Whether the numbers are those of NUMA nodes, which Slurm calls locality domains.
pub(super) fn names_nodes(text: &str) -> bool {
    slurm_list(text).is_some_and(|(kind, _)| kind.ends_with("ldom"))
}

/// The CPUs or nodes of each task on a host, never empty. Slurm reuses the list for more tasks.
pub(super) fn parse(text: &str) -> Result<Vec<Rc<CpuSet>>, String> {
    let (kind, list) = slurm_list(text).ok_or_else(|| {
        let kinds = "map_cpu:, mask_cpu:, map_ldom: or mask_ldom:";
        format!("{} does not start with {kinds}", excerpt(text))
    })?;
    let mut tasks = Vec::new();
    for item in list.split(',').map(str::trim) {
        if matches!(item, "" | "verbose" | "v" | "quiet" | "q") {
            continue;
        }
        let (place, repeats) = item.split_once('*').unwrap_or((item, "1"));
        let cpus = if kind.starts_with("mask") {
            cpu_list::parse_mask(place)?
        } else {
            CpuSet::from([number(place)?])
        };
        let repeats = index(repeats)?;
        if tasks.len() + repeats > MAX_CPUS {
            return Err(format!("the list has more than {MAX_CPUS} tasks"));
        }
        tasks.extend(std::iter::repeat_n(Rc::new(cpus), repeats));
    }
    if tasks.is_empty() {
        return Err("the list has no task in it".into());
    }
    Ok(tasks)
}

fn number(text: &str) -> Result<usize, String> {
    let Some(digits) = text.strip_prefix("0x") else {
        return index(text);
    };
    let number = usize::from_str_radix(digits.trim_end(), 16).ok();
    number.filter(|number| *number < MAX_CPUS).ok_or_else(|| {
        format!(
            "{} is not a hexadecimal number below {MAX_CPUS:#x}",
            excerpt(text)
        )
    })
}

/// The cores of a task's NUMA nodes, in the order in which it takes `count` of them.
///
/// Several tasks may be given one node. They take its cores in turn, from the top, since
/// launchers fill from the bottom.
pub(super) fn cores_in_nodes(
    machine: &Machine,
    tasks: &[Rc<CpuSet>],
    task: usize,
    count: usize,
) -> Result<Vec<usize>, String> {
    let (rounds, position) = (task / tasks.len(), task % tasks.len());
    let nodes = &tasks[position];
    let known = CpuSet::from_iter(machine.cpus.iter().map(|cpu| cpu.numa_node));
    if let Some(node) = nodes.difference(&known).next() {
        let known = cpu_list::show(&known);
        return Err(format!(
            "there is no CPU on NUMA node {node}; the nodes are {known}"
        ));
    }
    let inside = machine
        .cpus
        .iter()
        .filter(|cpu| nodes.contains(&cpu.numa_node));
    let mut cores = machine.one_per_core(&inside.map(|cpu| cpu.id).collect());
    if cores.iter().any(|cpu| machine.usable(*cpu).is_ok()) {
        cores.retain(|cpu| machine.usable(*cpu).is_ok());
    }
    let alike = |tasks: &[Rc<CpuSet>]| tasks.iter().filter(|other| *other == nodes).count();
    let earlier = (rounds * alike(tasks) + alike(&tasks[..position])) % cores.len();
    let taken = earlier * count % cores.len();
    cores.reverse();
    cores.rotate_left(taken);
    Ok(cores)
}
