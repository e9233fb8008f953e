//! What runs around an endpoint: threads, placement and launchers.

pub(crate) mod blocking;
pub mod calls;
pub(crate) mod engine;
pub(crate) mod guarded;
pub(crate) mod idle;
pub(crate) mod job;
pub(crate) mod placement;
pub(crate) mod port;
pub(crate) mod scope;
pub(crate) mod witness;
