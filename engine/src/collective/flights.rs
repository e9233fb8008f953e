//! The sends and receives of one collective that have yet to end.

use super::link::{Link, Members};
use crate::{CollectiveError, Error, Memory, OpId, Operation};

/// Where ranks share CPUs, a wait costs nothing, and a copy of more than this costs more than an answer.
const LONG: usize = 64 << 10;

struct Flight {
    op: OpId,
    rank: usize,
    /// The room of a receive.
    room: Option<usize>,
}

/// What every message of the collective must be like.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub signature: u64,
    pub may_be_short: bool,
    /// Whether long ones wait for their receivers.
    pub is_thrifty: bool,
}

#[derive(Default)]
pub struct Flights {
    open: Vec<Flight>,
    /// Whether there are frames or answers that the link has not been told to send.
    is_staged: bool,
}

/// Each call that starts one returns false if there is no room for that yet.
impl Flights {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        link: &mut Link,
        members: &Members,
        terms: Terms,
        rank: usize,
        memory: Memory,
    ) -> Result<bool, CollectiveError> {
        self.is_staged = true;
        let is_thrifty = terms.is_thrifty && memory.len() > LONG;
        let send = members.send(rank, memory, terms.signature);
        if is_thrifty {
            let level = link.protocol.thrifty_level(members.peers()[rank]);
            return self.add(link, send.level(level), rank, None);
        }
        match link.protocol.try_send_collective(link.wire, send) {
            Ok(()) => Ok(true),
            Err(send) => self.add(link, send, rank, None),
        }
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        link: &mut Link,
        members: &Members,
        terms: Terms,
        rank: usize,
        mut memory: Memory,
    ) -> Result<bool, CollectiveError> {
        let room = memory.len();
        let Some(message) = link
            .protocol
            .try_receive_collective(members.filter(rank), &mut memory)
        else {
            self.is_staged = true;
            return self.add(link, members.receive(rank, memory), rank, Some(room));
        };
        self.is_staged |= link.protocol.has_new_replies();
        check(
            link,
            members,
            terms,
            (rank, room),
            (message.len, message.data),
        )
        .map(|()| true)
    }

    fn add(
        &mut self,
        link: &mut Link,
        operation: Operation,
        rank: usize,
        room: Option<usize>,
    ) -> Result<bool, CollectiveError> {
        match link.submit(operation) {
            Ok(op) => self.open.push(Flight { op, rank, room }),
            // If the program's own operations fill the table, no wait would free a slot.
            Err(Error::QueueFull) if link.protocol.has_room() || !self.open.is_empty() => {
                return Ok(false);
            }
            Err(error) => return Err(CollectiveError::of_message(rank, error)),
        }
        Ok(true)
    }

    /// The messages of a burst leave together, here.
    #[inline(always)]
    pub fn push(&mut self, link: &mut Link) {
        if self.is_staged {
            self.is_staged = false;
            link.push();
        }
    }

    /// Takes those that have ended, and returns the rank of one that has not.
    #[inline(always)]
    pub fn land(
        &mut self,
        link: &mut Link,
        members: &Members,
        terms: Terms,
    ) -> Result<Option<usize>, CollectiveError> {
        self.push(link);
        let mut place = 0;
        while let Some(&Flight { op, rank, room }) = self.open.get(place) {
            let Some(ended) = link.protocol.take_collective(op) else {
                place += 1;
                continue;
            };
            self.open.swap_remove(place);
            let message = ended.map_err(|error| CollectiveError::of_message(rank, error))?;
            room.map_or(Ok(()), |room| {
                check(link, members, terms, (rank, room), message)
            })?;
        }
        Ok(self.open.first().map(|it| it.rank))
    }

    /// Stops them all. Returns whether they have ended, so that nothing touches their memory any more.
    pub fn drain(&mut self, link: &mut Link) -> bool {
        self.open.retain(|flight| {
            link.protocol.cancel(link.wire, flight.op);
            link.protocol.take_collective(flight.op).is_none()
        });
        self.open.is_empty()
    }
}

/// Whether a message that has been received is the one that was meant.
#[inline(always)]
fn check(
    link: &Link,
    members: &Members,
    terms: Terms,
    (rank, room): (usize, usize),
    (len, signature): (usize, Option<u64>),
) -> Result<(), CollectiveError> {
    (members.check_link(link, rank)).map_err(|error| CollectiveError::of_message(rank, error))?;
    let fits = signature == Some(terms.signature) && (len == room || terms.may_be_short);
    fits.then_some(()).ok_or(CollectiveError::Mismatch { rank })
}
