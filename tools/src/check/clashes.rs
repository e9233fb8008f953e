//! Finds threads that would compete for a CPU. It looks only at the outcome, so it does not matter
//! which form put them there.

use std::collections::{BTreeMap, BTreeSet};

use spinwire::Machine;

use super::Process;

/// The CPUs that have more than one poller.
pub fn shared_cpus(processes: &[Process]) -> Vec<String> {
    let shared = pollers_by_cpu(processes)
        .into_iter()
        .filter(|(_, ranks)| ranks.len() > 1);
    let describe = |(cpu, ranks): (usize, Vec<usize>)| {
        let (count, owners) = (ranks.len(), name(&ranks));
        format!("CPU {cpu} has {count} pollers, of {owners}; give each poller a CPU of its own")
    };
    shared.map(describe).collect()
}

/// The shared CPUs, and the pollers that are where a rank is bound to compute.
///
/// Ranks may give a part of their binding to their own pollers, if a CPU is left for each of them.
pub fn of_ranks(ranks: &[Process], cpuset: &[usize]) -> Vec<String> {
    let mut bound = BTreeMap::<&[usize], Vec<usize>>::new();
    for process in ranks.iter().filter(|process| process.binding != cpuset) {
        bound
            .entry(&process.binding)
            .or_default()
            .push(process.rank.global);
    }
    let pollers = pollers_by_cpu(ranks);
    let mut clashes = shared_cpus(ranks);
    for (binding, computing) in bound {
        let taken = Vec::from_iter(binding.iter().filter_map(|cpu| pollers.get_key_value(cpu)));
        let crowded = binding.len() - taken.len() < computing.len();
        for (cpu, owners) in taken {
            let mut owners = owners.clone();
            owners.retain(|owner| crowded || !computing.contains(owner));
            if !owners.is_empty() {
                clashes.push(format!(
                    "CPU {cpu} has a poller of {}, and the launcher binds {} to compute there; \
                     move the poller, or leave it a core by starting fewer ranks",
                    name(&owners),
                    name(&computing)
                ));
            }
        }
    }
    clashes
}

/// The rank of each poller on each CPU.
fn pollers_by_cpu(processes: &[Process]) -> BTreeMap<usize, Vec<usize>> {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        for poller in &process.pollers {
            owners
                .entry(poller.cpu)
                .or_default()
                .push(process.rank.global);
        }
    }
    owners
}

fn name(ranks: &[usize]) -> String {
    let plural = if BTreeSet::from_iter(ranks).len() > 1 {
        "s"
    } else {
        ""
    };
    format!("rank{plural} {}", Machine::list(ranks))
}
