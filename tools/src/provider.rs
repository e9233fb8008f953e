//! Where the libfabric provider is.

use std::env;
use std::path::PathBuf;

use anyhow::Context;

pub const LIBRARY: &str = "libspinwire_fi.so";
pub const REMEDY: &str =
    "run `make build` or `make install`, or name its folder in FI_PROVIDER_PATH";

/// The provider's library: the one that the user names, or else the one that came with this command.
pub fn find() -> anyhow::Result<PathBuf> {
    let command = env::current_exe().context("cannot tell where this command is")?;
    let mut folders = named_folders();
    folders.extend(command.parent().map(PathBuf::from));
    folders.extend(
        command
            .ancestors()
            .nth(2)
            .map(|prefix| prefix.join("lib/spinwire")),
    );
    let mut libraries = folders.iter().map(|folder| folder.join(LIBRARY));
    let library = libraries
        .find(|library| library.is_file())
        .with_context(|| {
            let folders: Vec<_> = folders
                .iter()
                .map(|folder| folder.to_string_lossy())
                .collect();
            format!("there is no {LIBRARY} in {}", folders.join(" or "))
        })?;
    Ok(std::path::absolute(library)?)
}

/// The folders of `FI_PROVIDER_PATH`. A leading `@` is an option of libfabric's.
pub fn named_folders() -> Vec<PathBuf> {
    let path = env::var("FI_PROVIDER_PATH").unwrap_or_default();
    let folders = path.trim_start_matches('@').split(':');
    folders
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
        .collect()
}
