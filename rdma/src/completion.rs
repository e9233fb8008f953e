//! Completion queues, polled or slept on.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

use ibverbs_sys::{ibv_comp_channel, ibv_cq, ibv_wc, ibv_wc_status};

use crate::device::set_nonblocking;
use crate::error::{check, within};
use crate::library::{Owned, library};
use crate::{Device, Error};

/// Where finished work requests are reported. It breaks for good if it overflows, and a queue pair
/// that fails reports unsignalled requests too, so give it room for every request that can be posted.
///
/// To sleep: [`arm`](Self::arm), poll once more, then wait for the descriptor to be readable.
#[derive(Clone, Debug)]
pub struct CompletionQueue {
    shared: Arc<Shared>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    notify: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

#[derive(Debug)]
struct Shared {
    queue: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    device: Device,
}

const ENTRIES: &str = "completion queue entries";

impl CompletionQueue {
    /// Makes a queue with room for `depth` completions.
    pub fn new(device: &Device, depth: u32) -> Result<Self, Error> {
        within(ENTRIES, depth, device.limits().completion_depth)?;
        let (verbs, context) = (device.verbs(), device.context());
        // SAFETY: the context is open, and outlives the channel.
        let channel = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(context);
            Owned::new(
                "ibv_create_comp_channel",
                channel,
                verbs.ibv_destroy_comp_channel,
            )?
        };
        // SAFETY: the context and the channel outlive the queue.
        let queue = unsafe {
            let queue = (verbs.ibv_create_cq)(
                context,
                depth as c_int,
                ptr::null_mut(),
                channel.as_ptr(),
                0,
            );
            Owned::new("ibv_create_cq", queue, verbs.ibv_destroy_cq)
        };
        let queue = queue.map_err(|error| error.while_pinning(ENTRIES))?;
        let queue = Self {
            shared: Arc::new(Shared {
                queue,
                channel,
                device: device.clone(),
            }),
            poll: device.driver("ibv_poll_cq", |table| table.poll_cq)?,
            notify: device.driver("ibv_req_notify_cq", |table| table.req_notify_cq)?,
        };
        set_nonblocking(queue.as_fd())?;
        Ok(queue)
    }

    /// The device that the queue is on.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// Changes the room to `depth` completions, keeping those that it holds.
    pub fn resize(&self, depth: u32) -> Result<(), Error> {
        within(ENTRIES, depth, self.device().limits().completion_depth)?;
        // SAFETY: the queue is alive.
        let status =
            unsafe { (self.device().verbs().ibv_resize_cq)(self.as_ptr(), depth as c_int) };
        check("ibv_resize_cq", status).map_err(|error| error.while_pinning(ENTRIES))
    }

    /// Replaces the contents of `into` with the oldest completions, and returns their number.
    #[inline]
    pub fn poll(&self, into: &mut Completions) -> Result<usize, Error> {
        let entries = &mut into.0;
        entries.clear();
        let room = entries.capacity() as c_int;
        // SAFETY: the vector has room for that many, and `Completion` is a transparent `ibv_wc`.
        let found = unsafe { (self.poll)(self.as_ptr(), room, entries.as_mut_ptr().cast()) };
        let failed = |_| Error::call("ibv_poll_cq", io::ErrorKind::Other);
        let found = usize::try_from(found).map_err(failed)?;
        // SAFETY: the entries were initialised when the vector was made, and stay so.
        unsafe { entries.set_len(found) };
        Ok(found)
    }

    /// Clears earlier wake-ups, and asks for the descriptor to turn readable at the next completion.
    pub fn arm(&self) -> Result<(), Error> {
        self.clear_wake_ups();
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe {
            (self.notify)(self.as_ptr(), 0)
        })
    }

    /// Makes the descriptor unreadable until the queue is armed and a completion arrives.
    pub fn clear_wake_ups(&self) {
        let (verbs, channel) = (self.device().verbs(), self.shared.channel.as_ptr());
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and does not block; each event is acknowledged once.
        unsafe {
            while (verbs.ibv_get_cq_event)(channel, &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut ibv_cq {
        self.shared.queue.as_ptr()
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.shared.channel.as_ptr()).fd) }
    }
}

/// Room for the completions of one poll.
#[derive(Debug, Default)]
pub struct Completions(Vec<Completion>);

impl Completions {
    /// Makes room for `capacity` completions.
    pub fn with_capacity(capacity: u16) -> Self {
        // Drivers fill only the fields that apply, so the rest must start out initialised.
        let mut entries = vec![Completion(ibv_wc::default()); capacity.into()];
        entries.clear();
        Self(entries)
    }
}

impl std::ops::Deref for Completions {
    type Target = [Completion];

    fn deref(&self) -> &[Completion] {
        &self.0
    }
}

/// A finished work request. After a failure only `id` and `queue_pair` have meaning.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Completion(ibv_wc);

impl Completion {
    /// The id that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id()
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    /// How the request ended. Any failure puts its queue pair in the error state.
    #[inline]
    pub fn result(&self) -> Result<(), WorkError> {
        self.0
            .error()
            .map_or(Ok(()), |(status, _)| Err(WorkError(status)))
    }

    /// For a receive, the bytes that arrived.
    #[inline]
    pub fn received(&self) -> usize {
        self.0.len()
    }

    /// For a receive, the sender's immediate word.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.0.imm_data().map(u32::from_be)
    }
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkError(ibv_wc_status::Type);

impl WorkError {
    /// The queue pair was in the error state. The request may have been carried out in part or whole.
    pub const FLUSHED: Self = Self(ibv_wc_status::IBV_WC_WR_FLUSH_ERR);
    /// The peer did not answer: it is gone, or the network is.
    pub const RETRIES_EXHAUSTED: Self = Self(ibv_wc_status::IBV_WC_RETRY_EXC_ERR);
    /// The peer refused the key or the range.
    pub const REMOTE_ACCESS: Self = Self(ibv_wc_status::IBV_WC_REM_ACCESS_ERR);
}

impl fmt::Display for WorkError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(verbs) = library() else {
            return write!(out, "work completion status {}", self.0);
        };
        // SAFETY: the call returns a static string for any number.
        let text = unsafe { CStr::from_ptr((verbs.ibv_wc_status_str)(self.0)) };
        out.write_str(&text.to_string_lossy())
    }
}

impl std::error::Error for WorkError {}
