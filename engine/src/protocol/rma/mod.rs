//! Remote memory access. The target checks every key, bound and right, and applies every atomic.

pub mod flush;
pub mod origin;
mod target;

pub use target::Target;

/// The most requests served for one peer. It is above the window because this side may still be
/// releasing the memory of requests that have ended for the peer.
pub const MAX_SERVING: usize = 16 * super::session::REQUEST_WINDOW;
