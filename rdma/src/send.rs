//! Chains of sends, reads and writes, built for one doorbell.

use std::ffi::c_int;
use std::ptr;

use ibverbs_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode};

use crate::{RemoteAddress, Segment};

/// Work requests to be posted with one call. It keeps its allocation for reuse.
#[derive(Default)]
pub struct SendChain(Vec<Request>);

/// A work request in a chain. It is unsignalled unless marked: it then reports only a failure,
/// and holds its place in the send queue until a later request's completion is polled.
pub struct Request {
    raw: ibv_send_wr,
    segment: ibv_sge,
}

// SAFETY: the pointers in a request are set and used only during a post.
unsafe impl Send for Request {}

impl SendChain {
    /// Adds a send of `from` and an immediate word, which takes one of the peer's receives.
    #[inline]
    pub fn send(&mut self, id: u64, from: Segment, immediate: u32) -> &mut Request {
        let request = self.push(id, ibv_wr_opcode::IBV_WR_SEND_WITH_IMM, from);
        request.raw.__bindgen_anon_1.imm_data = immediate.to_be();
        request
    }

    /// Adds an RDMA write. An empty one needs no key, and so serves as a marker.
    #[inline]
    pub fn write(&mut self, id: u64, from: Segment, to: RemoteAddress) -> &mut Request {
        self.push(id, ibv_wr_opcode::IBV_WR_RDMA_WRITE, from).at(to)
    }

    /// Adds an RDMA read.
    #[inline]
    pub fn read(&mut self, id: u64, into: Segment, from: RemoteAddress) -> &mut Request {
        self.push(id, ibv_wr_opcode::IBV_WR_RDMA_READ, into)
            .at(from)
    }

    /// The request that was added last.
    #[inline]
    pub fn last(&mut self) -> Option<&mut Request> {
        self.0.last_mut()
    }

    /// The number of requests.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    fn push(
        &mut self,
        id: u64,
        opcode: ibv_wr_opcode::Type,
        Segment(segment): Segment,
    ) -> &mut Request {
        // Some devices read a length of zero as 2 GiB, so an empty request has no segment.
        let num_sge = c_int::from(segment.length > 0);
        let raw = ibv_send_wr {
            wr_id: id,
            opcode,
            num_sge,
            ..ibv_send_wr::default()
        };
        self.0.push_mut(Request { raw, segment })
    }

    /// Links the requests, lends the list to `post` unless it is empty, and empties the chain.
    #[inline]
    pub(crate) fn drain_into(&mut self, post: impl FnOnce(*mut ibv_send_wr) -> c_int) -> c_int {
        let mut first = ptr::null_mut();
        for Request { raw, segment } in self.0.iter_mut().rev() {
            (raw.next, raw.sg_list) = (first, segment);
            first = raw;
        }
        let status = if first.is_null() { 0 } else { post(first) };
        self.0.clear();
        status
    }
}

impl Request {
    /// Asks for a completion, which also vouches for every earlier request on the queue pair.
    #[inline]
    pub fn signalled(&mut self) -> &mut Self {
        self.flag(ibv_send_flags::IBV_SEND_SIGNALED)
    }

    /// Copies the bytes during the post, which saves the device a fetch. For sends and writes of
    /// at most [`QueuePair::inline_limit`](crate::QueuePair::inline_limit) bytes.
    #[inline]
    pub fn inline(&mut self) -> &mut Self {
        self.flag(ibv_send_flags::IBV_SEND_INLINE)
    }

    /// Holds the request back until every earlier read has finished.
    #[inline]
    pub fn fenced(&mut self) -> &mut Self {
        self.flag(ibv_send_flags::IBV_SEND_FENCE)
    }

    #[inline]
    fn flag(&mut self, flag: ibv_send_flags) -> &mut Self {
        self.raw.send_flags |= flag.0;
        self
    }

    #[inline]
    fn at(&mut self, remote: RemoteAddress) -> &mut Self {
        self.raw.wr.rdma.remote_addr = remote.address;
        self.raw.wr.rdma.rkey = remote.key;
        self
    }
}
