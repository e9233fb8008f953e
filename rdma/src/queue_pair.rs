//! Reliable connected queue pairs.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::net::Ipv6Addr;
use std::ptr;

use ibverbs_sys::*;

use crate::address::LOW_24_BITS;
use crate::error::{check, within};
use crate::library::Owned;
use crate::{Device, Error, GidKind, QueuePairAddress, Routing, SendChain, SharedReceiveQueue};

/// The inline sizes to ask for, in turn: verbs has no query for the limit.
const INLINE_SIZES: [u32; 4] = [220, 96, 32, 0];
/// The most reads in flight on a queue pair, where the device allows as many.
const READS_IN_FLIGHT: u32 = 16;
/// Resends before a peer is given up. Soft-RoCE takes 7, the largest, to mean for ever.
const RETRIES: u8 = 6;
/// A peer with no receive posted is alive, so the send is retried for ever.
const RETRY_FOR_EVER: u8 = 7;
/// The code for a pause of 0.64 ms before such a retry.
const NOT_READY_PAUSE: u8 = 12;

/// One end of a reliable connection.
///
/// Dropping it stops the device from using memory on its behalf, but reports nothing. To learn
/// the fate of posted work, [`fail`](Self::fail) it, post a signalled marker and poll up to that.
#[derive(Debug)]
pub struct QueuePair {
    pair: Owned<ibv_qp>,
    receives: SharedReceiveQueue,
    post: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    address: QueuePairAddress,
    routing: Routing,
    inline_limit: usize,
}

impl QueuePair {
    /// Makes an unconnected queue pair with room for `depth` sends, reads and writes.
    pub fn new(receives: &SharedReceiveQueue, depth: u32, routing: Routing) -> Result<Self, Error> {
        let device = receives.completions().device();
        within(
            "work requests in a send queue",
            depth,
            device.limits().send_depth,
        )?;
        let mut made = create(receives, depth, INLINE_SIZES[0]);
        for &inline in &INLINE_SIZES[1..] {
            made = made.or_else(|_| create(receives, depth, inline));
        }
        let (pair, inline_limit) = made.map_err(|error| error.while_pinning("a queue pair"))?;
        // SAFETY: the queue pair is alive.
        let number = unsafe { (*pair.as_ptr()).qp_num };
        let address = QueuePairAddress {
            gid: routing.gid.address,
            number,
            // Random, so that stray packets for an earlier owner of the number are not accepted.
            first_sequence: RandomState::new().hash_one(number) as u32 & LOW_24_BITS,
            lid: device.port().lid,
            kind: routing.gid.kind,
            mtu: (device.port().mtu / 128).ilog2() as u8,
            reads_served: device.limits().reads_served.min(READS_IN_FLIGHT) as u8,
            needs_grh: device.port().needs_grh,
        };
        let post = device.driver("ibv_post_send", |table| table.post_send)?;
        let pair = Self {
            pair,
            receives: receives.clone(),
            post,
            address,
            routing,
            inline_limit,
        };

        let remote_access =
            ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_INIT,
            port_num: device.port().number,
            pkey_index: routing.partition_index,
            qp_access_flags: remote_access.0,
            ..ibv_qp_attr::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.modify("initialising a queue pair", attributes, mask)?;
        Ok(pair)
    }

    /// The number that this queue pair's completions and events carry.
    pub fn number(&self) -> u32 {
        self.address.number
    }

    /// What to send to the other end.
    pub fn address(&self) -> QueuePairAddress {
        self.address
    }

    /// The most bytes that a request may carry inline.
    pub fn inline_limit(&self) -> usize {
        self.inline_limit
    }

    /// Whether it takes its receives from `queue`.
    pub fn receives_from(&self, queue: &SharedReceiveQueue) -> bool {
        self.receives.as_ptr() == queue.as_ptr()
    }

    /// Whether [`connect`](Self::connect) may wait for the network. On RoCE the kernel asks for the
    /// neighbour's Ethernet address there, and waits up to a second for it.
    pub fn may_block(&self) -> bool {
        self.address.kind != GidKind::InfiniBand
    }

