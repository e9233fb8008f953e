//! Barriers, broadcasts and reductions by messages.

use super::{Pairs, Planner, Span, Team};

/// A cut at a multiple of this divides no element.
const GRAIN: usize = 8;

/// One level of the halving of a vector.
struct Cut {
    /// The member with the other half.
    other: usize,
    is_lower: bool,
    /// The start and the length of this member's half, and of the other's.
    kept: (usize, usize),
    given: (usize, usize),
    /// The level's bit, and the bits in which this member's leaf differs from the root's.
    bit: usize,
    from_root: usize,
}

fn in_order(own: Span, theirs: Span, own_is_lower: bool) -> [Span; 2] {
    match own_is_lower {
        true => [own, theirs],
        false => [theirs, own],
    }
}

fn cut(vector: Span, (at, len): (usize, usize)) -> Span {
    vector.part(at, len)
}

impl Planner<'_> {
    pub(super) fn dissemination(&mut self, team: &Team) {
        let (out, back) = (self.scratch(1), self.scratch(1));
        for distance in team.distances() {
            self.send(team, team.after(distance), out);
            self.receive(team, team.before(distance), back);
            self.wait();
        }
    }

    pub(super) fn tree_broadcast(&mut self, team: &Team, root: usize, vector: Span) {
        let node = team.node(root);
        if let Some(parent) = node.parent {
            self.receive(team, parent, vector);
            self.wait();
        }
        for child in node.children() {
            self.send(team, team.after(child.start), vector);
        }
        self.wait();
    }

    /// Scatters the vector by halves, and then puts it together everywhere.
    pub(super) fn halving_broadcast(&mut self, team: &Team, root: usize, vector: Span) {
        let pairs = Pairs::new(team.size);
        if pairs.agent(pairs.leaf(team.me), Some(root)) == team.me {
            let cuts = Self::cuts(team, Some(root), vector.len);
            for it in cuts.iter().filter(|it| it.from_root < 2 * it.bit) {
                match it.from_root < it.bit {
                    true => self.send(team, it.other, cut(vector, it.given)),
                    false => self.receive(team, it.other, cut(vector, it.kept)),
                }
                self.wait();
            }
            // Whoever scattered a half still has it.
            for it in cuts.iter().rev() {
                if it.from_root ^ it.bit >= it.bit {
                    self.send(team, it.other, cut(vector, it.kept));
                }
                if it.from_root >= it.bit {
                    self.receive(team, it.other, cut(vector, it.given));
                }
                self.wait();
            }
        }
        self.share_in_pair(team, Some(root), vector);
    }

    /// Whole vectors go up a tree to the root, or with no root both ways at each level.
    pub(super) fn whole_reduce(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        output: Span,
    ) {
        let (pairs, theirs) = (Pairs::new(team.size), self.scratch(input.len));
        let (leaf, sum) = (pairs.leaf(team.me), self.sum_of(team, root, output));
        if let Some(mut own) = self.reduce_in_pair(team, root, input, theirs, sum) {
            for bit in pairs.distances() {
                let other = pairs.agent(leaf ^ bit, root);
                let leaves = root.map(|root| (leaf ^ pairs.leaf(root)) & bit != 0);
                if leaves != Some(false) {
                    self.send(team, other, own);
                }
                if leaves == Some(true) {
                    return self.wait();
                }
                self.receive(team, other, theirs);
                self.wait();
                self.combine(in_order(own, theirs, leaf & bit == 0), sum);
                own = sum;
            }
        }
        if root.is_none() {
            self.share_in_pair(team, None, output);
        }
    }

    pub(super) fn halving_reduce(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        output: Span,
    ) {
        let (theirs, sum) = (self.scratch(input.len), self.sum_of(team, root, output));
        if let Some(mut own) = self.reduce_in_pair(team, root, input, theirs, sum) {
            let cuts = Self::cuts(team, root, input.len);
            for it in &cuts {
                let theirs = theirs.part(0, it.kept.1);
                self.send(team, it.other, cut(own, it.given));
                self.receive(team, it.other, theirs);
                self.wait();
                let operands = in_order(cut(own, it.kept), theirs, it.is_lower);
                self.combine(operands, cut(sum, it.kept));
                own = sum;
            }
            for it in cuts.iter().rev() {
                let leaves = root.map(|_| it.from_root & it.bit != 0);
                if leaves != Some(false) {
                    self.send(team, it.other, cut(sum, it.kept));
                }
                if leaves == Some(true) {
                    return self.wait();
                }
                self.receive(team, it.other, cut(sum, it.given));
                self.wait();
            }
        }
        if root.is_none() {
            self.share_in_pair(team, None, output);
        }
    }

    /// Where a member keeps what it has combined so far. Only the root of a reduce has an output.
    pub(super) fn sum_of(&mut self, team: &Team, root: Option<usize>, output: Span) -> Span {
        match root.is_none_or(|root| root == team.me) {
            true => output,
            false => self.scratch(output.len),
        }
    }

    /// Returns where this member's leaf has its vector, unless its partner acts for the leaf.
    fn reduce_in_pair(
        &mut self,
        team: &Team,
        root: Option<usize>,
        input: Span,
        theirs: Span,
        sum: Span,
    ) -> Option<Span> {
        let pairs = Pairs::new(team.size);
        let Some(partner) = pairs.partner(team.me) else {
            return Some(input);
        };
        if pairs.agent(pairs.leaf(partner), root) == partner {
            self.send(team, partner, input);
            self.wait();
            return None;
        }
        self.receive(team, partner, theirs);
        self.wait();
        self.combine(in_order(input, theirs, team.me < partner), sum);
        Some(sum)
    }

    fn share_in_pair(&mut self, team: &Team, root: Option<usize>, vector: Span) {
        let pairs = Pairs::new(team.size);
        if let Some(partner) = pairs.partner(team.me) {
            match pairs.agent(pairs.leaf(partner), root) == partner {
                true => self.receive(team, partner, vector),
                false => self.send(team, partner, vector),
            }
            self.wait();
        }
    }

    fn cuts(team: &Team, root: Option<usize>, len: usize) -> Vec<Cut> {
        let (pairs, mut kept) = (Pairs::new(team.size), (0, len));
        let leaf = pairs.leaf(team.me);
        let halve = |bit: usize| {
            let (is_lower, half) = (leaf & bit == 0, kept.1 / GRAIN / 2 * GRAIN);
            let (lower, upper) = ((kept.0, half), (kept.0 + half, kept.1 - half));
            kept = if is_lower { lower } else { upper };
            Cut {
                other: pairs.agent(leaf ^ bit, root),
                is_lower,
                kept,
                given: if is_lower { upper } else { lower },
                bit,
                from_root: leaf ^ pairs.leaf(root.unwrap_or(0)),
            }
        };
        pairs.distances().map(halve).collect()
    }
}
