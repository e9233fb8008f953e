//! Messages that wait for a receive.

use super::queue::{Buckets, Queue};
use super::{FRONT, Pattern, Shape};

/// MPI uses four shapes: exact, any source, any tag, and both. A further one evicts the stalest.
const INDEXES: usize = 6;

/// The messages as receives of one shape see them.
#[derive(Debug, Default)]
struct Index {
    shape: Shape,
    /// Holds the messages whose sequence number is below `indexed`.
    buckets: Buckets,
    indexed: u64,
}

#[derive(Debug, Default)]
pub struct Unexpected {
    /// Each message's source and tag.
    queue: Queue<(u32, u64)>,
    /// The one used last is last.
    indexes: Vec<Index>,
    /// The entries that every tag matches.
    gaps: Vec<u32>,
}

impl Unexpected {
    #[inline(always)]
    pub fn push(&mut self, slot: u32, source: u32, tag: u64) {
        self.queue.push(slot, (source, tag));
    }

    /// Adds a message after `previous`, or else at the front. It takes time for the whole queue.
    pub fn insert_after(&mut self, previous: Option<u32>, slot: u32, source: u32, tag: u64) {
        self.queue.insert_after(previous, slot, (source, tag));
        self.indexes.clear();
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<u32> {
        match self.queue.first()? {
            (slot, &(source, tag)) if pattern.accepts(source, tag) => Some(slot),
            _ => self.search(pattern),
        }
    }

    pub fn mark_gap(&mut self, slot: u32) {
        self.gaps.push(slot);
    }

    pub fn gaps(&self) -> impl Iterator<Item = u32> {
        self.gaps.iter().copied()
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        let found = self.search_by_tag(pattern);
        if self.gaps.is_empty() {
            return found;
        }
        let accepted = |&slot: &u32| pattern.accepts(self.queue.value(slot).0, pattern.tag);
        let candidates = self.gaps().filter(accepted).chain(found);
        candidates.min_by_key(|&slot| self.queue.sequence(slot))
    }

    fn search_by_tag(&mut self, pattern: Pattern) -> Option<u32> {
        let mut front = self.queue.iter();
        for _ in 0..FRONT {
            let (slot, (source, tag)) = front.next()?;
            if pattern.accepts(source, tag) {
                return Some(slot);
            }
        }
        drop(front);
        self.bring_forward(pattern.shape());
        let index = self.indexes.last_mut()?;
        for (slot, (source, tag)) in self.queue.since(index.indexed) {
            index
                .buckets
                .push(index.shape.pattern_for(source, tag), slot);
        }
        index.indexed = self.queue.pushed();
        index.buckets.first(&pattern)
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        let sequence = self.queue.remove(slot);
        if !self.indexes.is_empty() | !self.gaps.is_empty() {
            self.remove_from_indexes(slot, sequence);
        }
    }

    #[inline(never)]
    fn remove_from_indexes(&mut self, slot: u32, sequence: u64) {
        self.gaps.retain(|&gap| gap != slot);
        let (source, tag) = self.queue.value(slot);
        for index in self
            .indexes
            .iter_mut()
            .filter(|index| sequence < index.indexed)
        {
            index
                .buckets
                .remove(index.shape.pattern_for(source, tag), slot);
        }
    }

    /// The messages that `pattern` accepts.
    pub fn newest_first(&self, pattern: Pattern) -> impl Iterator<Item = u32> {
        let accepted = move |(slot, (source, tag))| pattern.accepts(source, tag).then_some(slot);
        self.queue.backwards().filter_map(accepted)
    }

    /// Oldest first.
    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.queue.iter().map(|(slot, _)| slot)
    }

    /// Makes the index of `shape` the last one.
    fn bring_forward(&mut self, shape: Shape) {
        match self.indexes.iter().position(|index| index.shape == shape) {
            Some(at) => self.indexes[at..].rotate_left(1),
            None => {
                if self.indexes.len() == INDEXES {
                    self.indexes.remove(0);
                }
                self.indexes.push(Index {
                    shape,
                    ..Index::default()
                });
            }
        }
    }
}
