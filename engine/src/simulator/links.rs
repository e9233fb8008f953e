//! Links across their connections, and the faults that cut those.
//!
//! The network follows each link's two streams by reading the handshakes. So a frame that is sent again
//! has the meaning that it had the first time, and one that arrives twice is heard twice.

use std::time::Duration;

use super::network::{EndId, Input, Network, Phase};
use super::world::{Life, World, pair};
use crate::protocol::inspect::Meaning;
use crate::{Cause, Transport};

/// How long a connection lasts with no answer, and how often it says meanwhile that it has stalled.
pub const SILENCE: Duration = Duration::from_secs(15);
const STALL: Duration = Duration::from_millis(300);

/// What one host has sent on one link.
#[derive(Default)]
pub struct Stream {
    pub len: u64,
    /// Each with the position at which it has been read.
    pub meanings: Vec<(u64, Meaning)>,
    /// Whether its user has forgotten the peer, or the peer has said goodbye.
    pub may_part: bool,
}

impl Network {
    /// The first connection of the link that this one carries.
    pub fn link_of(&self, end: EndId) -> usize {
        self.connections[end.connection].link
    }

    pub fn stream(&mut self, end: EndId) -> &mut Stream {
        let key = (self.link_of(end), self.end(end).host);
        self.streams.entry(key).or_default()
    }

    /// A connection's acceptor has chosen its transport.
    pub fn admit(&mut self, end: EndId, resumes: bool) {
        let id = self.connections[end.connection].id;
        if resumes {
            self.connections[end.connection].link = self.latest_links[&id];
            self.count("resumed links");
        } else {
            self.latest_links.insert(id, end.connection);
        }
    }

    /// The end whose fate tells this one of its peer's.
    fn socket_of(&mut self, id: EndId) -> EndId {
        self.end(id).socket.unwrap_or(id)
    }

    pub fn is_reset(&mut self, id: EndId) -> bool {
        let connection = self.socket_of(id).connection;
        self.connections[connection].reset || self.connections[connection].is_cut
    }

    pub fn has_ended(&mut self, id: EndId) -> bool {
        let socket = self.socket_of(id);
        self.is_reset(id) || self.end(self.far(socket)).phase == Phase::Closed
    }

    pub fn replace_socket(&mut self, lane: EndId, socket: EndId) {
        self.flush(socket, usize::MAX);
        self.end(socket).phase = Phase::Socket;
        self.connections[lane.connection].is_cut = true;
        self.end(lane).has_been_told = false;
        if let Some(old) = self.end(lane).socket.replace(socket) {
            self.close(old, true);
        }
        self.count("replaced sockets");
    }

    /// Resets a connection's socket. A ring in shared memory is not harmed by that.
    pub fn cut(&mut self, id: EndId) {
        let ends = &self.connections[id.connection].ends;
        if ends.iter().all(|it| it.link.transport != Transport::Shm) {
            return self.reset(id.connection);
        }
        let socket = self.socket_of(id);
        self.connections[socket.connection].is_cut = true;
    }

    /// What an end learns on a connection whose packets are all dropped.
    pub fn silent_input(&mut self, id: EndId) -> Option<Input> {
        let (now, since) = (self.now, self.connections[id.connection].silent_since?);
        let end = self.end(id);
        if now >= since + SILENCE {
            return Some(Input::Lost(Cause::Silent));
        }
        let is_due = end.next_stall.is_none_or(|at| at <= now);
        (is_due && !end.outbound.is_empty()).then(|| {
            end.next_stall = Some(now + STALL);
            Input::Stalled
        })
    }
}

impl World {
    /// Resets one of a node's connections, or has all its packets dropped from now on.
    pub fn cut(&mut self, node: usize, silently: bool) {
        let ends = self.network.ends_of(node);
        let Some(&end) = ends.get(self.network.random.below(ends.len() + 1)) else {
            return;
        };
        let far = self.network.far(end);
        if far == end || self.network.end(end).phase != Phase::Open {
            return;
        }
        trace!(
            self.network,
            "connection {} is cut, silently: {silently}", end.connection
        );
        let other = self.network.end(far).host;
        let ours = self.nodes[node].protocol.links();
        let is_linked = (self.nodes[other].protocol.links().iter()).any(|it| ours.contains(it));
        let route = pair(self.nodes[node].site, self.nodes[other].site);
        self.note_cut(route);
        // A first dial has less patience than a link.
        self.broken.extend((!is_linked).then_some(route));
        let both = &mut self.network.connections[end.connection];
        let is_tcp = |it: &super::network::End| it.is_linked && it.link.transport == Transport::Tcp;
        if silently && both.ends.iter().all(is_tcp) {
            both.silent_since.get_or_insert(self.network.now);
        } else {
            self.network.cut(end);
        }
    }

    /// Has a running node move one of its links, as it would on finding a faster path.
    pub fn move_link(&mut self, node: usize) {
        let peers = Vec::from_iter(self.nodes[node].protocol.peers());
        let peer = peers.get(self.extras.random.below(peers.len() + 1));
        if let Some(&peer) = peer.filter(|_| self.nodes[node].life == Life::Running)
            && self.call(node, |protocol, wire| protocol.move_link(wire, peer))
        {
            self.network.hosts[node].woken = true;
            self.network.count("moves");
        }
    }

    /// A cut excuses no error, unless an endpoint may not dial or the two are parting.
    pub fn note_cut(&mut self, route: [usize; 2]) {
        self.cuts.insert(route);
        if self.forbids_dials || self.parted.contains(&route) {
            self.broken.insert(route);
        }
    }
}
