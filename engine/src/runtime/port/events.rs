//! A port's events. It need not take them, so those that it passes over are no longer news.

use std::collections::VecDeque;

use spinwire_rings::Consumer;

use super::routes::MOST_EVENTS;
use crate::Event;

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
