//! How NA's messages are told apart. The low 32 bits of a tag are NA's own.

use spinwire::{Filter, Peer, Tag};

const CONTEXT_SHIFT: u32 = 32;
const CONTEXT: u64 = 0xff << CONTEXT_SHIFT;
/// Set in the tag of a message that must not wait for a receive.
const NOT_KEPT: u64 = 1 << 40;

/// A message that holds its sender's address.
pub const INTRODUCTION: Tag = Tag(NOT_KEPT | 1 << 41);

/// Introductions, and expected messages that no receive has taken.
pub const STRAYS: Filter = Filter {
    from: None,
    tag: Tag(NOT_KEPT),
    ignore: !NOT_KEPT,
};

pub fn unexpected(context: u8, tag: u32) -> Tag {
    Tag(u64::from(context) << CONTEXT_SHIFT | u64::from(tag))
}

pub fn expected(tag: u32) -> Tag {
    Tag(NOT_KEPT | u64::from(tag))
}

/// The unexpected messages for one context, or for any.
pub fn any_unexpected(context: Option<u8>) -> Filter {
    Filter {
        from: None,
        tag: unexpected(context.unwrap_or(0), 0),
        ignore: u64::from(u32::MAX) | context.map_or(CONTEXT, |_| 0),
    }
}

pub fn exactly(from: Peer, tag: Tag) -> Filter {
    Filter {
        from: Some(from),
        tag,
        ignore: 0,
    }
}
