//! A zero-copy communication engine for HPC: tagged messages and remote memory access over
//! io_uring TCP, shared memory and verbs.
//!
//! Open an [`Endpoint`], turn another's [`Address`] into a [`Peer`], submit [`Operation`]s, poll,
//! and reap [`Completion`]s. An operation owns its [`Buffer`] until its completion hands it back.
//! Peers reach the [`Region`]s of a [`Domain`].
//!
//! | To | Use |
//! |---|---|
//! | poll on pinned threads | [`Engine`], with a closure or through a [`Port`] |
//! | keep an endpoint moving when no thread polls it | [`Guarded`] |
//! | find the other ranks under `mpirun` or `srun` | [`Job`] |
//! | reduce, broadcast or exchange among many ranks | [`Group`] and [`Collective`] |
//! | send and receive slices of numbers in place | [`Scope`] |
//! | call a server, or be one | [`calls`] |
//! | look into a running job from outside | [`inspect`] |
//! | change a setting | [`Config`] |
//!
//! The cargo feature `verbs` adds the RDMA transport, and `hwloc` takes the topology from hwloc.
//!
//! What these pages show keeps working from one release to the next.

mod bell;
mod collective;
mod config;
mod endpoint;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod inspect;
mod log;
mod memory;
mod operation;
mod process;
mod protocol;
mod runtime;
#[cfg(test)]
mod simulator;
mod stats;
#[cfg(test)]
mod testing;
mod transport;
mod types;
mod wire;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guides/rust.md")]
struct Guide;

pub use bell::Bell;
pub use collective::Collective;
pub use config::{Config, Driver, Idle, Poller, ZeroCopy};
pub use endpoint::{CollectiveId, Endpoint, Group, PutBack, Request, Waker};
pub use log::{init as log_to_stderr, origin as log_origin};
pub use memory::{
    Buffer, Deregistration, Domain, Memory, Packer, Pool, Region, Source, Unregistered,
};
pub use operation::{Completion, Event, Failure, Filter, Operation, Probed, Rejected};
pub use runtime::blocking::block_on;
pub use runtime::calls;
pub use runtime::engine::{Engine, Worker};
pub use runtime::guarded::{Attended, Backoff, Embedder, Guard, Guarded};
pub use runtime::idle::Idler;
pub use runtime::job::{Job, JobError};
pub use runtime::placement::{Cpu, Machine, Placement, Rank};
pub use runtime::port::{Pending, Port};
pub use runtime::scope::Scope;
pub use runtime::witness::bear_witness;
pub use stats::{InUse, PeerStats, Stats, Traffic, VerbsStats};
pub use types::{
    Address, AddressError, Algorithm, AlgorithmCounts, AtomicOp, Cause, Claim, CollectiveError,
    CollectiveKind, ConfigError, Counter, CounterId, Element, Error, Fate, Kind, Level,
    MAX_ATOMIC_BYTES, MessageId, OpId, OpenError, Peer, Policy, Reduction, RemoteAddress,
    RemoteRegion, Rights, Route, RouteCounts, RouteRule, Scalar, Tag, Transport, UnknownTransport,
};
