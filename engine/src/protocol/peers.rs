//! Who the peers are. A peer is known by its instance id, never by where it connects from.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;

use super::Core;
use super::dial::Dial;
use super::frame::Frame;
use super::gaps::History;
use super::hello::instance_of;
use super::link::{Credit, Link};
use crate::wire::{Parting, Wire};
use crate::{Address, Cause, Error, Peer, PeerStats, Traffic};

/// How a peer's last link or dial ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Good,
    Down(Cause),
    Closed,
}

impl Standing {
    /// What waiting for such a peer ends with.
    pub fn error(self) -> Option<Error> {
        match self {
            Standing::Good => None,
            Standing::Down(cause) => Some(Error::PeerDown(cause)),
            Standing::Closed => Some(Error::PeerClosed),
        }
    }
}

#[derive(Debug)]
pub(super) struct PeerState {
    pub handle: Peer,
    pub link: Link,
    /// What is left of the room for its unexpected messages, which outlast a link.
    pub room: Credit,
    /// How much room it has been lent beyond the cap.
    pub debt: Credit,
    pub traffic: Traffic,
    /// Whether it is on the list of peers with work to do.
    pub dirty: bool,

    pub live: bool,
    /// The number of its last entry among the departed.
    pub departure: u64,
    /// How often its index has been freed.
    reuses: u32,
    /// How to dial it. An unknown sender has none.
    pub address: Option<Address>,
    /// The latest other address that has been given for this incarnation, for when that fails.
    pub other_address: Option<Box<Address>>,
    pub instance: Option<u64>,
    /// The other handle of the same endpoint, while that has the link or the dial.
    pub leader: Option<u32>,
    /// The incarnation of its last leader, until it has another leader or an instance of its own.
    pub once_followed: Option<u64>,
    pub no_connect: bool,
    pub firewalled: bool,
    pub standing: Standing,
    pub history: History,
    pub dial: Option<Box<Dial>>,
    /// Its dials numbered up to this were given up or already used.
    pub void_dials: u64,
    /// A write that was refused or lost, for the next flush to report.
    pub unreported: Option<Error>,
}

impl PeerState {
    /// Whether the handle means whoever listens at an address, rather than one incarnation.
    pub fn is_named(&self) -> bool {
        self.address
            .as_ref()
            .is_some_and(|address| address.token.is_none())
    }

    /// Whether the one incarnation that it names said goodbye, and no follower has reached it since.
    pub fn has_left(&self) -> bool {
        self.standing == Standing::Closed && !self.is_named() && self.dial.is_none()
    }

    /// What its unexpected messages take.
    pub fn held(&self, cap: Credit) -> Credit {
        cap + self.debt - self.room
    }

    #[inline(always)]
    pub fn count_arrivals(&mut self, messages: Credit) {
        self.link.arrived.count(messages.headers);
        self.traffic.messages_received += messages.headers;
        self.traffic.bytes_received = self.traffic.bytes_received.wrapping_add(messages.bytes);
    }

    /// Frees room for the peer. Returns whether it should be told now.
    #[inline(always)]
    pub fn owe_credit(&mut self, freed: Credit) -> bool {
        self.link.owed.headers += freed.headers;
        self.link.owed.bytes += freed.bytes;
        self.owes_credit()
    }

    /// Credit goes back in batches, which shrink with the room so that the peer never starves.
    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        self.link.owed.headers * 4 > self.room.headers || self.link.owed.bytes * 4 > self.room.bytes
    }
}

#[derive(Debug)]
pub(super) struct Peers {
    states: Vec<PeerState>,
    free: Vec<u32>,
    pub by_instance: HashMap<u64, u32>,
    /// Peers made from `HOST:PORT`, and callers that could be, by where they listen.
    pub by_name: HashMap<SocketAddr, u32>,
    /// The handles that have ever had a leader.
    pub followers: Vec<u32>,
    /// The peers with work to do.
    pub dirty: Vec<u32>,
    /// The room that each peer starts with.
    pub cap: Credit,
    /// The traffic of forgotten peers.
    forgotten: Traffic,
    /// The generation of a new handle.
    brand: NonZeroU32,
}

