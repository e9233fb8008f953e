//! All of an endpoint's sessions: finding them, their aliases, their news, and freeing them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;

use super::name::Identity;
use super::{Credit, Room, SELF, Session, SessionId, Standing};
use crate::protocol::frame::{Frame, Outcome, Transfer, Violation};
use crate::protocol::lane::Lane;
use crate::{Address, Error, Event, Peer, Traffic};

/// How many departed peers are remembered. Until then one that comes back keeps its handle, and a
/// message from one can still be given back.
const REMEMBERED: usize = 1024;

#[derive(Debug)]
struct Entry {
    session: Session,
    /// False once its handle is stale. Its messages may still wait.
    is_live: bool,
    /// The number of its last place among the departed.
    departure: u64,
    /// How often this entry has been freed.
    reuses: u32,
}

#[derive(Debug)]
pub struct Sessions {
    entries: Vec<Entry>,
    free: Vec<SessionId>,
    by_instance: HashMap<u64, SessionId>,
    /// Handles made from `HOST:PORT`, and callers that could be, by where they listen.
    by_socket: HashMap<SocketAddr, SessionId>,
    /// The handles that have ever been aliases.
    aliases: Vec<SessionId>,
    /// The sessions with work to do.
    dirty: Vec<SessionId>,
    /// Peers that have gone and may be freed, oldest first, each with the number of its departure.
    departed: VecDeque<(SessionId, u64)>,
    departures: u64,
    events: VecDeque<Event>,
    most_events: usize,
    /// The room for unexpected messages.
    cap: Arc<Room>,
    /// The traffic of forgotten peers.
    forgotten: Traffic,
    /// The generation of a new handle.
    brand: NonZeroU32,
}

/// Handles.
impl Sessions {
    pub fn new(cap: Arc<Room>, most_events: usize, brand: u32) -> Sessions {
        Sessions {
            entries: Vec::new(),
            free: Vec::new(),
            by_instance: HashMap::default(),
            by_socket: HashMap::default(),
            aliases: Vec::new(),
            dirty: Vec::new(),
            departed: VecDeque::new(),
            departures: 0,
            events: VecDeque::new(),
            most_events,
            cap,
            forgotten: Traffic::default(),
            brand: NonZeroU32::new(brand).unwrap_or(NonZeroU32::MIN),
        }
    }

    pub fn add(&mut self) -> SessionId {
        let Some(id) = self.free.pop() else {
            let (index, generation) = (self.entries.len() as u32, self.brand);
            self.entries.push(Entry {
                session: Session::new(Peer { index, generation }, &self.cap),
                is_live: true,
                departure: 0,
                reuses: 0,
            });
            return index;
        };
        let entry = &mut self.entries[id as usize];
        (entry.session, entry.is_live) = (Session::new(entry.session.handle, &self.cap), true);
        id
    }

    /// One that no handle names, and that no list shows.
    pub fn add_hidden(&mut self) -> SessionId {
        let id = self.add();
        self.entries[id as usize].is_live = false;
        id
    }

    /// The session that a rail serves, or else the one given.
    pub fn trunk_of(&self, id: SessionId) -> SessionId {
        self[id].link.trunk.unwrap_or(id)
    }

    /// The session for an address, which names `instance` if it has a token.
    pub fn for_address(&mut self, address: &Address, instance: Option<u64>) -> SessionId {
        let known = match instance {
            Some(instance) => self.with_instance(instance),
            None => address.sockets.iter().find_map(|&it| self.listening_at(it)),
        };
        let id = known.unwrap_or_else(|| self.add());
        match instance {
            Some(instance) => self.bind(id, instance),
            None => (self.by_socket).extend(address.sockets.iter().map(|&socket| (socket, id))),
        }
        self[id].name.add_address(address);
        id
    }

    pub fn with_instance(&self, instance: u64) -> Option<SessionId> {
        self.by_instance.get(&instance).copied()
    }

    pub fn listening_at(&self, socket: SocketAddr) -> Option<SessionId> {
        self.by_socket.get(&socket).copied()
    }

