//! The `map_cpu:` and `mask_cpu:` values of `srun --cpu-bind`.

use std::rc::Rc;

use super::cpu_list::{self, CpuSet, MAX_CPUS, index};
use crate::config::excerpt;

/// The CPUs of each task on a node, never empty. Slurm reuses the list if there are more tasks.
pub(super) fn parse(text: &str) -> Result<Vec<Rc<CpuSet>>, String> {
    let lower = text.to_ascii_lowercase();
    // What precedes the kind, such as `--cpu-bind=verbose,`, does not affect placement.
    let (head, list) = lower.split_once(':').unwrap_or_default();
    let masks = match head.rsplit(['=', ',']).next().map(str::trim) {
        Some("map_cpu") => false,
        Some("mask_cpu") => true,
        _ => {
            return Err(format!(
                "{} does not start with map_cpu: or mask_cpu:",
                excerpt(text)
            ));
        }
    };
    let mut tasks = Vec::new();
    for item in list.split(',').map(str::trim) {
        if matches!(item, "" | "verbose" | "v" | "quiet" | "q") {
            continue;
        }
        let (place, repeats) = item.split_once('*').unwrap_or((item, "1"));
        let cpus = if masks {
            cpu_list::parse_mask(place)?
        } else {
            CpuSet::from([index(place)?])
        };
        let repeats = index(repeats)?;
        if tasks.len() + repeats > MAX_CPUS {
            return Err(format!("the list has more than {MAX_CPUS} tasks"));
        }
        tasks.extend(std::iter::repeat_n(Rc::new(cpus), repeats));
    }
    if tasks.is_empty() {
        return Err("the list has no task in it".into());
    }
    Ok(tasks)
}
