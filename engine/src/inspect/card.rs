//! Who a process is.

use std::ffi::OsStr;
use std::{env, fs, process};

use serde::{Deserialize, Serialize};

use crate::process::{Launch, host};

/// The most words of a command line that are kept, and the most letters of each.
const WORDS: usize = 64;
const LETTERS: usize = 256;

/// What a process says of itself as it opens an endpoint. It can be read while the process is stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Card {
    /// A random number that names it.
    pub id: u64,
    /// The id of the process that lists its job's processes: a [`Muster`](super::Muster), or rank 0
    /// of a [`Job`](crate::Job). A muster names itself.
    pub muster: Option<u64>,
    /// Whether it is a muster, and so has no endpoint.
    pub is_muster: bool,
    /// The launcher's name for its job. It is empty if there is none.
    pub job: String,
    /// Slurm's `JOB` or `JOB.STEP`.
    pub batch_job: Option<String>,
    /// Its rank in the job.
    pub rank: Option<u32>,
    /// How many ranks the job has.
    pub ranks: Option<u32>,
    /// The name of its host.
    pub host: String,
    /// Equal for processes that share their process ids.
    pub realm: String,
    /// Its process id, as it knows that itself.
    pub pid: u32,
    /// Likewise its parent's.
    pub parent: u32,
    /// Its [`command_line`].
    pub command: Vec<String>,
    /// The [ids](crate::Address::id) of its endpoints.
    pub endpoints: Vec<u64>,
}

impl Card {
    pub(super) fn own(id: u64) -> Card {
        let launch = Launch::get();
        Card {
            id,
            job: launch.job.clone(),
            batch_job: launch.batch_job.clone(),
            rank: launch.rank,
            ranks: launch.ranks,
            host: host(),
            realm: realm(),
            pid: process::id(),
            parent: std::os::unix::process::parent_id(),
            command: command_line(env::args_os()),
            ..Card::default()
        }
    }
}

pub(super) fn realm() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
}

/// The start of a command line, without the keys and the tokens of addresses that it may hold.
pub fn command_line(words: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<String> {
    let key = env::var("SPINWIRE_KEY").ok().filter(|it| !it.is_empty());
    redact(words, key.as_deref())
}

fn redact(words: impl IntoIterator<Item: AsRef<OsStr>>, key: Option<&str>) -> Vec<String> {
    let mut is_secret = false;
    let shown = words.into_iter().take(WORDS).map(|word| {
        let word = word.as_ref().to_string_lossy();
        let lower = word.to_ascii_lowercase();
        let after = |mark: &str| lower.find(mark).map(|at| at + mark.len());
        let names_a_key = ["_key", "-key"].iter().any(|it| lower.ends_with(it));
        let starts = [
            std::mem::replace(&mut is_secret, names_a_key).then_some(0),
            key.and_then(|key| word.find(key)),
            after("spinwire:"),
            after("key="),
            after("spinwire_key "),
        ];
        match starts.into_iter().flatten().min() {
            Some(start) => String::from_iter(word[..start].chars().take(LETTERS)) + "...",
            None => word.chars().take(LETTERS).collect(),
        }
    });
    shown.collect()
}

#[test]
fn a_command_line_loses_its_keys_and_tokens() {
    let line = "run -x SPINWIRE_KEY=a -genv SPINWIRE_KEY b --key c --to=spinwire:AQE é:sesame 7";
    assert_eq!(
        redact(line.split(' '), Some("sesame")).join(" "),
        "run -x SPINWIRE_KEY=... -genv SPINWIRE_KEY ... --key ... --to=spinwire:... é:... 7"
    );
}
