//! The io_uring driver: one system call a turn does every socket's sends and receives, and a quiet
//! ring is checked with none.
//!
//! The ring has no single-issuer or deferred-work flag, because its endpoint may move between
//! threads. A watch dies with the thread that submitted it, which reads as a spurious notice.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::types::Fd;
use io_uring::{IoUring, Probe, cqueue, opcode, squeue};

use super::driver::{Action, BATCH, Interest, Notice, Token, Transfer};

/// Small, because some kernels charge rings to the locked-memory limit. Overflow loses nothing.
const SUBMISSIONS: u32 = 64;
const COMPLETIONS: u32 = 1024;
const REPORT_ZERO_COPY_USAGE: u16 = 1 << 3;
const ZERO_COPY_WAS_COPIED: i32 = 1 << 31;

/// The top byte of a request's user data.
const TRANSFER: u64 = 0;
const READ_WATCH: u64 = 1;
const WRITE_WATCH: u64 = 2;
const IGNORED: u64 = 3;

fn user_data(kind: u64, high: u16, low: u32) -> u64 {
    kind << 56 | u64::from(high) << 32 | u64::from(low)
}

/// Headers that the kernel reads during one exchange.
struct Messages(Vec<libc::msghdr>);

// SAFETY: the addresses in them are used only inside `exchange`, on the calling thread.
unsafe impl Send for Messages {}

pub(super) struct Uring {
    ring: IoUring,
    zero_copy: bool,
    /// Those that came in while an exchange waited for its own completions.
    notices: Vec<Notice>,
    messages: Messages,
}

impl Uring {
    pub fn new() -> io::Result<Uring> {
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETIONS)
            .setup_submit_all()
            .build(SUBMISSIONS)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        // A filter may allow the set-up and still refuse this call.
        ring.submit()?;
        let zero_copy = probe.is_supported(opcode::SendZc::CODE);
        Ok(Uring {
            ring,
            zero_copy,
            notices: Vec::new(),
            messages: Messages(Vec::with_capacity(BATCH)),
        })
    }

    pub fn has_zero_copy(&self) -> bool {
        self.zero_copy
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }

    #[inline(always)]
    pub fn has_notices(&mut self) -> bool {
        !self.ring.completion().is_empty() | !self.notices.is_empty()
    }

    pub fn collect(&mut self, notices: &mut Vec<Notice>) {
        self.reap(&mut []);
        // All of them, or a deadline could pass over a dial that has long been answered.
        while self.ring.submission().cq_overflow() {
            self.enter(0);
            self.reap(&mut []);
        }
        notices.append(&mut self.notices);
    }

    pub fn watch(&mut self, token: Token, fd: BorrowedFd<'_>, interest: Interest) {
        let (kind, events) = match interest {
            Interest::Read => (READ_WATCH, libc::POLLIN),
            Interest::Write => (WRITE_WATCH, libc::POLLOUT),
        };
        let poll = opcode::PollAdd::new(Fd(fd.as_raw_fd()), events as u32).build();
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(&poll.user_data(user_data(kind, token.generation, token.slot))) };
    }

    pub fn forget(&mut self, token: Token, _: BorrowedFd<'_>) {
        for kind in [READ_WATCH, WRITE_WATCH] {
            let cancel =
                opcode::AsyncCancel::new(user_data(kind, token.generation, token.slot)).build();
            // SAFETY: a cancel refers to no memory.
            unsafe { self.push(&cancel.user_data(user_data(IGNORED, 0, 0))) };
        }
        // Now, while a queued watch's descriptor still means this socket.
        self.enter(0);
    }

    /// # Safety
    /// As for [`Driver::exchange`](super::driver::Driver::exchange).
    #[inline]
    pub unsafe fn exchange(&mut self, transfers: &mut [Transfer]) {
        assert!(
            transfers.len() <= BATCH,
            "the headers must not move while the kernel has them"
        );
        self.messages.0.clear();
        for (index, transfer) in transfers.iter().enumerate() {
            let serial = if let Action::SendZeroCopy { serial } = transfer.action {
                serial
            } else {
                0
            };
            let request =
                self.request(transfer)
                    .user_data(user_data(TRANSFER, index as u16, serial));
            // SAFETY: the caller vouches for the parts, and the loop below outlasts every request.
            unsafe { self.push(&request) };
        }
        if self.ring.submission().is_empty() {
            return;
        }
        // Requests that may not wait end inside the first call, so asking to wait would only cost.
        self.enter(0);
        let mut open = transfers.len() - self.reap(transfers);
        while open > 0 {
            self.enter(1);
            open -= self.reap(transfers);
        }
    }

    #[inline]
    fn request(&mut self, transfer: &Transfer) -> squeue::Entry {
        let (fd, flags) = (Fd(transfer.fd), transfer.flags());
        if let [only] = transfer.parts() {
            let (start, len) = (only.iov_base.cast::<u8>(), only.iov_len as u32);
            return match transfer.action {
                Action::Receive => opcode::Recv::new(fd, start, len).flags(flags).build(),
                Action::Send { .. } => opcode::Send::new(fd, start, len).flags(flags).build(),
                Action::SendZeroCopy { .. } => opcode::SendZc::new(fd, start, len)
                    .flags(flags)
                    .zc_flags(REPORT_ZERO_COPY_USAGE)
                    .build(),
            };
        }
        let at = self.messages.0.len();
        self.messages.0.push(transfer.message());
        let message = self.messages.0.as_mut_ptr().wrapping_add(at);
        match transfer.action {
            Action::Receive => opcode::RecvMsg::new(fd, message)
                .flags(flags as u32)
                .build(),
            _ => opcode::SendMsg::new(fd, message)
                .flags(flags as u32)
                .build(),
        }
    }

    /// # Safety
    /// The memory that the request refers to must stay valid until its last completion.
    #[inline]
    unsafe fn push(&mut self, request: &squeue::Entry) {
        // SAFETY: the contract is the same.
        while unsafe { self.ring.submission().push(request) }.is_err() {
            self.enter(0);
        }
    }

    #[inline]
    fn enter(&mut self, completions: usize) {
        if let Err(error) = self.ring.submit_and_wait(completions) {
            // These pass, and what was not submitted stays queued. After any other error, queued
            // requests would point at memory that is about to be reused.
            let passing = matches!(
                error.raw_os_error(),
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
            );
            assert!(passing, "io_uring stopped working: {error}");
        }
    }

    /// Returns how many of `transfers` have ended.
    #[inline]
    fn reap(&mut self, transfers: &mut [Transfer]) -> usize {
        let mut ended = 0;
        for completion in self.ring.completion() {
            let (data, result) = (completion.user_data(), completion.result());
            let (high, low) = ((data >> 32) as u16, data as u32);
            let token = Token {
                slot: low,
                generation: high,
            };
            match data >> 56 {
                TRANSFER if cqueue::notif(completion.flags()) => {
                    self.notices.push(Notice::Released {
                        serial: low,
                        copied: result & ZERO_COPY_WAS_COPIED != 0,
                    });
                }
                TRANSFER => {
                    let transfer = &mut transfers[usize::from(high)];
                    transfer.result = usize::try_from(result).map_err(|_| -result);
                    transfer.held = cqueue::more(completion.flags());
                    ended += 1;
                }
                READ_WATCH => self.notices.push(Notice::Ready(token, Interest::Read)),
                WRITE_WATCH => self.notices.push(Notice::Ready(token, Interest::Write)),
                _ => {}
            }
        }
        ended
    }
}
