//! What a look asks, and what it returns.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Traffic;

macro_rules! records {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $item
    )*};
}

macro_rules! words {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        $item
    )*};
}

records! {
    /// How closely to look.
    #[derive(Copy)]
    pub struct Ask {
        /// How many of its busiest peers an endpoint lists, besides those that it waits for, has
        /// messages from, or has trouble reaching.
        pub peers: usize,
        /// For so long from now it measures its [`Time`], which slows each poll a little.
        pub watch: Duration,
        /// Whether it also notes which MPI [`Call`] polls it.
        pub calls: bool,
    }

    /// One process at one moment.
    pub struct Snapshot {
        /// How long its lookout had been running.
        pub uptime: Duration,
        /// The program's threads, without those that the library runs behind them.
        pub threads: Vec<Thread>,
        /// Its open endpoints, oldest first.
        pub endpoints: Vec<EndpointSnapshot>,
    }

    /// A thread, as the kernel sees it.
    pub struct Thread {
        /// Its id.
        pub id: u32,
        /// Its name.
        pub name: String,
        /// The CPU time that it has used.
        pub cpu: Duration,
        /// The system call that it is blocked in, such as `futex` or `sleep`.
        pub blocked_in: Option<String>,
    }

    /// One endpoint of a process.
    pub struct EndpointSnapshot {
        /// Its [`Address::id`](crate::Address::id).
        pub id: u64,
        /// What its program sees it as.
        pub terms: Terms,
        /// The thread that opened it, and those that have been seen to poll it, the latest last.
        pub threads: Vec<u32>,
        /// What it holds, unless nobody has polled it.
        pub state: Option<State>,
    }

    /// What an endpoint holds.
    pub struct State {
        /// The sum over all peers.
        pub traffic: Traffic,
        /// How many sends there have been of each length. Entry `n` counts those below 2ⁿ bytes that
        /// no earlier entry does.
        pub sizes: Vec<u64>,
        /// How many collectives have used each algorithm.
        pub collectives: BTreeMap<String, u64>,
        /// What drives TCP.
        pub driver: String,
        /// It changes with progress that `traffic` does not show, as within a long transfer.
        pub steps: u64,
        /// Whether a single copy or RDMA is moving bytes.
        pub is_copying: bool,
        /// Whether it has begun to close.
        pub is_closing: bool,
        /// How many receives wait for a message.
        pub posted: usize,
        /// How many other operations have yet to end.
        pub unfinished: usize,
        /// How many messages wait for a receive.
        pub unexpected: usize,
        /// Some of its peers, as [`Ask::peers`] says.
        pub peers: Vec<PeerState>,
        /// The operations that have not ended, and a probe that has just missed.
        pub operations: Vec<Pending>,
        /// Whether there are more of those than are listed.
        pub is_cut: bool,
        /// The oldest messages of each peer that wait for a receive.
        pub messages: Vec<Envelope>,
        /// Its groups for collectives.
        pub groups: Vec<GroupState>,
        /// MPI's communicators.
        pub communicators: Vec<Communicator>,
        /// The locks on MPI's windows that it holds or waits for.
        pub locks: Vec<WindowLock>,
        /// How the program has spent its time.
        pub time: Time,
        /// The MPI call that has just polled it.
        pub call: Option<Call>,
    }

    /// One peer of an endpoint.
    pub struct PeerState {
        /// The [`Peer::index`](crate::Peer::index), by which envelopes name it.
        pub index: u32,
        /// Its [`Address::id`](crate::Address::id), once that is known.
        pub id: Option<u64>,
        /// Its rank in the job, if it has been [named](super::name_peer).
        pub rank: Option<u32>,
        /// The rank that it says it has, which may be in another job.
        pub own_rank: Option<u32>,
        /// The number by which the program's calls name it, such as an `fi_addr_t`.
        pub handle: Option<u64>,
        /// Where it listens, if that is known.
        pub socket: Option<std::net::SocketAddr>,
        /// How its link stands.
        pub link: Link,
        /// Why that is down.
        pub cause: Option<String>,
        /// The transport of its present or latest link.
        pub transport: Option<String>,
        /// Whether sends to it wait or fail until it receives earlier ones.
        pub is_out_of_credit: bool,
        /// How many operations toward it have not started.
        pub queued: usize,
        /// How many receives name it, and wait for a message.
        pub posted: usize,
        /// How many of its messages wait for a receive.
        pub unexpected: usize,
        /// The part of [`Time::waited`] in which the program waited for it, perhaps among others. It is
        /// found by sampling, and only while a look [watches](Ask::watch).
        pub waited: Duration,
        /// What has passed so far.
        pub traffic: Traffic,
    }

    /// What a message is matched by, or which messages a receive accepts.
    #[derive(Copy, Eq, Hash)]
    pub struct Envelope {
        /// Which receives can take it. An access to memory has none, and no tag.
        pub space: Option<Matching>,
        /// The other end's [index](PeerState::index), or `None` for any.
        pub peer: Option<u32>,
        /// The tag. With a communicator it is MPI's, in the low 32 bits.
        pub tag: u64,
        /// The bits of the tag that do not count.
        pub ignore: u64,
        /// Its [`Communicator::id`].
        pub communicator: Option<u64>,
        /// Its bytes, or its room for them.
        pub len: usize,
    }

    /// An operation that has not ended. It stands for all that are like it.
    #[derive(Copy, Eq, Hash)]
    pub struct Pending {
        /// What it is.
        pub action: Action,
        /// Whom and what it is for.
        pub envelope: Envelope,
        /// What it waits for.
        pub need: Need,
        /// Whether a blocking call is known to wait for this very one.
        pub is_awaited: bool,
    }

    /// A group, as one of its ranks knows it.
    pub struct GroupState {
        /// Its [`Group::id`](crate::Group::id).
        pub id: u64,
        /// How many ranks it has.
        pub size: usize,
        /// How many collectives this rank has started.
        pub started: u64,
        /// The oldest that has not ended.
        pub open: Option<OpenCollective>,
        /// The [`Communicator::id`] that it serves.
        pub communicator: Option<u64>,
        /// Whether only blocking calls use it.
        pub blocks: bool,
    }

    /// A collective that has not ended.
    pub struct OpenCollective {
        /// How many were started on its group before it.
        pub number: u64,
        /// Its kind, as in `barrier` or `reducescatter`.
        pub kind: String,
        /// The rank of its root in the group, if it has one.
        pub root: Option<usize>,
        /// Whether it cannot end here before all ranks have entered it.
        pub needs_all: bool,
        /// The length that all ranks must give, if there is one.
        pub len: Option<usize>,
        /// The ranks in the job of the group's members, as ranges that include both ends.
        pub ranks: Vec<[u32; 2]>,
        /// The ids of the members whose ranks are not known.
        pub others: Vec<u64>,
    }

    /// An MPI communicator, as one of its ranks knows it.
    pub struct Communicator {
        /// The same on all its ranks. Two that share no rank may share it.
        pub id: u64,
        /// The rank in the job of its first member, which tells such two apart.
        pub leader: u32,
        /// Its name, or that of its window.
        pub name: String,
        /// Whether it is a window's own.
        pub is_window: bool,
        /// This process's rank in it.
        pub rank: u32,
        /// How many ranks a message on it can come from.
        pub size: u32,
    }

    /// A lock on an MPI window.
    pub struct WindowLock {
        /// The window's [`Communicator::id`].
        pub window: u64,
        /// The rank in the job whose part it covers, or `None` for the whole window.
        pub target: Option<u32>,
        /// Whether it is exclusive.
        pub is_exclusive: bool,
        /// Whether this rank holds it. Otherwise it waits for it.
        pub is_held: bool,
    }

    /// Sums over the time in which an endpoint has been [watched](Ask::watch).
    #[derive(Copy)]
    pub struct Time {
        /// All of that time.
        pub watched: Duration,
        /// The part in which the program polled in vain, or slept on the endpoint.
        pub waited: Duration,
        /// The CPU time that it used between polls that found nothing.
        pub computed: Duration,
        /// How long ago it last polled. A progress thread's polls do not count.
        pub away: Option<Duration>,
    }

    /// A call that a program has made to MPI.
    pub struct Call {
        /// Its name, as in `MPI_Recv`.
        pub name: String,
        /// Where it was made, as `FILE+OFFSET` for `addr2line`.
        pub site: Option<String>,
    }
}

