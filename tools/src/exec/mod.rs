//! `spinwire exec`: runs a launcher with every setting that selects spinwire.

mod child;
mod config;
mod forwarding;
mod overseer;
mod report;
mod reporter;
mod selection;
mod witness;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use spinwire::Config;
use spinwire::inspect::{self, Muster};

use crate::provider;
use overseer::Overseer;
use reporter::Reporter;
use witness::Witness;

#[derive(clap::Args)]
pub struct Args {
    /// A configuration file for every rank, which each host must have at the same path
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write a page of the job's traffic and waiting time; FILE.json gets JSON instead
    #[arg(long, value_name = "FILE")]
    report: Vec<PathBuf>,
    /// Print what `spinwire why` would once nothing has moved for this long, and at the job's time limit
    #[arg(long, value_name = "TIME", value_parser = crate::duration)]
    stall: Option<Duration>,
    /// The launcher and its arguments, such as: mpirun -n 2 ./app
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// The variables that are added to the user's environment, or lengthened.
type Variables = BTreeMap<&'static str, OsString>;

/// Ends this process as the command ended, unless the command could not be prepared.
pub fn run(mut args: Args) -> anyhow::Result<()> {
    let file = config::checked(args.config.clone())?;
    let library = provider::find().map_err(|error| anyhow!("{error:#}: {}", provider::REMEDY))?;
    let mut variables = selection::variables(&library)?;
    variables.extend(file.map(|file| (config::VARIABLE, file)));
    let witness = Witness::new()?;
    variables.insert(witness::VARIABLE, witness.path().into());
    let reports = args.report.iter().map(|file| reporter::checked(file));
    let reports = reports.collect::<anyhow::Result<Vec<_>>>()?;
    let (is_watched, typed) = (
        args.stall.is_some() || !reports.is_empty(),
        inspect::command_line(&args.command),
    );
    let muster = muster(&args, is_watched)?.map(Arc::new);
    variables.extend((muster.as_ref()).map(|it| (Muster::VARIABLE, it.invitation().into())));
    forwarding::add(&mut variables, &mut args.command);

    let overseer = muster.as_ref().filter(|_| is_watched).map(|muster| {
        let reporter = Reporter::new(reports, &typed, muster);
        Overseer::start(muster.id(), args.stall, reporter)
    });
    let overseer = overseer.transpose()?;
    let program = &args.command[0];
    let mut command = Command::new(program);
    let ended = child::run(command.args(&args.command[1..]).envs(variables), || {
        overseer.iter().for_each(Overseer::explain_the_end)
    });
    if let Ok(&status) = ended.as_ref() {
        if let Some(overseer) = overseer {
            overseer.finish(status);
        }
        // A launcher that has failed has said why, and may have started no rank.
        let has_run = status.success() && !forwarding::only_queues(&args.command);
        if has_run && muster.is_none_or(|it| it.cards().is_empty()) {
            witness.report();
        }
    }
    match ended {
        Ok(status) => child::exit_like(status),
        Err(error) => {
            say(&format!("cannot run {}: {error}", program.display()));
            // A shell's codes for the same two failures.
            process::exit(if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            })
        }
    }
}

/// The list of the job's processes, which lets a look from one host reach all. A job runs without.
fn muster(args: &Args, is_needed: bool) -> anyhow::Result<Option<Muster>> {
    let file = args.config.as_ref().map(Config::from_file).transpose()?;
    let is_off = !file.unwrap_or_default().inspects()?;
    let only_queues = forwarding::only_queues(&args.command);
    ensure!(
        !is_needed || !only_queues,
        "sbatch ends before its job starts: put `spinwire exec` with --report or --stall in the script"
    );
    ensure!(
        !is_needed || !is_off,
        "--report and --stall need the setting `inspect`, which is off"
    );
    if only_queues || is_off {
        return Ok(None);
    }
    match Muster::open(!args.report.is_empty()) {
        Err(_) if !is_needed => Ok(None),
        muster => Ok(Some(muster.context("cannot listen for the job's ranks")?)),
    }
}

/// The user's own value of a variable. An empty one counts as unset.
fn users(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// A closed standard error must not change the job's exit status.
fn say(message: &str) {
    let _ = writeln!(io::stderr(), "spinwire: {message}");
}
