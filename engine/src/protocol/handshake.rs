//! Connections that are not yet links, and what both sides of the handshake share.

use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use super::Core;
use super::hello::{self, Greeting, Nonce};
use super::peers::Standing;
use super::recall::Numbering;
use crate::Cause;
use crate::wire::{LaneId, Parting, Wire};

/// What one of the wire's slots is for.
#[derive(Debug, Default)]
pub(super) enum Owner {
    #[default]
    Nobody,
    Handshake(Box<Handshake>),
    Peer(u32),
    /// A peer's link that broke the protocol. Its bytes are ignored until it is closed.
    Broken(u32),
}

#[derive(Debug)]
pub(super) struct Handshake {
    pub link: LaneId,
    pub role: Role,
    inbox: Vec<u8>,
    /// The bodies of the hello and the challenge, as far as they have passed.
    pub greetings: Vec<u8>,
    /// The other side's claim, once it has greeted.
    pub instance: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Dialler {
        peer: u32,
        connected: bool,
    },
    /// The deadline is set when a turn first sees the time.
    Acceptor {
        from: SocketAddr,
        deadline: Option<Instant>,
    },
}

#[derive(Debug, Default)]
pub(super) struct Connections {
    /// The slots of callers that have proved nothing yet, oldest first.
    pub callers: Vec<u32>,
    /// The peers that have a dial.
    pub dialling: Vec<u32>,
    /// The slots of handshakes with new input.
    heard: Vec<u32>,
    losses: Vec<(LaneId, Cause)>,
    /// Whether the timers need to be looked at again.
    pub changed: bool,
    pub due: Option<Instant>,
    nonces: u64,
    /// How many proofs this endpoint has sent.
    pub dials: u64,
    pub strangers: u64,
}

impl Connections {
    pub fn is_dirty(&self) -> bool {
        self.changed || !self.heard.is_empty() || !self.losses.is_empty()
    }
}

/// What became of a handshake after one message.
pub(super) enum Step {
    Continue,
    /// It is now this peer's link.
    Linked(u32, LaneId),
    /// It is not needed, which is no fault.
    Drop,
}

impl Core {
    /// A dial has reached something.
    pub fn connected(&mut self, link: LaneId) {
        if let Some(Handshake {
            role: Role::Dialler { connected, .. },
            ..
        }) = self.handshake_mut(link.slot)
        {
            *connected = true;
        }
    }

    /// A connection has failed or ended. Everything that it received has been passed on.
    pub fn lost(&mut self, link: LaneId, cause: Cause) {
        self.connections.losses.push((link, cause));
        self.parked = true;
    }

    pub(super) fn handshake_mut(&mut self, slot: u32) -> Option<&mut Handshake> {
        match self.owners.get_mut(slot as usize)? {
            Owner::Handshake(handshake) => Some(handshake),
            _ => None,
        }
    }

    #[cold]
    pub(super) fn handshake_received(&mut self, link: LaneId, bytes: &[u8]) {
        if let Some(handshake) = self.handshake_mut(link.slot) {
            handshake.inbox.extend_from_slice(bytes);
            self.connections.heard.push(link.slot);
            self.parked = true;
        }
    }

    fn set_owner(&mut self, slot: u32, owner: Owner) {
        if self.owners.len() <= slot as usize {
            self.owners.resize_with(slot as usize + 1, Owner::default);
        }
        self.owners[slot as usize] = owner;
    }

    pub(super) fn begin_handshake(&mut self, link: LaneId, role: Role, greetings: Vec<u8>) {
        let handshake = Handshake {
            link,
            role,
            inbox: Vec::new(),
            greetings,
            instance: None,
        };
        self.set_owner(link.slot, Owner::Handshake(Box::new(handshake)));
        self.connections_changed();
    }

    pub(super) fn connections_changed(&mut self) {
        (self.connections.changed, self.parked) = (true, true);
    }

    pub(super) fn greeting(&mut self, abilities: &[u8]) -> Vec<u8> {
        self.connections.nonces += 1;
        let hash = blake3::keyed_hash(&self.setup.seed, &self.connections.nonces.to_le_bytes());
        let nonce: Nonce = std::array::from_fn(|at| hash.as_bytes()[at]);
        Greeting {
            instance: self.instance,
            nonce,
            abilities,
        }
        .encode()
    }

    pub(super) fn run_connections(&mut self, wire: &mut impl Wire) {
        while let Some(slot) = self.connections.heard.pop() {
            self.continue_handshake(wire, slot);
        }
        // Closing a connection drops its other entries, so none outlives its slot.
        while let Some((link, cause)) = self.connections.losses.pop() {
            self.connection_lost(wire, link.slot, cause);
        }
        let changed = mem::take(&mut self.connections.changed);
        if changed || self.connections.due.is_some() {
            let now = wire.now();
            if changed || self.connections.due.is_some_and(|due| due <= now) {
                self.steps += 1;
                let (callers, dials) = (self.time_callers(wire, now), self.run_dials(wire, now));
                self.connections.due = callers.into_iter().chain(dials).min();
            }
        }
    }

