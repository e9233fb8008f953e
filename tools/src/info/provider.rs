//! Loads the provider as libfabric does. libfabric itself hides the loader's error.

use std::path::Path;

use libloading::os::unix::{Library, RTLD_NOW};

use super::Finding;
use crate::provider;

pub fn finding() -> Finding {
    let library = match provider::find() {
        Ok(library) => library,
        Err(error) => return Finding::lacking(format!("{error:#}"), provider::REMEDY),
    };
    match load(&library) {
        Ok(()) => Finding::good(format!("{} loads", library.display())),
        Err(error) => Finding::lacking(
            format!("{} does not load: {error:#}", library.display()),
            "install libfabric 1.17 or later (libfabric1), or build again on this system with `make build`",
        ),
    }
}

fn load(path: &Path) -> anyhow::Result<()> {
    // SAFETY: this is the library that every rank is about to load, initialisers and all.
    let library = unsafe { Library::open(Some(path), RTLD_NOW) }?;
    // SAFETY: the entry point is only looked up, never called.
    unsafe { library.get::<unsafe extern "C" fn()>(b"fi_prov_ini\0") }?;
    Ok(())
}
