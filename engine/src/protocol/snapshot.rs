//! The protocol's part of a look: envelopes and counts, and never a payload, side data or a key.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

use super::Protocol;
use super::operations::State as Stage;
use super::session::{SELF, Session, Standing};
use crate::inspect::{Action, Envelope, Link, Matching, Need, PeerState, Pending, State};
use crate::operation::flag;
use crate::types::Space;
use crate::{Kind, Operation, Peer};

/// The most operations and messages that are listed, the most messages of one peer, and how many are
/// looked at to find those. They bound the time for which a look holds up a poll.
const MOST_LISTED: usize = 256;
const MESSAGES_PER_PEER: usize = 8;
const MESSAGES_SEARCHED: usize = 1 << 16;

impl Protocol {
    #[inline]
    pub fn sends(&self) -> u64 {
        self.cx.sizes.total()
    }

    pub fn id_of(&self, peer: Peer) -> Option<u64> {
        let session = self.cx.sessions.resolve(peer).ok()?;
        self.cx.sessions[session].name.instance()
    }

    /// With its `busiest` peers besides those that matter. A call waits for the `awaited` context.
    pub fn snapshot(&mut self, busiest: usize, awaited: Option<u64>) -> State {
        let mut state = State {
            sizes: self.cx.sizes.to_vec(),
            is_closing: self.cx.is_closing(),
            messages: self.list_messages(),
            ..State::default()
        };
        if let Some(filter) = self.last_probe.take() {
            state.operations.push(Pending {
                action: Action::Probe,
                envelope: Envelope {
                    space: Some(Matching::Tagged),
                    peer: filter.from.map(|it| self.index_of(it)),
                    tag: filter.tag.0,
                    ignore: filter.ignore,
                    ..Envelope::default()
                },
                ..Pending::default()
            });
        }
        let posted = self.list_operations(&mut state, awaited);
        self.list_peers(&mut state, busiest, &posted);
        state
    }

    /// Whom the program waits for: the peer of the operation with the `context` that a call waits for,
    /// or else those that its `collectives` wait for, or else all that it may be waiting for.
    pub fn awaited_peers(
        &self,
        context: Option<u64>,
        collectives: impl Iterator<Item = Peer>,
    ) -> Vec<u32> {
        let mut peers = Vec::from_iter(collectives.filter(|_| context.is_none()));
        if peers.is_empty() {
            let peer_of = |it: &Operation| {
                let is_awaited = context.is_none_or(|context| context == it.context);
                it.peer.filter(|_| is_awaited && !it.has(flag::HIDDEN))
            };
            let ops = &self.cx.ops;
            peers.extend(ops.all_pending().filter_map(|it| peer_of(it.1.request())));
            peers.extend(ops.unnamed().waiting().filter_map(|it| peer_of(&it)));
        }
        if peers.is_empty() && context.is_none() {
            let full = self.cx.sessions.iter().filter(|it| is_out_of_credit(it));
            peers.extend(full.map(Session::handle));
            peers.extend(self.last_probe.and_then(|it| it.from));
        }
        peers.into_iter().map(|it| self.index_of(it)).collect()
    }

    fn index_of(&self, peer: Peer) -> u32 {
        self.cx.sessions.resolve(peer).unwrap_or(peer.index)
    }

    /// Returns how many receives are posted for each peer.
    fn list_operations(&self, state: &mut State, awaited: Option<u64>) -> HashMap<u32, usize> {
        let (mut posted, mut listed) = (HashMap::default(), HashSet::default());
        let mut add = |request: &Operation, stage, len| {
            let Some(mut pending) = describe(request, stage, len) else {
                return;
            };
            if stage == Stage::Posted {
                state.posted += 1;
                if let Some(peer) = pending.envelope.peer {
                    *posted.entry(peer).or_default() += 1;
                }
            } else {
                state.unfinished += 1;
            }
            pending.is_awaited = awaited == Some(request.context);
            if listed.len() >= MOST_LISTED && !pending.is_awaited {
                state.is_cut = true;
            } else if listed.insert(pending) {
                state.operations.push(pending);
            }
        };
        let (mut steps, mut is_copying) = (0u64, false);
        for (_, op) in self.cx.ops.all_pending() {
            if matches!(op.state(), Stage::Sending | Stage::Receiving) {
                steps = steps.wrapping_add(op.cursor() as u64);
            }
            is_copying |= op.is_moving();
            add(op.request(), op.state(), op.len());
        }
        (self.cx.ops.unnamed().waiting()).for_each(|it| add(&it, Stage::Posted, it.memory.len()));
        (state.steps, state.is_copying) = (steps, is_copying);
        posted
    }

    fn list_messages(&self) -> Vec<Envelope> {
        let messages = self.tagged.messages();
        let (mut listed, mut counts) = (Vec::new(), HashMap::<u32, usize>::default());
        let slots = Space::USERS
            .iter()
            .flat_map(|&it| messages.queue(it).slots());
        for message in slots.take(MESSAGES_SEARCHED).map(|slot| &messages[slot]) {
            let envelope = Envelope {
                space: Some(matching(message.envelope.space)),
                peer: Some(message.source),
                tag: message.envelope.tag,
                len: message.len,
                ..Envelope::default()
            };
            let count = counts.entry(message.source).or_default();
            let has_room = *count < MESSAGES_PER_PEER && listed.len() < MOST_LISTED;
            if has_room && !message.is_gap() && listed.last() != Some(&envelope) {
                *count += 1;
                listed.push(envelope);
            }
        }
        listed
    }

