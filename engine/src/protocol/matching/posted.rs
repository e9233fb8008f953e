//! Receives that wait for a message.

use super::queue::{Buckets, Queue};
use super::{FRONT, Pattern, Shape};

#[derive(Debug, Default)]
pub struct Posted {
    queue: Queue<Pattern>,
    /// Holds the receives whose sequence number is below `indexed`.
    buckets: Buckets,
    indexed: u64,
    /// The shapes of those receives, and how many have each.
    shapes: Vec<(Shape, usize)>,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, slot: u32, pattern: Pattern) {
        self.queue.push(slot, pattern);
    }

    /// The oldest receive that accepts the message.
    #[inline]
    pub fn find(&mut self, source: u32, tag: u64) -> Option<u32> {
        let (first, pattern) = self.queue.first()?;
        (pattern.accepts(source, tag).then_some(first)).or_else(|| self.search(source, tag))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[cold]
    #[inline(never)]
    pub fn has_match(&mut self, source: u32, tag: u64) -> bool {
        self.find(source, tag).is_some()
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        if self.queue.remove(slot) < self.indexed {
            self.unindex(slot);
        }
    }

    /// Makes a receive wait for another source, in its old place in the queue.
    pub fn redirect(&mut self, slot: u32, source: u32) {
        self.queue.set(
            slot,
            Pattern {
                source,
                ..self.queue.value(slot)
            },
        );
        self.buckets.clear();
        self.shapes.clear();
        self.indexed = 0;
    }

    /// Oldest first.
    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.queue.iter().map(|(slot, _)| slot)
    }

    pub fn newest_first(&self) -> impl Iterator<Item = u32> {
        self.queue.backwards().map(|(slot, _)| slot)
    }

    fn search(&mut self, source: u32, tag: u64) -> Option<u32> {
        let mut front = self.queue.iter();
        for _ in 0..FRONT {
            let (slot, pattern) = front.next()?;
            if pattern.accepts(source, tag) {
                return Some(slot);
            }
        }
        drop(front);
        self.index_newcomers();
        let candidates = self
            .shapes
            .iter()
            .filter_map(|(shape, _)| self.buckets.first(&shape.pattern_for(source, tag)));
        candidates.min_by_key(|&slot| self.queue.sequence(slot))
    }

    fn index_newcomers(&mut self) {
        for (slot, pattern) in self.queue.since(self.indexed) {
            self.buckets.push(pattern, slot);
            match self
                .shapes
                .iter_mut()
                .find(|(shape, _)| *shape == pattern.shape())
            {
                Some((_, count)) => *count += 1,
                None => self.shapes.push((pattern.shape(), 1)),
            }
        }
        self.indexed = self.queue.pushed();
    }

    #[inline(never)]
    fn unindex(&mut self, slot: u32) {
        let pattern = self.queue.value(slot);
        self.buckets.remove(pattern, slot);
        self.shapes.retain_mut(|(shape, count)| {
            *count -= usize::from(*shape == pattern.shape());
            *count > 0
        });
    }
}
