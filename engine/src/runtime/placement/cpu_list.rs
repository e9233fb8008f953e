//! CPU lists and masks, as `taskset` and the kernel write them.

use std::collections::BTreeSet;
use std::iter::StepBy;
use std::ops::Range;

use crate::config::excerpt;

/// A set of OS CPU numbers.
pub(super) type CpuSet = BTreeSet<usize>;

/// The most CPUs that Linux can be built for. Checked before any range is expanded.
pub(super) const MAX_CPUS: usize = 8192;

/// Reads the number of a CPU, or of anything that there are no more of than CPUs.
pub(super) fn index(text: &str) -> Result<usize, String> {
    let text = text.trim();
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("{} is not a whole number", excerpt(text)));
    }
    text.parse()
        .ok()
        .filter(|number| *number < MAX_CPUS)
        .ok_or_else(|| {
            format!(
                "{} is too large; the most is {}",
                excerpt(text),
                MAX_CPUS - 1
            )
        })
}

/// Reads `1,4-6,8-14:2` or `0 2 4`, keeping the order written and any repeats.
pub(super) fn parse(text: &str) -> Result<Vec<usize>, String> {
    Ok(ranges(text)?.into_iter().flatten().collect())
}

/// One element of a list, not yet expanded.
pub(super) type Run = StepBy<Range<usize>>;

/// As [`parse`], in a time that depends only on the length of the text.
pub(super) fn ranges(text: &str) -> Result<Vec<Run>, String> {
    let (mut runs, mut total) = (Vec::new(), 0);
    let joins = |word: &str, next: &str| word.ends_with(['-', ':']) || next.starts_with(['-', ':']);
    for item in text.split(',').flat_map(|part| words(part, joins)) {
        let run = range(&item).map_err(|cause| format!("{cause}; a list looks like 1,4-6"))?;
        total += run.len();
        if total > MAX_CPUS {
            return Err(format!("the list has more than {MAX_CPUS} entries"));
        }
        runs.push(run);
    }
    if runs.is_empty() {
        return Err("the list is empty; a list looks like 1,4-6".into());
    }
    Ok(runs)
}

/// Splits at spaces, except where `joins` says that one strayed between a word and its next part.
pub(super) fn words(text: &str, joins: impl Fn(&str, &str) -> bool) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for piece in text.split_whitespace() {
        match words.last_mut() {
            Some(word) if joins(word, piece) => word.push_str(piece),
            _ => words.push(piece.to_owned()),
        }
    }
    words
}

fn range(item: &str) -> Result<Run, String> {
    let (first, last, stride) = match item.split_once('-') {
        None => (item, item, "1"),
        Some((first, rest)) => {
            let (last, stride) = rest.split_once(':').unwrap_or((rest, "1"));
            (first, last, stride)
        }
    };
    match (index(first)?, index(last)?, index(stride)?) {
        (first, last, _) if first > last => Err(format!("{first}-{last} runs backwards")),
        (_, _, 0) => Err("a stride cannot be 0".into()),
        (first, last, stride) => Ok((first..last + 1).step_by(stride)),
    }
}

/// Reads a hexadecimal mask. Commas separate 32-bit words, as in sysfs and hwloc.
pub(super) fn parse_mask(text: &str) -> Result<CpuSet, String> {
    let wrong = || format!("{} is not a hexadecimal mask such as 0xf0", excerpt(text));
    let mut cpus = CpuSet::new();
    let several_words = text.contains(',');
    for (position, word) in text.rsplit(',').enumerate() {
        let word = word.trim().to_ascii_lowercase();
        let digits = word.strip_prefix("0x").unwrap_or(&word);
        if digits.len() > 8 && several_words {
            return Err(wrong());
        }
        for (place, digit) in digits.chars().rev().enumerate() {
            let bits = digit.to_digit(16).ok_or_else(wrong)?;
            let lowest = position * 32 + place * 4;
            if lowest >= MAX_CPUS {
                return Err(format!("the mask is wider than {MAX_CPUS} CPUs"));
            }
            cpus.extend(
                (0..4)
                    .filter(|bit| bits >> bit & 1 == 1)
                    .map(|bit| lowest + bit),
            );
        }
    }
    if cpus.is_empty() {
        return Err("the mask has no CPU in it".into());
    }
    Ok(cpus)
}

/// Writes a set in its shortest list form.
pub(super) fn show(cpus: &CpuSet) -> String {
    let cpus = Vec::from_iter(cpus.iter().copied());
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}
