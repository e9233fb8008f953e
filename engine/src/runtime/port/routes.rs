//! Takes each completion and event to the port or future that waits for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use slab::Slab;
use spinwire_rings::Consumer;
use spinwire_rings::spsc::Producer;

use super::Shared;
use super::future::Reply;
use super::gate::Ticket;
use super::parked::is_incoming;
use super::unseen::Unseen;
use crate::operation::flag;
use crate::types::Space;
use crate::{Completion, Error, Event, Kind, OpId, Operation, Peer, Tag};

/// A port need not take its events, so they hold nothing back, and past this the oldest go.
pub(super) const MOST_EVENTS: usize = 1 << 16;

/// A ring to a port, and what has not fitted in it yet.
pub(super) struct Outbox<T> {
    ring: Producer<T>,
    backlog: VecDeque<T>,
}

impl<T> Outbox<T> {
    pub fn new(ring: Producer<T>) -> Outbox<T> {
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
        completions: Outbox<Completion>,
        events: Outbox<Event>,
    ) -> Mailbox {
        Mailbox {
            port,
            shared,
            completions,
            events: Some(events),
        }
    }
}

/// Where an operation stands with the endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Parked,
    /// Cancelled while parked, and not yet taken out.
    Withdrawn,
    Submitted(OpId),
}

struct Route {
    ticket: Ticket,
    reply: Option<Arc<Reply>>,
    /// Whether its future has been dropped.
    abandoned: bool,
    stage: Stage,
    /// The application's context. The endpoint sees this route's key in its place.
    context: u64,
    silent: bool,
    kind: Kind,
    peer: Option<Peer>,
    tag: Tag,
}

#[derive(Default)]
pub(super) struct Routes {
    routes: Slab<Route>,
    keys: HashMap<Ticket, usize>,
    /// Oldest first.
    mailboxes: Vec<Mailbox>,
    pub unseen: Unseen,
    /// The news of peers' puts, while no port is open.
    unaddressed: VecDeque<Completion>,
    /// How many routes are of operations that are not incoming.
    outgoing: usize,
    /// The longest backlog of completions after the last flush.
    backlog: usize,
    has_mail: bool,
    closed: bool,
}

impl Routes {
    pub fn attach(&mut self, mailbox: Mailbox) {
        self.mailboxes.push(mailbox);
        // One that comes after a panic has to hear that no events will.
        self.has_mail |= self.closed;
        for done in std::mem::take(&mut self.unaddressed) {
            self.post_to_oldest(done);
        }
    }

    /// Forgets a port, and returns the receives that it left behind.
    pub fn detach(&mut self, port: u64, mut unreaped: Consumer<Completion>) -> Vec<Ticket> {
        let mailboxes = self.mailboxes.extract_if(.., |it| it.port == port);
        let backlog = mailboxes.flat_map(|mailbox| mailbox.completions.backlog);
        for done in Vec::from_iter(std::iter::from_fn(|| unreaped.pop()).chain(backlog)) {
            match done.kind {
                Kind::RemotePut => self.post_to_oldest(done),
                _ => self.unseen.add(port, done),
            }
        }
        let left = self.routes.iter().map(|(_, route)| route);
        left.filter(|route| {
            route.ticket.port == port && route.reply.is_none() && is_incoming(route.kind)
        })
        .map(|route| route.ticket)
        .collect()
    }

    /// Notes where the operation's completion must go, and makes sure that it will have one.
    #[inline]
    pub fn open(&mut self, operation: &mut Operation, ticket: Ticket, reply: Option<Arc<Reply>>) {
        let Operation {
            context,
            kind,
            peer,
            tag,
            ..
        } = *operation;
        let (silent, tag) = (operation.has(flag::SILENT), Tag(tag));
        let route = Route {
            ticket,
            reply,
            abandoned: false,
            stage: Stage::Parked,
            context,
            silent,
            kind,
            peer,
            tag,
        };
        let key = self.routes.insert(route);
        self.keys.insert(ticket, key);
        self.outgoing += usize::from(!is_incoming(kind));
        operation.context = key as u64;
        operation.flags &= !flag::SILENT;
    }

