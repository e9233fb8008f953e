//! The ranks that one algorithm runs on: a whole group, one host, or one rank of each host.

use super::{Blocks, Hosts};

/// What one rank knows of its group.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    pub rank: usize,
    pub size: usize,
    /// They are known to all ranks, or to none.
    pub hosts: Option<&'a Hosts>,
    /// The most that a seat may post in a round, if this host has a board.
    pub widest: Option<usize>,
    /// Whether only this host's ranks take part, so that a root is a seat.
    pub is_local: bool,
}

/// Where a team's members are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On one host, which has a board.
    Board,
    /// On several hosts, some of which have more than one, and none more than this.
    Hosts(usize),
    /// Anywhere else, or nobody has asked.
    Apart,
}

#[derive(Clone, Copy)]
enum Members<'a> {
    All,
    Listed(&'a [u32]),
    /// The root stands for its host, which spares its bytes a step.
    Leaders(&'a Hosts, Option<usize>),
}

/// Its members are numbered from zero.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    members: Members<'a>,
    pub me: usize,
    pub size: usize,
    pub place: Place,
    pub is_crowded: bool,
}

impl<'a> Site<'a> {
    /// This rank's number among those that take part, and how many they are.
    pub fn place(&self) -> (usize, usize) {
        let team = self.team();
        (team.me, team.size)
    }

    pub(super) fn team(&self) -> Team<'a> {
        let (place, is_crowded) = match self.hosts {
            Some(hosts) if self.is_local || hosts.count() == 1 => return self.host(),
            Some(hosts) if hosts.count() < self.size => {
                (Place::Hosts(hosts.most_seats()), hosts.is_crowded())
            }
            hosts => (Place::Apart, hosts.is_some_and(Hosts::is_crowded)),
        };
        Team {
            members: Members::All,
            me: self.rank,
            size: self.size,
            place,
            is_crowded,
        }
    }

    pub(super) fn hosts(&self) -> &'a Hosts {
        self.hosts.expect("only a survey tells of hosts")
    }

    pub(super) fn host(&self) -> Team<'a> {
        let hosts = self.hosts();
        let members = hosts.members(hosts.of(self.rank));
        Team {
            members: Members::Listed(members),
            me: hosts.seat(self.rank),
            size: members.len(),
            place: self.widest.map_or(Place::Apart, |_| Place::Board),
            is_crowded: hosts.is_crowded(),
        }
    }

    /// The seat that stands for this host, and the team of all such ranks if this rank is one.
    pub(super) fn leaders(&self, root: Option<usize>) -> (usize, Option<Team<'a>>) {
        let hosts = self.hosts();
        let team = Team {
            members: Members::Leaders(hosts, root),
            me: hosts.of(self.rank),
            size: hosts.count(),
            place: Place::Apart,
            is_crowded: hosts.is_crowded(),
        };
        let leader = team.rank(team.me);
        (hosts.seat(leader), (leader == self.rank).then_some(team))
    }
}

impl Team<'_> {
    /// A member's rank in the group.
    pub fn rank(&self, member: usize) -> usize {
        match self.members {
            Members::All => member,
            Members::Listed(ranks) => ranks[member] as usize,
            Members::Leaders(hosts, Some(root)) if hosts.of(root) == member => root,
            Members::Leaders(hosts, _) => hosts.members(member)[0] as usize,
        }
    }

    /// The member that is `distance` further round the ring.
    pub fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size
    }

    pub fn before(&self, distance: usize) -> usize {
        (self.me + self.size - distance) % self.size
    }

    /// The powers of two below its size.
    pub fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|level| 1 << level)
    }

    pub fn longest(&self, blocks: Blocks) -> usize {
        (0..self.size).map(|it| blocks(it).len).max().unwrap_or(0)
    }

    /// This member's node in the binomial tree under `root`.
    pub fn node(&self, root: usize) -> Node {
        let place = (self.me + self.size - root) % self.size;
        let reach = match place {
            0 => self.size,
            _ => 1 << place.trailing_zeros(),
        };
        Node {
            parent: (place > 0).then(|| self.before(reach)),
            members: reach.min(self.size - place),
        }
    }
}

/// Its subtree is itself and the members that follow it round the ring.
#[derive(Clone, Copy)]
pub struct Node {
    pub parent: Option<usize>,
    pub members: usize,
}

impl Node {
    /// Each child's subtree, as distances from this member. The largest is first.
    pub fn children(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let levels = (0..self.members.next_power_of_two().ilog2()).rev();
        levels.map(move |level| 1 << level..self.members.min(2 << level))
    }
}
