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
//! | change a setting | [`Config`] |
//!
//! The cargo feature `verbs` adds the RDMA transport, and `hwloc` takes the topology from hwloc.
//!
//! What these pages show keeps working from one release to the next. Hidden items do not.

mod api;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod memory;
mod protocol;
mod runtime;
#[cfg(test)]
mod simulator;
mod transport;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

use runtime::log;

pub use api::*;
pub use memory::{Buffer, Memory, Packer, Pool};
pub use runtime::config::{Config, ConfigError, Driver, Idle, Poller, ZeroCopy};
pub use runtime::engine::{Engine, Worker};
pub use runtime::guarded::{Attended, Embedder, Guard, Guarded};
pub use runtime::idle::Idler;
pub use runtime::job::{Job, JobError};
pub use runtime::log::init as log_to_stderr;
pub use runtime::placement::Placement;
pub use runtime::port::{Pending, Port};
pub use runtime::witness::bear_witness;

/// For spinwire's own command, provider and tests. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::runtime::placement::{Cpu, Machine, Rank};
}
