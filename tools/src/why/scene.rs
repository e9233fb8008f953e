//! A job's endpoints: what each is doing, and which is whose peer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use spinwire::inspect::{Communicator, EndpointSnapshot, PeerState, Silence, State, Terms, Thread};

use crate::jobs::{Job, Member};

/// A program that has not polled for this long is doing something else.
const AWAY: Duration = Duration::from_millis(400);
/// Less CPU time than this between two looks is no computation.
const WORK: Duration = Duration::from_millis(30);
/// A job that claims more ranks than this is not believed.
const MOST_RANKS: u32 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doing {
    Moving,
    Computing,
    /// It does not poll, and its thread is in this system call.
    Blocked(String),
    /// It polls, and nothing moves. It may or may not have anything to wait for.
    Polling,
    Silent(Silence),
    /// It is known only as a peer or as a rank.
    Unseen,
}

/// An endpoint, or a process whose endpoints cannot be told apart.
#[derive(Debug)]
pub struct Node<'a> {
    pub rank: Option<u32>,
    /// Its name if it has no rank, and what follows either.
    pub label: String,
    pub scope: String,
    pub member: Option<&'a Member>,
    pub doing: Doing,
    pub terms: Terms,
    pub state: Option<&'a State>,
    pub earlier: Option<&'a State>,
    /// Why it might go on with no message, even though it waits.
    pub doubt: Option<&'static str>,
    /// Where it listens, if it is unseen.
    pub socket: Option<SocketAddr>,
    /// The nodes of its peers, by their indexes.
    peers: HashMap<u32, (usize, &'a PeerState)>,
}

impl<'a> Node<'a> {
    fn new(rank: Option<u32>, label: String, doing: Doing) -> Node<'a> {
        Node {
            rank,
            label,
            scope: String::new(),
            member: None,
            doing,
            terms: Terms::Library,
            state: None,
            earlier: None,
            doubt: None,
            socket: None,
            peers: HashMap::new(),
        }
    }

    pub fn name(&self) -> String {
        match self.rank {
            Some(rank) => format!("rank {rank}{}", self.scope),
            None => format!("{}{}", self.label, self.scope),
        }
    }

    pub fn peer(&self, index: u32) -> Option<(usize, &'a PeerState)> {
        self.peers.get(&index).copied()
    }

    /// Each with its node, in the snapshot's order.
    pub fn peers(&self) -> impl Iterator<Item = (usize, &'a PeerState)> {
        let peers = self.state.into_iter().flat_map(|it| &it.peers);
        peers.filter_map(|it| self.peer(it.index))
    }

    /// The same peer at the first look.
    pub fn earlier_peer(&self, peer: &PeerState) -> Option<&'a PeerState> {
        (self.earlier?.peers.iter()).find(|it| (it.index, it.id) == (peer.index, peer.id))
    }

    pub fn call(&self) -> Option<&'a str> {
        Some(&self.state?.call.as_ref()?.name)
    }

    pub fn communicator(&self, id: u64) -> Option<&'a Communicator> {
        self.state?.communicators.iter().find(|it| it.id == id)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.doing, Doing::Silent(_))
    }

    /// Whether it is known not to go on by itself. A firewall or a moment's load keeps a process from
    /// answering too.
    pub fn is_halted(&self) -> bool {
        match self.doing {
            Doing::Silent(Silence::Stopped | Silence::Gone) => true,
            Doing::Silent(Silence::Mute) => self.member.is_some_and(|it| it.before.is_err()),
            _ => false,
        }
    }

    /// The launcher's name for its job.
    pub fn launch(&self) -> &'a str {
        self.member.map_or("", |it| &it.card.job)
    }
}

pub struct Scene<'a> {
    pub nodes: Vec<Node<'a>>,
    by_id: HashMap<u64, usize>,
    by_rank: HashMap<(&'a str, u32), usize>,
}

