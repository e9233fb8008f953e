//! Places an MPI rank's pollers beside its computing thread.
//!
//! A rank sees only its own binding. From that, its local rank and the number of local ranks, it
//! infers where the others compute, and then replays their choices before it makes its own.

use std::collections::BTreeSet;

use super::assign::{self, Load};
use super::cpu_list::CpuSet;
use super::request::{Request, Want};
use super::{Cpu, Machine, Placement, Rank};
use crate::ConfigError;
use crate::config::{Idle, Poller};

pub(super) fn place(
    machine: &Machine,
    entries: &[Poller],
    idle: Idle,
    rank: Rank,
) -> Result<Vec<Placement>, ConfigError> {
    let wide = machine.widened();
    let requests = assign::requests(&wide, entries, rank)?;
    let requests_of = |local| Vec::from_iter(requests.iter().filter(|it| it.applies_to(local)));
    let binding = wide.binding();
    let is_pool = |request: &Request| matches!(request.want, Want::Within { .. });

    let mut load = Load::of_named(&wide, &requests);
    // The local ranks that choose before this one, and then this one, each with its own CPUs.
    let mut turns = Vec::new();
    if let Some(bindings) = exclusive_bindings(&wide, &binding, rank) {
        load.computing(&bindings);
        turns.extend(bindings.into_iter().take(rank.local).enumerate());
        turns.push((rank.local, binding));
    } else if requests.iter().any(is_pool) {
        // A named pool serves ranks of different bindings, so all must see it in one order.
        let earlier = 0..rank.local % wide.cpus.len().max(1);
        turns.extend(earlier.chain([rank.local]).map(|at| (at, CpuSet::new())));
    } else {
        load.computing(&[binding.clone(), &wide.present - &binding]);
        let earlier = 0..assign::seat(machine, &requests, rank.local);
        turns.extend(earlier.chain([rank.local]).map(|at| (at, binding.clone())));
    }
    let mut chosen = Ok(Vec::new());
    for (local, own) in turns {
        load.beside(own);
        // What cannot be had for an earlier rank is for that rank to report.
        chosen = load.choose(&requests_of(local));
    }
    let mine = requests_of(rank.local);
    Ok(assign::placements(&mine, chosen?, idle, rank))
}

/// The binding of each local rank, if this rank's suggests that no two of them share one.
///
/// Launchers fill from the bottom, in order or dealing to the packages or NUMA nodes in turn.
fn exclusive_bindings(machine: &Machine, binding: &CpuSet, rank: Rank) -> Option<Vec<CpuSet>> {
    let cpus = Vec::from_iter(machine.allowed().copied());
    let cores = Vec::from_iter(cpus.chunk_by(|a, b| a.core == b.core));
    let is_mine = |cpus: &[Cpu]| cpus.iter().any(|cpu| binding.contains(&cpu.id));
    let width = cores.iter().filter(|core| is_mine(core)).count().max(1);
    let slots = Vec::from_iter(cores.chunks_exact(width).map(<[_]>::concat));
    let ranks = rank.on_host.unwrap_or(0).max(rank.local.saturating_add(1));
    if ranks > slots.len() && width > 1 {
        return None;
    }
    let ids = |slot: &[Cpu]| CpuSet::from_iter(slot.iter().map(|cpu| cpu.id));
    let domains: [fn(&Cpu) -> usize; 3] = [|_| 0, |cpu| cpu.package, |cpu| cpu.numa_node];
    let mut orders = domains.into_iter().map(|domain| {
        let groups = slots.chunk_by(|a, b| domain(&a[0]) == domain(&b[0]));
        let mut dealt = Vec::from_iter(groups.flat_map(|group| group.iter().enumerate()));
        dealt.sort_by_key(|(round, _)| *round);
        Vec::from_iter(dealt.into_iter().take(ranks).map(|(_, slot)| ids(slot)))
    });
    let fits = |order: &Vec<CpuSet>| {
        order
            .get(rank.local)
            .is_some_and(|it| binding.is_subset(it))
    };
    let mut bindings = match orders.find(fits) {
        Some(order) => order,
        None if width > 1 => return None,
        // One core, in no known order: take the neighbouring ranks to be on the neighbouring cores.
        None => {
            let mine = slots.iter().position(|slot| is_mine(slot))?;
            let slot_of = |local: usize| slots.get((mine + local).checked_sub(rank.local)?);
            let locals = 0..ranks.min(cpus.len());
            Vec::from_iter(locals.map(|at| slot_of(at).map_or_else(BTreeSet::new, |it| ids(it))))
        }
    };
    match bindings.get_mut(rank.local) {
        Some(mine) => mine.clone_from(binding),
        None => bindings.push(binding.clone()),
    }
    Some(bindings)
}
