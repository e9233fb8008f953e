//! Telling a group's ranks that a collective has failed, so that none waits for this one in vain.
//!
//! A notice is an empty message. Its side data has the low half of the collective's number, a code for
//! the error, and the rank that the error names. No receive is posted for it: a rank looks for one
//! only while it waits.

use super::link::{Link, Members};
use crate::operation::flag;
use crate::protocol::NOTICE;
use crate::{Cause, CollectiveError, Error, Memory, Operation, Peer, Tag};

/// A notice has room for ranks below this.
pub const MOST_RANKS: usize = 1 << 24;

const ABANDONED: u64 = 0;
const LEFT: u64 = 1;
const MISMATCH: u64 = 2;
/// A rank that is down has this code, plus the place of its cause. Others count as the first.
const DOWN: u64 = 3;
const CAUSES: [Cause; 4] = [
    Cause::Unreachable,
    Cause::Reset,
    Cause::Refused,
    Cause::Silent,
];

/// A group's collectives fail from this one on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub number: u64,
    pub error: CollectiveError,
}

impl Failure {
    pub fn to_word(self, own_rank: usize) -> u64 {
        let (code, rank) = match self.error {
            CollectiveError::Down { rank, cause } => {
                let place = CAUSES.iter().position(|&it| it == cause);
                (DOWN + place.unwrap_or(0) as u64, rank)
            }
            CollectiveError::Left { rank } => (LEFT, rank),
            CollectiveError::Mismatch { rank } => (MISMATCH, rank),
            CollectiveError::Abandoned { rank } => (ABANDONED, rank),
            _ => (ABANDONED, own_rank),
        };
        self.number << 32 | code << 24 | rank as u64
    }

    /// Whatever has ended here keeps its outcome, so none fails before `oldest`.
    pub fn from_word(word: u64, oldest: u64) -> Failure {
        let ahead = ((word >> 32) as u32).wrapping_sub(oldest as u32) as i32;
        let rank = word as usize % MOST_RANKS;
        let error = match word >> 24 & 0xff {
            LEFT => CollectiveError::Left { rank },
            MISMATCH => CollectiveError::Mismatch { rank },
            code => match CAUSES.get(code.wrapping_sub(DOWN) as usize) {
                Some(&cause) => CollectiveError::Down { rank, cause },
                None => CollectiveError::Abandoned { rank },
            },
        };
        let number = oldest + ahead.max(0) as u64;
        Failure { number, error }
    }

    /// Takes the group's notices, and gives the one for the earliest collective.
    pub fn heard(link: &mut Link, members: &Members, oldest: u64) -> Option<Failure> {
        let next = || {
            link.protocol
                .drop_collective_message(members.tag() | NOTICE)
        };
        let words = std::iter::from_fn(next).map(|it| it.data.unwrap_or(0));
        (words.map(|word| Failure::from_word(word, oldest))).min_by_key(|it| it.number)
    }
}

/// The notices that found no room. They outlast their groups.
#[derive(Default)]
pub struct Notices(Vec<(Peer, Tag, u64)>);

impl Notices {
    pub fn has_any(&self) -> bool {
        !self.0.is_empty()
    }

    /// The rank that meets a failure tells all. One that only hears of it tells those that it has
    /// links to, in case the first has died meanwhile.
    pub fn tell(&mut self, link: &mut Link, members: &Members, failure: Failure, is_hearsay: bool) {
        let gone = match failure.error {
            CollectiveError::Down { rank, .. } | CollectiveError::Left { rank } => Some(rank),
            _ => None,
        };
        let (tag, word) = (Tag(members.tag() | NOTICE), failure.to_word(members.rank()));
        for (rank, &peer) in members.peers().iter().enumerate() {
            let is_linked = link.protocol.link_number(peer).is_ok_and(|it| it.1);
            if rank != members.rank() && (is_linked || !is_hearsay && Some(rank) != gone) {
                self.0.push((peer, tag, word));
            }
        }
        self.send(link);
    }

    /// Returns whether any has left.
    pub fn send(&mut self, link: &mut Link) -> bool {
        let before = self.0.len();
        self.0.retain(|&(peer, tag, word)| {
            let send = Operation::send(peer, tag, Memory::empty()).data(word);
            let sent = link.submit(send.flagged(flag::HIDDEN));
            // A peer that is too full for a notice would wait for ever, unless it sees its link end.
            if sent == Err(Error::PeerFull) {
                link.protocol.reset(link.wire, peer);
            }
            sent == Err(Error::QueueFull)
        });
        let moved = self.0.len() < before;
        if moved {
            link.push();
        }
        moved
    }
}

#[test]
fn a_notice_names_its_collective_however_many_came_before() {
    let (rank, cause) = (MOST_RANKS - 1, Cause::Silent);
    let abandoned = CollectiveError::Abandoned { rank: 5 };
    let errors = [
        CollectiveError::Down { rank, cause },
        CollectiveError::Left { rank },
        CollectiveError::Mismatch { rank },
        abandoned,
    ];
    let told = errors.map(|it| (it, it)).into_iter();
    for (error, heard) in told.chain([(CollectiveError::TimedOut, abandoned)]) {
        for (number, oldest) in [(0, 0), (7, 9), ((1 << 32) + 2, (1 << 32) - 3)] {
            let failure = Failure::from_word(Failure { number, error }.to_word(5), oldest);
            assert_eq!((failure.number, failure.error), (number.max(oldest), heard));
        }
    }
}
