//! Collectives: operations in which all ranks of a group take part.
//!
//! | Part | Holds or does |
//! |---|---|
//! | `plan` | the algorithms, as lists of steps, and the table that chooses among them |
//! | `call`, `describe` | one collective's arguments and memory, and how a program states them |
//! | `areas`, `fold` | its memory, and reductions |
//! | `board`, `link`, `flights` | the memory that a host shares, and messages |
//! | `runner`, `short` | doing a plan's steps, and the shortest plans spelled out |
//! | `setup` | finding which ranks share a host, and giving those a board |
//! | `group`, `notice` | each group's queue of collectives, and telling its ranks of a failure |
//!
//! A group runs its collectives one at a time, in the order started, and groups run side by side.
//! Since messages between two ranks keep their order, one tag serves all of a group's.

mod areas;
mod board;
mod call;
mod describe;
mod flights;
mod fold;
mod group;
mod link;
mod notice;
mod patience;
mod plan;
mod runner;
mod setup;
mod short;

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use describe::Collective;
pub(crate) use group::Keeper;
use group::{GroupState, Shared};
pub(crate) use link::Link;
use slab::Slab;

use crate::protocol::NOTICE;
use crate::{AlgorithmCounts, CollectiveError, Peer};

/// Names a group. The serial number is unique in the process, so a stale key names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    slot: usize,
    serial: u64,
}

/// All of an endpoint's groups.
#[derive(Default)]
pub(crate) struct Collectives {
    /// Whether a poll has anything to do here.
    is_open: bool,
    groups: Slab<GroupState>,
    tags: HashSet<u64>,
    /// The groups that may have collectives open, each once.
    busy: Vec<usize>,
    shared: Shared,
}

/// Spreads the bits of `words` over one, in the same way on every rank.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |digest, word| {
        let product = u128::from(digest ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    })
}

impl Collectives {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn counts(&self) -> AlgorithmCounts {
        self.shared.counts
    }

    pub fn add(
        &mut self,
        link: &mut Link,
        id: u64,
        peers: &[Peer],
        rank: usize,
    ) -> Result<Key, CollectiveError> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let (tag, serial) = (digest([id]) & !NOTICE, SERIALS.fetch_add(1, Relaxed));
        let group = GroupState::new(link, serial, tag, peers, rank)?;
        if !self.tags.insert(tag) {
            let why = "another group of this endpoint has that id: free it, or choose another";
            return Err(CollectiveError::Arguments(why));
        }
        self.shared.whereabouts(link);
        let slot = self.groups.insert(group);
        let key = Key { slot, serial };
        self.with(key, |group, shared| group.revive(link, shared));
        Ok(key)
    }

    /// Whether the group is here, even if it has been freed.
    pub fn holds(&self, key: Key) -> bool {
        (self.groups.get(key.slot)).is_some_and(|it| it.serial() == key.serial)
    }

    pub fn get(&self, key: Key) -> Result<&GroupState, CollectiveError> {
        let group = self.groups.get(key.slot);
        (group.filter(|it| it.answers_to(key.serial))).ok_or(CollectiveError::Stale)
    }

    pub fn hasten_setup(&mut self, key: Key) {
        self.with(key, |group, _| group.hasten_setup());
    }

    /// `None` if the key is stale.
    #[inline(always)]
    fn with<R>(
        &mut self,
        key: Key,
        action: impl FnOnce(&mut GroupState, &mut Shared) -> R,
    ) -> Option<R> {
        let group = (self.groups.get_mut(key.slot)).filter(|it| it.answers_to(key.serial))?;
        let result = action(group, &mut self.shared);
        if group.needs_listing() {
            self.busy.push(key.slot);
            self.is_open = true;
        }
        Some(result)
    }

    /// Returns the collective's number in its group, and whether it has already succeeded.
    ///
    /// # Safety
    /// Its memory stays valid, and the program leaves it alone, until it has ended.
    #[inline(always)]
    pub unsafe fn start(
        &mut self,
        link: &mut Link,
        key: Key,
        collective: &mut Collective<'_>,
        mut keeper: Option<Keeper>,
        is_patient: bool,
    ) -> (u64, bool) {
        let started = self.with(
            key,
            // SAFETY: the caller's promise.
            #[inline(always)]
            |group, shared| unsafe {
                group.start(link, shared, &mut collective.call, &mut keeper, is_patient)
            },
        );
        started.unwrap_or_default()
    }

    /// Moves one group on, and says how one of its collectives has ended, if it has.
    pub fn outcome(
        &mut self,
        link: &mut Link,
        (key, number): (Key, u64),
    ) -> Option<Result<(), CollectiveError>> {
        let outcome = self.with(key, |group, shared| {
            group.outcome(number).or_else(|| {
                group.advance(link, shared, false);
                group.outcome(number)
            })
        });
        // So that the next poll is a plain one again.
        if outcome.is_some() && self.busy == [key.slot] && !self.shared.notices.has_any() {
            self.busy.retain(|&slot| self.groups[slot].stays_listed());
            self.is_open = !self.busy.is_empty();
        }
        outcome.unwrap_or(Some(Err(CollectiveError::Stale)))
    }

    pub fn cancel(&mut self, link: &mut Link, (key, number): (Key, u64)) -> bool {
        (self.with(key, |group, shared| group.cancel(link, shared, number))).unwrap_or(false)
    }

    /// The group goes once its open collectives have given their memory back.
    pub fn free(&mut self, link: &mut Link, key: Key) {
        if let Some(tag) = self.with(key, |group, shared| group.free(link, shared)) {
            self.tags.remove(&tag);
            if self.groups[key.slot].is_gone() {
                self.groups.remove(key.slot);
            }
        }
    }

    /// Does what every open collective can. Returns whether anything moved.
    pub fn advance(&mut self, link: &mut Link) -> bool {
        let mut moved = false;
        self.busy.retain(|&slot| {
            let group = &mut self.groups[slot];
            moved |= group.advance(link, &mut self.shared, false);
            let stays = group.stays_listed();
            if group.is_gone() {
                self.groups.remove(slot);
            }
            stays
        });
        moved |= self.shared.notices.send(link);
        self.is_open = !self.busy.is_empty() || self.shared.notices.has_any();
        moved
    }
}
