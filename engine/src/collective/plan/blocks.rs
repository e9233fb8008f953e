//! The collectives that have a block for each rank, by messages.

use std::ops::Range;

use super::{Blocks, Pairs, Planner, Span, Team};

/// A rank has messages open with at most this many others at once.
pub(super) const WINDOW: usize = 32;

/// Blocks side by side in scratch memory.
pub(super) struct Row {
    whole: Span,
    /// Where each starts, and where the last ends.
    starts: Vec<usize>,
}

impl Row {
    pub fn several(&self, places: Range<usize>) -> Span {
        let start = self.starts[places.start];
        self.whole.part(start, self.starts[places.end] - start)
    }

    pub fn one(&self, place: usize) -> Span {
        self.several(place..place + 1)
    }
}

impl Planner<'_> {
    /// Room for blocks as long as these.
    pub(super) fn row(&mut self, count: usize, blocks: Blocks) -> Row {
        let mut starts = vec![0; count + 1];
        for place in 0..count {
            starts[place + 1] = starts[place] + blocks(place).len;
        }
        let whole = self.scratch(starts[count]);
        Row { whole, starts }
    }

    /// Has `post` deal with each distance round the ring, and copies this member's own block meanwhile.
    fn with_each(&mut self, team: &Team, [from, to]: [Span; 2], post: impl Fn(&mut Self, usize)) {
        for distance in 1..team.size {
            if distance % WINDOW == 0 {
                self.wait();
            }
            post(self, distance);
        }
        self.copy(from, to);
        self.wait();
    }

    pub(super) fn direct_gather(&mut self, team: &Team, root: usize, input: Span, blocks: Blocks) {
        if team.me != root {
            self.send(team, root, input);
            return self.wait();
        }
        self.with_each(team, [input, blocks(root)], |it, distance| {
            it.receive(team, team.after(distance), blocks(team.after(distance)));
        });
    }

    pub(super) fn direct_scatter(
        &mut self,
        team: &Team,
        root: usize,
        blocks: Blocks,
        output: Span,
    ) {
        if team.me != root {
            self.receive(team, root, output);
            return self.wait();
        }
        self.with_each(team, [blocks(root), output], |it, distance| {
            it.send(team, team.after(distance), blocks(team.after(distance)));
        });
    }

    pub(super) fn direct_exchange(&mut self, team: &Team, inputs: Blocks, outputs: Blocks) {
        let own = [inputs(team.me), outputs(team.me)];
        self.with_each(team, own, |it, distance| {
            let (to, from) = (team.after(distance), team.before(distance));
            it.send(team, to, inputs(to));
            it.receive(team, from, outputs(from));
        });
    }

    pub(super) fn tree_gather(&mut self, team: &Team, root: usize, input: Span, blocks: Blocks) {
        let node = team.node(root);
        let row = self.row(node.members, &|distance| blocks(team.after(distance)));
        for child in node.children() {
            self.receive(team, team.after(child.start), row.several(child));
        }
        self.copy(input, row.one(0));
        self.wait();
        match node.parent {
            Some(parent) => self.send(team, parent, row.whole),
            None => self.unrotate(team, &row, blocks),
        }
        self.wait();
    }

    pub(super) fn tree_scatter(&mut self, team: &Team, root: usize, blocks: Blocks, output: Span) {
        let node = team.node(root);
        let row = self.row(node.members, &|distance| blocks(team.after(distance)));
        match node.parent {
            Some(parent) => self.receive(team, parent, row.whole),
            None => self.rotate(team, blocks, &row),
        }
        self.wait();
        for child in node.children() {
            self.send(team, team.after(child.start), row.several(child));
        }
        // In place, the root's output lies in its input, which may be read-only. That copy is skipped.
        self.copy(
            node.parent.map_or_else(|| blocks(root), |_| row.one(0)),
            output,
        );
        self.wait();
    }

    /// Copies the blocks to a row that starts with this member's.
    fn rotate(&mut self, team: &Team, blocks: Blocks, row: &Row) {
        (0..team.size).for_each(|it| self.copy(blocks(team.after(it)), row.one(it)));
    }

    fn unrotate(&mut self, team: &Team, row: &Row, blocks: Blocks) {
        (0..team.size).for_each(|it| self.copy(row.one(it), blocks(team.after(it))));
    }

    pub(super) fn bruck_allgather(&mut self, team: &Team, input: Span, blocks: Blocks) {
        let row = self.row(team.size, &|distance| blocks(team.after(distance)));
        self.copy(input, row.one(0));
        for distance in team.distances() {
            let count = distance.min(team.size - distance);
            self.send(team, team.before(distance), row.several(0..count));
            let theirs = row.several(distance..distance + count);
            self.receive(team, team.after(distance), theirs);
            self.wait();
        }
        self.unrotate(team, &row, blocks);
    }

    pub(super) fn gather_and_broadcast(&mut self, team: &Team, input: Span, blocks: Blocks) {
        let row = self.row(team.size, blocks);
        self.gather(team, 0, input, &|it| row.one(it));
        self.broadcast(team, 0, row.whole);
        (0..team.size).for_each(|it| self.copy(row.one(it), blocks(it)));
    }

    pub(super) fn ring_allgather(&mut self, team: &Team, input: Span, blocks: Blocks) {
        self.copy(input, blocks(team.me));
        for distance in 1..team.size {
            self.send(team, team.after(1), blocks(team.before(distance - 1)));
            self.receive(team, team.before(1), blocks(team.before(distance)));
            self.wait();
        }
    }

    /// A block travels by each power of two in its distance.
    pub(super) fn bruck_all_to_all(&mut self, team: &Team, inputs: Blocks, outputs: Blocks) {
        let len = inputs(0).len;
        let [out, back] = [(); 2].map(|()| self.scratch(team.size / 2 * len));
        self.copy(inputs(team.me), outputs(team.me));
        // Between its hops, a block lies where the one that comes from as far will end.
        let place = |distance| outputs(team.before(distance));
        for bit in team.distances() {
            let moving = || (bit..team.size).filter(|it| it & bit != 0).enumerate();
            for (nth, distance) in moving() {
                let from = match distance % bit {
                    0 => inputs(team.after(distance)),
                    _ => place(distance),
                };
                self.copy(from, out.part(nth * len, len));
            }
            let bytes = moving().count() * len;
            self.send(team, team.after(bit), out.part(0, bytes));
            self.receive(team, team.before(bit), back.part(0, bytes));
            self.wait();
            for (nth, distance) in moving() {
                self.copy(back.part(nth * len, len), place(distance));
            }
        }
    }

    pub(super) fn direct_reduce_scatter(&mut self, team: &Team, blocks: Blocks, output: Span) {
        let (row, own) = (self.row(team.size, &|_| output), blocks(team.me));
        let theirs = &|it| if it == team.me { own } else { row.one(it) };
        self.direct_exchange(team, blocks, theirs);
        self.combine_all(team, theirs, &row, output);
    }

    pub(super) fn direct_reduce(&mut self, team: &Team, root: usize, input: Span, output: Span) {
        if team.me != root {
            return self.direct_gather(team, root, input, &|_| input);
        }
        let row = self.row(team.size, &|_| input);
        let theirs = &|it| if it == root { input } else { row.one(it) };
        self.direct_gather(team, root, input, theirs);
        self.combine_all(team, theirs, &row, output);
    }

    /// Reduces all members' vectors here. The partial sums go in `row`.
    fn combine_all(&mut self, team: &Team, theirs: Blocks, row: &Row, output: Span) {
        let pairs = Pairs::new(team.size);
        let mut sums = Vec::from_iter((0..pairs.leaves()).map(|it| theirs(pairs.members(it).0)));
        let place = |leaf| row.one(pairs.members(leaf).0);
        for (leaf, sum) in sums.iter_mut().enumerate() {
            if let (_, Some(second)) = pairs.members(leaf) {
                self.combine([*sum, theirs(second)], place(leaf));
                *sum = place(leaf);
            }
        }
        for bit in pairs.distances() {
            let is_last = 2 * bit == pairs.leaves();
            for leaf in (0..pairs.leaves()).step_by(2 * bit) {
                let to = if is_last { output } else { place(leaf) };
                self.combine([sums[leaf], sums[leaf + bit]], to);
                sums[leaf] = to;
            }
        }
    }

    /// With a root, only that one has the whole, and scatters it.
    pub(super) fn reduce_and_cut(
        &mut self,
        team: &Team,
        root: Option<usize>,
        blocks: Blocks,
        output: Span,
    ) {
        let row = self.row(team.size, blocks);
        (0..team.size).for_each(|it| self.copy(blocks(it), row.one(it)));
        self.reduce(team, root, row.whole, row.whole);
        match root {
            Some(root) => self.scatter(team, root, &|it| row.one(it), output),
            None => self.copy(row.one(team.me), output),
        }
    }
}
