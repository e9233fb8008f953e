//! `spinwire manual`: the manual pages, made from the command's own definition.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    /// A folder that exists, such as /usr/local/share/man/man1
    folder: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    clap_mangen::generate_to(crate::Cli::command(), &args.folder)
        .with_context(|| format!("cannot write to {}", args.folder.display()))
}
