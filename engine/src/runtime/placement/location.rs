//! hwloc locations, such as `package:1.core:2-3`. The hwloc library has no parser for them: it
//! lives in the command-line tools. This one follows hwloc(7).

use super::cpu_list::{self, CpuSet, index};
use super::{Machine, device};
use crate::config::excerpt;

/// Longer than any real location, and short enough to resolve at once.
pub(super) const MAX_LENGTH: usize = 4096;

/// Refuses a location that no machine could give a meaning to.
pub(super) fn check(text: &str) -> Result<(), String> {
    if terms(text)?.is_empty() {
        return Err("the location is empty; one looks like package:0.core:2".into());
    }
    Ok(())
}

pub(super) fn resolve(machine: &Machine, text: &str) -> Result<CpuSet, String> {
    let mut cpus = CpuSet::new();
    for (operator, term) in terms(text)? {
        let named = single(machine, term)?;
        cpus = match operator {
            None => &cpus | &named,
            Some('~') => &cpus - &named,
            Some('^') => &cpus ^ &named,
            Some(_) => &cpus & &named,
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
    cpu_list::words(text, |word, piece| {
        word.ends_with([':', '.', '=', ',', '~', '^'])
            || piece.starts_with([':', '.', '=', ',', '-'])
            || (word.ends_with('-') && piece.starts_with(|c: char| c.is_ascii_digit()))
    })
}

/// One word of a location, without its operator.
enum Term {
    Mask(CpuSet),
    Device(String),
    /// The type and the indexes at each step down from the whole machine.
    Path(Vec<(&'static str, String)>),
}

/// Each term with its operator, or with nothing if it is to be added.
fn terms(text: &str) -> Result<Vec<(Option<char>, Term)>, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!(
            "the location is longer than {MAX_LENGTH} characters"
        ));
    }
    let read = |word: String| match word.strip_prefix(['~', 'x', 'X', '^']) {
        Some(rest) => Ok((word.chars().next(), term(rest)?)),
        None => Ok((None, term(&word)?)),
    };
    words(text).into_iter().map(read).collect()
}

fn term(word: &str) -> Result<Term, String> {
    let lower = word.to_ascii_lowercase();
    let step = |tuple: &str| {
        let (kind, indexes) = tuple.split_once(':').ok_or_else(|| {
            format!(
                "{} is not TYPE:INDEX, as in package:0.core:2",
                excerpt(tuple)
            )
        })?;
        let kind = canonical(kind)?;
        positions(indexes, 1).map(|_| (kind, indexes.to_owned()))
    };
    Ok(match lower.as_str() {
        mask if mask.starts_with("0x") => Term::Mask(cpu_list::parse_mask(word)?),
        device if device.starts_with("os=") => Term::Device(word[3..].to_owned()),
        "all" | "root" => Term::Path(Vec::new()),
        path => Term::Path(path.split('.').map(step).collect::<Result<_, _>>()?),
    })
}

fn single(machine: &Machine, term: Term) -> Result<CpuSet, String> {
    let steps = match term {
        Term::Mask(cpus) => return Ok(cpus),
        Term::Device(name) => return device::cpus_near(machine, &name),
        Term::Path(steps) => steps,
    };
    let mut parents = vec![machine.cpus.iter().map(|cpu| cpu.id).collect()];
    for (kind, indexes) in steps {
        let mut children = Vec::new();
        for parent in &parents {
            let objects = machine.objects_in(kind, parent)?;
            for position in positions(&indexes, objects.len())? {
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
