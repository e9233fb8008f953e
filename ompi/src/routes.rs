//! From a communicator and a rank to the engine's peer. Each is looked up when it is first used.

use std::collections::{HashMap, HashSet};

use spinwire::{Attended, Cause, Error, Peer};

use crate::host::{Communicator, Host, Name};
use crate::neighbours::Card;
use crate::tag::Context;

struct Table {
    context: Context,
    /// By rank, as far as the highest that has been used.
    peers: Vec<Option<Peer>>,
    communicator: Communicator,
    size: i32,
    /// A rank that is down, among the first `losses_seen` peers that are.
    lost: Option<(i32, Cause)>,
    losses_seen: usize,
}

/// A communicator is named by its index on this rank.
pub struct Routes {
    host: Host,
    tables: Vec<Option<Table>>,
    ids: HashSet<u64>,
    /// Each with its host.
    peers: HashMap<Name, (Peer, Box<str>)>,
    /// Which of Open MPI's jobs this rank is in.
    pub job: Option<u32>,
    losses: Vec<(Peer, Cause)>,
    has_had_sessions: bool,
}

/// What a rank is, whose launcher has no card of it.
const UNPUBLISHED: Error = Error::PeerDown(Cause::NotSpinwire);

impl Routes {
    pub fn new(host: Host) -> Routes {
        Routes {
            host,
            tables: Vec::new(),
            ids: HashSet::new(),
            peers: HashMap::new(),
            job: None,
            losses: Vec::new(),
            has_had_sessions: false,
        }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn has_had_sessions(&self) -> bool {
        self.has_had_sessions
    }

    /// False if its messages could not be told from another's.
    pub fn add(&mut self, comm: u16, context: Context, which: Communicator, size: i32) -> bool {
        if !self.ids.insert(context.id()) {
            return false;
        }
        self.has_had_sessions |= context.is_of_a_session();
        let index = usize::from(comm);
        (self.tables).resize_with(self.tables.len().max(index + 1), || None);
        self.tables[index] = Some(Table {
            context,
            peers: Vec::new(),
            communicator: which,
            size,
            lost: None,
            losses_seen: 0,
        });
        true
    }

    pub fn remove(&mut self, comm: u16) -> Option<Context> {
        let table = self.tables.get_mut(usize::from(comm))?.take()?;
        self.ids.remove(&table.context.id());
        Some(table.context)
    }

    #[inline(always)]
    fn table(&self, comm: u16) -> Option<&Table> {
        self.tables.get(usize::from(comm))?.as_ref()
    }

    fn table_mut(&mut self, comm: u16) -> Option<&mut Table> {
        self.tables.get_mut(usize::from(comm))?.as_mut()
    }

    #[inline(always)]
    pub fn context(&self, comm: u16) -> Result<Context, Error> {
        Ok(self.table(comm).ok_or(Error::StaleHandle)?.context)
    }

    /// The peer, if it has been looked up.
    #[inline(always)]
    pub fn known(&self, comm: u16, rank: i32) -> Option<(Peer, Context)> {
        let table = self.table(comm)?;
        Some(((*table.peers.get(rank as usize)?)?, table.context))
    }

    #[inline(always)]
    pub fn to(
        &mut self,
        engine: &mut Attended,
        comm: u16,
        rank: i32,
    ) -> Result<(Peer, Context), Error> {
        match self.known(comm, rank) {
            Some(route) => Ok(route),
            None => Ok((self.look_up(engine, comm, rank)?, self.context(comm)?)),
        }
    }

    #[cold]
    fn look_up(&mut self, engine: &mut Attended, comm: u16, rank: i32) -> Result<Peer, Error> {
        let table = self.table(comm).filter(|it| (0..it.size).contains(&rank));
        let name = (self.host).name(table.ok_or(Error::StaleHandle)?.communicator, rank);
        let peer = match self.peers.get(&name) {
            Some(&(peer, _)) => peer,
            None => self.meet(engine, name, &self.host.card(name).ok_or(UNPUBLISHED)?)?,
        };
        let peers = &mut self.table_mut(comm).ok_or(Error::StaleHandle)?.peers;
        peers.resize(peers.len().max(rank as usize + 1), None);
        Ok(*peers[rank as usize].insert(peer))
    }

    pub fn meet(&mut self, engine: &mut Attended, name: Name, card: &Card) -> Result<Peer, Error> {
        let (address, host) = (card.address().ok_or(UNPUBLISHED)?, card.host());
        let peer = engine.as_mut().peer(&address)?;
        if self.job == Some(name.job) {
            spinwire::inspect::name_peer(&address, name.rank, &host);
        }
        self.peers.insert(name, (peer, host.as_str().into()));
        Ok(peer)
    }

    /// As in `rank 3 on node7`.
    pub fn whose(&self, name: Name) -> String {
        match self.peers.get(&name) {
            Some((_, host)) => format!("rank {} on {}", name.rank, host.escape_debug()),
            None => format!("rank {}", name.rank),
        }
    }

    /// Which process a rank is.
    pub fn name_of(&self, comm: u16, rank: i32) -> Option<Name> {
        let table = self.table(comm).filter(|it| (0..it.size).contains(&rank))?;
        Some(self.host.name(table.communicator, rank))
    }

    pub fn name_of_peer(&self, peer: Peer) -> Option<Name> {
        let mut known = self.peers.iter();
        known.find_map(|(&name, other)| (other.0 == peer).then_some(name))
    }

    pub fn note_loss(&mut self, peer: Peer, cause: Cause) {
        self.losses.push((peer, cause));
    }

    #[inline(always)]
    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    /// A rank of the communicator that is down. The peer may have called without ever being looked
    /// up here, so after a loss every rank is.
    #[cold]
    pub fn lost_in(&mut self, engine: &mut Attended, comm: u16) -> Option<(i32, Cause)> {
        let table = self.table(comm)?;
        if table.lost.is_some() || table.losses_seen == self.losses.len() {
            return table.lost;
        }
        let lost = (0..table.size).find_map(|rank| {
            let (peer, _) = self.to(engine, comm, rank).ok()?;
            Some((rank, self.losses.iter().find(|loss| loss.0 == peer)?.1))
        });
        let losses = self.losses.len();
        let table = self.table_mut(comm)?;
        (table.lost, table.losses_seen) = (lost, losses);
        lost
    }
}
