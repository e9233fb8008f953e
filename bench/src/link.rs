//! One end of a pair, and the messages by which the leader directs the follower.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spinwire::{
    Buffer, Completion, Config, Endpoint, Error, Idler, Operation, Peer, Pool, Rejected, Tag,
    Transport,
};

use crate::case::Case;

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

/// An endpoint on its pinned thread.
pub struct End {
    pub endpoint: Endpoint,
    pub config: Config,
    pub cpu: usize,
    pub pool: Pool,
    idler: Idler,
}

impl End {
    pub fn open(config: Config, cpu: usize, idler: Idler) -> Result<End> {
        let endpoint = Endpoint::open(config.clone())?;
        Ok(End {
            endpoint,
            config,
            cpu,
            pool: Pool::new(),
            idler,
        })
    }

    /// Another endpoint on the same thread, with the same settings.
    pub fn sibling(&self) -> Result<End> {
        End::open(self.config.clone(), self.cpu, self.idler.clone())
    }

    /// Buffers whose pages have been touched, so that no timed round pays for that.
    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>, Error> {
        let touched = |_| {
            let mut buffer = self.pool.take(len)?;
            buffer.fill(1);
            Ok(buffer)
        };
        (0..count).map(touched).collect()
    }

    #[inline(always)]
    pub fn post(&mut self, operation: Operation) -> Result<(), Error> {
        match self.endpoint.submit(operation) {
            Ok(_) => Ok(()),
            Err(rejected) => self.post_again(rejected),
        }
    }

    /// Waits out a peer that holds all the unmatched messages it will take.
    #[cold]
    fn post_again(&mut self, mut rejected: Rejected) -> Result<(), Error> {
        let deadline = Instant::now() + Duration::from_secs(5);
        while rejected.error == Error::QueueFull && Instant::now() < deadline {
            self.endpoint.poll();
            std::thread::yield_now();
            match self.endpoint.submit(rejected.operation) {
                Ok(_) => return Ok(()),
                Err(again) => rejected = again,
            }
        }
        Err(rejected.error)
    }

    /// Polls until an operation ends.
    #[inline(always)]
    pub fn next(&mut self) -> Completion {
        loop {
            if let Some(done) = self.endpoint.next_completion() {
                return done;
            }
            self.idler.poll(&mut self.endpoint);
        }
    }

    /// Polls until an operation ends, which must be with success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Result<Completion, Error> {
        let done = self.next();
        done.result.map(|()| done)
    }

    pub fn expect_control(&mut self, from: Option<Peer>) -> Result<(), Error> {
        self.post(
            Operation::receive(from, CONTROL, self.pool.take(CONTROL_BYTES)?).context(CONTROL.0),
        )
    }

    pub fn close(mut self) {
        // The figures are in by now, so a goodbye that goes unanswered changes nothing.
        let _ = self.endpoint.close(Instant::now() + Duration::from_secs(2));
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
}

impl Link {
    /// Becomes the leader of the follower at `address`.
    pub fn lead(mut end: End, address: &spinwire::Address) -> Result<Link> {
        let peer = end.endpoint.peer(address)?;
        let mut link = Link {
            end,
            peer,
            peer_cpu: 0,
        };
        link.peer_cpu = link.ask(Request::Hello)?;
        Ok(link)
    }

    /// Waits for a leader's first request.
    pub fn follow(mut end: End) -> Result<Link> {
        end.expect_control(None)?;
        // Nothing is timed yet, and a listener may wait for hours.
        let mut sleeper = Idler::new(spinwire::Idle::Sleep);
        let hello = loop {
            match end.endpoint.next_completion() {
                Some(done) => break done,
                None => sleeper.poll(&mut end.endpoint),
            }
        };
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
        };
        link.tell(link.end.cpu)?;
        Ok(link)
    }

    pub fn tell(&mut self, message: impl Serialize) -> Result<()> {
        let buffer = self.end.pool.copy_of(&serde_json::to_vec(&message)?)?;
        self.end.post(Operation::send(self.peer, CONTROL, buffer))?;
        self.end.next_success()?;
        self.end.endpoint.push();
        Ok(())
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.end.expect_control(Some(self.peer))?;
        control_message(&self.end.next())?.context("an operation outlived its round")
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.tell(request)?;
        self.hear()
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
