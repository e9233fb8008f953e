//! Collectives across hosts, in which only one rank of each host sends to the others.

use super::blocks::Row;
use super::{Blocks, Planner, Span};

impl Planner<'_> {
    pub(super) fn two_level_broadcast(&mut self, root: usize, vector: Span) {
        let (seat, leaders) = self.site.leaders(Some(root));
        if let Some(leaders) = leaders {
            self.broadcast(&leaders, self.site.hosts().of(root), vector);
        }
        self.broadcast(&self.site.host(), seat, vector);
    }

    pub(super) fn two_level_reduce(&mut self, root: Option<usize>, input: Span, output: Span) {
        let (host, (seat, leaders)) = (self.site.host(), self.site.leaders(root));
        let sum = self.sum_of(&self.site.team(), root, output);
        self.reduce(&host, Some(seat), input, sum);
        if let Some(leaders) = leaders {
            self.reduce(&leaders, root.map(|it| self.site.hosts().of(it)), sum, sum);
        }
        if root.is_none() {
            self.broadcast(&host, seat, output);
        }
    }

    /// Room for all blocks, host by host, and the place at which this host's start.
    fn row_by_host(&mut self, blocks: Blocks) -> (Row, usize) {
        let hosts = self.site.hosts();
        let row = self.row(self.site.size, &|it| blocks(hosts.order()[it] as usize));
        (row, hosts.places(hosts.of(self.site.rank)).start)
    }

    /// With no root, it is an allgather.
    pub(super) fn two_level_gather(&mut self, root: Option<usize>, input: Span, blocks: Blocks) {
        let (hosts, host) = (self.site.hosts(), self.site.host());
        let ((seat, leaders), (row, first)) = (self.site.leaders(root), self.row_by_host(blocks));
        self.gather(&host, seat, input, &|seat| row.one(first + seat));
        let of_host = &|host| row.several(hosts.places(host));
        match (leaders, root) {
            (Some(it), Some(root)) => self.gather(&it, hosts.of(root), of_host(it.me), of_host),
            (Some(it), None) => self.allgather(&it, of_host(it.me), of_host),
            (None, _) => {}
        }
        if root.is_none() {
            self.broadcast(&host, seat, row.several(0..self.site.size));
        }
        if root.is_none_or(|root| root == self.site.rank) {
            for (place, &rank) in hosts.order().iter().enumerate() {
                self.copy(row.one(place), blocks(rank as usize));
            }
        }
    }

    pub(super) fn two_level_scatter(&mut self, root: usize, blocks: Blocks, output: Span) {
        let (hosts, (seat, leaders)) = (self.site.hosts(), self.site.leaders(Some(root)));
        let (row, first) = self.row_by_host(blocks);
        if root == self.site.rank {
            for (place, &rank) in hosts.order().iter().enumerate() {
                self.copy(blocks(rank as usize), row.one(place));
            }
        }
        let of_host = &|host| row.several(hosts.places(host));
        if let Some(leaders) = leaders {
            self.scatter(&leaders, hosts.of(root), of_host, of_host(leaders.me));
        }
        let is_root = root == self.site.rank;
        let of_seat = &|it| {
            if is_root && it == seat {
                blocks(root)
            } else {
                row.one(first + it)
            }
        };
        self.scatter(&self.site.host(), seat, of_seat, output);
    }
}
