//! What runs around an endpoint: configuration, placement, launch and logging.

pub(crate) mod config;
pub(crate) mod engine;
pub(crate) mod guarded;
pub(crate) mod idle;
pub(crate) mod job;
pub(crate) mod log;
pub(crate) mod placement;
pub(crate) mod port;
pub(crate) mod witness;
