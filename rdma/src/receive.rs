//! The receive queue that a poller's queue pairs share.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use ibverbs_sys::{ibv_recv_wr, ibv_sge, ibv_srq, ibv_srq_attr, ibv_srq_init_attr};

use crate::error::{check, within};
use crate::library::Owned;
use crate::{CompletionQueue, Error, Segment};

/// Buffers for the sends that arrive on any of its queue pairs, taken in the order posted.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue {
    queue: Arc<Owned<ibv_srq>>,
    completions: CompletionQueue,
    post: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
}

/// Receives to be posted with one call. It keeps its allocation for reuse.
#[derive(Default)]
pub struct ReceiveChain(Vec<(ibv_recv_wr, ibv_sge)>);

// SAFETY: the pointers in the requests are set and used only during a post.
unsafe impl Send for ReceiveChain {}

impl SharedReceiveQueue {
    /// Makes a queue with room for `depth` receives, whose queue pairs report to `completions`.
    pub fn new(completions: &CompletionQueue, depth: u32) -> Result<Self, Error> {
        const WHAT: &str = "shared receives";
        let device = completions.device();
        within(WHAT, depth, device.limits().receive_depth)?;
        let verbs = device.verbs();
        let mut attributes = ibv_srq_init_attr {
            // Tells whose this queue's events are.
            srq_context: completions.as_ptr().cast(),
            attr: ibv_srq_attr {
                max_wr: depth,
                max_sge: 1,
                srq_limit: 0,
            },
        };
        // SAFETY: `completions` keeps the device open for as long as the queue lives.
        let queue = unsafe {
            let queue = (verbs.ibv_create_srq)(device.domain(), &mut attributes);
            Owned::new("ibv_create_srq", queue, verbs.ibv_destroy_srq)
        };
        Ok(Self {
            queue: Arc::new(queue.map_err(|error| error.while_pinning(WHAT))?),
            completions: completions.clone(),
            post: device.driver("ibv_post_srq_recv", |table| table.post_srq_recv)?,
        })
    }

    /// Where this queue's queue pairs report.
    pub fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    /// Posts the chain and empties it. After an error, some of it may have been posted.
    ///
    /// # Safety
    /// Each segment stays registered, and is neither read nor written, until its completion has
    /// been polled or every queue pair of this queue has been dropped.
    pub unsafe fn post(&self, chain: &mut ReceiveChain) -> Result<(), Error> {
        let mut first = ptr::null_mut();
        for (request, segment) in chain.0.iter_mut().rev() {
            (request.next, request.sg_list) = (first, segment);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list is well formed and the driver copies it; the caller vouches for the memory.
        let status = unsafe { (self.post)(self.as_ptr(), first, &mut ptr::null_mut()) };
        chain.0.clear();
        check("ibv_post_srq_recv", status)
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_srq {
        self.queue.as_ptr()
    }
}

impl ReceiveChain {
    /// Adds a receive into `segment`, whose completion will carry `id`.
    #[inline]
    pub fn push(&mut self, id: u64, segment: Segment) {
        let num_sge = c_int::from(segment.0.length > 0);
        let request = ibv_recv_wr {
            wr_id: id,
            num_sge,
            ..ibv_recv_wr::default()
        };
        self.0.push((request, segment.0));
    }

    /// The number of receives.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
