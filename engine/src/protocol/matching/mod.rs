//! Tag matching in MPI's order.
//!
//! Both sides are queues in arrival order. Traffic that matches near the front, as most does, is
//! never hashed. Only a search that gets past the front indexes what is queued, by tag and source,
//! so each entry is hashed at most once for each kind of wildcard in use.

mod posted;
mod queue;
#[cfg(test)]
mod tests;
mod unexpected;

pub use posted::Posted;
pub use unexpected::Unexpected;

/// How many entries a search looks at before it turns to the index.
const FRONT: usize = 4;
const ANY_SOURCE: u32 = u32::MAX;

/// What a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// With the ignored bits clear.
    tag: u64,
    ignore: u64,
    source: u32,
}

/// The wildcards of a pattern. All patterns of one shape that accept a message are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Shape {
    ignore: u64,
    any_source: bool,
}

impl Pattern {
    #[inline(always)]
    pub fn new(source: Option<u32>, tag: u64, ignore: u64) -> Pattern {
        Pattern {
            tag: tag & !ignore,
            ignore,
            source: source.unwrap_or(ANY_SOURCE),
        }
    }

    #[inline(always)]
    pub fn accepts(&self, source: u32, tag: u64) -> bool {
        tag & !self.ignore == self.tag && (self.source == source || self.source == ANY_SOURCE)
    }

    fn shape(&self) -> Shape {
        Shape {
            ignore: self.ignore,
            any_source: self.source == ANY_SOURCE,
        }
    }
}

impl Shape {
    /// The one pattern of this shape that accepts the message.
    fn pattern_for(self, source: u32, tag: u64) -> Pattern {
        Pattern::new((!self.any_source).then_some(source), tag, self.ignore)
    }
}