impl<'a> Scene<'a> {
    pub fn of(job: &'a Job) -> Scene<'a> {
        let mut scene = Scene {
            nodes: Vec::new(),
            by_id: HashMap::new(),
            by_rank: HashMap::new(),
        };
        let first = &job.members[0].card;
        let has_hosts = job.members.iter().any(|it| it.card.host != first.host);
        for member in &job.members {
            scene.add_member(member, &first.job, has_hosts);
        }
        for rank in 0..first.ranks.filter(|&it| it <= MOST_RANKS).unwrap_or(0) {
            scene.by_rank.entry((&first.job, rank)).or_insert_with(|| {
                scene
                    .nodes
                    .push(Node::new(Some(rank), String::new(), Doing::Unseen));
                scene.nodes.len() - 1
            });
        }
        let mut strangers = HashMap::new();
        for at in 0..scene.nodes.len() {
            for peer in scene.nodes[at].state.into_iter().flat_map(|it| &it.peers) {
                let node = scene.place_peer(at, peer, &mut strangers);
                scene.nodes[at].peers.insert(peer.index, (node, peer));
            }
        }
        scene
    }

    fn add_member(&mut self, member: &'a Member, main_launch: &str, has_hosts: bool) {
        let (card, first) = (&member.card, self.nodes.len());
        let node = |doing| {
            let mut node = Node::new(card.rank, format!("process {}", member.pid), doing);
            if card.rank.is_none() && has_hosts {
                node.label += &format!(" on {}", card.host);
            } else if card.rank.is_some() && card.job != main_launch {
                node.scope = format!(" of job {}", card.job);
            }
            node.member = Some(member);
            node
        };
        self.by_id
            .extend(card.endpoints.iter().map(|&id| (id, first)));
        if let Some(rank) = card.rank {
            // A later process with the same rank has inherited it.
            self.by_rank.entry((&card.job, rank)).or_insert(first);
        }
        let endpoints = member.endpoints();
        if endpoints.is_empty() {
            let silence = member.after.as_ref().err().unwrap_or(&Silence::Gone);
            self.nodes.push(node(Doing::Silent(*silence)));
        }
        for (number, endpoint) in (1..).zip(endpoints) {
            let (doing, doubt) = judge(member, endpoint);
            let mut node = node(doing);
            if endpoints.len() > 1 {
                node.scope += &format!(" (endpoint {number})");
            }
            (node.state, node.earlier) = (endpoint.state.as_ref(), member.earlier(endpoint));
            (node.terms, node.doubt) = (endpoint.terms, doubt);
            self.by_id.insert(endpoint.id, self.nodes.len());
            self.nodes.push(node);
        }
    }

    fn place_peer(
        &mut self,
        of: usize,
        peer: &PeerState,
        strangers: &mut HashMap<(Option<u64>, Option<SocketAddr>), usize>,
    ) -> usize {
        let known = peer.id.and_then(|id| self.with_id(id));
        let known = known.or_else(|| self.with_rank(of, peer.rank?));
        let is_missing = |&at: &usize| self.nodes[at].member.is_none();
        let known = known.or_else(|| self.with_rank(of, peer.own_rank?).filter(is_missing));
        let key = (peer.id, peer.socket.filter(|_| peer.id.is_none()));
        let at = known.unwrap_or_else(|| {
            *strangers.entry(key).or_insert_with(|| {
                let label = match peer.socket {
                    Some(socket) => format!("the peer at {socket}"),
                    None => format!("a caller of {}", self.nodes[of].name()),
                };
                self.nodes.push(Node::new(peer.rank, label, Doing::Unseen));
                self.nodes.len() - 1
            })
        });
        self.nodes[at].socket = self.nodes[at].socket.or(peer.socket);
        at
    }

    pub fn with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// That rank of the job that `beside` is in.
    pub fn with_rank(&self, beside: usize, rank: u32) -> Option<usize> {
        self.by_rank
            .get(&(self.nodes[beside].launch(), rank))
            .copied()
    }

    pub fn select(&self, chosen: impl Fn(&Node<'a>) -> bool) -> Vec<usize> {
        (0..self.nodes.len())
            .filter(|&at| chosen(&self.nodes[at]))
            .collect()
    }
}

/// It changes whenever the endpoint gets anywhere.
pub fn progress(state: &State) -> [u64; 4] {
    let traffic = &state.traffic;
    // A rank that waits for a lock keeps reading it.
    let asks_for_a_lock = state.locks.iter().any(|it| !it.is_held);
    let accesses = if asks_for_a_lock {
        0
    } else {
        traffic.rma_started
    };
    [
        traffic.messages_sent,
        traffic.messages_received,
        accesses,
        state.steps,
    ]
}

/// Whether an MPI call returns only once something has happened.
pub fn blocks(call: &str) -> bool {
    let name = call.trim_start_matches("MPI_");
    let is_immediate = name.starts_with('I') && !name.starts_with("In");
    let tests = [
        "Test",
        "Request_get_status",
        "Win_test",
        "Parrived",
        "Start",
    ];
    !is_immediate && !tests.iter().any(|it| name.starts_with(it))
}

/// What an endpoint's program is doing, and any doubt that its waiting is all that it does.
fn judge(member: &Member, endpoint: &EndpointSnapshot) -> (Doing, Option<&'static str>) {
    let (state, earlier) = (endpoint.state.as_ref(), member.earlier(endpoint));
    let has_moved =
        |it: &State| it.is_copying || earlier.is_some_and(|was| progress(was) != progress(it));
    if state.is_some_and(has_moved) {
        return (Doing::Moving, None);
    }
    let [threads_before, threads] =
        [&member.before, &member.after].map(|it| it.as_ref().map_or(&[][..], |it| &it.threads));
    let is_busy = |thread: &&Thread| match threads_before.iter().find(|it| it.id == thread.id) {
        Some(was) if thread.blocked_in.is_some() => thread.cpu.saturating_sub(was.cpu) > 4 * WORK,
        Some(was) => was.blocked_in.is_none() || thread.cpu.saturating_sub(was.cpu) > WORK,
        None => thread.blocked_in.is_none(),
    };
    let is_polled = |it: &State| it.time.away.is_some_and(|away| away < AWAY);
    // A thread that spins on an endpoint uses a CPU too.
    let polls = |thread: &Thread| {
        let polled = member
            .endpoints()
            .iter()
            .filter(|it| it.state.as_ref().is_some_and(is_polled));
        let mut pollers = polled.flat_map(|it| {
            let latest = if it.terms == Terms::Mpi {
                it.threads.len()
            } else {
                1
            };
            it.threads.iter().rev().take(latest)
        });
        pollers.any(|&id| id == thread.id)
    };
    let others = || threads.iter().filter(|it| !polls(it));
    let others_compute = others().any(|it| is_busy(&it));

    let Some(state) = state.filter(|it| is_polled(it)) else {
        let owner =
            (endpoint.threads.iter().rev()).find_map(|&id| threads.iter().find(|it| it.id == id));
        return match owner
            .or(threads.first())
            .and_then(|it| it.blocked_in.clone())
        {
            Some(call) if !others_compute => (Doing::Blocked(call), None),
            _ => (Doing::Computing, None),
        };
    };
    let is_blocked = state.call.as_ref().is_some_and(|it| blocks(&it.name));
    let was = earlier.map(|it| it.time).unwrap_or_default();
    let computed = state.time.computed.saturating_sub(was.computed);
    let computes = computed > WORK && computed * 4 > state.time.waited.saturating_sub(was.waited);
    let doubt = match () {
        _ if !is_blocked && (computes || others_compute) => return (Doing::Computing, None),
        _ if others_compute => Some("other threads there are computing"),
        _ if earlier.is_none() => Some("it answered only one of two looks"),
        _ if is_blocked => None,
        _ if state.call.is_some() => {
            Some("its call does not block, so the program may go on by itself")
        }
        _ if others().any(|it| it.blocked_in.as_deref() == Some("sleep")) => {
            Some("another thread there sleeps, and may wake")
        }
        _ => None,
    };
    (Doing::Polling, doubt)
}
