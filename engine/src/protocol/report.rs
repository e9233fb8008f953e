//! What an endpoint can say about itself: counters, and what it is waiting for.

use std::fmt::{self, Write};

use super::Protocol;
use super::operations::{Op, State};
use super::session::{Request, Session, Standing};
use super::tagged::Body;
use crate::types::Space;
use crate::{Error, InUse, Kind, OpId, Operation, Peer, PeerStats, Stats};

/// The most lines in each list of a dump.
const LINES: usize = 50;

impl Protocol {
    /// The counters, but for those that the transports keep.
    pub fn stats(&self) -> Stats {
        let in_use = InUse {
            operations: self.cx.ops.live(),
            unexpected_messages: self.tagged.messages().count(),
            unexpected_bytes: self.cx.sessions.unexpected_bytes(),
            copies: self.cx.spare.in_use(),
            fragments: 0,
        };
        Stats {
            traffic: self.cx.sessions.total_traffic(),
            in_use,
            strangers: self.connector.strangers(),
            links: self.lanes_made,
            ..Stats::default()
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.cx.sessions.iter().skip(1).map(Session::handle)
    }

    pub fn peer_stats(&self, peer: Peer) -> Result<PeerStats, Error> {
        let id = self.cx.sessions.resolve(peer)?;
        let session = &self.cx.sessions[id];
        let held = session.receive_credit.held();
        Ok(PeerStats {
            traffic: session.traffic(),
            transport: session.lane().map(|lane| lane.transport),
            reconnecting: self.connector.is_reconnecting(id),
            unexpected_messages: held.headers as usize,
            unexpected_bytes: held.bytes as usize,
        })
    }

    pub fn posted_receives(&mut self) -> impl Iterator<Item = (OpId, u64)> {
        let (slots, ops) = (self.tagged.name_posted(&mut self.cx), &self.cx.ops);
        slots.map(|slot| (ops.id(slot), ops[slot].request().context))
    }

    pub fn dump(&self, out: &mut impl Write) -> fmt::Result {
        let (ops, messages) = (&self.cx.ops, self.tagged.messages());
        let sessions = self.cx.sessions.iter().skip(1);
        list(
            out,
            "peers",
            sessions.map(|it| format!("{it}: {}", self.state_of(it))),
        )?;
        let posted = self.tagged.posted().map(|slot| &ops[slot]);
        let unnamed = ops.unnamed().waiting();
        let unnamed = unnamed.map(|it| describe_request(&it, State::Posted, it.memory.len()));
        let posted = posted.chain(ops.fresh()).map(describe).chain(unnamed);
        list(out, "posted receives", posted)?;
        let queued = Space::ALL
            .into_iter()
            .flat_map(|space| messages.queue(space).slots());
        let claimed = (messages.select(|_| true).into_iter()).filter(|&it| messages.is_claimed(it));
        let lines = queued.chain(claimed).map(|slot| {
            let message = &messages[slot];
            let data = match message.body {
                Body::Here(_) => "data here",
                Body::Arriving { .. } => "data on its way",
                Body::Rendezvous { .. } => "data with the sender",
                Body::Lost(_) => "data lost",
                Body::Gap => "in place of messages that were lost with a link",
            };
            let claimed = if messages.is_claimed(slot) {
                ", claimed"
            } else {
                ""
            };
            let (source, tag, len) = (message.source, message.envelope.tag, message.len);
            let source = self.cx.sessions[source].handle();
            format!("from {source}, tag {tag:#x}, {len} bytes, {data}{claimed}")
        });
        list(out, "unexpected messages", lines)?;
        let unfinished = ops
            .all_pending()
            .filter(|(_, op)| op.state() != State::Posted);
        list(
            out,
            "unfinished operations",
            unfinished.map(|(_, op)| describe(op)),
        )
    }

    fn state_of(&self, session: &Session) -> String {
        let (credit, queued) = (session.send_credit.left(), session.backlog.len());
        match (session.lane(), session.standing()) {
            (Some(lane), _) if self.connector.is_reconnecting(session.handle().index) => {
                format!(
                    "reconnecting, last over {}, {queued} queued",
                    lane.transport
                )
            }
            (Some(lane), _) if session.link.pause.is_on() => format!(
                "moving from its lane over {}, which needs the peer's polls, {queued} queued",
                lane.transport
            ),
            (Some(lane), _) => format!(
                "linked over {}, credit for {} messages and {} bytes, {queued} queued, {} unacknowledged{}",
                lane.transport,
                credit.headers,
                credit.bytes,
                session.acks.unacknowledged(),
                match session.send_credit.request() {
                    Request::None => "",
                    Request::DueAt(_) | Request::Sent =>
                        "; sends wait until it receives earlier ones",
                    Request::Denied => "; sends fail until it receives earlier ones",
                }
            ),
            _ if self.connector.is_dialling(session.handle().index) => {
                format!("dialling, {queued} queued")
            }
            (_, Standing::Down(cause)) => format!("down: {cause}"),
            (_, Standing::Closed) => "closed".into(),
            (_, Standing::Good) => "no link".into(),
        }
    }
}

fn list(out: &mut impl Write, title: &str, mut lines: impl Iterator<Item = String>) -> fmt::Result {
    let shown: Vec<String> = lines.by_ref().take(LINES).collect();
    let more = lines.count();
    writeln!(out, "{title}: {}", shown.len() + more)?;
    shown
        .iter()
        .try_for_each(|line| writeln!(out, "  {line}"))?;
    if more > 0 {
        writeln!(out, "  and {more} more")
    } else {
        Ok(())
    }
}

fn describe(op: &Op) -> String {
    describe_request(op.request(), op.state(), op.len())
}

fn describe_request(request: &Operation, state: State, len: usize) -> String {
    let peer = request
        .peer
        .map_or("any peer".into(), |peer| peer.to_string());
    let what = match request.kind {
        Kind::Send | Kind::Piece => format!(", tag {:#x}", request.tag),
        Kind::Receive | Kind::ReceiveMany => {
            format!(", tag {:#x}, ignoring {:#x}", request.tag, request.mask)
        }
        _ => String::new(),
    };
    let waits_for = match state {
        State::Queued => "a link, credit, a fence or room on the link",
        State::Posted => "a message",
        State::Exhausted => "its pieces",
        State::Unacknowledged => "an acknowledgement",
        State::Waiting if request.kind == Kind::Send => "a matching receive",
        State::Waiting | State::Withdrawing => "the peer's reply",
        State::Sending | State::Staged => "room on the link",
        State::Receiving | State::Importing | State::Collecting => "data",
        State::Releasing => "the release of its memory",
        State::Done | State::Free => "nothing",
    };
    format!(
        "{:?}, {peer}{what}, {len} bytes, context {:#x}: waits for {waits_for}",
        request.kind, request.context
    )
}
