//! Lists the builds of the Open MPI component. Only a rank can tell whether one fits its Open MPI.

use std::fs;
use std::path::PathBuf;

use super::Finding;
use crate::provider;

pub fn finding() -> Finding {
    let library = provider::find().unwrap_or_default();
    let Some(component) = provider::component_folder(&library) else {
        return Finding::lacking(
            "there is no component for Open MPI",
            "run `make build` or `make install`",
        );
    };
    let named = std::env::var_os("SPINWIRE_OMPI_BUILDS").filter(|folder| !folder.is_empty());
    let builds = named.map_or(component.clone(), PathBuf::from);
    let files = fs::read_dir(&builds).into_iter().flatten().flatten();
    let mut versions: Vec<String> = files
        .filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            Some(name.strip_prefix("pml-")?.strip_suffix(".so")?.into())
        })
        .collect();
    versions.sort_by_key(|version| (version.len(), version.clone()));
    if versions.is_empty() {
        return Finding::lacking(
            format!("{} has no build of the component", builds.display()),
            format!("run {}", component.join("build-component").display()),
        );
    }
    Finding::good(format!(
        "{} has builds for {}",
        builds.display(),
        versions.join(", ")
    ))
}
