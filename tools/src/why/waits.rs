//! What each endpoint that polls in vain is waiting for, and on whom.

use std::collections::{HashMap, HashSet};

use spinwire::inspect::{
    Action, GroupState, Matching, Need, OpenCollective, PeerState, Pending, State, Terms,
    WindowLock,
};

use super::graph::Graph;
use super::scene::{Doing, Node, Scene, blocks};

pub const FINALIZE: &str = "MPI_Finalize";

#[derive(Clone, Copy, Debug)]
pub enum What<'a> {
    Operation(&'a Pending),
    /// Its sends to this peer are refused.
    Credit(&'a PeerState),
    Collective(&'a GroupState, &'a OpenCollective),
    Lock(&'a WindowLock),
    Finalize,
}

#[derive(Clone, Copy, Debug)]
pub struct Wait<'a> {
    pub what: What<'a>,
    /// A node, or a vertex that stands for a set of them.
    pub on: usize,
}

/// The sets that many nodes wait for, each made once.
#[derive(PartialEq, Eq, Hash)]
enum Set<'a> {
    Anyone,
    Communicator(u64, u32),
    /// By the group and the number, and whether all its members are needed.
    Collective(u64, u64, bool),
    NotFinalizing(&'a str),
    Lock(usize),
}

/// The graph's first vertices are the scene's nodes.
pub struct Waits<'a> {
    pub graph: Graph,
    /// By node. Any one of a node's lets it go on.
    pub of: Vec<Vec<Wait<'a>>>,
    sets: HashMap<Set<'a>, usize>,
}

impl<'a> Waits<'a> {
    pub fn of(scene: &Scene<'a>) -> Waits<'a> {
        let mut waits = Waits {
            graph: Graph::default(),
            of: vec![Vec::new(); scene.nodes.len()],
            sets: HashMap::new(),
        };
        scene
            .nodes
            .iter()
            .for_each(|_| _ = waits.graph.add_vertex(false));
        for (at, node) in scene.nodes.iter().enumerate() {
            let state = node.state.filter(|_| node.doing == Doing::Polling);
            for what in state.map(|it| awaited(node, it)).unwrap_or_default() {
                if let Some(on) = waits.vertex_for(scene, at, what) {
                    waits.graph.add_edge(at, on);
                    waits.of[at].push(Wait { what, on });
                }
            }
        }
        waits
    }

    /// The nodes that a wait is on.
    pub fn nodes<'w>(&'w self, wait: &'w Wait) -> &'w [usize] {
        match wait.on < self.of.len() {
            true => std::slice::from_ref(&wait.on),
            false => self.graph.edges(wait.on),
        }
    }

    fn set(
        &mut self,
        set: Set<'a>,
        needs_all: bool,
        nodes: impl FnOnce() -> Vec<usize>,
    ) -> Option<usize> {
        let vertex = *self.sets.entry(set).or_insert_with(|| {
            let vertex = self.graph.add_vertex(needs_all);
            nodes()
                .into_iter()
                .for_each(|it| self.graph.add_edge(vertex, it));
            vertex
        });
        (!self.graph.edges(vertex).is_empty()).then_some(vertex)
    }

    fn vertex_for(&mut self, scene: &Scene<'a>, at: usize, what: What<'a>) -> Option<usize> {
        let node = &scene.nodes[at];
        match what {
            What::Credit(peer) => Some(node.peer(peer.index)?.0),
            What::Operation(Pending { envelope, .. }) => {
                let communicator = envelope.communicator.and_then(|id| node.communicator(id));
                match (envelope.peer, communicator) {
                    (Some(index), _) => Some(node.peer(index)?.0),
                    (None, None) => self.set(Set::Anyone, false, || scene.select(|_| true)),
                    (None, Some(ours)) => {
                        self.set(Set::Communicator(ours.id, ours.leader), false, || {
                            let has = |it: &Node| {
                                it.communicator(ours.id)
                                    .is_some_and(|it| it.leader == ours.leader)
                            };
                            let is_whole = scene.select(has).len() >= ours.size as usize;
                            scene.select(|it| has(it) || !is_whole && it.state.is_none())
                        })
                    }
                }
            }
            What::Collective(group, open) => {
                let set = Set::Collective(group.id, open.number, open.needs_all);
                let on_absent = self.set(set, open.needs_all, || {
                    let mut members = members(scene, at, open);
                    members.retain(|&it| !has_entered(&scene.nodes[it], group, open));
                    members
                });
                // All have entered, and it still does not end.
                let all = Set::Collective(group.id, u64::MAX, false);
                on_absent.or_else(|| self.set(all, false, || members(scene, at, open)))
            }
            What::Lock(lock) => self.set(Set::Lock(at), true, || in_the_way(scene, at, lock)),
            What::Finalize => self.set(Set::NotFinalizing(node.launch()), true, || {
                let is_ours = |it: &Node| {
                    it.rank.is_some() && (it.member.is_none() || it.launch() == node.launch())
                };
                let has_arrived = |it: &Node| {
                    it.call() == Some(FINALIZE) || it.state.is_some_and(|it| it.is_closing)
                };
                scene.select(|it| is_ours(it) && !has_arrived(it))
            }),
        }
    }
}

pub fn members(scene: &Scene, of: usize, open: &OpenCollective) -> Vec<usize> {
    let most = scene.nodes.len() as u32;
    let ranks = open
        .ranks
        .iter()
        .flat_map(|&[first, last]| first..=last.min(most));
    let others = open.others.iter().filter_map(|&id| scene.with_id(id));
    let mut members = Vec::from_iter(
        ranks
            .filter_map(|rank| scene.with_rank(of, rank))
            .chain(others),
    );
    // A rank's first endpoint need not be the one in the group.
    members.push(of);
    let mut seen = HashSet::new();
    members.reverse();
    members.retain(|&it| {
        seen.insert(
            scene.nodes[it]
                .member
                .map_or((0, it), |member| match scene.nodes[it].rank {
                    Some(_) => (member.card.id, 0),
                    None => (0, it),
                }),
        )
    });
    members.sort_unstable();
    members
}

pub fn has_entered(node: &Node, group: &GroupState, open: &OpenCollective) -> bool {
    let groups = node.state.into_iter().flat_map(|it| &it.groups);
    groups
        .filter(|it| it.id == group.id)
        .any(|it| it.started > open.number)
}

/// The locks of a node that keep `waiter` from having `wanted`: those that it holds, or that it has
/// asked for.
pub fn conflicts<'a>(node: &Node<'a>, waiter: &Node, wanted: &WindowLock) -> Vec<&'a WindowLock> {
    let leader = |it: &Node| Some(it.communicator(wanted.window)?.leader);
    let locks = node.state.into_iter().flat_map(|it| &it.locks);
    let conflicts = locks.filter(|it| {
        let overlaps = match (wanted.target, it.target) {
            // Before its own lock, an exclusive locker waits only for those of the whole window.
            (None, Some(_)) => !wanted.is_exclusive,
            (None, None) => wanted.is_exclusive != it.is_exclusive,
            (target, theirs) => target == theirs,
        };
        it.window == wanted.window && overlaps && (it.is_exclusive || wanted.is_exclusive)
    });
    conflicts
        .filter(|_| leader(node) == leader(waiter))
        .collect()
}

