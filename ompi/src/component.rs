//! The components that Open MPI finds in this library, and the choice of a build.
//!
//! The layouts of these two have been the same since Open MPI 2.0. The `hook` runs before Open MPI chooses its
//! transports. It loads the build for that exact version, which checks the layouts that it uses and
//! then selects the `pml`. If nothing fits, the job runs on Open MPI alone.

mod versioned;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, ptr};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_NOW};

const NOT_AVAILABLE: c_int = -16;
/// More than `MPI_MAX_LIBRARY_VERSION_STRING` in any Open MPI.
const VERSION_ROOM: usize = 8192;

/// `mca_base_component_t`, and the `mca_base_component_data_t` that always follows it.
#[repr(C)]
struct Base {
    mca_version: [c_int; 3],
    project: [u8; 16],
    project_version: [c_int; 3],
    framework: [u8; 32],
    framework_version: [c_int; 3],
    name: [u8; 64],
    version: [c_int; 3],
    open: extern "C" fn() -> c_int,
    close_query_and_register: [usize; 3],
    flags_and_reserved: [u32; 8],
    data: [u32; 9],
}

type Init = unsafe extern "C" fn(priority: *mut c_int, bool, bool) -> *mut c_void;

/// `mca_pml_base_component_t`.
#[repr(C)]
struct Pml {
    base: Base,
    init: Init,
    finalize: extern "C" fn() -> c_int,
}

/// `spinwire_build_t`.
#[repr(C)]
struct Build {
    misfit: extern "C" fn() -> *const c_char,
    select: extern "C" fn() -> bool,
    init: Init,
    finalize: extern "C" fn() -> c_int,
}

const fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes
        .split_at_mut(text.len())
        .0
        .copy_from_slice(text.as_bytes());
    bytes
}

const fn base(framework: &str, major: c_int, open: extern "C" fn() -> c_int) -> Base {
    Base {
        mca_version: [2, 1, 0],
        project: padded("ompi"),
        project_version: [0; 3],
        framework: padded(framework),
        framework_version: [major, 0, 0],
        name: padded("spinwire"),
        version: [1, 0, 0],
        open,
        close_query_and_register: [0; 3],
        flags_and_reserved: [0; 8],
        data: [0; 9],
    }
}

#[unsafe(export_name = "mca_hook_spinwire_component")]
static HOOK: Base = base("hook", 1, open_hook);

#[unsafe(export_name = "mca_pml_spinwire_component")]
static PML: Pml = Pml {
    base: base("pml", 2, open_pml),
    init,
    finalize,
};

/// It declines once it has done its work, so Open MPI reads no more of it than its base.
extern "C" fn open_hook() -> c_int {
    if !build().is_some_and(|build| (build.select)()) {
        hide_the_provider();
    }
    NOT_AVAILABLE
}

extern "C" fn open_pml() -> c_int {
    build().map_or(NOT_AVAILABLE, |_| 0)
}

unsafe extern "C" fn init(priority: *mut c_int, progress: bool, threads: bool) -> *mut c_void {
    // SAFETY: the arguments are Open MPI's.
    build().map_or(ptr::null_mut(), |it| unsafe {
        (it.init)(priority, progress, threads)
    })
}

extern "C" fn finalize() -> c_int {
    build().map_or(0, |build| (build.finalize)())
}

/// Open MPI's libfabric layers return wrong data in some cases, so they get spinwire's provider
/// only if the user has asked for them.
fn hide_the_provider() {
    let is = |name, value: &str| env::var_os(name).is_some_and(|it| it == value);
    let asked = is("OMPI_MCA_pml", "cm") || is("OMPI_MCA_mtl", "ofi");
    if is("FI_PROVIDER", "spinwire") && !asked {
        // SAFETY: MPI_Init may not run beside other uses of the environment: Open MPI sets it too.
        unsafe { env::set_var("FI_PROVIDER", "^spinwire") };
    }
}

fn build() -> Option<&'static Build> {
    loaded().map(|(_, build)| build)
}

fn loaded() -> Option<(&'static Library, &'static Build)> {
    static LOADED: OnceLock<Option<(&Library, &Build)>> = OnceLock::new();
    *LOADED.get_or_init(|| load().inspect_err(|reason| explain(reason)).ok())
}

/// One line for the whole job.
fn explain(reason: &str) {
    if env::var_os("PMIX_RANK").is_none_or(|rank| rank == "0") {
        crate::say_for_all(&format!(
            "this job runs on Open MPI alone, without spinwire: {reason}"
        ));
    }
    spinwire::bear_witness("explained");
}

fn load() -> Result<(&'static Library, &'static Build), String> {
    let home = own_folder().ok_or("the component cannot tell where it is")?;
    let remedy = format!("run {} to make one", home.join("build-component").display());
    let version = open_mpi_version().ok_or("its version cannot be told")?;
    let named = env::var_os("SPINWIRE_OMPI_BUILDS").filter(|folder| !folder.is_empty());
    let path = named
        .map_or(home, PathBuf::from)
        .join(format!("pml-{version}.so"));
    if !path.exists() {
        return Err(format!(
            "there is no build for Open MPI {version}; {remedy}"
        ));
    }
    let unfit = |why: &dyn std::fmt::Display| {
        format!("the build for Open MPI {version} does not fit this one ({why}); {remedy}")
    };
    // SAFETY: a build runs nothing as it loads, and has this symbol. It is never unloaded.
    let (library, build): (&Library, &Build) = unsafe {
        let library = Library::open(Some(&path), RTLD_NOW).map_err(|error| unfit(&error))?;
        let library = &*Box::leak(Box::new(library));
        let build = library.get(b"spinwire_build_3");
        (library, *build.map_err(|error| unfit(&error))?)
    };
    match (build.misfit)() {
        reason if reason.is_null() => Ok((library, build)),
        // SAFETY: it is a static C string.
        reason => match unsafe { CStr::from_ptr(reason) }.to_string_lossy() {
            // No other build would do better.
            reason if reason.contains(';') => Err(reason.into()),
            reason => Err(unfit(&reason)),
        },
    }
}

/// The folder in which Open MPI found this library.
fn own_folder() -> Option<PathBuf> {
    // SAFETY: zeros are a valid value, and on success the name is a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr((&raw const HOOK).cast(), &mut found) != 0).then_some(())?;
        let path = OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes());
        Some(Path::new(path).parent()?.into())
    }
}

fn open_mpi_version() -> Option<String> {
    type Get = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    let (mut text, mut len) = ([0; VERSION_ROOM], 0);
    // SAFETY: nothing new is loaded. The function has that type, and may be called at any time.
    unsafe {
        // An interpreter may have loaded MPI out of the program's sight.
        let mpi = Library::open(Some("libmpi.so.40"), RTLD_LAZY | libc::RTLD_NOLOAD);
        let mpi = mpi.unwrap_or_else(|_| Library::this());
        mpi.get::<Get>(b"PMPI_Get_library_version").ok()?(text.as_mut_ptr(), &mut len);
    }
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?;
    Some(text.strip_prefix("Open MPI v")?.split(',').next()?.into())
}
