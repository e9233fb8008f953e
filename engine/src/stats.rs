//! Counters, for seeing why a job is slow or stuck.

mod serial;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AlgorithmCounts, Driver, RouteCounts, Transport};

/// What has passed between an endpoint and one peer, or all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages sent, eagerly or by rendezvous.
    pub messages_sent: u64,
    /// The bytes of those messages.
    pub bytes_sent: u64,
    /// Messages that have arrived, matched or not.
    pub messages_received: u64,
    /// The bytes of those messages.
    pub bytes_received: u64,
    /// Messages sent by rendezvous: the header first, and the data once matched.
    pub rendezvous_sent: u64,
    /// Puts, gets and atomics started.
    pub rma_started: u64,
    /// The bytes of those, apart from the mapped ones, which are too quick to count for free.
    pub rma_bytes: u64,
    /// Puts and gets done as loads and stores in a shared mapping.
    pub rma_mapped: u64,
    /// Large transfers that this end moved directly, by a single copy or RDMA.
    pub direct_transfers: u64,
    /// Direct transfers that could not be done, and were streamed through the link instead.
    pub direct_fallbacks: u64,
    /// Acknowledgements received. One covers any number of puts.
    pub acks_received: u64,
    /// Sends that were refused, or had to wait, because the peer held all the unmatched messages it takes.
    pub credit_stalls: u64,
    /// Connections dialled.
    pub dials: u64,
    /// Links made.
    pub links: u64,
    /// How often a link's connection broke, and the link went on over another with nothing lost.
    pub reconnects: u64,
    /// The bytes of large transfers that were sent on other paths than their link's own.
    pub rail_bytes: u64,
    /// How many sends, puts, gets and atomics have started on each route.
    pub routes: RouteCounts,
}

impl Traffic {
    pub(crate) fn add(&mut self, other: &Traffic) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        // A peer can offer a message of any length.
        self.bytes_received = self.bytes_received.wrapping_add(other.bytes_received);
        self.rendezvous_sent += other.rendezvous_sent;
        self.rma_started += other.rma_started;
        self.rma_bytes += other.rma_bytes;
        self.rma_mapped += other.rma_mapped;
        self.direct_transfers += other.direct_transfers;
        self.direct_fallbacks += other.direct_fallbacks;
        self.acks_received += other.acks_received;
        self.credit_stalls += other.credit_stalls;
        self.dials += other.dials;
        self.links += other.links;
        self.reconnects += other.reconnects;
        self.rail_bytes += other.rail_bytes;
        (other.routes.taken()).for_each(|(route, count)| self.routes.add(route, count));
    }
}

/// One peer's counters.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PeerStats {
    /// What has passed so far.
    pub traffic: Traffic,
    /// The transport of the present link, if there is one.
    #[serde(serialize_with = "serial::transport")]
    pub transport: Option<Transport>,
    /// Whether that link's connection has stalled or broken, and another is being looked for.
    pub reconnecting: bool,
    /// Its messages that wait for a receive.
    pub unexpected_messages: usize,
    /// The bytes held for them.
    pub unexpected_bytes: usize,
}

/// What is taken from an endpoint's pools. It equals `InUse::default()` when nothing is going on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InUse {
    /// Operation slots, with completions not yet reaped and work done for peers.
    pub operations: usize,
    /// Messages that wait for a receive, claimed ones included.
    pub unexpected_messages: usize,
    /// The bytes held for them.
    pub unexpected_bytes: usize,
    /// The engine's own buffers.
    pub copies: usize,
    /// Fragments, exported memory and registrations that the transports hold.
    pub fragments: usize,
}

/// What an endpoint has asked of its RDMA device. All zero if it has used none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VerbsStats {
    /// Sends, reads and writes posted. One send may carry many messages.
    pub work_requests: u64,
    /// Calls that posted them.
    pub doorbells: u64,
    /// Those of them that asked for a completion.
    pub signalled: u64,
    /// Bytes copied into send buffers, headers included. The peer copies them out again.
    pub bytes_copied: u64,
    /// Bytes that this end read or wrote by RDMA, with no copy.
    pub bytes_direct: u64,
    /// The bytes that this end read or wrote through other ports than their link's own.
    pub rail_bytes: u64,
    /// Registrations made of buffers, regions and raw memory.
    pub registrations: u64,
    /// The size of the send and receive buffers that it has pinned.
    pub buffer_bytes: u64,
}

/// An endpoint's counters.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The sum over all peers.
    pub traffic: Traffic,
    /// What is taken from the pools.
    pub in_use: InUse,
    /// What drives TCP. An endpoint never reports [`Driver::Auto`].
    #[serde(serialize_with = "serial::driver")]
    pub driver: Driver,
    /// Sends handed to the kernel with zero copy.
    pub zero_copy_sends: u64,
    /// The system calls that have sent, received or watched on TCP sockets.
    pub system_calls: u64,
    /// The work given to the RDMA device.
    pub verbs: VerbsStats,
    /// Connections dropped before they proved the token or key.
    pub strangers: u64,
    /// Which algorithms its collectives have used.
    pub collectives: AlgorithmCounts,
    /// The longest poll turn, among those with parked work and a sample of the others.
    #[serde(rename = "longest_turn_ns", serialize_with = "serial::nanoseconds")]
    pub longest_turn: Duration,
    /// By [`Transport`].
    #[serde(serialize_with = "serial::links")]
    pub(crate) links: [u64; 4],
}

impl Stats {
    /// How many links have been made over one transport.
    pub fn links_over(&self, transport: Transport) -> u64 {
        self.links[transport as usize]
    }
}

/// One line of `name=count` pairs, for the file that [`counters_file`](crate::Config::counters_file)
/// names. A route that was never taken is left out.
impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        macro_rules! fields {
            ($($name:ident)*) => { $(write!(f, concat!(stringify!($name), "={} "), self.traffic.$name)?;)* };
        }
        fields!(messages_sent bytes_sent messages_received bytes_received rma_started rma_bytes);
        fields!(direct_transfers direct_fallbacks credit_stalls dials links reconnects rail_bytes);
        for transport in [Transport::Tcp, Transport::Shm, Transport::Verbs] {
            write!(f, "links.{transport}={} ", self.links_over(transport))?;
        }
        if let verbs @ VerbsStats { doorbells: 1.., .. } = self.verbs {
            write!(f, "verbs.work_requests={} ", verbs.work_requests)?;
            write!(f, "verbs.registrations={} ", verbs.registrations)?;
            write!(f, "verbs.bytes_copied={} ", verbs.bytes_copied)?;
            write!(f, "verbs.rail_bytes={} ", verbs.rail_bytes)?;
        }
        for (route, count) in self.traffic.routes.taken() {
            write!(f, "route.{route}={count} ")?;
        }
        for (algorithm, count) in self.collectives.used() {
            write!(f, "collective.{algorithm}={count} ")?;
        }
        write!(f, "longest_turn_ns={}", self.longest_turn.as_nanos())
    }
}
