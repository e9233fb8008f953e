//! What collectives use of their endpoint: messages that no user can see, and news of peers.

use super::plan::Site;
use crate::operation::flag;
use crate::protocol::Protocol;
use crate::transport::Transports;
use crate::{CollectiveError, Error, Filter, Memory, OpId, Operation, Peer, Tag, Transport};

pub(crate) struct Link<'a> {
    pub protocol: &'a mut Protocol,
    pub wire: &'a mut Transports,
}

impl Link<'_> {
    pub(super) fn submit(&mut self, operation: Operation) -> Result<OpId, Error> {
        let operation = operation.flagged(flag::COLLECTIVE);
        Ok(self.protocol.submit(self.wire, operation)?)
    }

    /// Sends what is staged, and the answers that senders wait for.
    pub(super) fn push(&mut self) {
        if self.protocol.has_new_replies() {
            self.protocol.advance(self.wire);
        }
        self.wire.flush();
        self.protocol.flushed(self.wire);
    }

    /// Whether long posts may be stored past the cache.
    pub(super) fn may_bypass_cache(&mut self) -> bool {
        self.wire.may_bypass_cache()
    }

    pub(super) fn may_share_memory(&self) -> bool {
        self.wire.usable().any(|it| it.0 == Transport::Shm)
    }
}

/// A group's ranks, as this endpoint knows them.
pub struct Members {
    peers: Box<[Peer]>,
    /// The number of the link that each had at the start, or would get next. Any later one follows
    /// a break, which may have lost messages.
    links: Box<[u32]>,
    rank: usize,
    tag: u64,
}

impl Members {
    pub fn new(
        link: &Link,
        peers: &[Peer],
        rank: usize,
        tag: u64,
    ) -> Result<Members, CollectiveError> {
        let number = |(rank, &peer): (usize, &Peer)| match link.protocol.link_number(peer) {
            Ok((number, is_linked)) => Ok(number + u32::from(!is_linked)),
            Err(error) => Err(CollectiveError::of_message(rank, error)),
        };
        Ok(Members {
            links: peers
                .iter()
                .enumerate()
                .map(number)
                .collect::<Result<_, _>>()?,
            peers: peers.into(),
            rank,
            tag,
        })
    }

    #[inline(always)]
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// What is known before any survey.
    pub fn site(&self) -> Site<'static> {
        Site {
            rank: self.rank,
            size: self.peers.len(),
            hosts: None,
            widest: None,
            is_local: false,
        }
    }

    #[inline(always)]
    pub fn send(&self, to: usize, memory: Memory, signature: u64) -> Operation {
        Operation::send(self.peers[to], Tag(self.tag), memory).data(signature)
    }

    #[inline(always)]
    pub fn filter(&self, from: usize) -> Filter {
        let (from, tag, ignore) = (Some(self.peers[from]), Tag(self.tag), 0);
        Filter { from, tag, ignore }
    }

    pub fn receive(&self, from: usize, memory: Memory) -> Operation {
        Operation::receive(self.peers[from], Tag(self.tag), memory)
    }

    /// Fails if messages from that rank may have been lost.
    #[inline(always)]
    pub fn check_link(&self, link: &Link, rank: usize) -> Result<(), Error> {
        let (number, _) = link.protocol.link_number(self.peers[rank])?;
        (number <= self.links[rank])
            .then_some(())
            .ok_or(Error::LinkReset)
    }

    /// Fails if that rank has gone. Only a link can tell, so it has one made.
    pub fn watch(&self, link: &mut Link, rank: usize) -> Result<(), CollectiveError> {
        (self.check_link(link, rank))
            .and_then(|()| link.protocol.watch(link.wire, self.peers[rank]))
            .map_err(|error| CollectiveError::of_message(rank, error))
    }
}
