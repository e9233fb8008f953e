//! The small values that name things. Each carries a generation, so a stale one names nothing.
//!
//! Every endpoint and port starts its generations at a random value, its brand. The check that
//! refuses a stale handle thus refuses another's too, but for one chance in about four billion.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};

/// What a receive matches a message by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// Another endpoint, as one [`Endpoint`](crate::Endpoint) knows it. Any other refuses the handle
/// with [`Error::StaleHandle`](crate::Error::StaleHandle).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(align(8))]
pub struct Peer {
    pub(crate) index: u32,
    pub(crate) generation: NonZeroU32,
}

impl Peer {
    #[cfg(test)]
    pub(crate) const EXAMPLE: Peer = Peer {
        index: 1,
        generation: NonZeroU32::MIN,
    };

    /// A small number that no other live peer of the same endpoint has, for indexing tables.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// As `==`, in one comparison.
    #[inline(always)]
    pub(crate) fn is(self, other: Peer) -> bool {
        let word = |it: Peer| u64::from(it.index) << 32 | u64::from(it.generation.get());
        word(self) == word(other)
    }
}

/// As in `rank 3 on node7`, or `peer 1 on node7` if no launcher gave it a rank. Until it has been linked
/// or found to be down, and once its endpoint has been dropped, it is only `peer 1`.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match super::Label::of(*self) {
            Some(label) => f.write_str(&label.name_for(*self)),
            None => write!(f, "peer {}", self.index),
        }
    }
}

/// An accepted operation, until its completion is reaped. It names nothing on another endpoint or port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(pub(crate) u64);

impl OpId {
    /// Stands for a silent operation that was over before its submission returned.
    pub(crate) const OVER: OpId = OpId(u64::MAX);

    #[inline]
    pub(crate) fn new(slot: u32, generation: u32) -> OpId {
        OpId(u64::from(generation) << 32 | u64::from(slot))
    }

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    pub(crate) fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A message that has left, as [`Operation::recall`](crate::Operation::recall) names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct MessageId(pub(crate) NonZeroU64);

/// A message that a claiming peek has hidden. It is received or discarded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim(pub(crate) u64);
