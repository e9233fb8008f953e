//! How a front end tells `spinwire exec` that a job has used it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Appends `line` to the file that `SPINWIRE_EXEC_WITNESS` names, if it is set.
///
/// `spinwire exec` warns about a job that leaves the file as it was. A rank that uses spinwire
/// writes its process id. A failure is ignored, since the file may be on another host.
pub fn bear_witness(line: &str) {
    // On another host, a descriptor of `spinwire exec` is some other process's file.
    let is_meant = |path: &PathBuf| {
        let is_ours = |file: PathBuf| file == Path::new("/memfd:spinwire-witness (deleted)");
        !path.starts_with("/proc") || path.read_link().is_ok_and(is_ours)
    };
    let path = std::env::var_os("SPINWIRE_EXEC_WITNESS").map(PathBuf::from);
    if let Some(path) = path.filter(is_meant) {
        let file = File::options().append(true).create(true).open(path);
        let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    }
}
