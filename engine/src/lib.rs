//! A zero-copy communication engine for HPC.

mod api;
mod runtime;

pub use api::{Transport, UnknownTransport};
pub use runtime::config::{Config, ConfigError, Driver, Idle, Origin, Poller, ZeroCopy};
pub use runtime::log::init as log_to_stderr;
pub use runtime::placement::{Cpu, Machine, Placement, Rank};