/// The lock's holders, or else those ahead in its queue, or else any that cannot say what they hold.
fn in_the_way(scene: &Scene, at: usize, wanted: &WindowLock) -> Vec<usize> {
    let waiter = &scene.nodes[at];
    let has = |it: &Node, is_held| {
        conflicts(it, waiter, wanted)
            .iter()
            .any(|it| it.is_held == is_held)
    };
    let mut choices = [
        scene.select(|it| has(it, true)),
        scene.select(|it| it.state.is_none()),
        scene.select(|it| has(it, false) && !wanted.is_exclusive),
    ];
    choices
        .iter_mut()
        .for_each(|nodes| nodes.retain(|&it| it != at));
    choices
        .into_iter()
        .find(|it| !it.is_empty())
        .unwrap_or_default()
}

/// What its call waits for, if that can be told, and otherwise all that it has pending.
fn awaited<'a>(node: &Node<'a>, state: &'a State) -> Vec<What<'a>> {
    let call = node.call().unwrap_or_default();
    let operations = |chosen: &dyn Fn(&Pending) -> bool| {
        let users = state
            .operations
            .iter()
            .filter(|it| it.envelope.space != Some(Matching::Collective));
        Vec::from_iter(users.filter(|it| chosen(it)).map(What::Operation))
    };
    let collectives = |chosen: &dyn Fn(&GroupState) -> bool| {
        let groups = state.groups.iter().filter(|it| chosen(it));
        Vec::from_iter(groups.filter_map(|it| Some(What::Collective(it, it.open.as_ref()?))))
    };
    let is_probing = call.to_lowercase().ends_with("probe");
    let certain = [
        Vec::from_iter(state.locks.iter().filter(|it| !it.is_held).map(What::Lock)),
        operations(&|it| it.is_awaited),
        collectives(&|it| it.blocks),
        operations(&|it| it.action == Action::Probe && is_probing && blocks(call)),
        Vec::from_iter((call == FINALIZE && !state.is_closing).then_some(What::Finalize)),
    ];
    if let Some(waits) = certain.into_iter().find(|it| !it.is_empty()) {
        return waits;
    }
    if call.starts_with("MPI_Win_") && call != "MPI_Win_test" {
        return operations(&|it| it.envelope.space.is_none());
    }
    // MPICH keeps such buffers posted for its own messages.
    let is_standing = |it: &Pending| {
        let is_mpich = node.terms == Terms::Libfabric && !call.is_empty();
        is_mpich && it.envelope.space == Some(Matching::Untagged) && it.need == Need::Message
    };
    let refused = node.peers().map(|it| it.1).filter(|peer| {
        let stalls = node.earlier_peer(peer).map(|it| it.traffic.credit_stalls);
        peer.is_out_of_credit && stalls.is_some_and(|it| it < peer.traffic.credit_stalls)
    });
    let all = refused.map(What::Credit).chain(collectives(&|_| true));
    all.chain(operations(&|it| !is_standing(it))).collect()
}