    fn continue_handshake(&mut self, wire: &mut impl Wire, slot: u32) {
        self.steps += 1;
        while let Some(handshake) = self.handshake_mut(slot) {
            let (link, role) = (handshake.link, handshake.role);
            let step = match (hello::unwrap(&mut handshake.inbox), role) {
                (Ok(None), _) => return,
                (Ok(Some(body)), Role::Dialler { peer, .. }) => {
                    self.dialler_heard(wire, slot, peer, &body)
                }
                (Ok(Some(body)), Role::Acceptor { from, .. }) => {
                    self.acceptor_heard(wire, slot, from, &body)
                }
                (Err(cause), _) => Err(cause),
            };
            self.connections_changed();
            match step {
                Ok(Step::Continue) => {}
                Ok(Step::Drop) => return self.close_connection(wire, link, Parting::Graceful),
                Ok(Step::Linked(peer, upgraded)) => {
                    let early = self
                        .handshake_mut(slot)
                        .map(|handshake| mem::take(&mut handshake.inbox));
                    self.establish(wire, peer, upgraded);
                    // After a move to another transport, the socket carries only wake-ups.
                    if let Some(early) = early.filter(|early| upgraded == link && !early.is_empty())
                    {
                        self.received(link, &early);
                    }
                }
                Err(cause) => {
                    if let (Cause::Version(_), Role::Acceptor { .. }) = (cause, role) {
                        // An empty message still shows the caller which version this is.
                        say(wire, link, &[]);
                    }
                    return self.connection_lost(wire, slot, cause);
                }
            }
        }
    }

    pub(super) fn connection_lost(&mut self, wire: &mut impl Wire, slot: u32, cause: Cause) {
        match self.owners.get(slot as usize) {
            Some(&(Owner::Peer(index) | Owner::Broken(index))) => {
                self.peer_lost(wire, index, cause)
            }
            Some(Owner::Handshake(handshake)) => {
                let (link, role) = (handshake.link, handshake.role);
                self.close_connection(wire, link, Parting::Graceful);
                match role {
                    Role::Dialler { peer, connected } => {
                        self.attempt_failed(peer, connected, cause)
                    }
                    Role::Acceptor { from, .. } => self.stranger_dropped(from, cause),
                }
            }
            Some(Owner::Nobody) | None => {}
        }
    }

    pub(super) fn close_connection(&mut self, wire: &mut impl Wire, link: LaneId, how: Parting) {
        self.leave_handshake(link.slot);
        self.set_owner(link.slot, Owner::Nobody);
        self.connections
            .losses
            .retain(|(lost, _)| lost.slot != link.slot);
        wire.close(link, how);
    }

    /// Takes a slot off the lists of unfinished handshakes.
    fn leave_handshake(&mut self, slot: u32) {
        match self.handshake_mut(slot).map(|handshake| handshake.role) {
            Some(Role::Acceptor { .. }) => {
                self.connections.callers.retain(|&caller| caller != slot)
            }
            Some(Role::Dialler { peer, .. }) => self.peers[peer]
                .dial
                .iter_mut()
                .for_each(|dial| dial.forget_attempt(slot)),
            None => return,
        }
        self.connections_changed();
    }

    pub(super) fn drop_handshakes(&mut self, wire: &mut impl Wire) {
        for slot in 0..self.owners.len() as u32 {
            if let Some(link) = self.handshake_mut(slot).map(|handshake| handshake.link) {
                self.close_connection(wire, link, Parting::Reset);
            }
        }
    }

    pub(super) fn establish(&mut self, wire: &mut impl Wire, index: u32, id: LaneId) {
        self.leave_handshake(id.slot);
        self.abandon_dial(wire, index);
        self.set_owner(id.slot, Owner::Peer(index));
        self.regroup(index);
        self.set_standing(index, Standing::Good);
        self.links += 1;
        let numbering = Numbering::for_link(self.instance.wrapping_add(self.links));
        let peer = &mut self.peers[index];
        (peer.link.sent, peer.link.arrived) = (numbering, numbering);
        (peer.link.id, peer.link.limits) = (Some(id), wire.limits(id));
        peer.link.owed = peer.room;
        if id != LaneId::LOCAL {
            peer.traffic.links += 1;
            match &peer.address {
                Some(address) => crate::log::info!(
                    "{} at {address:?}: linked over {}",
                    peer.handle,
                    id.transport
                ),
                None => crate::log::info!("{}: linked over {}", peer.handle, id.transport),
            }
        }
        self.resume(index);
        self.status_due(index);
        if self.closing {
            self.part_with(index);
        }
    }
}

/// Sends one handshake message. A connection this young always has room for it.
pub(super) fn say(wire: &mut impl Wire, link: LaneId, body: &[u8]) {
    let message = hello::wrap(body);
    wire.emit(link, message.len(), |out, _| out.copy_from_slice(&message));
}
