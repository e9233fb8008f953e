//! Remote memory access. The target checks every key, bound and right, and applies every atomic.

mod initiator;
mod ledger;
mod target;

use super::link::REQUEST_WINDOW;

/// The most requests served for one peer. It is above the window because this side may still be
/// releasing the memory of requests that have ended for the peer.
pub(super) const MAX_SERVING: usize = 16 * REQUEST_WINDOW;
