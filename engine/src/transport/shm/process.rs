//! Copying to and from the peer's memory.
//!
//! A process id can be reused, and can mean another process in another namespace. So each read
//! also reads the cookie from where the peer maps the pair's segment, which no other process has,
//! and each write comes just after such a read.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::time::Timespec;

use crate::memory::Piece;
use crate::types::errno;

/// A look at the cookie serves writes for this long. An interrupt between the two can last longer.
const RECENT: Duration = Duration::from_micros(50);

#[derive(Debug)]
pub(super) struct Process {
    pid: libc::pid_t,
    cookie_address: u64,
    cookie: u64,
    /// Whether the kernel allows the copies, once that has been tried.
    reachable: Option<bool>,
    /// Goes on naming the peer after its id has been reused.
    handle: Option<OwnedFd>,
    /// When the last call began that found the cookie.
    identified: Cell<Option<Instant>>,
}

fn part(address: u64, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: address as *mut libc::c_void,
        iov_len: len,
    }
}

fn whole(result: isize, len: usize) -> Result<(), i32> {
    match usize::try_from(result) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(libc::EFAULT),
        Err(_) => Err(errno(&io::Error::last_os_error())),
    }
}

impl Process {
    pub fn new(pid: u32, cookie_address: u64, cookie: u64) -> Process {
        Process {
            pid: pid as libc::pid_t,
            cookie_address,
            cookie,
            reachable: None,
            handle: None,
            identified: Cell::new(None),
        }
    }

    pub fn is_reachable(&mut self) -> bool {
        if self.reachable.is_none() {
            let handle = Pid::from_raw(self.pid).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
            let found = self.identify();
            self.handle = handle.and_then(Result::ok).filter(|_| found.is_ok());
            if let Err(errno) = found {
                let error = io::Error::from_raw_os_error(errno);
                crate::log::info!(
                    "no single copy with process {} ({error}), so large transfers go through the ring",
                    self.pid
                );
            }
            self.reachable = Some(found.is_ok());
        }
        self.reachable == Some(true)
    }

    fn identify(&self) -> Result<(), i32> {
        // SAFETY: an empty piece is never written.
        unsafe {
            self.read(
                self.cookie_address,
                Piece {
                    start: std::ptr::dangling_mut(),
                    len: 0,
                },
            )
        }
    }

    /// # Safety
    /// `into` must be valid to write.
    pub unsafe fn read(&self, from: u64, into: Piece) -> Result<(), i32> {
        let (mut cookie, began) = (!self.cookie, Instant::now());
        let local = [
            part(&raw mut cookie as u64, 8),
            part(into.start as u64, into.len),
        ];
        let remote = [part(self.cookie_address, 8), part(from, into.len)];
        // SAFETY: the kernel checks the remote parts, and the local ones are valid to write.
        let result =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        whole(result, 8 + into.len)?;
        if cookie != self.cookie {
            return Err(libc::EFAULT);
        }
        self.identified.set(Some(began));
        Ok(())
    }

    pub fn write(&self, to: u64, from: Piece) -> Result<(), i32> {
        if (self.identified.get()).is_none_or(|at| at.elapsed() > RECENT) {
            self.identify()?;
        }
        // SAFETY: the call only reads this process's memory, and the kernel checks both ranges.
        let result = unsafe {
            libc::process_vm_writev(
                self.pid,
                &part(from.start as u64, from.len),
                1,
                &part(to, from.len),
                1,
                0,
            )
        };
        whole(result, from.len)
    }

    /// Stops trying if `errno` says that the kernel refuses.
    pub fn note_failure(&mut self, errno: i32) {
        if matches!(errno, libc::EPERM | libc::ENOSYS | libc::EACCES) {
            self.reachable = Some(false);
        }
    }

    /// Whether none of the peer's threads can be in the middle of a copy any more.
    pub fn is_gone(&self) -> bool {
        match self.identify() {
            Ok(()) => false,
            // It has unmapped the segment, or the id is now another process's.
            Err(libc::EFAULT) => true,
            // Its first thread may have gone before the one that copies.
            Err(errno) => self.handle.as_ref().map_or(errno == libc::ESRCH, |handle| {
                let now = Timespec::default();
                poll(&mut [PollFd::new(handle, PollFlags::IN)], Some(&now)) == Ok(1)
            }),
        }
    }
}
