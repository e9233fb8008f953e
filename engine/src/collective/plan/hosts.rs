//! Which ranks of a group share a host.

use std::collections::HashMap;
use std::ops::Range;

/// Hosts are numbered in the order of their lowest ranks, which lead them.
#[derive(Debug)]
pub struct Hosts {
    /// The ranks, host by host.
    order: Vec<u32>,
    /// Where each host starts in that, and where the last ends.
    starts: Vec<u32>,
    host_of: Vec<u32>,
    /// The ranks of the fullest host.
    most_seats: usize,
    /// Whether some host has more ranks than CPUs for them.
    is_crowded: bool,
}

impl Hosts {
    /// Ranks with equal keys share a host. One with no key shares none.
    pub fn new(keys: impl Iterator<Item = Option<u64>>, is_crowded: bool) -> Hosts {
        let mut numbers = HashMap::new();
        let host_of = Vec::from_iter(keys.enumerate().map(|(rank, key)| {
            let next = numbers.len() as u32;
            *numbers.entry(key.ok_or(rank)).or_insert(next)
        }));
        let mut order = Vec::from_iter(0..host_of.len() as u32);
        order.sort_by_key(|&rank| host_of[rank as usize]);
        let start = |host| order.partition_point(|&rank| host_of[rank as usize] < host) as u32;
        let starts = Vec::from_iter((0..=numbers.len() as u32).map(start));
        let seats = starts.windows(2).map(|it| (it[1] - it[0]) as usize);
        Hosts {
            most_seats: seats.max().unwrap_or(0),
            starts,
            order,
            host_of,
            is_crowded,
        }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn most_seats(&self) -> usize {
        self.most_seats
    }

    pub fn is_crowded(&self) -> bool {
        self.is_crowded
    }

    pub fn of(&self, rank: usize) -> usize {
        self.host_of[rank] as usize
    }

    /// All ranks, host by host.
    pub fn order(&self) -> &[u32] {
        &self.order
    }

    /// Where a host's ranks are in that order.
    pub fn places(&self, host: usize) -> Range<usize> {
        self.starts[host] as usize..self.starts[host + 1] as usize
    }

    /// A host's ranks, by seat.
    pub fn members(&self, host: usize) -> &[u32] {
        &self.order[self.places(host)]
    }

    pub fn seat(&self, rank: usize) -> usize {
        (self.members(self.of(rank))).partition_point(|&it| (it as usize) < rank)
    }
}
