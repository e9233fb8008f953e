//! A gather, a scatter or an all-to-all on a board, where only a block's two ends know its length.
//!
//! A post has a label for each block, and then those blocks that fit. A label says where its block
//! lies, or that it comes as a message, which a long one does in a single copy.
//!
//! In an all-to-all every core is busy, and two copies through the cache then beat the kernel's one. So
//! a seat whose long blocks are much alike *offers* them for further rounds, which follow if all do.

use super::blocks::WINDOW;
use super::shared::PIPELINED;
use super::{Blocks, BoardStep, Plan, Planner, Span, Step, Team};
use crate::CollectiveKind::{self, *};

/// The bytes of a label.
pub const LABEL: usize = 8;
/// With a root, a seat may run ahead of the others. Rounds are narrow enough to let it do so by this many.
const AHEAD: usize = 64;
/// All seats go through the rounds of the longest block, which may be so many times the shortest.
const MOST_UNEVEN: usize = 4;
/// With more seats, a round has too little room for each block.
const MOST_OFFERING: usize = 32;
/// What a label can say.
pub const LONGEST_OFFER: usize = (1 << 31) - 1;

/// A seat's label for a block that waits for further rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub len: usize,
    /// The length of the longest block that the seat has for any other.
    pub longest: usize,
}

impl Plan {
    /// All seats have made their offers, so slices of those follow in place of this plan's other steps.
    pub fn agree(&mut self, own_longest: usize) {
        let longest = self.offers.iter().map(|it| it.longest);
        (self.agreed, self.next) = (longest.chain([own_longest]).max(), Some(0));
    }
}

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
        let mut places = Vec::from_iter(targets.map(|distance| {
            let from = inputs(team.after(distance));
            let fits = from.len <= PIPELINED && end + from.len <= width;
            let at = fits.then_some(end);
            end += at.map_or(0, |_| from.len);
            (distance, from, at)
        }));
        let posts = !places.is_empty();
        self.on_board(BoardStep::Round { width, posts });
        let longest = places.iter().map(|it| it.1.len).max().unwrap_or(0);
        let offers = kind == AllToAll
            && team.size <= MOST_OFFERING
            && places.iter().any(|it| it.2.is_none())
            && longest <= LONGEST_OFFER
            && places.iter().all(|it| it.1.len * MOST_UNEVEN >= longest);
        if offers {
            places.iter_mut().for_each(|it| it.2 = None);
            self.offer(team, longest, inputs, outputs);
        } else if posts {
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
            if distances.end == team.size && !offers && has_block(team.me, team.me) {
                self.copy(inputs(team.me), outputs(team.me));
            }
            self.wait();
        }
    }

    /// Posts this seat's offers, and reads the others'.
    fn offer(&mut self, team: &Team, longest: usize, inputs: Blocks, outputs: Blocks) {
        let others = team.size - 1;
        self.plan.offers.resize(others, Offer::default());
        let len = others * LABEL;
        self.on_board(BoardStep::Open { len });
        for nth in 0..others {
            let len = inputs(team.after(nth + 1)).len;
            let offer = Offer { len, longest };
            self.on_board(BoardStep::Offer { nth, offer });
        }
        self.on_board(BoardStep::Publish);
        self.copy(inputs(team.me), outputs(team.me));
        for (nth, seat) in (0..others).map(|it| (it, team.before(it + 1))) {
            let room = outputs(seat).len;
            self.on_board(BoardStep::Tally { seat, nth, room });
        }
        self.push(Step::Agree { longest });
    }

    /// A slice of the blocks that all seats have offered: `len` bytes of each, from `start` on.
    pub(super) fn shared_offered(
        &mut self,
        team: &Team,
        (start, len): (usize, usize),
        inputs: Blocks,
        outputs: Blocks,
    ) {
        let offers = std::mem::take(&mut self.plan.offers);
        let filled = |seat| match (team.me + team.size - seat) % team.size {
            0 => Span::NONE,
            distance => outputs(seat).part(0, offers[distance - 1].len.saturating_sub(start)),
        };
        self.shared_all_to_all(team, len, inputs, &filled);
        self.plan.offers = offers;
    }
}
