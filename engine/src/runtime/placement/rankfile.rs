//! Open MPI rankfiles: `rank 3=node7 slot=1:4-5`. All their numbers are logical.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Machine;
use super::cpu_list::{self, CpuSet, Run};
use super::location::{MAX_LENGTH, pick};
use crate::ConfigError;
use crate::config::{Origin, Poller, excerpt, read_lines};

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
    let fault = |line, reason| fault(path, (line, reason));
    let text = text.to_ascii_lowercase();
    let (mut owners, mut placed) = (BTreeMap::new(), BTreeMap::new());
    for (other, line) in host_of(path, &text, rank)? {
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

/// The ranks that share a host with `rank`, in order.
pub(super) fn neighbours(path: &Path, text: &str, rank: usize) -> Result<Vec<usize>, ConfigError> {
    Ok(host_of(path, &text.to_ascii_lowercase(), rank)?
        .into_keys()
        .collect())
}

/// Refuses a file with a line that no machine could give a meaning to, whichever host it is for.
pub(super) fn check(path: &Path, text: &str) -> Result<(), ConfigError> {
    let text = text.to_ascii_lowercase();
    let lines = parse(&text).map_err(|error| fault(path, error))?;
    if lines.is_empty() {
        return Err(fault(path, (1, "the file has no line for any rank".into())));
    }
    for line in lines.values() {
        groups(line.slots).map_err(|reason| fault(path, (line.number, reason)))?;
    }
    Ok(())
}

/// The path and the text of the file that an entry names.
pub(super) fn read(entry: &Poller) -> Result<(PathBuf, String), ConfigError> {
    let path = entry.origin.locate(&entry.text);
    let text = read_lines(&path).map_err(|error| entry.origin.invalid("rankfile", error))?;
    Ok((path, text))
}

fn fault(path: &Path, (line, reason): (usize, String)) -> ConfigError {
    let path = path.to_owned();
    Origin::File { path, line }.invalid("rankfile", reason)
}

fn host_of<'a>(
    path: &Path,
    text: &'a str,
    rank: usize,
) -> Result<BTreeMap<usize, Line<'a>>, ConfigError> {
    let mut lines = parse(text).map_err(|error| fault(path, error))?;
    let host = lines.get(&rank).map(|line| line.host).ok_or_else(|| {
        let end = text.lines().count().max(1);
        fault(
            path,
            (end, format!("the file ends with no line for rank {rank}")),
        )
    })?;
    lines.retain(|_, line| line.host == host);
    Ok(lines)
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

/// The type of object at each step down, and its logical numbers, or `None` for `*`.
type Steps = Vec<(&'static str, Option<Vec<Run>>)>;

/// Reads `CORES`, `PACKAGES:CORES` or `PACKAGES:CORES:THREADS`, or several joined by `;`.
fn groups(text: &str) -> Result<Vec<Steps>, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!("slot= is longer than {MAX_LENGTH} characters"));
    }
    let read = |group: &str| {
        let lists = Vec::from_iter(group.split(':').map(str::trim));
        let kinds: &[&str] = match lists.len() {
            // `s1` alone is the whole of package 1.
            1 if lists[0].starts_with('s') => &["package"],
            1 => &["core"],
            2 => &["package", "core"],
            3 => &["package", "core", "pu"],
            _ => return Err(format!("{} is not PACKAGE:CORES", excerpt(group))),
        };
        let step = |(depth, (kind, list)): (usize, (&&'static str, &str))| {
            let letters: &[char] = if depth == 1 { &['s', 'c'] } else { &['s'] };
            match list.strip_prefix(letters).unwrap_or(list) {
                "*" => Ok((*kind, None)),
                list => Ok((*kind, Some(cpu_list::ranges(list)?))),
            }
        };
        kinds.iter().zip(lists).enumerate().map(step).collect()
    };
    // In `s0:c1,s1:c0` the letter shows that the comma starts another package.
    let text = text.replace(",s", ";s");
    let groups = text.split(';').filter(|group| !group.trim().is_empty());
    let groups = groups.map(read).collect::<Result<Vec<Steps>, String>>()?;
    if groups.is_empty() {
        return Err("slot= names no core".into());
    }
    Ok(groups)
}

fn slots(machine: &Machine, text: &str) -> Result<CpuSet, String> {
    let mut cpus = CpuSet::new();
    for steps in groups(text)? {
        let mut parents = vec![&machine.present];
        for (kind, list) in steps {
            let listed = list.map(|runs| CpuSet::from_iter(runs.into_iter().flatten()));
            let mut children = Vec::new();
            for parent in parents {
                let objects = machine.objects_in(kind, parent)?;
                for position in listed
                    .clone()
                    .unwrap_or_else(|| (0..objects.len()).collect())
                {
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
