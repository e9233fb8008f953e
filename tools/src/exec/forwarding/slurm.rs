//! Slurm forwards everything, unless it has been given a list to export. Each such list is extended.

use std::ffi::{OsStr, OsString};

use crate::exec::{Variables, users};

/// Adds `names` to every list that narrows what a job gets.
pub fn add(variables: &mut Variables, names: &[String]) {
    for variable in ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"] {
        let list = users(variable).and_then(|theirs| extended(&theirs, names));
        variables.extend(list.map(|list| (variable, list)));
    }
}

/// `None` if their list already takes everything.
fn extended(theirs: &OsStr, names: &[String]) -> Option<OsString> {
    let mut list = match theirs
        .to_string_lossy()
        .to_ascii_uppercase()
        .split(',')
        .next()
    {
        Some("ALL") => return None,
        Some("NONE" | "NIL") => Vec::new(),
        _ => vec![theirs],
    };
    // A name of ours after their `NAME=VALUE` would replace that value.
    let text = theirs.to_string_lossy();
    let is_theirs = |name| {
        text.split(',')
            .any(|entry| entry.split('=').next() == Some(name))
    };
    list.extend(
        names
            .iter()
            .filter(|name| !is_theirs(name.as_str()))
            .map(OsStr::new),
    );
    Some(list.join(OsStr::new(",")))
}
