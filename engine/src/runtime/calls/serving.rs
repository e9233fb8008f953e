//! A server's side of the protocol: requests in, replies out, and callers that give up or go.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::MAX_BODY;
use super::format::{self, ANY, CANCEL, CANCELS, Exposed, TOO_LONG, UNANSWERED};
use super::hub::{Core, Role, UNHEEDED};
use super::waits::Ticket;
use crate::{Completion, Error, Fate, Kind, Operation, Peer, Probed, Tag};

/// Past this many unanswered requests, the next stay in the endpoint and hold their senders back.
const MOST_OPEN: usize = 4096;
/// Likewise past this many bytes of them.
const MOST_BYTES: usize = 256 << 20;
/// A cancel that comes after its answer looks like an early one, so they must not add up for ever.
const MOST_EARLY_CANCELS: usize = 1 << 20;

/// One call. Its wait finishes only if the caller gives up or goes.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub peer: Peer,
    id: u64,
    len: usize,
    pub ticket: Ticket,
}

#[derive(Debug)]
pub struct Arrived {
    pub caller: Caller,
    pub method: u32,
    pub exposed: Option<Exposed>,
    pub body: Bytes,
}

#[derive(Default)]
pub struct Serving {
    /// Each request, from when it is probed until it is answered.
    open: HashMap<(Peer, u64), Ticket>,
    open_bytes: usize,
    /// Cancels that have overtaken their requests, while those were held back.
    early_cancels: HashSet<(Peer, u64)>,
    /// Those whose bytes are still on their way.
    arriving: HashMap<Ticket, Caller>,
    inbox: VecDeque<Arrived>,
    acceptors: Vec<Ticket>,
    /// Replies to callers that have no room for them yet.
    unsent: HashMap<Peer, VecDeque<Operation>>,
}

impl Serving {
    /// The oldest request that is still wanted, or else a wait for one.
    pub fn accept(&mut self, core: &mut Core<Self>) -> Result<Arrived, Ticket> {
        while let Some(arrived) = self.inbox.pop_front() {
            match core.waits.unfinished(arrived.caller.ticket) {
                Some(_) => return Ok(arrived),
                None => self.answer(core, arrived.caller, UNANSWERED, Bytes::new()),
            }
        }
        (self.acceptors).retain(|&ticket| core.waits.unfinished(ticket).is_some());
        Err(*self.acceptors.push_mut(core.waits.open(())))
    }

    /// Ends a request. Nothing is sent to a caller that has given up.
    pub fn answer(&mut self, core: &mut Core<Self>, caller: Caller, status: Tag, body: Bytes) {
        let Caller { peer, id, .. } = caller;
        self.open.remove(&(peer, id));
        self.open_bytes -= caller.len;
        if core.waits.close(caller.ticket).is_none() {
            self.send(core, peer, id, status, body);
        }
    }

    /// Whether an answer now lets another request in.
    pub fn is_full(&self) -> bool {
        self.open.len() >= MOST_OPEN || self.open_bytes >= MOST_BYTES
    }

    fn send(&mut self, core: &mut Core<Self>, peer: Peer, id: u64, status: Tag, body: Bytes) {
        if core
            .attended
            .try_send(peer, status, Some(id), &body)
            .is_none()
        {
            let reply = Operation::send(peer, status, body).data(id).linger();
            let reply = reply.no_connect().silent().context(UNHEEDED);
            self.unsent.entry(peer).or_default().push_back(reply);
            self.retry(core);
        }
    }

    /// Any error but a lack of room means that the link has ended, and so has the call.
    fn retry(&mut self, core: &mut Core<Self>) {
        self.unsent.retain(|_, replies| {
            while let Some(reply) = replies.pop_front() {
                if let Err(rejected) = core.attended.submit(reply)
                    && matches!(rejected.error, Error::QueueFull | Error::PeerFull)
                {
                    replies.push_front(rejected.operation);
                    return true;
                }
            }
            false
        });
    }

    fn admit(&mut self, core: &mut Core<Self>, message: Probed, id: u64) {
        let peer = message.peer;
        let is_there = core.is_watched(peer)
            || core.attended.transport_to(peer).is_some() && core.watch(peer).is_ok();
        if !is_there
            || self.open.contains_key(&(peer, id))
            || self.early_cancels.remove(&(peer, id))
        {
            return core.discard(message);
        }
        if message.len > MAX_BODY + Exposed::LEN {
            core.discard(message);
            return self.send(core, peer, id, TOO_LONG, Bytes::new());
        }
        let ticket = core.waits.open(());
        let len = message.len;
        let caller = Caller {
            peer,
            id,
            len,
            ticket,
        };
        self.open_bytes += len;
        self.open.insert((peer, id), ticket);
        match core.take(message, ticket).transpose() {
            Some(taken) => self.arrive(core, caller, message.tag, taken),
            None => drop(self.arriving.insert(ticket, caller)),
        }
    }

    fn arrive(
        &mut self,
        core: &mut Core<Self>,
        caller: Caller,
        tag: Tag,
        taken: Result<Bytes, Error>,
    ) {
        if let Ok(mut body) = taken
            && let Some((method, exposed)) = format::read_request(tag, &mut body)
        {
            self.inbox.push_back(Arrived {
                caller,
                method,
                exposed,
                body,
            });
            for acceptor in self.acceptors.drain(..) {
                core.waits.finish(acceptor, Ok(Bytes::new()));
            }
        } else {
            self.answer(core, caller, UNANSWERED, Bytes::new());
        }
    }

    fn cancel(core: &mut Core<Self>, ticket: Ticket, error: Error) {
        core.stop(ticket);
        core.waits.finish(ticket, Err(error.into()));
    }
}

impl Role for Serving {
    type Detail = ();

    fn take_messages(&mut self, core: &mut Core<Self>) {
        while let Some(message) = core.probe(if self.is_full() { CANCELS } else { ANY }) {
            match message.data {
                Some(id) if format::is_request(message.tag) => self.admit(core, message, id),
                Some(id) if message.tag == CANCEL => {
                    core.discard(message);
                    if let Some(&ticket) = self.open.get(&(message.peer, id)) {
                        Self::cancel(core, ticket, Error::Cancelled(Fate::MayHaveTakenEffect));
                    } else if self.is_full() && self.early_cancels.len() < MOST_EARLY_CANCELS {
                        self.early_cancels.insert((message.peer, id));
                    }
                }
                _ => core.discard(message),
            }
        }
        if !self.early_cancels.is_empty() && !core.attended.has_unexpected() {
            self.early_cancels = HashSet::default();
        }
        if !self.unsent.is_empty() {
            self.retry(core);
        }
    }

    fn complete(&mut self, core: &mut Core<Self>, done: Completion) {
        let (ticket, tag) = (Ticket(done.context), done.tag);
        if let Some(caller) = self.arriving.remove(&ticket) {
            self.arrive(core, caller, tag, done.into_vec().map(Bytes::from));
        } else if matches!(done.kind, Kind::Get | Kind::Put) {
            let bytes = done.buffer.map_or(Bytes::new(), Bytes::from_owner);
            (core.waits).finish(ticket, done.result.map(|()| bytes).map_err(Into::into));
        }
    }

    fn lose(&mut self, core: &mut Core<Self>, peer: Peer, error: Error) {
        for (_, &ticket) in self.open.iter().filter(|((caller, _), _)| *caller == peer) {
            Self::cancel(core, ticket, error);
        }
    }

    fn give_up(&mut self, core: &mut Core<Self>, ticket: Ticket) {
        core.stop(ticket);
    }
}
