//! The `spinwire` command. Each subcommand is a module with its `Args` and its `run`.

mod check;
mod info;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Measure, inspect and configure the spinwire communication engine
#[derive(Parser)]
#[command(name = "spinwire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Validate a configuration file, and show where its pollers would run
    Check(check::Args),
    /// Show what this machine offers, and how to mend what it lacks
    Info(info::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    spinwire::log_to_stderr();
    let outcome = match cli.command {
        Command::Check(args) => check::run(args),
        Command::Info(args) => info::run(args),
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
