//! How a long stream is read, which decides when the kernel acknowledges it.
//!
//! Once a reader is behind, the kernel acknowledges only at the end of each read. Most senders gain from
//! few acknowledgements, since each costs them work. BBR gains more from prompt ones, since it paces by them.

use std::time::{Duration, Instant};

/// Time for a few packets. A reader that takes each as it comes slows the sender by up to a fifth.
const COALESCE_FOR: Duration = Duration::from_micros(40);
/// A reader waits only while this much is still to come, which gives it the time to catch up again.
const COALESCE_FROM: usize = 1 << 20;
/// A read this long lasts for several packets to arrive.
const LONG_READ: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextRead {
    Usual,
    /// It waits until then, and so takes several packets.
    Coalesced(Instant),
    /// It is short, so that what came during the last read is acknowledged before another long one.
    Short,
}

impl NextRead {
    /// Follows a read of `len` bytes of payload, on a link that uses BBR.
    pub fn paced(len: usize) -> NextRead {
        match len {
            LONG_READ.. => NextRead::Short,
            _ => NextRead::Usual,
        }
    }

    /// Follows a read that has caught up on any other link, where `awaited` bytes are still to come.
    pub fn unpaced(awaited: usize) -> NextRead {
        match awaited {
            COALESCE_FROM.. => NextRead::Coalesced(Instant::now() + COALESCE_FOR),
            _ => NextRead::Usual,
        }
    }

    /// Gives the kind of read that is due, or nothing if it must wait.
    #[inline(always)]
    pub fn take(&mut self) -> Option<NextRead> {
        let waits = matches!(*self, NextRead::Coalesced(until) if Instant::now() < until);
        (!waits).then(|| std::mem::replace(self, NextRead::Usual))
    }
}
