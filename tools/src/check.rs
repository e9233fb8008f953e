//! `spinwire check`: validates a configuration.

use std::path::PathBuf;

use spinwire::Config;

#[derive(clap::Args)]
pub struct Args {
    /// The TOML configuration file
    file: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    Ok(Config::from_file(&args.file)?.validate()?)
}
