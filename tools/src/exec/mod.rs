//! `spinwire exec`: runs a launcher with every setting that selects spinwire.

mod child;
mod config;
mod forwarding;
mod selection;
mod witness;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::{self, Command};

use anyhow::anyhow;

use crate::provider;
use witness::Witness;

#[derive(clap::Args)]
pub struct Args {
    /// A configuration file for every rank, which each host must have at the same path
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The launcher and its arguments, such as: mpirun -n 2 ./app
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// The variables that are added to the user's environment, or lengthened.
type Variables = BTreeMap<&'static str, OsString>;

/// Ends this process as the command ended, unless the command could not be prepared.
pub fn run(mut args: Args) -> anyhow::Result<()> {
    let file = config::checked(args.config)?;
    let library = provider::find().map_err(|error| anyhow!("{error:#}: {}", provider::REMEDY))?;
    let mut variables = selection::variables(&library)?;
    variables.extend(file.map(|file| (config::VARIABLE, file)));
    let witness = Witness::new()?;
    variables.insert(witness::VARIABLE, witness.path().into());
    forwarding::add(&mut variables, &mut args.command);

    let program = &args.command[0];
    let mut command = Command::new(program);
    let ended = child::run(command.args(&args.command[1..]).envs(variables));
    if ended.is_ok() && !forwarding::only_queues(&args.command) {
        witness.report();
    }
    drop(witness);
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

/// The user's own value of a variable. An empty one counts as unset.
fn users(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// A closed standard error must not change the job's exit status.
fn say(message: &str) {
    let _ = writeln!(io::stderr(), "spinwire: {message}");
}
