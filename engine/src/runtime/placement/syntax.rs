//! What can be said about an entry without a machine to put it on.

use super::request::MAX_POLLERS;
use super::{cpu_list, location, numactl, rankfile, slurm};
use crate::ConfigError;
use crate::config::{Format, Poller};

/// Refuses numbers of entries and of pollers that are out of bounds.
pub(super) fn check_limits(entries: &[Poller]) -> Result<(), ConfigError> {
    if let Some(extra) = entries.get(MAX_POLLERS) {
        let reason = format!("there are more than {MAX_POLLERS} entries");
        return Err(extra.origin.invalid("poller", reason));
    }
    for entry in entries {
        if let Some(count) = entry
            .count
            .filter(|count| !(1..=MAX_POLLERS).contains(count))
        {
            let reason = format!("{count} is not between 1 and {MAX_POLLERS}");
            return Err(entry.origin.invalid("count", reason));
        }
    }
    Ok(())
}

/// Refuses an entry that would be wrong on every machine.
pub(super) fn check(entry: &Poller) -> Result<(), ConfigError> {
    let text = &entry.text;
    let parsed = match entry.format {
        Format::Cpus => numactl::List::parse(text).map(drop),
        Format::Mask => cpu_list::parse_mask(text).map(drop),
        Format::Hwloc => location::check(text),
        Format::Slurm => slurm::parse(text).map(drop),
        Format::Near if text.trim().is_empty() => Err("name a device, such as eth0".into()),
        Format::Auto | Format::Near => Ok(()),
        Format::Rankfile => {
            let (path, text) = rankfile::read(entry)?;
            return rankfile::check(&path, &text);
        }
    };
    parsed.map_err(|reason| invalid(entry, reason))
}

/// The error for an entry, which also says if its text seems to be in another format.
pub(super) fn invalid(entry: &Poller, reason: String) -> ConfigError {
    let reason = match mistaken_format(entry) {
        Some(advice) => format!("{reason}; {advice}"),
        None => reason,
    };
    entry.origin.invalid(entry.format.key(), reason)
}

pub(super) fn mistaken_format(entry: &Poller) -> Option<&'static str> {
    let text = entry.text.trim();
    match entry.format {
        Format::Cpus | Format::Mask | Format::Hwloc if slurm::parse(text).is_ok() => {
            Some("this is a Slurm list, so write it under slurm =")
        }
        Format::Mask if is_mask_for_each_task(text) => Some(
            "commas here join the 32-bit words of one mask; \
             for a Slurm list with a mask for each rank, write slurm = \"mask_cpu:...\"",
        ),
        Format::Mask if cpu_list::parse_mask(text).is_err() && cpu_list::parse(text).is_ok() => {
            Some("this is a list of CPUs, so write it under cpus =")
        }
        Format::Cpus if text.to_ascii_lowercase().starts_with("0x") => {
            Some("this is a mask, so write it under mask =")
        }
        _ => None,
    }
}

/// The kernel and hwloc write each word after the first with eight digits, unless it is zero.
fn is_mask_for_each_task(text: &str) -> bool {
    let odd = |word: &str| {
        let digits = word.trim().rsplit(['x', 'X']).next().unwrap_or_default();
        digits.len() != 8 && digits.contains(|digit| digit != '0')
    };
    (text.split(',').skip(1).any(odd) || cpu_list::parse_mask(text).is_err())
        && slurm::parse(&format!("mask_cpu:{text}")).is_ok()
}
