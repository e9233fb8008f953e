//! Checks the job's configuration once, before any rank starts, and names its file to the ranks.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};
use spinwire::Config;

pub const VARIABLE: &str = "SPINWIRE_CONFIG";

/// The absolute path of the file that `--config` or the variable names, if either does.
///
/// The ranks may run on other machines than this one, so only the syntax is judged.
pub fn checked(option: Option<PathBuf>) -> anyhow::Result<Option<OsString>> {
    let inherited = || {
        let value = super::users(VARIABLE)?;
        Some(PathBuf::from(value.to_string_lossy().trim())).filter(|path| path != Path::new(""))
    };
    let Some(file) = option.or_else(inherited) else {
        Config::default().check_syntax()?;
        return Ok(None);
    };
    let shown = file.display();
    ensure!(
        file.is_file() || !file.exists(),
        "{shown} is not a regular file, and every rank must read it: save the settings in a file"
    );
    Config::from_file(&file)?.check_syntax()?;
    // Ranks may start in another folder. Links stay, since other hosts may mount their targets
    // elsewhere.
    let absolute = path::absolute(&file).with_context(|| format!("cannot locate {shown}"))?;
    ensure!(
        absolute.to_str().is_some_and(|text| text == text.trim()),
        "{VARIABLE} cannot hold the path of {shown}, which is not UTF-8 or ends in a space: rename it"
    );
    Ok(Some(absolute.into()))
}
