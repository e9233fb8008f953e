//! One thread's io_uring, which all the endpoints that it polls share.
//!
//! An ordinary ring signals its thread when a request ends, and any ring does when it is closed.
//! Either makes a blocking call of the program's fail with `EINTR`. So this ring defers its work
//! until it is entered, which ties it to one thread, and it lasts as long as that thread.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};
use slab::Slab;

use super::driver::{Action, BATCH, Transfer};

/// Small, because some kernels charge rings to the locked-memory limit. Overflow loses nothing.
const SUBMISSIONS: u32 = 64;
const GET_EVENTS: u32 = 1;

/// The top half of a request's user data.
const TRANSFER: u64 = 0;
const BELL: u64 = 1;
const IGNORED: u64 = 2;

/// A bell's states. One that is unset has no request in the ring.
const UNSET: u8 = 0;
const QUIET: u8 = 1;
const RUNG: u8 = 2;

/// Rings when a descriptor may have become readable.
#[derive(Default)]
pub(super) struct Bell(AtomicU8);

pub(super) struct Ring {
    /// Not zero, and never used again.
    pub id: u64,
    /// A forked child shares the queues with its parent, and must not touch them.
    pub process: u32,
    uring: IoUring,
    bells: Slab<Arc<Bell>>,
    /// Headers that the kernel reads during one exchange.
    messages: Vec<libc::msghdr>,
}

impl Ring {
    pub fn new() -> io::Result<Ring> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let uring = IoUring::builder()
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(SUBMISSIONS)?;
        Ok(Ring {
            id: NEXT_ID.fetch_add(1, Relaxed),
            process: std::process::id(),
            uring,
            bells: Slab::new(),
            messages: Vec::with_capacity(BATCH),
        })
    }

    /// A filter may allow the set-up and still refuse this call.
    pub fn check(&self) -> io::Result<()> {
        self.uring.submit().map(drop)
    }

    /// It makes no system call.
    #[inline(always)]
    pub fn may_have_rung(&mut self, bell: &Bell) -> bool {
        self.has_work() | (bell.0.load(Relaxed) != QUIET)
    }

    #[inline(always)]
    fn has_work(&mut self) -> bool {
        let queue = self.uring.submission();
        queue.taskrun() | queue.cq_overflow()
    }

    /// Has `bell` ring for whatever makes `source` readable from now on. Returns whether that took a
    /// system call.
    pub fn reset(&mut self, bell: &Arc<Bell>, source: BorrowedFd<'_>) -> bool {
        let had_work = self.has_work();
        if had_work {
            self.enter(0, &mut []);
        }
        let was_unset = bell.0.load(Relaxed) == UNSET;
        bell.0.store(QUIET, Relaxed);
        if was_unset {
            self.set(bell, source);
        }
        had_work | was_unset
    }

    #[cold]
    fn set(&mut self, bell: &Arc<Bell>, source: BorrowedFd<'_>) {
        // An endpoint may be dropped on another thread, so its bell is cleared away here.
        let orphans = self
            .bells
            .iter()
            .filter(|(_, bell)| Arc::strong_count(bell) == 1);
        let remove = |(key, _)| opcode::PollRemove::new(BELL << 32 | key as u64).build();
        let mut requests =
            Vec::from_iter(orphans.map(remove).map(|it| it.user_data(IGNORED << 32)));
        let key = self.bells.insert(bell.clone());
        let poll = opcode::PollAdd::new(Fd(source.as_raw_fd()), libc::POLLIN as u32).multi(true);
        requests.push(poll.build().user_data(BELL << 32 | key as u64));
        for request in requests {
            // SAFETY: these requests refer to no memory.
            unsafe { self.push(&request) };
            self.submit(&mut []);
        }
    }

    /// # Safety
    /// As for [`Driver::exchange`](super::driver::Driver::exchange).
    #[inline]
    pub unsafe fn exchange(&mut self, transfers: &mut [Transfer]) {
        assert!(
            transfers.len() <= BATCH,
            "the headers must not move while the kernel has them"
        );
        self.messages.clear();
        let mut open = 0;
        for (index, transfer) in transfers.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the parts, and the loops below outlast every request.
            unsafe {
                if transfer.action == Action::SendZeroCopy {
                    transfer.perform();
                } else {
                    let request = self.request(transfer);
                    self.push(&request.user_data(TRANSFER << 32 | index as u64));
                    open += 1;
                }
            }
        }
        // Requests that may not wait end inside the first call, so asking to wait would only cost.
        open -= self.submit(transfers);
        while open > 0 {
            open -= self.enter(1, transfers);
        }
    }

    #[inline]
    fn request(&mut self, transfer: &Transfer) -> squeue::Entry {
        let (fd, flags) = (Fd(transfer.fd), transfer.flags());
        if let [only] = transfer.parts() {
            let (start, len) = (only.iov_base.cast::<u8>(), only.iov_len as u32);
            return match transfer.action {
                Action::Receive => opcode::Recv::new(fd, start, len).flags(flags).build(),
                _ => opcode::Send::new(fd, start, len).flags(flags).build(),
            };
        }
        let at = self.messages.len();
        self.messages.push(transfer.message());
        let message = self.messages.as_mut_ptr().wrapping_add(at);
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
        let pushed = unsafe { self.uring.submission().push(request) };
        pushed.expect("the queue is emptied after each batch");
    }

    /// Empties the queue of requests. Returns how many of `transfers` have ended.
    #[inline]
    fn submit(&mut self, transfers: &mut [Transfer]) -> usize {
        let mut ended = 0;
        while !self.uring.submission().is_empty() {
            ended += self.enter(0, transfers);
        }
        ended
    }

    /// Returns how many of `transfers` have ended.
    #[inline]
    fn enter(&mut self, completions: u32, transfers: &mut [Transfer]) -> usize {
        let flags = if completions > 0 || self.has_work() {
            GET_EVENTS
        } else {
            0
        };
        let queued = self.uring.submission().len() as u32;
        // SAFETY: those who pushed the requests vouch for them, and there is no further argument.
        let entered =
            unsafe { (self.uring.submitter()).enter::<()>(queued, completions, flags, None) };
        if let Err(error) = entered {
            // These pass, and what was not submitted stays queued. After any other error, queued
            // requests would point at memory that is about to be reused.
            let passing = matches!(
                error.raw_os_error(),
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM)
            );
            assert!(passing, "io_uring stopped working: {error}");
        }
        let mut ended = 0;
        for completion in self.uring.completion() {
            let (data, result) = (completion.user_data(), completion.result());
            let index = data as u32 as usize;
            match data >> 32 {
                TRANSFER => {
                    transfers[index].result = usize::try_from(result).map_err(|_| -result);
                    ended += 1;
                }
                BELL if cqueue::more(completion.flags()) => {
                    self.bells[index].0.store(RUNG, Relaxed)
                }
                BELL => self.bells.remove(index).0.store(UNSET, Relaxed),
                _ => {}
            }
        }
        ended
    }
}
