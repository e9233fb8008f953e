//! The space for small and large rings, which an endpoint's links share.
//!
//! A link takes a small ring as soon as it needs one, if there is space. Otherwise it makes do with its
//! tiny ring. Once it has carried enough there, it takes the space of the links that carried little
//! meanwhile. So space follows the traffic, and stays put when all links are equally busy.

use super::channel::Channel;
use super::layout::{FIXED, Ring};
use super::{FEW, Shm};

/// What the rings of a host may take in all, if each endpoint there is linked to every other.
const HOST: usize = 1000 << 20;
/// However many links it has, an endpoint has space for one large ring.
const LEAST: usize = Ring::Large.cost() + 3 * Ring::Small.cost();
/// How much a link carries on its tiny ring between two reviews of the others.
const BETWEEN_REVIEWS: usize = 256 << 10;
/// A link that has carried less since the last review is idle.
const LITTLE: usize = BETWEEN_REVIEWS / 8;
/// A large ring is dear to make, and so is kept through this many idle reviews.
const LARGE_PATIENCE: u32 = 16;

/// The space of an endpoint that has so many links.
fn allowance(links: usize) -> usize {
    (HOST / (links + 1))
        .saturating_sub(links * FIXED / 2)
        .max(LEAST)
}

#[derive(Debug, Default)]
pub(super) struct Budget {
    /// The slots of the links that have some of the space.
    holders: Vec<u32>,
    kept: usize,
    /// What peers have yet to free. It is never too low.
    left_behind: usize,
    large_rings: usize,
}

/// What a link has carried since the last review.
#[derive(Debug, Default)]
pub(super) struct Usage {
    /// Its ring's position then.
    mark: u32,
    /// Bytes that its ring did not carry, for being too narrow.
    pub diverted: usize,
    idle_reviews: u32,
}

impl Channel {
    fn carried(&self) -> usize {
        let written = self.outbound.position().wrapping_sub(self.usage.mark);
        written as usize + self.usage.diverted
    }

    /// Starts counting afresh, and returns for how many reviews it has been idle.
    fn review(&mut self) -> u32 {
        let is_idle = self.carried() < LITTLE;
        self.usage = Usage {
            mark: self.outbound.position(),
            diverted: 0,
            idle_reviews: u32::from(is_idle) * self.usage.idle_reviews.saturating_add(1),
        };
        self.usage.idle_reviews
    }
}

impl Shm {
    pub(super) fn recount(&mut self) {
        let mut budget = Budget::default();
        self.budget.holders.retain(|&slot| {
            let Some(channel) = &self.channels[slot as usize] else {
                return false;
            };
            let (kept, left) = (
                channel.rings.kept(),
                channel.rings.left_behind(&channel.segment),
            );
            budget.kept += kept;
            budget.left_behind += left;
            budget.large_rings += usize::from(channel.rings.widest() == Ring::Large);
            kept + left > 0
        });
        budget.holders = std::mem::take(&mut self.budget.holders);
        self.budget = budget;
    }

    fn affords(&mut self, ring: Ring) -> bool {
        if self.budget.left_behind > 0 {
            self.recount();
        }
        self.budget.kept + self.budget.left_behind + ring.cost() <= allowance(self.links())
    }

    /// Changes a link's rings. Its peer must be woken to follow, since only that frees the old one.
    pub(super) fn change_rings(&mut self, slot: u32, change: impl FnOnce(&mut Channel)) {
        self.end_burst();
        let Some(channel) = &mut self.channels[slot as usize] else {
            return;
        };
        let before = channel.rings.writes();
        change(channel);
        if channel.rings.writes() != before {
            // A ring that is new has had no time to be used.
            channel.usage = Usage {
                diverted: LITTLE,
                ..Usage::default()
            };
            channel.note_unsignalled(slot, &mut self.unsignalled);
        }
        if !self.budget.holders.contains(&slot) {
            self.budget.holders.push(slot);
        }
        self.recount();
    }

    /// Whether a link is on its tiny ring, and must stay there for now.
    pub(super) fn is_narrow(&mut self, slot: u32) -> bool {
        let Some(channel) = (self.channel(slot)).filter(|it| it.rings.writes() == Ring::Tiny)
        else {
            return false;
        };
        let has_earned = channel.carried() >= BETWEEN_REVIEWS;
        if !channel.rings.can_move(&channel.segment, Ring::Small) {
            return true;
        }
        let is_short = !self.affords(Ring::Small);
        if is_short && has_earned {
            self.reclaim(slot, true);
        }
        is_short
    }

    /// Gives a link that has run out of room a small ring, if it can. Returns whether it is narrow.
    pub(super) fn widen(&mut self, slot: u32) -> bool {
        let is_narrow = self.is_narrow(slot);
        match self.channel(slot) {
            Some(channel) if is_narrow => channel.outbound.allow_wrapping(),
            Some(channel) if channel.rings.writes() == Ring::Tiny => {
                self.change_rings(slot, Channel::move_to_small);
            }
            _ => {}
        }
        is_narrow
    }

    /// Whether a link may begin a large ring. Only a few get one, since many would push each other's
    /// lines out of the cache.
    pub(super) fn admits_large(&mut self, slot: u32) -> bool {
        let is_short = !self.affords(Ring::Large);
        let admits = !is_short && self.budget.large_rings < FEW;
        if !admits {
            self.reclaim(slot, is_short);
        }
        admits
    }

    /// Takes from idle links one large ring, and all small ones if space `is_short`.
    fn reclaim(&mut self, claimant: u32, is_short: bool) {
        let mut wants_large = true;
        for slot in 0..self.channels.len() as u32 {
            let Some(channel) = self.channel(slot) else {
                continue;
            };
            let idle_reviews = channel.review();
            let gives_way = match channel.rings.widest() {
                _ if slot == claimant => false,
                Ring::Tiny => false,
                Ring::Small => is_short && idle_reviews > 0,
                Ring::Large => idle_reviews >= LARGE_PATIENCE && std::mem::take(&mut wants_large),
            };
            if gives_way {
                self.change_rings(slot, Channel::shrink);
            }
        }
        self.keep_to_allowance();
    }

    /// Each new link lowers the allowance. The widest rings go first.
    pub(super) fn keep_to_allowance(&mut self) {
        let allowance = allowance(self.links());
        if self.budget.kept <= allowance {
            return;
        }
        let mut holders = self.budget.holders.clone();
        holders.sort_by_cached_key(|&slot| self.channel(slot).map(|it| it.rings.widest()));
        while let Some(slot) = holders.pop().filter(|_| self.budget.kept > allowance) {
            self.change_rings(slot, Channel::shrink);
        }
    }
}

#[test]
fn a_host_stays_under_a_gibibyte_and_a_hundred_ranks_lack_nothing() {
    for ranks in 2..=256 {
        let links = ranks - 1;
        assert!(ranks * (allowance(links) + links * FIXED / 2) < 1 << 30);
        assert!(ranks > 100 || allowance(links) >= links * Ring::Small.cost() + Ring::Large.cost());
    }
}
