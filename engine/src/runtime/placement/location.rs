//! hwloc locations, such as `package:1.core:2-3`. The hwloc library has no parser for them: it
//! lives in the command-line tools. This one follows hwloc(7).

use super::cpu_list::{self, CpuSet, index};
use super::{Machine, device};
use crate::config::excerpt;

/// Longer than any real location, and short enough to resolve at once.
pub(super) const MAX_LENGTH: usize = 4096;

pub(super) fn resolve(machine: &Machine, text: &str) -> Result<CpuSet, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!(
            "the location is longer than {MAX_LENGTH} characters"
        ));
    }
    let mut cpus = CpuSet::new();
    for word in words(text) {
        cpus = match word.split_at_checked(1) {
            Some(("~", rest)) => &cpus - &single(machine, rest)?,
            Some(("x" | "X", rest)) => &cpus & &single(machine, rest)?,
            Some(("^", rest)) => &cpus ^ &single(machine, rest)?,
            _ => &cpus | &single(machine, &word)?,
        };
    }
    if cpus.is_empty() {
        return Err(format!("{} has no CPU in it", excerpt(text)));
    }
    Ok(cpus)
}

/// Whether the location picks out hardware threads, so that siblings are meant.
pub(super) fn names_threads(text: &str) -> bool {
    words(text)
        .iter()
        .any(|word| !word.starts_with('~') && word.to_ascii_lowercase().contains("pu:"))
}

/// Splits at spaces, except those that stray around punctuation.
fn words(text: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for piece in text.split_whitespace() {
        let continues = |word: &str| {
            word.ends_with([':', '.', '=', ',', '~', '^'])
                || piece.starts_with([':', '.', '=', ',', '-'])
                || (word.ends_with('-') && piece.starts_with(|c: char| c.is_ascii_digit()))
        };
        match words.last_mut() {
            Some(word) if continues(word) => word.push_str(piece),
            _ => words.push(piece.to_owned()),
        }
    }
    words
}

fn single(machine: &Machine, word: &str) -> Result<CpuSet, String> {
    let lower = word.to_ascii_lowercase();
    if lower.starts_with("0x") {
        return cpu_list::parse_mask(word);
    }
    if lower.starts_with("os=") {
        return device::cpus_near(machine, &word[3..]);
    }
    let everything = machine.cpus.iter().map(|cpu| cpu.id).collect();
    if lower == "all" || lower == "root" {
        return Ok(everything);
    }
    let mut parents = vec![everything];
    for tuple in lower.split('.') {
        let (kind, indexes) = tuple.split_once(':').ok_or_else(|| {
            format!(
                "{} is not TYPE:INDEX, as in package:0.core:2",
                excerpt(tuple)
            )
        })?;
        let kind = canonical(kind)?;
        let mut children = Vec::new();
        for parent in &parents {
            let objects = machine.objects_in(kind, parent)?;
            for position in positions(indexes, objects.len())? {
                children.push(pick(&objects, kind, position)? & parent);
            }
        }
        // NUMA nodes can cover the same CPUs, and a long chain must not multiply them.
        children.sort();
        children.dedup();
        parents = children;
    }
    Ok(parents.into_iter().flatten().collect())
}

/// The object with a logical number, counted among `objects`.
pub(super) fn pick<'a>(
    objects: &[&'a CpuSet],
    kind: &str,
    position: usize,
) -> Result<&'a CpuSet, String> {
    objects
        .get(position)
        .copied()
        .ok_or_else(|| match objects.len() {
            0 => format!("there is no {kind} there"),
            count => format!(
                "there is no {kind} {position}; the numbers there are 0-{}",
                count - 1
            ),
        })
}

fn canonical(kind: &str) -> Result<&'static str, String> {
    Ok(match kind {
        "machine" => "machine",
        "package" | "pack" | "socket" => "package",
        "die" => "die",
        "group" => "group",
        "numanode" | "numa" | "node" => "numa",
        "l3cache" | "l3" => "l3",
        "l2cache" | "l2" => "l2",
        "l1cache" | "l1" | "l1d" => "l1",
        "core" => "core",
        "pu" => "pu",
        _ => {
            let kinds = "package, die, group, numa, l3, l2, l1, core or pu";
            return Err(format!("{} is not a type; use {kinds}", excerpt(kind)));
        }
    })
}

fn positions(indexes: &str, count: usize) -> Result<Vec<usize>, String> {
    let list = match (indexes, indexes.split_once(':'), indexes.strip_suffix('-')) {
        ("all", ..) => (0..count).collect(),
        ("even", ..) => (0..count).step_by(2).collect(),
        ("odd", ..) => (1..count).step_by(2).collect(),
        // Here a colon gives a number of objects, which wraps around; it is not a stride.
        (_, Some((first, length)), _) => match (index(first)?, index(length)?) {
            (first, _) if first >= count => vec![first],
            (first, length) => (first..first + length.min(count))
                .map(|at| at % count)
                .collect(),
        },
        (_, _, Some(first)) => (index(first)?..count.max(index(first)? + 1)).collect(),
        _ => cpu_list::parse(indexes)?,
    };
    Ok(list)
}
