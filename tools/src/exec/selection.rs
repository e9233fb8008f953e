//! The variables that make each MPI choose spinwire. Each MPI ignores the others', so all are set
//! and the command may be any launcher, or a script that calls one.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, ensure};

use super::{Variables, say, users};
use crate::provider;

/// MPICH, and libfabric's other users, run on the provider.
const SETTINGS: [(&str, &str); 2] = [("FI_PROVIDER", "spinwire"), ("MPIR_CVAR_CH4_NETMOD", "ofi")];

/// Open MPI needs only to find the component, which then makes its own choices in each rank.
/// Open MPI 5's launcher would also give the second name's value to PMIx, which cannot read it.
const COMPONENT_PATH: [&str; 2] = [
    "OMPI_MCA_opal_mca_base_component_path",
    "OMPI_MCA_mca_base_component_path",
];
const DEFAULT_COMPONENT_PATH: &str = "SYSTEM_DEFAULT:USER_DEFAULT";
/// With no component, these keep Open MPI off the provider, on which it can return wrong data.
const WITHOUT_COMPONENT: [(&str, &str); 2] = [
    ("OMPI_MCA_mtl", "^ofi"),
    ("OMPI_MCA_btl", "^ofi,openib,uct"),
];

/// What selects the provider in `library` and the component beside it, less what the user has set.
pub fn variables(library: &Path) -> anyhow::Result<Variables> {
    let folder = library.parent().context("the provider is in no folder")?;
    let mut variables = Variables::new();
    for (name, ours) in SETTINGS {
        match users(name) {
            None => drop(variables.insert(name, ours.into())),
            Some(theirs) if theirs == ours => {}
            Some(theirs) => say(&format!(
                "keeping your {name}={}; unset it to get {ours}, which selects spinwire",
                theirs.display()
            )),
        }
    }

    if !provider::named_folders()
        .iter()
        .any(|named| named == folder)
    {
        let path = users("FI_PROVIDER_PATH")
            .into_iter()
            .chain([searchable(folder)?]);
        variables.insert(
            "FI_PROVIDER_PATH",
            Vec::from_iter(path).join(OsStr::new(":")),
        );
    }

    match provider::component_folder(library) {
        Some(components) => {
            let theirs = COMPONENT_PATH.into_iter().find_map(users);
            let path = [
                searchable(&components)?,
                theirs.unwrap_or(DEFAULT_COMPONENT_PATH.into()),
            ];
            variables.insert(COMPONENT_PATH[0], path.join(OsStr::new(":")));
        }
        None => {
            let unset = WITHOUT_COMPONENT
                .into_iter()
                .filter(|(name, _)| users(name).is_none());
            variables.extend(unset.map(|(name, value)| (name, value.into())));
        }
    }
    Ok(variables)
}

fn searchable(folder: &Path) -> anyhow::Result<OsString> {
    ensure!(
        !folder.as_os_str().as_encoded_bytes().contains(&b':'),
        "MPI cannot search {}, whose name has a colon: move {} to another folder",
        folder.display(),
        provider::LIBRARY
    );
    Ok(folder.into())
}

pub fn names() -> impl Iterator<Item = &'static str> {
    let settings = SETTINGS.into_iter().chain(WITHOUT_COMPONENT);
    let open_mpi = [COMPONENT_PATH[0], "OMPI_MCA_pml"];
    settings.map(|(name, _)| name).chain(open_mpi)
}
