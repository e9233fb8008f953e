//! Gives every poller a CPU: first those whose CPU is named, then the rest on what is left.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use super::cpu_list::CpuSet;
use super::request::{MAX_POLLERS, Request, Want};
use super::{Cpu, Machine, Placement, Rank, slurm, syntax};
use crate::ConfigError;
use crate::config::{Format, Idle, Poller};

pub(super) fn place(
    machine: &Machine,
    entries: &[Poller],
    idle: Idle,
    rank: Rank,
) -> Result<Vec<Placement>, ConfigError> {
    let requests = requests(machine, entries, rank)?;
    let automatic = Request::new(machine, &Poller::auto(), rank)?;
    let requests_of = |local_rank| {
        let given = Vec::from_iter(
            requests
                .iter()
                .filter(|request| request.applies_to(local_rank)),
        );
        if given.is_empty() {
            vec![&automatic]
        } else {
            given
        }
    };

    let mut load = Load::of_named(machine, &requests);
    // Replay the choices of the ranks before this one, so as to keep off their cores. What
    // cannot be had for them here is for them to report.
    for earlier in 0..seat(machine, &requests, rank.local) {
        drop(load.choose(&requests_of(earlier)));
    }
    let mine = requests_of(rank.local);
    let placements = placements(&mine, load.choose(&mine)?, idle, rank);
    let distinct = BTreeSet::from_iter(placements.iter().map(|placement| placement.cpu)).len();
    if distinct < placements.len() {
        let (pollers, allowed) = (placements.len(), machine.allowed_list());
        warn_once(format!(
            "{pollers} pollers must share CPUs, as the allowed CPUs are {allowed}"
        ));
    }
    Ok(placements)
}

pub(super) fn requests(
    machine: &Machine,
    entries: &[Poller],
    rank: Rank,
) -> Result<Vec<Request>, ConfigError> {
    syntax::check_limits(entries)?;
    let request = |entry| Request::new(machine, entry, rank);
    let requests = entries.iter().map(request).collect::<Result<Vec<_>, _>>()?;
    check_distinct(&requests)?;
    Ok(requests)
}

pub(super) fn placements(
    requests: &[&Request],
    chosen: Vec<Vec<Cpu>>,
    idle: Idle,
    rank: Rank,
) -> Vec<Placement> {
    let mut placements = Vec::new();
    for (request, cpus) in requests.iter().zip(chosen) {
        warn_if_compromised(request, &cpus, rank);
        placements.extend(cpus.into_iter().map(|cpu| Placement {
            cpu: cpu.id,
            core: cpu.core,
            numa_node: cpu.numa_node,
            idle: request.entry.idle.unwrap_or(idle),
        }));
    }
    placements
}

fn check_distinct(requests: &[Request]) -> Result<(), ConfigError> {
    let (mut users, mut total) = (BTreeMap::new(), BTreeMap::new());
    for request in requests {
        let (named, chosen) = match &request.want {
            Want::Exactly { cpus, .. } => (&cpus[..], 0),
            Want::Within { count, .. } | Want::Near { count, .. } => (&[][..], *count),
        };
        for cpu in named {
            if let Some(first) = users.insert(cpu, &request.entry.origin) {
                let first = first.mention();
                let reason =
                    format!("CPU {cpu} is used twice, first {first}; give each poller its own");
                return Err(request.invalid(reason));
            }
        }
        let pollers = total.entry(request.entry.local_rank).or_insert(0);
        *pollers += named.len() + chosen;
        if *pollers > MAX_POLLERS {
            return Err(request.invalid(format!("there are more than {MAX_POLLERS} pollers")));
        }
    }
    Ok(())
}

fn warn_if_compromised(request: &Request, chosen: &[Cpu], rank: Rank) {
    let Poller { origin, text, .. } = &request.entry;
    if let Some(advice) = syntax::mistaken_format(&request.entry) {
        warn_once(format!("{origin}: {advice}"));
    }
    match &request.want {
        Want::Near { cpus, .. } if chosen.iter().any(|cpu| !cpus.contains(&cpu.id)) => {
            warn_once(format!(
                "{origin}: no allowed core near {text} is free; using one further away"
            ));
        }
        Want::Exactly { .. } if repeats_a_rank(&request.entry, rank.local) => {
            let remedy = match request.entry.format {
                Format::Slurm => "give each its own element of the list",
                _ => "add local_rank or count",
            };
            warn_once(format!(
                "{origin}: ranks on this host pin to the same CPUs; {remedy}"
            ));
        }
        _ => {}
    }
}

/// Whether an entry's text alone shows that this local rank gets the CPUs of an earlier one.
fn repeats_a_rank(entry: &Poller, local: usize) -> bool {
    match entry.format {
        _ if entry.local_rank.is_some() => false,
        Format::Slurm if !slurm::names_nodes(&entry.text) => {
            let tasks = slurm::parse(&entry.text).unwrap_or_default();
            let overlaps = |mine| tasks[..local].iter().any(|other| !other.is_disjoint(mine));
            tasks.get(local).is_none_or(|mine| overlaps(mine))
        }
        Format::Slurm | Format::Rankfile => false,
        // One rank for each host says it, not all of them. A `+` list moves with the binding.
        _ => local == 1 && !entry.text.contains('+'),
    }
}

/// A process may ask for many placements, as `spinwire check` does.
fn warn_once(warning: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID
        .lock()
        .is_ok_and(|mut said| said.insert(warning.clone()))
    {
        crate::log::warn!("{warning}");
    }
}

