//! What tasks are waiting for, and which of them polls for all.

use std::task::Waker;

use bytes::Bytes;
use slab::Slab;

use super::CallError;
use crate::OpId;

pub type Outcome = Result<Bytes, CallError>;

/// Names one wait, and nothing once that is closed. Its top bit is clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

impl Ticket {
    fn key(self) -> usize {
        self.0 as u32 as usize
    }
}

pub struct Wait<T> {
    ticket: Ticket,
    waker: Option<Waker>,
    outcome: Option<Outcome>,
    /// The latest operation that was submitted for it.
    pub op: Option<OpId>,
    pub detail: T,
}

pub struct Waits<T> {
    all: Slab<Wait<T>>,
    serial: u32,
    /// How many have a waker.
    sleeping: usize,
    /// The one whose task keeps waking itself in order to poll.
    driver: Option<Ticket>,
}

impl<T> Waits<T> {
    pub fn new() -> Waits<T> {
        Waits {
            all: Slab::new(),
            serial: 0,
            sleeping: 0,
            driver: None,
        }
    }

    pub fn open(&mut self, detail: T) -> Ticket {
        self.serial = self.serial.wrapping_add(1) & (u32::MAX >> 1);
        let ticket = Ticket(u64::from(self.serial) << 32 | self.all.vacant_key() as u64);
        self.all.insert(Wait {
            ticket,
            waker: None,
            outcome: None,
            op: None,
            detail,
        });
        ticket
    }

    /// The wait, if it is open and has no outcome yet.
    pub fn unfinished(&mut self, ticket: Ticket) -> Option<&mut Wait<T>> {
        let wait = self.all.get_mut(ticket.key());
        wait.filter(|it| it.ticket == ticket && it.outcome.is_none())
    }

    pub fn all_unfinished(&self) -> impl Iterator<Item = (Ticket, &T)> {
        let unfinished = self.all.iter().filter(|it| it.1.outcome.is_none());
        unfinished.map(|(_, wait)| (wait.ticket, &wait.detail))
    }

    /// Only the first outcome counts.
    pub fn finish(&mut self, ticket: Ticket, outcome: Outcome) {
        if let Some(wait) = self.unfinished(ticket) {
            wait.outcome = Some(outcome);
            self.wake(ticket);
        }
    }

    fn wake(&mut self, ticket: Ticket) {
        if let Some(waker) = self.all[ticket.key()].waker.take() {
            self.sleeping -= 1;
            waker.wake();
        }
    }

    /// Has `finish` wake the task of an open wait.
    pub fn sleep(&mut self, ticket: Ticket, waker: &Waker) {
        match &mut self.all[ticket.key()].waker {
            Some(known) => known.clone_from(waker),
            none => {
                *none = Some(waker.clone());
                self.sleeping += 1;
            }
        }
    }

    /// Ends an open wait. If its task was polling, another's goes on.
    pub fn close(&mut self, ticket: Ticket) -> Option<Outcome> {
        let wait = self.all.remove(ticket.key());
        self.sleeping -= usize::from(wait.waker.is_some());
        if self.driver.take_if(|it| *it == ticket).is_some() && self.sleeping > 0 {
            let heir = self.all.iter().find(|it| it.1.waker.is_some());
            self.driver = heir.map(|it| it.1.ticket);
            self.driver.into_iter().for_each(|heir| self.wake(heir));
        }
        wait.outcome
    }

    pub fn driver(&self) -> Option<Ticket> {
        self.driver
    }

    pub fn set_driver(&mut self, driver: Option<Ticket>) {
        self.driver = driver;
    }
}
