//! What TCP asks of io_uring or epoll.
//!
//! Transfers never wait in the kernel: each one ends, perhaps short, before `exchange` returns. So
//! between turns the kernel holds no memory of ours, a cancel needs no help from it, and an endpoint
//! can move between threads. Waiting is done by watches in an epoll set. Zero-copy sends
//! are the exception, and say when they let go.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use super::epoll::{Epoll, Load};
use super::outbox::MOST_PARTS;
use super::uring::Uring;
use crate::memory::Piece;
use crate::types::errno;
use crate::{Driver as Choice, OpenError};

/// The most transfers in one exchange.
pub(super) const BATCH: usize = 64;

/// A socket's slot, and which use of the slot it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Token {
    pub slot: u32,
    pub generation: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interest {
    Read,
    Write,
}

/// A watch has ended. The socket is probably ready.
#[derive(Clone, Copy, Debug)]
pub(super) struct Notice(pub Token, pub Interest);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Receive,
    /// With `more`, another send follows at once.
    Send {
        more: bool,
    },
    SendZeroCopy,
}

#[derive(Debug)]
pub(super) struct Transfer {
    pub slot: u32,
    pub fd: RawFd,
    pub action: Action,
    parts: [libc::iovec; MOST_PARTS],
    count: usize,
    /// The bytes moved, or an error number.
    pub result: Result<usize, i32>,
}

// SAFETY: the addresses are followed only inside `exchange`, whose caller vouches for them.
unsafe impl Send for Transfer {}

impl Transfer {
    #[inline]
    pub fn new(
        slot: u32,
        fd: RawFd,
        action: Action,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Transfer {
        let mut parts = [libc::iovec {
            iov_base: std::ptr::null_mut(),
            iov_len: 0,
        }; MOST_PARTS];
        let mut count = 0;
        for piece in pieces.into_iter().filter(|piece| piece.len > 0) {
            parts[count] = libc::iovec {
                iov_base: piece.start.cast(),
                iov_len: piece.len,
            };
            count += 1;
        }
        Transfer {
            slot,
            fd,
            action,
            parts,
            count,
            result: Err(libc::EAGAIN),
        }
    }

    pub fn parts(&self) -> &[libc::iovec] {
        &self.parts[..self.count]
    }

    pub fn len(&self) -> usize {
        self.parts().iter().map(|part| part.iov_len).sum()
    }

    /// Makes it a send of only its first `len` bytes, which the rest will follow.
    pub fn cut(&mut self, mut len: usize) {
        for part in &mut self.parts[..self.count] {
            part.iov_len = part.iov_len.min(len);
            len -= part.iov_len;
        }
        self.count = self.parts().partition_point(|part| part.iov_len > 0);
        self.action = Action::Send { more: true };
    }

    pub fn flags(&self) -> i32 {
        libc::MSG_DONTWAIT
            | match self.action {
                Action::Receive => 0,
                Action::Send { more: true } => libc::MSG_NOSIGNAL | libc::MSG_MORE,
                Action::Send { more: false } => libc::MSG_NOSIGNAL,
                Action::SendZeroCopy => libc::MSG_NOSIGNAL | libc::MSG_ZEROCOPY,
            }
    }

    /// Does it with a plain system call.
    ///
    /// # Safety
    /// As for [`Driver::exchange`].
    #[inline]
    pub unsafe fn perform(&mut self) {
        let (fd, flags) = (self.fd, self.flags());
        // SAFETY: the caller vouches for the descriptor and the parts.
        let result = unsafe {
            match (self.action, self.parts()) {
                (Action::Receive, [only]) => libc::recv(fd, only.iov_base, only.iov_len, flags),
                (Action::Receive, _) => libc::recvmsg(fd, &mut self.message(), flags),
                (_, [only]) => libc::send(fd, only.iov_base, only.iov_len, flags),
                (_, _) => libc::sendmsg(fd, &self.message(), flags),
            }
        };
        self.result = usize::try_from(result).map_err(|_| errno(&io::Error::last_os_error()));
    }

    pub fn message(&self) -> libc::msghdr {
        // SAFETY: all zeros is a valid `msghdr`, with no name and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (self.parts.as_ptr().cast_mut(), self.count as _);
        message
    }
}

pub(super) struct Driver {
    epoll: Epoll,
    uring: Option<Uring>,
    /// The system calls that transfers and the ring have taken.
    calls: u64,
    /// Whether it has had to do without a ring, on some thread.
    lacks_ring: bool,
}

impl Driver {
    pub fn open(choice: Choice) -> Result<Driver, OpenError> {
        let uring = match (choice != Choice::Epoll).then(Uring::new).transpose() {
            Ok(uring) => uring,
            Err(error) if choice == Choice::IoUring => {
                return Err(OpenError::system(
                    "use io_uring, which the driver setting asks for",
                )(error));
            }
            Err(error) => {
                crate::log::warn!("io_uring is refused ({error}), so TCP uses epoll");
                None
            }
        };
        let epoll = Epoll::new().map_err(OpenError::system("make an epoll set"))?;
        Ok(Driver {
            lacks_ring: uring.is_none(),
            epoll,
            uring,
            calls: 0,
        })
    }

