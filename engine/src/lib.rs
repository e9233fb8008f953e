//! A zero-copy communication engine for HPC: tagged messages and remote memory access over
//! io_uring TCP, shared memory and verbs.
//!
//! Open an [`Endpoint`], turn another's [`Address`] into a [`Peer`], submit [`Operation`]s, poll,
//! and reap [`Completion`]s. An operation owns its [`Buffer`] until its completion hands it back.
//! Peers reach the [`Region`]s of a [`Domain`].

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

pub use api::*;
pub use memory::{Buffer, Memory, Pool};
pub use runtime::config::{Config, ConfigError, Driver, Idle, Poller, ZeroCopy};
pub use runtime::engine::{Engine, Worker};
pub use runtime::guarded::{Attended, Embedder, Guard, Guarded};
pub use runtime::idle::Idler;
pub use runtime::job::{Job, JobError};
pub use runtime::log::init as log_to_stderr;
pub use runtime::placement::{Cpu, Machine, Placement, Rank};
pub use runtime::port::{Pending, Port};
