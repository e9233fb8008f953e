//! `spinwire completions`: a shell's completion script, made from the command's own definition.

use std::io::{self, Write};

use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read it
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics on a failed write, so it is not given the pipe.
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut crate::Cli::command(),
        "spinwire",
        &mut script,
    );
    Ok(io::stdout().write_all(&script)?)
}
