//! Threads that connect queue pairs where that may block, so that no poll waits for the network.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use spinwire_rdma::{Error, QueuePair, QueuePairAddress};

use crate::bell::Bell;
use crate::process::spawn_unsignalled;

/// So many neighbours may be silent before one that answers has to wait.
const MOST_THREADS: usize = 16;

/// A queue pair that has been connected, with the slot and the ticket that it was given in with.
pub(super) type Resolved = (u32, u64, Result<QueuePair, Error>);

#[derive(Default)]
struct Work {
    waiting: VecDeque<(u32, u64, QueuePair, QueuePairAddress)>,
    done: Vec<Resolved>,
    /// Each ends once it finds nothing waiting.
    threads: usize,
}

pub(super) struct Resolver {
    work: Arc<Mutex<Work>>,
    bell: Arc<Bell>,
    tickets: u64,
    untaken: usize,
}

fn lock(work: &Mutex<Work>) -> MutexGuard<'_, Work> {
    work.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(work: &Mutex<Work>, bell: &Bell) {
    let mut shared = lock(work);
    while let Some((slot, ticket, mut pair, peer)) = shared.waiting.pop_front() {
        drop(shared);
        let connected = pair.connect(&peer).map(|()| pair);
        shared = lock(work);
        shared.done.push((slot, ticket, connected));
        bell.ring();
    }
    shared.threads -= 1;
}

impl Resolver {
    pub fn new(bell: Arc<Bell>) -> Resolver {
        Resolver {
            work: Arc::default(),
            bell,
            tickets: 0,
            untaken: 0,
        }
    }

    /// Returns the ticket that the result will have.
    pub fn connect(&mut self, slot: u32, pair: QueuePair, peer: QueuePairAddress) -> u64 {
        (self.tickets, self.untaken) = (self.tickets + 1, self.untaken + 1);
        let (may_block, mut shared) = (pair.may_block(), lock(&self.work));
        shared.waiting.push_back((slot, self.tickets, pair, peer));
        if shared.threads == MOST_THREADS {
            return self.tickets;
        }
        shared.threads += 1;
        let is_alone = shared.threads == 1;
        drop(shared);
        let (work, bell) = (self.work.clone(), self.bell.clone());
        let spawn = || spawn_unsignalled("spinwire-route", move || serve(&work, &bell)).ok();
        match (may_block || !is_alone).then(spawn).flatten() {
            // It has this thread's CPUs, which may be one that is never idle.
            Some(_) => thread::yield_now(),
            None => serve(&self.work, &self.bell),
        }
        self.tickets
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.untaken > 0
    }

    pub fn has_results(&self) -> bool {
        self.is_busy() && !lock(&self.work).done.is_empty()
    }

    pub fn take(&mut self) -> Vec<Resolved> {
        if !self.is_busy() {
            return Vec::new();
        }
        let done = std::mem::take(&mut lock(&self.work).done);
        self.untaken -= done.len();
        done
    }
}