    fn list_peers(&self, state: &mut State, busiest: usize, posted: &HashMap<u32, usize>) {
        let envelopes = (state.operations.iter().map(|it| &it.envelope)).chain(&state.messages);
        let named = HashSet::from_iter(envelopes.filter_map(|it| it.peer));
        let (mut troubled, mut others) = (0, Vec::new());
        for session in self.cx.sessions.iter() {
            let (index, traffic) = (session.handle().index, session.traffic());
            let link = self.link_of(session);
            let is_troubled =
                !matches!(link, Link::None | Link::Up | Link::Closed) || is_out_of_credit(session);
            troubled += usize::from(is_troubled);
            let operations =
                traffic.messages_sent + traffic.messages_received + traffic.rma_started;
            if named.contains(&index) || is_troubled && troubled <= MOST_LISTED {
                state.peers.push(self.describe_peer(session, posted));
            } else if operations > 0 || index != SELF && link != Link::None {
                let bytes =
                    (traffic.bytes_sent + traffic.rma_bytes).wrapping_add(traffic.bytes_received);
                others.push((Reverse((bytes, operations)), index));
            }
        }
        others.sort_unstable();
        let others = others
            .iter()
            .take(busiest)
            .map(|it| &self.cx.sessions[it.1]);
        (state.peers).extend(others.map(|it| self.describe_peer(it, posted)));
    }

    fn link_of(&self, session: &Session) -> Link {
        let is_dialling = || self.connector.is_dialling(session.handle().index);
        match session.standing() {
            _ if self.connector.is_reconnecting(session.handle().index) => Link::Reconnecting,
            _ if session.link.pause.is_on() => Link::Moving,
            _ if session.lane().is_some() => Link::Up,
            _ if is_dialling() && session.counts.links > 0 => Link::Reconnecting,
            _ if is_dialling() => Link::Dialling,
            Standing::Down(_) => Link::Down,
            Standing::Closed => Link::Closed,
            Standing::Good => Link::None,
        }
    }

    fn describe_peer(&self, session: &Session, posted: &HashMap<u32, usize>) -> PeerState {
        let (index, address) = (session.handle().index, session.name.address());
        PeerState {
            index,
            id: session.name.instance(),
            own_rank: session.name.label().and_then(|it| it.rank),
            socket: address.and_then(|it| it.sockets().first().copied()),
            link: self.link_of(session),
            cause: match session.standing() {
                Standing::Down(cause) => Some(cause.to_string()),
                _ => None,
            },
            transport: session.last_transport.map(|it| it.to_string()),
            is_out_of_credit: is_out_of_credit(session),
            queued: session.backlog.len(),
            posted: posted.get(&index).map_or(0, |it| *it),
            unexpected: session.receive_credit.held().headers as usize,
            traffic: session.traffic(),
            ..PeerState::default()
        }
    }
}

fn is_out_of_credit(session: &Session) -> bool {
    session.send_credit.is_granted() && !session.send_credit.covers(0)
}

fn matching(space: Space) -> Matching {
    match space {
        Space::Tagged => Matching::Tagged,
        Space::Untagged => Matching::Untagged,
        Space::Collective => Matching::Collective,
    }
}

/// `None` for what the engine does on a peer's behalf.
fn describe(request: &Operation, stage: Stage, len: usize) -> Option<Pending> {
    let action = match request.kind {
        Kind::Send => Action::Send,
        _ if request.has(flag::HIDDEN) => return None,
        Kind::Receive | Kind::ReceiveMany | Kind::Piece => Action::Receive,
        Kind::Put => Action::Put,
        Kind::Get => Action::Get,
        Kind::Atomic | Kind::FetchAtomic => Action::Atomic,
        Kind::Flush | Kind::Fence => Action::Flush,
        Kind::Recall => Action::Recall,
        Kind::Peek | Kind::Discard | Kind::RemotePut => return None,
    };
    // Any other operation has a region's key in the place of a tag.
    let is_message = matches!(action, Action::Send | Action::Receive);
    Some(Pending {
        action,
        envelope: Envelope {
            space: is_message.then(|| matching(request.space())),
            peer: request.peer.map(|it| it.index),
            tag: if is_message { request.tag } else { 0 },
            ignore: if stage == Stage::Posted {
                request.mask
            } else {
                0
            },
            communicator: None,
            len,
        },
        need: match stage {
            Stage::Posted => Need::Message,
            Stage::Queued => Need::Turn,
            Stage::Waiting if action == Action::Send => Need::Receive,
            Stage::Sending | Stage::Staged | Stage::Releasing => Need::Room,
            Stage::Receiving | Stage::Importing | Stage::Collecting | Stage::Exhausted => {
                Need::Data
            }
            _ => Need::Reply,
        },
        is_awaited: false,
    })
}
