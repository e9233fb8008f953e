//! A port's events. It need not take them, so those that it passes over are no longer news.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use slab::Slab;
use spinwire_rings::Consumer;

use super::mail::MOST_EVENTS;
use crate::Event;

/// The tasks to wake at the next event.
#[derive(Default)]
pub(super) struct Listeners(Mutex<Slab<Option<Waker>>>);

/// One task's place among them, until it is dropped.
pub(super) struct Listener<'a>(&'a Listeners, usize);

impl Listeners {
    pub fn join(&self) -> Listener<'_> {
        Listener(self, self.lock().insert(None))
    }

    pub fn wake(&self) {
        let wakers = Vec::from_iter(self.lock().iter_mut().filter_map(|it| it.1.take()));
        wakers.into_iter().for_each(Waker::wake);
    }

    fn lock(&self) -> MutexGuard<'_, Slab<Option<Waker>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Listener<'_> {
    pub fn register(&self, waker: &Waker) {
        self.0.lock()[self.1] = Some(waker.clone());
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(self.1);
    }
}

pub(super) struct Events {
    ring: Consumer<Event>,
    /// Those that have ended a wait, and have not been taken.
    told: VecDeque<Event>,
    /// Whether the port has taken nothing since the last wait ended.
    passed_over: bool,
}

impl Events {
    pub fn new(ring: Consumer<Event>) -> Events {
        Events {
            ring,
            told: VecDeque::new(),
            passed_over: false,
        }
    }

    pub fn take(&mut self) -> Option<Event> {
        self.passed_over = false;
        self.told.pop_front().or_else(|| self.ring.pop())
    }

    /// The port has taken a completion, and may come to its events after the next wait.
    #[inline]
    pub fn remind(&mut self) {
        self.passed_over = false;
    }

    /// Whether they should end a wait.
    #[inline]
    pub fn tell(&mut self) -> bool {
        let is_news = self.ring.is_ready() || !self.passed_over && !self.told.is_empty();
        if is_news {
            self.told.extend(std::iter::from_fn(|| self.ring.pop()));
            self.told
                .drain(..self.told.len().saturating_sub(MOST_EVENTS));
            self.passed_over = true;
        }
        is_news
    }

    /// Whether no more can come.
    pub fn have_ended(&mut self) -> bool {
        self.ring.is_finished()
    }
}
