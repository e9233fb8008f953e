//! A PMIx client. The library is loaded at run time, so that building needs no PMIx and one
//! binary runs under any launcher. The types below are from the PMIx standard's ABI.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{Job, JobError, Launcher};

const SUCCESS: c_int = 0;
/// A non-blocking call that was over at once, and makes no callback.
const OPERATION_SUCCEEDED: c_int = -157;
const TIMEOUT: c_int = -24;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    uint32: u32,
    string: *mut c_char,
    /// As large as the largest member.
    bytes: [u8; 3 * size_of::<usize>()],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

// SAFETY: the only `Info` is the constant below, which holds no pointer and is never written.
unsafe impl Sync for Info {}

/// Has a fence bring every rank's values, or each get would be a request to another host.
/// It is static because PMIx may read it until the fence ends.
static COLLECT_DATA: Info = Info {
    key: padded(b"pmix.collect"),
    flags: 0,
    value: Value {
        kind: TYPE_BOOL,
        data: Data {
            bytes: padded(&[1]),
        },
    },
};

const fn padded<const N: usize>(start: &[u8]) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.split_at_mut(start.len()).0.copy_from_slice(start);
    bytes
}

/// The outcome of the process's one fence, set from PMIx's own thread.
static FENCE: AtomicI32 = AtomicI32::new(PENDING);
const PENDING: c_int = c_int::MAX;

extern "C" fn fence_ended(status: c_int, _: *mut c_void) {
    FENCE.store(status, Ordering::Release);
}

type Callback = extern "C" fn(c_int, *mut c_void);

struct Pmix {
    me: Proc,
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

pub(super) fn join() -> Result<Job, JobError> {
    let mut pmix = Pmix::load().map_err(|error| JobError::NoLibrary {
        reason: error.to_string(),
    })?;
    // SAFETY: `me` is a writable `pmix_proc_t`, and there are no directives.
    let status = unsafe { (pmix.init)(&mut pmix.me, ptr::null_mut(), 0) };
    pmix.check("PMIx_Init", status)?;
    let size = pmix.fetch(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32)?;
    // SAFETY: `fetch` has checked that this is the member in use.
    let size = unsafe { size.uint32 };
    Ok(Job::new(
        pmix.me.rank as usize,
        size as usize,
        Some(Box::new(pmix)),
    ))
}

impl Pmix {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers ask nothing of the caller. Its plug-ins need its symbols
        // to be global. Each field's type is its function's prototype in pmix.h, and the library
        // is never unloaded, so the pointers stay good.
        unsafe {
            let library = Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                me: Proc {
                    namespace: [0; 256],
                    rank: 0,
                },
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, step: &'static str, status: c_int) -> Result<(), JobError> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: PMIx returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(JobError::Launcher {
            step,
            reason: reason.to_string_lossy().into_owned(),
        })
    }

    /// Gets a value of the given type. A string in it is the caller's to free.
    fn fetch(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data, JobError> {
        let (owner, mut value) = (Proc { rank, ..self.me }, ptr::null_mut());
        // SAFETY: every pointer is to a live value of the right type, and there are no directives.
        let status = unsafe { (self.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) };
        self.check("PMIx_Get", status)?;
        // SAFETY: on success `value` is null, or a value from `malloc` that is now ours.
        let found = unsafe {
            let found = (!value.is_null()).then(|| value.read());
            libc::free(value.cast());
            found
        };
        found
            .filter(|value| value.kind == kind)
            .map(|value| value.data)
            .ok_or_else(|| missing(key))
    }
}

impl Launcher for Pmix {
    fn put(&mut self, key: &str, value: &str) -> Result<(), JobError> {
        let (key, text) = (c_string(key), c_string(value));
        let mut value = Value {
            kind: TYPE_STRING,
            data: Data {
                string: text.as_ptr().cast_mut(),
            },
        };
        // SAFETY: both strings outlive the call, which only copies them.
        self.check("PMIx_Put", unsafe {
            (self.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value)
        })?;
        // SAFETY: PMIx is initialised.
        self.check("PMIx_Commit", unsafe { (self.commit)() })
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String, JobError> {
        let key = c_string(key);
        let data = self.fetch(rank as u32, &key, TYPE_STRING)?;
        // SAFETY: `fetch` has checked that this is a string: null, or from `malloc` and ours.
        let text = unsafe {
            let text = (!data.string.is_null()).then(|| CStr::from_ptr(data.string).to_owned());
            libc::free(data.string.cast());
            text
        };
        Ok(text
            .ok_or_else(|| missing(&key))?
            .to_string_lossy()
            .into_owned())
    }

    fn start_fence(&mut self) -> Result<(), JobError> {
        FENCE.store(PENDING, Ordering::Release);
        // SAFETY: no list of processes means the whole job, and the directive is static.
        match unsafe {
            (self.fence)(
                ptr::null(),
                0,
                &COLLECT_DATA,
                1,
                fence_ended,
                ptr::null_mut(),
            )
        } {
            OPERATION_SUCCEEDED => FENCE.store(SUCCESS, Ordering::Release),
            status => self.check("PMIx_Fence", status)?,
        }
        Ok(())
    }

    fn fence_is_over(&mut self) -> Result<bool, JobError> {
        match FENCE.load(Ordering::Acquire) {
            PENDING => Ok(false),
            // Slurm numbers each host's fences, so one that is repeated would not meet the others.
            TIMEOUT => Err(JobError::TimedOut),
            status => self.check("PMIx_Fence", status).map(|()| true),
        }
    }

    fn finish(&mut self) -> Result<(), JobError> {
        // SAFETY: PMIx is initialised, and there are no directives.
        self.check("PMIx_Finalize", unsafe { (self.finalize)(ptr::null(), 0) })
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("keys and addresses hold no NUL")
}

fn missing(key: &CStr) -> JobError {
    JobError::Launcher {
        step: "PMIx_Get",
        reason: format!("{key:?} has no value of the right type"),
    }
}
