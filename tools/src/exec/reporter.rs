//! Keeps the files of `exec --report` up to date.
//!
//! Slurm ends a batch script's children with SIGKILL, so the files are written while the job runs too.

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
    let writable = access(place, Access::WRITE_OK).map_err(std::io::Error::from);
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
        let report = self.report(None);
        // A pipe, or a name such as /dev/stdout, can take only one report.
        let is_rewritable =
            |file: &&PathBuf| !file.symlink_metadata().is_ok_and(|it| !it.is_file());
        for file in self.files.iter().filter(is_rewritable) {
            // A failure that lasts is told of at the end.
            let _ = report.write(file);
        }
    }

    pub fn finish(&self, status: ExitStatus) {
        let report = self.report(Some(status));
        let failures = self
            .files
            .iter()
            .filter_map(|file| report.write(file).err());
        failures.for_each(|error| say(&format!("{error:#}")));
    }

    fn report(&self, status: Option<ExitStatus>) -> Report {
        let (time, seen) = (self.began.elapsed(), self.seen.clone());
        Report::of(&self.command, status, time, &self.muster, seen)
    }
}
