//! The messages by which the leader of a pair directs the follower.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spinwire::{Completion, Error, Group, Idler, Operation, Peer, Tag, Transport};

use crate::case::Case;
use crate::end::End;
use crate::watchdog::Watchdog;

const CONTROL: Tag = Tag(u64::MAX);
const CONTROL_BYTES: usize = 1024;

/// What the leader asks. The follower answers each request with one message.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with the follower's CPU.
    Hello,
    /// Get ready for this case. Answered with the region for one-sided operations, if any.
    Prepare(Case),
    /// Run so many rounds of the prepared case.
    Rounds(u64),
    /// Send so many messages, with tags counting down to zero.
    Countdown(u64),
    /// Link so many new endpoints to this address, and leave them idle.
    Crowd(usize, String),
    /// Open a spare endpoint, and answer with its address.
    OpenSpare,
    /// Go on with the other endpoint.
    Switch,
    /// Post and cancel receives of this size until the next request.
    Race(usize),
    /// Answered with the bytes that the process has resident.
    Resident,
    Finish,
}

impl End {
    pub fn expect_control(&mut self, from: Option<Peer>) -> Result<(), Error> {
        self.post(
            Operation::receive(from, CONTROL, self.pool.take(CONTROL_BYTES)?).context(CONTROL.0),
        )
    }
}

/// The control message in `done`, if it is the receive that `expect_control` posted.
pub fn control_message<T: DeserializeOwned>(done: &Completion) -> Result<Option<T>> {
    if done.context != CONTROL.0 {
        return Ok(None);
    }
    done.result?;
    serde_json::from_slice(done.bytes())
        .map(Some)
        .context("the other end is not this release of spinwire bench")
}

/// An end that knows its peer.
pub struct Link {
    pub end: End,
    pub peer: Peer,
    pub peer_cpu: usize,
    watchdog: Watchdog,
    group: Option<Group>,
}

impl Link {
    /// Becomes the leader of the follower at `address`.
    pub fn lead(mut end: End, address: &spinwire::Address, watchdog: Watchdog) -> Result<Link> {
        let peer = end.endpoint.peer(address)?;
        let mut link = Link {
            end,
            peer,
            peer_cpu: 0,
            watchdog,
            group: None,
        };
        link.peer_cpu = link.ask(Request::Hello)?;
        Ok(link)
    }

    /// Waits for a leader's first request.
    pub fn follow(mut end: End) -> Result<Link> {
        end.expect_control(None)?;
        // Nothing is timed yet, and a listener may wait for hours.
        let hello = Idler::new(spinwire::Idle::Sleep).wait(&mut end.endpoint);
        let request = control_message(&hello)?;
        ensure!(
            matches!(request, Some(Request::Hello)),
            "the other end did not start with a hello"
        );
        let peer = hello.peer.context("a message came from no peer")?;
        let mut link = Link {
            end,
            peer,
            peer_cpu: 0,
            watchdog: Watchdog::default(),
            group: None,
        };
        link.tell(link.end.cpu)?;
        Ok(link)
    }

    pub fn tell(&mut self, message: impl Serialize) -> Result<()> {
        let buffer = self.end.pool.copy_of(&serde_json::to_vec(&message)?)?;
        self.end.post(Operation::send(self.peer, CONTROL, buffer))?;
        self.end.next_success()?;
        Ok(())
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.end.expect_control(Some(self.peer))?;
        control_message(&self.end.next())?.context("an operation outlived its round")
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.tell(request)?;
        self.hear().inspect(|_| self.watchdog.feed())
    }

    /// The group of the two ends, in which this one has `rank`.
    pub fn group(&mut self, rank: usize) -> Result<Group> {
        if let Some(group) = self.group {
            return Ok(group);
        }
        let endpoint = &mut self.end.endpoint;
        let mut peers = [self.peer; 2];
        peers[rank] = endpoint.peer(&endpoint.address().clone())?;
        Ok(*self.group.insert(Group::new(endpoint, 0, &peers)?))
    }

    pub fn transport(&self) -> Result<Transport> {
        let stats = self.end.endpoint.peer_stats(self.peer);
        stats?.transport.context("the link has gone")
    }

    /// Fails unless the engine says that the link still runs over `expected`.
    pub fn confirm(&self, expected: Transport) -> Result<()> {
        let actual = self.transport()?;
        ensure!(
            actual == expected,
            "the link runs over {actual}, not {expected}"
        );
        Ok(())
    }
}
