//! The one order in which vectors are combined.
//!
//! It is a balanced binary tree over neighbours, with the lower on the left. Its leaves are as many as
//! the largest power of two that the members reach. To make up the rest, the first leaves are pairs.

#[derive(Clone, Copy, Debug)]
pub struct Pairs {
    leaves: usize,
    pairs: usize,
}

impl Pairs {
    #[inline]
    pub fn new(members: usize) -> Pairs {
        let leaves = 1 << members.ilog2();
        Pairs {
            leaves,
            pairs: members - leaves,
        }
    }

    #[inline]
    pub fn leaves(self) -> usize {
        self.leaves
    }

    /// A leaf's member, and the second if it is a pair.
    #[inline]
    pub fn members(self, leaf: usize) -> (usize, Option<usize>) {
        match leaf < self.pairs {
            true => (2 * leaf, Some(2 * leaf + 1)),
            false => (leaf + self.pairs, None),
        }
    }

    pub fn leaf(self, member: usize) -> usize {
        member - self.pairs.min(member.div_ceil(2))
    }

    /// The member that acts for a leaf. The root always does.
    pub fn agent(self, leaf: usize, root: Option<usize>) -> usize {
        (root.filter(|&root| self.leaf(root) == leaf)).unwrap_or(self.members(leaf).0)
    }

    pub fn partner(self, member: usize) -> Option<usize> {
        (member < 2 * self.pairs).then_some(member ^ 1)
    }

    /// The distance between the leaves that meet at each level, from the bottom up.
    pub fn distances(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.leaves.ilog2()).map(|level| 1 << level)
    }
}
