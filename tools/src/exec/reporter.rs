//! Keeps the files of `exec --report` up to date.
//!
//! Slurm ends a batch script's children with SIGKILL, so the files are written while the job runs too.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use rustix::fs::{Access, access};
use spinwire::inspect::{Ask, Muster};

use super::report::{Report, Seen};
use super::say;
use crate::jobs::{Found, Member};

/// Refuses a file that cannot be written, before the job has run for hours.
pub fn checked(file: &Path) -> anyhow::Result<PathBuf> {
    let shown = file.display();
    let path =
        std::path::absolute(file).with_context(|| format!("--report: cannot locate {shown}"))?;
    let is_folder = path.is_dir() || file.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(!is_folder, "--report: {shown} is a folder: name a file");
    let place = path.parent().filter(|_| !path.exists()).unwrap_or(&path);
    let writable = access(place, Access::WRITE_OK).map_err(io::Error::from);
    writable.with_context(|| format!("--report: cannot write {shown}"))?;
    Ok(path)
}

pub struct Reporter {
    files: Vec<PathBuf>,
    command: String,
    muster: Arc<Muster>,
    began: Instant,
    seen: Seen,
}

impl Reporter {
    /// There is none without a file.
    pub fn new(files: Vec<PathBuf>, command: &[String], muster: &Arc<Muster>) -> Option<Reporter> {
        (!files.is_empty()).then(|| Reporter {
            files,
            command: command.join(" "),
            muster: muster.clone(),
            began: Instant::now(),
            seen: Seen::new(),
        })
    }

    /// Looks at the job, and writes what is known so far.
    pub fn update(&mut self) {
        let mut ask = Ask::default();
        ask.peers = usize::MAX;
        for Member { card, after, .. } in Found::of_muster(self.muster.id()).look(ask, |_| None) {
            let endpoints = after.into_iter().flat_map(|it| it.endpoints);
            let endpoints = endpoints.filter(|it| it.state.is_some());
            (self.seen).extend(endpoints.map(|it| (it.id, (card.clone(), it))));
        }
        let report = self.report(None, Instant::now());
        for file in &self.files {
            // A failure that lasts is told of at the end.
            let _ = replace(file, &report);
        }
    }

    pub fn finish(&self, status: ExitStatus, ended: Instant) {
        let report = self.report(Some(status), ended);
        for file in &self.files {
            let in_place = |error: anyhow::Error| match error.downcast_ref().map(io::Error::kind) {
                // That would cut short the report of the latest look.
                Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Err(error),
                _ => Ok(fs::write(file, report.text_for(file)?)?),
            };
            if let Err(error) = replace(file, &report).or_else(in_place) {
                say(&format!(
                    "cannot write the report to {}: {error:#}",
                    file.display()
                ));
            }
        }
    }

    fn report(&self, status: Option<ExitStatus>, now: Instant) -> Report {
        let (time, seen) = (now - self.began, self.seen.clone());
        Report::of(&self.command, status, time, &self.muster, seen)
    }
}

/// Puts a new file in the old one's place, so that SIGKILL leaves one of them whole. It fails for a
/// pipe, or a name such as /dev/stdout, which can take only the last report.
fn replace(file: &Path, report: &Report) -> anyhow::Result<()> {
    let old = file.symlink_metadata().ok();
    ensure!(
        old.as_ref().is_none_or(Metadata::is_file),
        "it is no plain file"
    );
    let folder = file.parent().context("it has no folder")?;
    let mut new = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    if let Some(old) = old {
        new.as_file().set_permissions(old.permissions())?;
    }
    new.write_all(report.text_for(file)?.as_bytes())?;
    new.persist(file)?;
    Ok(())
}