impl Peers {
    pub fn new(cap: Credit, brand: u32) -> Peers {
        let (by_instance, by_name) = Default::default();
        Peers {
            states: Vec::new(),
            free: Vec::new(),
            by_instance,
            by_name,
            followers: Vec::new(),
            dirty: Vec::new(),
            cap,
            forgotten: Traffic::default(),
            brand: NonZeroU32::new(brand).unwrap_or(NonZeroU32::MIN),
        }
    }

    pub fn add(&mut self) -> u32 {
        let handle = match self.free.pop() {
            Some(index) => self[index].handle,
            None => Peer {
                index: self.states.len() as u32,
                generation: self.brand,
            },
        };
        let state = PeerState {
            handle,
            link: Link::default(),
            room: self.cap,
            debt: Credit::default(),
            traffic: Traffic::default(),
            dirty: false,
            live: true,
            departure: 0,
            reuses: self.states.get(handle.index()).map_or(0, |old| old.reuses),
            address: None,
            other_address: None,
            instance: None,
            leader: None,
            once_followed: None,
            no_connect: false,
            firewalled: false,
            standing: Standing::Good,
            history: History::default(),
            dial: None,
            void_dials: 0,
            unreported: None,
        };
        match self.states.get_mut(handle.index()) {
            Some(place) => *place = state,
            None => self.states.push(state),
        }
        handle.index
    }

    /// Makes a handle stale. Its messages keep it as their source.
    pub fn retire(&mut self, index: u32) {
        self.bind(index, None);
        self.by_name.retain(|_, named| *named != index);
        self.followers.retain(|&follower| follower != index);
        let state = &mut self.states[index as usize];
        self.forgotten.add(&std::mem::take(&mut state.traffic));
        state.live = false;
    }

    /// Lets a retired peer's index be used again.
    pub fn free(&mut self, index: u32) {
        let state = &mut self.states[index as usize];
        (state.departure, state.reuses) = (0, state.reuses.saturating_add(1));
        state.handle.generation = state
            .handle
            .generation
            .checked_add(1)
            .unwrap_or(NonZeroU32::MIN);
        self.free.push(index);
    }

    /// Whether this endpoint made the handle, even if it is stale now.
    pub fn once_had(&self, peer: Peer) -> bool {
        self.states.get(peer.index()).is_some_and(|state| {
            let age = (state.handle.generation.get()).wrapping_sub(peer.generation.get());
            age <= state.reuses
        })
    }

    /// Records which incarnation a peer is.
    pub fn bind(&mut self, index: u32, instance: Option<u64>) {
        let state = &mut self.states[index as usize];
        if state.instance != instance {
            if let Some(old) = std::mem::replace(&mut state.instance, instance) {
                self.by_instance.remove(&old);
                (state.history, state.other_address) = (History::default(), None);
            }
            self.by_instance
                .extend(instance.map(|instance| (instance, index)));
            (state.void_dials, state.firewalled, state.once_followed) = (0, false, None);
        }
    }

