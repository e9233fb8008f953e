//! What each configured entry asks for on this machine.

use super::cpu_list::{self, CpuSet};
use super::{Machine, Rank, device, location, numactl, rankfile, slurm, syntax};
use crate::ConfigError;
use crate::config::{Format, Poller};

/// The most pollers in one entry, and the most entries.
pub(super) const MAX_POLLERS: usize = 1024;

pub(super) enum Want {
    /// One poller on each of `cpus`. The same entry gives `others` to the host's other ranks.
    Exactly { cpus: Vec<usize>, others: CpuSet },
    /// `count` pollers, on CPUs of our choosing from `cpus`.
    Within { cpus: CpuSet, count: usize },
    /// As `Within`, but a free core elsewhere is better than a shared one here.
    Near { cpus: CpuSet, count: usize },
}

pub(super) struct Request {
    pub entry: Poller,
    pub want: Want,
}

impl Request {
    pub(super) fn new(machine: &Machine, entry: &Poller, rank: Rank) -> Result<Self, ConfigError> {
        let want = if entry.format == Format::Rankfile {
            let (path, text) = rankfile::read(entry)?;
            let mut ranks = rankfile::resolve(machine, &path, &text, rank.global)?;
            let mine = ranks.remove(&rank.global).unwrap_or_default();
            share(
                machine,
                entry,
                &mine,
                ranks.into_values().flatten().collect(),
            )
        } else {
            interpret(machine, entry, rank)
        };
        Ok(Self {
            entry: entry.clone(),
            want: want.map_err(|reason| syntax::invalid(entry, reason))?,
        })
    }

    pub(super) fn invalid(&self, reason: String) -> ConfigError {
        syntax::invalid(&self.entry, reason)
    }

    pub(super) fn applies_to(&self, local_rank: usize) -> bool {
        self.entry.applies_to(local_rank)
    }
}

fn interpret(machine: &Machine, entry: &Poller, rank: Rank) -> Result<Want, String> {
    let (text, count) = (entry.text.as_str(), entry.count.unwrap_or(1));
    let listed = match entry.format {
        Format::Cpus => numactl::List::parse(text)?.on(machine)?,
        Format::Mask => cpu_list::parse_mask(text)?.into_iter().collect(),
        Format::Hwloc => match location::resolve(machine, text)? {
            cpus if location::names_threads(text) => cpus.into_iter().collect(),
            cpus => machine.one_per_core(&cpus),
        },
        Format::Slurm if slurm::names_nodes(text) => {
            let task = entry.local_rank.unwrap_or(rank.local);
            let mut cores = slurm::cores_in_nodes(machine, &slurm::parse(text)?, task, count)?;
            check_room(count, cores.len())?;
            cores.truncate(count);
            return Ok(Want::Exactly {
                cpus: cores,
                others: CpuSet::new(),
            });
        }
        Format::Slurm => {
            let tasks = slurm::parse(text)?;
            let mut all = CpuSet::new();
            for run in tasks.chunk_by(std::rc::Rc::ptr_eq) {
                run[0]
                    .iter()
                    .try_for_each(|cpu| machine.check_present(*cpu))?;
                all.extend(run[0].iter());
            }
            let mine = &tasks[entry.local_rank.unwrap_or(rank.local) % tasks.len()];
            return share(machine, entry, mine, &all - mine);
        }
        Format::Near => {
            let cpus = device::cpus_near(machine, text)?;
            return Ok(Want::Near { cpus, count });
        }
        Format::Auto | Format::Rankfile => {
            let cpus = machine.present.clone();
            return Ok(Want::Near { cpus, count });
        }
    };
    listed
        .iter()
        .try_for_each(|cpu| machine.check_present(*cpu))?;
    if entry.count.is_none() {
        let others = CpuSet::new();
        return Ok(Want::Exactly {
            cpus: listed,
            others,
        });
    }
    let cpus = CpuSet::from_iter(listed);
    check_room(count, cpus.len())?;
    Ok(Want::Within { cpus, count })
}

/// For the formats that give each rank its own share of the host.
fn share(machine: &Machine, entry: &Poller, mine: &CpuSet, others: CpuSet) -> Result<Want, String> {
    let mut cpus = machine.one_per_core(mine);
    if let Some(count) = entry.count {
        check_room(count, cpus.len())?;
        cpus.sort_by_key(|cpu| machine.usable(*cpu).is_err());
        cpus.truncate(count);
    }
    Ok(Want::Exactly { cpus, others })
}

fn check_room(count: usize, room: usize) -> Result<(), String> {
    if count > room {
        return Err(format!(
            "count is {count}, but this place has room for {room}"
        ));
    }
    Ok(())
}
