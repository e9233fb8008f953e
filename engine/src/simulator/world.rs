//! The endpoints, what is remembered about them, and the faults that befall them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::access::{Area, Target};
use super::bytes::Watched;
use super::matching::Matcher;
use super::network::{BLACK_HOLE, NOBODY, Network, socket_of, socket_on};
use super::scenario::{Action, Extras};
use super::wire::Port;
use crate::protocol::{Protocol, Setup};
use crate::{Address, Counter, Domain, Error, Kind, Level, MessageId, OpId, Peer, Pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    /// Exchanging goodbyes, and then waiting for memory; each until this time at most.
    Parting(Instant),
    Draining(Instant),
    Gone,
}

/// One life of one endpoint. Its number is also its host's.
pub struct Node {
    pub protocol: Protocol,
    pub setup: Setup,
    pub domain: Domain,
    pub site: usize,
    pub life: Life,
    pub stopped_until: Instant,
    pub matcher: Matcher,
    /// The numbers of its operations that have not ended.
    pub pending: Vec<usize>,
    /// The peers that have been reported down, and have had no link since.
    pub down: Vec<(Peer, u64)>,
    /// The peers that had a link when it was last observed.
    pub linked: Vec<Peer>,
    /// Whose messages it has been told were lost, and how many operations there were by then.
    pub gaps: Vec<(Peer, usize)>,
}

/// What one node has made of one address.
pub struct Handle {
    pub node: usize,
    pub peer: Peer,
    pub site: usize,
    /// The node whose token it was made from.
    pub token: Option<usize>,
    pub no_connect: bool,
    /// Whether an operation that may dial has used it since it last had a link.
    pub wanted: bool,
    pub forgotten: bool,
    /// The last of its messages to arrive.
    pub last_arrival: Option<usize>,
}

/// One accepted operation. Its number is its context.
pub struct Record {
    pub node: usize,
    pub handle: Option<usize>,
    pub id: OpId,
    pub kind: Kind,
    pub level: Level,
    pub tag: u64,
    pub untagged: bool,
    pub data: Option<u64>,
    pub may_dial: bool,
    pub silent: bool,
    pub memory: Watched,
    pub counter: Option<Counter>,
    pub target: Option<Target>,
    pub deadline: Option<Instant>,
    pub cancelled: bool,
    /// When it must have ended, and how many turns have passed since then.
    pub overdue: Option<(Instant, u32)>,
    pub result: Option<Result<(), Error>>,
    /// For a send: the link that it left on, whether it came, and what took or claimed it.
    pub connection: Option<usize>,
    pub arrived: bool,
    pub taker: Option<usize>,
    /// It is a long message whose header has been read, but not its last byte.
    pub unfinished: bool,
    pub gave_way: bool,
    /// For a receive: a NIC has read into it.
    pub pulled: bool,
    /// For a send: what a recall names it by, once it has ended.
    pub message: Option<MessageId>,
    /// For a send, whether the model has let a recall take it. For a recall, whether it did so.
    pub recalled: Option<bool>,
}

pub struct World {
    pub network: Network,
    pub extras: Extras,
    pub nodes: Vec<Node>,
    pub handles: Vec<Handle>,
    pub records: Vec<Record>,
    pub areas: Vec<Area>,
    pub pool: Pool,
    /// The pairs of sites between which something has gone wrong, and those that have said goodbye.
    pub broken: BTreeSet<[usize; 2]>,
    pub parted: BTreeSet<[usize; 2]>,
    /// Those whose connections have been cut, and whether some endpoint may be unable to mend that.
    pub cuts: BTreeSet<[usize; 2]>,
    pub forbids_dials: bool,
    /// Those of which one has forgotten the other, and with it what it was sent.
    pub forgot: BTreeSet<[usize; 2]>,
}

pub fn pair(one: usize, other: usize) -> [usize; 2] {
    [one.min(other), one.max(other)]
}

impl World {
    pub fn new(seed: u64, traced: bool) -> World {
        let (mut network, extras) = (Network::new(seed, traced), Extras::new(seed));
        network.scenario.verbs = extras.verbs;
        World {
            network,
            extras,
            nodes: Vec::new(),
            handles: Vec::new(),
            records: Vec::new(),
            areas: Vec::new(),
            pool: Pool::new(),
            broken: BTreeSet::new(),
            parted: BTreeSet::new(),
            cuts: BTreeSet::new(),
            forbids_dials: false,
            forgot: BTreeSet::new(),
        }
    }

    pub fn run(&mut self) {
        self.work();
        self.finish_work();
        self.close_all();
    }

    pub fn work(&mut self) {
        trace!(self.network, "{:?}", self.network.scenario);
        let scenario = &self.network.scenario;
        self.forbids_dials = scenario.odd_endpoints + scenario.no_connect > 0;
        (0..self.network.scenario.sites).for_each(|site| self.start_node(site));
        for _ in 0..self.network.scenario.steps {
            self.step();
        }
    }