words! {
    /// The interface through which a program uses an endpoint.
    pub enum Terms {
        /// This library.
        #[default]
        Library,
        /// The Open MPI components.
        Mpi,
        /// The libfabric provider.
        Libfabric,
    }

    /// How a peer's link stands.
    pub enum Link {
        /// None has been needed.
        #[default]
        None,
        /// The first is being made.
        Dialling,
        /// It is up.
        Up,
        /// It is taking a better path, and starts nothing until both ends have polled.
        Moving,
        /// It has broken, and another is being made.
        Reconnecting,
        /// It has broken, or could not be made.
        Down,
        /// The peer has said goodbye.
        Closed,
    }

    /// A receive meets only the messages of its own kind.
    pub enum Matching {
        /// Tagged messages.
        #[default]
        Tagged,
        /// Untagged messages.
        Untagged,
        /// Those of the engine's collectives.
        Collective,
    }

    /// What a pending operation is.
    pub enum Action {
        /// A send.
        #[default]
        Send,
        /// A receive.
        Receive,
        /// A probe or a peek that has found nothing.
        Probe,
        /// A put.
        Put,
        /// A get.
        Get,
        /// An atomic.
        Atomic,
        /// A flush or a fence.
        Flush,
        /// The recall of a message.
        Recall,
    }

    /// What a pending operation waits for.
    pub enum Need {
        /// A message that fits it.
        #[default]
        Message,
        /// A receive that fits it.
        Receive,
        /// A link, credit, or the operations before it.
        Turn,
        /// Room on the link.
        Room,
        /// An answer from the peer.
        Reply,
        /// The rest of its bytes.
        Data,
    }
}