/// A number that differs between the ranks that share this process's affinity mask, as long
/// as the mask has room for them.
///
/// A launcher that binds deals its ranks out to `groups` masks, in blocks or in turn, and we
/// cannot tell which. The remainder by `seats` separates a block. Ranks dealt in turn repeat
/// their remainders at each common multiple of `groups` and `seats`, so shift by one there.
pub(super) fn seat(machine: &Machine, requests: &[Request], local_rank: usize) -> usize {
    let for_all = requests
        .iter()
        .filter(|request| request.entry.local_rank.is_none());
    let each = for_all.map(|request| match request.want {
        Want::Exactly { .. } => 0,
        Want::Within { count, .. } | Want::Near { count, .. } => count,
    });
    let each = each.sum::<usize>().max(1);
    let cores = BTreeSet::from_iter(machine.allowed().map(|cpu| cpu.core)).len();
    let all_cores = machine.cpus.last().map_or(0, |cpu| cpu.core + 1);
    let groups = all_cores / cores.max(1);
    if groups <= 1 {
        return local_rank % (machine.allowed().count() / each).max(1);
    }
    let seats = (cores / each).max(1);
    let period = (1..groups).map(|k| k * seats).find(|n| n % groups == 0);
    let shift = local_rank / period.unwrap_or(groups * seats);
    (local_rank % seats + shift % seats) % seats
}

/// How many pollers, of any rank, each CPU and each core has so far.
pub(super) struct Load<'a> {
    machine: &'a Machine,
    on_cpu: BTreeMap<usize, usize>,
    on_core: BTreeMap<usize, usize>,
    /// A CPU of each core on which an MPI rank may compute.
    computing: CpuSet,
    /// The binding of the MPI rank that is choosing. An engine has none.
    own: Option<CpuSet>,
}

impl<'a> Load<'a> {
    pub(super) fn of_named(machine: &'a Machine, requests: &[Request]) -> Self {
        let mut load = Self {
            machine,
            on_cpu: BTreeMap::new(),
            on_core: BTreeMap::new(),
            computing: CpuSet::new(),
            own: None,
        };
        let mut named = BTreeSet::<usize>::new();
        for request in requests {
            if let Want::Exactly { cpus, others } = &request.want {
                named.extend(cpus.iter().chain(others));
            }
        }
        for cpu in machine.cpus.iter().filter(|cpu| named.contains(&cpu.id)) {
            load.add(cpu);
        }
        load
    }

    fn add(&mut self, cpu: &Cpu) {
        *self.on_cpu.entry(cpu.id).or_default() += 1;
        *self.on_core.entry(cpu.core).or_default() += 1;
    }

    /// Counts the threads that compute in these bindings: one on the first CPU of each core.
    pub(super) fn computing(&mut self, bindings: &[CpuSet]) {
        for binding in bindings {
            self.computing.extend(self.machine.one_per_core(binding));
        }
    }

    /// Chooses from now on for the MPI rank that is bound to `own`.
    pub(super) fn beside(&mut self, own: CpuSet) {
        self.own = Some(own);
    }

    /// The pollers on each CPU and on each core, and the threads that are taken to compute there.
    fn threads(&self) -> (BTreeMap<usize, usize>, BTreeMap<usize, usize>) {
        let (mut on_cpu, mut on_core) = (self.on_cpu.clone(), self.on_core.clone());
        let mut first_own = true;
        for cpu in &self.machine.cpus {
            // A rank keeps the first core of its binding, and may give up the others.
            if self.computing.contains(&cpu.id)
                && (!self.owns(cpu) || std::mem::take(&mut first_own))
            {
                *on_cpu.entry(cpu.id).or_default() += 1;
                *on_core.entry(cpu.core).or_default() += 1;
            }
        }
        (on_cpu, on_core)
    }

    fn owns(&self, cpu: &Cpu) -> bool {
        self.own.as_ref().is_some_and(|own| own.contains(&cpu.id))
    }

    /// The CPUs for each of one rank's requests.
    pub(super) fn choose(&mut self, requests: &[&Request]) -> Result<Vec<Vec<Cpu>>, ConfigError> {
        // The narrowest choice goes first, or a wider one could take its only core.
        let mut order = Vec::from_iter(0..requests.len());
        order.sort_by_key(|at| match &requests[*at].want {
            Want::Exactly { .. } => 0,
            Want::Within { cpus, .. } | Want::Near { cpus, .. } => cpus.len(),
        });
        let mut chosen = vec![Vec::new(); requests.len()];
        for at in order {
            let request = requests[at];
            chosen[at] = self
                .satisfy(&request.want)
                .map_err(|reason| request.invalid(reason))?;
        }
        Ok(chosen)
    }

    fn satisfy(&mut self, want: &Want) -> Result<Vec<Cpu>, String> {
        let machine = self.machine;
        let (place, count, strict) = match want {
            Want::Exactly { cpus, .. } => {
                return cpus.iter().map(|id| machine.usable(*id)).collect();
            }
            Want::Within { cpus, count } => (cpus, *count, true),
            Want::Near { cpus, count } => (cpus, *count, false),
        };
        let mut chosen = Vec::new();
        for _ in 0..count {
            let candidates = machine
                .allowed()
                .filter(|cpu| !strict || place.contains(&cpu.id));
            let (on_cpu, on_core) = self.threads();
            let best = candidates.min_by_key(|cpu| {
                let far = !place.contains(&cpu.id);
                // Launchers fill from the bottom, so a rank's pollers come from the top.
                let height = self.own.as_ref().map(|_| Reverse(cpu.core));
                (
                    on_cpu.get(&cpu.id),
                    on_core.get(&cpu.core),
                    far,
                    !self.owns(cpu),
                    height,
                )
            });
            let best = best.ok_or_else(|| {
                let allowed = machine.allowed_list();
                format!("it is all outside this process's cpuset; the allowed CPUs are {allowed}")
            })?;
            self.add(best);
            chosen.push(*best);
        }
        Ok(chosen)
    }
}
