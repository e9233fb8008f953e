//! CPU lists with numactl's additions: `all`, `!` for the other CPUs, and `+` for positions.

use super::Machine;
use super::cpu_list::{self, CpuSet};

pub(super) struct List {
    inverted: bool,
    relative: bool,
    /// `None` stands for `all`.
    numbers: Option<Vec<usize>>,
}

impl List {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut rest = text.trim();
        let [inverted, relative] = ['!', '+'].map(|sign| {
            let after = rest.strip_prefix(sign);
            rest = after.unwrap_or(rest).trim_start();
            after.is_some()
        });
        let numbers = (!rest.eq_ignore_ascii_case("all")).then(|| cpu_list::parse(rest));
        Ok(Self {
            inverted,
            relative,
            numbers: numbers.transpose()?,
        })
    }

    /// The OS numbers that the list stands for, of which there is at least one.
    pub(super) fn on(self, machine: &Machine) -> Result<Vec<usize>, String> {
        let allowed = CpuSet::from_iter(machine.allowed().map(|cpu| cpu.id));
        let mask = Vec::from_iter(machine.binding());
        let at = |position: usize| {
            mask.get(position).copied().ok_or_else(|| {
                let mask = cpu_list::show(&machine.binding());
                format!("there is no CPU +{position}; + counts from 0 within the affinity mask, which is {mask}")
            })
        };
        let named = match (self.numbers, self.relative) {
            (None, false) => Vec::from_iter(allowed.iter().copied()),
            (None, true) => mask.clone(),
            (Some(numbers), false) => numbers,
            (Some(positions), true) => positions.into_iter().map(at).collect::<Result<_, _>>()?,
        };
        if !self.inverted {
            return Ok(named);
        }
        let others = &allowed - &CpuSet::from_iter(named);
        if others.is_empty() {
            let allowed = machine.allowed_list();
            return Err(format!("! leaves no CPU; the allowed CPUs are {allowed}"));
        }
        Ok(Vec::from_iter(others))
    }
}
