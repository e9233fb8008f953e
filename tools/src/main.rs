//! The `spinwire` command. Each subcommand is a module with its `Args` and its `run`.

mod check;
mod completions;
mod exec;
mod info;
mod jobs;
mod manual;
mod ping;
mod provider;
mod signals;
mod text;
mod top;
mod why;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

const ENVIRONMENT: &str = "\
Environment:

SPINWIRE_CONFIG names a TOML file of settings, and SPINWIRE_NAME overrides its setting NAME.

SPINWIRE_TRANSPORTS lists some of tcp,shm,verbs. One that cannot be had is an error.

SPINWIRE_KEY or SPINWIRE_KEY_FILE gives the job's key, which a HOST:PORT address needs.

SPINWIRE_LOG=info prints each peer's transport, and a summary at close.";

/// Measure, inspect and configure the spinwire communication engine
#[derive(Parser)]
#[command(name = "spinwire", version, after_long_help = ENVIRONMENT)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, message rate and bandwidth between two pinned processes
    Bench(spinwire_bench::Options),
    /// Validate a configuration, and show where ranks and pollers would run
    Check(check::Args),
    /// Show what this machine offers, and how to mend what it lacks
    Info(info::Args),
    /// Reach an endpoint, and say which step failed
    Ping(ping::Args),
    /// Run mpirun, mpiexec or srun with every setting that selects spinwire
    Exec(exec::Args),
    /// Explain why a running job is stuck, or say that it is not
    Why(why::Args),
    /// Show your running jobs: rates, queues and waiting time for each rank and peer
    Top(top::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual(manual::Args),
}

/// A time such as `90s` or `5m`. A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .and_then(|it| Duration::try_from_secs_f64(it).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text.trim()).ok());
    (time.filter(|it| !it.is_zero())).ok_or("give a time above zero, such as 90s, 5m or 1h".into())
}

/// Parses the command line. A mistake gets one line, since every rank of a job repeats it.
fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        let text = error.to_string();
        let Some(message) = text.strip_prefix("error: ") else {
            error.exit()
        };
        let is_cause = |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more");
        let parts = message.split("\n\n").take_while(is_cause);
        let parts = parts.map(|part| Vec::from_iter(part.split_whitespace()).join(" "));
        eprintln!("spinwire: {}", Vec::from_iter(parts).join("; "));
        std::process::exit(error.exit_code())
    })
}

fn main() -> ExitCode {
    let cli = parse();
    spinwire::log_to_stderr();
    let outcome = match cli.command {
        Command::Bench(options) => spinwire_bench::run(options),
        Command::Check(args) => check::run(args),
        Command::Info(args) => info::run(args),
        Command::Exec(args) => exec::run(args),
        Command::Why(args) => why::run(args),
        Command::Top(args) => top::run(args),
        Command::Ping(args) => ping::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Manual(args) => manual::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A reader such as `head` that has seen enough needs no message.
            let cause = error.downcast_ref().map(std::io::Error::kind);
            if cause != Some(ErrorKind::BrokenPipe) {
                eprintln!("spinwire: {error:#}");
            }
            ExitCode::FAILURE
        }
    }
}
