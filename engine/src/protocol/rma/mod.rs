//! Remote memory access. The target checks every key, bound and right, and applies every atomic.
//! A region that it has mapped or lent to a peer has those checks made there.

pub mod flush;
pub mod one_sided;
pub mod origin;
mod target;

pub use target::Target;

/// The most requests served for one peer. It is above the window because this side may still be
/// releasing the memory of requests that have ended for the peer.
pub const MAX_SERVING: usize = 16 * super::session::REQUEST_WINDOW;
