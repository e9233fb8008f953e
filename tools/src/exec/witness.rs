//! Whether MPI really chose spinwire. The provider or the component appends to a file in every rank.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{say, users};

pub const VARIABLE: &str = "SPINWIRE_EXEC_WITNESS";

pub struct Witness {
    path: PathBuf,
    length_before: u64,
    _file: File,
}

impl Witness {
    /// Takes the user's file, or makes one in memory, which cannot be left behind.
    pub fn new() -> anyhow::Result<Witness> {
        let (path, file) = match users(VARIABLE) {
            Some(path) => {
                let path = std::path::absolute(path)?;
                let file = File::options().append(true).create(true).open(&path);
                let file =
                    file.with_context(|| format!("{VARIABLE}: cannot write {}", path.display()))?;
                (path, file)
            }
            None => {
                // `spinwire::bear_witness` knows it by this name.
                let file = File::from(memfd_create("spinwire-witness", MemfdFlags::CLOEXEC)?);
                let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
                (path.into(), file)
            }
        };
        Ok(Witness {
            length_before: file.metadata()?.len(),
            path,
            _file: file,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Speaks up if no rank has written. It is for a job of which no rank has called the muster.
    pub fn report(&self) {
        // Opening, unlike stat, makes NFS ask the server.
        let now = File::open(&self.path).and_then(|file| file.metadata());
        if now.is_ok_and(|now| now.len() > self.length_before) {
            return;
        }
        say(
            "no rank on this host used spinwire; ranks elsewhere are seen only if they can connect to \
             this one. SPINWIRE_LOG=info makes every rank report. MPICH uses spinwire only between \
             hosts, and must be built with libfabric (ofi). `spinwire info` shows whether the provider \
             and the Open MPI component are there",
        );
    }
}
