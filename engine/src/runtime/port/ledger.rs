//! The operations that ports have handed over, and who waits for the end of each.

use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::future::Reply;
use super::gate::Ticket;
use super::mail::Mail;
use crate::operation::flag;
use crate::types::Space;
use crate::{Completion, Error, Kind, OpId, Operation, Peer, Tag};

/// Where an operation stands with the endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Parked,
    /// Cancelled while parked, and not yet taken out.
    Withdrawn,
    Submitted(OpId),
}

struct Entry {
    ticket: Ticket,
    reply: Option<Arc<Reply>>,
    /// Whether its future has been dropped.
    abandoned: bool,
    stage: Stage,
    /// The application's context. The endpoint sees this entry's key in its place.
    context: u64,
    silent: bool,
    kind: Kind,
    peer: Option<Peer>,
    tag: Tag,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: Slab<Entry>,
    keys: HashMap<Ticket, usize>,
    /// How many entries are of operations that are not incoming.
    outgoing: usize,
    pub mail: Mail,
}

impl Ledger {
    /// The receives that a port has left behind, apart from those of its futures.
    pub fn receives_of(&self, port: u64) -> Vec<Ticket> {
        let left = self.entries.iter().map(|(_, entry)| entry);
        left.filter(|entry| {
            entry.ticket.port == port && entry.reply.is_none() && entry.kind.is_incoming()
        })
        .map(|entry| entry.ticket)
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
        let entry = Entry {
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
        let key = self.entries.insert(entry);
        self.keys.insert(ticket, key);
        self.outgoing += usize::from(!kind.is_incoming());
        operation.context = key as u64;
        operation.flags &= !flag::SILENT;
    }

    /// The stage of the operation that `open` gave this context.
    #[inline]
    pub fn stage(&mut self, context: u64) -> &mut Stage {
        &mut self.entries[context as usize].stage
    }

    /// The stage of an operation, unless it has ended.
    pub fn find(&mut self, ticket: Ticket) -> Option<&mut Stage> {
        self.keys
            .get(&ticket)
            .map(|key| &mut self.entries[*key].stage)
    }

    /// Nobody will see the completion of this operation, if it has yet to end.
    pub fn abandon(&mut self, ticket: Ticket) {
        if let Some(&key) = self.keys.get(&ticket) {
            self.entries[key].abandoned = true;
        }
    }

    /// Forgets a receive that will have no completion.
    pub fn forget(&mut self, ticket: Ticket) {
        if let Some(key) = self.keys.remove(&ticket) {
            self.entries.remove(key);
        }
    }

    #[inline]
    pub fn complete(&mut self, mut done: Completion) {
        let key = done.context as usize;
        match done.kind {
            Kind::RemotePut => self.mail.post_to_oldest(done),
            Kind::Piece => {
                let Entry {
                    ticket, context, ..
                } = self.entries[key];
                (done.op, done.context) = (OpId(ticket.number), context);
                self.mail.post(ticket.port, done);
            }
            _ => {
                let entry = self.entries.remove(key);
                self.keys.remove(&entry.ticket);
                self.outgoing -= usize::from(!entry.kind.is_incoming());
                (done.op, done.context) = (OpId(entry.ticket.number), entry.context);
                match entry.reply {
                    _ if entry.abandoned => self.disown(entry.ticket.port, done),
                    Some(reply) => reply.deliver(done),
                    None if entry.silent && done.result.is_ok() => {
                        self.mail.count_silent(entry.ticket.port)
                    }
                    None => self.mail.post(entry.ticket.port, done),
                }
            }
        }
    }

    /// Takes a completion that nobody waits for. A buffer for many messages follows its pieces to
    /// the port, since their bytes are in it.
    pub fn disown(&mut self, port: u64, done: Completion) {
        match done.kind {
            Kind::ReceiveMany => self.mail.post(port, done),
            _ => self.mail.unseen.add(port, done),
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
        for key in Vec::from_iter(self.entries.iter().map(|(key, _)| key)) {
            self.complete(self.failure(key, Error::Closed));
        }
        self.mail.close();
    }

    fn failure(&self, key: usize, error: Error) -> Completion {
        let Entry {
            kind, peer, tag, ..
        } = self.entries[key];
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

    pub fn has_outgoing(&self) -> bool {
        self.outgoing > 0
    }
}
