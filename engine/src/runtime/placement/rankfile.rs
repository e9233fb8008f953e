//! Open MPI rankfiles: `rank 3=node7 slot=1:4-5`. All their numbers are logical.

use std::collections::BTreeMap;
use std::path::Path;

use super::Machine;
use super::cpu_list::{self, CpuSet};
use super::location::{MAX_LENGTH, pick};
use crate::ConfigError;
use crate::config::{Origin, excerpt};

struct Line<'a> {
    number: usize,
    host: &'a str,
    slots: &'a str,
}

/// The CPUs of each rank that shares a host with `rank`, itself included.
///
/// The launcher has chosen the host already, so host names serve only to group the lines.
pub(super) fn resolve(
    machine: &Machine,
    path: &Path,
    text: &str,
    rank: usize,
) -> Result<BTreeMap<usize, CpuSet>, ConfigError> {
    let fault = |line, reason: String| {
        let path = path.to_owned();
        Origin::File { path, line }.invalid("rankfile", reason)
    };
    let text = text.to_ascii_lowercase();
    let lines = parse(&text).map_err(|(number, reason)| fault(number, reason))?;
    let mine = lines.get(&rank).ok_or_else(|| {
        let end = text.lines().count().max(1);
        fault(end, format!("the file ends with no line for rank {rank}"))
    })?;
    let (mut owners, mut placed) = (BTreeMap::new(), BTreeMap::new());
    for (&other, line) in lines.iter().filter(|(_, line)| line.host == mine.host) {
        let cpus = slots(machine, line.slots).map_err(|reason| fault(line.number, reason))?;
        for &cpu in &cpus {
            if let Some(owner) = owners.insert(cpu, other) {
                let reason = format!("CPU {cpu} is used twice, by ranks {owner} and {other}");
                return Err(fault(line.number, reason));
            }
        }
        placed.insert(other, cpus);
    }
    Ok(placed)
}

fn parse(text: &str) -> Result<BTreeMap<usize, Line<'_>>, (usize, String)> {
    let mut lines = BTreeMap::new();
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        let Some((rank, host, slots)) = fields(line) else {
            let form = "rank N=HOST slot=CORES, as in rank 0=node7 slot=1:4-5";
            return Err((number, format!("{} is not {form}", excerpt(line))));
        };
        if let Some(earlier) = lines.insert(
            rank,
            Line {
                number,
                host,
                slots,
            },
        ) {
            let reason = format!("rank {rank} was already placed on line {}", earlier.number);
            return Err((number, reason));
        }
    }
    Ok(lines)
}

fn fields(line: &str) -> Option<(usize, &str, &str)> {
    let (rank, rest) = line.strip_prefix("rank")?.split_once('=')?;
    let (middle, slots) = rest.split_once('=')?;
    let (host, keyword) = middle.trim().split_once(char::is_whitespace)?;
    matches!(keyword.trim(), "slot" | "slots").then_some((rank.trim().parse().ok()?, host, slots))
}

/// Reads `CORES`, `PACKAGES:CORES` or `PACKAGES:CORES:THREADS`, or several joined by `;`.
fn slots(machine: &Machine, text: &str) -> Result<CpuSet, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!("slot= is longer than {MAX_LENGTH} characters"));
    }
    let mut cpus = CpuSet::new();
    for group in text.split(';').filter(|group| !group.trim().is_empty()) {
        let lists = Vec::from_iter(group.split(':').map(str::trim));
        let kinds: &[&str] = match lists.len() {
            // `s1` alone is the whole of package 1.
            1 if lists[0].starts_with('s') => &["package"],
            1 => &["core"],
            2 => &["package", "core"],
            3 => &["package", "core", "pu"],
            _ => return Err(format!("{} is not PACKAGE:CORES", excerpt(group))),
        };
        let mut parents = vec![&machine.present];
        for (kind, list) in kinds.iter().zip(lists) {
            let mut children = Vec::new();
            for parent in parents {
                let objects = machine.objects_in(kind, parent)?;
                let positions = match list.strip_prefix('s').unwrap_or(list) {
                    "*" => (0..objects.len()).collect(),
                    list => CpuSet::from_iter(cpu_list::parse(list)?),
                };
                for position in positions {
                    children.push(pick(&objects, kind, position)?);
                }
            }
            parents = children;
        }
        cpus.extend(parents.into_iter().flatten());
    }
    if cpus.is_empty() {
        return Err("slot= names no core".into());
    }
    Ok(cpus)
}