    /// Connects to `remote`. A request that it leaves unacknowledged through seven timeouts fails,
    /// so post nothing until the other end has connected too.
    pub fn connect(&mut self, remote: &QueuePairAddress) -> Result<(), Error> {
        let local = self.address;
        local.can_reach(remote)?;
        let receiving = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTR,
            path_mtu: local.mtu.min(remote.mtu).into(),
            dest_qp_num: remote.number,
            rq_psn: remote.first_sequence,
            max_dest_rd_atomic: local.reads_served,
            min_rnr_timer: NOT_READY_PAUSE,
            ah_attr: self.route_to(remote),
            ..ibv_qp_attr::default()
        };
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify("finding a route to the peer's RDMA port", receiving, mask)?;

        let reads = self
            .device()
            .limits()
            .reads_started
            .min(remote.reads_served.into());
        let sending = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTS,
            sq_psn: local.first_sequence,
            timeout: self.routing.timeout_code,
            retry_cnt: RETRIES,
            rnr_retry: RETRY_FOR_EVER,
            max_rd_atomic: reads as u8,
            ..ibv_qp_attr::default()
        };
        let mask = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify("starting a queue pair", sending, mask)
    }

    /// Posts the chain under one doorbell and empties it. After an error, some of it may have been
    /// posted.
    ///
    /// # Safety
    /// Until a request or a later one has completed, or the queue pair has been dropped, its
    /// segment stays registered and is not written, nor read if it is the destination of a read.
    /// An inline request needs its segment to be readable, and only during this call.
    #[inline]
    pub unsafe fn post(&mut self, chain: &mut SendChain) -> Result<(), Error> {
        let pair = self.pair.as_ptr();
        // SAFETY: the list is well formed and the driver copies it; the caller vouches for the memory.
        let post = |first| unsafe { (self.post)(pair, first, &mut ptr::null_mut()) };
        check("ibv_post_send", chain.drain_into(post))
    }

    /// Moves to the error state: the peer is no longer served, and every request, posted already
    /// or later, completes as flushed.
    pub fn fail(&mut self) -> Result<(), Error> {
        let attributes = ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_ERR,
            ..ibv_qp_attr::default()
        };
        self.modify("stopping a queue pair", attributes, Mask::IBV_QP_STATE)
    }

    fn device(&self) -> &Device {
        self.receives.completions().device()
    }

    fn route_to(&self, remote: &QueuePairAddress) -> ibv_ah_attr {
        let subnet = |gid: Ipv6Addr| gid.to_bits() >> 64;
        let by_lid = remote.kind == GidKind::InfiniBand
            && remote.lid != 0
            && !(remote.needs_grh || self.address.needs_grh)
            && subnet(remote.gid) == subnet(self.address.gid);
        ibv_ah_attr {
            dlid: remote.lid,
            sl: self.routing.level,
            port_num: self.device().port().number,
            is_global: (!by_lid).into(),
            grh: ibv_global_route {
                dgid: ibv_gid {
                    raw: remote.gid.octets(),
                },
                sgid_index: self.routing.gid.index,
                traffic_class: self.routing.traffic_class,
                hop_limit: 64,
                ..ibv_global_route::default()
            },
            ..ibv_ah_attr::default()
        }
    }

    fn modify(
        &self,
        step: &'static str,
        mut attributes: ibv_qp_attr,
        mask: Mask,
    ) -> Result<(), Error> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        let modify = self.device().verbs().ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the kernel checks the attributes.
        check(step, unsafe {
            modify(self.pair.as_ptr(), &mut attributes, mask)
        })
    }
}

type Mask = ibv_qp_attr_mask;

/// Returns the queue pair and the inline size that it was granted.
fn create(
    receives: &SharedReceiveQueue,
    depth: u32,
    inline: u32,
) -> Result<(Owned<ibv_qp>, usize), Error> {
    let completions = receives.completions();
    let (device, verbs) = (completions.device(), completions.device().verbs());
    let mut attributes = ibv_qp_init_attr {
        send_cq: completions.as_ptr(),
        recv_cq: completions.as_ptr(),
        srq: receives.as_ptr(),
        cap: ibv_qp_cap {
            max_send_wr: depth,
            max_send_sge: 1,
            max_inline_data: inline,
            ..ibv_qp_cap::default()
        },
        qp_type: ibv_qp_type::IBV_QPT_RC,
        ..ibv_qp_init_attr::default()
    };
    // SAFETY: the caller keeps both queues, and with them the device, for as long as the pair.
    let pair = unsafe {
        let pair = (verbs.ibv_create_qp)(device.domain(), &mut attributes);
        Owned::new("ibv_create_qp", pair, verbs.ibv_destroy_qp)?
    };
    Ok((pair, attributes.cap.max_inline_data as usize))
}
