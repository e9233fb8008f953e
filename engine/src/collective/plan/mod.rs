//! The algorithms, as plans: the steps of one rank in one collective. Making a plan does no I/O.
//!
//! Every algorithm combines the ranks' vectors in the order of one tree, which `pairs.rs` defines. So
//! a floating-point result does not depend on which of them runs.

#![forbid(unsafe_code)]

mod blocks;
mod hosts;
mod pairs;
mod shape;
mod shared;
#[cfg(test)]
mod simulation;
mod table;
mod team;
#[cfg(test)]
mod tests;
mod two_level;
mod varied;
mod vectors;

pub use hosts::Hosts;
pub use pairs::Pairs;
pub use shape::{List, Lists, Shape};
use table::Facts;
pub use table::MOST_EXCHANGING;
pub use team::Site;
use team::Team;
pub use varied::{LABEL, LONGEST_OFFER, Offer};

use crate::Algorithm::{self, *};
use crate::CollectiveKind::{self, *};

/// The memories that steps work on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Area {
    /// It is only read. It may be the same memory as the output, or as this rank's block of that.
    Input,
    Output,
    Scratch,
}

/// A range of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub area: Area,
    pub at: usize,
    pub len: usize,
}

impl Span {
    const NONE: Span = Span::new(Area::Scratch, 0, 0);

    const fn new(area: Area, at: usize, len: usize) -> Span {
        Span { area, at, len }
    }

    /// As much as it has of `len` bytes from `at` on.
    fn part(self, at: usize, len: usize) -> Span {
        let at = at.min(self.len);
        Span::new(self.area, self.at + at, len.min(self.len - at))
    }
}

/// Messages name ranks of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send {
        to: usize,
        from: Span,
    },
    Receive {
        from: usize,
        to: Span,
    },
    /// Waits for every send and receive before it.
    Wait,
    Copy {
        from: Span,
        to: Span,
    },
    Combine {
        left: Span,
        right: Span,
        to: Span,
    },
    /// Copies a matrix of blocks that are `block` bytes long, and makes its columns rows.
    Transpose {
        from: Span,
        to: Span,
        rows: u32,
        block: u32,
    },
    /// Ends the plan with [`Plan::agree`].
    Agree {
        longest: usize,
    },
    Board(BoardStep),
}

/// These name seats, which count the ranks of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoardStep {
    /// Ends the board's round, and begins one in which no seat posts more than `width` bytes.
    Round {
        width: usize,
        posts: bool,
    },
    /// Writes part of this seat's post.
    Put {
        from: Span,
        at: usize,
    },
    Publish,
    /// Waits for a seat's post, and copies part of it.
    Take {
        seat: usize,
        at: usize,
        to: Span,
    },
    /// Waits for all other posts, and reduces a part of each with `own`.
    Fold {
        at: usize,
        own: Span,
        to: Span,
    },
    /// Begins a post of varied blocks, which has `len` bytes with their labels.
    Open {
        len: usize,
    },
    /// Writes a block's label, and the block if it has a place in the post.
    Label {
        nth: usize,
        from: Span,
        at: Option<usize>,
    },
    /// Waits for a seat's post. If the block is in it, this copies that and skips the next step, which
    /// would receive it.
    Pick {
        seat: usize,
        nth: usize,
        to: Span,
    },
    /// Writes the label of a block that waits for further rounds.
    Offer {
        nth: usize,
        offer: Offer,
    },
    /// Waits for a seat's post, and notes its offer. With none, this skips the other tallies and their
    /// [`Step::Agree`].
    Tally {
        seat: usize,
        nth: usize,
        room: usize,
    },
}

/// The steps for one slice of a collective. A long one is cut into slices, which bounds the steps and
/// the scratch memory, keeps that in the cache, and pipelines the levels of a tree.
#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub scratch: usize,
    /// A bit for each algorithm that it uses.
    pub algorithms: u16,
    /// Where the next slice starts in each vector or block, unless this is the last.
    pub next: Option<usize>,
    /// What each other seat has offered, in the order of the tallies.
    pub offers: Vec<Offer>,
    /// The longest of all seats' varied blocks, once they have agreed to pass those in rounds.
    pub agreed: Option<usize>,
}

/// Where each member's block lies.
type Blocks<'a> = &'a dyn Fn(usize) -> Span;

