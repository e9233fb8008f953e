//! A seeded mix of every operation between real processes, which are stopped, killed and replaced
//! while it runs. Each worker checks every byte that it gets, and every promise that it can see.
//!
//! The seed fixes the settings, the choices and the faults, but not how the processes interleave.

mod access;
mod ledger;
mod messages;
mod orders;
mod supervisor;
mod worker;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(about = "Runs every operation between processes that are stopped and killed")]
struct Arguments {
    /// How long to run, such as 20s or 30m.
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Random by default.
    #[arg(long)]
    seed: Option<u64>,
    /// Holds all the workers together to about this percentage of one core.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    cpu: Option<u16>,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(card) = arguments.worker {
        worker::run(serde_json::from_str(&card).expect("a worker's card"));
        return ExitCode::SUCCESS;
    }
    let seed = arguments.seed.unwrap_or_else(|| fastrand::u64(..1 << 32));
    println!("soak: seed {seed}");
    match supervisor::run(seed, arguments.duration, arguments.cpu) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("soak: failed with seed {seed}: {failure}");
            ExitCode::FAILURE
        }
    }
}
