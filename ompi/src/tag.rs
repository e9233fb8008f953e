//! MPI's envelope in the engine's tag.
//!
//! | Bits | For a communicator with one index on all ranks | For a session's, whose indexes differ |
//! |---|---|---|
//! | 63 | 0 | 1 |
//! | 47 to 62 | the index | a digest of its extended id |
//! | 32 to 46 | the sender's rank, or all ones | the rest of that digest |
//! | 0 to 31 | MPI's tag, which is negative in Open MPI's own messages | the same |
//!
//! A sender's rank that is not in the tag travels as side data.

use spinwire::{Filter, Peer, Tag};

/// `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
pub const ANY: i32 = -1;

const HIGH_RANK: u64 = 0x7fff;
const RANK_BITS: u64 = HIGH_RANK << 32;
/// Not the sign, so that `MPI_ANY_TAG` misses Open MPI's own messages.
const USER_TAG_BITS: u64 = i32::MAX as u64;

/// One rank's view of a communicator: all that its messages there have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    stem: u64,
    rank_bits: u64,
    data: Option<u64>,
}

impl Context {
    pub fn of_index(index: u16, own_rank: u32) -> Context {
        let rank = u64::from(own_rank);
        Context {
            stem: u64::from(index) << 47 | rank.min(HIGH_RANK) << 32,
            rank_bits: RANK_BITS,
            data: (rank >= HIGH_RANK).then_some(rank),
        }
    }

    /// Launchers count `base` up or down, and `sub` is zero from Open MPI 5.0.7 on. So two that are
    /// in use together hardly ever share a digest, and [`Context::id`] shows if they do.
    pub fn of_extended_id([base, sub]: [u64; 2], own_rank: u32) -> Context {
        let digest = base.wrapping_add(sub.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33);
        Context {
            stem: 1 << 63 | digest << 32,
            rank_bits: 0,
            data: Some(own_rank.into()),
        }
    }

    pub fn is_of_a_session(&self) -> bool {
        self.rank_bits == 0
    }

    /// The same on all its ranks.
    pub fn id(&self) -> u64 {
        self.stem & !self.rank_bits
    }

    /// The tag and the side data of a message from this rank.
    #[inline(always)]
    pub fn envelope(&self, tag: i32) -> (Tag, Option<u64>) {
        (Tag(self.stem | u64::from(tag as u32)), self.data)
    }

    /// The peer alone tells the source, so the rank's bits never count.
    #[inline(always)]
    pub fn filter(&self, from: Option<Peer>, tag: i32) -> Filter {
        let (tag, wild) = match tag {
            ANY => (0, USER_TAG_BITS),
            tag => (tag, 0),
        };
        Filter {
            from,
            tag: self.envelope(tag).0,
            ignore: self.rank_bits | wild,
        }
    }

    /// Accepts every message on the communicator.
    pub fn everything(&self) -> Filter {
        Filter {
            ignore: self.rank_bits | u64::from(u32::MAX),
            ..self.filter(None, 0)
        }
    }
}

/// The [`Context::id`] of the communicator that a tag is on.
pub fn context_id(tag: u64) -> u64 {
    let rank_bits = if tag >> 63 == 0 { RANK_BITS } else { 0 };
    tag & !(rank_bits | u64::from(u32::MAX))
}

/// A message's source and tag.
#[inline(always)]
pub fn read(Tag(tag): Tag, data: Option<u64>) -> (i32, i32) {
    (data.unwrap_or((tag & RANK_BITS) >> 32) as i32, tag as i32)
}

#[test]
fn every_rank_and_tag_comes_back_on_its_own_communicator_alone() {
    let communicators = |rank: i32| {
        let indexed = [0, 1, u16::MAX].map(|it| Context::of_index(it, rank as u32));
        let ids = [[0, 0], [1, 0], [u32::MAX.into(), 0], [1, 1 << 24]];
        [
            &indexed[..],
            &ids.map(|it| Context::of_extended_id(it, rank as u32)),
        ]
        .concat()
    };
    for rank in [0, 1, 32_766, 32_767, 32_768, i32::MAX] {
        for tag in [0, 7, i32::MAX, -2, i32::MIN] {
            for (sender, sent_on) in communicators(rank).into_iter().zip(0..) {
                let (sent, data) = sender.envelope(tag);
                assert_eq!(read(sent, data), (rank, tag));
                assert_eq!(context_id(sent.0), sender.id());
                let accepts = |filter: Filter| (filter.tag.0 ^ sent.0) & !filter.ignore == 0;
                for (receiver, on) in communicators(5).into_iter().zip(0..) {
                    let same = on == sent_on;
                    assert_eq!(receiver.id() == sender.id(), same);
                    assert_eq!(accepts(receiver.filter(None, tag)), same);
                    assert_eq!(accepts(receiver.everything()), same);
                    assert_eq!(accepts(receiver.filter(None, ANY)), same && tag >= 0);
                    assert!(!accepts(receiver.filter(None, 8)));
                }
            }
        }
    }
}
