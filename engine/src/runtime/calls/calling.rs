//! A client's side of the protocol: requests out, replies in, and deadlines.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::format::{self, ANY, CANCEL};
use super::hub::{Core, Role, UNHEEDED, sentinel};
use super::waits::Ticket;
use super::{CallError, MAX_BODY};
use crate::{Completion, Error, Kind, Memory, OpId, Operation, Peer, Probed, Tag};

/// Each alarm visits every call, so deadlines that lie this close together share one.
const LEAST_ALARM: Duration = Duration::from_millis(1);

pub struct Callee {
    pub peer: Peer,
    pub deadline: Option<Instant>,
}

#[derive(Default)]
pub struct Calling {
    /// An operation that ends no later than the first deadline, and so wakes whoever polls.
    alarm: Option<(OpId, Instant)>,
}

impl Calling {
    pub fn start(
        &mut self,
        core: &mut Core<Self>,
        callee: Callee,
        tag: Tag,
        body: Bytes,
    ) -> Ticket {
        let Callee { peer, deadline } = callee;
        let ticket = core.waits.open(callee);
        let send = || {
            deadline.map_or(Ok(()), |at| self.ring_by(core, at))?;
            if !core.is_watched(peer) {
                core.watch(peer)?;
            }
            match core.attended.try_send(peer, tag, Some(ticket.0), &body) {
                Some(_) => Ok(()),
                None => core.submit(
                    ticket,
                    Operation::send(peer, tag, body).data(ticket.0).silent(),
                ),
            }
        };
        if let Err(error) = send() {
            core.waits.finish(ticket, Err(error.into()));
        }
        ticket
    }

    fn ring_by(&mut self, core: &mut Core<Self>, deadline: Instant) -> Result<(), Error> {
        if self.alarm.is_none_or(|(_, at)| deadline < at) {
            let alarm = sentinel(None).deadline(deadline).context(UNHEEDED);
            let alarm = core.attended.submit(alarm)?;
            if let Some((later, _)) = self.alarm.replace((alarm, deadline)) {
                core.attended.as_mut().cancel(later);
            }
        }
        Ok(())
    }

    fn ring(&mut self, core: &mut Core<Self>) {
        let now = Instant::now();
        let deadlines = core.waits.all_unfinished();
        let (due, later): (Vec<_>, Vec<_>) = deadlines
            .filter_map(|(ticket, callee)| Some((callee.deadline?, ticket)))
            .partition(|it| it.0 <= now);
        for (_, ticket) in due {
            self.fail(core, ticket, CallError::TimedOut);
        }
        if let Some(next) = later.iter().map(|it| it.0).min()
            && let Err(error) = self.ring_by(core, next.max(now + LEAST_ALARM))
        {
            (later.into_iter()).for_each(|(_, ticket)| self.fail(core, ticket, error.into()));
        }
    }

    fn fail(&mut self, core: &mut Core<Self>, ticket: Ticket, error: CallError) {
        self.give_up(core, ticket);
        core.waits.finish(ticket, Err(error));
    }

    /// The call that still waits for this reply. Only the peer that was called may answer.
    fn call_of(core: &mut Core<Self>, reply: Probed) -> Option<Ticket> {
        let ticket = Ticket(reply.data?);
        let called = core.waits.unfinished(ticket)?.detail.peer;
        let is_callee = called == reply.peer
            || match core.attended.canonical(called) {
                // An alias ends with its link, perhaps in the turn that brought the reply.
                Ok(same) if same == called => {
                    (core.attended.peer_stats(called)).is_ok_and(|stats| stats.transport.is_none())
                }
                known => known == Ok(reply.peer),
            };
        (is_callee && reply.len <= MAX_BODY).then_some(ticket)
    }
}

impl Role for Calling {
    type Detail = Callee;

    fn take_messages(&mut self, core: &mut Core<Self>) {
        while let Some(reply) = core.probe(ANY) {
            let Some(ticket) = Self::call_of(core, reply) else {
                core.discard(reply);
                continue;
            };
            match core.take(reply, ticket) {
                Ok(Some(body)) => core
                    .waits
                    .finish(ticket, format::read_reply(reply.tag, body)),
                Ok(None) => {}
                Err(error) => core.waits.finish(ticket, Err(error.into())),
            }
        }
    }

    fn complete(&mut self, core: &mut Core<Self>, done: Completion) {
        if self.alarm.take_if(|alarm| alarm.0 == done.op).is_some() {
            self.ring(core);
        } else if done.kind != Kind::RemotePut {
            let (ticket, tag) = (Ticket(done.context), done.tag);
            let body = done.into_vec().map_err(CallError::from);
            (core.waits).finish(
                ticket,
                body.and_then(|it| format::read_reply(tag, it.into())),
            );
        }
    }

    fn lose(&mut self, core: &mut Core<Self>, peer: Peer, error: Error) {
        let lost = core.waits.all_unfinished().filter(|it| it.1.peer == peer);
        for ticket in Vec::from_iter(lost.map(|it| it.0)) {
            self.fail(core, ticket, error.into());
        }
    }

    fn give_up(&mut self, core: &mut Core<Self>, ticket: Ticket) {
        // A request that never left needs no word, which would only queue up behind a stopped server.
        let op = core.waits.unfinished(ticket).and_then(|it| it.op);
        if op.is_some_and(|op| core.attended.as_mut().cancel_unstarted(op)) {
            return;
        }
        core.stop(ticket);
        if let Some(peer) = core.waits.unfinished(ticket).map(|it| it.detail.peer) {
            let cancel = Operation::send(peer, CANCEL, Memory::empty()).data(ticket.0);
            // With no link, the server has given the request up already.
            drop((core.attended).submit(cancel.no_connect().silent().context(UNHEEDED)));
        }
    }
}
