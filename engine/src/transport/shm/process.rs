//! Copying to and from the peer's memory, and no other process's. Each copy begins at its [guard](super::guard).

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::time::Timespec;

use super::guard::{Mark, SCRATCH};
use crate::memory::Piece;
use crate::types::errno;

/// A look at the cookie serves writes for this long. It is a second check, for a process that happens
/// to have a page at the guard's address.
const RECENT: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Process {
    pid: libc::pid_t,
    guard: Mark,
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
    pub fn new(pid: u32, guard: Mark) -> Process {
        Process {
            pid: pid as libc::pid_t,
            guard,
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
                self.guard.address,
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
        let (mut cookie, began) = (!self.guard.cookie, Instant::now());
        let local = [
            part(&raw mut cookie as u64, 8),
            part(into.start as u64, into.len),
        ];
        let remote = [part(self.guard.address, 8), part(from, into.len)];
        // SAFETY: the kernel checks the remote parts, and the local ones are valid to write.
        let result =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        whole(result, 8 + into.len)?;
        if cookie != self.guard.cookie {
            return Err(libc::EFAULT);
        }
        self.identified.set(Some(began));
        Ok(())
    }

    pub fn write(&self, to: u64, from: Piece) -> Result<(), i32> {
        if (self.identified.get()).is_none_or(|at| at.elapsed() > RECENT) {
            self.identify()?;
        }
        let byte = 0u8;
        let local = [
            part(&raw const byte as u64, 1),
            part(from.start as u64, from.len),
        ];
        let remote = [
            part(self.guard.address.wrapping_add(SCRATCH), 1),
            part(to, from.len),
        ];
        // SAFETY: the call only reads this process's memory, and the kernel checks all ranges.
        let result =
            unsafe { libc::process_vm_writev(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        whole(result, 1 + from.len)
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
            // Its endpoint has gone, or the id is now another process's.
            Err(libc::EFAULT) => true,
            // Its first thread may have gone before the one that copies.
            Err(errno) => self.handle.as_ref().map_or(errno == libc::ESRCH, |handle| {
                let now = Timespec::default();
                poll(&mut [PollFd::new(handle, PollFlags::IN)], Some(&now)) == Ok(1)
            }),
        }
    }
}

/// The worst stranger is a fork of the peer, which has the target at the same address. The id passes to it
/// just after the cookie was seen.
#[test]
fn a_write_reaches_the_peer_and_no_other_process() {
    let guard = super::guard::Guard::new().unwrap();
    let (mut target, mut source, mut seen) = ([1u8; 64], [2u8; 64], [0u8; 64]);
    let place = target.as_mut_ptr() as u64;
    // SAFETY: the child only makes system calls, and ends within a minute whatever happens here.
    let stranger = unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        pid
    };
    assert!(stranger > 0);
    let outcomes = [stranger as u32, std::process::id()].map(|pid| {
        let process = Process::new(pid, guard.mark());
        (process.identified).set(Some(Instant::now() + Duration::from_secs(60)));
        let (start, len) = (source.as_mut_ptr(), source.len());
        let written = process.write(place, Piece { start, len });
        let (into, from) = (part(seen.as_mut_ptr() as u64, len), part(place, len));
        // SAFETY: `seen` is valid to write.
        unsafe { libc::process_vm_readv(process.pid, &into, 1, &from, 1, 0) };
        (written, seen)
    });
    // SAFETY: the child has not been reaped, so the id is still its own.
    unsafe {
        libc::kill(stranger, libc::SIGKILL);
        libc::waitpid(stranger, std::ptr::null_mut(), 0);
    }
    assert_eq!(outcomes[0], (Err(libc::EFAULT), [1; 64]));
    assert_eq!(outcomes[1], (Ok(()), [2; 64]));
}
