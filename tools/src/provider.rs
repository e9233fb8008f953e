//! Where the libfabric provider and the Open MPI component are.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Context;

pub const LIBRARY: &str = "libspinwire_fi.so";
pub const REMEDY: &str =
    "run `make build` or `make install`, or name its folder in FI_PROVIDER_PATH";

/// The provider's library: the one that the user names, or else the one that came with this command.
pub fn find() -> anyhow::Result<PathBuf> {
    let folders = [named_folders(), own_folders()?].concat();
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

/// The folder of the Open MPI component that came with the provider in `library`, or with this command.
pub fn component_folder(library: &Path) -> Option<PathBuf> {
    let homes = library
        .parent()
        .map(PathBuf::from)
        .into_iter()
        .chain(own_folders().ok()?);
    let mut folders = homes.map(|home| home.join("openmpi"));
    folders.find(|folder| folder.join("mca_pml_spinwire.so").is_file())
}

/// Where the libraries are after `make build`, and after `make install`.
fn own_folders() -> anyhow::Result<Vec<PathBuf>> {
    let command = env::current_exe().context("cannot tell where this command is")?;
    let installed = command
        .ancestors()
        .nth(2)
        .map(|prefix| prefix.join("lib/spinwire"));
    Ok(command
        .parent()
        .map(PathBuf::from)
        .into_iter()
        .chain(installed)
        .collect())
}
