//! `spinwire why`: explains a stuck job from outside.
//!
//! Apart from this file it is pure: two snapshots of each process go in, and sentences come out.
//!
//! | File | Job |
//! |---|---|
//! | `scene` | what each endpoint is doing, and which is whose peer |
//! | `waits` | what one that waits is waiting for, and on whom |
//! | `graph` | whose waits can end, and the cycles among the rest |
//! | `findings` | the causes, in order |
//! | `words`, `fold` | sentences in the program's terms, and one line for many ranks |
//! | `explanation` | the whole, as text and as JSON |

mod explanation;
mod findings;
mod fold;
mod graph;
pub mod scene;
#[cfg(test)]
mod tests;
mod waits;
mod words;

use std::io::{self, Write};

pub use explanation::{Explanation, Verdict};

use crate::jobs::ssh::Errand;
use crate::jobs::{self, Found};
use crate::text::plain;

#[derive(clap::Args)]
pub struct Args {
    /// The id of any of the job's processes or of its launcher, its Slurm job id, or its program's name
    /// [default: each of your jobs]
    job: Option<String>,
    /// Print one JSON object for each job
    #[arg(long)]
    json: bool,
    /// Also look on these hosts, by logging in to them
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_hint = clap::ValueHint::Hostname)]
    host: Vec<String>,
    /// The program that logs in to a host, with its options
    #[arg(long, value_name = "COMMAND", default_value = "ssh -o BatchMode=yes")]
    ssh: String,
    /// Print this host's snapshots, for --host
    #[arg(long, hide = true)]
    members: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (job, mut out) = (args.job.as_deref(), io::stdout().lock());
    if args.members {
        let members = serde_json::to_string(&Found::all_marking(job).watch())?;
        return Ok(writeln!(out, "\n{members}")?);
    }
    let errands = args
        .host
        .iter()
        .map(|it| Errand::start(&args.ssh, it.trim(), job));
    let errands = errands.collect::<anyhow::Result<Vec<_>>>()?;
    let mut members = match errands.is_empty() {
        true => Found::by_name(job).watch(),
        false => Found::all_marking(job).watch(),
    };
    for mut errand in errands {
        match errand.finish() {
            Ok(more) => members.extend(more),
            Err(error) => eprintln!("spinwire: cannot look on {}: {error}", plain(&errand.host)),
        }
    }
    let jobs = jobs::group(members);
    anyhow::ensure!(!jobs.is_empty(), jobs::none_found(job));
    let mut explanations = Vec::from_iter(jobs.iter().map(Explanation::of));
    explanations.sort_by_key(|it| it.verdict);
    for (at, explanation) in explanations.iter().enumerate() {
        match args.json {
            true => writeln!(out, "{}", serde_json::to_string(explanation)?)?,
            false => write!(
                out,
                "{}{explanation}",
                if at > 0 { "\n----\n\n" } else { "" }
            )?,
        }
    }
    Ok(())
}