    #[inline(always)]
    pub fn get(&self, peer: Peer) -> Option<&PeerState> {
        self.states
            .get(peer.index())
            .filter(|state| state.handle == peer)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut PeerState> {
        self.states
            .get_mut(peer.index())
            .filter(|state| state.handle == peer)
    }

    /// The index that stands for `peer`: its leader's, or else its own.
    #[inline]
    pub fn resolve(&self, peer: Peer) -> Result<u32, Error> {
        let state = self
            .get(peer)
            .filter(|state| state.live)
            .ok_or(Error::StaleHandle)?;
        Ok(state.leader.unwrap_or(peer.index))
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.states.iter().filter(|state| state.live)
    }

    #[inline]
    pub fn mark_dirty(&mut self, index: u32) {
        if !std::mem::replace(&mut self[index].dirty, true) {
            self.dirty.push(index);
        }
    }

    /// Queues a frame that needs no credit.
    pub fn reply(&mut self, index: u32, frame: Frame) {
        self[index].link.control.push_back(frame);
        self.mark_dirty(index);
    }

    /// With those of forgotten peers.
    pub fn unexpected_bytes(&self) -> usize {
        let held = self.states.iter().map(|state| state.held(self.cap).bytes);
        held.sum::<u64>() as usize
    }

    pub fn total_traffic(&self) -> Traffic {
        let mut total = self.forgotten;
        self.iter().for_each(|state| total.add(&state.traffic));
        total
    }
}

impl Index<u32> for Peers {
    type Output = PeerState;

    #[inline(always)]
    fn index(&self, index: u32) -> &PeerState {
        &self.states[index as usize]
    }
}

impl IndexMut<u32> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut PeerState {
        &mut self.states[index as usize]
    }
}

impl Core {
    /// The handle for an address. The same endpoint gives the same handle, even if it called first.
    pub fn peer(&mut self, address: &Address) -> Peer {
        let instance = address.token.as_ref().map(instance_of);
        let known = match instance {
            Some(instance) => self.peers.by_instance.get(&instance),
            None => address
                .sockets
                .iter()
                .find_map(|socket| self.peers.by_name.get(socket)),
        };
        let index = known.copied().unwrap_or_else(|| self.peers.add());
        match instance {
            Some(_) => self.peers.bind(index, instance),
            None => self
                .peers
                .by_name
                .extend(address.sockets.iter().map(|&socket| (socket, index))),
        }
        let state = &mut self.peers[index];
        state.firewalled |= address.firewalled;
        if state.address.get_or_insert_with(|| address.clone()) != address && instance.is_some() {
            state.other_address = Some(Box::new(address.clone()));
        }
        state.handle
    }

    /// The handle that completions use for `peer`.
    pub fn canonical(&self, peer: Peer) -> Result<Peer, Error> {
        Ok(self.peers[self.peers.resolve(peer)?].handle)
    }

    pub fn connect(&mut self, wire: &mut impl Wire, peer: Peer) -> Result<(), Error> {
        let index = self.peers.resolve(peer)?;
        if self.closing {
            return Err(Error::Closed);
        }
        self.check_reachable(index, self.may_dial_peer(peer))?;
        if self.peers[index].link.id.is_none() {
            self.dial_now(wire, index);
        }
        Ok(())
    }

    pub fn set_no_connect(
        &mut self,
        wire: &mut impl Wire,
        peer: Peer,
        no_connect: bool,
    ) -> Result<(), Error> {
        let leader = self.peers.resolve(peer)?;
        self.peers[peer.index].no_connect = no_connect;
        let dial = self.peers[leader].dial.as_ref();
        if no_connect && dial.is_some_and(|dial| leader == peer.index || dial.begun_by == peer) {
            match self.peers.handles_of(leader).len() {
                1 => self.stop_dialling(wire, leader, Error::NotConnected),
                // A follower's receives would wait on a handle that nothing dials for.
                _ => self.end_link(wire, leader, Parting::Reset, Error::NotConnected),
            }
        }
        Ok(())
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.peers.iter().skip(1).map(|state| state.handle)
    }

    pub fn peer_stats(&self, peer: Peer) -> Result<PeerStats, Error> {
        let state = &self.peers[self.peers.resolve(peer)?];
        Ok(PeerStats {
            traffic: state.traffic,
            transport: state.link.id.map(|link| link.transport),
            unexpected_messages: state.held(self.peers.cap).headers as usize,
            unexpected_bytes: state.held(self.peers.cap).bytes as usize,
        })
    }
}
