//! A file that the provider or the component appends to in every rank, to show whether MPI really chose it.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;

use super::{say, users};

pub const VARIABLE: &str = "SPINWIRE_EXEC_WITNESS";

pub struct Witness {
    path: PathBuf,
    length_before: u64,
    /// The file has a folder of its own, so that a host that lacks it cannot leave a file behind.
    folder: Option<TempDir>,
}

impl Witness {
    /// Takes the user's file, or makes one. A cluster's hosts usually share the home folder.
    pub fn new() -> anyhow::Result<Witness> {
        let (path, folder) = match users(VARIABLE) {
            Some(path) => (std::path::absolute(path)?, None),
            None => {
                let make_in = |parent| TempDir::with_prefix_in(".spinwire-exec-", parent);
                let folder = env::home_dir()
                    .and_then(|home| make_in(home).ok())
                    .map_or_else(|| make_in(env::temp_dir()), Ok)
                    .with_context(|| format!("set {VARIABLE} to a file that can be written"))?;
                (folder.path().join("ranks"), Some(folder))
            }
        };
        let file = File::options().append(true).create(true).open(&path);
        let file = file.with_context(|| format!("{VARIABLE}: cannot write {}", path.display()))?;
        Ok(Witness {
            length_before: file.metadata()?.len(),
            path,
            folder,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Speaks up if no rank has written. That proves nothing about hosts that lack the file.
    pub fn report(&self) {
        // Opening, unlike stat, makes NFS ask the server.
        let now = File::open(&self.path).and_then(|file| file.metadata());
        if now.is_ok_and(|now| now.len() > self.length_before) {
            return;
        }
        say(&format!(
            "no rank on this host used spinwire; ranks elsewhere are seen only if they share {}. \
             SPINWIRE_LOG=info makes every rank report. MPICH uses spinwire only between hosts, \
             and must be built with libfabric (ofi). `spinwire info` shows whether the provider \
             and the Open MPI component are there",
            self.shared_folder().display()
        ));
    }

    fn shared_folder(&self) -> &Path {
        let made = self.folder.as_ref().map_or(&*self.path, TempDir::path);
        made.parent().unwrap_or(made)
    }
}
