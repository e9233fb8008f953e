//! The completions and events that are on their way to ports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use spinwire_rings::Consumer;
use spinwire_rings::spsc::Producer;

use super::Shared;
use super::unseen::Unseen;
use crate::{Completion, Event, Kind};

/// A port need not take its events, so they hold nothing back, and past this the oldest go.
pub(super) const MOST_EVENTS: usize = 1 << 16;

/// A ring to a port, and what has not fitted in it yet.
struct Outbox<T> {
    ring: Producer<T>,
    backlog: VecDeque<T>,
}

impl<T> Outbox<T> {
    fn new(ring: Producer<T>) -> Outbox<T> {
        Outbox {
            ring,
            backlog: VecDeque::new(),
        }
    }

    #[inline]
    fn flush(&mut self) -> bool {
        !self.backlog.is_empty() && self.ring.push_batch(&mut self.backlog) > 0
    }
}

/// The poller's end of one port.
pub(super) struct Mailbox {
    port: u64,
    shared: Arc<Shared>,
    completions: Outbox<Completion>,
    /// Dropped after the close, which tells the port that no news will come unasked.
    events: Option<Outbox<Event>>,
}

impl Mailbox {
    pub fn new(
        port: u64,
        shared: Arc<Shared>,
        completions: Producer<Completion>,
        events: Producer<Event>,
    ) -> Mailbox {
        Mailbox {
            port,
            shared,
            completions: Outbox::new(completions),
            events: Some(Outbox::new(events)),
        }
    }
}

#[derive(Default)]
pub(super) struct Mail {
    /// Oldest first.
    mailboxes: Vec<Mailbox>,
    pub unseen: Unseen,
    /// The news of peers' puts, while no port is open.
    unaddressed: VecDeque<Completion>,
    /// The longest backlog of completions after the last flush.
    backlog: usize,
    has_mail: bool,
    closed: bool,
}

impl Mail {
    pub fn attach(&mut self, mailbox: Mailbox) {
        self.mailboxes.push(mailbox);
        // One that comes after a panic has to hear that no events will.
        self.has_mail |= self.closed;
        for done in std::mem::take(&mut self.unaddressed) {
            self.post_to_oldest(done);
        }
    }

    /// Forgets a port, and takes back what it has not reaped.
    pub fn detach(&mut self, port: u64, mut unreaped: Consumer<Completion>) {
        let mailboxes = self.mailboxes.extract_if(.., |it| it.port == port);
        let backlog = mailboxes.flat_map(|mailbox| mailbox.completions.backlog);
        for done in Vec::from_iter(std::iter::from_fn(|| unreaped.pop()).chain(backlog)) {
            match done.kind {
                Kind::RemotePut => self.post_to_oldest(done),
                _ => self.unseen.add(port, done),
            }
        }
    }

    /// No more events will come.
    pub fn close(&mut self) {
        (self.closed, self.has_mail) = (true, true);
    }

    pub fn announce(&mut self, event: Event) {
        let outboxes = self
            .mailboxes
            .iter_mut()
            .filter_map(|mailbox| mailbox.events.as_mut());
        for events in outboxes {
            if events.backlog.len() >= MOST_EVENTS {
                events.backlog.pop_front();
            }
            events.backlog.push_back(event);
        }
        self.has_mail = true;
    }

    #[inline]
    fn mailbox(&mut self, port: u64) -> Option<&mut Mailbox> {
        self.mailboxes
            .iter_mut()
            .find(|mailbox| mailbox.port == port)
    }

    #[inline]
    pub fn post(&mut self, port: u64, done: Completion) {
        self.has_mail = true;
        match self.mailbox(port) {
            Some(mailbox) => mailbox.completions.backlog.push_back(done),
            None => self.unseen.add(port, done),
        }
    }

    pub fn post_to_oldest(&mut self, done: Completion) {
        match self.mailboxes.first() {
            Some(oldest) => self.post(oldest.port, done),
            None => self.unaddressed.push_back(done),
        }
    }

    pub fn count_silent(&mut self, port: u64) {
        if let Some(mailbox) = self.mailbox(port) {
            mailbox
                .shared
                .ended_silently
                .fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Moves what fits into the ports' rings, and wakes them. Says whether anything moved.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if !self.has_mail {
            return false;
        }
        let mut any = false;
        (self.backlog, self.has_mail) = (0, false);
        for mailbox in &mut self.mailboxes {
            let has_events = mailbox.events.as_mut().is_some_and(Outbox::flush);
            let moved = mailbox.completions.flush() | has_events;
            let ended = mailbox
                .events
                .take_if(|events| self.closed && events.backlog.is_empty())
                .is_some();
            if moved || ended {
                mailbox.shared.waker.wake();
            }
            if has_events || ended {
                mailbox.shared.listeners.wake();
            }
            any |= moved;
            self.backlog = self.backlog.max(mailbox.completions.backlog.len());
            self.has_mail |= (mailbox.events.iter()).any(|events| !events.backlog.is_empty());
        }
        self.has_mail |= self.backlog > 0;
        any
    }

    pub fn longest_backlog(&self) -> usize {
        self.backlog
    }

    /// Whether more than `depth` completions wait for one port, or for any to be opened.
    pub fn is_full(&self, depth: usize) -> bool {
        self.backlog.max(self.unaddressed.len()) > depth
    }

    /// Whether anything waits for room in a port's ring.
    pub fn has_mail(&self) -> bool {
        self.has_mail
    }
}
