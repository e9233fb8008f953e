//! The values of Open MPI's own parameters.
//!
//! They may come from the user's files or the site's, and only Open MPI knows where those are.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use crate::exec::users;

const INFO: &str = "ompi_info";

/// What `ompi_info` printed. It is empty where there is no Open MPI 4.
pub struct Parameters(Vec<u8>);

impl Parameters {
    /// Asks the installation that `launcher` belongs to, or else the one on `PATH`.
    pub fn of(launcher: &OsStr) -> Parameters {
        let beside = Path::new(launcher)
            .parent()
            .filter(|it| *it != Path::new(""));
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = beside.map(Into::into).into_iter();
        let folder = (folders.chain(env::split_paths(&path))).find(|it| it.join(INFO).exists());
        // Only Open MPI 4 has this daemon. Open MPI 5 may take half a second to answer.
        let Some(folder) = folder.filter(|it| it.join("orted").exists()) else {
            return Parameters(Vec::new());
        };
        let output = Command::new(folder.join(INFO))
            .args([
                "--param",
                "mca",
                "all",
                "--level",
                "9",
                "--internal",
                "--parsable",
            ])
            // Loading the components would take a quarter of a second.
            .env("OMPI_MCA_mca_base_component_path", "/dev/null")
            .output();
        Parameters(output.map(|output| output.stdout).unwrap_or_default())
    }

    /// The value of the parameter that this environment variable sets, unless it is empty.
    pub fn get(&self, variable: &str) -> Option<OsString> {
        users(variable).or_else(|| {
            let name = variable.strip_prefix("OMPI_MCA_")?;
            let start = format!("mca:mca:base:param:{name}:value:");
            let mut lines = self.0.split(|&byte| byte == b'\n');
            match lines.find_map(|line| line.strip_prefix(start.as_bytes()))? {
                [] => None,
                [b'"', value @ .., b'"'] if value.contains(&b':') => Some(value),
                value => Some(value),
            }
            .map(|value| OsStr::from_bytes(value).to_owned())
        })
    }
}
