//! Several handles for one endpoint.
//!
//! A `HOST:PORT` handle learns whom it names only by dialling. If that endpoint has a handle
//! already, the dialler becomes its follower, and whatever is submitted to it goes to that leader.
//!
//! - A follower has no link, dial, operation or follower of its own.
//! - It follows while its leader has a link or a dial. If it has found nothing else by the time
//!   that the same incarnation links again, it follows again.
//! - It shares the leader's standing, and leaves with any loss that no flush has reported.

use super::Core;
use super::ops::State;
use super::peers::{Peers, Standing};
use crate::OpId;

impl Peers {
    /// A handle, and then its followers.
    pub fn handles_of(&self, leader: u32) -> Vec<u32> {
        let follows = |&other: &u32| self[other].leader == Some(leader);
        let followers = self.followers.iter().copied().filter(follows);
        [leader].into_iter().chain(followers).collect()
    }

    /// Makes a handle with no link or dial, and its own followers, follow `leader`.
    fn follow(&mut self, follower: u32, leader: u32) {
        self.bind(follower, None);
        self[follower].once_followed = None;
        self[leader].history.sent += std::mem::take(&mut self[follower].history).sent;
        // Its next flush goes to the leader, and must still report what was lost.
        let unreported = self[follower].unreported.take();
        self[leader].unreported = self[leader].unreported.or(unreported);
        for index in self.handles_of(follower) {
            self[index].leader = Some(leader);
            if self[leader].link.id.is_some() {
                self[index].standing = Standing::Good;
            }
        }
        if !self.followers.contains(&follower) {
            self.followers.push(follower);
        }
    }

    /// A handle has lost its link or its dial, or is being forgotten: all stand alone again.
    pub fn disband(&mut self, index: u32) {
        let (instance, unreported) = (self[index].instance, self[index].unreported);
        self[index].leader = None;
        for follower in self.handles_of(index).split_off(1) {
            let state = &mut self[follower];
            (state.leader, state.once_followed, state.unreported) = (None, instance, unreported);
        }
    }
}

impl Core {
    /// Gives a new link's handle the followers that its endpoint had, since they may not dial.
    pub(super) fn regroup(&mut self, leader: u32) {
        let instance = self.peers[leader].instance;
        for index in self.peers.followers.clone() {
            let state = &self.peers[index];
            if instance.is_some() && state.once_followed == instance && state.dial.is_none() {
                self.merge(index, leader);
            }
        }
    }

    /// Makes a handle follow another, with all that it had queued and posted.
    pub(super) fn merge(&mut self, follower: u32, leader: u32) {
        self.peers.follow(follower, leader);
        let handle = Some(self.peers[leader].handle);
        let old = std::mem::take(&mut self.peers[follower].link);
        let link = &mut self.peers[leader].link;
        for id in old.backlog {
            if self.ops.is(id, State::Queued) {
                self.ops[id.slot()].request.peer = handle;
                link.backlog.push_back(id);
            }
        }
        link.express = None;
        link.queued += old.queued;
        link.reserved += old.reserved;
        self.peers.mark_dirty(leader);

        self.queue_fresh();
        for space in 0..self.posted.len() {
            let slots = self.posted[space]
                .slots()
                .filter(|&slot| self.ops[slot].peer() == follower);
            for id in slots.map(|slot| self.ops.id(slot)).collect::<Vec<OpId>>() {
                self.ops[id.slot()].request.peer = handle;
                self.posted[space].redirect(id.slot(), leader);
                self.match_posted(id);
            }
        }
    }
}
