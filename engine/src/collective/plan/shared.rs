//! Collectives on a host's board, where each seat posts once in a round and reads any other's post.

use super::{Blocks, BoardStep, Planner, Span, Team};

/// With a CPU for each rank, rounds this short let one rank write while another reads. Without, each
/// round costs a switch between ranks, and so is as wide as it can be.
pub(super) const PIPELINED: usize = 32 << 10;

/// The start and the length of each piece of `len` bytes.
fn pieces(len: usize, piece: usize) -> impl Iterator<Item = (usize, usize)> {
    ((0..len).step_by(piece)).map(move |at| (at, piece.min(len - at)))
}

impl Planner<'_> {
    /// How long each part may be, of a post that has so many.
    fn piece(&self, team: &Team, parts: usize) -> usize {
        let widest = self.site.widest.expect("the table has seen a board");
        let piece = widest / parts.max(1) / 64 * 64;
        piece.min(if team.is_crowded { widest } else { PIPELINED })
    }

    /// Begins a round, and posts each of `parts` at its multiple of `stride`, if this seat posts.
    fn round(&mut self, posts: bool, count: usize, stride: usize, parts: Blocks) {
        let width = count * stride;
        self.on_board(BoardStep::Round { width, posts });
        if posts {
            for (nth, from) in (0..count).map(|it| (it, parts(it))) {
                if from.len > 0 {
                    let at = nth * stride;
                    self.on_board(BoardStep::Put { from, at });
                }
            }
            self.on_board(BoardStep::Publish);
        }
    }

    fn take(&mut self, seat: usize, at: usize, to: Span) {
        self.on_board(BoardStep::Take { seat, at, to });
    }

    pub(super) fn shared_barrier(&mut self, team: &Team) {
        self.round(true, 0, 0, &|_| Span::NONE);
        (1..team.size).for_each(|it| self.take(team.after(it), 0, Span::NONE));
    }

    pub(super) fn shared_broadcast(&mut self, team: &Team, root: usize, vector: Span) {
        for (at, len) in pieces(vector.len, self.piece(team, 1)) {
            self.round(team.me == root, 1, len, &|_| vector.part(at, len));
            if team.me != root {
                self.take(root, 0, vector.part(at, len));
            }
        }
    }

    pub(super) fn shared_reduce(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        output: Span,
    ) {
        for (at, len) in pieces(input.len, self.piece(team, 1)) {
            let (own, to) = (input.part(at, len), output.part(at, len));
            self.round(root != Some(team.me), 1, len, &|_| own);
            if root.is_none_or(|root| root == team.me) {
                self.on_board(BoardStep::Fold { at: 0, own, to });
            }
        }
    }

    pub(super) fn split_reduce(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        output: Span,
    ) {
        let longest = self.piece(team, team.size);
        let aside = (root.filter(|&root| root != team.me)).map(|_| self.scratch(longest));
        for (at, len) in pieces(input.len, longest * team.size) {
            let share = len.div_ceil(team.size).next_multiple_of(64);
            let part = |vector: Span, seat| vector.part(at, len).part(seat * share, share);
            let own = part(output, team.me);
            let sum = aside.map_or(own, |it| it.part(0, own.len));
            self.shared_reduce_scatter(team, &|seat| part(input, seat), sum);
            self.shared_gather(team, root, sum, &|seat| part(output, seat));
        }
    }

    /// With no root, it is an allgather.
    pub(super) fn shared_gather(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        blocks: Blocks,
    ) {
        for (at, len) in pieces(team.longest(blocks), self.piece(team, 1)) {
            self.round(root != Some(team.me), 1, len, &|_| input.part(at, len));
            if root.is_none_or(|root| root == team.me) {
                self.copy(input.part(at, len), blocks(team.me).part(at, len));
                for seat in (1..team.size).map(|it| team.after(it)) {
                    self.take(seat, 0, blocks(seat).part(at, len));
                }
            }
        }
    }

    pub(super) fn shared_scatter(
        &mut self,
        team: &Team,
        root: usize,
        blocks: Blocks,
        output: Span,
    ) {
        let others = team.size - 1;
        for (at, len) in pieces(team.longest(blocks), self.piece(team, others)) {
            let part = &|nth| blocks(team.after(nth + 1)).part(at, len);
            self.round(team.me == root, others, len, part);
            match (team.me + team.size - root) % team.size {
                0 => self.copy(blocks(root).part(at, len), output.part(at, len)),
                distance => self.take(root, (distance - 1) * len, output.part(at, len)),
            }
        }
    }

    /// All seats agree on the length of the `longest` block.
    pub(super) fn shared_all_to_all(
        &mut self,
        team: &Team,
        longest: usize,
        inputs: Blocks,
        outputs: Blocks,
    ) {
        let others = team.size - 1;
        for (at, len) in pieces(longest, self.piece(team, others)) {
            let part = &|nth| inputs(team.after(nth + 1)).part(at, len);
            self.round(true, others, len, part);
            let [from, to] = [inputs, outputs].map(|it| it(team.me).part(at, len));
            self.copy(from, to);
            for (nth, seat) in (0..others).map(|it| (it, team.before(it + 1))) {
                self.take(seat, nth * len, outputs(seat).part(at, len));
            }
        }
    }

    pub(super) fn shared_reduce_scatter(&mut self, team: &Team, blocks: Blocks, output: Span) {
        for (at, len) in pieces(team.longest(blocks), self.piece(team, team.size)) {
            self.round(true, team.size, len, &|seat| match seat == team.me {
                true => Span::NONE,
                false => blocks(seat).part(at, len),
            });
            let (own, to) = (blocks(team.me).part(at, len), output.part(at, len));
            let at = team.me * len;
            self.on_board(BoardStep::Fold { at, own, to });
        }
    }
}
