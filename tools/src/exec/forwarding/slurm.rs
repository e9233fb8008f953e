//! Slurm forwards everything, unless it has been given a list to export. Each such list is extended.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::slurm_options::split;
use crate::exec::{Variables, users};

/// Adds `names` to every list that narrows what a job gets.
pub fn add(variables: &mut Variables, names: &[String], command: &mut [OsString]) {
    let is_sbatch = is(command, "sbatch");
    let (options, program) = split(command, is_sbatch);
    let script = command.get(program).filter(|_| is_sbatch);
    for (variable, otherwise) in [
        ("SLURM_EXPORT_ENV", None),
        ("SRUN_EXPORT_ENV", None),
        // It overrides the script's own line.
        ("SBATCH_EXPORT", script.and_then(list_in_script)),
    ] {
        let list = users(variable)
            .or(otherwise)
            .and_then(|theirs| extended(&theirs, names));
        variables.extend(list.map(|list| (variable, list)));
    }
    if !is_sbatch && !is(command, "srun") {
        return;
    }
    for at in options {
        let (at, start) = match command[at].as_bytes() {
            b"--export" if at + 1 < command.len() => (at + 1, ""),
            word if word.starts_with(b"--export=") => (at, "--export="),
            _ => continue,
        };
        let theirs = OsStr::from_bytes(&command[at].as_bytes()[start.len()..]);
        if let Some(list) = extended(theirs, names) {
            command[at] = [start.as_ref(), list.as_os_str()].join(OsStr::new(""));
        }
    }
}

/// Whether the command ends before its job starts.
pub fn only_queues(command: &[OsString]) -> bool {
    let waits = |&at: &usize| command[at] == "--wait" || command[at] == "-W";
    is(command, "sbatch") && !split(command, true).0.iter().any(waits)
}

fn is(command: &[OsString], name: &str) -> bool {
    Path::new(&command[0]).ends_with(name)
}

/// The last `--export` among the `#SBATCH` lines that come before the script's first command.
fn list_in_script(script: &OsString) -> Option<OsString> {
    // Reading a pipe would take the script from sbatch.
    let file = Path::new(script)
        .is_file()
        .then(|| File::open(script))?
        .ok()?;
    let lines = BufReader::new(file).lines().map_while(Result::ok);
    let head = lines.take_while(|line| line.trim().is_empty() || line.trim().starts_with('#'));
    let list = |line: String| {
        let options = line.strip_prefix("#SBATCH")?.split(" #").next()?;
        let value = (options
            .split_once("--export=")
            .or(options.split_once("--export ")))?
        .1;
        // Quotes keep spaces, and are not part of the list.
        let mut quoted = false;
        let word = value.trim_start().chars().take_while(|&letter| {
            quoted ^= matches!(letter, '"' | '\'');
            quoted || !letter.is_whitespace()
        });
        Some(word.collect::<String>().replace(['"', '\''], ""))
    };
    head.filter_map(list).last().map(OsString::from)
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