impl Plan {
    /// Becomes the plan for the slice that starts at `start`.
    pub fn make(&mut self, shape: &Shape, site: &Site, start: usize) {
        let (team, len) = (site.team(), self.agreed.unwrap_or(shape.longest()));
        let row = table::choose(match shape.is_private() && self.agreed.is_none() {
            true => Facts::private(shape.kind, &team),
            false => Facts::new(shape.kind, &team, len),
        });
        self.make_with(
            row.algorithm,
            row.slice(shape.kind, team.size),
            shape,
            site,
            start,
        )
    }

    fn make_with(
        &mut self,
        how: Algorithm,
        slice: usize,
        shape: &Shape,
        site: &Site,
        start: usize,
    ) {
        self.steps.clear();
        (self.scratch, self.algorithms) = (0, 0);
        let (agreed, longest) = (self.agreed, self.agreed.unwrap_or(shape.longest()));
        self.next = start.checked_add(slice).filter(|&it| it < longest);
        let (team, root) = (&site.team(), shape.root);
        let block = |area, member| shape.block(area, member).part(start, slice);
        let own = |area| shape.own(area, team.me).part(start, slice);
        let (inputs, outputs) = (&|it| block(Area::Input, it), &|it| block(Area::Output, it));
        let (input, output) = (own(Area::Input), own(Area::Output));
        let it = &mut Planner {
            plan: self,
            site,
            chosen: Some(how),
        };
        match shape.kind {
            _ if agreed.is_some() => {
                it.shared_offered(team, (start, slice.min(longest - start)), inputs, outputs)
            }
            kind if how == Shared && shape.is_private() => {
                it.choose(kind, team, || 0);
                let inputs = &|it| if kind == Gather { input } else { inputs(it) };
                let outputs = &|it| if kind == Scatter { output } else { outputs(it) };
                it.shared_varied(team, (kind, root), inputs, outputs);
            }
            Barrier => it.barrier(team),
            Broadcast => it.broadcast(team, root, output),
            Reduce => it.reduce(team, Some(root), input, output),
            Allreduce => it.reduce(team, None, input, output),
            Gather => it.gather(team, root, input, outputs),
            Scatter => it.scatter(team, root, inputs, output),
            Allgather => it.allgather(team, input, outputs),
            ReduceScatter => it.reduce_scatter(team, inputs, output),
            AllToAll => it.all_to_all(team, inputs, outputs),
        }
    }
}

struct Planner<'a> {
    plan: &'a mut Plan,
    site: &'a Site<'a>,
    /// The algorithm for the whole. Those for its parts are chosen as they come.
    chosen: Option<Algorithm>,
}

/// Single steps. A message of no bytes is left out at both ends.
impl Planner<'_> {
    fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    fn on_board(&mut self, step: BoardStep) {
        self.push(Step::Board(step));
    }

    fn scratch(&mut self, len: usize) -> Span {
        let span = Span::new(Area::Scratch, self.plan.scratch, len);
        self.plan.scratch += len.next_multiple_of(64);
        span
    }

    fn send(&mut self, team: &Team, to: usize, from: Span) {
        if from.len > 0 {
            let to = team.rank(to);
            self.push(Step::Send { to, from });
        }
    }

    fn receive(&mut self, team: &Team, from: usize, to: Span) {
        if to.len > 0 {
            let from = team.rank(from);
            self.push(Step::Receive { from, to });
        }
    }

    fn wait(&mut self) {
        self.push(Step::Wait);
    }

    fn copy(&mut self, from: Span, to: Span) {
        // The root of a gather or a scatter of varied blocks may have more room than it needs.
        let len = from.len.min(to.len);
        if len > 0 && from != to {
            let (from, to) = (from.part(0, len), to.part(0, len));
            self.push(Step::Copy { from, to });
        }
    }

    fn combine(&mut self, [left, right]: [Span; 2], to: Span) {
        if to.len > 0 {
            self.push(Step::Combine { left, right, to });
        }
    }
}