    /// The stage of the operation that `open` gave this context.
    #[inline]
    pub fn stage(&mut self, context: u64) -> &mut Stage {
        &mut self.routes[context as usize].stage
    }

    /// The stage of an operation, unless it has ended.
    pub fn find(&mut self, ticket: Ticket) -> Option<&mut Stage> {
        self.keys
            .get(&ticket)
            .map(|key| &mut self.routes[*key].stage)
    }

    /// Nobody will see the completion of this operation, if it has yet to end.
    pub fn abandon(&mut self, ticket: Ticket) {
        if let Some(&key) = self.keys.get(&ticket) {
            self.routes[key].abandoned = true;
        }
    }

    /// Forgets a receive that will have no completion.
    pub fn forget(&mut self, ticket: Ticket) {
        if let Some(key) = self.keys.remove(&ticket) {
            self.routes.remove(key);
        }
    }

    #[inline]
    pub fn complete(&mut self, mut done: Completion) {
        let key = done.context as usize;
        match done.kind {
            Kind::RemotePut => self.post_to_oldest(done),
            Kind::Piece => {
                let Route {
                    ticket, context, ..
                } = self.routes[key];
                (done.op, done.context) = (OpId(ticket.number), context);
                self.post(ticket.port, done);
            }
            _ => {
                let route = self.routes.remove(key);
                self.keys.remove(&route.ticket);
                self.outgoing -= usize::from(!is_incoming(route.kind));
                (done.op, done.context) = (OpId(route.ticket.number), route.context);
                match route.reply {
                    _ if route.abandoned => self.disown(route.ticket.port, done),
                    Some(reply) => reply.deliver(done),
                    None if route.silent && done.result.is_ok() => {
                        self.count_silent(route.ticket.port)
                    }
                    None => self.post(route.ticket.port, done),
                }
            }
        }
    }

    /// Takes a completion that nobody waits for. A buffer for many messages follows its pieces to
    /// the port, since their bytes are in it.
    pub fn disown(&mut self, port: u64, done: Completion) {
        match done.kind {
            Kind::ReceiveMany => self.post(port, done),
            _ => self.unseen.add(port, done),
        }
    }

    /// Ends an operation that the endpoint never took.
    pub fn fail(&mut self, operation: Operation, error: Error) {
        let mut done = self.failure(operation.context as usize, error);
        done.buffer = operation.memory.into_buffer();
        self.complete(done);
    }

    /// Ends the operations whose memory the closed endpoint could not give back.
    pub fn close(&mut self) {
        for key in Vec::from_iter(self.routes.iter().map(|(key, _)| key)) {
            self.complete(self.failure(key, Error::Closed));
        }
        (self.closed, self.has_mail) = (true, true);
    }

    fn failure(&self, key: usize, error: Error) -> Completion {
        let Route {
            kind, peer, tag, ..
        } = self.routes[key];
        Completion {
            op: OpId::OVER,
            kind,
            context: key as u64,
            result: Err(error),
            buffer: None,
            peer,
            tag,
            data: None,
            len: 0,
            message_len: 0,
            offset: 0,
            claim: None,
            message: None,
            sequence: 0,
            space: Space::Tagged,
        }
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
    fn post(&mut self, port: u64, done: Completion) {
        self.has_mail = true;
        match self.mailbox(port) {
            Some(mailbox) => mailbox.completions.backlog.push_back(done),
            None => self.unseen.add(port, done),
        }
    }

    fn post_to_oldest(&mut self, done: Completion) {
        match self.mailboxes.first() {
            Some(oldest) => self.post(oldest.port, done),
            None => self.unaddressed.push_back(done),
        }
    }

    fn count_silent(&mut self, port: u64) {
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

    pub fn has_outgoing(&self) -> bool {
        self.outgoing > 0
    }
}
