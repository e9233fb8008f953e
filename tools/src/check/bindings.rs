//! The bindings that a launcher would give, for ranks that have not been started.

use clap::ValueEnum;
use spinwire::{Cpu, Machine, Rank};

#[derive(Clone, Copy, ValueEnum)]
pub enum BindTo {
    Core,
    Numa,
    #[value(alias = "socket")]
    Package,
    None,
}

impl BindTo {
    /// Deals the allowed cores, nodes or packages to the ranks in turn, from the bottom.
    pub fn deal(self, machine: &Machine, ranks: &[Rank]) -> Vec<(Rank, Vec<usize>)> {
        let unit = |cpu: &Cpu| match self {
            Self::Core => cpu.core,
            Self::Numa => cpu.numa_node,
            Self::Package => cpu.package,
            Self::None => 0,
        };
        let cpus = Vec::from_iter(machine.cpus().iter().filter(|cpu| cpu.allowed));
        let units = cpus.chunk_by(|a, b| unit(a) == unit(b));
        let bindings = units.map(|cpus| ascending(cpus.iter().copied()));
        ranks.iter().copied().zip(bindings.cycle()).collect()
    }

    pub fn assumption(self) -> String {
        let unit = self.to_possible_value().unwrap_or_default();
        let unit = unit.get_name();
        format!(
            "This assumes --bind-to {unit}. Run check under the launcher to see its own binding."
        )
    }
}

/// This process's affinity mask.
pub fn mask(machine: &Machine) -> Vec<usize> {
    ascending(machine.cpus().iter().filter(|cpu| cpu.allowed))
}

fn ascending<'a>(cpus: impl Iterator<Item = &'a Cpu>) -> Vec<usize> {
    let mut ids = Vec::from_iter(cpus.map(|cpu| cpu.id));
    ids.sort_unstable();
    ids
}
