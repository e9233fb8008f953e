//! Linked lists over slot numbers: one in arrival order, and one for each pattern.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Pattern;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default)]
struct Node<T> {
    value: T,
    sequence: u64,
    previous: u32,
    next: u32,
}

/// Slots in the order they were pushed, each with a value and a rising sequence number.
#[derive(Debug)]
pub(super) struct Queue<T> {
    nodes: Vec<Node<T>>,
    first: u32,
    last: u32,
    pushed: u64,
}

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue {
            nodes: Vec::new(),
            first: NONE,
            last: NONE,
            pushed: 0,
        }
    }
}

impl<T: Copy + Default> Queue<T> {
    #[inline(always)]
    pub fn push(&mut self, slot: u32, value: T) {
        if slot as usize >= self.nodes.len() {
            self.grow(slot);
        }
        self.nodes[slot as usize] = Node {
            value,
            sequence: self.pushed,
            previous: self.last,
            next: NONE,
        };
        match self.nodes.get_mut(self.last as usize) {
            Some(last) => last.next = slot,
            None => self.first = slot,
        }
        self.last = slot;
        self.pushed += 1;
    }

    /// Adds a slot after `previous`, or else at the front. Those behind it get new sequence numbers.
    pub fn insert_after(&mut self, previous: Option<u32>, slot: u32, value: T) {
        let mut next = previous.map_or(self.first, |it| self.nodes[it as usize].next);
        self.push(slot, value);
        while next != NONE && next != slot {
            let Node {
                value, next: after, ..
            } = self.nodes[next as usize];
            self.remove(next);
            self.push(next, value);
            next = after;
        }
    }

    #[cold]
    fn grow(&mut self, slot: u32) {
        self.nodes.resize(slot as usize + 1, Node::default());
    }

    /// Returns the slot's sequence number.
    #[inline(always)]
    pub fn remove(&mut self, slot: u32) -> u64 {
        let Node {
            previous,
            next,
            sequence,
            ..
        } = self.nodes[slot as usize];
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => self.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => self.last = previous,
        }
        sequence
    }

    #[inline(always)]
    pub fn first(&self) -> Option<(u32, &T)> {
        Some((self.first, &self.nodes.get(self.first as usize)?.value))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    pub fn value(&self, slot: u32) -> T {
        self.nodes[slot as usize].value
    }

    pub fn set(&mut self, slot: u32, value: T) {
        self.nodes[slot as usize].value = value;
    }

    pub fn sequence(&self, slot: u32) -> u64 {
        self.nodes[slot as usize].sequence
    }

    /// The sequence number that the next push will get.
    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, T)> {
        self.from(self.first)
    }

    pub fn backwards(&self) -> impl Iterator<Item = (u32, T)> {
        let mut slot = self.last;
        std::iter::from_fn(move || {
            let node = self.nodes.get(slot as usize)?;
            Some((std::mem::replace(&mut slot, node.previous), node.value))
        })
    }

    /// The entries whose sequence number is `sequence` or more, oldest first.
    pub fn since(&self, sequence: u64) -> impl Iterator<Item = (u32, T)> {
        let (mut start, mut at) = (NONE, self.last);
        while let Some(node) = self
            .nodes
            .get(at as usize)
            .filter(|node| node.sequence >= sequence)
        {
            (start, at) = (at, node.previous);
        }
        self.from(start)
    }

    fn from(&self, mut slot: u32) -> impl Iterator<Item = (u32, T)> {
        std::iter::from_fn(move || {
            let node = self.nodes.get(slot as usize)?;
            Some((std::mem::replace(&mut slot, node.next), node.value))
        })
    }
}

/// For each pattern, its slots in the order they were pushed.
#[derive(Debug, Default)]
pub(super) struct Buckets {
    /// The first and last slot.
    ends: HashMap<Pattern, [u32; 2]>,
    /// Each slot's previous and next.
    neighbours: Vec<[u32; 2]>,
}

impl Buckets {
    pub fn first(&self, pattern: &Pattern) -> Option<u32> {
        self.ends.get(pattern).map(|ends| ends[0])
    }

    pub fn push(&mut self, pattern: Pattern, slot: u32) {
        if self.neighbours.len() <= slot as usize {
            self.neighbours.resize(slot as usize + 1, [NONE; 2]);
        }
        let [_, last] = self.ends.entry(pattern).or_insert([slot, NONE]);
        if let Some(neighbours) = self.neighbours.get_mut(*last as usize) {
            neighbours[1] = slot;
        }
        self.neighbours[slot as usize] = [std::mem::replace(last, slot), NONE];
    }

    pub fn remove(&mut self, pattern: Pattern, slot: u32) {
        let Entry::Occupied(mut ends) = self.ends.entry(pattern) else {
            return;
        };
        let [previous, next] = self.neighbours[slot as usize];
        match self.neighbours.get_mut(previous as usize) {
            Some(neighbours) => neighbours[1] = next,
            None => ends.get_mut()[0] = next,
        }
        match self.neighbours.get_mut(next as usize) {
            Some(neighbours) => neighbours[0] = previous,
            None => ends.get_mut()[1] = previous,
        }
        if ends.get()[0] == NONE {
            ends.remove();
        }
    }

    pub fn clear(&mut self) {
        self.ends.clear();
    }
}
