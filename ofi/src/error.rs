//! libfabric's error numbers, and the engine's errors in those terms.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Mutex;

use spinwire::{Cause, Error, OpenError, Peer};

use crate::boundary::{copy_text, locked};
use crate::sys;

/// A positive libfabric error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

impl Errno {
    pub const AGAIN: Errno = Errno(libc::EAGAIN);
    pub const AVAIL: Errno = Errno(sys::FI_EAVAIL as c_int);
    pub const BAD_FLAGS: Errno = Errno(sys::FI_EBADFLAGS as c_int);
    pub const BAD_STATE: Errno = Errno(sys::FI_EOPBADSTATE as c_int);
    pub const BUSY: Errno = Errno(libc::EBUSY);
    pub const INTERRUPTED: Errno = Errno(libc::EINTR);
    pub const INVALID: Errno = Errno(libc::EINVAL);
    pub const MESSAGE_SIZE: Errno = Errno(libc::EMSGSIZE);
    pub const NO_DATA: Errno = Errno(libc::ENODATA);
    pub const NO_MEMORY: Errno = Errno(libc::ENOMEM);
    pub const NOT_IMPLEMENTED: Errno = Errno(libc::ENOSYS);
    pub const NOT_SUPPORTED: Errno = Errno(libc::EOPNOTSUPP);
    pub const OTHER: Errno = Errno(sys::FI_EOTHER as c_int);
    pub const TIMED_OUT: Errno = Errno(libc::ETIMEDOUT);
    pub const TOO_SMALL: Errno = Errno(sys::FI_ETOOSMALL as c_int);

    /// Fails with this error unless `condition` holds.
    #[inline(always)]
    pub fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Errno {
        Errno(match error {
            Error::QueueFull => libc::EAGAIN,
            Error::PeerFull => libc::ENOBUFS,
            Error::NotConnected => libc::ENOTCONN,
            Error::NoMessage => libc::ENOMSG,
            Error::Truncated => sys::FI_ETRUNC as c_int,
            Error::Cancelled(_) => libc::ECANCELED,
            Error::Withdrawn => libc::ECONNABORTED,
            Error::TimedOut(_) | Error::PeerDown(Cause::Silent) => libc::ETIMEDOUT,
            Error::PeerDown(Cause::Reset) | Error::LinkReset | Error::MessagesLost => {
                libc::ECONNRESET
            }
            Error::PeerDown(Cause::Unreachable) => libc::EHOSTUNREACH,
            Error::PeerDown(Cause::System(errno)) | Error::System(errno) => errno,
            Error::PeerDown(_) => libc::ECONNREFUSED,
            Error::PeerClosed | Error::Closed => libc::ESHUTDOWN,
            Error::BadKey | Error::RegionClosed => libc::EKEYREJECTED,
            Error::OutOfBounds | Error::AccessDenied => libc::EACCES,
            Error::KeyInUse => sys::FI_ENOKEY as c_int,
            Error::Misaligned | Error::StaleHandle | Error::BadOperands => libc::EINVAL,
            _ => libc::EIO,
        })
    }
}

/// A number cannot carry the remedy, so the message is printed.
impl From<OpenError> for Errno {
    fn from(error: OpenError) -> Errno {
        tracing::error!("{error}");
        match error {
            OpenError::System { error, .. } => error.into(),
            _ => Errno::INVALID,
        }
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Errno {
        Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Provider error numbers from here up stand for the entries of `EXPLAINED`.
const FIRST_EXPLAINED: usize = 1000;

/// Once `EXPLAINED` is so long, new entries name no peer.
const MOST_NAMED: usize = 4096;

/// Each distinct error seen so far, the name of its peer, and their message. None is ever removed.
static EXPLAINED: Mutex<Vec<(Error, String, CString)>> = Mutex::new(Vec::new());

/// The `prov_errno` from which `strerror` gives the engine's own words.
pub fn provider_number(error: Error, peer: Option<Peer>) -> c_int {
    let mut explained = locked(&EXPLAINED);
    // Peeks miss and receives are cancelled all the time, through no fault of a peer's.
    let is_routine = matches!(error, Error::NoMessage | Error::Cancelled(_));
    let peer = peer.filter(|_| !is_routine && explained.len() < MOST_NAMED);
    let name = peer.map(|it| format!("{it}: ")).unwrap_or_default();
    let known = (explained.iter()).position(|entry| entry.0 == error && entry.1 == name);
    let index = known.unwrap_or_else(|| {
        let text = CString::new(format!("{name}{error}")).unwrap_or_default();
        explained.push((error, name, text));
        explained.len() - 1
    });
    (FIRST_EXPLAINED + index) as c_int
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub unsafe extern "C" fn strerror<Queue>(
    _: *mut Queue,
    number: c_int,
    _: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let explained = locked(&EXPLAINED);
    let index = (number as usize).wrapping_sub(FIRST_EXPLAINED);
    // SAFETY: libfabric's messages are static strings, and the buffer has `len` bytes.
    unsafe {
        let text = match explained.get(index) {
            Some((.., text)) => text.as_c_str(),
            None => std::ffi::CStr::from_ptr(sys::fi_strerror(number)),
        };
        copy_text(text.to_bytes(), buffer, len);
        text.as_ptr()
    }
}
