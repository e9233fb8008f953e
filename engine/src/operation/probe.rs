//! Looking at a message with no operation.

use crate::{Peer, Tag};

/// Which tagged messages a probe or a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The sender, or `None` for any.
    pub from: Option<Peer>,
    /// The tag.
    pub tag: Tag,
    /// The bits of the tag that do not count.
    pub ignore: u64,
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// Who sent it.
    pub peer: Peer,
    /// Its tag.
    pub tag: Tag,
    /// Its side data, if it has any.
    pub data: Option<u64>,
    /// Its whole length.
    pub len: usize,
}