/// Each kind of collective, on any team. `blocks` must be known wherever the algorithm needs them.
impl Planner<'_> {
    fn choose(&mut self, kind: CollectiveKind, team: &Team, len: impl Fn() -> usize) -> Algorithm {
        let by_table = || table::choose(Facts::new(kind, team, len())).algorithm;
        let algorithm = self.chosen.take().unwrap_or_else(by_table);
        if team.size > 1 {
            self.plan.algorithms |= 1 << algorithm as u16;
        }
        algorithm
    }

    fn barrier(&mut self, team: &Team) {
        match self.choose(Barrier, team, || 0) {
            Shared => self.shared_barrier(team),
            Bruck => self.dissemination(team),
            other => {
                let byte = self.scratch(1);
                self.chosen = Some(other);
                self.reduce(team, None, byte, byte);
            }
        }
    }

    fn broadcast(&mut self, team: &Team, root: usize, vector: Span) {
        match self.choose(Broadcast, team, || vector.len) {
            Shared => self.shared_broadcast(team, root, vector),
            TwoLevel => self.two_level_broadcast(root, vector),
            Halving => self.halving_broadcast(team, root, vector),
            Direct => self.direct_scatter(team, root, &|_| vector, vector),
            _ => self.tree_broadcast(team, root, vector),
        }
    }

    /// With no root, it is an allreduce.
    fn reduce(&mut self, team: &Team, root: Option<usize>, input: Span, output: Span) {
        let kind = root.map_or(Allreduce, |_| Reduce);
        match self.choose(kind, team, || input.len) {
            _ if team.size == 1 => self.copy(input, output),
            Shared => self.shared_reduce(team, root, input, output),
            SharedSplit => self.split_reduce(team, root, input, output),
            TwoLevel => self.two_level_reduce(root, input, output),
            ReduceBroadcast => {
                self.reduce(team, Some(0), input, output);
                self.broadcast(team, 0, output);
            }
            Halving => self.halving_reduce(team, root, input, output),
            Direct => self.direct_reduce(team, root.unwrap_or(0), input, output),
            _ => self.whole_reduce(team, root, input, output),
        }
    }

    fn gather(&mut self, team: &Team, root: usize, input: Span, blocks: Blocks) {
        match self.choose(Gather, team, || team.longest(blocks)) {
            Shared => self.shared_gather(team, Some(root), input, blocks),
            TwoLevel => self.two_level_gather(Some(root), input, blocks),
            Tree => self.tree_gather(team, root, input, blocks),
            _ => self.direct_gather(team, root, input, blocks),
        }
    }

    fn scatter(&mut self, team: &Team, root: usize, blocks: Blocks, output: Span) {
        match self.choose(Scatter, team, || team.longest(blocks)) {
            Shared => self.shared_scatter(team, root, blocks, output),
            TwoLevel => self.two_level_scatter(root, blocks, output),
            Tree => self.tree_scatter(team, root, blocks, output),
            _ => self.direct_scatter(team, root, blocks, output),
        }
    }

    fn allgather(&mut self, team: &Team, input: Span, blocks: Blocks) {
        match self.choose(Allgather, team, || team.longest(blocks)) {
            Shared => self.shared_gather(team, None, input, blocks),
            TwoLevel => self.two_level_gather(None, input, blocks),
            Bruck => self.bruck_allgather(team, input, blocks),
            GatherBroadcast => self.gather_and_broadcast(team, input, blocks),
            Ring => self.ring_allgather(team, input, blocks),
            _ => self.direct_exchange(team, &|_| input, blocks),
        }
    }

    fn reduce_scatter(&mut self, team: &Team, blocks: Blocks, output: Span) {
        match self.choose(ReduceScatter, team, || team.longest(blocks)) {
            _ if team.size == 1 => self.copy(blocks(0), output),
            Shared => self.shared_reduce_scatter(team, blocks, output),
            AllreduceCut => self.reduce_and_cut(team, None, blocks, output),
            ReduceCut => self.reduce_and_cut(team, Some(0), blocks, output),
            _ => self.direct_reduce_scatter(team, blocks, output),
        }
    }

    fn all_to_all(&mut self, team: &Team, inputs: Blocks, outputs: Blocks) {
        match self.choose(AllToAll, team, || inputs(0).len) {
            Shared => self.shared_all_to_all(team, inputs(0).len, inputs, outputs),
            TwoLevel => self.two_level_all_to_all(inputs, outputs),
            Bruck => self.bruck_all_to_all(team, inputs, outputs),
            _ => self.direct_exchange(team, inputs, outputs),
        }
    }
}