    #[inline(always)]
    pub fn chosen(&self) -> Choice {
        match self.uring {
            Some(_) => Choice::IoUring,
            None => Choice::Epoll,
        }
    }

    /// Whether it may go many turns without looking at the quiet sockets.
    #[inline(always)]
    pub fn asks_by_turns(&self) -> bool {
        self.lacks_ring
    }

    pub fn system_calls(&self) -> u64 {
        self.calls + self.epoll.system_calls()
    }

    /// Readable when there are notices.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.descriptor()
    }

    /// Whether to collect notices this turn. It makes no system call. Since epoll alone needs one
    /// to know, it says yes as often as the `load` allows.
    #[inline(always)]
    pub fn may_have_notices(&mut self, load: Load) -> bool {
        if let Some(uring) = &mut self.uring
            && let Some(rung) = uring.may_have_rung()
        {
            return rung | self.epoll.has_silent_notices();
        }
        self.lacks_ring = true;
        self.epoll.is_due(load)
    }

    pub fn collect(&mut self, notices: &mut Vec<Notice>) {
        if let Some(uring) = &mut self.uring {
            self.calls += u64::from(uring.reset(self.epoll.descriptor()));
        }
        self.epoll.collect(notices)
    }

    /// Asks for one notice.
    pub fn watch(&mut self, token: Token, fd: BorrowedFd<'_>, interest: Interest) {
        self.epoll.watch(token, fd, interest, false)
    }

    /// Asks for a notice whenever there is input, unless the socket also waits for room.
    pub fn keep_watching(&mut self, token: Token, fd: BorrowedFd<'_>) {
        self.epoll.watch(token, fd, Interest::Read, true)
    }

    #[inline(always)]
    pub fn keeps_watching(&self, slot: u32) -> bool {
        self.epoll.is_lasting(slot)
    }

    /// Ends a socket's watches before it is closed.
    pub fn forget(&mut self, token: Token, fd: BorrowedFd<'_>) {
        self.epoll.forget(token, fd)
    }

    /// Does up to [`BATCH`] transfers, and fills in their results.
    ///
    /// # Safety
    /// Each transfer's descriptor must be open and its parts valid: to write for a receive, and for
    /// a zero-copy send that moves any bytes, to read until the kernel lets go.
    #[inline]
    pub unsafe fn exchange(&mut self, transfers: &mut [Transfer]) {
        // Spinning on one socket through the ring would add a tenth to the latency.
        let uring = self.uring.as_mut().filter(|_| transfers.len() > 1);
        // SAFETY: the contract is the same.
        unsafe {
            if uring.is_some_and(|uring| uring.exchange(transfers)) {
                self.calls += 1;
            } else {
                self.calls += transfers.len() as u64;
                transfers.iter_mut().for_each(|it| it.perform());
            }
        }
    }
}