    fn step(&mut self) {
        let network = &mut self.network;
        network.now += network.random.up_to(network.scenario.tick);
        let site = network.random.below(network.scenario.sites);
        let action = network.scenario.action(&mut network.random);
        let (node, now) = (self.node_at(site), self.network.now);
        if self.extras.random.percent(self.extras.cuts) {
            let silently = self.extras.random.percent(20);
            self.cut(node, silently);
        }
        if self.extras.random.percent(self.extras.moves) {
            self.move_link(node);
        }
        match (self.nodes[node].life, action) {
            (Life::Gone, _) if self.network.random.percent(3) => self.start_node(site),
            (Life::Gone, _) => {}
            (_, Action::Kill) => self.kill(node),
            (_, Action::Reset) => self.cut(node, false),
            _ if self.nodes[node].stopped_until > now => {}
            (_, Action::Stop) => {
                let longest = Duration::from_millis(self.network.random.pick(&[10, 1500, 8000]));
                self.nodes[node].stopped_until = now + self.network.random.up_to(longest);
                trace!(self.network, "{node} is stopped");
            }
            (Life::Running, Action::Turn) | (Life::Parting(_) | Life::Draining(_), _) => {
                self.turn(node);
            }
            (Life::Running, action) => self.act(node, action),
        }
    }

    /// The latest node at a site.
    pub fn node_at(&self, site: usize) -> usize {
        self.nodes
            .iter()
            .rposition(|node| node.site == site)
            .expect("every site starts with one")
    }

    fn start_node(&mut self, site: usize) {
        let network = &mut self.network;
        let host = network.add_host(site);
        let (mut setup, domain) = (
            network.scenario.setup(host, &mut network.random),
            Domain::new(),
        );
        setup.address = Address::new(
            None,
            7000,
            (0..self.extras.networks).map(|on| socket_on(on, site)),
        );
        setup.replay_bytes = self.extras.replay_bytes;
        setup.policy.elastic = self.extras.random.percent(self.extras.elastic);
        trace!(
            network,
            "{host} starts at site {site}, with room for {:?}, elastic: {}",
            setup.unexpected,
            setup.policy.elastic
        );
        self.nodes.push(Node {
            protocol: Protocol::new(
                setup.clone(),
                domain.regions.clone(),
                &mut Port { network, host },
            ),
            setup,
            domain,
            site,
            life: Life::Running,
            stopped_until: network.now,
            matcher: Matcher::default(),
            pending: Vec::new(),
            down: Vec::new(),
            linked: Vec::new(),
            gaps: Vec::new(),
        });
    }

    /// Calls a node's protocol.
    pub fn call<R>(&mut self, node: usize, call: impl FnOnce(&mut Protocol, &mut Port) -> R) -> R {
        let (network, host) = (&mut self.network, node);
        call(&mut self.nodes[node].protocol, &mut Port { network, host })
    }

    /// One of a node's handles, which may be new.
    pub fn handle(&mut self, node: usize) -> usize {
        let (random, scenario) = (&mut self.network.random, &self.network.scenario);
        let (site, named) = (random.below(scenario.sites), random.percent(scenario.names));
        let (stale, decoy) = (random.percent(10), random.percent(scenario.decoys));
        let elsewhere = random.pick(&[BLACK_HOLE, NOBODY, (site + 1) % scenario.sites]);
        let target = self.node_at(site);
        let token = (!named).then_some(target);
        let fits = |it: &Handle| {
            let same = it.token == token || stale;
            (it.node, it.site) == (node, site) && same && !it.forgotten
        };
        if let Some(known) = self.handles.iter().position(fits) {
            return known;
        }
        let theirs = &self.nodes[target].setup;
        let decoy = (decoy && !named).then(|| socket_of(elsewhere));
        let sockets = decoy
            .into_iter()
            .chain(theirs.address.sockets.iter().copied());
        let mut address = Address::new((!named).then_some(theirs.token), 7000, sockets);
        address.firewalled = theirs.firewalled && !named;
        // Whoever listens there, now or later, may refuse the key.
        if named && self.network.scenario.odd_endpoints > 0 {
            self.broken.insert(pair(self.nodes[node].site, site));
        }
        let peer = self.nodes[node].protocol.peer(&address);
        trace!(
            self.network,
            "{node} has {peer:?} for {address:?}, with the token of {token:?}"
        );
        let twin = self
            .handles
            .iter()
            .find(|it| (it.node, it.peer) == (node, peer));
        self.handles.push(Handle {
            node,
            peer,
            site,
            token,
            no_connect: twin.is_some_and(|twin| twin.no_connect),
            wanted: false,
            forgotten: false,
            last_arrival: None,
        });
        self.handles.len() - 1
    }

    /// The pairs that a node belongs to.
    pub fn pairs_of(&self, node: usize) -> Vec<[usize; 2]> {
        Vec::from_iter(
            (0..self.network.scenario.sites).map(|site| pair(self.nodes[node].site, site)),
        )
    }

    pub fn pair_of(&self, handle: usize) -> [usize; 2] {
        pair(
            self.nodes[self.handles[handle].node].site,
            self.handles[handle].site,
        )
    }

    pub fn is_calm(&self, pair: [usize; 2]) -> bool {
        !self.broken.contains(&pair) && !self.parted.contains(&pair)
    }

    pub fn kill(&mut self, node: usize) {
        trace!(self.network, "{node} is killed");
        self.network.kill(node);
        self.nodes[node].life = Life::Gone;
        self.broken.extend(self.pairs_of(node));
    }

    pub fn dump(&self) {
        for (number, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|it| it.1.life != Life::Gone)
        {
            let dump = std::fmt::from_fn(|f| node.protocol.dump(f));
            eprintln!("node {number}, {:?}:\n{dump}", node.life);
        }
    }
}
