//! The ways in which an operation's bytes can travel.

use std::fmt;
use std::ops::{Index, RangeInclusive};

use super::named;
use crate::Transport;

named! {
    /// How a send, put, get or atomic moves its bytes. Its size, its memory, its level and the
    /// transport decide, as [`Endpoint::routes`](crate::Endpoint::routes) lists.
    Route {
        /// A message is copied behind its header, and leaves before any match.
        EagerCopy = "eager-copy",
        /// Likewise, but the kernel reads it from the user's memory.
        EagerAttached = "eager-attached",
        /// Likewise, but it is copied in fragments, and the receiver reads one during the next.
        EagerPipelined = "eager-pipelined",
        /// A message waits for its match, and the receiver then reads it by CMA or RDMA.
        RendezvousDirect = "rendezvous-direct",
        /// A message waits for its match, and then travels in data frames.
        RendezvousStream = "rendezvous-stream",
        /// A put or get is a copy to or from a region that is mapped in this process.
        Mapped = "mapped",
        /// A put is copied behind its header.
        PutEager = "put-eager",
        /// The target checks a put, and this side then writes it by CMA or RDMA.
        PutDirect = "put-direct",
        /// The target checks a put, which then travels in data frames.
        PutStream = "put-stream",
        /// The target checks a get, and this side then reads it by CMA or RDMA.
        GetDirect = "get-direct",
        /// The target answers a get with data frames.
        GetStream = "get-stream",
        /// The target applies an atomic.
        Atomic = "atomic",
        /// A put or get goes from this side's RDMA device to a region that its target has lent.
        OneSided = "one-sided",
    }
}

/// How many operations have taken each route. Index it with a [`Route`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RouteCounts([u64; Route::ALL.len()]);

impl RouteCounts {
    /// The routes that have been taken, each with its count.
    pub fn taken(&self) -> impl Iterator<Item = (Route, u64)> {
        let counts = Route::ALL.iter().map(|&route| (route, self[route]));
        counts.filter(|&(_, count)| count > 0)
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, route: Route, count: u64) {
        self.0[route as usize] += count;
    }
}

impl Index<Route> for RouteCounts {
    type Output = u64;

    fn index(&self, route: Route) -> &u64 {
        &self.0[route as usize]
    }
}

impl fmt::Debug for RouteCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.taken()).finish()
    }
}

/// One row of the route table. An operation takes the first row of its kind that fits it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteRule {
    /// The transport that the row is for.
    pub transport: Transport,
    /// The route that it gives.
    pub route: Route,
    /// The lengths that fit it, in bytes.
    pub sizes: RangeInclusive<usize>,
    /// What else must hold, for a person to read. It is empty if nothing must.
    pub condition: &'static str,
}
