//! What an endpoint can say about itself: counters, and what it is waiting for.

use std::fmt::{self, Write};

use super::Core;
use super::arrivals::Body;
use super::ops::{Op, State};
use super::overdraft::Plea;
use super::peers::{PeerState, Standing};
use crate::{InUse, Kind, OpId, Stats};

/// The most lines in each list of a dump.
const LINES: usize = 50;

impl Core {
    /// The counters, but for those that the transports keep.
    pub fn stats(&self) -> Stats {
        let gaps = self.arrivals.queues.iter().flat_map(|queue| queue.gaps());
        let in_use = InUse {
            operations: self.ops.live(),
            unexpected_messages: self.arrivals.len() - gaps.count(),
            unexpected_bytes: self.peers.unexpected_bytes(),
            copies: self.spare.in_use(),
            fragments: 0,
        };
        Stats {
            traffic: self.peers.total_traffic(),
            in_use,
            strangers: self.connections.strangers,
            ..Stats::default()
        }
    }

    pub fn posted_receives(&self) -> impl Iterator<Item = (OpId, u64)> {
        let posted = self
            .ops
            .all_pending()
            .filter(|(_, op)| op.state == State::Posted);
        posted.map(|(id, op)| (id, op.request.context))
    }

    pub fn dump(&self, out: &mut impl Write) -> fmt::Result {
        list(
            out,
            "peers",
            self.peers
                .iter()
                .skip(1)
                .map(|peer| format!("{}: {}", name(peer), link_state(peer))),
        )?;
        let posted = self.posted.iter().flat_map(|posted| posted.slots());
        list(
            out,
            "posted receives",
            (posted.map(|slot| &self.ops[slot]).chain(self.ops.fresh())).map(describe),
        )?;
        let unexpected = self.arrivals.queues.iter().flat_map(|queue| queue.slots());
        let claimed = self
            .arrivals
            .iter()
            .filter(|(_, arrival)| arrival.claimed)
            .map(|(slot, _)| slot);
        let messages = unexpected.chain(claimed).map(|slot| {
            let arrival = &self.arrivals[slot];
            let data = match arrival.body {
                Body::Eager(_) | Body::Kept(_) => "data here",
                Body::Arriving { .. } => "data on its way",
                Body::Offer { .. } => "data with the sender",
                Body::Lost(_) => "data lost",
                Body::Gap => "in place of messages that were lost with a link",
            };
            let (source, tag, claimed) = (
                arrival.source,
                arrival.envelope.tag,
                if arrival.claimed { ", claimed" } else { "" },
            );
            format!(
                "from peer {source}, tag {tag:#x}, {} bytes, {data}{claimed}",
                arrival.len
            )
        });
        list(out, "unexpected messages", messages)?;
        let unfinished = self
            .ops
            .all_pending()
            .filter(|(_, op)| op.state != State::Posted);
        list(
            out,
            "unfinished operations",
            unfinished.map(|(_, op)| describe(op)),
        )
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

/// A peer that called this endpoint unasked has no address here.
pub(super) fn name(peer: &PeerState) -> String {
    match &peer.address {
        Some(address) => format!("{} at {address:?}", peer.handle),
        None => peer.handle.to_string(),
    }
}

fn link_state(peer: &PeerState) -> String {
    let link = &peer.link;
    match (link.id, peer.standing) {
        (Some(id), _) => format!(
            "linked over {}, credit for {} messages and {} bytes, {} queued, {} unacknowledged{}",
            id.transport,
            link.credit.headers,
            link.credit.bytes,
            link.queued,
            link.ledger.sent - link.ledger.acknowledged,
            match link.plea {
                Plea::None => "",
                Plea::DueAt(_) | Plea::Unanswered => "; sends wait until it receives earlier ones",
                Plea::Refused => "; sends fail until it receives earlier ones",
            }
        ),
        _ if peer.dial.is_some() => format!("dialling, {} queued", link.queued),
        (_, Standing::Down(cause)) => format!("down: {cause}"),
        (_, Standing::Closed) => "closed".into(),
        (_, Standing::Good) => "no link".into(),
    }
}

fn describe(op: &Op) -> String {
    let request = &op.request;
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
    let waits_for = match op.state {
        State::Queued => "a link, credit, a fence or room on the link",
        State::Posted => "a message",
        State::Exhausted => "its pieces",
        State::Unacknowledged => "an acknowledgement",
        State::Waiting if request.kind == Kind::Send => "a matching receive",
        State::Waiting | State::Withdrawing => "the peer's reply",
        State::Sending => "room on the link",
        State::Receiving | State::Transferring | State::Collecting => "data",
        State::Releasing => "the release of its memory",
        State::Done | State::Free => "nothing",
    };
    format!(
        "{:?}, {peer}{what}, {} bytes, context {:#x}: waits for {waits_for}",
        request.kind, op.len, request.context
    )
}
