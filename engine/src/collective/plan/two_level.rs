//! Collectives across hosts, in which only one rank of each host sends to the others.

use super::blocks::Row;
use super::{Blocks, Planner, Span, Step};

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

    /// The leader has a matrix of blocks, with a row for each seat and a column for each rank.
    pub(super) fn two_level_all_to_all(&mut self, inputs: Blocks, outputs: Blocks) {
        let (hosts, host) = (self.site.hosts(), self.site.host());
        let ((seat, leaders), (row, _)) = (self.site.leaders(None), self.row_by_host(inputs));
        let ranks = || hosts.order().iter().map(|&it| it as usize).enumerate();
        let own = row.several(0..self.site.size);
        let (block, width) = (inputs(0).len, own.len);
        ranks().for_each(|(place, rank)| self.copy(inputs(rank), row.one(place)));

        let [matrix, turned] = [(); 2].map(|()| {
            let rows = leaders.map_or(0, |_| host.size);
            self.scratch(rows * width)
        });
        // The other seats use only the length of a row.
        let rows = &|it| leaders.map_or(own, |_| matrix.part(it * width, width));
        self.gather(&host, seat, own, rows);
        if let Some(leaders) = leaders.filter(|_| block > 0) {
            let columns = |of: Span, other: usize| {
                let places = hosts.places(other);
                let column = host.size * block;
                of.part(places.start * column, places.len() * column)
            };
            self.transpose(matrix, turned, host.size, block);
            self.direct_exchange(&leaders, &|it| columns(turned, it), &|it| {
                columns(matrix, it)
            });
            // Each host has sent a row for each seat here.
            for other in 0..leaders.size {
                let (theirs, places) = (columns(matrix, other), hosts.places(other));
                let (at, len) = (places.start * block, places.len() * block);
                for it in 0..host.size {
                    self.copy(
                        theirs.part(it * len, len),
                        turned.part(it * width + at, len),
                    );
                }
            }
        }
        let rows = &|it| leaders.map_or(own, |_| turned.part(it * width, width));
        self.scatter(&host, seat, rows, own);
        ranks().for_each(|(place, rank)| self.copy(row.one(place), outputs(rank)));
    }

    fn transpose(&mut self, from: Span, to: Span, rows: usize, block: usize) {
        let [rows, block] = [rows, block].map(|it| it.try_into().expect("the table bounds it"));
        self.push(Step::Transpose {
            from,
            to,
            rows,
            block,
        });
    }
}
