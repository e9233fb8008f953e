//! A gather, a scatter or an all-to-all on a board, where only a block's two ends know its length.
//!
//! It is one round. A post has a label for each block, and then those blocks that fit. A label says
//! where its block lies, or that it comes as a message, which a long one does in a single copy.

use super::blocks::WINDOW;
use super::shared::PIPELINED;
use super::{Blocks, BoardStep, Planner, Team};
use crate::CollectiveKind::{self, *};

/// The bytes of a label.
pub const LABEL: usize = 8;
/// With a root, a seat may run ahead of the others. Rounds are narrow enough to let it do so by this many.
const AHEAD: usize = 64;

impl Planner<'_> {
    /// Each of the two is asked only about the ranks that this one sends to, or receives from.
    pub(super) fn shared_varied(
        &mut self,
        team: &Team,
        (kind, root): (CollectiveKind, usize),
        inputs: Blocks,
        outputs: Blocks,
    ) {
        let has_block = |from, to| match kind {
            Gather => to == root,
            Scatter => from == root,
            _ => true,
        };
        let labels = if kind == Gather { 1 } else { team.size - 1 };
        let widest = self.site.widest.expect("the table has seen a board");
        let room = match kind {
            AllToAll => labels * PIPELINED,
            _ => 2 * widest / AHEAD,
        };
        let width = (labels * LABEL + room).next_multiple_of(64).min(widest);

        let targets = (1..team.size).filter(|&it| has_block(team.me, team.after(it)));
        let mut end = labels * LABEL;
        let places = Vec::from_iter(targets.map(|distance| {
            let from = inputs(team.after(distance));
            let fits = from.len <= PIPELINED && end + from.len <= width;
            let at = fits.then_some(end);
            end += at.map_or(0, |_| from.len);
            (distance, from, at)
        }));
        let posts = !places.is_empty();
        self.on_board(BoardStep::Round { width, posts });
        if posts {
            self.on_board(BoardStep::Open { len: end });
            for (nth, &(_, from, at)) in places.iter().enumerate() {
                self.on_board(BoardStep::Label { nth, from, at });
            }
            self.on_board(BoardStep::Publish);
        }

        let mut unposted = places.iter().filter(|it| it.2.is_none()).peekable();
        for first in (1..team.size).step_by(WINDOW) {
            let distances = first..team.size.min(first + WINDOW);
            while let Some(it) = unposted.next_if(|it| distances.contains(&it.0)) {
                self.send(team, team.after(it.0), it.1);
            }
            for distance in distances.clone() {
                let (seat, nth) = (team.before(distance), (distance - 1) % labels);
                let to = has_block(seat, team.me).then(|| outputs(seat));
                if let Some(to) = to.filter(|it| it.len > 0) {
                    self.on_board(BoardStep::Pick { seat, nth, to });
                    self.receive(team, seat, to);
                }
            }
            if distances.end == team.size && has_block(team.me, team.me) {
                self.copy(inputs(team.me), outputs(team.me));
            }
            self.wait();
        }
    }
}
