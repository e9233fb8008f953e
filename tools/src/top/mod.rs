//! `spinwire top`: the user's live jobs, rank by rank and peer by peer.

mod figures;
mod screen;
mod tables;

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant};

use figures::JobFigures;
use spinwire::inspect::Ask;

use crate::jobs::{self, Answer, Found};

/// How many of a rank's peers are shown, the busiest first.
const PEERS: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The id of any of the job's processes or of its launcher, its Slurm job id, or its program's name
    /// [default: all your jobs]
    job: Option<String>,
    /// The time between samples, such as 500ms or 5s
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print so many samples and exit, as it does once when there is no terminal
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print each sample as one JSON object
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(100)..=Duration::from_secs(600);
    let time = Some(crate::duration(text)?).filter(|it| range.contains(it));
    time.ok_or("give from 100ms to 10m".into())
}

/// Looks at a steady pace, and compares each look with the one before.
struct Sampler {
    job: Option<String>,
    interval: Duration,
    answers: HashMap<u64, Answer>,
    looked: Instant,
}

impl Sampler {
    fn new(args: &Args) -> Sampler {
        let mut sampler = Sampler {
            job: args.job.clone(),
            interval: args.interval,
            answers: HashMap::new(),
            looked: Instant::now(),
        };
        sampler.look();
        sampler
    }

    fn look(&mut self) -> Vec<JobFigures> {
        let (found, mut ask) = (Found::by_name(self.job.as_deref()), Ask::default());
        (ask.peers, ask.watch, ask.calls) = (PEERS, self.interval + 2 * jobs::PATIENCE, true);
        self.looked = Instant::now();
        let members = found.look(ask, |card| self.answers.remove(&card.id));
        self.answers = members
            .iter()
            .map(|it| (it.card.id, it.after.clone()))
            .collect();
        jobs::group(members).iter().map(JobFigures::of).collect()
    }

    fn next(&mut self) -> Vec<JobFigures> {
        thread::sleep(self.interval.saturating_sub(self.looked.elapsed()));
        self.look()
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (mut sampler, nothing) = (Sampler::new(&args), jobs::none_found(args.job.as_deref()));
    anyhow::ensure!(args.job.is_none() || !sampler.answers.is_empty(), nothing);
    if !args.json && args.count.is_none() && io::stdout().is_terminal() {
        return screen::run(move || sampler.next());
    }
    for _ in 0..args.count.unwrap_or(1) {
        let jobs = sampler.next();
        let text = match args.json {
            true => serde_json::json!({ "jobs": jobs }).to_string(),
            false if jobs.is_empty() => tables::NO_JOBS.into(),
            false => Vec::from_iter(jobs.iter().map(tables::text)).join("\n"),
        };
        writeln!(io::stdout(), "{text}")?;
    }
    Ok(())
}
