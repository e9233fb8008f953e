//! An endpoint's view of its address vector: from `fi_addr_t` to the engine's peer, and back.

use std::collections::HashSet;

use spinwire::{Address, Event, Peer};

use super::State;
use crate::av::Entry;
use crate::error::{Errno, Result};
use crate::name::bare_socket;
use crate::sys::{NO_ADDRESS, fi_addr_t};

#[derive(Default)]
pub(super) struct Peers {
    by_address: Vec<Option<Peer>>,
    /// By the peer's index: each of its addresses, since one may be inserted twice.
    addresses: Vec<Vec<fi_addr_t>>,
    /// Those inserted as `HOST:PORT`, whose messages may come under another handle.
    named: Vec<Peer>,
    /// Those that have died or closed.
    gone: HashSet<Peer>,
}

impl Peers {
    #[inline(always)]
    pub fn get(&self, address: fi_addr_t) -> Result<Peer> {
        let peer = self.by_address.get(address as usize).copied().flatten();
        peer.ok_or(Errno::INVALID)
    }

    #[inline]
    fn address_of(&self, peer: Peer) -> Option<fi_addr_t> {
        let address = *self.addresses.get(peer.index())?.first()?;
        (self.get(address) == Ok(peer)).then_some(address)
    }
}

impl State {
    pub fn add_peer(&mut self, index: usize, entry: &Entry) {
        self.forget_departed();
        let (engine, peers) = (self.engine.as_mut(), &mut self.peers);
        let own = is_name_of(&entry.address, engine.address()).then(|| engine.address().clone());
        let Ok(peer) = engine.peer(own.as_ref().unwrap_or(&entry.address)) else {
            return;
        };
        if peers.by_address.len() <= index {
            peers.by_address.resize(index + 1, None);
        }
        if peers.addresses.len() <= peer.index() {
            peers.addresses.resize(peer.index() + 1, Vec::new());
        }
        // The mark lasts while any of the peer's entries does.
        if entry.firewalled || peers.addresses[peer.index()].is_empty() {
            let _ = engine.set_no_connect(peer, entry.firewalled);
        }
        peers.by_address[index] = Some(peer);
        peers.addresses[peer.index()].push(index as fi_addr_t);
        if bare_socket(&entry.address).is_some() && !peers.named.contains(&peer) {
            peers.named.push(peer);
        }
    }

    /// The link stays: sends to the peer may be on their way, and it may be inserted again.
    pub fn remove_peer(&mut self, index: usize) {
        if let Some(peer) = self.peers.by_address.get_mut(index).and_then(Option::take) {
            self.peers.addresses[peer.index()].retain(|&other| other != index as fi_addr_t);
        }
        self.forget_departed();
    }

    /// Frees the peers that have gone, have no entry, and have left no message behind.
    fn forget_departed(&mut self) {
        let engine = self.engine.as_mut();
        let mut gone = std::mem::take(&mut self.peers.gone);
        while let Some(event) = engine.next_event() {
            if let Event::PeerDown { peer, .. } | Event::PeerClosed { peer, .. } = event {
                gone.insert(peer);
            }
        }
        gone.retain(|&peer| {
            let Ok(stats) = engine.peer_stats(peer) else {
                return false;
            };
            let needed = self.peers.address_of(peer).is_some() || stats.unexpected_messages > 0;
            if !needed && stats.transport.is_none() {
                self.peers.named.retain(|&named| named != peer);
                let _ = engine.forget(peer);
            }
            needed
        });
        self.peers.gone = gone;
    }

    #[inline(never)]
    pub(super) fn source(&self, peer: Option<Peer>) -> fi_addr_t {
        let Some(peer) = peer else { return NO_ADDRESS };
        let by_alias = || {
            let is_alias = |&&named: &&Peer| self.engine.canonical(named) == Ok(peer);
            self.peers
                .address_of(*self.peers.named.iter().find(is_alias)?)
        };
        let address = self.peers.address_of(peer).or_else(by_alias);
        address.unwrap_or(NO_ADDRESS)
    }
}

/// Whether `name` is a `HOST:PORT` at which the endpoint with the address `own` listens.
fn is_name_of(name: &Address, own: &Address) -> bool {
    bare_socket(name).is_some_and(|name| {
        let local = name.ip().is_unspecified() || name.ip().is_loopback();
        let mut sockets = own.sockets().iter();
        sockets.any(|own| {
            *own == name || local && own.port() == name.port() && !own.ip().is_loopback()
        })
    })
}
