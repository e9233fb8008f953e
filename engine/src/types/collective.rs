//! The words for collectives: their kinds, their arithmetic, their algorithms and their errors.

use super::named;
use crate::{Cause, Element, Error};

/// Which ranks give bytes to which.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CollectiveKind {
    /// No rank leaves before all have entered.
    Barrier,
    /// Every rank gets the root's vector.
    Broadcast,
    /// The root gets the reduction of all vectors.
    Reduce,
    /// Every rank gets that.
    Allreduce,
    /// The root gets a block from every rank.
    Gather,
    /// Every rank gets a block from the root.
    Scatter,
    /// Every rank gets every rank's block.
    Allgather,
    /// Every rank gets one block of the reduction of all vectors.
    ReduceScatter,
    /// Every rank has a block for every rank.
    AllToAll,
}

impl CollectiveKind {
    pub(crate) fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// Whether some rank has a block for each rank, rather than one vector.
    pub(crate) fn has_blocks(self) -> bool {
        !matches!(
            self,
            Self::Barrier | Self::Broadcast | Self::Reduce | Self::Allreduce
        )
    }
}

/// How a collective combines two elements. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The smaller.
    Min,
    /// The larger.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// One if both integers are nonzero, else zero.
    LogicalAnd,
    /// One if either integer is nonzero, else zero.
    LogicalOr,
    /// One if exactly one integer is nonzero, else zero.
    LogicalXor,
}

/// A number that collectives carry.
///
/// # Safety
/// The type must have the layout of its element, so that any bytes are a valid value.
pub unsafe trait Scalar: Copy + Send + Sync + 'static {
    /// What reductions take it for.
    const ELEMENT: Element;
}

macro_rules! scalars {
    ($($type:ty: $element:ident),*) => {$(
        // SAFETY: the element stands for this very type.
        unsafe impl Scalar for $type {
            const ELEMENT: Element = Element::$element;
        }
    )*};
}

scalars!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, f32: F32, f64: F64);

named! {
    /// A way to carry out a collective. One table chooses by its kind, its size and its ranks.
    Algorithm {
        /// Ranks of one host write to shared memory, and each reads what it needs.
        Shared = "shared",
        /// The same, but each reduces one part of the vector for all.
        SharedSplit = "shared-split",
        /// One step within each host, and one between a rank of each.
        TwoLevel = "two-level",
        /// A reduction to one rank, and then a broadcast.
        ReduceBroadcast = "reduce-broadcast",
        /// A gather to one rank, and then a broadcast.
        GatherBroadcast = "gather-broadcast",
        /// An allreduce, of which each rank keeps its block.
        AllreduceCut = "allreduce-cut",
        /// A reduce to one rank, which scatters the blocks.
        ReduceCut = "reduce-cut",
        /// A binomial tree.
        Tree = "tree",
        /// Recursive doubling: whole vectors are exchanged at twice the distance each round.
        Doubling = "doubling",
        /// Rabenseifner's: the vector is halved each round, and then put together again.
        Halving = "halving",
        /// Each round goes twice as far round a ring. For a barrier it is called dissemination.
        Bruck = "bruck",
        /// Each block passes from neighbour to neighbour.
        Ring = "ring",
        /// Each block or vector goes straight to the rank that needs it.
        Direct = "direct",
    }
}

/// How many collectives have used each [`Algorithm`]. One that is made of others counts for them too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AlgorithmCounts([u64; Algorithm::ALL.len()]);

impl AlgorithmCounts {
    /// One algorithm's count.
    pub fn of(&self, algorithm: Algorithm) -> u64 {
        self.0[algorithm as usize]
    }

    /// Those that have been used, with their counts.
    pub fn used(&self) -> impl Iterator<Item = (Algorithm, u64)> {
        let all = Algorithm::ALL.iter().map(|&it| (it, self.of(it)));
        all.filter(|it| it.1 > 0)
    }

    /// Counts each algorithm whose bit is set.
    #[inline]
    pub(crate) fn add(&mut self, mut bits: u16) {
        while let Some(count) = self.0.get_mut(bits.trailing_zeros() as usize) {
            *count += 1;
            bits &= bits - 1;
        }
    }
}

/// Why a collective did not succeed. Its output then holds nothing of use.
///
/// After any error but [`Stale`](CollectiveError::Stale), every later collective of the group fails
/// the same way. To go on, make a new group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectiveError {
    /// A rank is dead or cannot be reached.
    #[error("rank {rank} is down: {cause}")]
    #[non_exhaustive]
    Down {
        /// Its rank in the group.
        rank: usize,
        /// The evidence, which may be another rank's.
        cause: Cause,
    },
    /// A rank closed its endpoint before it had done its part.
    #[error("rank {rank} has closed its endpoint: every rank must take part in each collective")]
    #[non_exhaustive]
    Left {
        /// Its rank in the group.
        rank: usize,
    },
    /// Another rank cancelled the collective, met its deadline, or had an error of its own.
    #[error("rank {rank} gave up a collective: its own error says why; make a new group to go on")]
    #[non_exhaustive]
    Abandoned {
        /// Its rank in the group.
        rank: usize,
    },
    /// Two ranks asked for different things.
    #[error(
        "rank {rank} is in another collective: all ranks must make the same calls in the same \
         order, with the same lengths, root and reduction"
    )]
    #[non_exhaustive]
    Mismatch {
        /// The rank that differs from the one that noticed.
        rank: usize,
    },
    /// A message could not be sent or received.
    #[error("a message to or from rank {rank} failed: {error}")]
    #[non_exhaustive]
    Message {
        /// Its rank in the group.
        rank: usize,
        /// How the message failed.
        error: Error,
    },
    /// This rank cancelled the collective, or an earlier one of the group.
    #[error("a collective of this group was cancelled: make a new group to go on")]
    Cancelled,
    /// Its deadline passed here, or that of an earlier one of the group.
    #[error("the deadline of a collective of this group passed: make a new group to go on")]
    TimedOut,
    /// The arguments do not fit together, or do not fit the group.
    #[error("{0}")]
    Arguments(&'static str),
    /// This endpoint is closing.
    #[error("the endpoint is closed")]
    Closed,
    /// The group is another endpoint's, or has been freed.
    #[error(
        "the group names nothing here: use it on the endpoint that made it, before it is freed"
    )]
    Stale,
}

impl CollectiveError {
    pub(crate) fn of_message(rank: usize, error: Error) -> CollectiveError {
        match error {
            Error::PeerDown(cause) => CollectiveError::Down { rank, cause },
            Error::PeerClosed => CollectiveError::Left { rank },
            Error::Truncated => CollectiveError::Mismatch { rank },
            Error::Closed => CollectiveError::Closed,
            error => CollectiveError::Message { rank, error },
        }
    }
}
