//! The endpoints that a queue, a counter, an address vector or a domain has to reach.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use super::{Enabled, State};

/// An endpoint, and which of its two outlets of entries is meant.
type Member = (Arc<Enabled>, usize);

#[derive(Default)]
pub struct Members {
    all: RwLock<Vec<Member>>,
    /// The first ever added. It is kept after its endpoint closes, so reading it takes no lock.
    first: OnceLock<Member>,
    first_is_alone: AtomicBool,
    turn: AtomicUsize,
}

impl Members {
    fn change(&self, change: impl FnOnce(&mut Vec<Member>)) {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        change(&mut all);
        let alone = matches!(&all[..], [only] if Arc::ptr_eq(&only.0, &self.first.get_or_init(|| only.clone()).0));
        self.first_is_alone.store(alone, Release);
    }

    pub fn add(&self, enabled: &Arc<Enabled>, outlet: usize) {
        self.change(|all| {
            if !all.iter().any(|member| Arc::ptr_eq(&member.0, enabled)) {
                all.push((enabled.clone(), outlet));
            }
        });
    }

    pub fn remove(&self, enabled: &Arc<Enabled>) {
        self.change(|all| all.retain(|member| !Arc::ptr_eq(&member.0, enabled)));
    }

    /// The one member, in the usual case that there has been no other.
    #[inline(always)]
    pub fn only(&self) -> Option<(&Enabled, usize)> {
        let (enabled, outlet) = self.first.get()?;
        self.first_is_alone
            .load(Acquire)
            .then_some((enabled, *outlet))
    }

    /// Visits every member, starting with a different one each time so that none starves.
    pub fn in_turn(&self, mut visit: impl FnMut(&Enabled, usize)) {
        if let Some((enabled, outlet)) = self.only() {
            return visit(enabled, outlet);
        }
        let all = self.all.read().unwrap_or_else(PoisonError::into_inner);
        let (last, first) = all.split_at(self.turn.fetch_add(1, Relaxed) % all.len().max(1));
        for (enabled, outlet) in first.iter().chain(last) {
            visit(enabled, *outlet);
        }
    }

    pub fn each(&self, mut visit: impl FnMut(&mut State)) {
        self.in_turn(|enabled, _| visit(&mut enabled.lock()));
    }

    pub fn hand_over(&self) {
        self.in_turn(|enabled, _| enabled.hand_over());
    }
}