    /// A caller has said where it listens. A handle made from that `HOST:PORT` keeps it.
    pub fn note_listener(&mut self, id: SessionId, socket: SocketAddr) {
        if self
            .listening_at(socket)
            .is_none_or(|old| !self[old].name.is_host_and_port())
        {
            self.by_socket.insert(socket, id);
        }
    }

    /// Records which instance a session is with.
    pub fn bind(&mut self, id: SessionId, instance: u64) {
        if self[id].name.instance() != Some(instance) {
            self.set_identity(id, Identity::Instance(instance));
            self.by_instance.insert(instance, id);
        }
    }

    fn set_identity(&mut self, id: SessionId, identity: Identity) {
        if let Some(old) = self[id].name.instance() {
            self.by_instance.remove(&old);
            self[id].sequence.forget_history();
        }
        self[id].name.set_identity(identity);
    }

    /// It finds a stale handle too, until its entry is freed.
    #[inline(always)]
    pub fn get(&self, peer: Peer) -> Option<&Session> {
        Some(&self.entries.get(peer.index())?.session).filter(|it| it.handle.is(peer))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Session> {
        Some(&mut self.entries.get_mut(peer.index())?.session).filter(|it| it.handle.is(peer))
    }

    /// The session that operations on `peer` go to.
    #[inline]
    pub fn resolve(&self, peer: Peer) -> Result<SessionId, Error> {
        let entry = self.entries.get(peer.index());
        let entry = entry.filter(|it| it.session.handle == peer && it.is_live);
        match entry.ok_or(Error::StaleHandle)?.session.name.identity() {
            Identity::Alias(id) => Ok(id),
            _ => Ok(peer.index),
        }
    }

    /// Whether this endpoint made the handle, even if it is stale now.
    pub fn once_had(&self, peer: Peer) -> bool {
        self.entries.get(peer.index()).is_some_and(|entry| {
            let generation = entry.session.handle.generation.get();
            generation.wrapping_sub(peer.generation.get()) <= entry.reuses
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        (self.entries.iter()).filter_map(|entry| entry.is_live.then_some(&entry.session))
    }

    pub fn ids(&self) -> Vec<SessionId> {
        self.iter().map(|session| session.handle.index).collect()
    }

    /// With those of forgotten peers.
    pub fn unexpected_bytes(&self) -> usize {
        let held = self
            .entries
            .iter()
            .map(|it| it.session.receive_credit.held().bytes);
        held.sum::<u64>() as usize
    }

    pub fn total_traffic(&self) -> Traffic {
        let mut total = self.forgotten;
        self.iter()
            .for_each(|session| total.add(&session.traffic()));
        total
    }
}

/// Aliases.
impl Sessions {
    fn aliases_that_are(&self, identity: Identity) -> Vec<SessionId> {
        let aliases = self.aliases.iter().copied();
        aliases
            .filter(|&it| self[it].name.identity() == identity)
            .collect()
    }

    pub fn aliases_of(&self, id: SessionId) -> Vec<SessionId> {
        self.aliases_that_are(Identity::Alias(id))
    }

    /// The handles that were aliases of this session's instance, and have found no other since.
    pub fn former_aliases_of(&self, id: SessionId) -> Vec<SessionId> {
        let identity = self[id].name.instance().map(Identity::FormerAlias);
        identity.map_or_else(Vec::new, |it| self.aliases_that_are(it))
    }

    /// Makes a handle with no lane or dial an alias, and gives `id` its backlog and its debts.
    pub fn make_alias(&mut self, alias: SessionId, id: SessionId) {
        debug_assert!(alias != id && self[alias].lane.is_none() && !self[id].name.is_alias());
        for handle in [alias].into_iter().chain(self.aliases_of(alias)) {
            self.set_identity(handle, Identity::Alias(id));
            if self[id].lane.is_some() {
                self[handle].standing = Standing::Good;
            }
        }
        if !self.aliases.contains(&alias) {
            self.aliases.push(alias);
        }
        let old = &mut self[alias];
        let (backlog, unsent) = (std::mem::take(&mut old.backlog), old.sequence.sent_before());
        let unreported = old.acks.take_unreported();
        old.sequence.forget_history();
        let session = &mut self[id];
        session.backlog.append(backlog);
        session.sequence.count_unsent(unsent);
        session.acks.note_unreported(unreported);
        session.close_express();
        self.mark_dirty(id);
    }

    /// A session has lost its lane or its dial, so its aliases stand alone again. Each takes along
    /// any loss that no flush has reported.
    pub fn release_aliases(&mut self, id: SessionId) {
        let (instance, unreported) = (self[id].name.instance(), self[id].acks.unreported());
        for alias in self.aliases_of(id) {
            self.set_identity(
                alias,
                instance.map_or(Identity::Unknown, Identity::FormerAlias),
            );
            self[alias].acks.note_unreported(unreported);
        }
    }
}

/// News and departures.
impl Sessions {
    /// Records how a session stands, for each of its handles, and reports what is news.
    pub fn set_standing(&mut self, id: SessionId, standing: Standing) {
        let handles = [id].into_iter().chain(self.aliases_of(id));
        for handle in handles.filter(|&it| it != SELF) {
            let session = &mut self[handle];
            let peer = session.handle;
            let event = match (std::mem::replace(&mut session.standing, standing), standing) {
                (Standing::Down(_), Standing::Down(_)) | (_, Standing::Good) => continue,
                (_, Standing::Down(cause)) => {
                    crate::log::info!("{session} is down: {cause}");
                    session.introduce_by_address();
                    Event::PeerDown { peer, cause }
                }
                (_, Standing::Closed) => Event::PeerClosed { peer },
            };
            // A user who never looks must not lose memory to a peer that keeps coming and going.
            if self.events.len() >= self.most_events {
                self.events.pop_front();
            }
            self.events.push_back(event);
        }
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn is_live(&self, id: SessionId) -> bool {
        self.entries[id as usize].is_live
    }

    /// Makes a handle stale. Its messages keep it as their source.
    pub fn retire(&mut self, id: SessionId) {
        debug_assert!(self[id].lane.is_none() && self.aliases_of(id).is_empty());
        if std::mem::take(&mut self.entries[id as usize].is_live) {
            self.set_identity(id, Identity::Unknown);
            self.by_socket.retain(|_, other| *other != id);
            self.aliases.retain(|&other| other != id);
            self.forgotten.add(&self[id].traffic());
        }
    }

    /// Lets an entry be used again.
    pub fn free(&mut self, id: SessionId) {
        self.retire(id);
        let entry = &mut self.entries[id as usize];
        (entry.departure, entry.reuses) = (0, entry.reuses.saturating_add(1));
        let generation = &mut entry.session.handle.generation;
        *generation = generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        self.free.push(id);
    }

    /// Lists a peer as the latest to have gone.
    pub fn note_departure(&mut self, id: SessionId) {
        self.departures += 1;
        self.entries[id as usize].departure = self.departures;
        self.departed.push_back((id, self.departures));
    }

    /// Takes the first to have gone off the list, if too many have gone since.
    pub fn pop_departed(&mut self) -> Option<SessionId> {
        while self.departed.len() > REMEMBERED {
            let (id, departure) = self.departed.pop_front()?;
            if self.entries[id as usize].departure == departure {
                return Some(id);
            }
        }
        None
    }
}

/// Work to do.
impl Sessions {
    #[inline(always)]
    pub fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    #[inline]
    pub fn mark_dirty(&mut self, id: SessionId) {
        if !std::mem::replace(&mut self[id].is_dirty, true) {
            self.dirty.push(id);
        }
    }

    /// The sessions with work, oldest first. Those that are marked later go to the end.
    pub fn dirty(&self) -> &[SessionId] {
        &self.dirty
    }

    /// One of them has been served. If it `has_more`, it goes to the end.
    pub fn served(&mut self, id: SessionId, has_more: bool) {
        self[id].is_dirty = false;
        if has_more {
            self.mark_dirty(id);
        }
    }

    /// The first `count` have been served.
    pub fn end_round(&mut self, count: usize) {
        self.dirty.drain(..count);
    }

    pub fn reply(&mut self, id: SessionId, frame: Frame) {
        self[id].replies.push(frame);
        self.mark_dirty(id);
    }

    /// Ends a transfer that the peer began, and that has no operation here.
    pub fn answer(&mut self, id: SessionId, transfer: u64, outcome: Outcome) {
        let transfer = Transfer {
            id: transfer,
            to_origin: true,
        };
        self.reply(id, Frame::Fin { transfer, outcome });
    }

    #[inline(never)]
    pub fn ack_soon(&mut self, id: SessionId) {
        self[id].receive_credit.resize();
        self[id].replies.ack_soon();
        self.mark_dirty(id);
    }

    /// A receipt for a lane's bytes leaves with the next operation, or by itself once it is due.
    pub fn owe_receipt(&mut self, reader: &Lane) {
        match reader.is_receipt_due() {
            true => self.ack_soon(reader.session()),
            false => self[reader.session()].close_short_paths(),
        }
    }

    /// Counts one of the peer's numbered frames.
    pub fn applied(&mut self, id: SessionId, result: Result<(), Error>, ack: bool) {
        let number = self[id].replies.count_applied(1);
        if let Err(error) = result {
            self.reply(
                id,
                Frame::Nack {
                    number,
                    outcome: Outcome::of(error),
                },
            );
        }
        if ack {
            self.ack_soon(id);
        }
    }

    /// Returns whether credit is due.
    #[inline(always)]
    fn ack_if_credit_is_due(&mut self, id: SessionId) -> bool {
        let is_due = self[id].receive_credit.is_due();
        if is_due {
            self.ack_soon(id);
        }
        is_due
    }

    // These three are those of the session's credit. The last two return whether an `Ack` is due.

    #[inline(always)]
    pub fn hold_credit(&mut self, id: SessionId, len: usize) -> Result<(), Violation> {
        self[id].receive_credit.hold(len)?;
        self.ack_if_credit_is_due(id);
        Ok(())
    }

    #[inline(always)]
    pub fn free_credit(&mut self, id: SessionId, credit: Credit) -> bool {
        self[id].receive_credit.free(credit);
        self.ack_if_credit_is_due(id)
    }

    #[inline(always)]
    pub fn pass_credit(&mut self, id: SessionId, credit: Credit) -> bool {
        self[id].receive_credit.pass(credit);
        self.ack_if_credit_is_due(id)
    }

    /// A put's notification holds a header's credit until it is reaped, or turns out to have none.
    #[cold]
    pub fn free_notification(&mut self, peer: Option<Peer>) {
        if let Some(peer) = peer.filter(|&peer| self.get(peer).is_some()) {
            self.free_credit(peer.index, Credit::one(0));
        }
    }

    /// A notification has become ready. Its user gets until the next request but one to free its credit.
    #[inline(never)]
    pub fn expect_reaping(&mut self, peer: Option<Peer>) {
        if let Some(peer) = peer.filter(|&peer| self.get(peer).is_some())
            && let Some(starvation) = self[peer.index].receive_credit.starvation()
        {
            starvation.repeated = false;
        }
    }

    /// A send waits for credit.
    pub fn stall(&mut self, id: SessionId) {
        if self[id].send_credit.stall() {
            self[id].counts.credit_stalls += 1;
            self.reply(id, Frame::CreditRequest);
        }
    }
}

impl Index<SessionId> for Sessions {
    type Output = Session;

    #[inline(always)]
    fn index(&self, id: SessionId) -> &Session {
        &self.entries[id as usize].session
    }
}

impl IndexMut<SessionId> for Sessions {
    #[inline(always)]
    fn index_mut(&mut self, id: SessionId) -> &mut Session {
        &mut self.entries[id as usize].session
    }
}
